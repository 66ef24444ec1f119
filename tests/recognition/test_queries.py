import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from gaittorch import GEI, GaitError, UnusableWalkError, calibrate
from gaittorch.io.frames import read_sample
from gaittorch.recognition import enroll, identify, verify
from gaittorch.recognition import identification as queries
from tests.gallery.helpers import people


@pytest.fixture(scope="module")
def file(crowd, tmp_path_factory):
    """Ten people, who leave p010 and p011 as strangers."""
    path = tmp_path_factory.mktemp("model") / "m.gait"
    enroll(crowd, path, method="gei", subjects="p00*", gallery="walk[01]")
    return path


@pytest.fixture(scope="module")
def of_walks(walkers):
    model = GEI(size=(32, 22)).fit(walkers.gallery, walkers.labels)
    calibrate(model, fpir=0.2)
    return model


def test_enrolled_are_named_and_impostors_are_not(crowd, file, device, monkeypatch):
    monkeypatch.setattr(queries, "BATCH", 5)
    walks = sorted(crowd.glob("*/walk2.png"))
    answers = identify(file, walks, top=3, device=device)
    assert [answer.walk for answer in answers] == list(map(str, walks))
    assert [answer.match for answer in answers] == [f"p00{n}" for n in range(10)] + [None] * 2
    for answer in answers:
        scores = [score for _, score in answer.candidates]
        assert (len(scores), scores) == (3, sorted(scores, reverse=True))
        assert (answer.match is not None) == (scores[0] > answer.threshold)


def test_path_array_and_template_give_same(crowd, file, of_walks, walkers):
    walk = crowd / "p003/walk2.png"
    assert (
        identify(file, str(walk))[0].candidates == identify(file, read_sample(walk))[0].candidates
    )
    probe = walkers.probes[0]
    found = identify(of_walks, [probe.numpy(), of_walks.template(probe)], top=99)
    assert found[0].candidates == found[1].candidates
    ranking = of_walks.decision_function([probe])[0].argsort(descending=True).tolist()
    assert [name for name, _ in found[0].candidates] == [of_walks.classes_[i] for i in ranking]


@settings(max_examples=10)
@given(margins=st.tuples(*[st.integers(0, 40)] * 6), shift=st.integers(0, 20))
def test_padding_and_moving_subject_change_no_result(of_walks, walkers, margins, shift):
    walk = walkers.probes[2]
    moved = F.pad(F.pad(walk, (0, 20, 0, 20)).roll((shift, 20 - shift), (1, 2)), margins)
    expected, found = identify(of_walks, [walk, moved])
    assert found.match == expected.match == "p2"
    assert dict(found.candidates) == pytest.approx(dict(expected.candidates), abs=1e-6)


def test_claim_is_accepted_only_if_it_is_true(crowd, file, device):
    claims = {"p003": True, "p004": False, "p010": False}
    for person, is_true in claims.items():
        answer = verify(file, "p003", crowd / person / "walk2.png", device=device)
        assert bool(answer) == answer.accepted == (answer.score > answer.threshold) == is_true


def test_number_is_found_by_its_text():
    geis, _ = people(12, 2)
    assert verify(GEI().fit(geis, torch.arange(24) // 2), "7", geis[14]).subject == 7


@pytest.mark.parametrize("subjects", ["p000", "p00[0-3]"])
def test_small_gallery_ranks_but_names_nobody(crowd, path, subjects):
    count = len(enroll(crowd, path, method="gei", subjects=subjects).model.classes_)
    [answer] = identify(path, crowd / "p000/walk0.png")
    assert (answer.match, answer.threshold, answer.candidates[0].subject) == (None, None, "p000")
    assert answer.needs == f"at least 5 subjects enrolled in the view, not {count}"
    with pytest.raises(GaitError, match="too small to verify anyone: it needs at least 5 subjects"):
        verify(path, "p000", crowd / "p000/walk0.png")


def test_prior_decides_in_small_view_of_calibrated_gallery():
    geis, labels = people(12, 2)
    front = geis[:4].roll(8, 2)
    model = GEI().fit([*geis, *front], labels + labels[:4], ["side"] * 24 + ["front"] * 4)
    in_front, touches_side = identify(model, [front[0], geis[0]])
    assert (touches_side.view, touches_side.match) == ("side", "p000")
    assert (in_front.view, in_front.match, len(in_front.candidates)) == ("front", "p000", 2)
    assert model.calibration_.identify.trials == 24


def test_unusable_sequence_has_error_and_others_their_results(crowd, file):
    walk = crowd / "p000/walk2.png"
    bad = {
        "no such file": crowd / "absent",
        "it is blank": torch.zeros(9, 50, 50),
        "it is 16x22 but the gallery is 32x22": read_sample(walk)[::2],
        "found shape (5,)": torch.ones(5),
    }
    first, *failed, last = identify(file, [walk, *bad.values(), walk])
    assert first == last
    assert (first.match, first.error, first.quality.fault) == ("p000", None, None)
    for answer, cause in zip(failed, bad, strict=True):
        assert (answer.match, answer.candidates, answer.threshold) == (None, [], None)
        assert cause in answer.error == answer.to_dict()["error"]
    assert identify(file, [crowd / "absent"])[0].walk == str(crowd / "absent")


@pytest.mark.filterwarnings("ignore:.*no whole gait cycle")
def test_nobody_is_named_from_sequence_of_low_quality(of_walks, walkers):
    whole, glimpse = identify(of_walks, [walkers.gallery[2], walkers.gallery[2][:5]])
    assert (whole.match, whole.quality.usable_frames) == ("p1", len(walkers.gallery[2]))
    assert (glimpse.match, glimpse.threshold, len(glimpse.candidates)) == (None, None, 5)
    assert "only 5 frames" in glimpse.error == glimpse.to_dict()["quality"]["fault"]
    assert verify(of_walks, "p1", walkers.gallery[2])
    refused = verify(of_walks, "p1", walkers.gallery[2][:5])
    assert (refused.accepted, refused.score, refused.error) == (False, 0, glimpse.error)


def test_bad_input_is_named(crowd, file):
    walk = crowd / "p000/walk0.png"
    with pytest.raises(GaitError, match="absent: no such file"):
        verify(file, "p000", crowd / "absent")
    with pytest.raises(UnusableWalkError, match="walk 0: it is blank"):
        verify(file, "p000", torch.zeros(9, 50, 50))
    with pytest.raises(GaitError, match="top must be"):
        identify(file, walk, top=0)
    with pytest.raises(GaitError, match="nobody named 'ann'"):
        verify(file, "ann", walk)
    with pytest.raises(GaitError, match="call fit first"):
        identify(GEI(), walk)
