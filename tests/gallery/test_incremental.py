"""Small additions to a large gallery."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gaittorch import EmbeddingRecognizer, GaborBands, enroll, identify, info, load
from gaittorch.gallery import incremental
from gaittorch.gallery.store import LabeledTemplates
from tests.gallery.helpers import SIZE, header_of, people, steady_people, write_people
from tests.helpers import Entropy


@pytest.fixture(autouse=True)
def lower_size_limit(monkeypatch):
    monkeypatch.setattr(incremental, "MIN_INCREMENTAL_SUBJECTS", 40)


def add_samples(model, samples, labels):
    """Return whether the model added them without a refit."""
    model.get_normalizer()
    held = model.gallery_
    added = LabeledTemplates.from_samples(model.extractor, samples, labels, None, "gallery")
    return model.set_gallery(incremental.add_templates(held, added)).gallery_ is held


def test_matcher_that_learns_nothing_gives_scores_of_fresh_fit(device):
    geis, labels = people(63, 2)
    late = [0, 61, 62]  # one who sorts first, one who is new, and another walk of one who is not
    early = [n for n in range(126) if n not in (*late, 1, 60)]
    model = EmbeddingRecognizer(Entropy(), device=device).fit(
        geis[early], [labels[n] for n in early]
    )
    assert add_samples(model, geis[late], [labels[n] for n in late])
    fresh = model.clone_unfitted().fit(geis[early + late], [labels[n] for n in early + late])
    assert model.classes_ == fresh.classes_
    probes = [*geis[:70:5], geis[61].flip(1)]
    torch.testing.assert_close(model.match(probes).scores, fresh.match(probes).scores)


def test_rates_do_not_drift_while_subjects_are_added_without_refit(device):
    geis, labels = steady_people(720, 2, noise=0.04)
    gallery, probes, names = geis[::2], list(geis[1::2]), labels[::2]
    model = GaborBands(device=device).fit(gallery[20:420], names[20:420])
    assert all(add_samples(model, gallery[n : n + 5], names[n : n + 5]) for n in range(0, 20, 5))
    fresh = model.clone_unfitted().fit(gallery[:420], names[:420])

    threshold = model.calibration_.identify.score

    def rates(model):
        answers = identify(model, probes)
        first = [a.candidates[0].subject == name for a, name in zip(answers, names, strict=True)]
        # Two calibrations differ by chance, so both models are held to the one that was kept.
        named = np.array([a.candidates[0].score > threshold for a in answers])
        return (
            np.mean(first[:420]),
            np.mean((first & named)[:420]),
            np.mean(named[420:]),
            np.mean(first[:20]),
        )

    found, expected = rates(model), rates(fresh)
    assert found[:3] == pytest.approx(expected[:3], abs=0.03)
    assert found[3] >= expected[3] - 0.05 > 0.4
    assert not add_samples(
        model, gallery[420:422], names[420:422]
    )  # now over a twentieth are unfitted
    assert model.gallery_.unfitted_sample_count == 0


def test_adding_geis_to_gallery_of_sequences_refits(walkers):
    templates = list(map(GaborBands(size=SIZE).template, walkers.gallery))
    model = GaborBands(size=SIZE).fit(templates * 4, range(48))
    assert add_samples(model, templates[:2], "ab")
    model.gallery_.unfitted_sample_count = 0
    assert not add_samples(model, people(2, 1)[0], "cd")
    assert len(model.classes_) == 52


def test_file_grows_without_refit_reports_duplicate_and_refits_on_removal(tmp_path):
    data, path = write_people(tmp_path / "data", 62, 2), tmp_path / "m"
    enroll(data, path, subjects="p0[0-5]*", gallery="walk0")
    before = info(path).calibration
    (data / "again").mkdir()
    (data / "p007/walk1.png").rename(data / "again/walk0.png")
    done = enroll(data, path, subjects=["p060", "again"], gallery="walk0", add=True)
    assert (done.refitted, done.lookalikes) == (False, [("p007", "again")])
    assert (info(path).calibration, info(path).lookalikes) == (before, done.lookalikes)
    assert identify(path, data / "p060/walk1.png")[0].match == "p060"
    assert load(path).gallery_.unfitted_sample_count == 2

    assert enroll(out=path, remove=["p060", "again"]).refitted
    enroll(data, tmp_path / "fresh", subjects="p0[0-5]*", gallery="walk0")
    torch.testing.assert_close(load_file(path), load_file(tmp_path / "fresh"), rtol=0, atol=0)
    assert header_of(path) == header_of(tmp_path / "fresh")
