"""Accumulate chunks of scores into rank-k rates, the EER, mAP and cross-view tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from gaittorch.ops.segments import make_chunks
from gaittorch.retrieval.metrics import (
    ErrorCounts,
    Interval,
    compute_wilson_interval,
    estimate_effective_trials,
    select_thresholds,
)
from gaittorch.retrieval.ranking import NO_RANK, MateScores, ProbeResults, Rule, is_rated
from gaittorch.utils.labels import EncodedLabels

NO_GROUP = -1  # of a probe that is ranked, but whose scores are not counted


@dataclass(frozen=True)
class Rates:
    """Recognition metrics, as fractions. A metric is None if no probe defines it.

    Attributes:
        probes: The denominator of the rank-k rates.
        impostors: The number of other probes. Their scores count in `eer`.
        rank1, rank5, rank10, rank20: The rank-k rates.
        eer: The equal error rate.
        rank1_ci, rank5_ci, eer_ci: 95% confidence intervals, clustered by subject.
        mean_ap, mean_inp: The mean average precision and inverse negative penalty of mated probes.
    """

    probes: int
    impostors: int
    rank1: float | None = None
    rank5: float | None = None
    eer: float | None = None
    rank1_ci: Interval | None = None
    rank5_ci: Interval | None = None
    eer_ci: Interval | None = None
    rank10: float | None = None
    rank20: float | None = None
    mean_ap: float | None = None
    mean_inp: float | None = None


class MetricAccumulator:
    """Collects a result row for each probe, and counts its scores at the ROC's thresholds.

    Args:
        rule: How the ranks were counted.
        thresholds: `(T,)`, ascending, on the device of the scores.
        capacity: The expected number of rows. More can be added.
        keep_scores: Whether to store subject scores. `merge` then counts them, at every genuine
            score as well as at `thresholds`, which makes the EER exact.

    Attributes:
        scores: `(rows, subjects)` after `merge` with `keep_scores`; otherwise None.
    """

    def __init__(
        self, rule: Rule, thresholds: Tensor, capacity: int = 0, *, keep_scores: bool = False
    ) -> None:
        self._rule, self._thresholds, self._keep_scores = rule, thresholds, keep_scores
        self._buffer = _allocate_results(capacity, thresholds.device)
        self._row_count = 0
        self._groups: list[Tensor] = []
        self._score_chunks: list[Tensor] = []
        self._error_counts: dict[int, ErrorCounts] = {}
        self.scores: Tensor | None = None

    @property
    def results(self) -> ProbeResults:
        return self._buffer.select_rows(slice(self._row_count))

    def add_sample_scores(self, scores: Tensor, mates: MateScores, results: ProbeResults) -> None:
        """Add a chunk `(P, G)` in which each pair of a probe and a gallery sample is a trial."""
        self._append_results(results)
        genuine = mates.scores[mates.is_kept]
        dropped = mates.scores[mates.is_mate & ~mates.is_kept]
        counts = ErrorCounts.from_all_scores(scores.flatten(), genuine, self._thresholds, dropped)
        self._add_error_counts(0, counts)

    def add_subject_scores(self, scores: Tensor, results: ProbeResults, groups: Tensor) -> None:
        """Add a chunk `(P, S)` in which each pair of a probe and a subject is a trial.

        A score of 0 marks a pair that was not compared: a false non-match if it is genuine, and no
        trial otherwise. `groups` `(P,)` has each probe's group index for `compute`, or `NO_GROUP`.
        """
        self._append_results(results)
        self._groups.append(groups)
        if self._keep_scores:
            self._score_chunks.append(scores)
        else:
            self._count_subject_scores(scores, results, groups)

    @staticmethod
    def merge(accumulators: Sequence[MetricAccumulator], rows: Tensor) -> MetricAccumulator:
        """Concatenate accumulators of subject scores, and select `rows`: all that have a group."""
        first = accumulators[0]
        merged = MetricAccumulator(first._rule, first._thresholds)
        columns = zip(*(part.results for part in accumulators), strict=True)
        results = ProbeResults(*map(torch.cat, columns)).select_rows(rows)
        groups = torch.cat([chunk for part in accumulators for chunk in part._groups])[rows]
        if first._keep_scores:
            genuine = results.genuine_score[results.rank != NO_RANK]
            exact_thresholds = select_thresholds([genuine], len(genuine))
            merged._thresholds = torch.cat([first._thresholds, exact_thresholds]).unique()
            chunks = [chunk for part in accumulators for chunk in part._score_chunks]
            merged.scores = gather_rows(chunks, rows)
            merged._count_subject_scores(merged.scores, results, groups)
        for part in accumulators:
            for group, counts in part._error_counts.items():
                merged._add_error_counts(group, counts)
        merged._buffer, merged._row_count, merged._groups = results, len(rows), [groups]
        return merged

    def sum_error_counts(self, groups: Sequence[int] | None = None) -> ErrorCounts:
        """Return the score counts of `groups`, or of all probes."""
        return reduce(add, (self._error_counts[group] for group in groups or self._error_counts))

    def compute(self, groups: Sequence[int] | None = None) -> Rates:
        """Return the metrics of `groups`, or of all probes."""
        results = self.results
        if groups is not None:
            row_groups = torch.cat(self._groups)
            results = results.select_rows(torch.isin(row_groups, row_groups.new_tensor(groups)))
        return _compute_rates(results, self.sum_error_counts(groups), self._rule)

    def _append_results(self, results: ProbeResults) -> None:
        # One growing buffer: small tensors kept between the large chunks would fragment the heap.
        stop = self._row_count + len(results.rank)
        if stop > len(self._buffer.rank):
            previous = self.results
            self._buffer, self._row_count = _allocate_results(2 * stop, results.rank.device), 0
            self._append_results(previous)
        for buffer, column in zip(self._buffer, results, strict=True):
            buffer[self._row_count : stop] = column
        self._row_count = stop

    def _count_subject_scores(self, scores: Tensor, results: ProbeResults, groups: Tensor) -> None:
        for group in groups[groups != NO_GROUP].unique().tolist():
            group_rows = (groups == group).nonzero()[:, 0]
            for chunk in make_chunks(len(group_rows), 32 * scores.shape[1], scores.device):
                rows = group_rows[chunk]
                genuine = results.genuine_score[rows][results.rank[rows] != NO_RANK]
                block = scores[rows]
                trials = torch.cat([block[block > 0], genuine[genuine == 0]])
                counts = ErrorCounts.from_all_scores(trials, genuine, self._thresholds)
                self._add_error_counts(group, counts)

    def _add_error_counts(self, group: int, counts: ErrorCounts) -> None:
        previous = self._error_counts.get(group)
        self._error_counts[group] = counts if previous is None else previous + counts


def _allocate_results(row_count: int, device: torch.device) -> ProbeResults:
    return ProbeResults(
        *torch.empty(2, row_count, dtype=torch.long, device=device),
        *torch.empty(3, row_count, dtype=torch.float64, device=device),
    )


def gather_rows(chunks: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Return `torch.cat(chunks)[rows]` for distinct `rows`, without the intermediate copy."""
    sizes = [len(chunk) for chunk in chunks]
    destinations = rows.new_full((sum(sizes),), -1)
    destinations[rows] = torch.arange(len(rows), device=rows.device)
    gathered = chunks[0].new_empty(len(rows), *chunks[0].shape[1:])
    for chunk, indices in zip(chunks, destinations.split(sizes), strict=True):
        gathered[indices[indices >= 0]] = chunk[indices >= 0]
    return gathered


