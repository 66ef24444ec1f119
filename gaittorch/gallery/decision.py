"""The open-set decision: from a shortlist of candidates to scores that a threshold applies to.

A score is one minus the estimated probability that an impostor does as well, so the threshold for
a false positive rate r is 1 - r. It is the higher of two estimates: one from the candidate's margin
over the other subjects, and one from the reference metric's absolute similarity.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.state import AutoBufferModule

type Task = Literal["identify", "verify"]

MIN_SUBJECTS = 5  # in a view; a margin over fewer competitors is unreliable
MAX_PRIOR_SUBJECTS = 9  # in a view that is decided by the prior alone
MIN_PRIOR_RATE = 0.001  # the prior is not validated at lower rates
SHORTLIST_LENGTH = 12  # candidates that the reference metric compares with each probe
COMPETITOR_COUNT = 5  # a margin is measured from the mean of this many best other candidates
# The prior: at most 1% of impostors from the same camera exceed this reference similarity, and each
# further PRIOR_SCALE divides the odds by e. `python -m benchmarks.small_galleries` measures it.
PRIOR_LEVEL, PRIOR_SCALE = 1.5, 0.14
# One subject, such as the only one from a second camera, may rank first for most impostors in a
# small gallery. `verify` allows for a fraction of (HUB_VIEW_SIZE / subjects) ** HUB_EXPONENT.
HUB_VIEW_SIZE, HUB_EXPONENT = 10, 1.5
# Familiarity falls from 1 once the best reference similarity is this far below a typical
# impostor's. A view 45 degrees away is about 0.3 below, and a frontal view about 0.9.
FAMILIAR_SHORTFALL, FAMILIARITY_SCALE = 0.55, 0.3
MIN_SCORE = 1e-300  # 0 marks a subject who was not compared


class Threshold(NamedTuple):
    """The score to exceed, so that impostors are accepted at no more than `rate`."""

    rate: float
    score: float | None = None
    """None if the gallery is too small; `needs` then gives the unmet requirement."""
    trials: int = 0
    """The number of impostor trials that it was estimated from."""
    miss_rate: float | None = None
    """FNIR or FNMR on held-out recordings of enrolled subjects; None if there are too few."""
    needs: str | None = None
    from_prior: bool = False
    """Whether the view is too small to calibrate, so that the prior decides."""
    from_impostors: bool = False
    """Whether the trials were sequences of subjects who are not enrolled."""

    def adjust_for_view(self, subject_count: int, has_prior: bool) -> Threshold:
        """Return the threshold of a view with `subject_count` subjects."""
        if self.score is not None and not self.from_prior and subject_count >= MIN_SUBJECTS:
            return self
        if (has_prior or self.score is not None) and subject_count <= MAX_PRIOR_SUBJECTS:
            if self.rate >= MIN_PRIOR_RATE:
                return Threshold(self.rate, 1 - self.rate, from_prior=True)
            needs = f"more subjects, or a rate of at least {100 * MIN_PRIOR_RATE:g}%"
            return Threshold(self.rate, needs=needs)
        if subject_count >= MIN_SUBJECTS:
            return self
        needs = f"at least {MIN_SUBJECTS} subjects enrolled in the view, not {subject_count}"
        return Threshold(self.rate, needs=needs)


class Calibration(NamedTuple):
    """The thresholds of `identify` and `verify`."""

    identify: Threshold
    verify: Threshold

    def to_dict(self) -> dict[str, Any]:
        return {task: threshold._asdict() for task, threshold in self._asdict().items()}


class Shortlist(NamedTuple):
    """The K best candidates of P probes in the method's order, on the CPU."""

    subjects: Tensor  # (P, K) indices into the gallery's labels
    log_odds: Tensor  # (P, K) of the method's scores; -inf beyond the subjects of the probe's view
    similarities: Tensor  # (P, K) by the reference metric; -inf where it was not computed
    views: Tensor  # (P,)
    view_sizes: Tensor  # (P,): the subjects in each probe's view

    def select(self, rows: Tensor) -> Shortlist:
        return Shortlist(*(field[rows] for field in self))


def compute_margins(values: Tensor) -> Tensor:
    """Subtract from each of `(P, K)` values the mean of the best others in its row.

    Values of -inf are absent: they are no competitors, and their margin is -inf.
    """
    count = values.shape[1]
    is_own = torch.eye(count, dtype=torch.bool, device=values.device)
    others = values[:, None].masked_fill(is_own, -math.inf).topk(min(COMPETITOR_COUNT, count))[0]
    baselines = others.masked_fill_(others.isinf(), math.nan).nanmean(2)
    return (values - baselines).nan_to_num_(-math.inf, neginf=-math.inf)


