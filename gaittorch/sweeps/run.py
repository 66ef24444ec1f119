"""Run a sweep: route the probes once, fit one pool per scale set, and stream the classifiers."""

import math
import os
import random
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.defaults import SCALES, SUBSPACE_DIM
from gaittorch.errors import GaitError
from gaittorch.evaluation.distributed import SINGLE_PROCESS, Team
from gaittorch.evaluation.evaluator import get_versions
from gaittorch.evaluation.results import NOT_ENROLLED
from gaittorch.features.extraction import Samples
from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.routing import Router
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.registry import make_model
from gaittorch.models.vimgr.ensemble import MAX_SUBSPACES, SubspacePool
from gaittorch.models.vimgr.model import VIMGR, fit_multiscale
from gaittorch.models.vimgr.multiscale import MultiscaleProjection, check_scales
from gaittorch.models.vimgr.subspace import limit_subspace_dim
from gaittorch.models.vimgr.voting import VoteCounts
from gaittorch.ops.linalg import use_full_precision
from gaittorch.retrieval.metrics import compute_ranks
from gaittorch.sweeps.result import AXES, RANKS, Sweep, SweptRates, check_result_file
from gaittorch.utils.labels import EncodedLabels, encode_labels
from gaittorch.utils.validation import check_integer

N_SUBSPACES = (5, 15, 25, 50, 100, 300, 500)  # table 2
REPEATS = 10  # section 3.2.1
MAX_GRID_POINTS = 10**6  # scale sets x N x L x repeats
SAVE_INTERVAL_FACTOR = 10  # saves are this many save durations apart, which bounds their overhead

type Sizes = int | Iterable[int]
type ScaleSets = Iterable[float | Iterable[float]]
type ProgressCallback = Callable[[int, int], None]


def sweep(
    gallery: Samples,
    labels: Iterable[Hashable],
    probes: Samples,
    probe_labels: Iterable[Hashable],
    *,
    views: Iterable[Hashable] | None = None,
    probe_conditions: Iterable[Hashable] | None = None,
    n_subspaces: Sizes = N_SUBSPACES,
    subspace_dim: Sizes = SUBSPACE_DIM,
    scales: ScaleSets = SCALES,
    repeats: int = REPEATS,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    team: Team = SINGLE_PROCESS,
    **settings: Any,
) -> Sweep:
    """Measure VI-MGR's rank-1 and rank-5 rates at every combination of scales, N and L.

    All values of L together cost as much as the largest, and memory does not grow with it.

    Args:
        gallery, labels, views: As for `Recognizer.fit`.
        probes, probe_labels: The probe samples and their subjects. Their views are detected.
        probe_conditions: Each probe's condition, such as "bag", for rates by condition.
        n_subspaces: The values of L, the number of base classifiers.
        subspace_dim: The values of N. As in `VIMGR`, one that reaches the eigenvector count is
            reduced to half of that count; see `Sweep.effective_subspace_dim`.
        scales: Sets of sigmas, such as `[(3, 16, 21), (0,)]`. A flat list is one set.
        repeats: The number of independently drawn ensembles.
        seed: Determines the seeds of the repeats.
        out: A `.csv` or `.json` file, which is updated as repeats finish.
        progress: Receives the number of finished classifiers and their total.
        team: The processes that divide the classifiers. Each passes the same arguments.
        **settings: Other arguments of `VIMGR`, such as `size`, `ridge` or `device`.

    Returns:
        The rates, with the axes `[scales, subspace_dim, n_subspaces, repeat]`.

    Raises:
        GaitError: If an argument is invalid, the grid has over 1,000,000 points, or no probe's
            subject is enrolled.

    Examples:
        >>> from gaittorch.synthetic.dataset import make_noisy_geis
        >>> gallery, probes = make_noisy_geis(4, 2, (32, 22)).unbind(1)
        >>> result = sweep(gallery, range(4), probes, range(4), n_subspaces=[5, 20], repeats=3)
        >>> result.rank1.shape
        torch.Size([1, 1, 2, 3])
    """
    runner = Plan(make_grid(scales, subspace_dim, n_subspaces, repeats, seed), settings, out, team)
    runner.enrol(gallery, labels, views)
    return runner.run(probes, probe_labels, probe_conditions, progress)


