"""Ranks, error rates and confidence intervals. Higher scores mean greater similarity."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.backends import sort_values

type Interval = tuple[float, float]

Z_95 = 1.959963984540054
MAX_THRESHOLDS = 2**17  # more genuine scores than this are subsampled evenly


def compute_ranks(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the 1-based rank of column `targets[p]` in each row. Ties count against it."""
    return (scores >= scores.gather(1, targets[:, None])).sum(1)


class EqualError(NamedTuple):
    rate: float
    threshold: float


@dataclass(frozen=True, eq=False)
class ErrorCounts:
    """Cumulative histograms of genuine and impostor scores. Counts at equal thresholds add up.

    Attributes:
        thresholds: `(T,)`, ascending. The ROC is exact if they include every genuine score, since
            the FNMR is constant between two of those.
        genuine, impostor: `(2T + 2,)`: 0, then the number of scores `<` and `<=` each threshold,
            then the total.
    """

    thresholds: Tensor
    genuine: Tensor
    impostor: Tensor

    @classmethod
    def from_scores(cls, genuine: Tensor, impostor: Tensor) -> ErrorCounts:
        """Count two 1-D tensors of scores exactly."""
        thresholds = genuine.unique()
        return cls(
            thresholds, _count_below(genuine, thresholds), _count_below(impostor, thresholds)
        )

    @classmethod
    def from_all_scores(
        cls, scores: Tensor, genuine: Tensor, thresholds: Tensor, ignored: Tensor | None = None
    ) -> ErrorCounts:
        """Count 1-D `scores` that include `genuine` and `ignored`, which saves masking them out."""
        genuine_counts = _count_below(genuine, thresholds)
        impostor_counts = _count_below(scores, thresholds) - genuine_counts
        if ignored is not None:
            impostor_counts -= _count_below(ignored, thresholds)
        return cls(thresholds, genuine_counts, impostor_counts)

    def __add__(self, other: ErrorCounts) -> ErrorCounts:
        return ErrorCounts(
            self.thresholds, self.genuine + other.genuine, self.impostor + other.impostor
        )

    def compute_roc(self) -> tuple[Tensor, Tensor]:
        """Return the FMR and FNMR. Points `2k + 1` and `2k + 2` bracket `thresholds[k]`."""
        fmr = 1 - self.impostor.double() / self.impostor[-1]
        return fmr, self.genuine.double() / self.genuine[-1]

    def compute_equal_error(self) -> EqualError:
        """Interpolate the ROC linearly to the point where FMR equals FNMR."""
        fmr, fnmr = self.compute_roc()
        gap = fnmr - fmr
        end = int((gap < 0).sum())
        weight = gap[end - 1] / (gap[end - 1] - gap[end])
        rate = torch.lerp(fnmr[end - 1], fnmr[end], weight)
        threshold = self.thresholds[min((end - 1) // 2, len(self.thresholds) - 1)]
        return EqualError(float(rate), float(threshold))


def _count_below(scores: Tensor, thresholds: Tensor) -> Tensor:
    sorted_scores = sort_values(scores)
    sides = [torch.searchsorted(sorted_scores, thresholds, right=right) for right in (False, True)]
    counts = torch.stack(sides, dim=1).flatten()
    return torch.cat([counts.new_zeros(1), counts, counts.new_full((1,), len(scores))])


def select_thresholds(genuine_chunks: Iterable[Tensor], max_score_count: int) -> Tensor:
    """Return thresholds for `ErrorCounts` from 1-D chunks of at most `max_score_count` in all."""
    stride = max(1, math.ceil(max_score_count / MAX_THRESHOLDS))
    offset, samples = 0, []
    for chunk in genuine_chunks:
        samples.append(chunk[-offset % stride :: stride].clone())
        offset += len(chunk)
    return torch.cat(samples).unique()


def compute_equal_error(genuine: Tensor, impostor: Tensor) -> EqualError:
    """Return the EER of two 1-D tensors of scores, and the genuine score at which it occurs."""
    return ErrorCounts.from_scores(genuine, impostor).compute_equal_error()


def compute_clustered_variance(event_counts: Tensor, trial_counts: Tensor, rate: float) -> float:
    """Estimate the variance of `event_counts.sum()` from two or more subjects' totals, `(S,)`."""
    residuals = event_counts - rate * trial_counts.double()
    return float(residuals.square().sum()) * len(residuals) / (len(residuals) - 1)


def estimate_effective_trials(events: Tensor, subjects: Tensor) -> float:
    """Return the effective sample size of bool `events` `(P,)` that are clustered by subject.

    One subject's probes tend to fail together, so P is divided by the design effect: the ratio of
    the clustered variance to the binomial variance.
    """
    _, subject_indices, trial_counts = subjects.unique(return_inverse=True, return_counts=True)
    trial_count, rate = len(events), float(events.double().mean())
    if len(trial_counts) == 1 or rate in (0, 1):
        return trial_count  # the design effect is undefined
    event_counts = torch.bincount(subject_indices[events], minlength=len(trial_counts))
    variance = compute_clustered_variance(event_counts, trial_counts, rate)
    return trial_count / max(1.0, variance / (trial_count * rate * (1 - rate)))


def compute_wilson_interval(rate: float, trial_count: float) -> Interval:
    """Return the 95% Wilson score interval of a proportion."""
    prior = Z_95**2 / trial_count
    center = (rate + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * rate * (1 - rate) + prior**2 / 4) / (1 + prior)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return max(0.0, min(rate, center - margin)), min(1.0, max(rate, center + margin))