def _compute_rates(results: ProbeResults, errors: ErrorCounts, rule: Rule) -> Rates:
    rated = results.select_rows(is_rated(results.rank, rule))
    mated = results.select_rows(results.rank != NO_RANK)
    metrics: dict[str, Any] = {}
    for k in (1, 5, 10, 20) if len(rated.rank) else ():
        hits = _is_hit(rated.rank, k)
        metrics[f"rank{k}"] = rate = float(hits.double().mean())
        if k <= 5:
            trial_count = estimate_effective_trials(hits, rated.subject)
            metrics[f"rank{k}_ci"] = compute_wilson_interval(rate, trial_count)
    if len(mated.rank):
        metrics["mean_ap"] = _replace_nan(float(mated.average_precision.mean()))
        metrics["mean_inp"] = _replace_nan(float(mated.inverse_negative_penalty.mean()))
        if errors.impostor[-1]:
            eer, threshold = errors.compute_equal_error()
            # Genuine trials are far fewer than impostor trials, so they dominate the uncertainty.
            trial_count = estimate_effective_trials(mated.genuine_score < threshold, mated.subject)
            metrics |= {"eer": eer, "eer_ci": compute_wilson_interval(eer, trial_count)}
    return Rates(len(rated.rank), len(results.rank) - len(rated.rank), **metrics)


