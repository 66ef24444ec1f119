"""Equations 16 and 17: each base classifier's distances to the class centroids, and its vote."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.models.vimgr.subspace import Classifiers, embed_features, mark_unused_eigenvectors
from gaittorch.ops.backends import add_rows, is_launch_bound
from gaittorch.ops.linalg import compute_distances, compute_safe_sqrt, compute_squared_norms
from gaittorch.ops.segments import Groups, Spans, make_chunks

MIN_BLOCK_PROBES = 512  # matrix products with fewer rows are inefficient
# With at least this many LDA directions per probe cycle, embedding the centroids is nearly all the
# work of a query, so their cached norms are used instead.
MIN_DIRECTIONS_PER_CYCLE = 8

# Yields a slice of the classifiers, a block's index, and distances `(classifiers, cycles, C)`.
type DistanceChunks = Iterator[tuple[slice, int, Tensor]]


class VoteCounts(NamedTuple):
    """The votes of K ensemble sizes for P probes and C classes."""

    sizes: Tensor  # (K,)
    votes: Tensor  # (K, P, C) int32
    distances: Tensor  # (K, P, C), summed over the classifiers

    @staticmethod
    def make_zeros(sizes: Tensor, probe_count: int, centroids: Tensor) -> VoteCounts:
        distances = centroids.new_zeros((len(sizes), probe_count, len(centroids)))
        return VoteCounts(sizes, torch.zeros_like(distances, dtype=torch.int32), distances)

    def compute_scores(self) -> Tensor:
        """Return `(votes + 1 / (1 + d)) / (L + 1)` as float64 `(K, P, C)`, in (0, 1].

        d is the distance to the class divided by its mean over the classes. It only breaks ties.
        """
        distances = self.distances.double()
        means = distances.mean(2, keepdim=True)
        tie_breakers = (means / (means + distances)).nan_to_num_(0.5)
        return tie_breakers.add_(self.votes).div_(self.sizes[:, None, None] + 1)


def iter_centroid_distances(
    blocks: Sequence[Tensor], centroids: Tensor, classifiers: Classifiers
) -> DistanceChunks:
    """Yield the norm in equation 16 for each block `(cycles, pool, rows)`. It is differentiable."""
    for chunk, embed in _split_classifiers(classifiers, max(map(len, blocks)), len(centroids)):
        embedded_centroids = embed(centroids)
        for block_index, cycles in enumerate(blocks):
            yield chunk, block_index, compute_distances(embed(cycles), embedded_centroids)


def average_over_cycles(distances: Tensor, probes: Groups | None) -> Tensor:
    """Equation 16: `(L, cycles, C)` to `(L, P, C)`. `probes` is None if each has one cycle."""
    return distances if probes is None else probes.mean(distances.transpose(0, 1)).transpose(0, 1)


def add_votes(votes: Tensor, row_indices: Tensor, distances: Tensor) -> None:
    """Equation 17: add a vote for the nearest class of `(L, P, C)` distances to `votes`.

    `row_indices` `(L, P)` index the rows of `votes.view(-1, C)`.
    """
    indices = distances.argmin(2).add_(row_indices, alpha=distances.shape[2]).reshape(-1)
    votes.view(-1).scatter_add_(0, indices, torch.ones_like(indices, dtype=votes.dtype))


def accumulate_votes(
    counts: VoteCounts,
    size_indices: Tensor,
    projected: Tensor,
    probe_indices: Tensor,
    centroids: Tensor,
    classifiers: Classifiers,
    centroid_norms: Tensor | None = None,
) -> None:
    """Add the votes and distances of classifier i to entry `size_indices[i]` of `counts`.

    `probe_indices` is sorted, and gives the probe of each cycle in `projected`.
    """
    _, probe_count, class_count = counts.votes.shape
    probe_slices, blocks, groups = _split_probes(projected, probe_indices, probe_count, class_count)
    if centroid_norms is None:
        chunks = iter_centroid_distances(blocks, centroids, classifiers)
    else:
        chunks = iter_distances_from_norms(blocks, centroids, classifiers, centroid_norms)
    probe_range = torch.arange(probe_count, device=projected.device)
    for chunk, block_index, cycle_distances in chunks:
        probes = probe_slices[block_index]
        distances = average_over_cycles(cycle_distances, groups[block_index])
        row_indices = probe_range[probes].add(size_indices[chunk, None], alpha=probe_count)
        add_votes(counts.votes, row_indices, distances)
        add_rows(counts.distances[:, probes], size_indices[chunk], distances)


def count_votes(
    projected: Tensor,
    probe_indices: Tensor,
    probe_count: int,
    centroids: Tensor,
    classifiers: Classifiers,
    centroid_norms: Tensor | None = None,
) -> VoteCounts:
    """Return the votes of all the classifiers, with K = 1."""
    sizes = probe_indices.new_full((1,), len(classifiers.widths))
    counts = VoteCounts.make_zeros(sizes, probe_count, centroids)
    size_indices = torch.zeros_like(classifiers.widths)
    accumulate_votes(
        counts, size_indices, projected, probe_indices, centroids, classifiers, centroid_norms
    )
    return counts


def should_cache_norms(cycle_count: int, centroids: Tensor, classifiers: Classifiers) -> bool:
    """Whether `iter_distances_from_norms` suits a query of `cycle_count` cycles."""
    has_few_cycles = MIN_DIRECTIONS_PER_CYCLE * cycle_count <= classifiers.directions.shape[2]
    return has_few_cycles and not _is_single_batch(classifiers, cycle_count, len(centroids))


def compute_centroid_norms(centroids: Tensor, classifiers: Classifiers) -> Tensor:
    """Return the squared norms `(L, C)` of the embedded centroids."""
    norms = centroids.new_empty((len(classifiers.widths), len(centroids)))
    for chunk, embed in _split_classifiers(classifiers, 0, len(centroids)):
        norms[chunk] = compute_squared_norms(embed(centroids))
    return norms


def iter_distances_from_norms(
    blocks: Sequence[Tensor], centroids: Tensor, classifiers: Classifiers, centroid_norms: Tensor
) -> DistanceChunks:
    """Yield the distances of `iter_centroid_distances` without embedding any centroid.

    With a classifier's directions W, `|xW - cW|^2 = |xW|^2 + |cW|^2 - 2 (x W W') . c`.
    """
    total, subspace_dim = classifiers.eigenvectors.shape
    class_count, pool_size, row_count = centroids.shape
    for block_index, cycles in enumerate(blocks):
        item_bytes = 16 * len(cycles) * (subspace_dim * row_count + class_count)
        for chunk in make_chunks(total, item_bytes, cycles.device):
            subset = Classifiers(*(tensor[chunk] for tensor in classifiers))
            is_unused = mark_unused_eigenvectors(subset)
            embedded = embed_features(cycles, subset.eigenvectors, subset.directions, is_unused)
            weights = embedded.view(len(embedded), len(cycles) * subspace_dim, -1)
            weights = (weights @ subset.directions.mT).unflatten(1, (len(cycles), subspace_dim))
            eigenvectors = subset.eigenvectors.masked_fill(is_unused, pool_size)
            products = _multiply_centroids(weights, eigenvectors, centroids)
            norms = centroid_norms[chunk, None] + compute_squared_norms(embedded)[..., None]
            yield chunk, block_index, compute_safe_sqrt(norms.sub_(products, alpha=2))


def _multiply_centroids(weights: Tensor, eigenvectors: Tensor, centroids: Tensor) -> Tensor:
    """Return the dot products `(L, n, C)` of `(L, n, N, rows)` with the classifiers' centroids.

    Grouped by eigenvector, all weights multiply the same `(rows, C)` matrix, so no centroid is
    copied. An entry of `eigenvectors` that equals the pool size is skipped.
    """
    (total, count, subspace_dim, _), (class_count, pool_size, _) = weights.shape, centroids.shape
    sorted_eigenvectors, order = eigenvectors.flatten().sort(stable=True)
    pool_range = torch.arange(pool_size + 1, device=order.device)
    bounds = torch.searchsorted(sorted_eigenvectors, pool_range)
    starts, lengths = bounds[:-1].clamp_max(len(order) - 1), bounds.diff()
    sizes = lengths.tolist()
    classifier_indices = order // subspace_dim
    sorted_weights = weights[classifier_indices, :, order % subspace_dim]
    products = weights.new_zeros((total, count, class_count))
    for chunk in make_chunks(pool_size, 32 * max(sizes) * count * class_count, order.device):
        groups = Spans(starts[chunk], lengths[chunk], sizes[chunk])
        terms = groups.pad(sorted_weights).flatten(1, 2) @ centroids[:, chunk].permute(1, 2, 0)
        targets = classifier_indices[groups.row_indices.flatten()]
        add_rows(products, targets, terms.view(-1, count, class_count))
    return products


def _split_probes(
    projected: Tensor, probe_indices: Tensor, probe_count: int, class_count: int
) -> tuple[list[slice], Sequence[Tensor], list[Groups | None]]:
    """Return each block's probes, its cycles, and their grouping if any probe has several."""
    probe_bytes = 8 * class_count * -(-len(projected) // probe_count)
    slices = make_chunks(probe_count, probe_bytes, projected.device, at_least=MIN_BLOCK_PROBES)
    cycle_counts = [len(projected)]
    if len(slices) > 1:
        bounds = probe_indices.new_tensor([block.start for block in slices] + [probe_count])
        cycle_counts = torch.searchsorted(probe_indices, bounds).diff().tolist()
    groups = [
        Groups(indices - block.start, size) if len(indices) > size else None
        for block, indices in zip(slices, probe_indices.split(cycle_counts), strict=True)
        for size in [block.stop - block.start]
    ]
    return slices, projected.split(cycle_counts), groups


def _split_classifiers(
    classifiers: Classifiers, cycle_count: int, class_count: int
) -> Iterator[tuple[slice, Callable[[Tensor], Tensor]]]:
    """Yield chunks of classifiers of equal width, each with its `embed_features`."""
    eigenvectors, widths, directions = classifiers
    if _is_single_batch(classifiers, cycle_count, class_count):
        embed = partial(embed_features, eigenvectors=eigenvectors, directions=directions)
        yield slice(None), partial(embed, is_unused=mark_unused_eigenvectors(classifiers))
        return
    start = 0
    for width, count in torch.stack(widths.unique_consecutive(return_counts=True), 1).tolist():
        item_bytes = _estimate_bytes(classifiers, width, cycle_count, class_count)
        for relative in make_chunks(count, item_bytes, widths.device):
            chunk = slice(start + relative.start, start + relative.stop)
            embed = partial(embed_features, eigenvectors=eigenvectors[chunk, :width])
            yield chunk, partial(embed, directions=directions[chunk])
        start += count


def _is_single_batch(classifiers: Classifiers, cycle_count: int, class_count: int) -> bool:
    """Whether to pad all classifiers to the full width, which saves kernel launches on a GPU."""
    total, subspace_dim = classifiers.eigenvectors.shape
    total_bytes = total * _estimate_bytes(classifiers, subspace_dim, cycle_count, class_count)
    return total > 0 and is_launch_bound(total_bytes, classifiers.widths.device)


def _estimate_bytes(
    classifiers: Classifiers, width: int, cycle_count: int, class_count: int
) -> int:
    """Return one classifier's working memory."""
    embedded_count = (cycle_count + class_count) * width * sum(classifiers.directions.shape[1:])
    return 8 * (embedded_count + cycle_count * class_count)
