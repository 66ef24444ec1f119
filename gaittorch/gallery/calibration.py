"""Estimate the open-set decision's parameters from impostor trials."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.gallery.decision import (
    MIN_SUBJECTS,
    PRIOR_LEVEL,
    SHORTLIST_LENGTH,
    Calibration,
    ScoreNormalizer,
    Shortlist,
    Task,
    Threshold,
    compute_margins,
)
from gaittorch.gallery.gallery import Gallery
from gaittorch.gallery.outliers import compute_shape_descriptors, sample_evenly
from gaittorch.gallery.store import CPU, LabeledTemplates
from gaittorch.ops.linalg import compute_squared_distances, use_full_precision
from gaittorch.ops.segments import Groups

# Each fold holds out a fraction of the subjects. In a small gallery, a large fraction would widen
# the impostors' margins, and so raise the thresholds.
FOLD_COUNT, LARGE_GALLERY_FOLD_COUNT = 8, 4
LARGE_GALLERY_SUBJECTS = 100
MAX_EXHAUSTIVE_SUBJECTS = 1000  # up to this many are all held out, so that no duplicate is missed
TARGET_FALSE_POSITIVE_COUNT = 40  # a larger gallery is sampled down to the trials that give these
MIN_FALSE_POSITIVE_COUNT = 0.5  # expected among the trials; no threshold is given with fewer
MIN_GENUINE_TRIALS, MAX_GENUINE_TRIALS = 5, 200  # for the miss rates
KEPT_SCORE_COUNT = 200  # of each kind, for explanations

# A few subjects estimate the impostors' margins poorly, so the estimates shrink towards a prior:
# a mean of PRIOR_MARGIN among ten subjects, which falls by this power of their number, and a fixed
# ratio of deviation to mean. Each prior counts as the given number of subjects.
PRIOR_MARGIN, PRIOR_MARGIN_EXPONENT, PRIOR_MARGIN_WEIGHT = 0.88, 0.4, 8
PRIOR_VARIATION, PRIOR_VARIATION_WEIGHT = 0.6, 20
GUMBEL_SCALE, GUMBEL_OFFSET = math.sqrt(6) / math.pi, 0.45  # in deviations; in scales
EMPIRICAL_HALF_WEIGHT = 5  # expected false positives at which the empirical quantile counts half
PRIOR_LEVEL_DEVIATIONS = 2.5  # above the mean of the impostors' best reference similarities

# Two labels are duplicates if their sequences exceed this reference similarity, which is well above
# PRIOR_LEVEL, and their margin exceeds `get_duplicate_log_odds`.
DUPLICATE_SIMILARITY = 1.9
DUPLICATE_ROUNDS, MIN_SUSPECT_LOG_ODDS = 3, 2.5
MAX_OUTLIER_FAMILIARITY = 0.6


class Trials(NamedTuple):
    """Probes with known subjects, and their candidates."""

    subjects: Tensor  # (n,)
    shortlist: Shortlist

    def select(self, rows: Tensor) -> Trials:
        return Trials(self.subjects[rows], self.shortlist.select(rows))


class Fold(NamedTuple):
    """Sample indices of one round of cross-validation."""

    gallery: Tensor
    impostors: Tensor  # their subjects are not in `gallery`
    genuine: Tensor  # their subjects are in `gallery`, with other recordings


def calibrate_gallery(
    gallery: Gallery, fpir: float, fmr: float, impostors: LabeledTemplates | None = None
) -> ScoreNormalizer:
    """Calibrate a fitted gallery for a false positive identification rate and a false match rate.

    The method is refitted up to eight times, each time without some subjects, whose sequences are
    then impostor trials. With `impostors`, those trials serve only to find duplicates and outliers.
    """
    gallery.prepare_open_set()
    size = max(gallery.view_sizes)
    normalizer = ScoreNormalizer(Calibration(Threshold(fpir), Threshold(fmr)))
    if size >= MIN_SUBJECTS:
        with use_full_precision(gallery.device):
            trial_limit = TARGET_FALSE_POSITIVE_COUNT / fpir
            trials, genuine = _cross_validate(gallery, trial_limit)
            trials = _flag_subjects(normalizer, gallery, trials)
            if impostors is not None:
                trials = _score_impostors(gallery, impostors, fpir)
        _fit_normalizer(normalizer, trials, gallery.matcher.decision_weight)
        _set_thresholds(normalizer, trials, genuine, impostors is not None)
    elif impostors is not None:
        raise GaitError(
            f"calibration on impostors needs at least {MIN_SUBJECTS} subjects enrolled in one "
            f"view, found {size}"
        )
    has_prior = gallery.matcher.knows_strangers
    thresholds = (
        threshold.adjust_for_view(size, has_prior) for threshold in normalizer.calibration
    )
    normalizer.calibration = Calibration(*thresholds)
    return normalizer


def _cross_validate(gallery: Gallery, trial_limit: float) -> tuple[Trials, Trials]:
    """Return the impostor and the genuine trials of all folds."""
    store, shortlists = gallery.store, []
    folds = list(_make_folds(gallery, trial_limit))
    for fold in folds:
        probes = store.templates.take(torch.cat([fold.impostors, fold.genuine]))
        refit = gallery.refit(store.take(fold.gallery), share_reference=True)
        refit.prepare_open_set()
        shortlist = refit.make_shortlist(probes, SHORTLIST_LENGTH)
        kept_subjects = store.subjects.codes[fold.gallery].unique()  # the refit renumbers them
        shortlists.append(shortlist._replace(subjects=kept_subjects[shortlist.subjects]))
    rows = torch.cat([part for fold in folds for part in (fold.impostors, fold.genuine)])
    is_impostor = torch.cat(
        [
            torch.arange(len(fold.impostors) + len(fold.genuine), device=CPU) < len(fold.impostors)
            for fold in folds
        ]
    )
    trials = Trials(
        store.subjects.codes[rows], Shortlist(*map(torch.cat, zip(*shortlists, strict=True)))
    )
    return trials.select(is_impostor), trials.select(~is_impostor)


def _make_folds(gallery: Gallery, trial_limit: float) -> Iterator[Fold]:
    """Split the subjects of the views that are large enough, sampling beyond `trial_limit`."""
    store, view_sizes = gallery.store, gallery.store.view_sizes
    subjects, views = store.subjects.codes.tolist(), store.views.codes.tolist()
    samples: dict[int, list[int]] = defaultdict(list)
    # Sorting by body area makes the folds independent of the labels and of the gallery's order.
    for sample in store.areas.argsort(stable=True).tolist():
        if view_sizes[views[sample]] >= MIN_SUBJECTS:
            samples[subjects[sample]].append(sample)
    held_out = sample_evenly(list(samples), max(MAX_EXHAUSTIVE_SUBJECTS, trial_limit))
    probes = {s: sample_evenly(samples[s], trial_limit / len(held_out)) for s in held_out}
    fold_count = math.ceil(LARGE_GALLERY_FOLD_COUNT * len(held_out) / len(samples))
    if len(samples) < LARGE_GALLERY_SUBJECTS:
        fold_count = min(len(held_out), FOLD_COUNT)
    if len(held_out) <= MAX_EXHAUSTIVE_SUBJECTS:
        held_out = [held_out[i] for i in _order_by_similarity(store, list(probes.values()))]
    recordings = store.get_recordings().tolist()
    for index in range(fold_count):
        absent = held_out[index::fold_count]
        donors = held_out[(index - 1) % fold_count :: fold_count]
        if fold_count == 1:
            donors = [subject for subject in samples if subject not in probes]
        candidates = [_select_genuine_probes(samples[s], recordings, views) for s in donors]
        selected = sample_evenly([*filter(None, candidates)], MAX_GENUINE_TRIALS / fold_count)
        genuine = _to_indices([sample for recording in selected for sample in recording])
        keep_mask = ~torch.isin(store.subjects.codes, _to_indices(absent))
        keep_mask[genuine] = False
        impostors = _to_indices([sample for subject in absent for sample in probes[subject]])
        yield Fold(keep_mask.nonzero()[:, 0], impostors, genuine)


def _select_genuine_probes(
    samples: list[int], recordings: list[int], views: list[int]
) -> list[int]:
    """Return one subject's samples of a recording whose view has another of their recordings."""
    known = [sample for sample in samples if recordings[sample] >= 0]
    for sample in known[len(known) // 2 :] + known:
        if any(views[x] == views[sample] and recordings[x] != recordings[sample] for x in known):
            return [other for other in known if recordings[other] == recordings[sample]]
    return []


def _order_by_similarity(store: LabeledTemplates, subject_samples: list[list[int]]) -> list[int]:
    """Return a nearest-neighbour order of the subjects, so that duplicates get different folds."""
    rows = _to_indices([sample for samples in subject_samples for sample in samples])
    descriptors = compute_shape_descriptors(store.templates.take(rows)).flatten(1)
    subjects = torch.repeat_interleave(_to_indices([len(samples) for samples in subject_samples]))
    means = Groups(subjects.to(descriptors.device), len(subject_samples)).mean(descriptors)
    distances, order = compute_squared_distances(means, means).cpu().numpy(), [0]
    for _ in subject_samples[1:]:
        distances[:, order[-1]] = np.inf
        order.append(int(distances[order[-1]].argmin()))
    return order


def _score_impostors(gallery: Gallery, impostors: LabeledTemplates, fpir: float) -> Trials:
    shortlist = gallery.make_shortlist(impostors.templates, SHORTLIST_LENGTH)
    trials = Trials(impostors.subjects.codes, shortlist).select(
        shortlist.view_sizes >= MIN_SUBJECTS
    )
    if len(trials.subjects) < (required := max(2, _count_required_trials(fpir))):
        raise GaitError(
            f"impostors has {len(trials.subjects)} usable sequences, but fpir={fpir:g} needs at "
            f"least {required}"
        )
    return trials


def _flag_subjects(normalizer: ScoreNormalizer, gallery: Gallery, trials: Trials) -> Trials:
    """Record duplicate and outlier subjects. Returns the trials without duplicate candidates."""
    labels, weight = gallery.store.subjects.names, gallery.matcher.decision_weight
    _fit_normalizer(normalizer, trials, weight)
    is_familiar = normalizer.compute_familiarity(trials.shortlist) >= MAX_OUTLIER_FAMILIARITY
    outliers = set(trials.subjects.tolist()) - set(trials.subjects[is_familiar].tolist())
    normalizer.outlier_subjects = [labels[subject] for subject in sorted(outliers)]

    # Duplicates would widen the fitted tail and hide each other, so test against the other trials.
    is_clear = torch.ones_like(trials.subjects, dtype=torch.bool)
    for _ in range(DUPLICATE_ROUNDS):
        suspects = find_duplicates(normalizer, trials.select(is_clear), MIN_SUSPECT_LOG_ODDS)
        is_clear &= ~torch.isin(trials.subjects, _to_indices([s for x in suspects for s in x]))
        if not suspects or 2 * is_clear.sum() < max(4, len(is_clear)):
            break
        _fit_normalizer(normalizer, trials.select(is_clear), weight)
    pairs = find_duplicates(normalizer, trials, get_duplicate_log_odds(len(labels)))
    normalizer.duplicate_subjects = [(labels[first], labels[second]) for first, second in pairs]

    # Treat each duplicate as if it had been held out together with its partner.
    subjects, log_odds, similarities, *rest = trials.shortlist
    pair_codes = _to_indices([a * len(labels) + b for pair in pairs for a, b in (pair, pair[::-1])])
    is_partner = torch.isin(trials.subjects[:, None] * len(labels) + subjects, pair_codes)
    log_odds, order = log_odds.masked_fill(is_partner, -math.inf).sort(descending=True, stable=True)
    similarities = similarities.masked_fill(is_partner, -math.inf).gather(1, order)
    return Trials(
        trials.subjects, Shortlist(subjects.gather(1, order), log_odds, similarities, *rest)
    )


def get_duplicate_log_odds(subject_count: int) -> float:
    """Return a normalised margin that a little under one of the subjects reaches by chance."""
    return max(MIN_SUSPECT_LOG_ODDS, 1.2 * math.log(subject_count))


def find_duplicates(
    normalizer: ScoreNormalizer, trials: Trials, min_log_odds: float
) -> list[tuple[int, int]]:
    """Return the pairs of subjects who, as impostors, are identified as each other.

    `min_log_odds` applies to their normalised margin, averaged over the trials of both.
    """
    margins = normalizer.compute_fused_margins(trials.shortlist)[:, 0]
    log_odds = (margins - float(normalizer.margin_location)) / float(normalizer.margin_scale)
    is_similar = trials.shortlist.similarities[:, 0] > DUPLICATE_SIMILARITY
    trial_counts, totals = (
        Counter(trials.subjects.tolist()),
        defaultdict[tuple[int, int], float](float),
    )
    columns = trials.subjects, trials.shortlist.subjects[:, 0], log_odds
    for subject, best, value in zip(*(x[is_similar].tolist() for x in columns), strict=True):
        totals[min(subject, best), max(subject, best)] += value
    return [
        (first, second)
        for (first, second), total in sorted(totals.items())
        if total / (trial_counts[first] + trial_counts[second]) > min_log_odds
    ]


def _fit_normalizer(normalizer: ScoreNormalizer, trials: Trials, decision_weight: float) -> None:
    # A probe that a fold assigns to a smaller view is decided by the prior, and has no margin.
    has_margin = trials.shortlist.view_sizes >= MIN_SUBJECTS - 1
    if has_margin.sum() < 2:
        return
    trials, rate = trials.select(has_margin), normalizer.calibration.identify.rate
    shortlist = trials.shortlist
    method_spread, reference_spread = (
        compute_margins(values).amax(1).mean().clamp_min(1e-9)
        for values in (shortlist.log_odds, shortlist.similarities)
    )
    normalizer.method_weight = decision_weight * reference_spread / method_spread
    normalizer.margin_location, normalizer.margin_scale = fit_margin_tail(
        normalizer.compute_fused_margins(shortlist)[:, 0],
        len(trials.subjects.unique()),
        float(shortlist.view_sizes.double().mean()) + 1,
        rate,
    )
    best = shortlist.similarities.amax(1)
    normalizer.typical_similarity = best.median()
    level = best.mean() + PRIOR_LEVEL_DEVIATIONS * best.std()
    normalizer.prior_level = level.clamp_min(PRIOR_LEVEL)


def fit_margin_tail(
    margins: Tensor, subject_count: int, view_size: float, rate: float
) -> tuple[Tensor, Tensor]:
    """Return the location and scale of a logistic model of the upper tail of impostors' margins.

    The tail is that of a Gumbel distribution with the margins' moments. The more trials there are,
    the more it is shifted to agree with their empirical quantile at `rate`.

    Args:
        margins: `(trials,)`, of each trial's first candidate.
        subject_count: The independent trials; one subject's sequences have similar margins.
        view_size: The subjects that a probe is compared with.
        rate: The target false positive identification rate.
    """

    def shrink(estimate: Tensor, prior: Tensor | float, prior_weight: float) -> Tensor:
        return (subject_count * estimate + prior_weight * prior) / (subject_count + prior_weight)

    prior_mean = PRIOR_MARGIN * (10 / view_size) ** PRIOR_MARGIN_EXPONENT
    mean = shrink(margins.mean(), prior_mean, PRIOR_MARGIN_WEIGHT)
    variance = shrink(margins.var(), (PRIOR_VARIATION * mean).square(), PRIOR_VARIATION_WEIGHT)
    scale = GUMBEL_SCALE * variance.sqrt().clamp_min(1e-9)
    location = mean - GUMBEL_OFFSET * scale
    # The k-th highest of n values is exceeded with a probability of k / (n + 1).
    quantile = np.quantile(margins.numpy(), 1 - rate, method="weibull")
    empirical_location = quantile - scale * math.log(1 / rate - 1)
    expected_count = rate * subject_count
    weight = expected_count**2 / (expected_count**2 + EMPIRICAL_HALF_WEIGHT**2)
    return location.lerp(empirical_location, weight), scale


def _set_thresholds(
    normalizer: ScoreNormalizer, trials: Trials, genuine: Trials, from_impostors: bool
) -> None:
    is_own = genuine.shortlist.subjects == genuine.subjects[:, None]

    def score_genuine_trials(task: Task) -> Tensor:
        return (normalizer(genuine.shortlist, task) * is_own).amax(1)

    def make_threshold(task: Task, trial_count: int, unit: str) -> Threshold:
        rate = getattr(normalizer.calibration, task).rate
        if trial_count < (required := _count_required_trials(rate)):
            needs = f"at least {required} {unit} for a rate of {100 * rate:g}%, not {trial_count}"
            return Threshold(rate, trials=trial_count, needs=needs)
        miss_rate = None
        if len(genuine.subjects.unique()) >= MIN_GENUINE_TRIALS:
            miss_rate = float((score_genuine_trials(task) <= 1 - rate).double().mean())
        return Threshold(rate, 1 - rate, trial_count, miss_rate, from_impostors=from_impostors)

    comparison_count = int(trials.shortlist.view_sizes.sum())
    normalizer.calibration = Calibration(
        make_threshold("identify", len(trials.subjects), "enrolled sequences"),
        make_threshold("verify", comparison_count, "comparisons with another subject"),
    )
    normalizer.genuine_scores, normalizer.impostor_scores = (
        scores.sort().values[sample_evenly(range(len(scores)), KEPT_SCORE_COUNT)]
        for scores in (
            score_genuine_trials("identify"),
            normalizer(trials.shortlist, "identify").amax(1),
        )
    )


def _count_required_trials(rate: float) -> int:
    return math.ceil(round(MIN_FALSE_POSITIVE_COUNT / rate, 6))


def _to_indices(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=CPU)
