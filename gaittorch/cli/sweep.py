"""The commands for experiments with VI-MGR: `sweep`, `scales` and `prepare`."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from gaittorch import defaults
from gaittorch.cli import options
from gaittorch.cli.console import (
    escape_control_characters,
    print_line,
    print_skipped,
    show_progress,
)
from gaittorch.cli.evaluate import Partition
from gaittorch.cli.options import FIGURE_SUFFIXES, check_figure_path, save_figure
from gaittorch.errors import GaitError
from gaittorch.utils.files import check_outputs

LEGEND = "L is the number of base classifiers, and N the number of eigenvectors that each draws."
WEIGHTED_LEGEND = (
    "\nW-AvgI is the mean rank-1 or rank-5 over conditions, weighted by their subject counts."
)

NSubspaces = Annotated[
    str | None,
    options.make_option(
        "L,L,...",
        "Ensemble sizes: numbers, and inclusive ranges such as 100:500:5.",
        "5,15,25,50,100,300,500",
    ),
]
SubspaceDim = Annotated[
    str | None,
    options.make_option(
        "N,N,...",
        "PCA eigenvectors per base classifier: numbers and ranges.",
        defaults.SUBSPACE_DIM,
    ),
]
ScaleSets = Annotated[
    list[str] | None,
    options.make_option(
        "S,S,...",
        "Blur sigmas, in pixels at a height of 240; 0 is no blur. Repeat it to compare sets.",
        defaults.SCALES,
    ),
]
Repeats = Annotated[
    int | None, options.make_option("N", "Independently drawn ensembles to average.", 10)
]
ResultFile = Annotated[
    Path | None, options.make_option("FILE", "A .csv or .json file, updated as repeats finish.")
]
Plot = Annotated[
    Path | None,
    options.make_option("FILE", f"Save a plot of the curves: {', '.join(FIGURE_SUFFIXES)}."),
]
OutputDirectory = Annotated[Path, options.make_option("DIR", "A new directory, outside DATA.")]


def sweep(
    data: options.Data,
    n_subspaces: NSubspaces = None,
    subspace_dim: SubspaceDim = None,
    scales: ScaleSets = None,
    repeats: Repeats = None,
    seed: options.Seed = 0,
    out: ResultFile = None,
    plot: Plot = None,
    as_json: options.Json = False,
    gallery: options.Gallery = None,
    probes: options.Probes = None,
    subjects: options.Subjects = None,
    partition: Partition = None,
    layout: options.Layout = None,
    align: options.Align = True,
    size: options.Size = None,
    mirror: options.Mirror = True,
    n_directions: options.NDirections = None,
    ridge: options.Ridge = None,
    device: options.Device = None,
    workers: options.Workers = None,
    segmenter: options.Segmenter = None,
) -> None:
    """Measure VI-MGR over a grid of ensemble sizes, subspace dimensions and blur scales."""
    check_figure_path(plot)
    check_outputs([plot], [data, partition])
    message = "--scales must be like 3,16,21"
    overrides = {
        "n_subspaces": _parse_integers(n_subspaces, "--n-subspaces"),
        "subspace_dim": _parse_integers(subspace_dim, "--subspace-dim"),
        "scales": [options.parse_numbers(text, ",", float, message) for text in scales]
        if scales
        else None,
        "repeats": repeats,
        "size": options.parse_size(size),
        "n_directions": n_directions,
        "ridge": ridge,
    }
    settings: dict[str, Any] = {
        name: value for name, value in overrides.items() if value is not None
    }
    from gaittorch.cli.console import print_table
    from gaittorch.evaluation.distributed import init_distributed
    from gaittorch.sweeps import sweep_folder
    from gaittorch.sweeps.result import describe_protocol, make_sweep_tables

    with (
        init_distributed(device) as team,
        show_progress("Sequences, classifiers", shown=team.is_main_process) as bar,
    ):
        result = sweep_folder(
            data,
            gallery=gallery,
            probes=probes,
            subjects=subjects,
            partition=partition,
            layout=layout,
            seed=seed,
            out=out,
            reading=bar,
            progress=bar,
            team=team,
            workers=options.resolve_worker_count(workers),
            segmenter=segmenter,
            align=align,
            mirror=mirror,
            device=device,
            **settings,
        )
    if not team.is_main_process:
        return
    if as_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        for label, text in describe_protocol(result).items():
            print_line(label, text)
        print_skipped(result.skipped)
        for table in make_sweep_tables(result):
            print_table(table)
        print(f"\n{LEGEND}", WEIGHTED_LEGEND * (len(result.conditions) > 1), sep="")
    if plot is not None:
        from gaittorch.sweeps.plots import plot_sweep

        save_figure(plot_sweep(result), plot, private=False)


def scales(
    data: options.Data,
    plot: Plot = None,
    as_json: options.Json = False,
    gallery: options.Gallery = None,
    subjects: options.Subjects = None,
    layout: options.Layout = None,
    align: options.Align = True,
    size: options.Size = None,
    device: options.Device = None,
    workers: options.Workers = None,
    segmenter: options.Segmenter = None,
) -> None:
    """Propose VI-MGR's three scales from a gallery."""
    check_figure_path(plot)
    check_outputs([plot], [data])
    from gaittorch.sweeps.directory import propose_scales_for_directory
    from gaittorch.sweeps.result import describe_scales

    with show_progress("Sequences") as progress:
        proposal, skipped = propose_scales_for_directory(
            data,
            gallery=gallery or [],
            subjects=subjects or [],
            layout=layout,
            progress=progress,
            workers=options.resolve_worker_count(workers),
            segmenter=segmenter,
            align=align,
            size=options.parse_size(size),
            device=device,
        )
    if as_json:
        records = [skip.to_dict() for skip in skipped]
        print(json.dumps(proposal.to_dict() | {"skipped": records}, indent=2, allow_nan=False))
    else:
        subject_count = len({sample.label for sample in proposal.samples})
        print_line("Gallery", f"{len(proposal.samples)} sequences of {subject_count} subjects")
        print_skipped(skipped)
        print_line("Ranges", ", ".join(f"{first}-{last}" for first, last in proposal.ranges))
        print_line("Scales", describe_scales(proposal.scales))
    if plot is not None:
        from gaittorch.sweeps.plots import plot_scales

        save_figure(plot_scales(proposal), plot, private=False)


