"""Default parameters on real silhouettes, in the directory that GAITTORCH_DATA names."""

import numpy as np
import pytest
import torch
from scipy.stats import zscore

from gaittorch import (
    GEI,
    IOSPM,
    VIMGR,
    GaitError,
    align,
    compare,
    evaluate,
    gait_period,
    read_sequence,
)
from gaittorch.defaults import METHOD
from gaittorch.evaluation.splits import run_splits
from gaittorch.retrieval.metrics import compute_equal_error
from tests.models.vimgr.reference import compare_with_baseline

pytestmark = [
    pytest.mark.slow,
    # A few real sequences are shorter than a cycle.
    pytest.mark.filterwarnings("ignore:.*no whole gait cycle"),
]


def evaluate_methods(directory, *methods, **options):
    """Return one result per method, reading the dataset only once."""
    return compare(directory, methods, **options).results.values()


def test_vimgr_beats_gei_on_casia_c(data, device):
    result, gei = evaluate_methods(data / "casia-c", "vimgr", "gei", device=device)
    assert (result.protocol["layout"], result.protocol["gallery"]) == ("CASIA-C", "fn0[01]")
    assert result.conditions.keys() == {"fb", "fn", "fq", "fs"}
    assert result.skipped == []
    assert result.overall.rank1 >= 0.96
    assert 0.85 <= gei.overall.rank1 < 0.96


@pytest.mark.parametrize(
    ("gallery", "min_rank1", "other_method"),
    [(None, 0.96, "iospm"), ("*_[13]", 0.62, METHOD)],
    ids=["both directions enrolled", "reversed"],
)
def test_casia_a_rank1_with_view_detection(data, device, gallery, min_rank1, other_method):
    vimgr, other_result = evaluate_methods(
        data / "casia-a", "vimgr", other_method, gallery=gallery, device=device
    )
    assert vimgr.overall.probes == 120
    assert vimgr.view_accuracy >= 0.97
    assert vimgr.overall.rank1 >= min_rank1
    assert other_result.overall.rank1 >= 0.85


@pytest.mark.parametrize("dense", [False, True])
def test_iospm_eer_on_casia_c(data, device, dense):
    paths = [path for path in sorted(data.glob("casia-c/*/*")) if path.parent.name != "013"]
    gallery, probes = (
        [path for path in paths if (path.name == "fn00") == is_gallery]
        for is_gallery in (True, False)
    )
    model = IOSPM(dense=dense, device=device)
    model.fit(map(read_sequence, gallery), [path.parent.name for path in gallery])
    distances = model.distances(map(read_sequence, probes)).cpu()
    probe_labels = torch.tensor([model.classes_.index(path.parent.name) for path in probes])
    genuine = probe_labels[:, None] == torch.arange(len(gallery))
    scores = -torch.from_numpy(zscore(distances.double().numpy(), axis=1))
    shape, motion = (
        compute_equal_error(x[genuine], x[~genuine]).rate
        for x in (scores[..., 0], scores[..., 1:].mean(2))
    )
    assert shape <= 0.075
    assert motion <= 0.12
    if not dense:  # the dense mode's gain is within the noise of the splits
        gallery_labels = torch.arange(len(gallery))
        splits = run_splits(
            distances, probe_labels, gallery_labels, count=50, normalisation="probe", seed=0
        )
        assert splits.summary("test", "fused")[0] < splits.summary("test", "shape")[0]


def test_default_method_beats_published_mean_on_usf(data, device):
    result, default = evaluate_methods(data / "usf", "vimgr", METHOD, align=False, device=device)
    assert (result.protocol["people"], list(result.conditions)) == (71, ["A", "C", "D", "F"])
    assert result.conditions["A"].rank1 >= 0.85
    assert result.overall.rank1 >= 0.44
    assert np.mean([rates.rank1 for rates in default.conditions.values()]) >= 0.63


@pytest.mark.parametrize(
    ("directory", "protocols", "min_rank1"),
    [
        ("casia-c", [("fn00", None)], 0.985),
        ("casia-a", [("00_[13]", "45_[13]"), ("45_[13]", "00_[13]")], 0.72),
    ],
    ids=["one gallery sequence", "across views"],
)
def test_default_method_rank1_on_casia(data, device, directory, protocols, min_rank1):
    results = [
        evaluate(data / directory, gallery=gallery, probes=probes, device=device)
        for gallery, probes in protocols
    ]
    assert np.mean([result.overall.rank1 for result in results]) >= min_rank1


@pytest.mark.parametrize("method", ["bands", "vimgr"])
def test_casia_b_geis_rank1(data, device, method):
    result = evaluate(data / "casia-b-gei", method=method, device=device)
    assert (result.protocol["gallery_walks"], result.overall.probes) == (20, 30)
    assert result.conditions["nm"].rank1 == 1


def test_single_subject_dataset_is_rejected(data):
    with pytest.raises(GaitError, match="only one subject"):
        evaluate(data / "casia-b-frames")


@pytest.mark.parametrize("directory", [".", "casia-c/001", "usf/001", "casia-b-frames/001/nm-01"])
def test_directory_at_wrong_depth_is_rejected(data, directory):
    with pytest.raises(GaitError, match="expected <person>/<walk>"):
        evaluate(data / directory)


def test_view_detection_among_eleven_views_with_bag_and_coat(data, device):
    gallery = sorted(data.glob("casia-b-frames/001/nm-01/*"))
    probes = sorted(data.glob("casia-b-frames/001/[bc]*/*"))
    angles = [int(path.name) for path in gallery]
    model = GEI(device=device).fit(map(read_sequence, gallery), angles, angles)
    detected_views = np.array(model.match(map(read_sequence, probes)).views)
    expected_views = np.array([int(probe.name) for probe in probes])
    assert np.mean(detected_views == expected_views) >= 0.75


@pytest.mark.parametrize(
    ("pattern", "min_period", "max_period"),
    [("casia-c/*/fn00", 22, 32), ("casia-a/*/00_1", 22, 32), ("usf/*/A", 19, 22)],
)
def test_side_view_periods_are_whole_cycles(data, device, pattern, min_period, max_period):
    periods = [gait_period(align(read_sequence(path).to(device))) for path in data.glob(pattern)]
    assert min_period <= min(periods) <= max(periods) <= max_period


def test_alignment_is_device_independent(data, device):
    for path in sorted(data.glob("casia-a/w*/90_1")):
        sequence = read_sequence(path)
        assert torch.equal(align(sequence.to(device)).cpu(), align(sequence))


def test_vimgr_matches_float64_reference(data, device):
    paths = sorted(data.glob("casia-c/00*/fn0[01]")), sorted(data.glob("casia-c/00*/fb00"))
    gallery, probes = (
        torch.stack([align(read_sequence(p)).mean(0) for p in side]) for side in paths
    )
    labels = np.unique([path.parent.name for path in paths[0]], return_inverse=True)[1]
    model = VIMGR(mirror=False, device=device)
    distance_error, changed_vote_fraction = compare_with_baseline(model, gallery, labels, probes)
    assert distance_error < 1e-3
    assert changed_vote_fraction < 0.01
