import re
import stat
from dataclasses import replace

import pytest
import torch

from gaittorch import GEI, EmbeddingRecognizer, GaborBands, GaitError, GaitWarning, identify, load
from gaittorch.gallery.calibration import KEPT_SCORE_COUNT
from gaittorch.recognition import explanation as explaining
from gaittorch.recognition.explanation import EvidenceBuilder
from gaittorch.reports.explanation import draw_explanations
from tests.gallery.helpers import SIZE, steady_people
from tests.helpers import Entropy

NAME = r"$\oops^$ 李"


def build_evidence(model, sample):
    template = model.template(sample)
    [answer] = identify(model, template)
    return EvidenceBuilder(model).evidence(template, answer.candidates, answer.threshold)


def get_method_scores(model, sample, evidence):
    columns = [model.classes_.index(one.name) for one in evidence.candidates]
    return model.match([sample]).scores[0, columns].cpu()


@pytest.fixture(scope="module")
def bands(walkers):
    return GaborBands(size=SIZE, ignore=()).fit(walkers.gallery, walkers.labels)


@pytest.fixture(scope="module")
def plain():
    geis, names = steady_people(12, 3)
    return GEI().fit(geis, [NAME] * 3 + names[3:]), geis


def test_bands_add_up_to_score_and_face_gallerys_way(bands, walkers):
    found, turned = (
        build_evidence(bands, x) for x in (walkers.probes[2], walkers.probes[2].flip(2))
    )
    means = sum(cue.values.mean(1) for cue in found.part_scores) / 2
    torch.testing.assert_close(
        means, get_method_scores(bands, walkers.probes[2], found), atol=1e-5, rtol=0
    )
    best = found.candidates[0]
    assert (best.name, best.sequence_count, found.mirrored) == ("p2", 2, not turned.mirrored)
    for probe in (found.probe, turned.probe):
        assert (probe - best.gei).norm() < (probe.flip(1) - best.gei).norm()


def test_change_to_legs_shows_in_lowest_parts(bands, walkers, plain):
    for model, gei in (
        (bands, bands.template(walkers.gallery[0]).geis[0]),
        (plain[0], plain[1][0]),
    ):
        changed = gei.clone()
        changed[-5:] = changed[-5:].roll(4, 1)
        (before,), (after,) = (build_evidence(model, x).part_scores for x in (gei, changed))
        moved = (after.values[0] - before.values[0]).abs()
        assert after.spans[int(moved.argmax())][1] > 0.8
        assert before.agrees[0].all()
        assert after.agrees[0, 0]
    assert not after.agrees[0, -1]


def test_embeddings_parts_add_up_to_its_score(walkers):
    model = EmbeddingRecognizer(Entropy(4), size=SIZE).fit(walkers.gallery, walkers.labels)
    found = build_evidence(model, walkers.probes[0])
    (cue,) = found.part_scores
    assert (cue.values.shape, cue.spans) == ((3, 4), None)
    expected = get_method_scores(model, walkers.probes[0], found)
    torch.testing.assert_close(1 - cue.values.mean(1) / 2, expected)


def test_file_keeps_small_sample_of_scores_behind_its_threshold(path):
    model = GEI().fit(*steady_people(80, 3))
    model.fit_store(replace(model.gallery_.store, recordings=torch.arange(240))).save(path)
    decision = load(path).get_normalizer()
    bar = decision.calibration.identify
    assert len(decision.impostor_scores) == KEPT_SCORE_COUNT < bar.trials
    assert (decision.impostor_scores > bar.score).double().mean() == pytest.approx(
        bar.rate, abs=0.015
    )
    assert (decision.genuine_scores <= bar.score).double().mean() == pytest.approx(bar.miss_rate)


def test_each_result_is_drawn_privately_and_names_stay_text(plain, tmp_path, monkeypatch):
    (model, geis), drawn = plain, []
    monkeypatch.setattr(
        explaining, "draw_explanations", lambda x: drawn.append(draw_explanations(x)) or drawn[-1]
    )
    walks = [geis[0], tmp_path / "gone"]
    assert identify(model, iter(walks), explain=tmp_path / "a.pdf") == identify(model, walks)
    assert stat.S_IMODE((tmp_path / "a.pdf").stat().st_mode) == 0o600
    assert re.search(rb"/Count (\d+)", (tmp_path / "a.pdf").read_bytes())[1] == b"2"
    named, failed = ([text.get_text() for text in figure.texts] for figure in drawn)
    assert named[0] == r"walk 0: $\oops^$ \u674e"
    assert "exceeds the threshold" in named[1]
    assert "no such file" in failed[1]
    torch.testing.assert_close(torch.tensor(drawn[0].axes[1].images[0].get_array()), geis[0])

    monkeypatch.setattr(explaining, "MAX_ROWS", 1)
    with pytest.warns(GaitWarning, match="the first 1 of 2 answers"):
        identify(model, walks[::-1], explain=tmp_path / "a.png")


@pytest.mark.parametrize("people", [1, 2])
def test_gallery_too_small_for_threshold_is_explained_too(people, tmp_path):
    geis, names = steady_people(2, 1)
    model = GEI().fit(geis, names)
    model.fit_store(model.gallery_.store.take(torch.arange(people)))
    [answer] = identify(model, geis[0], explain=tmp_path / "a.png")
    assert answer.needs
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_explanation_never_replaces_input(plain, crowd, tmp_path):
    walk = crowd / "p000/walk0.png"
    for given, out, message in [
        (walk, walk, "one of the inputs"),
        (walk.parent, walk.parent / "why.png", "part of the data"),
        (walk, tmp_path / "why.txt", "must end like an image"),
    ]:
        with pytest.raises(GaitError, match=message):
            identify(plain[0], given, explain=out)