def prepare(
    data: options.Data,
    out: OutputDirectory,
    size: options.Size = None,
    layout: options.Layout = None,
    device: options.Device = None,
    workers: options.Workers = None,
    segmenter: options.Segmenter = None,
) -> None:
    """Segment and align a data set's sequences once, and store them for faster loading."""
    size_option = {} if size is None else {"size": options.parse_size(size)}
    from gaittorch.evaluation.prepare import prepare

    with show_progress("Sequences") as progress:
        sequence_count, skipped = prepare(
            data,
            out,
            layout=layout,
            device=device,
            progress=progress,
            workers=options.resolve_worker_count(workers),
            segmenter=segmenter,
            **size_option,
        )
    print_skipped(skipped)
    print(f"{sequence_count} sequences are in {escape_control_characters(out)}")


def _parse_integers(text: str | None, option: str) -> Iterator[int] | None:
    """Parse `5,10:30:10` as 5, 10, 20, 30. Ranges are lazy, so a huge one is rejected quickly."""
    if text is None:
        return None
    message, ranges = f"{option} must be like 50,100:500:20", []
    for item in text.split(","):
        first, *rest = options.parse_numbers(item, ":", int, message) or ()
        last, step = (*rest, 1)[:2] if rest else (first, 1)
        if len(rest) > 2 or last < first or step < 1:
            raise GaitError(f"{message}, not '{item}'")
        ranges.append(range(first, last + 1, step))
    return chain.from_iterable(ranges)
