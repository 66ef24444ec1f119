"""The VI-MGR paper's plots: rates of a sweep (figures 10-12) and scale selection (6-9)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.defaults import SCALE_HEIGHT
from gaittorch.retrieval.metrics import compute_wilson_interval
from gaittorch.sweeps.result import Sweep, describe_scales
from gaittorch.sweeps.scales import SampleCurve, ScaleProposal

MIN_LOG_AXIS_RATIO = 20  # an axis is logarithmic if max / min reaches this
MAX_MARKERS = 25
MAX_CONDITIONS = 2  # rows of same-subject pairs; the paper shows a bag and a coat
SIGMA_LABEL = f"Sigma, in pixels at a height of {SCALE_HEIGHT}"


def plot_sweep(result: Sweep) -> Figure:
    """Plot rank-1 against L, against N and by condition, for each of those that the sweep varies.

    Each scale set has a color. Lines and bars are means over the repeats. Light bands and error
    bars are 95% Wilson intervals that assume independent probes, and dark bands span the repeats.
    With several conditions, the lines show W-AvgI (equation 20).

    Args:
        result: From `sweep` or `sweep_folder`.

    Returns:
        A Matplotlib figure, which `savefig` writes to a file.
    """
    dim_index, size_index = result.reference
    dim, size = result.describe_reference_dim(), result.n_subspaces[size_index]
    rates, by_condition = result.weighted.rank1, len(result.conditions) > 1
    sizes, dims = [result.n_subspaces] * len(result.scales), result.effective_subspace_dim.tolist()
    curves = []
    if len(set(result.n_subspaces)) > 1:
        curves.append((f"N = {dim}", "Subspaces, L", sizes, rates[:, dim_index]))
    if len(set(result.subspace_dim)) > 1:
        curves.append(
            (f"L = {size:,}", "Dimension of a subspace, N", dims, rates[:, :, size_index])
        )
    panel_count = len(curves) + (by_condition or not curves)
    figure = Figure(figsize=(1.5 + 4.5 * panel_count, 4.2), layout="constrained")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    for panel, (title, axis, values, lines) in zip(panels, curves, strict=False):
        _plot_curves(panel, values, lines, result.weighted.probes)
        panel.set(title=title, xlabel=axis, ylabel=f"Rank-1{' W-AvgI' * by_condition}, %")
    if panel_count > len(curves):
        _plot_conditions(panels[-1], result)
        panels[-1].set(title=f"N = {dim}, L = {size:,}", ylabel="Rank-1, %")
    figure.legend(
        panels[0].lines if curves else panels[0].containers[1::2],
        [describe_scales(scales, ", ") for scales in result.scales],
        title="Scales",
        loc="outside right upper",
    )
    band_note = "; dark bands span the repeats" * (bool(curves) and len(result.seeds) > 1)
    figure.supxlabel(
        f"95% intervals over the {result.overall.probes:,} probes{band_note}", fontsize="small"
    )
    return figure


def _compute_intervals(
    percents: NDArray[np.float64], probe_counts: Sequence[int]
) -> NDArray[np.float64]:
    """Return the lower and upper bounds `(2, n)`, in percent."""
    pairs = zip(percents / 100, probe_counts, strict=True)
    return 100 * np.array([compute_wilson_interval(rate, count) for rate, count in pairs]).T


def _plot_curves(panel: Axes, values: list[list[int]], lines: Tensor, probe_count: int) -> None:
    """`values` is `(scale sets, points)`, and `lines` is `(scale sets, points, repeats)`."""
    for line_values, line in zip(values, 100 * lines.numpy(), strict=True):
        x, unique_indices = np.unique(line_values, return_index=True)
        line = line[unique_indices]
        (artist,) = panel.plot(x, line.mean(1), marker="." if len(x) <= MAX_MARKERS else "")
        color = artist.get_color()
        low, high = _compute_intervals(line.mean(1), [probe_count] * len(x))
        panel.fill_between(x, low, high, color=color, alpha=0.12, lw=0)
        panel.fill_between(x, line.min(1), line.max(1), color=color, alpha=0.3, lw=0)
    if np.max(values) >= MIN_LOG_AXIS_RATIO * np.min(values):
        panel.set_xscale("log")
    else:
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.grid(color="0.92")


def _plot_conditions(panel: Axes, result: Sweep) -> None:
    dim_index, size_index = result.reference
    groups = result.conditions or {"all": result.overall}
    bars = 100 * np.stack(
        [rates.rank1[:, dim_index, size_index].numpy() for rates in groups.values()], axis=1
    )
    x, width = np.arange(len(groups)), 0.8 / len(bars)
    for index, rates in enumerate(bars):
        mean = rates.mean(1)
        errors = np.abs(
            _compute_intervals(mean, [group.probes for group in groups.values()]) - mean
        )
        shift = (index - (len(bars) - 1) / 2) * width
        panel.bar(x + shift, mean, width, yerr=errors, color=f"C{index}", alpha=0.8)
        average = 100 * float(result.weighted.mean_rank1[index, dim_index, size_index])
        panel.axhline(average, color=f"C{index}", linestyle="--", linewidth=1)
    panel.set_xticks(x, [str(name) for name in groups], parse_math=False)
    panel.set(xlabel="Condition; dashed lines are W-AvgI", ylim=(0, 102))


def plot_scales(proposal: ScaleProposal) -> Figure:
    """Plot the curves that determine the scales, and example entropy curves in the three ranges.

    Args:
        proposal: From `propose_scales`.

    Returns:
        A Matplotlib figure, which `savefig` writes to a file.
    """
    pairs = _select_example_pairs(proposal.samples)
    figure = Figure(figsize=(11, 3.6 + 2.4 * len(pairs)), layout="constrained")
    grid = figure.add_gridspec(1 + len(pairs), 1, height_ratios=[1.5] + [1] * len(pairs))
    overview, *rows = (figure.add_subfigure(grid[row]) for row in range(1 + len(pairs)))

    overview.suptitle("Proposed scales: " + ", ".join(f"{scale:g}" for scale in proposal.scales))
    focus, differences = overview.subplots(1, 2)
    focus.plot(proposal.sigmas, proposal.focus, marker=".")
    focus.set_ylabel("Normalized focus value")
    differences.plot(proposal.sigmas, proposal.between, label="different subjects")
    if proposal.within is not None:
        differences.plot(proposal.sigmas, proposal.within, label="same subject")
    differences.set_ylabel("RMS difference in normalized entropy")
    differences.legend()
    for panel in (focus, differences):
        _mark_ranges(panel, proposal)
    for row, (title, pair) in zip(rows, pairs, strict=True):
        row.suptitle(title)
        _plot_pair(row, proposal, pair)
    return figure


def _mark_ranges(panel: Axes, proposal: ScaleProposal) -> None:
    for (first, last), scale in zip(proposal.ranges, proposal.scales, strict=True):
        panel.axvspan(first - 0.4, last + 0.4, color="0.92", zorder=0)
        panel.axvline(scale, color="0.4", linestyle=":", linewidth=1)
    panel.set_xlabel(SIGMA_LABEL)
    panel.set_ylim(bottom=0)


def _plot_pair(row: SubFigure, proposal: ScaleProposal, pair: Sequence[SampleCurve]) -> None:
    panels = row.subplots(1, len(proposal.ranges))
    for index, (panel, (first, last)) in enumerate(zip(panels, proposal.ranges, strict=True), 1):
        window = slice(proposal.sigmas.index(first), proposal.sigmas.index(last) + 1)
        for sample in pair:
            panel.plot(proposal.sigmas[window], sample.entropy[window], marker=".")
        panel.set_xlabel(f"Sigma in R{index}")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panels[0].set_ylabel("Normalized entropy")
    names = [
        f"{sample.label}" + ("" if sample.condition is None else f", {sample.condition}")
        for sample in pair
    ]
    for text in panels[0].legend(panels[0].lines, names).get_texts():
        text.set_parse_math(False)  # labels are user input, not TeX


def _select_example_pairs(samples: list[SampleCurve]) -> list[tuple[str, list[SampleCurve]]]:
    """Pair a sample of the most frequent condition with an impostor and with genuine samples."""
    counts = Counter(sample.condition for sample in samples)
    first = max(samples, key=lambda sample: counts[sample.condition])
    others = [sample for sample in samples if sample is not first and sample.view == first.view]
    impostors = [sample for sample in others if sample.label != first.label]
    impostors.sort(key=lambda sample: sample.condition != first.condition)
    genuine = {sample.condition: sample for sample in others if sample.label == first.label}
    if len(genuine) > 1:
        genuine.pop(first.condition, None)
    return [("Different subjects", [first, other]) for other in impostors[:1]] + [
        ("Same subject", [first, other]) for other in list(genuine.values())[:MAX_CONDITIONS]
    ]
