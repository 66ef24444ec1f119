"""Format an evaluation as text tables, for the terminal and the HTML report."""

import math
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

from gaittorch.evaluation.published import PUBLISHED
from gaittorch.evaluation.results import Evaluation, OpenSetRates, OpenSetResult
from gaittorch.evaluation.splits import MODALITIES, SUBSETS, Splits
from gaittorch.retrieval.accumulator import CrossViewTable, Rates
from gaittorch.retrieval.metrics import Interval
from gaittorch.retrieval.ranking import FAILED_RANK
from gaittorch.transforms.samples import format_size

_VIEW_DESCRIPTIONS = {
    "given": "each probe is compared in its own view",
    "cross": "each probe counts once for each other view of the gallery",
    "pooled": "each probe is compared with the whole gallery, whatever the views",
}
_RETRIEVAL_COLUMNS = {
    "Rank-10": "rank10",
    "Rank-20": "rank20",
    "mAP": "mean_ap",
    "mINP": "mean_inp",
}


class Table(NamedTuple):
    """A table of text.

    Attributes:
        sections: Groups of rows. A row is its name, then one cell for each of `headings`.
        shades: The background intensity, from 0 to 1, of each cell of the first section.
    """

    title: str
    headings: list[str]
    sections: list[list[list[str]]]
    shades: list[list[float]] | None = None


def describe_protocol(result: Evaluation) -> dict[str, str]:
    """Describe how the gallery and the probes were selected, as labeled lines."""
    protocol, enrolled = result.protocol, set(result.classes)
    is_mated = {(p.path, p.time_range): p.subject in enrolled for p in result.probes}
    mated_count = sum(is_mated.values())
    name, subjects = "gaittorch's own", None
    if protocol["name"]:
        name = f"{protocol['name']}, as published"
        if not PUBLISHED[protocol["name"]].uses_all_subjects:
            subjects = "no --partition was given, and published rates are on its test set"
    elif protocol["published"]:
        name += f"; for the published one, give --protocol {' or '.join(protocol['published'])}"
    lines = {
        "Layout": protocol["layout"],
        "Protocol": name,
        "Rule": str(result.rule),
        "Subjects": f"the test set of {protocol['partition']}"
        if protocol["partition"]
        else subjects,
        "Gallery": f"{protocol['gallery']} "
        f"({protocol['gallery_walks']} sequences of {protocol['people']} subjects)",
        "Probes": f"{protocol['probes']} ({mated_count} sequences"
        f"{format_non_mated_count(len(is_mated) - mated_count)})",
        "Views": _VIEW_DESCRIPTIONS.get(protocol["views"]),
    }
    if result.view_accuracy is not None:
        lines["Views"] = f"withheld from the probes; {result.view_accuracy:.1%} detected correctly"
    if failed_count := int((result.outcomes.rank == FAILED_RANK).sum()):
        lines["Failed"] = (
            f"{failed_count} of the comparisons count as misses, since the probe or its "
            "subject's gallery sequences are unusable"
        )
    if mirrored_count := sum(probe.mirrored for probe in result.probes):
        lines["Mirrored"] = f"{mirrored_count} probes"
    return {label: text for label, text in lines.items() if text}


def make_rates_table(result: Evaluation) -> Table:
    """Tabulate the rates by condition, by view and overall."""
    size = format_size(result.settings["size"])
    views = {f"view {view}": rates for view, rates in result.views.items()}
    is_retrieval = result.protocol["views"] == "pooled" and result.rule.ranked == "sequences"
    extra_columns = _RETRIEVAL_COLUMNS if is_retrieval else {}
    return Table(
        f"{result.method} at {size} on {result.device}, in percent with 95% intervals",
        ["Probes", "Rank-1", "Rank-5", "EER", *extra_columns],
        [
            [
                [name, *format_rates(rates, extra_columns.values())]
                for name, rates in section.items()
            ]
            for section in (result.conditions, views, {"overall": result.overall})
            if section
        ],
    )


def make_open_set_table(result: OpenSetResult) -> Table:
    def format_row(name: str, rates: OpenSetRates) -> list[str]:
        cells = (
            format_percent(getattr(rates, rate), getattr(rates, f"{rate}_ci"), bound_digits=1)
            for rate in ("fpir", "fnir", "fmr", "fnmr")
        )
        return [name, str(rates.probes), *cells]

    return Table(
        f"Open set: {result.splits} random halves of {result.subjects} subjects enrolled, in "
        "percent with 95% intervals",
        [
            "Probes",
            f"FPIR (target {100 * result.target_fpir:g})",
            "FNIR",
            f"FMR (target {100 * result.target_fmr:g})",
            "FNMR",
        ],
        [
            list(starmap(format_row, result.conditions.items())),
            [format_row("overall", result.overall)],
        ],
    )


