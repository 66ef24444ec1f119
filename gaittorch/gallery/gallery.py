"""The enrolled subjects, and the search for a probe among them."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from gaittorch.errors import GaitError
from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.decision import (
    MIN_SCORE,
    MIN_SUBJECTS,
    PRIOR_LEVEL,
    SHORTLIST_LENGTH,
    ScoreNormalizer,
    Shortlist,
    Task,
    Threshold,
)
from gaittorch.gallery.matcher import Matcher
from gaittorch.gallery.outliers import SimilarityFunction, find_secondary_samples
from gaittorch.gallery.routing import Router, ViewSubset, group_rows_by_view
from gaittorch.gallery.store import CPU, LabeledTemplates
from gaittorch.ops.linalg import use_full_precision
from gaittorch.ops.segments import Ragged, reduce_by_subject
from gaittorch.ops.state import AutoBufferModule

MAX_SEARCH_SCORES = 2**23  # held at once
REFERENCE_BATCH_SIZE = 256  # probes; each batch is compared with all of its probes' candidates
MAX_SCORE = 1 - 1e-7  # beyond this, rounding would decide the log odds


class Match(NamedTuple):
    """The result of comparing P probes with C subjects."""

    scores: Tensor
    """`(P, C)` float64 in [0, 1], on the model's device; higher is more similar."""
    views: list[Any]
    """The gallery view that each probe was compared in; None for a gallery without views."""
    mirrored: list[bool]
    """Whether each probe was mirrored first."""
    distances: Tensor | None = None
    """From a method that fuses several: `(P, G, features)`, NaN outside the probe's view."""


class Ranking(NamedTuple):
    """The K best subjects for each of P probes, on the CPU."""

    subjects: Tensor  # (P, K) indices into the gallery's labels
    scores: Tensor  # (P, K) float64, descending; 0 for a subject outside the probe's view
    views: Tensor  # (P,) indices into `Gallery.views`


class View(AutoBufferModule):
    """One view's matcher, with its samples and subjects."""

    samples: Tensor  # indices of the gallery's samples in this view
    classes: Tensor  # the gallery's index for each of the matcher's subjects

    def __init__(self, matcher: Matcher) -> None:
        super().__init__()
        self.matcher = matcher

    def compare(self, probes: TemplateBatch) -> tuple[Tensor, Tensor | None]:
        """Return the result of `Matcher.compare`, validated and in float64."""
        scores, distances = self.matcher.compare(probes)
        name, shape = type(self.matcher).__name__, (probes.count, len(self.classes))
        if scores.shape != shape:
            raise GaitError(
                f"{name} must return scores of shape {shape}, not {tuple(scores.shape)}"
            )
        low, high = torch.stack(scores.aminmax()).tolist()
        if not 0 <= low <= high <= 1 + 1e-5:
            raise GaitError(f"{name} must return scores from 0 to 1, not from {low:g} to {high:g}")
        return scores.double().clamp_(MIN_SCORE, 1), distances


