"""Plot CMC curves, DET curves and score histograms."""

from collections.abc import Iterable, Mapping, Sequence
from textwrap import fill
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.reports.html import escape_missing_glyphs
from gaittorch.retrieval.metrics import ErrorCounts

MAX_RANK = 20
BIN_COUNT = 50
DET_TICKS = (0.1, 0.5, 2, 5, 10, 20, 40, 60, 80)  # percent; they also bound the axes
HIGH_DET_TICKS = (95, 99.9)  # added if an EER is near the last of `DET_TICKS`, or beyond it
COLUMN_SIZE = (3.3, 2.5)  # inches, without the legend
FONT_SIZE = 8
LEGEND_WIDTH = 36  # characters
LINE_STYLES, MARKERS = ("-", "--", "-.", ":"), "os^DvP*"


def plot_cmc(cmc: Tensor) -> Figure:
    """Plot the rank-k rates `(K,)` up to `MAX_RANK`."""
    figure, axes = _make_figure("CMC")
    _draw_cmcs(axes, [cmc])
    return figure


def plot_det(errors: ErrorCounts) -> Figure:
    """Plot FNMR against FMR on probit scales. Rates below an axis's range are clamped to it."""
    figure, axes = _make_figure(f"DET (EER {errors.compute_equal_error().rate:.1%})")
    _draw_dets(axes, [errors])
    return figure


def overlay_cmcs(cmcs: Mapping[str, Tensor]) -> Figure:
    """Plot the CMC curves of several methods, at the column width of a paper."""
    figure, axes = _make_column_figure()
    _add_legend(figure, _draw_cmcs(axes, list(cmcs.values())), cmcs)
    return figure


def overlay_dets(errors: Mapping[str, ErrorCounts]) -> Figure:
    """Plot the DET curves of several methods, at the column width of a paper."""
    figure, axes = _make_column_figure()
    _add_legend(figure, _draw_dets(axes, list(errors.values())), errors)
    return figure


def plot_histograms(errors: ErrorCounts) -> Figure:
    """Plot the genuine and impostor score distributions, on a log scale to show the tails."""
    thresholds, totals = errors.thresholds.numpy(), errors.genuine + errors.impostor
    # The bins span the last threshold below all scores to the first one above them.
    first, last = int((totals[1:-1:2] == 0).sum()) - 1, int((totals[2::2] < totals[-1]).sum())
    edges = np.histogram_bin_edges(thresholds.take([first, last], mode="clip"), BIN_COUNT)
    figure, axes = _make_figure("Scores")
    axes.set(xlabel="Score", ylabel="Frequency, %")
    distributions = ("impostor", "0.5", errors.impostor), ("genuine", "C0", errors.genuine)
    for label, color, counts in distributions:
        cumulative = np.interp(
            edges[1:-1], thresholds, (counts[2::2].double() / counts[-1]).numpy()
        )
        percents = 100 * np.diff(cumulative, prepend=0, append=1)
        axes.stairs(percents, edges, fill=True, alpha=0.6, color=color, label=label)
    axes.set_yscale("log")
    axes.set_ylim(min(1, axes.get_ylim()[0]), 100)
    axes.locator_params("x", nbins=5)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
    return figure


def _draw_cmcs(axes: Axes, cmcs: Sequence[Tensor]) -> list[Line2D]:
    curves = [100 * cmc[:MAX_RANK].cpu().numpy() for cmc in cmcs]
    lines = [
        axes.plot(range(1, len(rates) + 1), rates, clip_on=False, **_get_line_style(index))[0]
        for index, rates in enumerate(curves)
    ]
    last = max(map(len, curves))
    axes.set(xlabel="Rank", ylabel="Identification rate, %")
    axes.set_ylim(max(0, min(90, *(rates[0] - 5 for rates in curves))), 100)
    axes.set_xticks(range(1, last + 1) if last <= 10 else [1, *range(5, last + 1, 5)])
    return lines


def _draw_dets(axes: Axes, errors: Sequence[ErrorCounts]) -> list[Line2D]:
    """Draw each curve with a marker at its equal error rate."""
    lines = []
    for index, counts in enumerate(errors):
        (fmr, fnmr), eer = counts.compute_roc(), counts.compute_equal_error().rate
        eer_index = int((fnmr < fmr).sum())
        x, y = (np.insert(rates.cpu().numpy(), eer_index, eer) for rates in (fmr, fnmr))
        lines += axes.plot(
            _compute_probits(x),
            _compute_probits(y),
            markevery=[eer_index],
            zorder=3,
            **_get_line_style(index),
        )
    max_eer = max(counts.compute_equal_error().rate for counts in errors)
    percents = DET_TICKS + (HIGH_DET_TICKS if 100 * max_eer > DET_TICKS[-2] else ())
    ticks, labels = _compute_probits(np.array(percents) / 100), [f"{tick:g}" for tick in percents]
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    limits = ticks[0] - 0.1, ticks[-1]
    axes.set(xlim=limits, ylim=limits, xlabel="FMR, %", ylabel="FNMR, %")
    return lines


def _get_line_style(index: int) -> dict[str, Any]:
    """Vary the line style and marker as well as the color, for grayscale print."""
    return {
        "color": f"C{index}",
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
        "linewidth": 1.2,
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "markerfacecolor": "none",
    }


def _make_figure(title: str, size: tuple[float, float] = (4, 3.6)) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, dpi=160, layout="constrained")
    axes = figure.add_subplot(title=title, axisbelow=True)
    axes.grid(color="0.9")
    return figure, axes


def _make_column_figure() -> tuple[Figure, Axes]:
    figure, axes = _make_figure("", COLUMN_SIZE)
    axes.tick_params(labelsize=FONT_SIZE)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(FONT_SIZE + 1)
    return figure, axes


def _add_legend(figure: Figure, lines: list[Line2D], names: Iterable[str]) -> None:
    """Add the legend below the axes, and extend the figure by its height."""
    labels = [fill(escape_missing_glyphs(name), LEGEND_WIDTH) for name in names]
    columns = min(len(labels), max(1, (LEGEND_WIDTH + 8) // (max(map(len, labels)) + 8)))
    legend = figure.legend(
        lines,
        labels,
        loc="outside lower center",
        ncols=columns,
        fontsize=FONT_SIZE,
        frameon=False,
        columnspacing=1,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_figheight(COLUMN_SIZE[1] + legend.get_window_extent().height / figure.dpi)


def _compute_probits(rates: NDArray[np.float64]) -> NDArray[np.float64]:
    min_rate = DET_TICKS[0] / 100
    return torch.special.ndtri(torch.from_numpy(rates).clamp(min_rate, 1 - min_rate)).numpy()
