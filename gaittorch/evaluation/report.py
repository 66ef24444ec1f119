"""Write an evaluation as an HTML page, with its plots and CSV tables."""

import os
import warnings
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.evaluation import tables
from gaittorch.evaluation.comparison import Comparison, compare_results
from gaittorch.evaluation.comparison_report import write_comparison_report
from gaittorch.evaluation.results import Evaluation, ProbeResult
from gaittorch.evaluation.splits import plot_splits
from gaittorch.features.sequence import TimeRange
from gaittorch.io.loader import load_templates
from gaittorch.io.recordings import LoaderOptions
from gaittorch.models.gei import GEI
from gaittorch.reports.html import PAGE_NAME, Report, make_data_url, make_image_url
from gaittorch.reports.metric_plots import plot_cmc, plot_det, plot_histograms
from gaittorch.retrieval.scores import Retrieval
from gaittorch.utils.files import write_csv

FILE_NAMES = (PAGE_NAME, "scores.csv", "probes.csv", "cmc.png", "det.png", "histograms.png")
MAX_ERROR_EXAMPLES = 12


class _Thumbnail(NamedTuple):
    name: str
    image_url: str | None
    score: float | None = None


def write_report(
    result: Evaluation | Retrieval | Comparison, folder: str | os.PathLike[str]
) -> Path:
    """Write `report.html` with its tables and plots, readable by the owner only.

    The files replace those of an earlier report, and nothing else.

    Args:
        result: A result of `evaluate` adds `scores.csv`, `probes.csv` and the GEIs of the worst
            errors, whose sequences are read again. Any other result adds `rates.csv`, `rates.tex`,
            `cmc.pdf` and `det.pdf`.
        folder: The output directory. It is created if its parent exists.

    Returns:
        The path of the page.

    Raises:
        GaitError: If `folder` is inside the data directory, or a file that no report wrote has one
            of the names.
    """
    if isinstance(result, Evaluation):
        report = make_evaluation_report(has_splits=result.splits is not None)
        return report.write(Path(folder), [result.protocol["data"]], partial(_write_files, result))
    comparison = result if isinstance(result, Comparison) else compare_results({"scores": result})
    return write_comparison_report(comparison, Path(folder))


def make_evaluation_report(*, has_splits: bool) -> Report:
    return Report("evaluation", (*FILE_NAMES, "splits.png") if has_splits else FILE_NAMES)


def _write_files(result: Evaluation, directory: Path) -> dict[str, Any]:
    """Write the tables and plots, and return the template's context."""
    if result.scores is not None:
        score_rows = (
            (probe.subject, name, score)
            for probe, row in zip(result.probes, result.scores, strict=True)
            for name, score in zip(result.classes, row.tolist(), strict=True)
        )
        score_header = "probe_subject_id", "bio_ref_subject_id", "score"
        write_csv(directory / "scores.csv", score_header, score_rows)
    header = [field.name for field in fields(ProbeResult)]
    write_csv(directory / "probes.csv", header, (vars(probe).values() for probe in result.probes))

    figures = {
        "cmc": plot_cmc(result.cmc),
        "det": plot_det(result.errors),
        "histograms": plot_histograms(result.errors),
    }
    if result.splits is not None:
        figures["splits"] = plot_splits(result.splits)
    plots = {}
    for name, figure in figures.items():
        figure.savefig(path := directory / f"{name}.png")
        plots[name] = make_data_url(path.read_bytes())

    error_rows = [row for row, probe in enumerate(result.probes) if probe.rank not in (None, 1)]
    return {
        "title": f"{result.method} on {result.protocol['data']}",
        "result": result,
        "protocol": tables.describe_protocol(result),
        "rates": tables.make_rates_table(result),
        "open_set": result.open_set and tables.make_open_set_table(result.open_set),
        "view_tables": [*tables.make_view_tables(result), *tables.make_confusion_tables(result)],
        "splits": result.splits and tables.make_splits_table(result.splits),
        "plots": plots,
        "error_count": len(error_rows),
        "error_examples": _make_error_examples(result, error_rows),
    }


def _make_error_examples(
    result: Evaluation, error_rows: list[int]
) -> list[tuple[ProbeResult, dict[str, _Thumbnail]]]:
    """Select the worst ranks, then the largest score gaps, with each sequence at most once."""
    genuine_scores = result.outcomes.genuine_score.tolist()
    model = GEI(align=result.settings["align"], size=result.settings["size"], device="cpu")
    read_geis = cache(partial(_read_geis, model))

    def get_severity(row: int) -> tuple[int | None, float]:
        return result.probes[row].rank, result.rivals[row][1] - genuine_scores[row]

    def render_gei(path: Path, time_range: TimeRange | None, mirrored: bool = False) -> str | None:
        gei = read_geis(path, time_range is not None).get(time_range)
        return None if gei is None else make_image_url(gei.flip(1) if mirrored else gei)

    def make_gallery_thumbnail(probe: ProbeResult, subject: str, score: float) -> _Thumbnail:
        for sequence in result.galleries[probe.condition]:
            if sequence.subject == subject and probe.gallery_view in (None, sequence.view):
                return _Thumbnail(subject, render_gei(sequence.path, sequence.place), score)
        return _Thumbnail(subject, None, score)

    worst_rows: dict[tuple[str, TimeRange | None], int] = {}
    for row in sorted(error_rows, key=get_severity, reverse=True):
        worst_rows.setdefault((result.probes[row].path, result.probes[row].time_range), row)
    examples = []
    for row in list(worst_rows.values())[:MAX_ERROR_EXAMPLES]:
        probe = result.probes[row]
        image_url = render_gei(Path(probe.path), probe.time_range, probe.mirrored)
        thumbnails = {
            "Probe": _Thumbnail(probe.condition, image_url),
            "True subject": make_gallery_thumbnail(probe, probe.subject, genuine_scores[row]),
            "Best impostor": make_gallery_thumbnail(probe, *result.rivals[row]),
        }
        examples.append((probe, thumbnails))
    return examples


def _read_geis(model: GEI, path: Path, split_tracklets: bool) -> dict[TimeRange | None, Tensor]:
    """Return the GEI of a sequence or of each of its tracklets; none if it is now unreadable."""
    with (
        suppress(GaitError, OSError),
        warnings.catch_warnings(action="ignore", category=GaitWarning),  # `evaluate` gave them
    ):
        options = LoaderOptions(split_tracklets=split_tracklets)
        sequences = load_templates([path], model.extractor, options)
        return {x.time_range: x.template.geis.mean(0) for x in sequences if x.template}
    return {}