class Gallery(nn.Module):
    """Labelled templates, with a copy of a matcher for each view. Call `fit` or `load_state`.

    The views are those that the samples are labelled with. If there is only one, samples that show
    their subject from an unusual angle form a second view with the same label.

    Args:
        store: The templates. Their device and dtype are those of the computation.
        matcher: Unfitted.
        mirror: Whether a probe that walks in the opposite direction is mirrored.
        make_reference: Returns the reference metric for some templates. Without it, the gallery
            can only be fitted.

    Attributes:
        view_codes: `(samples,)` on the CPU: each sample's index in `views`.
        normalizer: None until the gallery is calibrated.
        unfitted_sample_count: The samples that `add` has inserted since the last fit.
    """

    def __init__(
        self,
        store: LabeledTemplates,
        matcher: Matcher,
        mirror: bool,
        make_reference: Callable[[TemplateBatch], SimilarityFunction] | None = None,
    ) -> None:
        super().__init__()
        self.store, self.matcher, self.mirror = store, matcher, mirror
        self.make_reference = make_reference
        self.reference = make_reference(store.templates) if make_reference else None
        self.view_codes = store.views.codes
        self.normalizer: ScoreNormalizer | None = None
        self.unfitted_sample_count = 0

    @property
    def device(self) -> torch.device:
        return self.store.templates.device

    @property
    def matchers(self) -> list[Matcher]:
        return [self.get_view(index).matcher for index in range(len(self.views))]

    @property
    def view_names(self) -> list[Any]:
        labels = self.store.views.names
        return labels if len(labels) > 1 else labels * len(self.views)

    @property
    def view_sizes(self) -> list[int]:
        """The number of subjects in each view."""
        return [len(self.get_view(index).classes) for index in range(len(self.views))]

    def get_view(self, index: int) -> View:
        return cast(View, self.views[index])

    def fit(self) -> Self:
        if not self.matcher.defers_secondary_view:
            self._assign_secondary_view()
        return self._fit_views()

    def prepare_open_set(self) -> None:
        """Separate the secondary view if `fit` deferred that, and refit if there is one."""
        if self.matcher.defers_secondary_view and len(self.views) == 1:
            self._assign_secondary_view()
            if self.view_codes.any():
                self._fit_views()

    def _assign_secondary_view(self) -> None:
        store = self.store
        has_repeats = 2 < len(store.subjects.names) < len(store)
        if self.reference and len(store.views.names) == 1 and has_repeats:
            with use_full_precision(self.device):
                self.view_codes = find_secondary_samples(store, self.reference).long()

    def _fit_views(self) -> Self:
        store = self.store
        with use_full_precision(self.device):
            self._make_views(int(self.view_codes.max()) + 1)
            for index, rows, samples in self.router.fit(store.templates, self.view_codes):
                view = self.get_view(index)
                classes, subjects = store.subjects.codes[rows].unique(return_inverse=True)
                view.samples, view.classes = rows.to(self.device), classes.to(self.device)
                view.matcher.fit(samples, subjects.to(self.device))
            self.matcher.share(self.matchers)
        return self

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Take over the `state_dict` of a fitted gallery with the same samples."""
        self._make_views(len({key.split(".")[1] for key in state if key.startswith("views.")}))
        self.load_state_dict({key: tensor.to(self.device) for key, tensor in state.items()})
        self.view_codes = torch.empty_like(self.view_codes)
        for index in range(len(self.views)):
            self.view_codes[self.get_view(index).samples.cpu()] = index
        return self

    def refit(self, store: LabeledTemplates, *, share_reference: bool = False) -> Gallery:
        """Return a fitted gallery of other samples, with the same method."""
        gallery = Gallery(store, self.matcher, self.mirror, self.make_reference)
        if share_reference:
            gallery.reference = self.reference
        return gallery.fit()

    def add(self, added: LabeledTemplates) -> bool:
        """Insert samples of known views without refitting.

        Returns False if the matcher cannot. The store then has all samples, but needs a `refit`.
        """
        old_count, store = len(self.store), self.store.concatenate(added)
        renumbered = torch.empty(len(self.store.subjects.names), dtype=torch.long, device=CPU)
        renumbered[self.store.subjects.codes] = store.subjects.codes[:old_count]
        self.store = store
        self.reference = self.make_reference(store.templates) if self.make_reference else None
        self.unfitted_sample_count += len(added)
        self.view_codes = torch.cat([self.view_codes, store.views.codes[old_count:]])
        for view in map(self.get_view, range(len(self.views))):
            view.classes = renumbered.to(self.device)[view.classes]

        groups = store.subjects.codes * len(self.views) + self.view_codes
        changed = torch.isin(groups, groups[old_count:]).nonzero()[:, 0]
        with use_full_precision(self.device):
            subsets = self.router.add(store.templates.take(changed), self.view_codes[changed])
            for index, rows, samples in subsets:
                view = self.get_view(index)
                subjects = store.subjects.codes[changed[rows]].to(self.device)
                new_subjects = subjects[~torch.isin(subjects, view.classes)].unique()
                view.classes = torch.cat([view.classes, new_subjects])
                view.samples = (self.view_codes == index).nonzero()[:, 0].to(self.device)
                ordered, columns = view.classes.sort()
                if not view.matcher.update(samples, columns[torch.searchsorted(ordered, subjects)]):
                    return False
        return True

    def route(self, probes: TemplateBatch, views: Tensor | None = None) -> list[ViewSubset]:
        """Return each view's probes. Without `views`, those are chosen by `_select_views`."""
        with use_full_precision(self.device):
            return self.router(probes, self._select_views(probes) if views is None else views)

    def match(self, probes: Sequence[ViewSubset]) -> Match:
        """Score the result of `route` against all subjects. Those outside a probe's view get 0."""
        count, device = sum(len(rows) for _, rows, _ in probes), self.device
        shape = count, len(self.store.subjects.names)
        scores, distances = torch.zeros(shape, dtype=torch.float64, device=device), None
        views, mirrored = torch.zeros(2, count, dtype=torch.long, device=CPU)
        with use_full_precision(device):
            for index, rows, samples in probes:
                view, row_indices = self.get_view(index), rows.to(device)[:, None]
                scores[row_indices, view.classes], view_distances = view.compare(samples)
                if view_distances is not None:
                    if distances is None:
                        table_shape = count, len(self.store), view_distances.shape[2]
                        distances = view_distances.new_full(table_shape, torch.nan)
                    distances[row_indices, view.samples] = view_distances
                views[rows] = index
                if samples.reflected is not None:
                    mirrored[rows] = samples.reflected.long()
        names = self.view_names
        return Match(
            scores, [names[i] for i in views.tolist()], mirrored.bool().tolist(), distances
        )

    def rank(self, probes: Sequence[ViewSubset], top_k: int) -> Ranking:
        """Return the `top_k` best subjects by the method's scores. Only those leave the device."""
        count = sum(len(rows) for _, rows, _ in probes)
        subjects = torch.zeros(count, top_k, dtype=torch.long, device=CPU)
        ranking = Ranking(subjects, subjects.double(), subjects[:, 0].clone())
        with use_full_precision(self.device):
            for index, rows, samples in probes:
                view, ranking.views[rows] = self.get_view(index), index
                batch_size = max(1, MAX_SEARCH_SCORES // len(view.classes))
                for batch in torch.arange(len(rows), device=CPU).split(batch_size):
                    scores, _ = view.compare(samples.take(batch))
                    best, columns = scores.topk(min(top_k, len(view.classes)))
                    ranking.scores[rows[batch], : best.shape[1]] = best.cpu()
                    ranking.subjects[rows[batch], : best.shape[1]] = view.classes[columns].cpu()
        return ranking

    def make_shortlist(self, probes: TemplateBatch, top_k: int) -> Shortlist:
        """Rank the subjects, and compare the first of them by the reference metric too."""
        subjects, scores, views = self.rank(self.route(probes), max(top_k, SHORTLIST_LENGTH))
        similarities = torch.full_like(scores, -math.inf)
        first = Ranking(subjects[:, :SHORTLIST_LENGTH], scores[:, :SHORTLIST_LENGTH], views)
        similarities[:, :SHORTLIST_LENGTH] = self._compute_similarities(probes, first)
        view_sizes = views.new_tensor(self.view_sizes)[views]
        return Shortlist(
            subjects, scores.clamp(max=MAX_SCORE).logit(), similarities, views, view_sizes
        )

    def get_threshold(self, task: Task, view: int) -> Threshold:
        """Return what a score from `search` has to exceed in a view."""
        threshold: Threshold = getattr(self._get_normalizer().calibration, task)
        return threshold.adjust_for_view(self.view_sizes[view], self.matcher.knows_strangers)

    def search(
        self, probes: TemplateBatch, top_k: int, task: Task = "identify"
    ) -> tuple[Ranking, Tensor]:
        """Return the `top_k` best subjects by open-set score, and each probe's familiarity."""
        normalizer, top_k = self._get_normalizer(), min(top_k, len(self.store.subjects.names))
        shortlist = self.make_shortlist(probes, top_k)
        scores = normalizer(shortlist, task, self._apply_matcher_prior(probes, shortlist, task))
        scores, order = scores.sort(descending=True, stable=True)
        subjects = shortlist.subjects.gather(1, order[:, :top_k])
        ranking = Ranking(subjects, scores[:, :top_k], shortlist.views)
        return ranking, normalizer.compute_familiarity(shortlist)

    def _make_views(self, count: int) -> None:
        self.router = Router(count, self.matcher.mirror_rule if self.mirror else None)
        self.views = nn.ModuleList([View(copy.deepcopy(self.matcher)) for _ in range(count)])

    def _select_views(self, probes: TemplateBatch) -> Tensor:
        """Detect each probe's view, but do not let a view that lacks subjects capture their probes.

        A probe is moved to the nearest larger view if it ranks first there a subject whom its own
        view lacks, or if its own view is too small for a margin. It stays if its own view's best
        subject is confirmed by the prior, or is missing from the larger view.
        """
        views, sizes = self.router.detect_views(probes), self.view_sizes
        for view, rows in list(group_rows_by_view(views)):
            if not (larger := [index for index, size in enumerate(sizes) if size > sizes[view]]):
                continue
            fallbacks = self.router.detect_views(probes.take(rows), larger)
            if sizes[view] >= MIN_SUBJECTS:
                best = self.rank(self.router(probes.take(rows), fallbacks), 1).subjects[:, 0]
                is_absent = ~self._is_enrolled(best, views[rows])
                rows, fallbacks = rows[is_absent], fallbacks[is_absent]
            if len(rows):
                own = self.rank(self.router(probes.take(rows), views[rows]), 1)
                is_confirmed = (
                    self._compute_similarities(probes.take(rows), own)[:, 0] > PRIOR_LEVEL
                )
                is_moved = ~is_confirmed & self._is_enrolled(own.subjects[:, 0], fallbacks)
                views[rows[is_moved]] = fallbacks[is_moved]
        return views

    def _is_enrolled(self, subjects: Tensor, views: Tensor) -> Tensor:
        groups = self.store.subjects.codes * len(self.views) + self.view_codes
        return torch.isin(subjects * len(self.views) + views, groups)

    def _compute_similarities(self, probes: TemplateBatch, ranking: Ranking) -> Tensor:
        """Return `(P, K)`: the reference similarity to each candidate's nearest sample."""
        assert self.reference is not None
        similarities = torch.full_like(ranking.scores, -math.inf)
        for view, view_rows in group_rows_by_view(ranking.views):
            for rows in view_rows.split(REFERENCE_BATCH_SIZE):
                subjects, columns = ranking.subjects[rows].unique(return_inverse=True)
                is_needed = torch.isin(self.store.subjects.codes, subjects) & (
                    self.view_codes == view
                )
                samples = is_needed.nonzero()[:, 0]
                with use_full_precision(self.device):
                    table = self.reference(probes.take(rows), self.store.templates.take(samples))
                indices = torch.searchsorted(subjects, self.store.subjects.codes[samples])
                best = reduce_by_subject(
                    lambda chunk: chunk, table.cpu(), indices, len(subjects), "amax"
                )
                similarities[rows] = best.gather(1, columns).double()
        return similarities.masked_fill_(ranking.scores == 0, -math.inf)

    def _apply_matcher_prior(
        self, probes: TemplateBatch, shortlist: Shortlist, task: Task
    ) -> Tensor:
        """Return `(P, K)` results of the matcher's own `stranger_chance`; NaN where it has none."""
        prior = torch.full_like(shortlist.log_odds, math.nan)
        for index, rows in group_rows_by_view(shortlist.views):
            if self.matcher.knows_strangers and self.get_threshold(task, index).from_prior:
                view = self.get_view(index)
                ((_, _, samples),) = self.route(probes.take(rows), shortlist.views[rows])
                with use_full_precision(self.device):
                    probabilities = view.matcher.stranger_chance(samples)
                if probabilities is not None:
                    columns = (
                        (shortlist.subjects[rows, :, None] == view.classes.cpu()).byte().argmax(2)
                    )
                    prior[rows] = probabilities.cpu().double().gather(1, columns)
        return prior

    def _get_normalizer(self) -> ScoreNormalizer:
        if self.normalizer is None:
            raise GaitError("the gallery must be calibrated before it is searched")
        return self.normalizer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make the store follow `.to()` too."""
        templates = self.store.templates
        like = fn(torch.empty(0, dtype=templates.dtype, device=templates.device))
        tables = {name: Ragged(fn(x.values), x.counts) for name, x in templates.tables.items()}
        moved = replace(templates, tables=tables, device=like.device, dtype=like.dtype)
        self.store = replace(self.store, templates=moved)
        self.reference = self.make_reference(moved) if self.make_reference else None
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
