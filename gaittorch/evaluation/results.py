"""The result types of `evaluate`."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from gaittorch.evaluation.splits import Splits
from gaittorch.features.sequence import TimeRange, make_time_range
from gaittorch.io.index import SequenceInfo, SkippedFile
from gaittorch.retrieval.accumulator import CrossViewTable, Rates, compute_cmc
from gaittorch.retrieval.metrics import ErrorCounts, Interval
from gaittorch.retrieval.ranking import NO_RANK, ProbeResults, Rule

NOT_ENROLLED = -1


@dataclass(frozen=True)
class ProbeResult:
    """The result of one probe.

    Attributes:
        view, gallery_view: The view in the probe's path, and the view it was compared in.
        predicted: None for an unusable probe, which only a published protocol lists.
        rank: None if the probe is unusable or its subject has no usable gallery sequence.
        track, start, end: For a tracklet of a recording; the times are in seconds.
    """

    path: str
    subject: str
    condition: str
    view: str | None
    gallery_view: str | None
    mirrored: bool
    predicted: str | None
    rank: int | None
    track: int | None = None
    start: float | None = None
    end: float | None = None

    @property
    def time_range(self) -> TimeRange | None:
        return make_time_range(self.start, self.end, self.track)


@dataclass(frozen=True, eq=False)
class ViewConfusion:
    """`counts[i, j]` probes of `probe_views[i]` were detected as `gallery_views[j]`.

    This is tables 5 to 7 of Das Choudhury and Tjahjadi, "Robust view-invariant multiscale gait
    recognition", and `rates` is a column of its table 3.
    """

    probe_views: list[str]
    gallery_views: list[str]
    counts: Tensor

    @property
    def rates(self) -> dict[str, float]:
        """The detection accuracy of each probe view that is in the gallery."""
        return {view: hits / total for view, (hits, total) in self._count_hits().items()}

    @property
    def accuracy(self) -> float | None:
        """The detection accuracy over all probes whose view is in the gallery."""
        counts = self._count_hits().values()
        hit_count, probe_count = sum(hits for hits, _ in counts), sum(total for _, total in counts)
        return hit_count / probe_count if counts else None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "counts": self.counts.tolist(),
            "rates": self.rates,
            "accuracy": self.accuracy,
        }

    def _count_hits(self) -> dict[str, tuple[int, int]]:
        return {
            view: (row[self.gallery_views.index(view)], sum(row))
            for view, row in zip(self.probe_views, self.counts.tolist(), strict=True)
            if view in self.gallery_views
        }


@dataclass(frozen=True)
class OpenSetRates:
    """Error rates as fractions, pooled over the splits. A rate without any trial is None.

    Attributes:
        probes, subjects: The number of distinct probes, unusable ones included, and of their
            subjects.
        fpir: The fraction of non-mated probes that `identify` names.
        fnir: The fraction of mated probes that `identify` does not name correctly.
        fmr: The fraction of non-mated probes' claims that `verify` accepts. Each probe claims every
            subject of the view that it is compared in.
        fnmr: The fraction of mated probes' true claims that `verify` rejects.
        fpir_ci, fnir_ci, fmr_ci, fnmr_ci: 95% confidence intervals, clustered by subject.
    """

    probes: int
    subjects: int
    fpir: float | None
    fpir_ci: Interval | None
    fnir: float | None
    fnir_ci: Interval | None
    fmr: float | None
    fmr_ci: Interval | None
    fnmr: float | None
    fnmr_ci: Interval | None


@dataclass(frozen=True)
class OpenSetResult:
    """The error rates of `identify` and `verify` with random halves of the subjects enrolled.

    Attributes:
        splits: The number of halves that were enrolled.
        subjects: The number of gallery subjects that they were drawn from.
        target_fpir, target_fmr: The rates that the thresholds were calibrated for.
    """

    splits: int
    subjects: int
    target_fpir: float
    target_fmr: float
    overall: OpenSetRates
    conditions: dict[str, OpenSetRates]


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The result of `evaluate`. With `views="cross"`, a sequence is one probe per gallery view.

    Attributes:
        overall, conditions, views, condition_views: The rates of all probes, and of each group.
        view_matching, cross_view: A table for each condition; empty unless views were detected,
            or crossed.
        galleries: The part of `gallery` that the probes of each condition were compared with.
        skipped, poor: Unusable sequences, and those that were scored but fail the quality check.
        scores: `(len(probes), len(classes))`; None if there were more than `max_scores`.
        outcomes, rivals: For each of `probes`: its result columns, and the name and score of its
            best impostor.
        errors: The counts of all scores, for the curves.
        splits, open_set: None unless the option of that name was given.
    """

    method: str
    device: str
    settings: dict[str, Any]
    learnt: dict[str, Any]
    versions: dict[str, str]
    protocol: dict[str, Any]
    rule: Rule
    overall: Rates
    conditions: dict[str, Rates]
    views: dict[str, Rates]
    condition_views: dict[str, dict[str, Rates]]
    view_accuracy: float | None
    view_matching: dict[str, ViewConfusion]
    cross_view: dict[str, CrossViewTable]
    gallery: list[SequenceInfo]
    galleries: dict[str, list[SequenceInfo]]
    probes: list[ProbeResult]
    skipped: list[SkippedFile]
    poor: list[SkippedFile]
    classes: list[str]
    scores: Tensor | None
    outcomes: ProbeResults
    rivals: list[tuple[str, float]]
    errors: ErrorCounts
    splits: Splits | None = None
    open_set: OpenSetResult | None = None

    @property
    def labels(self) -> list[str]:
        """Each probe's subject."""
        return [probe.subject for probe in self.probes]

    @property
    def truth(self) -> Tensor:
        """Each probe's column in `scores`, or `NOT_ENROLLED`."""
        column_by_name = {name: column for column, name in enumerate(self.classes)}
        columns = [column_by_name.get(name, NOT_ENROLLED) for name in self.labels]
        is_non_mated = self.outcomes.rank == NO_RANK
        return torch.tensor(columns, device="cpu").masked_fill_(is_non_mated, NOT_ENROLLED)

    @property
    def cmc(self) -> Tensor:
        """`cmc[k - 1]` is the rank-k rate, up to the number of gallery subjects or sequences."""
        max_rank = len(self.classes if self.rule.ranked == "people" else self.gallery)
        return compute_cmc(self.outcomes.rank, self.rule, max_rank)

    def __repr__(self) -> str:
        return f"Evaluation(method={self.method!r}, overall={self.overall})"

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol, the rates and the probes, for `json.dumps`."""
        return {
            "method": self.method,
            "device": self.device,
            "settings": self.settings,
            "learnt": self.learnt,
            "versions": self.versions,
            "protocol": self.protocol,
            "overall": asdict(self.overall),
            "conditions": _to_dicts(self.conditions),
            "views": _to_dicts(self.views),
            "condition_views": {name: _to_dicts(row) for name, row in self.condition_views.items()},
            "view_accuracy": self.view_accuracy,
            "view_matching": {name: table.to_dict() for name, table in self.view_matching.items()},
            "cross_view": {name: table.to_dict() for name, table in self.cross_view.items()},
            "splits": None if self.splits is None else self.splits.to_dict(),
            **({} if self.open_set is None else {"open_set": asdict(self.open_set)}),
            "skipped": [entry.to_dict() for entry in self.skipped],
            "poor": [entry.to_dict() for entry in self.poor],
            "probes": [dict(vars(probe)) for probe in self.probes],
        }


def _to_dicts(rates_by_name: dict[str, Rates]) -> dict[str, dict[str, Any]]:
    return {name: asdict(rates) for name, rates in rates_by_name.items()}