def compute_cmc(rank: Tensor, rule: Rule, max_rank: int) -> Tensor:
    """Return the rank-k rate for each k from 1 to `max_rank`, in float64."""
    hit_counts = rank.clamp_min(NO_RANK).bincount(minlength=max_rank + 1)[1 : max_rank + 1]
    return hit_counts.cumsum(0).double() / is_rated(rank, rule).sum()


@dataclass(frozen=True, eq=False)
class CrossViewTable:
    """Rank-k rates for each pair of a probe view and a gallery view.

    Attributes:
        probe_views: The row labels.
        gallery_views: The column labels.
        rank1, rank5: `(probe views, gallery views)` float64 fractions; NaN where no probe counts.
    """

    probe_views: list[Any]
    gallery_views: list[Any]
    rank1: Tensor
    rank5: Tensor

    @classmethod
    def of(
        cls, rank: Tensor, rows: EncodedLabels, columns: EncodedLabels, rule: Rule
    ) -> CrossViewTable:
        """Build the table from each comparison's rank, probe view and gallery view."""
        totals = count_label_pairs(rows, columns, is_rated(rank, rule))
        hit_counts = (count_label_pairs(rows, columns, _is_hit(rank, k)) for k in (1, 5))
        return cls(rows.names, columns.names, *(hits.double() / totals for hits in hit_counts))

    @property
    def probe_means(self) -> Tensor:
        """Each row's mean rank-1 rate without the identical view; NaN if no cell is left."""
        return self._mask_identical_views(self.rank1).nanmean(1)

    @property
    def mean(self) -> float:
        """The mean rank-1 rate of the cells whose two views differ."""
        return float(self._mask_identical_views(self.rank1).nanmean())

    @property
    def mean_rank5(self) -> float:
        """The mean rank-5 rate of the cells whose two views differ."""
        return float(self._mask_identical_views(self.rank5).nanmean())

    def to_dict(self) -> dict[str, Any]:
        """Return the table and its means for `json.dumps`, with None for NaN."""
        return {
            "probe_views": self.probe_views,
            "gallery_views": self.gallery_views,
            "rank1": [list(map(_replace_nan, row)) for row in self.rank1.tolist()],
            "rank5": [list(map(_replace_nan, row)) for row in self.rank5.tolist()],
            "probe_means": list(map(_replace_nan, self.probe_means.tolist())),
            "mean": _replace_nan(self.mean),
            "mean_rank5": _replace_nan(self.mean_rank5),
        }

    def _mask_identical_views(self, rates: Tensor) -> Tensor:
        mask = [[row == column for column in self.gallery_views] for row in self.probe_views]
        return rates.masked_fill(torch.tensor(mask, device=rates.device), torch.nan)


def count_label_pairs(
    rows: EncodedLabels, columns: EncodedLabels, mask: Tensor | None = None
) -> Tensor:
    """Return the contingency table of two label columns, over the items in `mask` or all."""
    height, width = len(rows.names), len(columns.names)
    cells = rows.codes * width + columns.codes
    cells = cells if mask is None else cells[mask]
    return cells.bincount(minlength=height * width).view(height, width)


def _is_hit(rank: Tensor, k: int) -> Tensor:
    return (rank > NO_RANK) & (rank <= k)


def _replace_nan(rate: float) -> float | None:
    return None if math.isnan(rate) else rate
