"""User-defined methods."""

from dataclasses import replace
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from torch import nn

import gaittorch
from gaittorch import (
    CosineMatcher,
    EmbeddingRecognizer,
    GaitError,
    Recognizer,
    SubspaceMatcher,
    WhiteningMatcher,
    check_method,
)
from gaittorch.features.encoder import GeiEncoder
from gaittorch.io.loader import load_templates
from gaittorch.io.recordings import LoaderOptions
from gaittorch.models import registry
from gaittorch.nn import WRSL
from tests.gallery.helpers import SIZE, people, write_people
from tests.helpers import Entropy, seeded


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU())
        for weights in self.layers[0].parameters():
            nn.init.normal_(weights, generator=seeded(seed))

    def forward(self, sequences, lengths):
        return self.layers(sequences.sum(1, keepdim=True) / lengths.view(-1, 1, 1, 1)).flatten(2)


class LambdaNetwork(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class CentroidMatcher(gaittorch.Matcher):
    def fit(self, templates, people):
        vectors = templates["embedding"].flatten(1)
        self.means = torch.stack(
            [vectors[people == subject].mean(0) for subject in people.unique()]
        )

    def score(self, templates):
        return 1 / (1 + torch.cdist(templates["embedding"].flatten(1), self.means))


def make_recognizer(network=None, matcher=None, **settings):
    return EmbeddingRecognizer(network or Entropy(), matcher, size=SIZE, **settings)


def compute_embeddings(network, sequences):
    aligned = [gaittorch.align(sequence, size=SIZE)[None] for sequence in sequences]
    return torch.cat([network(x, torch.tensor([x.shape[1]])) for x in aligned]).double().numpy()


@pytest.mark.parametrize("parts", [None, 4])
def test_cosine_score_is_mean_over_parts_to_nearest_sample(walkers, parts, device):
    model = make_recognizer(Entropy(parts), device=device).fit(walkers.gallery, walkers.labels)
    probe_features, gallery_features = (
        compute_embeddings(Entropy(parts or 1), x).swapaxes(0, 1)
        for x in (walkers.probes, walkers.gallery)
    )
    cosines = 1 - np.mean(
        [cdist(*pair, "cosine") for pair in zip(probe_features, gallery_features, strict=True)], 0
    )
    expected = (1 + cosines.reshape(6, 6, 2).max(2)) / 2
    np.testing.assert_allclose(model.match(walkers.probes).scores.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("samples_per_subject", [1, 3])
def test_whitening_uses_shrunk_within_subject_scatter(samples_per_subject, device):
    geis, labels = people(9, samples_per_subject)
    network = LambdaNetwork(
        lambda sequences, _: F.adaptive_avg_pool2d(sequences, (4, 3)).flatten(1)
    )
    model = make_recognizer(network, WhiteningMatcher(0.5), mirror=False, device=device).double()
    probes = people(4, 1, seed=1)[0]
    actual = model.fit(geis, labels).match(probes).scores

    gallery_features, probe_features = (
        network(x[:, None].double(), None).numpy() for x in (geis, probes)
    )
    means = gallery_features.reshape(9, samples_per_subject, -1).mean(1)
    residuals = gallery_features - (
        means.repeat(samples_per_subject, 0) if samples_per_subject > 1 else means.mean(0)
    )
    scatter = residuals.T @ residuals
    ridge = 0.5 * np.trace(scatter) / np.linalg.matrix_rank(scatter)
    whitening = np.linalg.cholesky(np.linalg.inv(scatter + ridge * np.eye(12)))
    cosines = 1 - cdist(
        *((x - means.mean(0)) @ whitening for x in (probe_features, gallery_features)), "cosine"
    )
    np.testing.assert_allclose(
        actual.cpu(), (1 + cosines.reshape(4, 9, samples_per_subject).max(2)) / 2
    )


def test_subspace_matcher_scores_match_wrsl_head(walkers):
    head = WRSL(20, 4, seed=2)
    model = (
        make_recognizer(Entropy(8), head, device="cpu")
        .double()
        .fit(walkers.gallery, walkers.labels)
    )
    gallery, probes = (compute_embeddings(Entropy(8), x) for x in (walkers.gallery, walkers.probes))
    expected = head.fit(gallery, walkers.labels).hard_vote(probes)
    torch.testing.assert_close(model.match(walkers.probes).scores, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "matcher",
    [CosineMatcher(), WhiteningMatcher(), SubspaceMatcher(30), CentroidMatcher()],
    ids=lambda matcher: type(matcher).__name__,
)
def test_matcher_identifies_subjects_from_model_file(matcher, tmp_path, device):
    # With this seed, no subject is an outlier and no impostor is a near duplicate.
    data, path = write_people(tmp_path / "data", 12, 3, seed=7), tmp_path / "m"
    model = make_recognizer(Network(), matcher, device=device)
    assert gaittorch.evaluate(data, method=model).overall.rank1 == 1
    enrollment = gaittorch.enroll(data, path, method=model, gallery="walk[01]", subjects="p00*")
    assert not hasattr(model, "classes_")
    sequences = sorted(data.glob("*/walk2.png"))
    results = gaittorch.identify(path, sequences, method=model)
    assert [result.match for result in results] == [f"p00{n}" for n in range(10)] + [None] * 2
    for result, expected in zip(
        results, gaittorch.identify(enrollment.model, sequences), strict=True
    ):
        assert replace(result, candidates=[]) == replace(expected, candidates=[])
        assert dict(result.candidates) == pytest.approx(dict(expected.candidates), abs=1e-5)
    assert gaittorch.verify(path, "p003", sequences[3], method=model)


def test_model_file_requires_same_encoder_and_accepts_any_matcher(tmp_path):
    class SqrtNetwork(Network):
        def forward(self, sequences, lengths):
            return super().forward(sequences.sqrt(), lengths)

    geis, labels = people(6, 2)
    make_recognizer(Network()).fit(geis, labels).save(path := tmp_path / "m")
    perturbed = Network()
    perturbed.layers[0].bias.data += 1e-5
    for method, message in [
        (None, "give that again as the method"),
        (make_recognizer(Network(1)), "its weights differ"),
        (make_recognizer(perturbed), "its weights differ"),
        (make_recognizer(SqrtNetwork()), "encodes a sequence differently"),
    ]:
        with pytest.raises(GaitError, match=message):
            gaittorch.load(path, method=method)
    expected = make_recognizer(Network(), WhiteningMatcher()).fit(geis, labels).match(geis).scores
    loaded = gaittorch.load(path, method=EmbeddingRecognizer(Network(), WhiteningMatcher()))
    torch.testing.assert_close(loaded.match(geis).scores, expected)
    loaded.save(path)
    other = gaittorch.load(path, method=make_recognizer(Network(), WhiteningMatcher(0.01)))
    assert not torch.allclose(other.match(geis).scores, expected)


def test_subclass_of_built_in_method_is_saved_as_custom(tmp_path):
    class CustomGEI(gaittorch.GEI):
        pass

    CustomGEI(mirror=False).fit(*people(2, 1)).save(path := tmp_path / "m")
    with pytest.raises(GaitError, match="enrolled with CustomGEI"):
        gaittorch.load(path)
    assert repr(gaittorch.load(path, method=CustomGEI())) == repr(CustomGEI(mirror=False))


def test_fit_preserves_network_state_and_later_weight_changes_raise(tmp_path):
    network, (geis, labels) = Network(), people(3, 2)
    network.layers[2].eval()
    model = make_recognizer(network, device="cpu").fit(geis, labels)
    assert [layer.training for layer in network.layers] == [True, True, False, True]
    assert network.layers[1].num_batches_tracked == 0
    network.layers[0].weight.data *= 1.001
    for operation in (lambda: model.predict(geis), lambda: model.save(tmp_path / "m")):
        with pytest.raises(GaitError, match="weights have changed"):
            operation()
    assert model.fit(geis, labels).predict(geis) == labels


def test_workers_align_and_main_process_encodes(tree, tmp_path):
    batch_sizes = []
    network = LambdaNetwork(
        lambda sequences, lengths: (
            batch_sizes.append(len(sequences)) or Entropy()(sequences, lengths)
        )
    )
    extractor, geis = make_recognizer(network).extractor, write_people(tmp_path, 2, 1)
    paths = [*sorted(tree.glob("*/gallery*")), tmp_path / "absent", *geis.glob("*/*.png")]
    actual = list(load_templates(paths, extractor, LoaderOptions(workers=2)))
    assert sum(batch_sizes) == 2 * (len(paths) - 1)
    for sequence, expected in zip(actual, load_templates(paths, extractor), strict=True):
        assert (sequence.rejection, sequence.name) == (expected.rejection, expected.name)
        if sequence.name != str(tmp_path / "absent"):
            torch.testing.assert_close(sequence.template.tensors, expected.template.tensors)
            assert sequence.template.quality == expected.template.quality


def test_entry_point_adds_method_but_cannot_replace_built_in(monkeypatch):
    added = [EntryPoint(n, "gaittorch:VIMGR", registry.ENTRY_POINTS) for n in ("theirs", "gei")]
    monkeypatch.setattr(registry, "entry_points", lambda group: EntryPoints(added))
    assert registry.make_model("theirs", seed=4, n_subspaces=7).settings["n_subspaces"] == 7
    assert registry.make_model("gei").name == "gei"
    with pytest.raises(GaitError, match="choose from fusion, bands, vimgr, iospm, gei, theirs, or"):
        registry.make_model("mine")


def test_make_model_keeps_seed_and_does_not_modify_instance():
    model = gaittorch.VIMGR(seed=5)
    assert (registry.make_model(model).seed, registry.make_model(model, seed=6).seed) == (5, 6)
    assert model.seed == 5
    with pytest.raises(GaitError, match=r"put a network in gaittorch\.EmbeddingRecognizer"):
        registry.make_model(Entropy())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda sequences, _: sequences.mean((1, 2, 3)),
            r"must return \(B, D\).*it returned \(2,\)",
        ),
        (lambda sequences, _: {"x": sequences}, "it returned a dict"),
        (lambda sequences, _: sequences.mean(1) / 0, "NaN"),
    ],
)
def test_invalid_network_output_raises(function, message):
    with pytest.raises(GaitError, match=message):
        make_recognizer(LambdaNetwork(function)).fit(*people(2, 1))


