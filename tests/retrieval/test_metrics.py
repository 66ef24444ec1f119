import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_curve, top_k_accuracy_score

from gaittorch.retrieval.metrics import (
    compute_equal_error,
    compute_ranks,
    compute_wilson_interval,
    estimate_effective_trials,
)
from tests.helpers import seeded


@pytest.mark.parametrize("k", [1, 5])
def test_ranks_match_scikit_learn(device, k):
    scores, targets = torch.rand(200, 12, generator=seeded()), torch.arange(200) % 12
    rate = (compute_ranks(scores.to(device), targets.to(device)) <= k).double().mean().item()
    assert rate == pytest.approx(top_k_accuracy_score(targets, scores, k=k))


def test_ties_count_against_the_probe():
    assert compute_ranks(torch.tensor([[1, 1, 0], [0, 0, 0]]), torch.tensor([0, 1])).tolist() == [
        2,
        3,
    ]


scores_with_ties = st.lists(st.integers(0, 12), min_size=1, max_size=40)


@given(
    genuine=scores_with_ties, impostor=scores_with_ties, shift=st.sampled_from([-20, 0, 2.5, 4, 20])
)
def test_eer_matches_scikit_learn_roc(device, genuine, impostor, shift):
    genuine, impostor = np.add(genuine, float(shift)), np.add(impostor, 0.0)
    fmr, hits, _ = roc_curve([1] * len(genuine) + [0] * len(impostor), [*genuine, *impostor])
    result = compute_equal_error(
        torch.tensor(genuine, device=device), torch.tensor(impostor, device=device)
    )
    assert result.rate == pytest.approx(np.interp(1, fmr + hits, fmr), abs=1e-9)


def test_eer_of_two_gaussians_matches_closed_form():
    noise = torch.randn(2, 100_000, generator=seeded(), dtype=torch.float64)
    rate, threshold = compute_equal_error(noise[0] + 2, noise[1])
    assert rate == pytest.approx(stats.norm.cdf(-1), abs=0.003)
    assert threshold == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("hits", "trials"), [(0, 5), (3, 10), (212, 217), (40, 40)])
def test_wilson_interval_matches_scipy(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(hits / trials, trials) == pytest.approx(tuple(expected))


def test_fully_correlated_probes_count_as_one_trial():
    subjects = torch.arange(21).repeat_interleave(10)
    assert estimate_effective_trials(subjects < 7, subjects) == pytest.approx(20)


def test_wilson_interval_covers_the_rate_when_subjects_differ():
    generator, subjects = np.random.default_rng(0), torch.arange(30).repeat_interleave(8)
    covered = []
    for _ in range(400):
        hits = torch.from_numpy(generator.random(240) < generator.beta(1.6, 0.4, 30).repeat(8))
        low, high = compute_wilson_interval(
            hits.double().mean().item(), estimate_effective_trials(hits, subjects)
        )
        covered.append(low <= 0.8 <= high)
    assert 0.92 <= np.mean(covered) <= 0.98
