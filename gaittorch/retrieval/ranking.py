"""Rank each probe's mates: the gallery sequences of the probe's subject."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.backends import sort_values

NO_RANK = 0  # of a non-mated probe
FAILED_RANK = -1  # of a mated probe that could not be compared with its mates: a miss at any rank


@dataclass(frozen=True)
class Rule:
    """How ranks are counted. Published protocols differ in this; ties always count as errors.

    Attributes:
        ranked: The unit of rank-k: "people" (subjects, each by its best score) or "sequences".
        absent: How a probe counts if its subject is not in the gallery: as an "impostor", which is
            excluded from rank-k, or as a "miss".
        own_view: Whether gallery sequences with the probe's subject and view are "kept", or
            "dropped" as in re-identification.

    Raises:
        GaitError: If a field has another value.
    """

    ranked: Literal["people", "sequences"] = "people"
    absent: Literal["impostor", "miss"] = "impostor"
    own_view: Literal["kept", "dropped"] = "kept"

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if value not in choices:
                raise GaitError(f"{field.name} must be {' or '.join(choices)}, not {value!r}")

    def __str__(self) -> str:
        unit = "subjects" if self.ranked == "people" else "sequences"
        absent = "a miss" if self.absent == "miss" else "excluded"
        text = f"rank-k counts {unit}; a probe whose subject is not in the gallery is {absent}"
        if self.own_view == "dropped":
            text += "; the subject's sequences in the probe's view are dropped"
        return text


DEFAULT_RULE = Rule()


def is_rated(rank: Tensor, rule: Rule) -> Tensor:
    """Return a mask of the probes that are in the denominator of rank-k."""
    return (rank != NO_RANK) | (rule.absent == "miss")


class ProbeResults(NamedTuple):
    """The results of P probes, in columns of shape `(P,)`.

    Attributes:
        subject: The subject's index. Confidence intervals cluster the probes by it.
        rank: From 1, or `NO_RANK` or `FAILED_RANK`.
        genuine_score: The best score of a mate; -inf for a non-mated probe.
        average_precision: Over the ranked sequences; NaN for a non-mated probe.
        inverse_negative_penalty: The precision at the last mate.
    """

    subject: Tensor
    rank: Tensor
    genuine_score: Tensor
    average_precision: Tensor
    inverse_negative_penalty: Tensor

    def select_rows(self, rows: Tensor | slice) -> ProbeResults:
        return ProbeResults(*(column[rows] for column in self))


class MateScores(NamedTuple):
    """Each probe's scores for its mates, padded to `(P, K)`."""

    scores: Tensor
    is_mate: Tensor  # false for padding
    is_kept: Tensor  # false for padding, and for mates that the rule drops

    def mask_scores(self, mask: Tensor) -> Tensor:
        return self.scores.masked_fill(~mask, -torch.inf)

    def count_at_least(self, thresholds: Tensor, mask: Tensor) -> Tensor:
        """Count, for each of a row's `thresholds` `(P, N)`, the scores in `mask` that reach it."""
        below_counts = torch.searchsorted(sort_values(self.mask_scores(mask)), thresholds)
        return torch.minimum(mask.shape[1] - below_counts, mask.sum(1, keepdim=True))


class Ranker:
    """Ranks probes by their scores `(P, G)` for one gallery.

    Args:
        subjects: `(G,)`, the subject index of each column. A probe may have any other index.
        rule: How ranks are counted.
        views: `(G,)`, the view index of each column. Needed only if `rule` drops a view.

    Attributes:
        subjects: The distinct subject indices, ascending.
        row_bytes: The working memory for one probe.
    """

    def __init__(self, subjects: Tensor, rule: Rule, views: Tensor | None = None) -> None:
        self._rule, self._views = rule, views
        self._sorted_subjects, self._sorted_columns = subjects.sort(stable=True)
        self.subjects, self._inverse, counts = subjects.unique(
            return_inverse=True, return_counts=True
        )
        self._slots = torch.arange(int(counts.max()), device=subjects.device)
        self.row_bytes = 12 * len(subjects) + 64 * len(self._slots)

    def gather_mates(
        self, scores: Tensor, subjects: Tensor, views: Tensor | None = None
    ) -> MateScores:
        """Select the mates' scores, given the probes' subject and view indices `(P,)`."""
        starts = torch.searchsorted(self._sorted_subjects, subjects)
        stops = torch.searchsorted(self._sorted_subjects, subjects, right=True)
        indices = starts[:, None] + self._slots
        is_mate = is_kept = indices < stops[:, None]
        columns = self._sorted_columns[indices.clamp_max_(len(self._sorted_columns) - 1)]
        if self._rule.own_view == "dropped":
            if views is None or self._views is None:
                raise GaitError("own_view='dropped' needs probe_views and gallery_views")
            is_kept = is_mate & (self._views[columns] != views[:, None])
        return MateScores(scores.gather(1, columns), is_mate, is_kept)

    def reduce_to_subjects(self, scores: Tensor) -> Tensor:
        """Return the best score of each of `subjects`, `(P, S)`."""
        best_scores = scores.new_full((len(scores), len(self.subjects)), -torch.inf)
        return best_scores.scatter_reduce_(1, self._inverse.expand_as(scores), scores, "amax")

    def compute_mate_ranks(self, scores: Tensor, mates: MateScores) -> Tensor:
        genuine_scores = mates.mask_scores(mates.is_kept).amax(1, keepdim=True)
        if self._rule.ranked == "people":
            rank = (self.reduce_to_subjects(scores) >= genuine_scores).sum(1)
        else:
            mate_counts = mates.count_at_least(genuine_scores, mates.is_mate)[:, 0]
            rank = 1 + (scores >= genuine_scores).sum(1) - mate_counts
        return rank.masked_fill_(~mates.is_kept.any(1), NO_RANK)

    def compute_results(self, scores: Tensor, mates: MateScores, subjects: Tensor) -> ProbeResults:
        mate_scores = sort_values(mates.mask_scores(mates.is_kept))
        mate_counts = mates.is_kept.sum(1)
        hit_counts = mates.count_at_least(mate_scores, mates.is_kept)
        retrieved_counts = scores.shape[1] - torch.searchsorted(sort_values(scores), mate_scores)
        impostor_counts = retrieved_counts - mates.count_at_least(mate_scores, mates.is_mate)
        precisions = hit_counts.double() / (impostor_counts + hit_counts)
        worst_slots = len(self._slots) - mate_counts[:, None]  # padding sorts before the mates
        return ProbeResults(
            subjects,
            self.compute_mate_ranks(scores, mates),
            mate_scores[:, -1].double(),
            precisions.masked_fill(self._slots < worst_slots, 0).sum(1) / mate_counts,
            # The factor is 1, or NaN for a non-mated probe.
            precisions.masked_fill(self._slots != worst_slots, 0).sum(1)
            * mate_counts
            / mate_counts,
        )
