"""Score-level fusion: z-normalization and linear logistic regression (section IV)."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.models.iospm.orientation import ORIENTATIONS
from gaittorch.ops.segments import reduce_by_subject
from gaittorch.ops.solvers import converge, get_tolerance
from gaittorch.ops.state import AutoBufferModule

NORMALIZATIONS = ("probe", "global")
# Equation 17's weights without training data, shape first. They are equal for all orientations,
# and give motion about half of the weight of shape.
DEFAULT_WEIGHTS = (3.0, *[0.2] * ORIENTATIONS)
DEFAULT_BIAS = -6.0
# The ridge toward those weights, times the number of genuine pairs. A small gallery is linearly
# separable, so that unregularized weights would diverge.
PRIOR_STRENGTH = 2.5
MAX_CLOSER_IMPOSTOR_FRACTION = 0.2  # see `mask_outlier_pairs`
MAX_NEWTON_STEPS = 100
LINE_SEARCH_STEPS = 12


class ScoreFusion(AutoBufferModule):
    """Maps `(P, G, 9)` distances to the float64 log odds `(P, G)` that a pair is genuine.

    NaN marks a pair that is not compared.

    Args:
        normalization: "probe" uses each probe's mean and standard deviation over the gallery, and
            "global" those of all training pairs.
    """

    # The first four names are keys in model files.
    weights: Tensor
    bias: Tensor
    mean: Tensor
    deviation: Tensor
    is_trained: Tensor  # false while the weights are the defaults

    def __init__(self, normalization: str) -> None:
        super().__init__()
        self.normalization = normalization

    def fit(self, blocks: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> Self:
        """Train on blocks of distances, each with its `(P, G)` mask of genuine pairs.

        Unless there are both genuine and impostor pairs, the weights are the defaults.
        """
        weights = torch.tensor(DEFAULT_WEIGHTS, dtype=torch.float64, device=device)
        bias, empty = weights.new_tensor(DEFAULT_BIAS), weights.new_empty(0, len(weights))
        pairs = torch.cat([empty, *(distances.flatten(0, 1) for distances, _ in blocks)])
        self.mean, self.deviation = _compute_moments(pairs, 0)

        masked = [(distances, labels, ~distances[..., 0].isnan()) for distances, labels in blocks]
        is_genuine = torch.cat([empty[:, 0].bool(), *(labels[mask] for _, labels, mask in masked)])
        genuine_count = int(is_genuine.sum())
        has_both_classes = 0 < genuine_count < len(is_genuine)
        if has_both_classes:
            features = torch.cat(
                [self.normalize_distances(distances)[mask] for distances, _, mask in masked]
            )
            weights, bias = fit_logistic_regression(
                -features, is_genuine, prior=weights, ridge=PRIOR_STRENGTH / genuine_count
            )
        self.weights, self.bias = weights, bias
        self.is_trained = is_genuine.new_tensor(has_both_classes)
        return self

    def normalize_distances(self, distances: Tensor) -> Tensor:
        """Z-normalize each of the nine distances."""
        if self.normalization == "probe":
            mean, deviation = _compute_moments(distances, 1)
        else:
            mean, deviation = self.mean, self.deviation
        return (distances.double() - mean) / deviation

    def fuse_distances(self, distances: Tensor) -> Tensor:
        """Equation 17: the weighted sum of the normalized distances."""
        return self.normalize_distances(distances) @ self.weights.double()

    def forward(self, distances: Tensor) -> Tensor:
        return self.bias - self.fuse_distances(distances)


def _compute_moments(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation, ignoring NaN. A zero deviation becomes 1."""
    values = values.double()
    mean = values.nanmean(axis, keepdim=True)
    deviation = (values - mean).square().nanmean(axis, keepdim=True).sqrt()
    return mean.nan_to_num(), torch.where(deviation > 1e-6 * mean, deviation, 1)


def fit_logistic_regression(
    features: Tensor, is_positive: Tensor, *, prior: Tensor, ridge: float
) -> tuple[Tensor, Tensor]:
    """Return the weights `(D,)` and bias of `P(positive) = sigmoid(features @ weights + bias)`.

    They minimize the class-balanced log loss plus `ridge * |weights - prior| ** 2 / 2`. With a
    positive ridge that is strictly convex, so Newton's method with a line search converges.
    """
    design = F.pad(features.double(), (0, 1), value=1)
    center = F.pad(prior.to(design), (0, 1))
    penalty = F.pad(design.new_full(prior.shape, ridge), (0, 1)).diag()
    sign = 2 * is_positive.to(design) - 1
    row_weights = 0.5 / torch.where(is_positive, is_positive.sum(), (~is_positive).sum()).to(design)
    step_sizes = 0.5 ** torch.arange(LINE_SEARCH_STEPS, dtype=design.dtype, device=design.device)

    def step(theta: Tensor) -> tuple[list[Tensor], Tensor]:
        error = torch.sigmoid(-sign * (design @ theta[0]))
        gradient = penalty @ (theta[0] - center) - (row_weights * sign * error) @ design
        hessian = penalty + design.T * (row_weights * error * (1 - error)) @ design
        candidates = theta - step_sizes[:, None] * torch.linalg.solve(hessian, gradient)
        losses = F.softplus(-sign * (candidates @ design.T)) @ row_weights
        losses += ((candidates - center) @ penalty * (candidates - center)).sum(1) / 2
        return [candidates[losses.argmin(0, keepdim=True)]], gradient.abs().amax(0, keepdim=True)

    initial = torch.zeros_like(center)[None]
    (theta,), _ = converge(step, [initial], [], get_tolerance(design.dtype), MAX_NEWTON_STEPS)
    return theta[0, :-1], theta[0, -1]


def mask_outlier_pairs(distances: Tensor, is_genuine: Tensor) -> Tensor:
    """Set to NaN the genuine pairs that the default weights rank among the impostors.

    A gallery often has one subject walking in both directions. Such a pair never decides a match,
    but as training data it would associate large distances with genuine pairs.
    """
    log_odds = ScoreFusion("probe").fit([], distances.device)(distances)
    impostor_odds = log_odds.masked_fill(is_genuine, torch.nan)
    threshold = impostor_odds.nanquantile(1 - MAX_CLOSER_IMPOSTOR_FRACTION, 1, keepdim=True)
    return distances.masked_fill((is_genuine & (log_odds < threshold))[..., None], torch.nan)


def compute_subject_scores(scores: Tensor, subject_indices: Tensor, subject_count: int) -> Tensor:
    """Reduce `(P, G)` scores to each subject's maximum, ignoring NaN; -inf if there is none."""

    def replace_nan(rows: Tensor) -> Tensor:
        return rows.nan_to_num(-torch.inf, torch.inf, -torch.inf)

    return reduce_by_subject(replace_nan, scores, subject_indices, subject_count, "amax")
