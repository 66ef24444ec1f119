"""Format a comparison as text tables, an HTML report, CSV, LaTeX and PDF curves."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from gaittorch.evaluation import tables
from gaittorch.evaluation.comparison import Comparison, Result
from gaittorch.evaluation.results import Evaluation
from gaittorch.evaluation.tables import Table, format_percent
from gaittorch.reports.html import PAGE_NAME, Report, make_data_url
from gaittorch.reports.metric_plots import overlay_cmcs, overlay_dets
from gaittorch.retrieval.accumulator import CrossViewTable
from gaittorch.retrieval.statistics import SIGNIFICANCE_LEVEL, get_min_subject_count
from gaittorch.utils.files import write_csv

COMPARISON_REPORT = Report(
    "comparison", (PAGE_NAME, "rates.csv", "rates.tex", "cmc.pdf", "det.pdf")
)
MAX_LATEX_CONDITIONS = 6  # more columns would not fit on a page
MIN_PRINTED_P = 0.001

_OVERALL = "overall"
_INTERVAL_METRICS = ("rank1", "rank5", "eer")
_POINT_METRICS = ("rank10", "rank20", "mean_ap", "mean_inp")
_CSV_HEADER = (
    *("method", "condition", "probes"),
    *(f"{metric}{suffix}" for metric in _INTERVAL_METRICS for suffix in ("", "_low", "_high")),
    *_POINT_METRICS,
    "cross_view_mean",
)
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def describe_protocol(comparison: Comparison) -> dict[str, str]:
    """Describe the protocol. A line on which the methods differ has a part for each."""
    descriptions = {name: _describe_result(result) for name, result in comparison.results.items()}
    merged = {}
    for label in dict.fromkeys(label for lines in descriptions.values() for label in lines):
        texts = {name: lines[label] for name, lines in descriptions.items() if label in lines}
        if len(texts) == len(descriptions) and len(set(texts.values())) == 1:
            merged[label] = next(iter(texts.values()))
        else:
            merged[label] = " | ".join(f"{name}: {text}" for name, text in texts.items())
    return merged


def make_rates_table(comparison: Comparison) -> Table:
    """Tabulate each method's overall rates."""
    extra_columns = _get_retrieval_columns(comparison)
    rows = [
        [name, *tables.format_rates(result.overall, extra_columns.values())]
        for name, result in comparison.results.items()
    ]
    headings = ["Probes", "Rank-1", "Rank-5", "EER", *extra_columns]
    return Table("Rates in percent, with 95% intervals", headings, [rows])


def make_comparison_tables(comparison: Comparison) -> Iterator[Table]:
    """Yield the overall rates, rank-1 by condition, any optional protocols, and the tests."""
    yield make_rates_table(comparison)
    if groups := _get_rank1_by_group(comparison):
        rows = [[group, *map(format_percent, rates)] for group, rates in groups.items()]
        yield Table(f"{_get_group_title(comparison)}, in percent", list(comparison.results), [rows])
    for name, result in comparison.evaluations.items():
        if result.open_set is not None:
            table = tables.make_open_set_table(result.open_set)
            yield table._replace(title=f"{name}: {table.title}")
        if result.splits is not None:
            table = tables.make_splits_table(result.splits)
            yield table._replace(title=f"{name}: {table.title}")
    if comparison.pairs:
        yield _make_pairs_table(comparison)


def summarize_tests(comparison: Comparison) -> str:
    """Summarize the significance tests in a sentence or two."""
    pairs, level = comparison.pairs, SIGNIFICANCE_LEVEL
    subject_count, min_count = max(p.people for p in pairs), get_min_subject_count(len(pairs))
    if subject_count < min_count:
        return (
            f"The test needs the probes of {min_count} subjects to show a difference, "
            f"not {subject_count}."
        )
    findings = [
        f"{pair.a} beats {pair.b}" if pair.difference > 0 else f"{pair.b} beats {pair.a}"
        for pair in pairs
        if pair.p <= level
    ]
    if not findings:
        return f"No difference is significant at {level:.0%}. That does not make the methods equal."
    return f"Significant at {level:.0%}: {'; '.join(findings)}."


def write_comparison_report(comparison: Comparison, directory: Path) -> Path:
    inputs = list(dict.fromkeys(r.protocol["data"] for r in comparison.evaluations.values()))
    title = ", ".join(comparison.results) + (f" on {' and '.join(inputs)}" if inputs else "")
    return COMPARISON_REPORT.write(directory, inputs, partial(_write_files, comparison, title))


