"""The random-subspace ensemble: stored for a model, or streamed for a sweep."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gaittorch.models.vimgr.subspace import (
    Classifiers,
    add_ridge,
    compute_between_scatters,
    compute_eigenvector_pool,
    compute_lda_directions,
    compute_widths,
    compute_within_scatters,
    draw_subspaces,
    project_features,
)
from gaittorch.models.vimgr.voting import (
    VoteCounts,
    accumulate_votes,
    compute_centroid_norms,
    count_votes,
    should_cache_norms,
)
from gaittorch.ops.segments import Groups
from gaittorch.ops.state import AutoBufferModule
from gaittorch.utils.validation import check_integer, check_range

MIN_RIDGE = 1e-4  # below this a float32 scatter may not stay positive definite
MAX_RIDGE = 1e6
MAX_SUBSPACES = 10**6
STREAM_BATCH_SIZE = 1000  # classifiers that a stream holds at once
# Entries of one streamed `VoteCounts`. It is independent of the device, so that processes agree.
MAX_VOTE_ELEMENTS = 2**22


class EnsembleParameters(NamedTuple):
    """The arguments of `SubspaceEnsemble`, which `VIMGR` documents."""

    n_subspaces: int
    subspace_dim: int
    n_directions: int | None
    ridge: float
    seed: int


def check_ensemble_parameters(
    n_subspaces: int, subspace_dim: int, n_directions: int | None, ridge: float, seed: int
) -> EnsembleParameters:
    """Return the arguments as built-in numbers, or raise `GaitError` if one is out of range."""
    return EnsembleParameters(
        check_integer("n_subspaces", n_subspaces, 1, MAX_SUBSPACES),
        check_integer("subspace_dim", subspace_dim, 1),
        None if n_directions is None else check_integer("n_directions", n_directions, 1),
        check_range("ridge", ridge, MIN_RIDGE, MAX_RIDGE),
        check_integer("seed", seed, 0),
    )


class SubspacePool(AutoBufferModule):
    """The state that base classifiers share: the 2D PCA, the centroids and the scatters."""

    mean: Tensor  # (rows, columns)
    axes: Tensor  # (columns, pool)
    eigenvalues: Tensor  # (pool,)
    centroids: Tensor  # (C, pool, rows)
    within: Tensor  # (pool, rows, rows)
    between: Tensor | None  # (pool, rows, rows); None if every direction is kept

    def __init__(self, *, n_directions: int | None, ridge: float) -> None:
        super().__init__()
        self.n_directions, self.ridge = n_directions, ridge

    def fit(
        self, features: Tensor, class_indices: Tensor, class_count: int, full_row_count: int
    ) -> Self:
        """Fit on `(n, rows, columns)` features.

        Args:
            class_indices: `(n,)`, in `range(class_count)`. No class may be empty.
            full_row_count: The ridge is relative to the mean variance over this many rows. It
                exceeds `rows` if the features are coordinates in a subspace of larger images.
        """
        self.mean = features.mean(0)
        self.eigenvalues, self.axes = compute_eigenvector_pool(features, self.mean)
        classes = Groups(class_indices, class_count)
        class_means = classes.mean(features)
        priors = classes.sizes.to(features.dtype) / len(features)
        self.centroids = self.project(class_means)
        within = compute_within_scatters(features, classes, class_means, self.axes)
        self.within = add_ridge(within, self.centroids, priors, self.ridge / full_row_count)
        is_whitening = self._direction_count == features.shape[1]
        self.between = None if is_whitening else compute_between_scatters(self.centroids, priors)
        return self

    @property
    def _direction_count(self) -> int:
        class_count, _, row_count = self.centroids.shape
        return min(row_count, self.n_directions or max(1, class_count - 1))

    def project(self, features: Tensor) -> Tensor:
        return project_features(features, self.mean, self.axes)

    def _draw_subspaces(self, count: int, subspace_dim: int, generator: torch.Generator) -> Tensor:
        column_count, pool_size = self.axes.shape
        subspaces = draw_subspaces(count, subspace_dim, pool_size, column_count, generator)
        return subspaces.sort(1).values.to(self.axes.device)

    def _train_classifiers(self, subspaces: Tensor) -> tuple[Classifiers, Tensor]:
        """Return the classifiers of `(L, N)` subspaces, and each one's index in `subspaces`."""
        widths, order = compute_widths(self.eigenvalues[subspaces]).sort(stable=True)
        eigenvectors = subspaces[order]
        directions = compute_lda_directions(
            self.within, self.between, eigenvectors, self._direction_count
        )
        return Classifiers(eigenvectors, widths, directions), order

    def stream_votes(
        self,
        features: Tensor,
        probe_indices: Tensor,
        probe_count: int,
        *,
        subspace_dim: int,
        seed: int,
        sizes: Sequence[int],
        share: tuple[int, int] = (0, 1),
        progress_callback: Callable[[int], None] = lambda drawn_count: None,
    ) -> Iterator[VoteCounts]:
        """Yield the votes of a `SubspaceEnsemble` of each size, a few sizes at a time.

        Each classifier is trained once and then discarded, so memory does not grow with L.

        Args:
            features: `(cycles, rows, columns)`.
            probe_indices: Sorted `(cycles,)`, in `range(probe_count)`.
            sizes: Distinct values of L, ascending.
            share: `(i, n)` selects every n-th classifier from the i-th. The n shards add up.
            progress_callback: Receives the number of classifiers drawn, after each batch.
        """
        projected, device = self.project(features), features.device
        generator, drawn_count = torch.Generator().manual_seed(seed), 0
        shard_index, shard_count = share
        step = max(1, MAX_VOTE_ELEMENTS // (probe_count * len(self.centroids)))
        totals = None  # of the previous block; copies, since the caller may change what it gets
        for start in range(0, len(sizes), step):
            block = sizes[start : start + step]
            block_sizes = torch.tensor(block, device=device)
            counts = VoteCounts.make_zeros(block_sizes, probe_count, self.centroids)
            if totals is not None:
                counts.votes[0], counts.distances[0] = totals
            while count := min(STREAM_BATCH_SIZE * shard_count, block[-1] - drawn_count):
                local = slice((shard_index - drawn_count) % shard_count, None, shard_count)
                subspaces = self._draw_subspaces(count, subspace_dim, generator)[local]
                draw_indices = torch.arange(drawn_count, drawn_count + count, device=device)[local]
                classifiers, order = self._train_classifiers(subspaces)
                size_indices = torch.searchsorted(block_sizes, draw_indices[order], right=True)
                accumulate_votes(
                    counts, size_indices, projected, probe_indices, self.centroids, classifiers
                )
                drawn_count += count
                progress_callback(drawn_count)
            totals = counts.votes.cumsum_(0)[-1].clone(), counts.distances.cumsum_(0)[-1].clone()
            yield counts


class SubspaceEnsemble(SubspacePool):
    """A pool and its L trained base classifiers. `VIMGR` documents the arguments."""

    # The fields of `Classifiers`.
    members: Tensor
    widths: Tensor
    directions: Tensor

    def __init__(
        self, n_subspaces: int, subspace_dim: int, n_directions: int | None, ridge: float, seed: int
    ) -> None:
        super().__init__(n_directions=n_directions, ridge=ridge)
        self.n_subspaces, self.subspace_dim, self.seed = n_subspaces, subspace_dim, seed
        self._norm_cache: tuple[Tensor, Tensor] | None = None

    def fit(
        self, features: Tensor, class_indices: Tensor, class_count: int, full_row_count: int
    ) -> Self:
        super().fit(features, class_indices, class_count, full_row_count)
        generator = torch.Generator().manual_seed(self.seed)
        subspaces = self._draw_subspaces(self.n_subspaces, self.subspace_dim, generator)
        (self.members, self.widths, self.directions), _ = self._train_classifiers(subspaces)
        del self.within, self.between, self.eigenvalues  # only training needs them
        return self

    def forward(self, features: Tensor, probe_indices: Tensor, probe_count: int) -> Tensor:
        """Return the scores `(probe_count, C)` of `vote`."""
        return self.vote(features, probe_indices, probe_count).compute_scores()[0]

    def vote(self, features: Tensor, probe_indices: Tensor, probe_count: int) -> VoteCounts:
        """Count the votes for `(cycles, rows, columns)` features with sorted `probe_indices`."""
        classifiers, norms = Classifiers(self.members, self.widths, self.directions), None
        if should_cache_norms(len(features), self.centroids, classifiers):
            norms = self._get_centroid_norms(classifiers)
        return count_votes(
            self.project(features), probe_indices, probe_count, self.centroids, classifiers, norms
        )

    def _get_centroid_norms(self, classifiers: Classifiers) -> Tensor:
        """Cache them by the identity of `centroids`, which fitting, loading and `to` replace."""
        if self._norm_cache is None or self._norm_cache[0] is not self.centroids:
            self._norm_cache = self.centroids, compute_centroid_norms(self.centroids, classifiers)
        return self._norm_cache[1]


def make_ensemble(
    n_subspaces: int, subspace_dim: int, n_directions: int | None, ridge: float, seed: int
) -> SubspaceEnsemble:
    """Return an unfitted ensemble, after checking the arguments."""
    return SubspaceEnsemble(
        *check_ensemble_parameters(n_subspaces, subspace_dim, n_directions, ridge, seed)
    )
