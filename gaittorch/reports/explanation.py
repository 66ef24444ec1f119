"""Plot the evidence for identification results: a row of panels for each probe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from gaittorch.reports.html import escape_missing_glyphs

# In inches.
WIDTH, ROW_HEIGHT, TEXT_ROW_HEIGHT = 14.0, 3.9, 1.0
MARGIN, PANELS_TOP, PANEL_HEIGHT = 0.2, 1.35, 1.75
BODY_WIDTH, BARS_WIDTH, GAP = 1.2, 1.5, 0.25
SCORES_WIDTH = 2.35
CANDIDATES = 3
MAX_LINE_LENGTH, MAX_NAME_LENGTH = 160, 30
MATCH_COLOR, MISMATCH_COLOR = "#0072b2", "#e69f00"


class PartScores(NamedTuple):
    """One measure of a probe against the candidates, for each body part.

    Attributes:
        spans: Each part's top and bottom on the body, from 0 to 1; None if parts are not spatial.
        values: `(candidates, parts)`.
        thresholds: `(candidates, parts)`: what a value must pass for the part to match.
        is_similarity: Whether higher values are more similar.
    """

    label: str
    spans: list[tuple[float, float]] | None
    values: Tensor
    thresholds: Tensor
    is_similarity: bool

    @property
    def agrees(self) -> Tensor:
        return (
            self.values > self.thresholds if self.is_similarity else self.values < self.thresholds
        )


class CandidateThumbnail(NamedTuple):
    """A candidate, with the GEI of the enrolled sequence that is nearest to the probe."""

    name: Any
    score: float
    gei: Tensor
    sequence_count: int


class Evidence(NamedTuple):
    """What one probe was compared with. `probe` is its GEI, facing the way that it was compared."""

    probe: Tensor
    mirrored: bool
    candidates: list[CandidateThumbnail]
    part_scores: list[PartScores]
    legend: str
    threshold: float | None
    genuine_scores: Tensor
    impostor_scores: Tensor


class Explanation(NamedTuple):
    """`evidence` is None for a probe that could not be compared."""

    probe_name: str
    decision: str
    facts: list[str]
    evidence: Evidence | None = None


def draw_explanations(explanations: Sequence[Explanation]) -> Figure:
    heights = [
        ROW_HEIGHT if explanation.evidence else TEXT_ROW_HEIGHT for explanation in explanations
    ]
    figure = Figure(figsize=(WIDTH, sum(heights)), dpi=110)
    for explanation, top in zip(explanations, np.cumsum([0, *heights]).tolist(), strict=False):
        _Row(figure, top).draw(explanation)
    return figure


class _Row:
    """Positions are in inches from its top left corner. A layout engine would take far longer."""

    def __init__(self, figure: Figure, top: float) -> None:
        self._figure, self._top, self._height = figure, top, figure.get_figheight()

    def draw(self, explanation: Explanation) -> None:
        probe_name, decision, facts, evidence = explanation
        heading = f"{_truncate(probe_name, 75, keep_end=True)}: {_truncate(decision, 45)}"
        self._draw_text(MARGIN, 0.15, heading, fontsize="large", fontweight="bold")
        self._draw_text(MARGIN, 0.42, "\n".join(_truncate(line, MAX_LINE_LENGTH) for line in facts))
        if evidence is None:
            return
        self._draw_gei(MARGIN, evidence.probe, "The probe", "mirrored" if evidence.mirrored else "")
        for rank, (name, score, gei, sequence_count) in enumerate(evidence.candidates):
            left = MARGIN + BODY_WIDTH + GAP + rank * (BODY_WIDTH + BARS_WIDTH + GAP)
            title = f"{rank + 1}. {_truncate(name, MAX_NAME_LENGTH)}\nscore {score:.4f}"
            self._draw_gei(
                left,
                gei,
                title,
                f"nearest of {sequence_count} sequences" if sequence_count > 1 else "1 sequence",
            )
            width = BARS_WIDTH / max(1, len(evidence.part_scores))
            for index, scores in enumerate(evidence.part_scores):
                _draw_part_scores(
                    self._add_axes(left + BODY_WIDTH + 0.1 + index * width, width - 0.15),
                    scores,
                    rank,
                )
        _draw_scores(self._add_axes(WIDTH - MARGIN - SCORES_WIDTH, SCORES_WIDTH), evidence)
        self._draw_text(MARGIN, ROW_HEIGHT - 0.33, evidence.legend, fontsize="small", color="0.35")

    def _draw_gei(self, left: float, gei: Tensor, title: str, caption: str) -> None:
        axes = self._add_axes(left, BODY_WIDTH)
        axes.imshow(gei.numpy(), cmap="gray", vmin=0, vmax=1, aspect="auto")
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(caption, fontsize="small")
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)

    def _add_axes(self, left: float, width: float) -> Axes:
        bottom = self._to_figure_y(PANELS_TOP + PANEL_HEIGHT)
        return self._figure.add_axes(
            (left / WIDTH, bottom, width / WIDTH, PANEL_HEIGHT / self._height)
        )

    def _draw_text(self, left: float, y: float, text: str, **style: Any) -> None:
        self._figure.text(
            left / WIDTH, self._to_figure_y(y), text, va="top", parse_math=False, **style
        )

    def _to_figure_y(self, y: float) -> float:
        return 1 - (self._top + y) / self._height


def _draw_part_scores(axes: Axes, scores: PartScores, rank: int) -> None:
    count = scores.values.shape[1]
    centers = np.mean(scores.spans, axis=1) if scores.spans else (np.arange(count) + 0.5) / count
    thickness = 0.8 * min(np.diff(centers).min(initial=1), 0.15)
    colors = [MATCH_COLOR if agrees else MISMATCH_COLOR for agrees in scores.agrees[rank].tolist()]
    axes.barh(centers, scores.values[rank].numpy(), thickness, color=colors)
    axes.vlines(
        scores.thresholds[rank].numpy(), centers - thickness / 2, centers + thickness / 2, "black"
    )
    end = (
        1
        if scores.is_similarity
        else max(1e-6, 1.05 * float(scores.values.maximum(scores.thresholds).max()))
    )
    axes.set(xlim=(0, end), ylim=(1, 0), yticks=[])
    axes.set_xticks([0, end], ["0", f"{end:.2g}"], fontsize="x-small")
    axes.set_xlabel(scores.label, fontsize="small", labelpad=0)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_scores(axes: Axes, evidence: Evidence) -> None:
    score, labels = evidence.candidates[0].score, []
    kinds = (
        ("impostors", evidence.impostor_scores, "0.45"),
        ("genuine", evidence.genuine_scores, MATCH_COLOR),
    )
    for row, (kind, scores, color) in enumerate(kinds):
        # Steps of the golden ratio scatter the dots evenly, and the same way each time.
        heights = row - 0.3 + 0.6 * (np.arange(len(scores)) * 0.618 % 1)
        axes.scatter(scores.numpy(), heights, 9, color, alpha=0.6, linewidths=0, clip_on=False)
        below = f"{int((scores < score).sum())} of {len(scores)}\nare lower"
        labels.append(f"{kind}:\n{below}" if len(scores) else f"{kind}:\nno trials")
    axes.axvline(score, color="#d55e00", label="best score", clip_on=False)
    if evidence.threshold is not None:
        axes.axvline(evidence.threshold, color="black", linestyle="--", label="threshold")
    axes.set(xlim=(0, 1), ylim=(-0.5, 1.5))
    axes.set_yticks([0, 1], labels)
    axes.tick_params(labelsize="small")
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small"
    )


def _truncate(name: object, max_length: int, *, keep_end: bool = False) -> str:
    text = escape_missing_glyphs(name)
    if len(text) <= max_length:
        return text
    return f"…{text[1 - max_length :]}" if keep_end else f"{text[: max_length - 1]}…"
