from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from gaittorch import IOSPM, VIMGR, GaitError, UnusableWalkError, align
from gaittorch.models.iospm import matching
from gaittorch.models.iospm import model as model_module
from gaittorch.models.iospm.matching import MotionFeatures
from gaittorch.models.iospm.score_fusion import DEFAULT_WEIGHTS, PRIOR_STRENGTH
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import cast_of_walkers, clean_walk


@pytest.fixture(scope="module")
def make_model(device):
    return partial(IOSPM, dense=True, blur=8, steps=(16, 16, 1), size=(32, 22), device=device)


def compute_expected_scores(model, normalized):
    fused = model.fitted_parameters["bias"] - normalized @ model.weights_.cpu().numpy()
    return special.expit(fused.reshape(len(fused), len(model.classes_), -1).max(2))


@pytest.mark.parametrize("stride", [1, 2])
def test_scores_match_equation_17_with_probe_normalization(make_model, walkers, stride):
    model = make_model().fit(walkers.gallery[::stride], walkers.labels[::stride])
    distances = model.distances(walkers.probes).double().cpu().numpy()
    assert distances.shape == (6, 12 // stride, 9)
    assert model.weights_source_ == ("gallery" if stride == 1 else "default")
    assert (model.weights_.tolist() == list(DEFAULT_WEIGHTS)) == (stride == 2)
    expected = compute_expected_scores(model, stats.zscore(distances, axis=1))
    np.testing.assert_allclose(model.decision_function(walkers.probes).cpu(), expected)


@pytest.mark.parametrize("stride", [1, 2])
def test_global_normalization_uses_gallery_pairs_only(make_model, walkers, stride):
    gallery = walkers.gallery[::stride]
    model = make_model(normalisation="global").fit(gallery, walkers.labels[::stride])
    pairs = model.distances(gallery).double().cpu().numpy()[~np.eye(len(gallery), dtype=bool)]
    normalized = (model.distances(walkers.probes).cpu().numpy() - pairs.mean(0)) / pairs.std(0)
    np.testing.assert_allclose(
        model.decision_function(walkers.probes).cpu(),
        compute_expected_scores(model, normalized),
        atol=1e-5,
    )


def test_trained_weights_minimize_balanced_loss(make_model, walkers):
    model = make_model().fit(walkers.gallery, walkers.labels)
    off_diagonal = ~np.eye(12, dtype=bool)
    z = stats.zscore(
        model.distances(walkers.gallery).double().cpu().numpy()[off_diagonal].reshape(12, 11, 9),
        axis=1,
    )
    genuine = np.equal.outer(walkers.labels, walkers.labels)[off_diagonal].reshape(12, 11)

    def compute_loss(theta):
        log_odds = theta[9] - z @ theta[:9]
        log_loss = (
            np.logaddexp(0, -log_odds[genuine]).mean() + np.logaddexp(0, log_odds[~genuine]).mean()
        )
        return (log_loss + PRIOR_STRENGTH / 12 * np.square(theta[:9] - DEFAULT_WEIGHTS).sum()) / 2

    np.testing.assert_allclose(
        model.weights_.cpu(),
        optimize.minimize(compute_loss, np.zeros(10), tol=1e-9).x[:9],
        atol=1e-4,
    )


def test_fit_keeps_weights_from_fit_fusion(make_model, walkers):
    training, enrolled = (
        (walkers.gallery[:6], walkers.labels[:6]),
        (walkers.gallery[6:], walkers.labels[6:]),
    )
    before, after = (
        make_model().fit_fusion(*training).fit(*enrolled),
        make_model().fit(*enrolled).fit_fusion(*training),
    )
    for model in (before, after):
        assert model.weights_source_ == "training"
        assert torch.equal(model.weights_, make_model().fit(*training).weights_)
        assert model.predict(walkers.probes[3:]) == model.classes_ == ["p3", "p4", "p5"]
    with pytest.raises(GaitError, match="genuine and impostor pairs"):
        make_model().fit_fusion(walkers.probes, walkers.truth)


def test_opposite_direction_pairs_do_not_degrade_weights(make_model, walkers):
    bidirectional = [
        sequence.flip(2) if index % 2 else sequence
        for index, sequence in enumerate(walkers.gallery)
    ]
    model = make_model().fit(bidirectional, walkers.labels)
    assert model.weights_[0] > 2
    assert model.predict(walkers.probes) == walkers.truth


def test_distances_cover_all_views_in_gallery_order(make_model):
    dataset = cast_of_walkers(people=2, views=(50, 90))
    model = make_model().fit(dataset.gallery, dataset.labels, dataset.views)
    distances = model.distances(dataset.gallery)
    assert distances.isfinite().all()
    assert distances.argmin(1).tolist() == [[index] * 9 for index in range(8)]
    in_view = ~model.match(dataset.gallery).distances[..., 0].isnan()
    assert in_view.tolist() == np.equal.outer(dataset.views, dataset.views).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
def test_sequence_of_3000_frames_is_recognized(make_model, walkers, dense):
    long_sequence = align(clean_walk(25, frames=75), size=(32, 22)).repeat(40, 1, 1)
    model = make_model(dense=dense, n_clusters=20).fit([long_sequence, *walkers.probes], range(7))
    assert model.predict([long_sequence[11:], long_sequence[5:60]]) == [0, 0]


def test_probe_features_are_extracted_in_chunks(make_model, walkers, monkeypatch):
    model = make_model().fit(walkers.gallery, walkers.labels)
    expected = model.distances(walkers.probes)
    set_chunk_bytes(monkeypatch, 200_000)
    flow_spy = spy_on(monkeypatch, matching, "compute_raw_flow")
    monkeypatch.setattr(model_module, "MIN_CHUNK_PROBES", 4)
    sizes, fit = [], MotionFeatures.fit
    monkeypatch.setattr(
        MotionFeatures,
        "fit",
        lambda self, sequences, *rest: sizes.append(len(sequences)) or fit(self, sequences, *rest),
    )
    torch.testing.assert_close(model.distances(walkers.probes), expected, rtol=1e-3, atol=0)
    assert sizes == [4, 2]
    assert flow_spy.call_count == len(walkers.probes)


def test_sample_without_frames_raises(make_model, walkers):
    gei = align(walkers.gallery[0]).mean(0)
    vimgr_template = VIMGR(size=(32, 22)).template(walkers.gallery[0])
    for sample, message in (
        (gei, "a ready GEI has no motion"),
        (vimgr_template, "has no 'frames'"),
    ):
        with pytest.raises(UnusableWalkError, match=message):
            make_model().fit([walkers.gallery[2], sample], "ab")


def test_unknown_normalization_raises():
    with pytest.raises(GaitError, match="probe or global"):
        IOSPM(normalisation="z")
