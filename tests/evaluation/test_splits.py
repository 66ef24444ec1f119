import numpy as np
import pytest
import torch
from scipy import stats

from gaittorch import GaitError, plot_splits
from gaittorch.evaluation.splits import run_splits
from tests.helpers import seeded

PROBE_SUBJECTS, GALLERY_SUBJECTS = torch.arange(60).repeat(20), torch.arange(60)


def run_global_splits(distances, subjects=PROBE_SUBJECTS, count=3, seed=0):
    return run_splits(
        distances, subjects, GALLERY_SUBJECTS, count=count, normalisation="global", seed=seed
    )


def make_gaussian_distances(separation):
    noise = torch.randn(len(PROBE_SUBJECTS), len(GALLERY_SUBJECTS), 9, generator=seeded())
    return (
        10
        + noise
        - (PROBE_SUBJECTS[:, None] == GALLERY_SUBJECTS)[..., None] * torch.tensor(separation)
    )


def test_split_eers_match_closed_forms():
    splits = run_global_splits(make_gaussian_distances([2.0] + [0.5] * 8))
    for modality, separation in (("shape", 2), ("motion", 2**0.5), ("fused", 6**0.5)):
        assert splits.summary("test", modality)[0] == pytest.approx(
            stats.norm.cdf(-separation / 2), abs=0.015
        )
    eers = splits.eers["training"]["fused"]
    assert splits.summary("training", "fused") == pytest.approx(
        (np.mean(eers), np.std(eers, ddof=1))
    )
    assert len({tuple(weights) for weights in splits.weights}) == 3


def test_weights_ignore_test_subjects():
    distances = make_gaussian_distances([1.0] * 9)
    weights = run_global_splits(distances, count=1).weights
    changed_count = 0
    for subject in range(60):
        perturbed = distances.clone()
        perturbed[subject == PROBE_SUBJECTS] = perturbed[:, subject] = 3
        changed_count += run_global_splits(perturbed, count=1).weights != weights
    assert changed_count == 30


def test_too_few_mated_subjects_raise():
    with pytest.raises(GaitError, match="at least 4 subjects with probes, not 3"):
        run_global_splits(
            make_gaussian_distances([1.0] * 9), torch.where(PROBE_SUBJECTS < 3, PROBE_SUBJECTS, -1)
        )


def test_plot_labels_show_first_split_eer():
    splits = run_global_splits(make_gaussian_distances([1.0] * 9))
    labels = [line.get_label() for line in plot_splits(splits).axes[-1].lines]
    assert f"fused (EER {splits.eers['test']['fused'][0]:.1%})" in labels