def compute_prior_probability(similarities: Tensor, level: float) -> Tensor:
    """Return the fraction of impostors whose reference similarity to one subject is as high."""
    return ((level - similarities) / PRIOR_SCALE - math.log(99)).sigmoid()


class ScoreNormalizer(AutoBufferModule):
    """The result of calibration, which turns a `Shortlist` into open-set scores.

    Attributes:
        calibration: The thresholds.
        duplicate_subjects: Pairs of labels that seem to denote one subject.
        outlier_subjects: Labels of subjects whose templates are all unlike the others'.
    """

    method_weight: Tensor  # of the method's log odds, relative to the reference similarity
    margin_location: Tensor  # of the logistic upper tail of impostors' margins; inf without trials
    margin_scale: Tensor
    prior_level: Tensor  # at least PRIOR_LEVEL; higher if the gallery's subjects are more similar
    typical_similarity: Tensor  # the median impostor's best reference similarity
    # Evenly spaced quantiles of calibration's identification scores, for explanations.
    genuine_scores: Tensor
    impostor_scores: Tensor

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self.calibration = calibration
        self.duplicate_subjects: list[tuple[Any, Any]] = []
        self.outlier_subjects: list[Any] = []
        self.method_weight, self.margin_location, self.margin_scale = map(_scalar, (1, math.inf, 1))
        self.prior_level, self.typical_similarity = _scalar(PRIOR_LEVEL), _scalar(-math.inf)
        self.genuine_scores, self.impostor_scores = _scalar(0).new_empty(0), _scalar(0).new_empty(0)

    def compute_fused_margins(self, shortlist: Shortlist) -> Tensor:
        """Return `(P, K)` margins of the weighted sum of the method's and the reference's scores.

        The method's margin alone is large for any impostor who shares a camera with one enrolled
        subject, since a method that is fitted to the gallery learns that camera as an identity.
        """
        fused = float(self.method_weight) * shortlist.log_odds + shortlist.similarities
        margins = torch.full_like(fused, -math.inf)
        margins[:, :SHORTLIST_LENGTH] = compute_margins(fused[:, :SHORTLIST_LENGTH])
        return margins

    def compute_familiarity(self, shortlist: Shortlist) -> Tensor:
        """Return `(P,)` values in (0, 1], which fall for a probe that resembles no subject."""
        shortfall = float(self.typical_similarity) - shortlist.similarities.amax(1)
        excess = ((shortfall - FAMILIAR_SHORTFALL) / FAMILIARITY_SCALE).clamp(0, 10)
        return (-excess.square()).exp()

    def forward(self, shortlist: Shortlist, task: Task, prior: Tensor | None = None) -> Tensor:
        """Return `(P, K)` scores in [0, 1]; 0 for a subject outside the probe's view.

        Args:
            shortlist: The candidates.
            task: Whose false positive rate the scores estimate.
            prior: `(P, K)` false match probabilities that replace those of the reference metric
                where they are not NaN.
        """
        sizes = shortlist.view_sizes[:, None].double()
        margins = self.compute_fused_margins(shortlist).cummin(1).values
        by_margin = ((margins - float(self.margin_location)) / float(self.margin_scale)).sigmoid()
        probability = compute_prior_probability(shortlist.similarities, float(self.prior_level))
        by_prior = 1 - (probability if prior is None else prior.where(~prior.isnan(), probability))
        if task == "identify":
            by_prior = by_prior**sizes  # an impostor may resemble any of the subjects
        else:
            # An impostor's claim has each rank with a probability of one over the view's size.
            ranks = torch.arange(1, margins.shape[1] + 1, device=margins.device)
            hub_fraction = (HUB_VIEW_SIZE / sizes).clamp_max(1) ** HUB_EXPONENT
            by_margin = 1 - (ranks - by_margin) * hub_fraction.maximum(1 / sizes)
        by_margin = by_margin.clamp_min(0) * self.compute_familiarity(shortlist)[:, None]
        # Beside a margin, the prior counts only where it accepts. The method's order holds below.
        has_margin = (sizes >= MIN_SUBJECTS) & math.isfinite(self.margin_location)
        accepts = by_prior > 1 - getattr(self.calibration, task).rate
        scores = torch.where(has_margin, by_margin.maximum(by_prior * accepts), by_prior)
        return scores.clamp_min_(MIN_SCORE).masked_fill_(shortlist.log_odds.isinf(), 0)


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")
