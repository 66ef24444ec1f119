"""Open-set evaluation: the error rates of `identify` and `verify` at their own thresholds.

Each split enrolls a random half of the subjects and calibrates on that half alone, as `enroll`
does. The probes of enrolled subjects are mated, and all other probes are non-mated.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.evaluation.closed_set import (
    PROBE_BATCH_SIZE,
    TemplateSource,
    find_unusable_probes,
    get_gallery_views,
    sort_conditions,
)
from gaittorch.evaluation.dataset import EvaluationSetup
from gaittorch.evaluation.results import OpenSetRates, OpenSetResult
from gaittorch.features.templates import Template
from gaittorch.gallery.decision import Task
from gaittorch.io.index import SequenceInfo
from gaittorch.models.base import Recognizer
from gaittorch.retrieval.metrics import (
    Interval,
    compute_clustered_variance,
    compute_wilson_interval,
)
from gaittorch.utils.labels import encode_labels

SHUFFLE_COUNT = 10  # each gives two splits, so every subject is enrolled in half of the splits
MIN_SUBJECT_COUNT = 4  # two for each half; most methods need more for their thresholds


class _Counts(NamedTuple):
    """Trials and errors, in columns with a row for each probe or each subject."""

    mated_searches: Tensor
    false_negatives: Tensor
    false_non_matches: Tensor
    non_mated_searches: Tensor
    false_positives: Tensor
    false_claims: Tensor
    false_matches: Tensor


def check_open_set(setup: EvaluationSetup) -> None:
    """Raise `GaitError` if the protocol or the number of subjects rules out `open_set`."""
    if setup.views in ("given", "cross") or setup.rule.own_view == "dropped":
        option = f"protocol={setup.protocol!r}" if setup.protocol else f"views={setup.views!r}"
        raise GaitError(
            f"open_set cannot be combined with {option}: identify and verify detect the probe's "
            "view, and search one whole gallery"
        )
    if (count := len({sequence.subject for sequence in setup.gallery})) < MIN_SUBJECT_COUNT:
        raise GaitError(
            f"open_set enrolls half of the subjects, so it needs at least {MIN_SUBJECT_COUNT} "
            f"subjects with a usable gallery sequence, not {count}"
        )


def evaluate_open_set(
    model: Recognizer, setup: EvaluationSetup, templates: TemplateSource, seed: int
) -> OpenSetResult:
    """Count the errors of each split. `templates` must be readable more than once.

    A probe that is unusable or fails the quality check is a miss if it is mated. If it is not, it
    is excluded, so that rejected input does not lower the FPIR and the FMR.
    """
    check_open_set(setup)  # again, without the unusable sequences
    [round_] = setup.rounds
    subjects = sorted({sequence.subject for sequence in setup.gallery})
    unusable_probes = find_unusable_probes(round_.dataset) if setup.team.is_main_process else []
    probes = [probe for probe, _ in templates.probes] + unusable_probes
    counts = torch.zeros(len(probes), len(_Counts._fields), dtype=torch.long, device="cpu")
    for enrolled in _sample_halves(subjects, seed):
        gallery = [sequence for sequence in setup.gallery if sequence.subject in enrolled]
        views = get_gallery_views(gallery, setup)
        model = model.clone_unfitted().fit(
            map(templates.get_gallery_template, gallery), [s.subject for s in gallery], views
        )
        model.get_normalizer()
        _check_thresholds(model, len(subjects))
        batches = batched(templates.probes, PROBE_BATCH_SIZE, strict=False)
        chunks = [_count_errors(model, batch) for batch in batches]
        counts += torch.cat([*chunks, _count_misses(unusable_probes, enrolled)])

    shards = setup.team.gather((probes, counts))
    probes = [probe for shard_probes, _ in shards for probe in shard_probes]
    counts = torch.cat([shard_counts for _, shard_counts in shards])
    rows_by_condition: dict[str, list[int]] = {}
    for row, probe in enumerate(probes):
        for condition in round_.conditions(probe):
            rows_by_condition.setdefault(condition, []).append(row)
    return OpenSetResult(
        splits=2 * SHUFFLE_COUNT,
        subjects=len(subjects),
        target_fpir=model.gallery_.get_threshold("identify", 0).rate,
        target_fmr=model.gallery_.get_threshold("verify", 0).rate,
        overall=_compute_rates(probes, counts, range(len(probes))),
        conditions={
            name: _compute_rates(probes, counts, rows_by_condition[name])
            for name in sort_conditions(set(rows_by_condition), setup.rounds)
        },
    )


def search_gallery(
    model: Recognizer, templates: Sequence[Template], top_k: int, operation: Task
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decide on each probe's `top_k` candidates, as `identify` or `verify` does.

    Returns:
        The candidates' indices in `model.classes_`, their scores and whether they are accepted,
        each `(P, K)`, and each probe's view index `(P,)`; all on the CPU.
    """
    model.get_normalizer()
    gallery = model.gallery_
    ranking, _ = gallery.search(model.extractor.extract_batch(templates, "probe"), top_k, operation)
    candidates, scores, views = ranking
    view_thresholds = [gallery.get_threshold(operation, v).score for v in range(len(gallery.views))]
    thresholds = scores.new_tensor([torch.inf if t is None else t for t in view_thresholds])
    is_accepted = (scores > thresholds[views, None]) & _check_quality(templates)[:, None]
    return candidates, scores, is_accepted, views