class SweepGrid(NamedTuple):
    """The four axes of a sweep. Repeat r draws its subspaces with `seeds[r]`."""

    scales: list[tuple[float, ...]]
    subspace_dim: list[int]
    n_subspaces: list[int]
    seeds: list[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.scales), len(self.subspace_dim), len(self.n_subspaces), len(self.seeds)


def make_grid(
    scales: ScaleSets, subspace_dim: Sizes, n_subspaces: Sizes, repeats: int, seed: int
) -> SweepGrid:
    """Check the arguments of `sweep`, and return their grid."""
    scale_sets = _to_list("scales", scales)
    if not any(isinstance(entry, Iterable) for entry in scale_sets):
        scale_sets = [scale_sets]
    repeats = check_integer("repeats", repeats, 1, MAX_GRID_POINTS)
    grid = SweepGrid(
        [check_scales(_to_list("scales", entry)) for entry in scale_sets],
        [check_integer("subspace_dim", dim, 1) for dim in _to_list("subspace_dim", subspace_dim)],
        [
            check_integer("n_subspaces", size, 1, MAX_SUBSPACES)
            for size in _to_list("n_subspaces", n_subspaces)
        ],
        # With seed + r, sweeps of adjacent seeds would have most repeats in common.
        random.Random(check_integer("seed", seed, 0)).sample(range(2**32), repeats),
    )
    if math.prod(grid.shape) > MAX_GRID_POINTS:
        raise GaitError(
            f"scales x subspace_dim x n_subspaces x repeats is {' x '.join(map(str, grid.shape))}, "
            f"expected at most {MAX_GRID_POINTS:,} points"
        )
    return grid


def _to_list(name: str, axis: Any) -> list[Any]:
    if isinstance(axis, Tensor | np.ndarray):
        axis = axis.tolist()
    if isinstance(axis, str):
        raise GaitError(f"{name} must be numbers, not the string {axis!r}")
    values = list(islice(axis, MAX_GRID_POINTS + 1)) if isinstance(axis, Iterable) else [axis]
    if not values:
        raise GaitError(f"{name} is empty, expected at least one value")
    return values


class _ViewSplit(NamedTuple):
    """One view's gallery, and the P probes routed to it whose subject it contains."""

    gallery: TemplateBatch
    gallery_classes: Tensor  # (n,), indices among this view's subjects
    probes: TemplateBatch
    probe_classes: Tensor  # (P,), likewise
    condition_mask: Tensor  # (P, conditions), one-hot