def make_view_tables(result: Evaluation) -> Iterator[Table]:
    """Yield whichever the result has of rank-k by view, view detection and cross-view tables."""
    if len(result.views) > 1 and len(result.conditions) > 1 and not result.cross_view:
        for heading, metric in (("Rank-1", "rank1"), ("Rank-5", "rank5")):
            columns = {
                condition: {view: getattr(rates, metric) for view, rates in views.items()}
                for condition, views in result.condition_views.items()
            }
            title = f"{heading} by view and condition, in percent"
            yield _make_per_view_table(title, result.views, columns)
    if result.view_accuracy is not None:
        columns = {condition: table.rates for condition, table in result.view_matching.items()}
        yield _make_per_view_table("Views detected correctly, in percent", result.views, columns)
    if result.cross_view:
        yield from starmap(make_cross_view_table, result.cross_view.items())
        rows = [
            [condition, format_percent(table.mean), format_percent(table.mean_rank5)]
            for condition, table in result.cross_view.items()
        ]
        title = "Means over the pairs of different views, as papers give them, in percent"
        yield Table(title, ["Rank-1", "Rank-5"], [rows])


def make_cross_view_table(name: str, table: CrossViewTable) -> Table:
    rows = zip(table.probe_views, table.rank1.tolist(), table.probe_means.tolist(), strict=True)
    return Table(
        f"{name}: rank-1 in percent, by probe view (rows) and gallery view (columns). "
        "Means exclude identical views",
        [*table.gallery_views, "Mean"],
        [
            [[view, *map(format_percent, [*cells, mean])] for view, cells, mean in rows],
            [["Mean", *[""] * len(table.gallery_views), format_percent(table.mean)]],
        ],
        table.rank1.nan_to_num().tolist(),
    )


def make_confusion_tables(result: Evaluation) -> Iterator[Table]:
    """Yield each condition's confusion matrix of view detection."""
    for condition, table in result.view_matching.items():
        rows = zip(table.probe_views, table.counts.tolist(), strict=True)
        yield Table(
            f"{condition}: probes by true view (rows) and detected view (columns)",
            table.gallery_views,
            [[[view, *map(str, counts)] for view, counts in rows]],
            (table.counts / table.counts.sum(1, keepdim=True).clamp_min(1)).tolist(),
        )


def make_splits_table(splits: Splits) -> Table:
    def format_cell(subset: str, modality: str) -> str:
        mean, deviation = splits.summary(subset, modality)
        return f"{100 * mean:.2f} ({100 * deviation:.2f})"

    return Table(
        f"EER in percent, with its deviation over {len(splits.weights)} splits of the subjects",
        [modality.capitalize() for modality in MODALITIES],
        [[[subset, *(format_cell(subset, m) for m in MODALITIES)] for subset in SUBSETS]],
    )


def format_rates(rates: Rates, extra_metrics: Iterable[str]) -> list[str]:
    return [
        str(rates.probes),
        format_percent(rates.rank1, rates.rank1_ci),
        format_percent(rates.rank5, rates.rank5_ci),
        format_percent(rates.eer, rates.eer_ci),
        *(format_percent(getattr(rates, metric)) for metric in extra_metrics),
    ]


def format_percent(
    rate: float | None, interval: Interval | None = None, bound_digits: int = 0
) -> str:
    if rate is None or math.isnan(rate):
        return "-"
    if interval is None:
        return f"{100 * rate:.1f}"
    bounds = "({}-{})".format(*(f"{100 * bound:.{bound_digits}f}" for bound in interval))
    return f"{100 * rate:.1f} {bounds:>{8 + 4 * bound_digits}}"


def format_non_mated_count(count: int) -> str:
    return f", and {count} of subjects not enrolled" if count else ""


def _make_per_view_table(
    title: str, views: Iterable[str], columns: dict[str, dict[str, float]]
) -> Table:
    rows = {view: [column.get(view) for column in columns.values()] for view in views}
    means = [_compute_mean(column.values()) for column in columns.values()]
    sections = [
        [[name, *map(format_percent, [*row, _compute_mean(row)])] for name, row in section.items()]
        for section in (rows, {"Mean": means})
    ]
    return Table(title, [*columns, "Mean"], sections)


def _compute_mean(rates: Iterable[float | None]) -> float | None:
    defined = [rate for rate in rates if rate is not None]
    return sum(defined) / len(defined) if defined else None
