import pytest
import torch

from benchmarks.baselines import vimgr as baseline
from benchmarks.inputs import make_noisy_geis
from gaittorch import VIMGR, GaitError
from tests.models.vimgr.reference import compare_with_baseline


@pytest.mark.parametrize(
    ("subject_count", "sample_count", "size", "settings"),
    [
        (8, 3, (128, 88), {}),
        (8, 1, (128, 88), {}),
        pytest.param(8, 3, (240, 240), {"n_directions": 3}, marks=pytest.mark.slow),
        (100, 2, (128, 88), {}),  # every direction is kept
        pytest.param(124, 4, (240, 240), {}, marks=pytest.mark.slow),  # the paper's job
        (8, 4, (240, 100), {"ridge": 1e-4}),  # needs more row modes
        pytest.param(8, 4, (480, 100), {}, marks=pytest.mark.slow),
        (40, 2, (32, 22), {}),
        (8, 3, (64, 44), {"scales": (0,), "ridge": 1e-3, "subspace_dim": 5}),
    ],
)
def test_model_matches_the_float64_baseline(device, subject_count, sample_count, size, settings):
    geis = make_noisy_geis(subject_count, sample_count + 1, size, seed=1)
    model = VIMGR(n_subspaces=30, mirror=False, device=device, **settings)
    labels = torch.arange(subject_count).repeat_interleave(sample_count)
    distance_error, changed_fraction = compare_with_baseline(
        model, geis[:, 1:].flatten(0, 1), labels, geis[:8, 0]
    )
    assert distance_error < 1e-3
    assert changed_fraction < 0.01


def test_pool_omits_only_negligible_eigenvectors():
    geis = make_noisy_geis(8, 3, (128, 88)).flatten(0, 1)
    model = VIMGR(device="cpu").fit(geis, torch.arange(24) // 3)
    values, _ = baseline.compute_principal_axes(baseline.multiscale(geis.numpy()))
    pool_size = int(model.get_buffer("gallery_.views.0.matcher.ensemble.members").max()) + 1
    assert values[pool_size - 1] > 1e-12 * values[0]
    assert values[pool_size] < 1e-9 * values[0]


def test_scores_depend_on_seed_and_not_on_the_global_generator(device, walkers):
    def compute_scores(seed, global_seed):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(global_seed)
            model = VIMGR(n_subspaces=40, seed=seed, device=device)
            return model.fit(walkers.gallery, walkers.labels).decision_function(walkers.probes)

    assert torch.equal(compute_scores(0, 1), compute_scores(0, 2))
    assert not torch.equal(compute_scores(0, 1), compute_scores(1, 1))


@pytest.mark.parametrize(
    "setting",
    [
        {"n_subspaces": 0},
        {"n_subspaces": 2.5},
        {"n_subspaces": 10**9},
        {"subspace_dim": -1},
        {"n_directions": 0},
        {"scales": ()},
        {"scales": 16},
        {"scales": "16"},
        {"scales": (3, -1)},
        {"scales": (float("nan"),)},
        {"ridge": 0},
        {"seed": -1},
    ],
)
def test_invalid_parameter_is_named_in_the_error(setting):
    with pytest.raises(GaitError, match=f"^{next(iter(setting))} must"):
        VIMGR(**setting)


def test_subspaces_differ_when_subspace_dim_reaches_the_pool_size(device):
    geis = make_noisy_geis(8, 2, (128, 88)).flatten(0, 1)
    model = VIMGR(scales=(16,), n_subspaces=30, device=device).fit(geis, torch.arange(16) // 2)
    ensemble = model.gallery_.matchers[0].ensemble
    pool_size = ensemble.axes.shape[1]
    assert pool_size <= model.subspace_dim
    assert ensemble.members.shape == (30, pool_size // 2)
    assert len(ensemble.members.unique(dim=0)) > 25
