import json
from itertools import combinations

import numpy as np
import pytest
import pywt
import torch
from scipy import ndimage, special

from gaittorch import VIMGR, GaitError, align, sweep
from gaittorch.io.frames import read_sample
from gaittorch.sweeps.plots import plot_scales
from gaittorch.sweeps.scales import compute_focus_value, propose_scales, select_ranges
from tests.helpers import seeded


@pytest.fixture(scope="module")
def geis(walkers):
    return torch.stack([align(sequence, size=(64, 44)).mean(0) for sequence in walkers.gallery])


def compute_reference_focus(image):
    _, bands = pywt.dwt2(image, "db6")
    return np.sqrt(sum(np.abs(band).var(ddof=1) for band in bands))


def compute_reference_curves(gei):
    sigmas = np.arange(1, 31) * len(gei) / 240
    blurred = [ndimage.gaussian_filter(gei, s, mode="constant", truncate=8) for s in sigmas]
    focus = np.array([compute_reference_focus(image) for image in blurred])
    entropy = np.array([(special.entr(x) + special.entr(1 - x.clip(0, 1))).sum() for x in blurred])
    return focus / focus.max(), entropy / entropy.max()


def test_focus_value_matches_pywavelets(geis, device):
    expected = [compute_reference_focus(gei) for gei in geis.double().numpy()]
    np.testing.assert_allclose(compute_focus_value(geis.to(device)).cpu(), expected, rtol=1e-4)


def test_curves_match_a_loop_over_pairs(geis, walkers, device):
    views = [0] * 7 + [90] * 5
    proposal = propose_scales(geis, walkers.labels, views=views, device=device)
    focus, entropy = np.stack(
        [compute_reference_curves(gei) for gei in geis.double().numpy()], axis=1
    )
    np.testing.assert_allclose(proposal.focus, focus.mean(0), atol=1e-4)
    np.testing.assert_allclose([sample.entropy for sample in proposal.samples], entropy, atol=1e-4)
    for is_genuine, actual in ((True, proposal.within), (False, proposal.between)):
        differences = [
            entropy[i] - entropy[j]
            for i, j in combinations(range(len(geis)), 2)
            if views[i] == views[j] and (walkers.labels[i] == walkers.labels[j]) == is_genuine
        ]
        np.testing.assert_allclose(actual, np.sqrt(np.square(differences).mean(0)), atol=1e-4)


def test_ranges_follow_the_curves():
    sigma = torch.arange(1.0, 31.0)
    focus = torch.where(sigma < 14, 1 - sigma / 100, torch.where(sigma < 24, 0.05, 0.0))
    between = torch.where((sigma >= 2) & (sigma <= 5), 1.0, 0.5)
    assert select_ranges(focus, between, None) == ((2, 5), (14, 18), (19, 24))
    assert select_ranges(focus, between, (sigma < 16).float()) == ((2, 5), (14, 15), (16, 24))


@pytest.mark.parametrize("seed", range(12))
def test_any_curves_give_three_ascending_ranges(seed):
    curves = torch.rand(3, 30, generator=seeded(seed)).pow(seed)  # flat for seed 0
    (a, b), (c, d), (e, f) = select_ranges(*curves)
    assert 1 <= a <= b < c <= d < e <= f <= 30


def test_proposed_scales_are_order_independent_and_identify_the_probes(walkers):
    proposal = propose_scales(walkers.gallery, walkers.labels, size=(64, 44))
    backwards = propose_scales(walkers.gallery[::-1], walkers.labels[::-1], size=(64, 44))
    assert proposal.scales == backwards.scales
    assert json.loads(json.dumps(proposal.to_dict()))["scales"] == list(proposal.scales)
    model = VIMGR(scales=proposal.scales, n_subspaces=30, size=(64, 44))
    assert model.fit(walkers.gallery, walkers.labels).predict(walkers.probes) == walkers.truth


def test_one_sample_per_subject_is_sufficient(geis):
    proposal = propose_scales(geis[::2], range(6))
    assert proposal.within is None
    assert proposal.scales[0] < proposal.scales[1] < proposal.scales[2]
    assert len(plot_scales(proposal).axes) == 2 + 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "aaaa"}, "at least two subjects"),
        ({"labels": "abc"}, "came with 3 labels"),
        ({"labels": "aabb", "conditions": "xy"}, "conditions has length 2"),
        ({"labels": "aabb", "views": [0, 0, 90, 90]}, "every view of gallery has 1 subject"),
    ],
)
def test_invalid_input_raises(geis, options, message):
    with pytest.raises(GaitError, match=message):
        propose_scales(geis[:4], **options)


def test_figure_has_a_row_per_example_pair(geis, tmp_path):
    labels, conditions = ["$\\oops$"] * 4 + ["_b"] * 2, ["bag", "nm", "nm", "coat", "bag", "nm"]
    figure = plot_scales(propose_scales(geis[:6], labels, conditions=conditions))
    legends = [
        [t.get_text() for t in panel.get_legend().get_texts()] for panel in figure.axes[2::3]
    ]
    assert [second for _, second in legends] == ["_b, nm", "$\\oops$, bag", "$\\oops$, coat"]
    figure.savefig(tmp_path / "scales.png", dpi=20)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no whole gait cycle")
def test_casia_c_proposal_matches_the_paper_scales_on_bag_probes(data):
    """The rule's fractions were chosen on CASIA-B, so CASIA-C is an independent test."""
    enrolled = sorted(data.glob("casia-c/*/fn0[01]"))
    bags = sorted({bag for path in enrolled for bag in path.parent.glob("fb*")})
    model = VIMGR()
    gallery, probes = (
        [model.template(read_sample(p)) for p in paths] for paths in (enrolled, bags)
    )
    labels, truth = ([path.parent.name for path in paths] for paths in (enrolled, bags))
    scales = [propose_scales(gallery, labels).scales, (3, 16, 21), (0,)]
    rates = sweep(gallery, labels, probes, truth, scales=scales, n_subspaces=300, repeats=3).rank1
    proposed, published, unblurred = rates.flatten(1).mean(1)
    assert proposed >= published - 1 / len(bags)
    assert proposed >= unblurred + 0.05
