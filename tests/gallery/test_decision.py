"""The open-set decision keeps its false positive rates, for every method and gallery."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.open_set import claims
from gaittorch import GEI, EmbeddingRecognizer, GaitFusion, Quality, align, calibrate, identify
from gaittorch.gallery.decision import compute_margins
from gaittorch.models.embedding import CosineMatcher
from gaittorch.models.registry import METHODS, make_model
from gaittorch.synthetic.person import Person, render_walk
from tests.gallery.helpers import SIZE, people, steady_people
from tests.helpers import Entropy, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*no whole gait cycle")

SMALL_SETTINGS = {"vimgr": {"n_subspaces": 40}, "iospm": {"dense": True}}
GEI_METHODS = ["bands", "vimgr", "gei", "custom"]
SUBJECT_COUNT = 16


def make_small_model(method, **settings):
    given = EmbeddingRecognizer(Entropy()) if method == "custom" else method
    return make_model(given, size=SIZE, **SMALL_SETTINGS.get(method, {}), **settings)


@cache
def render_sequences(view, height=40, noise=0.4):
    """Two sequences of each subject. The subjects wear varied clothes, with skirts and robes."""

    def render(number, day):
        subject, seed = Person(number, view + day), 100 * number + view + day
        return render_walk(subject, seed=seed, frames=36, view=view, height=height, noise=noise)

    return [[render(number, day) for day in (1, 2)] for number in range(SUBJECT_COUNT)]


@cache
def make_templates(method, view, **camera):
    model = make_small_model(method)
    # Without the quality check, so that the decision alone is tested.
    return [
        [replace(model.template(frames), quality=Quality()) for frames in pair]
        for pair in render_sequences(view, **camera)
    ]


def fit_subjects(method, templates, subjects, extra=(), views=None):
    """Enrol both sequences of each subject, and `extra` for the first of them."""
    samples = [template for subject in subjects for template in templates[subject]]
    labels = [subject for subject in subjects for _ in range(2)] + [subjects[0]] * len(extra)
    return make_small_model(method).fit([*samples, *extra], labels, views)


def rotate_subjects(first, count):
    return [(first + offset) % SUBJECT_COUNT for offset in range(count)]


def test_margin_is_distance_from_mean_of_five_best_others():
    values = torch.rand(20, 9, generator=seeded(), dtype=torch.float64)
    expected = [
        [x - np.sort(np.delete(row, i))[-5:].mean() for i, x in enumerate(row)]
        for row in values.numpy()
    ]
    np.testing.assert_allclose(compute_margins(values), expected)
    padded = torch.tensor([[3, 1, 2, -np.inf], [3, -np.inf, -np.inf, -np.inf]])
    np.testing.assert_equal(
        compute_margins(padded).numpy(), [[1.5, -1.5, 0, -np.inf], [-np.inf] * 4]
    )


@pytest.mark.parametrize("method", GEI_METHODS)
def test_large_gallery_accepts_few_false_claims_from_any_input(method, device):
    geis, labels = steady_people(420, 2)
    model = make_small_model(method, device=device).fit(geis[:800:2], labels[:800:2])
    boxes, noise = torch.zeros(6, *SIZE), torch.rand(6, *SIZE, generator=seeded())
    for index, image in enumerate(boxes):
        image[:, 9 - index : 13 + index] = 1
    samples_by_kind = {
        "shapes": boxes,
        "noise": F.pad(noise[..., 3:-3], (3, 3)),
        "frontal": [pair[0] for pair in render_sequences(0)],
        "oblique": [pair[0] for pair in render_sequences(45)],
        "another camera": [pair[0] for pair in render_sequences(90)],
        "impostors": geis[800:],
    }
    for kind, samples in samples_by_kind.items():
        # Without the quality check, so that the decision alone is tested.
        templates = [replace(model.template(sample), quality=Quality()) for sample in samples]
        accepted, _ = claims(model, templates)
        assert accepted.sum(1).max() <= (0 if kind in ("shapes", "frontal") else 6), kind
    genuine, _ = claims(model, list(map(model.template, geis[1:100:2])))
    assert genuine.diagonal().mean() > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("view", [45, 0])
@pytest.mark.parametrize("method", [*METHODS, "custom"])
def test_second_angle_of_one_subject_attracts_no_impostors(method, view):
    side, angled = make_templates(method, 90), make_templates(method, view)
    rates = []
    for first in (0, 8):
        model = fit_subjects(method, side, rotate_subjects(first, 10), angled[first])
        others = [
            (subject, x) for subject in rotate_subjects(first + 1, 15) for x in angled[subject]
        ]
        results = identify(model, [template for _, template in others])
        rates += [
            r.match not in (None, subject) for r, (subject, _) in zip(results, others, strict=True)
        ]
        assert [result.match for result in identify(model, angled[first])] == [first, first]
        assert model.get_normalizer().outlier_subjects == []
    assert np.mean(rates) <= 0.07


@pytest.mark.parametrize(
    ("method", "views"), [("fusion", None), *((m, [90] * 20 + [45] * 2) for m in ("fusion", "gei"))]
)
def test_second_angle_does_not_lower_rank1_of_other_subjects(method, views):
    side, angled = make_templates(method, 90), make_templates(method, 45)
    for first in (0, 5, 10):
        subjects = rotate_subjects(first, 10)
        probes = [angled[subject][0] for subject in subjects[1:]]
        before = fit_subjects(method, side, subjects).score(probes, subjects[1:])
        after = fit_subjects(method, side, subjects, angled[first], views)
        assert after.score(probes, subjects[1:]) >= before > 0
        assert after.predict(angled[first]) == [first, first]


def test_probe_stays_in_view_whose_subjects_are_enrolled_nowhere_else():
    side, angled = make_templates("gei", 90), make_templates("gei", 45)
    gallery = [pair[0] for pair in side[:10] + angled[10:]]
    model = make_small_model("gei").fit(gallery, range(16), [90] * 10 + [45] * 6)
    assert model.match([pair[1] for pair in angled[10:]]).views == [45] * 6


@pytest.mark.parametrize("method", ["fusion", "vimgr", "gei"])
def test_only_subject_from_second_camera_attracts_few_impostors(method):
    first_camera, second_camera = (
        make_templates(method, 90),
        make_templates(method, 90, height=90, noise=1.5),
    )
    named, accepted = [], []
    for first in (0, 5, 10):
        subjects = rotate_subjects(first, 10)
        templates = [*first_camera[:first], second_camera[first], *first_camera[first + 1 :]]
        model = fit_subjects(method, templates, subjects)
        impostors = [
            x for subject in rotate_subjects(first + 10, 6) for x in second_camera[subject]
        ]
        named += [result.match is not None for result in identify(model, impostors)]
        accepted += claims(model, impostors)[0][:, model.classes_.index(first)].tolist()
    assert np.mean(named) <= 0.06
    assert np.mean(accepted) <= 0.015


def test_fifth_subject_causes_no_drop_and_enrolled_sequences_match():
    templates = make_templates("fusion", 90)
    for first in (0, 6):
        subjects, counts = rotate_subjects(first, 5), []
        for count in (4, 5):
            model = GaitFusion(size=SIZE).fit(
                [templates[s][0] for s in subjects[:count]], subjects[:count]
            )
            enrolled, probes = ([templates[s][index] for s in subjects[:4]] for index in (0, 1))
            assert [result.match for result in identify(model, enrolled)] == subjects[:4]
            counts.append(
                sum(r.match == s for r, s in zip(identify(model, probes), subjects, strict=False))
            )
        assert counts[1] >= counts[0]


def test_subject_enrolled_only_from_another_angle_is_outlier():
    geis, labels = people(9, 2)
    model = make_small_model("gei").fit([*geis, *make_templates("gei", 0)[0]], [*labels, 0, 0])
    assert model.get_normalizer().outlier_subjects == [0]


@pytest.mark.parametrize(
    ("method", "count", "seed"),
    [
        *((method, 12, seed) for method in GEI_METHODS for seed in (1, 2, 3)),
        *((method, 120, seed) for seed, method in enumerate(("bands", "gei", "custom"), 1)),
    ],
)
def test_duplicate_subject_is_reported_and_does_not_affect_others(method, count, seed):
    bodies, names = people(count, 1, seed=seed)
    geis = (bodies + 0.02 * torch.randn(5, *bodies.shape, generator=seeded())).clamp(0, 1)
    gallery, labels, model = [*geis[0], *geis[1]], names * 2, make_small_model(method)

    def compute_tpir():
        results = identify(model, list(geis[2, 2:]))
        return np.mean([r.match == name for r, name in zip(results, names[2:], strict=True)])

    model.fit(gallery, labels)
    clean_tpir = compute_tpir()
    assert model.get_normalizer().duplicate_subjects == []
    model.fit([*gallery, *geis[3:, 0], *geis[:2, 1]], [*labels, "x", "x", "y", "y"])
    assert model.get_normalizer().duplicate_subjects == [("p000", "x"), ("p001", "y")]
    assert compute_tpir() >= clean_tpir - 0.03 > 0.6


def test_five_subjects_keep_false_positive_rate():
    geis, labels = people(400, 2)
    impostors, rates = list(map(GEI().template, geis[700:])), []
    for first in range(0, 300, 10):
        model = GEI(mirror=False).fit(geis[first : first + 10], labels[first : first + 10])
        assert calibrate(model).identify.score is not None
        rates.append(np.mean([result.match is not None for result in identify(model, impostors)]))
    assert 0.005 < np.mean(rates) <= 0.06


def test_custom_prior_decides_in_small_gallery():
    class FixedPrior(CosineMatcher):
        knows_strangers = True

        def stranger_chance(self, templates):
            return torch.tensor([[0.5, 0.001]]).expand(templates.count, 2)

    geis = [align(pair[0], size=SIZE).mean(0) for pair in render_sequences(90)[:2]]
    [result] = identify(EmbeddingRecognizer(Entropy(), FixedPrior()).fit(geis, "ab"), geis[0])
    assert result.match == "b"
    assert dict(result.candidates) == pytest.approx({"a": 0.5**2, "b": 0.999**2})
