import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import gaittorch
from benchmarks.small_galleries import rates, rendered_site
from gaittorch import GaborBands, GaitError, GaitFusion, identify, verify
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from gaittorch.models.gait_fusion import weights as embeddings
from gaittorch.models.gait_fusion.network import SIZE, PartNetwork, compute_feature_maps
from gaittorch.models.gait_fusion.weights import PRETRAINED_PATH, load_network, save_network
from gaittorch.nn import GaitNet
from gaittorch.synthetic.crowd.rendering import FRAMES, render_aligned_cycles, sample_subjects
from tests.helpers import clean_walk, seeded


@pytest.fixture(scope="module")
def crowd():
    """New people's walks from the side, and from 50 degrees away."""
    walkers = sample_subjects(30, 2, seeded(7))
    walkers["view"] = torch.tensor([math.pi / 2, 0.7] * 30).view(-1, 1, 1, 1)
    model = GaitFusion(align=False)
    walks = [
        model.template(x.repeat(3, 1, 1)) for x in render_aligned_cycles(walkers, FRAMES, SIZE)
    ]
    return walks[0::2], walks[1::2]


@pytest.fixture(scope="module")
def site():
    return rendered_site(0, people=4)


@pytest.fixture
def other_weights(tmp_path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_network(PartNetwork(4), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def test_feature_maps_is_regression_on_how_far_apart_legs_are():
    walk = gaittorch.align(clean_walk(frames=48), size=SIZE)
    frames = walk.double().numpy()
    legs = frames[:, -24:].sum(1)
    spread = legs @ np.abs(np.arange(44) - 21.5) / legs.sum(1)
    slopes = np.polyfit((spread - spread.mean()) / spread.std(), frames.reshape(48, -1), 1)
    [found] = compute_feature_maps(walk[None]).flatten(2).numpy()
    np.testing.assert_allclose(found[:2], slopes[::-1], atol=0.01)


def test_feature_maps_ignores_blank_frames_and_frame_rate():
    slow, fast = (
        gaittorch.align(clean_walk(period, frames=4 * period), size=SIZE)[None]
        for period in (25, 51)
    )
    padded = torch.cat([slow, torch.zeros_like(slow)], dim=1)
    torch.testing.assert_close(compute_feature_maps(padded), compute_feature_maps(slow))
    assert (
        compute_feature_maps(slow) - compute_feature_maps(fast)
    ).norm() < 0.05 * compute_feature_maps(slow).norm()


def test_shipped_weights_are_small_and_mirror_image_embeds_alike(crowd):
    assert PRETRAINED_PATH.stat().st_size < 5e6
    pictures, network = torch.cat([x.tensors["summary"] for x in crowd[1]]), load_network()
    torch.testing.assert_close(network(pictures), network(pictures.flip(3)))


def test_fusion_beats_bands_across_views(crowd):
    fused, bands = (
        kind(align=False).fit(crowd[0], range(30)).score(crowd[1], range(30))
        for kind in (GaitFusion, GaborBands)
    )
    assert fused > bands + 0.2


def test_network_weights_run_from_bands_to_plain_modules_cosine(walkers, device):
    def scores(model):
        return model.fit(walkers.gallery[::2], walkers.truth).match(walkers.probes).scores.cpu()

    unframed = {
        "ignore": [change for change in NUISANCE_TRANSFORMS if change != "height"],
        "device": device,
    }
    none, whole = (scores(GaitFusion(network_share=share, **unframed)) for share in (0, 1))
    torch.testing.assert_close(none, scores(GaborBands(**unframed)), atol=1e-5, rtol=0)
    net = GaitNet().requires_grad_(False)
    known, asked = (
        torch.cat([net(gaittorch.align(walk).cpu()[None]) for walk in walks]).flatten(1)
        for walks in (walkers.gallery[::2], walkers.probes)
    )
    cosines = torch.cosine_similarity(asked[:, None], known, dim=2).clamp_min(0)
    torch.testing.assert_close(whole.float(), cosines, atol=5e-3, rtol=0)


def test_network_counts_for_more_in_another_view(crowd):
    side, oblique = crowd[0][:10], crowd[1][:10]
    fused, bands, network = (
        GaitFusion(align=False, network_share=share).fit(side, range(10)).match(side + oblique)[0]
        for share in (None, 0, 1)
    )
    near, far = ((fused - bands).sum(1) / (network - bands).sum(1)).chunk(2)
    assert near.median() < 0.1 < 0.15 < far.median()


def test_calibration_runs_network_once_for_each_sample(crowd, monkeypatch):
    counts, summaries = [], embeddings.get_feature_maps
    monkeypatch.setattr(
        embeddings, "get_feature_maps", lambda x: counts.append(x.count) or summaries(x)
    )
    GaitFusion(align=False).fit(crowd[0][:5], range(5)).get_normalizer()
    assert sum(counts) == 5


def test_sections_of_long_sequence_count_as_one_sample(crowd):
    def doubled(template):
        return template.map_tensors(lambda rows: torch.cat([rows, rows]))

    model = GaitFusion(align=False).fit(crowd[0][:4], range(4))
    first, second = crowd[1][:2]
    gei = replace(second, tensors={"geis": second.geis[:1]})
    expected = torch.cat([model.match([probe]).scores for probe in (first, gei)])
    found = model.match([doubled(first), gei]).scores
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_one_enrolled_subject_is_verified_and_impostors_are_not(site, tmp_path):
    gallery, probes = site
    own = [template for template, person in gallery if person == 0]
    GaitFusion(align=False).fit(own, ["ann"] * len(own)).save(tmp_path / "one.gait")
    model = gaittorch.load(tmp_path / "one.gait")
    assert all(bar.from_prior for bar in gaittorch.info(tmp_path / "one.gait").calibration)
    assert verify(model, "ann", own[0])
    strangers = [template for template, person in probes if person != 0]
    assert not any(verify(model, "ann", walk) for walk in strangers)
    assert identify(model, own[1])[0].match == "ann"


def test_few_subjects_get_promised_rates():
    sites = [rendered_site(seed, people=8) for seed in range(3)]
    false_claims, true_claims, strangers_named, _ = rates(sites, 4)
    assert false_claims <= 0.01
    assert strangers_named <= 0.05
    assert true_claims > 0.5


def test_rate_below_what_is_known_of_impostors_needs_more_subjects(site):
    model = GaitFusion(align=False).fit([site[0][0][0]], ["ann"])
    assert gaittorch.calibrate(model, fmr=1e-4).verify.score is None
    with pytest.raises(GaitError, match=r"a rate of at least 0\.1%"):
        verify(model, "ann", site[0][0][0])


def test_other_weights_use_prior_of_shipped_ones(site, other_weights):
    gallery, probes = site
    model = GaitFusion(weights=other_weights, align=False).fit([gallery[0][0]], ["ann"])
    assert verify(model, "ann", gallery[0][0])
    assert not any(verify(model, "ann", probe) for probe, subject in probes if subject != 0)


def test_gallery_is_encoded_again_by_other_weights(crowd, other_weights, tmp_path):
    def fitted():
        return GaitFusion(weights=other_weights, align=False).fit(crowd[0][:3], "abc")

    fitted().save(path := tmp_path / "model.gait")
    before = fitted().match(crowd[1]).scores
    with pytest.raises(GaitError, match="give that again as the method"):
        gaittorch.load(path)
    assert str(other_weights).encode() not in path.read_bytes()
    other_weights.write_bytes(PRETRAINED_PATH.read_bytes())
    after = gaittorch.load(path, method=str(other_weights)).match(crowd[1]).scores
    torch.testing.assert_close(after, fitted().match(crowd[1]).scores)
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("contents", [None, b"", b"no network at all"])
def test_file_that_is_no_network_is_named(contents, tmp_path):
    path = tmp_path / "net.safetensors"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(GaitError, match=r"net\.safetensors: .*(no such file|not a network)"):
        gaittorch.evaluate(tmp_path, method=str(path))
