"""IOSPM's verification protocol: train the fusion on half of the subjects, and test on the rest.

This is section V of Makihara, Rossa and Yagi, "Gait recognition using images of oriented smooth
pseudo motion", and gives its table I and figures 4 and 6.
"""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.models.iospm.orientation import ORIENTATIONS
from gaittorch.models.iospm.score_fusion import ScoreFusion, compute_subject_scores
from gaittorch.retrieval.metrics import ErrorCounts, compute_equal_error

SUBSETS = ("training", "test")
MODALITIES = ("shape", "motion", "fused")
MIN_SPLIT_SUBJECTS = 4
MAX_SCATTER_POINTS = 3000  # of each class in a panel
MIN_ROC_LIMIT = 30  # percent; the axes extend to twice the highest EER if that is more


@dataclass(frozen=True)
class SubsetScores:
    """One half's probes against its gallery."""

    distances: Tensor  # (sequence pairs, 9), normalized
    is_genuine: Tensor  # (sequence pairs,)
    scores: dict[str, tuple[Tensor, Tensor]]  # genuine and impostor, by modality


@dataclass(frozen=True)
class Splits:
    """The result of `run_splits`.

    Attributes:
        eers: `eers[subset][modality]` has one EER for each split.
        weights: The fusion weights of each split.
        first: The scores of the first split, by subset.
    """

    eers: dict[str, dict[str, list[float]]]
    weights: list[list[float]]
    first: dict[str, SubsetScores]

    def summary(self, half: str, cue: str) -> tuple[float, float]:
        """Return the mean and sample standard deviation of `eers[half][cue]`."""
        eers = self.eers[half][cue]
        return statistics.fmean(eers), statistics.stdev(eers) if len(eers) > 1 else 0.0

    def to_dict(self) -> dict[str, Any]:
        def make_entry(subset: str, modality: str) -> dict[str, Any]:
            mean, deviation = self.summary(subset, modality)
            return {"mean": mean, "std": deviation, "eers": self.eers[subset][modality]}

        table = {subset: {m: make_entry(subset, m) for m in MODALITIES} for subset in SUBSETS}
        return table | {"weights": self.weights}


def run_splits(
    distances: Tensor, truth: Tensor, owners: Tensor, *, count: int, normalisation: str, seed: int
) -> Splits:
    """Train and test the score fusion on random halves of the subjects, which share no sequence.

    Args:
        distances: `(P, G, 9)`, on the CPU; NaN where a pair was not compared.
        truth: `(P,)`, each probe's subject index. A negative one excludes a non-mated probe.
        owners: `(G,)`, each gallery sequence's subject index.
        count: The number of splits.
        normalisation: The parameter of `ScoreFusion`.
        seed: For the splits.

    Raises:
        GaitError: If fewer than four subjects have a mated probe.
    """
    subjects = truth[truth >= 0].unique()
    if len(subjects) < MIN_SPLIT_SUBJECTS:
        raise GaitError(
            f"splits needs at least {MIN_SPLIT_SUBJECTS} subjects with probes, not {len(subjects)}"
        )
    generator = torch.Generator().manual_seed(seed)
    splits = Splits({subset: {m: [] for m in MODALITIES} for subset in SUBSETS}, [], {})
    for _ in range(count):
        shuffled = subjects[torch.randperm(len(subjects), generator=generator, device="cpu")]
        blocks = []
        for half in shuffled.chunk(2):
            rows, columns = torch.isin(truth, half), torch.isin(owners, half)
            blocks.append((distances[rows][:, columns], truth[rows], owners[columns]))
        training_distances, probe_subjects, gallery_subjects = blocks[0]
        is_genuine = probe_subjects[:, None] == gallery_subjects
        fusion = ScoreFusion(normalisation).fit(
            [(training_distances, is_genuine)], distances.device
        )
        splits.weights.append(fusion.weights.tolist())
        for subset, block in zip(SUBSETS, blocks, strict=True):
            subset_scores = _score_subset(fusion, *block)
            splits.first.setdefault(subset, subset_scores)
            for modality, scores in subset_scores.scores.items():
                splits.eers[subset][modality].append(compute_equal_error(*scores).rate)
    return splits


def _score_subset(
    fusion: ScoreFusion, distances: Tensor, probe_subjects: Tensor, gallery_subjects: Tensor
) -> SubsetScores:
    normalized = fusion.normalize_distances(distances)
    modality_scores = -normalized[..., 0], -normalized[..., 1:].mean(2), fusion(distances)
    subjects, columns = gallery_subjects.unique(return_inverse=True)
    is_mated = probe_subjects[:, None] == subjects
    scores = {}
    for modality, sequence_scores in zip(MODALITIES, modality_scores, strict=True):
        subject_scores = compute_subject_scores(sequence_scores, columns, len(subjects))
        scores[modality] = subject_scores[is_mated], subject_scores[~is_mated]
    is_compared = ~distances[..., 0].isnan()
    is_genuine = probe_subjects[:, None] == gallery_subjects
    return SubsetScores(normalized[is_compared], is_genuine[is_compared], scores)


def plot_splits(splits: Splits) -> Figure:
    """Plot shape against motion distances, and the ROC curves, for the first split.

    Args:
        splits: The `splits` of a result of `evaluate(data, method="iospm", splits=5)`.

    Returns:
        A Matplotlib figure, like figures 4 and 6 of the IOSPM paper.
    """
    figure = Figure(figsize=(15, 9), layout="constrained")
    grid = figure.add_gridspec(2, 1)
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    upper.suptitle("Shape against motion (z-normalized distances)")
    lower.suptitle("ROC")
    max_eer = max(splits.eers[subset][m][0] for subset in SUBSETS for m in MODALITIES)
    limits = 0, min(100, max(MIN_ROC_LIMIT, 2 * 100 * max_eer))
    panels = upper.subplots(len(SUBSETS), ORIENTATIONS, sharex=True, sharey=True)
    for subset, row, roc_axes in zip(SUBSETS, panels, lower.subplots(1, len(SUBSETS)), strict=True):
        subset_scores = splits.first[subset]
        for label, color, is_genuine in (("impostor", "0.65", False), ("genuine", "C3", True)):
            pairs = subset_scores.distances[subset_scores.is_genuine == is_genuine]
            points = pairs[:: 1 + len(pairs) // MAX_SCATTER_POINTS].numpy()
            for orientation, panel in enumerate(row, 1):
                panel.scatter(points[:, 0], points[:, orientation], s=3, c=color, label=label)
        row[0].set_ylabel(f"Motion, {subset}")
        for modality, scores in subset_scores.scores.items():
            errors = ErrorCounts.from_scores(*scores)
            fmr, fnmr = errors.compute_roc()
            label = f"{modality} (EER {errors.compute_equal_error().rate:.1%})"
            roc_axes.plot(100 * fmr.numpy(), 100 * fnmr.numpy(), label=label)
        roc_axes.axline((0, 0), slope=1, color="0.8", linewidth=1)
        roc_axes.set(title=f"{subset.capitalize()} subjects", xlim=limits, ylim=limits)
        roc_axes.set(xlabel="FMR, %", ylabel="FNMR, %")
        roc_axes.legend()
    for orientation, (top, bottom) in enumerate(panels.T):
        top.set_title(f"Orientation {orientation}", fontsize="medium")
        bottom.set_xlabel("Shape")
    panels[0, 0].legend(markerscale=3, fontsize="small")
    return figure