def _write_files(comparison: Comparison, title: str, directory: Path) -> dict[str, Any]:
    """Write the tables and curves, and return the template's context."""
    results = comparison.results
    rows = (row for name, result in results.items() for row in _make_csv_rows(name, result))
    write_csv(directory / "rates.csv", _CSV_HEADER, rows)
    (directory / "rates.tex").write_text(_format_latex_table(comparison), "utf-8")
    figures = {
        "cmc": overlay_cmcs({name: result.cmc for name, result in results.items()}),
        "det": overlay_dets({name: result.errors for name, result in results.items()}),
    }
    plots = {}
    for name, figure in figures.items():
        with rc_context({"pdf.fonttype": 42}):  # publishers reject the default Type 3 fonts
            figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})
        figure.savefig(png := io.BytesIO(), format="png", dpi=300)
        plots[name] = make_data_url(png.getvalue())
    return {
        "title": title,
        "comparison": comparison,
        "protocol": describe_protocol(comparison),
        "tables": list(make_comparison_tables(comparison)),
        "summary": summarize_tests(comparison) if comparison.pairs else None,
        "view_tables": [
            tables.make_cross_view_table(f"{name}, {condition}", table)
            for name, result in results.items()
            for condition, table in _get_cross_view_tables(result).items()
        ],
        "plots": plots,
    }


def _describe_result(result: Result) -> dict[str, str]:
    if isinstance(result, Evaluation):
        return tables.describe_protocol(result)
    probes = f"{result.probes}{tables.format_non_mated_count(result.impostors)}"
    return {"Rule": str(result.rule), "Probes": probes}


def _get_retrieval_columns(comparison: Comparison) -> dict[str, str]:
    has_precision = any(r.overall.mean_ap is not None for r in comparison.results.values())
    return {"mAP": "mean_ap", "mINP": "mean_inp"} if has_precision else {}


def _get_cross_view_tables(result: Result) -> dict[str, CrossViewTable]:
    if isinstance(result, Evaluation):
        return result.cross_view
    return {_OVERALL: result.cross_view} if result.cross_view else {}


def _get_rank1_by_group(comparison: Comparison) -> dict[str, list[float | None]]:
    """Return each condition's rate per method: across views, the mean that papers report."""

    def get_rates(result: Result) -> dict[str, float | None]:
        if not isinstance(result, Evaluation):
            return {"across views": result.cross_view.mean} if result.cross_view else {}
        if result.cross_view:
            return {condition: table.mean for condition, table in result.cross_view.items()}
        rates = {condition: rates.rank1 for condition, rates in result.conditions.items()}
        return rates if len(rates) > 1 else {}

    columns = list(map(get_rates, comparison.results.values()))
    groups = (group for column in columns for group in column)
    return {group: [column.get(group) for column in columns] for group in groups}


def _get_group_title(comparison: Comparison) -> str:
    if any(result.cross_view for result in comparison.results.values()):
        return "Mean rank-1 over the pairs of different views"
    return "Rank-1 by condition"


def _make_pairs_table(comparison: Comparison) -> Table:
    pairs = comparison.pairs
    correction = f", corrected for {len(pairs)} pairs" if len(pairs) > 1 else ""
    rows = [
        [
            f"{pair.a} minus {pair.b}",
            f"{100 * pair.difference:+.1f}",
            " to ".join(f"{100 * bound:+.1f}" for bound in pair.ci),
            f"{pair.p:.3f}" if pair.p >= MIN_PRINTED_P else f"<{MIN_PRINTED_P}",
            str(pair.probes),
            str(pair.people),
        ]
        for pair in pairs
    ]
    headings = ["Difference", "95% interval", "p", "Probes", "Subjects"]
    return Table(f"Differences in rank-1, in points{correction}", headings, [rows])


def _make_csv_rows(name: str, result: Result) -> Iterator[list[object]]:
    conditions = result.conditions if isinstance(result, Evaluation) else {}
    for condition, rates in ((_OVERALL, result.overall), *conditions.items()):
        row: list[object] = [name, condition, rates.probes]
        for metric in _INTERVAL_METRICS:
            row += [getattr(rates, metric), *(getattr(rates, f"{metric}_ci") or (None, None))]
        row += [getattr(rates, metric) for metric in _POINT_METRICS]
        cross_view = _get_cross_view_tables(result).get(condition)
        yield [*row, cross_view and cross_view.to_dict()["mean"]]


def _format_latex_table(comparison: Comparison) -> str:
    """Return a booktabs `tabular` with a row for each method, without intervals."""
    groups = _get_rank1_by_group(comparison)
    groups = groups if len(groups) <= MAX_LATEX_CONDITIONS else {}
    columns = {"Rank-1": "rank1", "Rank-5": "rank5", "EER": "eer"}
    columns |= _get_retrieval_columns(comparison)
    rows = [
        [
            name,
            *(format_percent(rates[index]) for rates in groups.values()),
            *(format_percent(getattr(result.overall, metric)) for metric in columns.values()),
        ]
        for index, (name, result) in enumerate(comparison.results.items())
    ]
    prefix = f"{_get_group_title(comparison)}, then the" if groups else "The"
    lines = [
        f"% {prefix} rates over all probes, in percent. It needs \\usepackage{{booktabs}}.",
        f"\\begin{{tabular}}{{l{'r' * (len(groups) + len(columns))}}}",
        r"\toprule",
        _format_latex_row(["Method", *groups, *columns]),
        r"\midrule",
        *map(_format_latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: list[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return printable.translate(_LATEX_ESCAPES).replace("--", "-{}-{}")
