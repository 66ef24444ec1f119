"""Closed-set evaluation: fit a model on each gallery, and accumulate the probes' scores."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.evaluation.dataset import Dataset, EvaluationSetup, Split
from gaittorch.evaluation.results import ProbeResult, ViewConfusion
from gaittorch.features.templates import Template
from gaittorch.io.index import SequenceInfo
from gaittorch.models.base import Recognizer
from gaittorch.retrieval.accumulator import (
    NO_GROUP,
    CrossViewTable,
    MetricAccumulator,
    Rates,
    count_label_pairs,
    gather_rows,
)
from gaittorch.retrieval.ranking import FAILED_RANK, NO_RANK, ProbeResults, Ranker
from gaittorch.utils.labels import EncodedLabels, get_natural_sort_key

PROBE_BATCH_SIZE = 256
HISTOGRAM_BINS = 2**14  # between 0 and 1, for counting scores that are not kept


class TemplateSource(NamedTuple):
    """One model's templates for one round: the whole gallery, and this process's probes."""

    get_gallery_template: Callable[[SequenceInfo], Template]
    probes: Iterable[tuple[SequenceInfo, Template]]


class _Group(NamedTuple):
    """The smallest set of probes whose rates can be asked for."""

    conditions: tuple[str, ...]
    view: str | None


class _RowLabels(NamedTuple):
    """What a row of the accumulator compared."""

    round_index: int
    probe: SequenceInfo
    group: _Group
    gallery_view: str | None
    mirrored: bool
    predicted: str | None  # None if the probe could not be scored
    best_impostor: tuple[str, float]


class ClosedSetEvaluator:
    """Scores the rounds of `setup` with copies of an unfitted model, one in memory at a time.

    Create it before any sequence is read, call `score_round` for each round, then `compute`.

    Attributes:
        size, learnt: Those of the fitted model. `learnt` is empty if there were several.
        distances: `(P, G, cues)`, after `compute` with `keep_distances`.
    """

    distances: Tensor

    def __init__(
        self, model: Recognizer, setup: EvaluationSetup, *, keep_scores: bool, keep_distances: bool
    ) -> None:
        self._model, self._setup, self._keep_distances = model, setup, keep_distances
        # All processes derive the same indices, so their accumulators can be merged.
        sequences = setup.source.walks
        self._subject_indices = _index_values(sorted({s.subject for s in sequences}))
        self._view_indices = _index_values(s.view for s in sequences)
        self._classes = sorted({sequence.subject for sequence in setup.gallery})
        self._class_subjects = _to_tensor(self._subject_indices[name] for name in self._classes)
        self._group_indices = _index_values(
            _Group(round_.conditions(probe), probe.view)
            for round_ in setup.rounds
            for probe in round_.dataset.probes
        )
        thresholds = torch.linspace(0, 1, HISTOGRAM_BINS + 1, dtype=torch.float64, device="cpu")
        self._accumulator = MetricAccumulator(setup.rule, thresholds, keep_scores=keep_scores)
        self._rows: list[_RowLabels] = []
        self._distance_chunks: list[Tensor] = []
        self.size: tuple[int, int] | None = None
        self.learnt: dict[str, Any] = {}

    def score_round(self, round_index: int, templates: TemplateSource) -> None:
        """Score this process's probes against each gallery of a round."""
        setup, dataset = self._setup, self._setup.rounds[round_index].dataset
        for gallery in setup.parts(dataset.gallery):
            self._score_gallery(round_index, gallery, templates)
        setup.check_views(dataset)  # again, without the unusable sequences
        if setup.protocol is not None and setup.team.is_main_process:
            self._add_unscored_probes(round_index)

    def compute(self) -> dict[str, Any]:
        """Merge the results of all processes, and return them as fields of `Evaluation`."""
        setup = self._setup
        shards = setup.team.gather((self._rows, self._accumulator, self._distance_chunks))
        all_rows = [row for rows, _, _ in shards for row in rows]
        all_ranks = torch.cat([accumulator.results.rank for _, accumulator, _ in shards])
        order = self._sort_rows(all_rows)
        rows = [all_rows[index] for index in order.tolist()]
        accumulator = MetricAccumulator.merge([accumulator for _, accumulator, _ in shards], order)
        if self._keep_distances:
            self.distances = gather_rows([c for _, _, chunks in shards for c in chunks], order)

        groups = list(dict.fromkeys(row.group for row in rows))
        conditions = sort_conditions({name for g in groups for name in g.conditions}, setup.rounds)

        def compute_rates(condition: str | None, view: str | None = None) -> Rates:
            selected = (g for g in groups if condition in (None, *g.conditions))
            indices = [self._group_indices[g] for g in selected if view in (None, g.view)]
            return accumulator.compute(indices)

        condition_views = {
            name: _sort_names(group.view for group in groups if name in group.conditions)
            for name in conditions
        }
        datasets = [round_.dataset for round_ in setup.rounds]
        classes, scores = (
            sorted({sequence.subject for sequence in setup.gallery}),
            accumulator.scores,
        )
        if scores is not None and classes != self._classes:  # a subject's gallery was unusable
            scores = scores[:, _encode_names(classes, self._classes).codes]
        return self._compute_view_tables(all_rows, all_ranks, conditions) | {
            "protocol": setup.about,
            "rule": setup.rule,
            "overall": accumulator.compute(),
            "conditions": {name: compute_rates(name) for name in conditions},
            "views": {v: compute_rates(None, v) for v in _sort_names(g.view for g in groups)},
            "condition_views": {
                name: {view: compute_rates(name, view) for view in views}
                for name, views in condition_views.items()
                if views
            },
            "gallery": setup.gallery,
            "galleries": {
                "+".join(row.group.conditions): datasets[row.round_index].gallery for row in rows
            },
            "probes": list(
                map(_make_probe_result, rows, accumulator.results.rank.tolist(), strict=True)
            ),
            "skipped": list(dict.fromkeys(entry for d in datasets for entry in d.skipped)),
            "poor": list(dict.fromkeys(entry for d in datasets for entry in d.poor)),
            "classes": classes,
            "scores": scores,
            "outcomes": accumulator.results,
            "rivals": [row.best_impostor for row in rows],
            "errors": accumulator.sum_error_counts(),
        }

    def _score_gallery(
        self, round_index: int, gallery: list[SequenceInfo], templates: TemplateSource
    ) -> None:
        setup, rule = self._setup, self._setup.rule
        # A model scores labels. To rank sequences, each gets its own label, so the model does not
        # learn which of them share a subject.
        labels = range(len(gallery)) if rule.ranked == "sequences" else [s.subject for s in gallery]
        model = self._model.clone_unfitted().fit(
            list(map(templates.get_gallery_template, gallery)),
            labels,
            get_gallery_views(gallery, setup),
        )
        self.size, self.learnt = model.size_, model.fitted_parameters if self.size is None else {}
        sequence_by_label = dict(zip(labels, gallery, strict=True))
        subjects, views = self._encode_sequences(
            [sequence_by_label[label] for label in model.classes_]
        )
        ranker = Ranker(subjects.to(model.device), rule, views.to(model.device))
        columns = torch.searchsorted(self._class_subjects, subjects.unique())
        unusable_gallery = self._find_unusable_gallery(round_index, gallery)

        for batch in batched(templates.probes, PROBE_BATCH_SIZE, strict=False):
            probes = [probe for probe, _ in batch]
            given_views = [probe.view for probe in probes] if setup.views == "given" else None
            match = model.match((template for _, template in batch), given_views)
            subjects, views = (
                indices.to(model.device) for indices in self._encode_sequences(probes)
            )
            mates = ranker.gather_mates(match.scores, subjects, views)
            results = ranker.compute_results(match.scores, mates, subjects)
            results = ProbeResults(*(column.cpu() for column in results))
            scores = results.genuine_score.new_zeros(len(probes), len(self._classes))
            scores[:, columns] = ranker.reduce_to_subjects(match.scores).cpu()
            if unusable_gallery:
                usable_counts = mates.is_kept.sum(1).cpu()
                results = self._count_failures(results, probes, unusable_gallery, usable_counts)
            self._add_rows(round_index, probes, scores, results, match.views, match.mirrored)
            if self._keep_distances and match.distances is not None:
                self._distance_chunks.append(match.distances.cpu())

    def _add_rows(
        self,
        round_index: int,
        probes: Sequence[SequenceInfo],
        scores: Tensor,
        results: ProbeResults,
        gallery_views: Sequence[str | None],
        mirrored: Sequence[bool],
    ) -> None:
        """Accumulate `scores` `(P, classes)`, which are 0 for subjects that were not compared."""
        rule, round_ = self._setup.rule, self._setup.rounds[round_index]
        if rule.ranked == "people":  # precision needs a score for each sequence
            results.average_precision.fill_(torch.nan)
            results.inverse_negative_penalty.fill_(torch.nan)
        is_genuine = results.subject[:, None] == self._class_subjects
        if rule.own_view == "dropped":
            scores = torch.where(is_genuine, results.genuine_score.clamp_min(0)[:, None], scores)
        best_scores, best_columns = (column.tolist() for column in scores.max(1))
        impostors = scores.masked_fill(is_genuine, -torch.inf).max(1)
        impostor_scores, impostor_columns = (column.tolist() for column in impostors)
        rows = []
        for index, probe in enumerate(probes):
            is_scored = best_scores[index] > 0
            predicted = self._classes[best_columns[index]] if is_scored else None
            impostor = self._classes[impostor_columns[index]] if is_scored else ""
            rows.append(
                _RowLabels(
                    round_index,
                    probe,
                    _Group(round_.conditions(probe), probe.view),
                    gallery_views[index],
                    mirrored[index],
                    predicted,
                    (impostor, impostor_scores[index]),
                )
            )
        groups = (self._group_indices[r.group] if self._is_counted(r) else NO_GROUP for r in rows)
        self._accumulator.add_subject_scores(scores, results, _to_tensor(groups))
        self._rows += rows

    def _find_unusable_gallery(
        self, round_index: int, gallery: list[SequenceInfo]
    ) -> list[SequenceInfo]:
        """Return the sequences that a published protocol enrolls but `gallery` lacks."""
        if self._setup.protocol is None:
            return []
        usable = {sequence.whole for sequence in gallery}
        parts = self._setup.parts(self._setup.rounds[round_index].dataset.selected_gallery)
        selected = next(part for part in parts if not usable.isdisjoint(part))
        return [sequence for sequence in selected if sequence not in usable]

    def _add_unscored_probes(self, round_index: int) -> None:
        """Add a published protocol's comparisons in which the probe or the gallery is unusable."""
        setup, dataset = self._setup, self._setup.rounds[round_index].dataset
        usable_gallery = {sequence.whole for sequence in dataset.gallery}
        unusable_probes = find_unusable_probes(dataset)
        for gallery in setup.parts(dataset.selected_gallery):
            probes = unusable_probes + (
                dataset.probes if usable_gallery.isdisjoint(gallery) else []
            )
            view = gallery[0].view if setup.views == "cross" else None
            for batch in batched(probes, PROBE_BATCH_SIZE, strict=False):
                subjects, _ = self._encode_sequences(batch)
                zeros = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
                nan = zeros + torch.nan
                rank = torch.full_like(subjects, NO_RANK)
                results = ProbeResults(subjects, rank, zeros - torch.inf, nan, nan)
                results = self._count_failures(results, batch, gallery, zeros)
                scores = zeros.new_zeros(len(batch), len(self._classes))
                views, mirrored = [view] * len(batch), [False] * len(batch)
                self._add_rows(round_index, batch, scores, results, views, mirrored)

    def _count_failures(
        self,
        results: ProbeResults,
        probes: Sequence[SequenceInfo],
        unscored_gallery: list[SequenceInfo],
        scored_mate_counts: Tensor,
    ) -> ProbeResults:
        """Treat the mates in `unscored_gallery` as never retrieved.

        A probe with no other mate gets `FAILED_RANK` and a genuine score of 0.
        """
        subject_counts = Counter(sequence.subject for sequence in unscored_gallery)
        drops_view = self._setup.rule.own_view == "dropped"
        dropped_counts = Counter((s.subject, s.view) for s in unscored_gallery if drops_view)
        counts = _to_tensor(
            subject_counts[probe.subject] - dropped_counts[probe.subject, probe.view]
            for probe in probes
        )
        has_failed = (counts > 0) & (results.rank == NO_RANK)
        recall = scored_mate_counts.double() / (scored_mate_counts + counts)
        return ProbeResults(
            results.subject,
            results.rank.masked_fill(has_failed, FAILED_RANK),
            results.genuine_score.masked_fill(has_failed, 0),
            (results.average_precision * recall).masked_fill(has_failed, 0),
            results.inverse_negative_penalty.masked_fill(counts > 0, 0),
        )

    def _encode_sequences(self, sequences: Sequence[SequenceInfo]) -> tuple[Tensor, Tensor]:
        """Return the sequences' subject indices and view indices."""
        subjects = _to_tensor(self._subject_indices[sequence.subject] for sequence in sequences)
        return subjects, _to_tensor(self._view_indices[sequence.view] for sequence in sequences)

    def _is_counted(self, row: _RowLabels) -> bool:
        """A cross-view table shows identical views, but no rate includes them."""
        return self._setup.views != "cross" or row.gallery_view != row.probe.view

    def _sort_rows(self, rows: list[_RowLabels]) -> Tensor:
        """Return the indices of the counted rows, sorted by round, probe and gallery view."""
        positions = []
        for dataset, _ in self._setup.rounds:
            gallery = dataset.gallery if self._setup.protocol is None else dataset.selected_gallery
            files = _index_values(probe.path for probe in dataset.selected_probes)
            views = _index_values(sequence.view for sequence in gallery)
            positions.append((files, _index_values(dataset.probes), views))

        def get_sort_key(index: int) -> tuple[int, int, int, int]:
            row = rows[index]
            files, probes, views = positions[row.round_index]
            probe_key = files[row.probe.path], probes.get(row.probe, 0)
            return row.round_index, *probe_key, views.get(row.gallery_view, 0)

        indices = (index for index, row in enumerate(rows) if self._is_counted(row))
        return _to_tensor(sorted(indices, key=get_sort_key))

    def _compute_view_tables(
        self, rows: list[_RowLabels], row_ranks: Tensor, conditions: list[str]
    ) -> dict[str, Any]:
        setup = self._setup
        gallery_views = _sort_names(
            {s.view for s in setup.gallery} | {r.gallery_view for r in rows}
        )
        indices = [i for i, r in enumerate(rows) if None not in (r.probe.view, r.gallery_view)]

        def encode_views(indices: list[int]) -> tuple[EncodedLabels, EncodedLabels]:
            probe_views = [rows[index].probe.view for index in indices]
            return (
                _encode_names(probe_views, _sort_names(probe_views)),
                _encode_names([rows[index].gallery_view for index in indices], gallery_views),
            )

        def make_confusion(indices: list[int]) -> ViewConfusion:
            labeled, detected = encode_views(indices)
            return ViewConfusion(
                labeled.names, detected.names, count_label_pairs(labeled, detected)
            )

        def split_by_condition() -> Iterator[tuple[str, list[int]]]:
            for name in conditions:
                if selected := [i for i in indices if name in rows[i].group.conditions]:
                    yield name, selected

        tables: dict[str, Any] = {"view_accuracy": None, "view_matching": {}, "cross_view": {}}
        if setup.views == "detect" and len(gallery_views) > 1:
            tables["view_accuracy"] = make_confusion(indices).accuracy
            tables["view_matching"] = {name: make_confusion(i) for name, i in split_by_condition()}
        elif setup.views == "cross":
            tables["cross_view"] = {
                name: CrossViewTable.of(row_ranks[selected], *encode_views(selected), setup.rule)
                for name, selected in split_by_condition()
            }
        return tables