class DistanceMatcher(CentroidMatcher):
    def score(self, templates):
        return 1 - 1 / super().score(templates)


class BatchDependentMatcher(CentroidMatcher):
    def score(self, templates):
        return (scores := super().score(templates)) / scores.amax(0)


class FirstSampleMatcher(CentroidMatcher):
    def fit(self, templates, people):
        first = [people.tolist().index(subject) for subject in people.unique()]
        self.means = templates["embedding"].flatten(1)[first]


class UnsavedStateMatcher(CentroidMatcher):
    state_version = 1

    def fit(self, templates, people):
        super().fit(templates, people)
        self.scale = 2.0

    def score(self, templates):
        return super().score(templates) / self.scale


class WidthEncoder(gaittorch.Encoder):
    names, flips = ("embedding",), True

    def forward(self, sequences):
        return {"embedding": sequences.padded().sum((1, 3)) / sequences.lengths[:, None]}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            make_recognizer(
                LambdaNetwork(lambda sequences, _: sequences.mean(1)), CentroidMatcher()
            ),
            "leave the padding out",
        ),
        (
            make_recognizer(LambdaNetwork(lambda x, n: Entropy()(x, n) + torch.rand(len(x), 1))),
            "random",
        ),
        (
            make_recognizer(
                LambdaNetwork(lambda sequences, _: sequences.new_ones(len(sequences), 2))
            ),
            "the same score",
        ),
        (make_recognizer(matcher=DistanceMatcher()), "scores from 0 to 1"),
        (make_recognizer(matcher=BatchDependentMatcher()), "depend on the other probes"),
        (make_recognizer(matcher=FirstSampleMatcher()), "the gallery's order"),
        (make_recognizer(matcher=UnsavedStateMatcher()), "its file gives other scores"),
        (Recognizer(WidthEncoder(), CentroidMatcher(), size=SIZE), "says that it flips"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_method_detects_contract_violation(model, message):
    with pytest.raises(GaitError, match=message):
        check_method(model)


@pytest.mark.parametrize(
    "model",
    [
        gaittorch.GaborBands(size=SIZE),
        gaittorch.VIMGR(n_subspaces=40, size=SIZE),
        gaittorch.IOSPM(dense=True, blur=8, steps=(16, 16, 1), size=SIZE),
        gaittorch.GEI(size=SIZE),
        make_recognizer(Network(), WhiteningMatcher()),
        make_recognizer(matcher=CentroidMatcher()),
    ],
    ids=lambda model: model.name,
)
def test_check_method_accepts_valid_model_and_leaves_it_unfitted(model):
    check_method(model)
    assert not hasattr(model, "classes_")


def test_wrong_encoder_or_matcher_type_raises():
    with pytest.raises(GaitError, match=r"expected a gaittorch\.Encoder, not Entropy"):
        Recognizer(Entropy(), CentroidMatcher())
    with pytest.raises(GaitError, match=r"expected a gaittorch\.Matcher, not str"):
        Recognizer(GeiEncoder(), "cosine")
