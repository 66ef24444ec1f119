"""Equations 9 to 15: the 2D PCA, the random subspaces and each base classifier's 2D LDA.

A classifier's scatter matrix is the sum of those of its eigenvectors. Equations 12 and 13 are
therefore evaluated once per eigenvector, as `(pool, rows, rows)`, and divided by the sample count.
`pool` is the number of eigenvectors that classifiers draw from.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.linalg import (
    compute_discriminants,
    compute_principal_axes,
    compute_squared_norms,
    compute_whitening,
)
from gaittorch.ops.segments import Groups, make_chunks

# Relative to the largest eigenvalue. Smaller ones are rounding errors, so their count is random.
MIN_EIGENVALUE_RATIO = 1e-12
# A classifier's distances omit its weakest eigenvectors while they hold less than this fraction of
# its variance. On blurred images that is nearly half of them.
NEGLIGIBLE_VARIANCE_FRACTION = 1e-5
# One sample per class gives no within-class scatter. The ridge then scales with this fraction of
# the between-class scatter.
MIN_WITHIN_FRACTION = 1e-6


class Classifiers(NamedTuple):
    """L trained base classifiers, sorted by width."""

    eigenvectors: Tensor  # (L, N) indices into the pool, by descending eigenvalue
    widths: Tensor  # (L,): how many leading eigenvectors enter the distances
    directions: Tensor  # (L, rows, directions)


def compute_eigenvector_pool(features: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Equation 9: return descending eigenvalues `(pool,)` and eigenvectors `(columns, pool)`."""
    eigenvalues, axes = compute_principal_axes(features, mean)
    pool_size = max(1, int((eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[0]).sum()))
    return eigenvalues[:pool_size], axes[:, :pool_size].to(features.dtype).contiguous()


def limit_subspace_dim(subspace_dim: int, pool_size: int) -> int:
    """Return the N to use. Classifiers with the whole pool would be identical, so take half."""
    return subspace_dim if subspace_dim < pool_size else max(1, pool_size // 2)


def draw_subspaces(
    count: int, subspace_dim: int, pool_size: int, column_count: int, generator: torch.Generator
) -> Tensor:
    """Return `(count, N)` eigenvector indices below `pool_size`, on the CPU.

    The random keys' shape does not depend on `pool_size`, so one more eigenvector changes few
    subspaces. Several consecutive draws give the same subspaces as one large draw.
    """
    keys = torch.rand(count, column_count, generator=generator, dtype=torch.float64, device="cpu")
    return keys[:, :pool_size].topk(limit_subspace_dim(subspace_dim, pool_size)).indices


def compute_widths(eigenvalues: Tensor) -> Tensor:
    """Count each classifier's significant eigenvectors, given descending eigenvalues `(L, N)`."""
    tail_sums = eigenvalues.flip(1).cumsum(1)
    return (tail_sums > NEGLIGIBLE_VARIANCE_FRACTION * tail_sums[:, -1:]).sum(1).clamp_min(1)


def project_features(features: Tensor, origin: Tensor, axes: Tensor) -> Tensor:
    """Equation 10 for all eigenvectors: `(n, rows, columns)` to `(n, pool, rows)`."""
    count, row_count, column_count = features.shape
    origin = origin.expand_as(features)
    projected = features.new_empty((count, axes.shape[1], row_count))
    for chunk in make_chunks(count, 32 * row_count * column_count, features.device):
        projected[chunk] = ((features[chunk] - origin[chunk]) @ axes).mT
    return projected


def compute_within_scatters(
    features: Tensor, classes: Groups, class_means: Tensor, axes: Tensor
) -> Tensor:
    """Equation 12: return the scatters of the projected features about their class means."""
    count, row_count, _ = features.shape
    scatters = features.new_zeros((axes.shape[1], row_count, row_count))
    for samples, origins in classes.iter_contrasts(features, class_means):
        contrasts = project_features(samples, origins, axes).transpose(0, 1)
        scatters.baddbmm_(contrasts.mT, contrasts, alpha=1 / count)
    return scatters


def compute_between_scatters(centroids: Tensor, priors: Tensor) -> Tensor:
    """Equation 13, from centered `(C, pool, rows)` centroids and the class frequencies `(C,)`."""
    weighted = (centroids * priors.sqrt()[:, None, None]).transpose(0, 1)
    return weighted.mT @ weighted


def add_ridge(within: Tensor, centroids: Tensor, priors: Tensor, ridge: float) -> Tensor:
    """Add `ridge` times each scatter's trace to its diagonal, in place. The paper has no ridge."""
    diagonals = within.diagonal(dim1=1, dim2=2)
    between_traces = priors @ compute_squared_norms(centroids)
    traces = torch.maximum(diagonals.sum(1), MIN_WITHIN_FRACTION * between_traces)
    # The lower bound keeps a gallery of identical samples finite.
    diagonals.add_(traces.clamp_min(torch.finfo(within.dtype).tiny ** 0.5)[:, None], alpha=ridge)
    return within


def compute_lda_directions(
    within: Tensor, between: Tensor | None, eigenvectors: Tensor, direction_count: int
) -> Tensor:
    """Equations 11 and 14: return `(L, rows, direction_count)` for the subspaces `(L, N)`.

    `between` is None if every direction is kept. The LDA is then a whitening followed by a
    rotation, which changes no distance.
    """
    row_count = within.shape[1]
    directions = within.new_empty((len(eigenvectors), row_count, direction_count))
    for chunk in make_chunks(len(eigenvectors), 24 * row_count**2, eigenvectors.device):
        within_sums = _sum_scatters(within, eigenvectors[chunk])
        if between is None:
            directions[chunk] = compute_whitening(within_sums)
        else:
            between_sums = _sum_scatters(between, eigenvectors[chunk])
            directions[chunk] = compute_discriminants(between_sums, within_sums, direction_count)
    return directions


def _sum_scatters(scatters: Tensor, eigenvectors: Tensor) -> Tensor:
    sums = F.embedding_bag(eigenvectors, scatters.flatten(1), mode="sum")
    return sums.unflatten(1, scatters.shape[1:])


def embed_features(
    projected: Tensor, eigenvectors: Tensor, directions: Tensor, is_unused: Tensor | None = None
) -> Tensor:
    """Equation 15: `(n, pool, rows)` to each classifier's vectors `(L, n, N * directions)`.

    The `(L, N)` mask `is_unused` marks eigenvectors whose components are set to zero. The gather
    is classifier-major, so neither this product nor that of the distances reorders memory.
    """
    count, pool_size, row_count = projected.shape
    offsets = torch.arange(0, count * pool_size, pool_size, device=projected.device)
    indices = eigenvectors[:, None] + offsets[:, None]
    gathered = F.embedding(indices.flatten(1), projected.reshape(-1, row_count))
    embedded = (gathered @ directions).unflatten(1, (count, eigenvectors.shape[1]))
    if is_unused is not None:
        embedded = embedded.masked_fill(is_unused[:, None, :, None], 0)
    return embedded.flatten(2)


def mark_unused_eigenvectors(classifiers: Classifiers) -> Tensor:
    """Return the `(L, N)` mask of the eigenvectors beyond each classifier's width."""
    eigenvectors, widths, _ = classifiers
    return torch.arange(eigenvectors.shape[1], device=widths.device) >= widths[:, None]