def get_gallery_views(gallery: Sequence[SequenceInfo], setup: EvaluationSetup) -> list[str | None]:
    """Return the `views` argument of `fit`. A pooled gallery is a single view."""
    return [None if setup.views == "pooled" else sequence.view for sequence in gallery]


def find_unusable_probes(dataset: Dataset) -> list[SequenceInfo]:
    """Return the selected probes that gave no template, once the dataset has been read."""
    usable_paths = {sequence.path for sequence in (*dataset.probes, *dataset.gallery)}
    return [probe for probe in dataset.selected_probes if probe.path not in usable_paths]


def sort_conditions(conditions: set[str], rounds: Sequence[Split]) -> list[str]:
    """Sort in the order of a published protocol's experiments, or else in natural order."""
    published = [experiment.name for round_ in rounds for experiment in round_.experiments]
    return [name for name in published if name in conditions] or _sort_names(conditions)


def _make_probe_result(row: _RowLabels, rank: int) -> ProbeResult:
    return ProbeResult(
        path=str(row.probe.path),
        subject=row.probe.subject,
        condition="+".join(row.group.conditions),
        view=row.probe.view,
        gallery_view=row.gallery_view,
        mirrored=row.mirrored,
        predicted=row.predicted,
        rank=rank if rank > NO_RANK else None,
        **(row.probe.place._asdict() if row.probe.place else {}),
    )


def _sort_names(names: Iterable[str | None]) -> list[str]:
    return sorted({name for name in names if name is not None}, key=get_natural_sort_key)


def _index_values[T](values: Iterable[T]) -> dict[T, int]:
    """Number the distinct values in order of first appearance."""
    return {value: index for index, value in enumerate(dict.fromkeys(values))}


def _encode_names(values: Iterable[Any], names: list[str]) -> EncodedLabels:
    indices = _index_values(names)
    return EncodedLabels(names, _to_tensor(indices[value] for value in values))


def _to_tensor(indices: Iterable[int]) -> Tensor:
    return torch.tensor(list(indices), dtype=torch.long, device="cpu")
