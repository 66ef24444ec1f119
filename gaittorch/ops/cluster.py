"""Fuzzy c-means of the mass in images. Points are `(x, y)`, with pixel centers at integers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gaittorch.ops.solvers import converge

GOLDEN_RATIO = (5**0.5 - 1) / 2
STEPS_PER_CHECK = 3
# Over-relaxation nearly halves the step count. Below 2, each step still lowers the objective.
OVER_RELAXATION = 1.9


def sample_mass(images: Tensor, point_counts: Sequence[int]) -> list[Tensor]:
    """Return `(B, count, 2)` evenly spread points of equal mass for each of `point_counts`.

    A Fibonacci lattice is mapped through the inverse CDF of the rows of `(B, H, W)` non-blank
    images, and then of the columns in a row. So the points are equivariant to translation, and
    their number is independent of the resolution.
    """
    batch_size, _, width = images.shape
    indices = [torch.arange(n, dtype=torch.float64, device=images.device) for n in point_counts]
    y_quantiles = torch.cat([(index + 0.5) / len(index) for index in indices])
    x_quantiles = ((0.5 + torch.cat(indices) * GOLDEN_RATIO) % 1).expand(batch_size, -1)
    pixel_cdf = images.flatten(1).cumsum(1, dtype=torch.float64)
    row_cdf = pixel_cdf[:, width - 1 :: width].contiguous()
    row, y = _invert_cdf(row_cdf, y_quantiles * row_cdf[:, -1:])
    stop = row_cdf.gather(1, row)
    start = torch.where(row > 0, row_cdf.gather(1, (row - 1).clamp_min(0)), 0)
    _, position = _invert_cdf(pixel_cdf, torch.lerp(start, stop, x_quantiles))
    points = torch.stack([position - row * width, y], dim=2).sub_(0.5).to(images.dtype)
    return list(points.split(list(point_counts), dim=1))


def _invert_cdf(cdf: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin index and the fractional position at which `cdf` reaches each value."""
    index = torch.searchsorted(cdf, values).clamp_max_(cdf.shape[1] - 1)
    lower = torch.where(index > 0, cdf.gather(1, (index - 1).clamp_min(0)), 0)
    return index, index + ((values - lower) / (cdf.gather(1, index) - lower)).nan_to_num_(0.5)


def fit_fuzzy_cmeans(
    points: Tensor,
    centers: Tensor,
    *,
    min_decrease: float,
    max_steps: int,
    relaxation: float = OVER_RELAXATION,
) -> tuple[Tensor, Tensor, Tensor]:
    """Minimize the sum of `membership ** 2 * distance ** 2`, from initial `centers`.

    Args:
        points: `(B, M, 2)`.
        centers: `(B, K, 2)`.
        min_decrease: A problem stops when an unrelaxed step would lower the objective by less
            than this fraction.
        max_steps: The iteration limit.
        relaxation: The factor on each step's length.

    Returns:
        The centers, their mean memberships `(B, K)`, and the last relative decrease `(B,)`.
    """
    mean = points.mean(1, keepdim=True)
    points = points - mean
    norms = points.square().sum(2, keepdim=True)
    # Keeps a squared distance positive in spite of rounding, where a center lies on a point.
    epsilon = 16 * torch.finfo(points.dtype).eps * norms.amax(1, keepdim=True).clamp_min(1)
    augmented = torch.cat([points, torch.ones_like(norms), norms + epsilon], dim=2).mT.contiguous()
    buffer = points.new_empty(*centers.shape[:2], points.shape[1])  # reused, to stay in cache

    def compute_affinity(centers: Tensor, augmented: Tensor) -> Tensor:
        """Return `(B, K, M)` inverse squared distances, by one matrix product."""
        norms = centers.square().sum(2, keepdim=True)
        factors = torch.cat([-2 * centers, norms, torch.ones_like(norms)], dim=2)
        return torch.bmm(factors, augmented, out=buffer[: len(centers)]).reciprocal_()

    def step(centers: Tensor, augmented: Tensor) -> tuple[list[Tensor], Tensor]:
        costs = []
        for _ in range(STEPS_PER_CHECK):
            affinity = compute_affinity(centers, augmented)
            # A membership is `affinity * cost`. Scaling the points instead saves a pass over K x M.
            cost = affinity.sum(1, keepdim=True).reciprocal_()
            sums = (augmented[:, :3] * cost.square()) @ affinity.square_().mT
            centers = centers.lerp((sums[:, :2] / sums[:, 2:]).mT, relaxation)
            costs.append(cost)
        before, after = costs[-2].sum((1, 2)), costs[-1].sum((1, 2))
        return [centers], (1 - after / before) / relaxation

    max_rounds = -(-max_steps // STEPS_PER_CHECK)
    (centers,), decrease = converge(step, [centers - mean], [augmented], min_decrease, max_rounds)
    affinity = compute_affinity(centers, augmented)
    weights = (affinity.sum(1, keepdim=True).reciprocal_() @ affinity.mT)[:, 0]
    return centers + mean, weights / weights.sum(1, keepdim=True), decrease