def estimate_rate(
    error_counts: Tensor, trial_counts: Tensor, search_counts: Tensor
) -> tuple[float, Interval] | tuple[None, None]:
    """Return the pooled error rate and its 95% Wilson interval, from each subject's totals `(S,)`.

    The number of trials is divided by the design effect, so neither more splits nor repeated probes
    narrow the interval. A few errors say little about that effect, and none say nothing. So its
    estimate includes one extra subject with an error in every search. Without errors, each subject
    then counts as one search.
    """
    has_trials = trial_counts > 0
    if not has_trials.any():
        return None, None
    trial_count = int(trial_counts.sum())
    rate = int(error_counts.sum()) / trial_count
    design_effect = searches_per_subject = float(search_counts[has_trials].double().mean())
    if has_trials.sum() > 1:
        variance = compute_clustered_variance(
            error_counts[has_trials], trial_counts[has_trials], rate
        )
        binomial_variance = trial_count * rate * (1 - rate)
        design_effect = (variance + searches_per_subject**2) / (
            binomial_variance + searches_per_subject
        )
    return rate, compute_wilson_interval(rate, trial_count / max(1.0, design_effect))


def _sample_halves(subjects: list[str], seed: int) -> Iterator[set[str]]:
    generator = random.Random(seed)
    for _ in range(SHUFFLE_COUNT):
        shuffled = generator.sample(subjects, len(subjects))
        yield set(shuffled[1::2])  # the smaller half first, since it may be too small
        yield set(shuffled[::2])


def _check_thresholds(model: Recognizer, subject_count: int) -> None:
    """Raise if no view has a threshold. A single view without one only rejects its probes."""
    for operation in ("identify", "verify"):
        thresholds = [
            model.gallery_.get_threshold(operation, v) for v in range(len(model.gallery_.views))
        ]
        if all(threshold.score is None for threshold in thresholds):
            raise GaitError(
                f"open_set enrolls {len(model.classes_)} of the {subject_count} subjects, which is "
                f"too few for {model.name}: the threshold of {operation} needs "
                f"{thresholds[0].needs}"
            )


def _check_quality(templates: Sequence[Template]) -> Tensor:
    return torch.tensor([template.quality.fault is None for template in templates], device="cpu")


def _count_errors(model: Recognizer, batch: Sequence[tuple[SequenceInfo, Template]]) -> Tensor:
    """Return the `_Counts` of one search with each probe, `(P, 7)`."""
    templates = [template for _, template in batch]
    class_indices = {name: index for index, name in enumerate(model.classes_)}
    targets = torch.tensor([class_indices.get(p.subject, -1) for p, _ in batch], device="cpu")
    is_mated = targets >= 0
    is_non_mated = ~is_mated & _check_quality(templates)
    best_candidates, _, is_named, _ = search_gallery(model, templates, 1, "identify")
    is_identified = is_named[:, 0] & (best_candidates[:, 0] == targets)
    candidates, _, is_accepted, views = search_gallery(
        model, templates, len(model.classes_), "verify"
    )
    is_verified = (is_accepted & (candidates == targets[:, None])).any(1)
    counts = _Counts(
        mated_searches=is_mated,
        false_negatives=is_mated & ~is_identified,
        false_non_matches=is_mated & ~is_verified,
        non_mated_searches=is_non_mated,
        false_positives=is_non_mated & is_named[:, 0],
        false_claims=is_non_mated * views.new_tensor(model.gallery_.view_sizes)[views],
        false_matches=is_non_mated * is_accepted.sum(1),
    )
    return torch.stack(counts, dim=1)


def _count_misses(unusable_probes: list[SequenceInfo], enrolled: set[str]) -> Tensor:
    """Return the `_Counts` of probes that cannot be searched, `(P, 7)`."""
    is_mated = [probe.subject in enrolled for probe in unusable_probes]
    misses = torch.tensor(is_mated, dtype=torch.long, device="cpu")
    zeros = torch.zeros_like(misses)
    return torch.stack(_Counts(misses, misses, misses, zeros, zeros, zeros, zeros), dim=1)


def _compute_rates(probes: list[SequenceInfo], counts: Tensor, rows: Sequence[int]) -> OpenSetRates:
    names, subjects = encode_labels([probes[row].subject for row in rows], "labels", counts.device)
    sums = counts.new_zeros(len(names), counts.shape[1]).index_add_(0, subjects, counts[list(rows)])
    totals = _Counts(*sums.T)
    mated, non_mated = totals.mated_searches, totals.non_mated_searches
    rates: list[Any] = [
        *estimate_rate(totals.false_positives, non_mated, non_mated),
        *estimate_rate(totals.false_negatives, mated, mated),
        *estimate_rate(totals.false_matches, totals.false_claims, non_mated),
        *estimate_rate(totals.false_non_matches, mated, mated),
    ]
    return OpenSetRates(len(rows), len(names), *rates)