class Plan:
    """Runs a sweep. The constructor checks the arguments; then call `enrol` and `run`."""

    def __init__(
        self,
        grid: SweepGrid,
        settings: dict[str, Any],
        output_path: str | os.PathLike[str] | None,
        team: Team,
    ) -> None:
        self._model = cast(VIMGR, make_model("vimgr", **settings))  # holds settings; never fitted
        self.extractor = self._model.extractor
        self._grid, self._team = grid, team
        # The smallest and the largest N among the views, updated as each scale set is fitted.
        requested_dims = torch.tensor(grid.subspace_dim, device="cpu")
        self._dim_bounds = requested_dims.repeat(2, len(grid.scales), 1)
        self._output_path = output_path if team.is_main_process else None
        if self._output_path is not None:
            check_result_file(self._output_path)

    def enrol(
        self, gallery: Samples, labels: Iterable[Hashable], views: Iterable[Hashable] | None
    ) -> None:
        """Fit view detection and mirroring (phase 1), which all grid points have in common."""
        model = self._model
        self._store = store = LabeledTemplates.from_samples(
            model.extractor, gallery, labels, views, "gallery"
        )
        make_rule = model.make_matcher().mirror_rule if model.mirror else None
        self._router = Router(len(store.views.names), make_rule)
        with use_full_precision(model.device):
            self._views = self._router.fit(store.templates, store.views.codes)
        self.extractor = model.make_extractor(store.templates.size)

    def run(
        self,
        probes: Samples,
        labels: Iterable[Hashable],
        conditions: Iterable[Hashable] | None,
        progress: ProgressCallback | None,
        **result_fields: Any,
    ) -> Sweep:
        """Score the probes at every grid point. `result_fields` are passed on to `Sweep`."""
        device, has_conditions = self._model.device, conditions is not None
        probe_classes = self._encode_probe_labels(labels)
        conditions = [None] * len(probe_classes) if conditions is None else conditions
        encoded_conditions = encode_labels(conditions, "probe_conditions", device)
        with use_full_precision(device):
            splits = self._route_probes(probes, probe_classes, encoded_conditions)
            shape = len(encoded_conditions.names), len(RANKS), *self._grid.shape
            hits = torch.full(shape, torch.nan, device=device)  # NaN until a repeat finishes

            def make_result() -> Sweep:
                return self._make_result(
                    hits, probe_classes, encoded_conditions, has_conditions, result_fields
                )

            self._run_and_save(self._iter_repeats(splits, hits, progress), make_result)
        return make_result()

    def _encode_probe_labels(self, labels: Iterable[Hashable]) -> Tensor:
        """Return each probe's index among the gallery's subjects, or `NOT_ENROLLED`."""
        classes = self._store.subjects.names
        names, codes = encode_labels(labels, "probe_labels", self._model.device)
        if set(names).isdisjoint(classes):
            raise GaitError(
                f"probe_labels, such as {names[:3]}, has no subject in common with labels, "
                f"such as {classes[:3]}"
            )
        class_indices = {name: index for index, name in enumerate(classes)}
        return codes.new_tensor([class_indices.get(name, NOT_ENROLLED) for name in names])[codes]

    def _route_probes(
        self, probes: Samples, probe_classes: Tensor, conditions: EncodedLabels
    ) -> list[_ViewSplit]:
        batch = self.extractor.extract_batch(probes, "probe")
        for name, codes in (
            ("probe_labels", probe_classes),
            ("probe_conditions", conditions.codes),
        ):
            if len(codes) != batch.count:
                raise GaitError(f"{name} has length {len(codes)}, expected {batch.count}")
        subsets = self._router(batch)
        assignment = tuple((view, *rows.tolist()) for view, rows, _ in subsets)
        if len(set(self._team.gather(assignment))) > 1:
            raise GaitError("the processes detected different views; pass the same samples to all")
        condition_mask = F.one_hot(conditions.codes, len(conditions.names)).float()
        splits = []
        for view, rows, templates in subsets:
            _, gallery_rows, gallery = self._views[view]
            subjects = self._store.subjects.codes[gallery_rows].to(batch.device)
            classes, gallery_classes = subjects.unique(return_inverse=True)
            rows = rows.to(batch.device)
            mated = torch.isin(probe_classes[rows], classes).nonzero()[:, 0]
            if len(rows := rows[mated]):
                targets = torch.searchsorted(classes, probe_classes[rows])
                probe_fields = templates.take(mated), targets, condition_mask[rows]
                splits.append(_ViewSplit(gallery, gallery_classes, *probe_fields))
        return splits

    def _iter_repeats(
        self, splits: list[_ViewSplit], hits: Tensor, progress: ProgressCallback | None
    ) -> Iterator[None]:
        """Fill `hits` `(conditions, ranks, *grid)`, and yield after each repeat."""
        grid, sizes = self._grid, sorted(set(self._grid.n_subspaces))
        size_indices = torch.searchsorted(hits.new_tensor(sizes), hits.new_tensor(grid.n_subspaces))
        total = len(splits) * sizes[-1] * hits[0, 0, :, :, 0].numel()
        progress_offsets = count(0, sizes[-1])

        def report_progress(offset: int, drawn_count: int) -> None:
            if progress is not None:
                progress(offset + drawn_count, total)

        for scale_index, scales in enumerate(grid.scales):
            fitted = [self._fit_pool(scales, split) for split in splits]
            for dim_index, dim in enumerate(grid.subspace_dim if fitted else ()):
                dims = [limit_subspace_dim(dim, len(pool.eigenvalues)) for pool, _ in fitted]
                self._dim_bounds[0, scale_index, dim_index] = min(dims)
                self._dim_bounds[1, scale_index, dim_index] = max(dims)
            for repeat, seed in enumerate(grid.seeds):
                repeat_hits = hits.new_zeros((*hits.shape[:2], len(grid.subspace_dim), len(sizes)))
                for dim_index, dim in enumerate(grid.subspace_dim):
                    for split, (pool, features) in zip(splits, fitted, strict=True):
                        stream = pool.stream_votes(
                            features,
                            split.probes.owner,
                            split.probes.count,
                            subspace_dim=dim,
                            seed=seed,
                            sizes=sizes,
                            share=(self._team.rank, self._team.size),
                            progress_callback=partial(report_progress, next(progress_offsets)),
                        )
                        blocks = [self._count_hits(counts, split) for counts in stream]
                        repeat_hits[:, :, dim_index] += torch.cat(blocks, dim=2)
                hits[:, :, scale_index, :, :, repeat] = repeat_hits[..., size_indices]
                yield

    def _fit_pool(
        self, scales: tuple[float, ...], split: _ViewSplit
    ) -> tuple[SubspacePool, Tensor]:
        """Return the pool of the view's gallery, and the features of its probes."""
        projection = MultiscaleProjection(scales, self._model.ridge)
        pool = SubspacePool(n_directions=self._model.n_directions, ridge=self._model.ridge)
        fit_multiscale(projection, pool, split.gallery, split.gallery_classes)
        return pool, projection(split.probes.geis)

    def _count_hits(self, counts: VoteCounts, split: _ViewSplit) -> Tensor:
        """Sum the votes of all processes, and count the hits: `(conditions, ranks, K)`."""
        self._team.sum(counts.votes)
        self._team.sum(counts.distances)
        scores, size_count = counts.compute_scores().flatten(0, 1), len(counts.sizes)
        probe_ranks = compute_ranks(scores, split.probe_classes.repeat(size_count)).view(
            size_count, -1
        )
        is_hit = torch.stack([probe_ranks <= rank for rank in RANKS])
        return (is_hit.float() @ split.condition_mask).permute(2, 0, 1)

    def _run_and_save(self, repeats: Iterator[None], make_result: Callable[[], Sweep]) -> None:
        """Run the repeats. Even after an exception, the file has all the finished ones."""
        path, next_save_time, is_unsaved = self._output_path, time.monotonic(), False
        try:
            for _ in repeats:
                is_unsaved = True
                if path is not None and (start_time := time.monotonic()) >= next_save_time:
                    make_result().save(path)
                    duration, is_unsaved = time.monotonic() - start_time, False
                    next_save_time = start_time + SAVE_INTERVAL_FACTOR * duration
        finally:
            if path is not None and is_unsaved:
                make_result().save(path)

    def _make_result(
        self,
        hits: Tensor,
        probe_classes: Tensor,
        conditions: EncodedLabels,
        has_conditions: bool,
        result_fields: dict[str, Any],
    ) -> Sweep:
        is_mated = probe_classes != NOT_ENROLLED
        pairs = torch.stack([conditions.codes[is_mated], probe_classes[is_mated]]).cpu()
        indices, probe_counts = pairs[0].unique(return_counts=True)  # of conditions with a probe
        subject_counts = pairs.unique(dim=1)[0].unique(return_counts=True)[1].double()
        hits, denominators = hits.cpu().double()[indices], probe_counts.view(-1, 1, 1, 1, 1, 1)
        # A probe routed to a view without its subject ranks last: a hit if the gallery is small.
        is_always_hit = hits.new_tensor(RANKS) >= len(self._store.subjects.names)
        hits = hits.maximum(is_always_hit.view(-1, 1, 1, 1, 1) * denominators)
        rates, total = hits / denominators, int(probe_counts.sum())
        by_condition = {
            conditions.names[index]: SweptRates(size, *pair)
            for index, size, pair in zip(
                indices.tolist(), probe_counts.tolist(), rates, strict=True
            )
        }
        weighted = torch.tensordot(subject_counts, rates, 1) / subject_counts.sum()
        settings = {
            name: value
            for name, value in self._model.settings.items()
            if name not in (*AXES, "seed")
        }
        return Sweep(
            *self._grid,
            effective_subspace_dim=self._dim_bounds[1],
            min_subspace_dim=self._dim_bounds[0],
            overall=SweptRates(total, *hits.sum(0) / total),
            conditions=by_condition if has_conditions else {},
            weighted=SweptRates(total, *weighted),
            impostors=len(probe_classes) - total,
            device=str(self._model.device),
            settings=settings | {"size": self._store.templates.size},
            versions=get_versions(),
            **result_fields,
        )
