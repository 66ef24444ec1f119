"""The contract of every method."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch

from gaittorch import (
    IOSPM,
    EmbeddingRecognizer,
    GaitError,
    GaitFusion,
    GaitWarning,
    UnusableWalkError,
    align,
)
from gaittorch.models import registry
from gaittorch.transforms import alignment
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import Entropy, cast_of_walkers, clean_walk, seeded

SMALL_IOSPM = {"size": (32, 22), "blur": 8, "steps": (16, 16, 1)}
SETTINGS = {"vimgr": {"n_subspaces": 40}, "iospm": {"n_clusters": 16, **SMALL_IOSPM}}
METHODS = {name: partial(kind, **SETTINGS.get(name, {})) for name, kind in registry.METHODS.items()}
METHODS["custom"] = partial(EmbeddingRecognizer, Entropy(4))
METHODS["dense"] = partial(IOSPM, dense=True, **SMALL_IOSPM)
GEI_METHODS = [name for name, factory in METHODS.items() if factory.func is not IOSPM]
parametrize_gei_methods = pytest.mark.parametrize("method", GEI_METHODS, indirect=True)


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def make_model(method, device):
    return partial(METHODS[method], device=device)


@pytest.fixture(scope="session")
def fit_cached(walkers, device):
    """Fit and score each method once per process, whatever the order of the tests."""

    @cache
    def fit_and_score(method):
        model = METHODS[method](device=device).fit(walkers.gallery, walkers.labels)
        return model, model.decision_function(walkers.probes)

    return fit_and_score


@pytest.fixture
def model(method, fit_cached):
    return fit_cached(method)[0]


@pytest.fixture
def scores(method, fit_cached):
    return fit_cached(method)[1]


@pytest.fixture(scope="session")
def geis(walkers):
    return torch.stack(
        [align(sequence).mean(0) for sequence in walkers.gallery + walkers.probes]
    ).split(12)


@pytest.fixture(scope="session")
def two_views():
    return cast_of_walkers(people=4, views=(50, 90))


@pytest.fixture(scope="session")
def fit_two_views_cached(two_views, device):
    samples = two_views.gallery, two_views.labels, two_views.views
    return cache(lambda method: METHODS[method](device=device).fit(*samples))


@pytest.fixture
def assert_scores_close(method):
    # IOSPM's iterations stop at a tolerance, which is far above rounding.
    tolerance = 1e-5 if method in GEI_METHODS else 1e-3
    return partial(torch.testing.assert_close, atol=tolerance, rtol=0, check_device=False)


def test_model_recognizes_subjects(model, scores, walkers, device):
    assert model.predict(walkers.probes) == walkers.truth
    assert model.classes_ == sorted(set(walkers.labels))
    assert scores.shape == (6, 6)
    assert scores.device.type == device.type


def test_scores_are_independent_of_probe_batch(model, scores, walkers, assert_scores_close):
    assert_scores_close(
        torch.cat([model.decision_function([probe]) for probe in walkers.probes]), scores
    )
    assert_scores_close(model.decision_function(walkers.probes[::-1]).flip(0), scores)


def test_scores_are_independent_of_gallery_order(make_model, scores, walkers, assert_scores_close):
    order = torch.randperm(12, generator=seeded()).tolist()
    model = make_model().fit(
        [walkers.gallery[i] for i in order], [walkers.labels[i] for i in order]
    )
    assert_scores_close(model.decision_function(walkers.probes), scores)


def test_scores_are_independent_of_chunk_size(
    make_model, scores, walkers, monkeypatch, assert_scores_close
):
    set_chunk_bytes(monkeypatch, 300_000)
    align_frames = spy_on(monkeypatch, alignment, "_align_frames")
    assert_scores_close(
        make_model().fit(walkers.gallery, walkers.labels).decision_function(walkers.probes), scores
    )
    assert align_frames.call_count >= 2 * len(walkers.gallery + walkers.probes)


def test_scores_are_independent_of_device(make_model, model, scores, walkers, assert_scores_close):
    if model.device.type == "cpu":
        pytest.skip("only CUDA can differ from the CPU")
    on_cpu = make_model(device="cpu").fit(walkers.gallery, walkers.labels)
    assert_scores_close(on_cpu.decision_function(walkers.probes), scores)
    assert_scores_close(copy.deepcopy(model).to("cpu").decision_function(walkers.probes), scores)


def test_no_tensor_is_created_on_default_device(
    method, make_model, fit_two_views_cached, two_views
):
    with torch.device("meta"):
        model = make_model().fit(two_views.gallery, two_views.labels, two_views.views)
        actual = model.decision_function(two_views.probes)
    assert torch.equal(actual, fit_two_views_cached(method).decision_function(two_views.probes))


def test_autocast_grad_mode_and_rng_are_neither_used_nor_changed(
    make_model, scores, walkers, device
):
    random_state = torch.get_rng_state()
    probes = [probe.float().requires_grad_() for probe in walkers.probes]
    with torch.autocast(device.type, dtype=torch.bfloat16):
        actual = make_model().fit(walkers.gallery, walkers.labels).decision_function(probes)
        assert torch.is_autocast_enabled(device.type)
    assert torch.equal(actual, scores)
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_float64_scores_match_float32(make_model, scores, walkers, assert_scores_close):
    model = make_model().double().fit(walkers.gallery, walkers.labels)
    assert_scores_close(model.decision_function(walkers.probes), scores)


def test_opposite_direction_probe_is_mirrored(
    model, make_model, scores, walkers, assert_scores_close
):
    reversed_probes = [probe.flip(2) for probe in walkers.probes]
    match = model.match(reversed_probes + walkers.probes)
    assert match.mirrored == [True] * 6 + [False] * 6
    assert match.views == [None] * 12
    assert_scores_close(match.scores[:6], scores)
    unmirrored = (
        make_model(mirror=False).fit(walkers.gallery, walkers.labels).match(reversed_probes)
    )
    assert not any(unmirrored.mirrored)
    assert unmirrored.scores.diagonal().mean() < scores.diagonal().mean()


def test_probes_are_compared_in_detected_view(
    method, make_model, fit_two_views_cached, two_views, assert_scores_close
):
    model = fit_two_views_cached(method)
    match = model.match(two_views.probes + [probe.flip(2) for probe in two_views.probes])
    assert match.views == two_views.probe_views * 2
    assert match.mirrored == [False] * 8 + [True] * 8
    side_indices = [i for i, view in enumerate(two_views.views) if view == 90]
    single_view = make_model().fit(
        [two_views.gallery[i] for i in side_indices], [two_views.labels[i] for i in side_indices]
    )
    if isinstance(single_view, IOSPM):  # the fusion's weights are shared by the views
        single_view.fit_fusion(two_views.gallery, two_views.labels, two_views.views)
    assert_scores_close(match.scores[1:8:2], single_view.decision_function(two_views.probes[1::2]))


@pytest.mark.parametrize("absent", [["p0"], ["p0", "p2", "p3"]])
def test_subjects_absent_from_view_score_zero(make_model, two_views, absent):
    samples = zip(two_views.gallery, two_views.labels, two_views.views, strict=True)
    selected = [sample for sample in samples if sample[1] not in absent or sample[2] != 90]
    model = make_model().fit(*zip(*selected, strict=True))
    actual = model.decision_function([two_views.probes[3]])[0].tolist()
    assert [
        name for name, score in zip(model.classes_, actual, strict=True) if score == 0
    ] == absent
    assert 0 < max(actual) <= 1


@pytest.mark.parametrize(
    "names",
    [
        ["007", "7", "é", "李", "a b", ""],
        [10, 9, -1, 0, 2.5, 7],
        [(1, "a"), (1, "b"), None, 3, "3", 4],
    ],
)
@parametrize_gei_methods
def test_predicted_labels_keep_value_and_type(make_model, geis, names):
    predicted = (
        make_model().fit(geis[0], [name for name in names for _ in range(2)]).predict(geis[1])
    )
    assert [(name, type(name)) for name in predicted] == [(name, type(name)) for name in names]


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: list(torch.tensor(x)), iter])
@parametrize_gei_methods
def test_labels_may_be_arrays(make_model, geis, convert):
    assert make_model().fit(geis[0], convert([i // 2 for i in range(12)])).predict(geis[1]) == [
        *range(6)
    ]


@parametrize_gei_methods
def test_geis_may_have_any_dtype_and_container(make_model, geis, walkers, assert_scores_close):
    gallery, probes = ((images * 255).round() for images in geis)
    expected = make_model().fit(gallery / 255, walkers.labels).decision_function(probes / 255)
    model = make_model().fit(iter(gallery.byte().numpy()), walkers.labels)
    inputs = [
        probes[0],
        probes[1].byte(),
        probes[2].double() / 255,
        (probes[3] * 257).int().numpy(),
    ]
    assert_scores_close(model.decision_function(inputs), expected[:4])


@parametrize_gei_methods
def test_model_does_not_alias_input_arrays(make_model, geis, walkers):
    gallery = geis[0].double()
    model = make_model().double().fit(gallery, walkers.labels)
    before = model.decision_function(geis[1])
    assert torch.equal(gallery, geis[0].double())
    gallery.zero_()
    assert torch.equal(model.decision_function(geis[1]), before)


def test_templates_score_like_their_samples(model, scores, walkers):
    assert torch.equal(model.decision_function(map(model.template, walkers.probes)), scores)


def test_prealigned_sequences_score_the_same_without_alignment(
    make_model, model, scores, walkers, assert_scores_close
):
    aligned = partial(align, size=model.size_)
    unaligned = make_model(align=False).fit(map(aligned, walkers.gallery), walkers.labels)
    padded = [torch.nn.functional.pad(aligned(x), (0, 0, 0, 0, 9, 4)) for x in walkers.probes]
    assert_scores_close(unaligned.decision_function(padded), scores)


@parametrize_gei_methods
def test_sequences_are_aligned_to_size_of_gallery_geis(make_model, walkers):
    gallery = [align(sequence, size=(64, 64)).mean(0) for sequence in walkers.gallery]
    assert make_model().fit(gallery, walkers.labels).predict(walkers.probes) == walkers.truth


@parametrize_gei_methods
def test_size_resizes_all_inputs(make_model, geis, walkers):
    model = make_model(size=(64, 44)).fit([*geis[0][:6], *walkers.gallery[6:]], walkers.labels)
    assert model.size_ == (64, 44)
    assert model.predict(geis[1]) == walkers.truth


@parametrize_gei_methods
def test_two_subjects_with_one_gei_each_are_enough(make_model, geis):
    model = make_model().fit(geis[0][[0, 2]], ["a", "b"])
    assert model.predict([*geis[1][:2], geis[0][2]]) == ["a", "b", "b"]


@pytest.mark.parametrize(
    "sequence", [clean_walk(frames=9), clean_walk(1e9)], ids=["short", "standing"]
)
def test_incomplete_cycle_gives_scores_and_warning(model, sequence):
    with pytest.warns(GaitWarning, match="probe sample 0: no whole gait cycle"):
        assert model.decision_function([sequence]).isfinite().all()


@parametrize_gei_methods
def test_size_mismatch_error_names_both_sizes(make_model, model, geis):
    with pytest.raises(GaitError, match="probe sample 0 is 64x88 but the gallery is 128x88"):
        model.predict(geis[1][:, ::2])
    with pytest.raises(GaitError, match="sample 1 is 64x88 but gallery sample 0 is 128x88"):
        make_model().fit([geis[0][0], geis[0][1, ::2]], "ab")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda gei: gei / 0, "NaN"), (lambda gei: 0 * gei, "blank"), (lambda gei: 1 - gei, "white")],
)
@parametrize_gei_methods
def test_invalid_gei_raises(model, geis, corrupt, message):
    with pytest.raises(UnusableWalkError, match=f"probe sample 2: .*{message}"):
        model.predict([*geis[1][:2], corrupt(geis[1][2])])


@pytest.mark.parametrize(
    ("labels", "views", "message"),
    [
        ("aab", None, "12 gallery samples came with 3 labels"),
        ("ab" * 6, [0, 1], "12 gallery samples came with 2 views"),
        ([1.0, float("nan")] * 6, None, "not NaN"),
        (np.eye(12), None, "one name or number for each sample"),
    ],
)
@parametrize_gei_methods
def test_failed_fit_raises_and_keeps_gallery(model, scores, geis, walkers, labels, views, message):
    with pytest.raises(GaitError, match=message):
        model.fit(geis[0], labels, views)
    assert torch.equal(model.decision_function(walkers.probes), scores)


@parametrize_gei_methods
def test_one_subject_is_enough_only_with_impostor_prior(make_model, geis):
    model = make_model().fit(geis[0][:4], "aabb")
    if isinstance(model, GaitFusion):
        assert model.fit(geis[0][:2], "cc").predict(geis[1][:1]) == ["c"]
    else:
        with pytest.raises(GaitError, match="at least two subjects"):
            model.fit(geis[0][:2], "cc")
        assert model.predict(geis[1][:2]) == ["a", "b"]


@parametrize_gei_methods
def test_refit_replaces_gallery(make_model, scores, walkers, geis):
    model = (
        make_model()
        .fit(geis[0][:, ::2], range(12), [0, 1] * 6)
        .fit(walkers.gallery, walkers.labels)
    )
    assert torch.equal(model.decision_function(walkers.probes), scores)


def test_invalid_usage_raises(make_model, model, walkers):
    with pytest.raises(GaitError, match="call fit first"):
        make_model().predict(walkers.probes)
    with pytest.raises(GaitError, match="no probe sample"):
        model.predict([])
    with pytest.raises(GaitError, match="no device 'cuda:99'"):
        make_model(device="cuda:99")
    with pytest.raises(GaitError, match="put a single walk in a list"):
        model.predict(walkers.probes[0])
