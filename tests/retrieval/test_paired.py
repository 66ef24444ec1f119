import numpy as np
import pytest
import torch
from scipy.stats import binomtest, permutation_test

from gaittorch.retrieval.statistics import get_min_subject_count, run_paired_test

RUN_COUNT = 400


def simulate_hits(rng, sizes, method_count, advantage=0.0):
    """Return hits `(method_count, P)` and subjects, with a difficulty per subject and method."""
    subjects = np.repeat(np.arange(len(sizes)), sizes)
    logits = 1 + rng.normal(size=len(sizes)) + 1.5 * rng.normal(size=(method_count, len(sizes)))
    logits[0] += advantage
    hits = logits[:, subjects] + rng.logistic(size=len(subjects)) > 0
    return torch.from_numpy(hits), torch.from_numpy(subjects)


@pytest.mark.parametrize(
    "sizes", [[10] * 6, [1, 1, 2, 3, 5, 8, 20, 60], [1, 3, 9, 27] * 3], ids=lambda s: len(s)
)
def test_type_one_error_holds_with_clustered_probes(sizes):
    rng, rejection_count, uncovered_count, naive_count = np.random.default_rng(0), 0, 0, 0
    for _ in range(RUN_COUNT):
        (a, b), subjects = simulate_hits(rng, sizes, 2)
        _, (low, high), p = run_paired_test(a, b, subjects)
        rejection_count, uncovered_count = (
            rejection_count + (p <= 0.05),
            uncovered_count + (not low <= 0 <= high),
        )
        naive_count += binomtest(int((a & ~b).sum()), max(1, int((a ^ b).sum()))).pvalue <= 0.05
    assert uncovered_count <= rejection_count <= 0.06 * RUN_COUNT
    assert naive_count > 0.25 * RUN_COUNT


def test_family_wise_error_holds_over_all_pairs():
    rng, corrected_count, uncorrected_count = np.random.default_rng(0), 0, 0
    for _ in range(RUN_COUNT // 2):
        hits, subjects = simulate_hits(rng, [4, 8, 12] * 3 + [30], 4)
        pairs = torch.combinations(torch.arange(4))
        min_p = min(run_paired_test(*hits[pair], subjects, 6).p for pair in pairs)
        corrected_count, uncorrected_count = (
            corrected_count + (min_p <= 0.05),
            uncorrected_count + (min_p / 6 <= 0.05),
        )
    assert corrected_count <= 0.06 * RUN_COUNT / 2 < uncorrected_count


def test_real_difference_is_detected_and_covered():
    rng, sizes = np.random.default_rng(0), [2, 6, 12] * 4
    (a, b), _ = simulate_hits(rng, sizes * 5000, 2, advantage=3)
    true_difference = float(a.double().mean() - b.double().mean())
    runs = [simulate_hits(rng, sizes, 2, advantage=3) for _ in range(RUN_COUNT)]
    result = [run_paired_test(*hits, subjects) for hits, subjects in runs]
    assert np.mean([low <= true_difference <= high for _, (low, high), _ in result]) >= 0.93
    assert np.mean([p <= 0.05 for *_, p in result]) > 0.5


@pytest.mark.parametrize(("subject_count", "tolerance"), [(11, 1e-12), (60, 0.015)])
def test_p_value_matches_scipy_permutation_test(subject_count, tolerance):
    (a, b), subjects = simulate_hits(np.random.default_rng(1), [3, 7, 1] * 20, 2, advantage=0.5)
    a, b, subjects = (x[subjects < subject_count] for x in (a, b, subjects))
    totals = subjects.bincount(a.double() - b.double()).numpy()
    expected = permutation_test([totals], np.sum, permutation_type="samples", random_state=0)
    result = run_paired_test(a, b, subjects)
    assert result.p == pytest.approx(expected.pvalue, abs=tolerance)
    assert result.difference == pytest.approx(totals.sum() / len(a))
    assert run_paired_test(b, a, subjects) == (-result[0], (-result.ci[1], -result.ci[0]), result.p)
    low, high = run_paired_test(a, b, subjects, test_count=3).ci
    assert low < result.ci[0] < result.difference < result.ci[1] < high


@pytest.mark.parametrize("pairs", [1, 3, 10])
def test_few_subjects_or_identical_hits_give_wide_intervals(pairs):
    def run_extreme_test(subject_count):
        subjects = torch.arange(subject_count).repeat(50)
        return run_paired_test(subjects >= 0, subjects < 0, subjects, pairs)

    sufficient, insufficient = (
        run_extreme_test(get_min_subject_count(pairs)),
        run_extreme_test(get_min_subject_count(pairs) - 1),
    )
    assert sufficient.p <= 0.05 < insufficient.p
    assert sufficient.ci[0] > 0
    assert insufficient.ci == (-1, 1)
    hits = torch.ones(40, dtype=torch.bool)
    identical = run_paired_test(hits, hits, torch.arange(40) // 4, pairs)
    assert identical.p == 1
    assert identical.ci[0] < -0.05 < 0.05 < identical.ci[1]
