"""The `evaluate` and `compare` commands, which have the same options."""

import inspect
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import gaittorch
from gaittorch.cli import options
from gaittorch.cli.options import add_model_options, check_figure_path, save_figure
from gaittorch.defaults import METHOD
from gaittorch.errors import GaitError
from gaittorch.utils.files import check_outputs

if TYPE_CHECKING:
    from gaittorch.evaluation.comparison import Comparison
    from gaittorch.evaluation.results import Evaluation

Views = Annotated[
    str | None,
    options.make_option(
        "detect|given|cross",
        "Compare a probe in the detected gallery view, in its own view, or in each other view.",
        "detect",
    ),
]
Protocol = Annotated[
    str | None,
    options.make_option(
        "NAME",
        "Follow a data set's published protocol, such as casia-b, casia-c, ou-mvlp or gait3d.",
    ),
]
Partition = Annotated[
    Path | None,
    options.make_option("FILE", "Use this OpenGait partition's TEST_SET, and any PROBE_SET."),
]
OpenSet = Annotated[
    bool,
    typer.Option(
        "--open-set",
        help="Also enroll 20 random halves of the subjects, and measure the false positives and "
        "misses of identify (FPIR, FNIR) and verify (FMR, FNMR).",
    ),
]
ReportDirectory = Annotated[
    Path | None,
    options.make_option(
        "DIR", "Write an HTML page, plots and tables here, readable by the owner only."
    ),
]
Methods = Annotated[list[str], options.make_option("NAME", f"Two or more of {options.METHOD_HELP}")]


@add_model_options
def evaluate(
    data: options.Data,
    method: options.Method = METHOD,
    gallery: options.Gallery = None,
    probes: options.Probes = None,
    subjects: options.Subjects = None,
    partition: Partition = None,
    layout: options.Layout = None,
    protocol: Protocol = None,
    views: Views = None,
    open_set: OpenSet = False,
    seed: options.OptionalSeed = None,
    as_json: options.Json = False,
    report: ReportDirectory = None,
    splits: options.Splits = None,
    plot: options.Plot = None,
    workers: options.Workers = None,
    segmenter: options.Segmenter = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure recognition rates on a directory of videos, silhouettes or GEIs."""
    _run_evaluation(**locals())


def compare(**arguments: Any) -> None:
    """Evaluate several methods on the same sequences, and test their differences."""
    evaluate(**arguments)


# Typer reads the options from the signature: that of `evaluate`, with a required list of methods.
_compare_options = dict(inspect.signature(evaluate).parameters)
_compare_options["method"] = _compare_options["method"].replace(
    annotation=Methods, default=inspect.Parameter.empty
)
cast(Any, compare).__signature__ = inspect.Signature([*_compare_options.values()])
compare.__annotations__ = evaluate.__annotations__ | {"method": Methods}


def _run_evaluation(
    data: Path,
    method: str | list[str],
    as_json: bool,
    report: Path | None,
    plot: Path | None,
    workers: int | None,
    settings: dict[str, Any],
    **arguments: Any,
) -> None:
    partition, has_splits = arguments["partition"], arguments["splits"] is not None
    check_figure_path(plot)
    check_outputs([plot], [data, partition])
    if plot is not None and not has_splits:
        raise GaitError("--plot draws the first of the --splits, so it needs that option too")
    from gaittorch.cli.console import escape_control_characters, show_progress
    from gaittorch.evaluation.comparison import Comparison
    from gaittorch.evaluation.distributed import init_distributed

    with init_distributed(settings.get("device")) as team:
        if report is not None and team.is_main_process:
            from gaittorch.evaluation.comparison_report import COMPARISON_REPORT
            from gaittorch.evaluation.report import make_evaluation_report

            writer = COMPARISON_REPORT
            if isinstance(method, str):
                writer = make_evaluation_report(has_splits=has_splits)
            writer.check(report, [data])
            check_outputs([plot, *(report / name for name in writer.files)], [partition])
        with show_progress("Sequences", shown=team.is_main_process) as progress:
            arguments |= {
                "progress": progress,
                "team": team,
                "workers": options.resolve_worker_count(workers),
            }
            result = (
                gaittorch.evaluate(data, method=method, **arguments, **settings)
                if isinstance(method, str)
                else gaittorch.compare(data, method, **arguments, **settings)
            )
        if not team.is_main_process:
            return
        _print_result(result, as_json)
        if plot is not None:
            results = result.evaluations.values() if isinstance(result, Comparison) else [result]
            splits = next(r.splits for r in results if r.splits is not None)
            save_figure(gaittorch.plot_splits(splits), plot, private=False)
        if report is not None:
            page = gaittorch.write_report(result, report)
            if not as_json:
                print(f"\nThe report is {escape_control_characters(page)}")


def _print_result(result: Evaluation | Comparison, as_json: bool) -> None:
    from gaittorch.cli.console import print_comparison, print_evaluation, print_table
    from gaittorch.evaluation.comparison import Comparison
    from gaittorch.evaluation.tables import make_open_set_table

    if as_json:
        # Streamed: as one string, the probes of a large data set would take gigabytes.
        json.dump(result.to_dict(), sys.stdout, indent=2, allow_nan=False)
        print()
    elif isinstance(result, Comparison):
        print_comparison(result)
    else:
        print_evaluation(result)
        if result.open_set is not None:
            print_table(make_open_set_table(result.open_set))
