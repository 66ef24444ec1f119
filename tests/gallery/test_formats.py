"""The files of every format so far."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gaittorch import EmbeddingRecognizer, enroll, identify, info, load
from gaittorch.io.archive import FORMAT
from gaittorch.models.registry import METHODS
from tests.gallery.helpers import header_of, state_summary
from tests.helpers import Entropy

FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format{number}" for number in (1, 2))
OLD_FILES = ["bands", "vimgr", "iospm", "gei", "bands-mixed", "bands-geis"]


@pytest.fixture(scope="module")
def probes():
    with np.load(FORMAT_1 / "probes.npz") as walks:
        return dict(walks)


@pytest.mark.parametrize("name", OLD_FILES)
def test_file_of_format_1_gives_scores_that_its_release_gave(name, probes, tmp_path):
    path = shutil.copy(FORMAT_1 / f"{name}.safetensors", tmp_path)
    described, stored = info(path), load_file(path)
    assert (described.format, described.size, described.is_current) == (1, (24, 16), False)
    expected = np.load(FORMAT_1 / "scores.npz")[name]
    for _ in ("as it is", "saved again"):
        model = load(path, device="cpu")
        assert torch.equal(model.gallery_.store.templates.geis, stored["gallery.geis"])
        assert torch.equal(model.gallery_.store.subjects.codes, stored["gallery.class_of"])
        np.testing.assert_allclose(model.match(probes.values()).scores, expected, atol=1e-4)
        enroll(out=path)
    assert (info(path).format, info(path).is_current) == (FORMAT, True)
    assert info(path).calibration.identify.rate == described.calibration.identify.rate


def test_file_of_format_1_gets_present_decision():
    path = FORMAT_1 / "gei.safetensors"
    box = torch.zeros(24, 16)
    box[:, 3:13] = 1
    [answer] = identify(path, box)
    assert answer.match is None
    assert max(score for _, score in answer.candidates) < 0.01
    stored = header_of(path)["thresholds"]["identify"]["score"]
    assert (
        info(path).calibration.identify.score
        == load(path).get_normalizer().calibration[0].score
        != stored
    )


def test_8_bit_geis_of_format_1_go_back_to_8_bits():
    assert [*load(FORMAT_1 / "bands-geis.safetensors").gallery_.store.templates.tables] == ["geis8"]


@pytest.mark.parametrize("name", [*METHODS, "custom"])
def test_file_of_format_2_loads_and_any_state_that_is_used_is_what_fit_gives(name, probes):
    path, method = FORMAT_2 / f"{name}.safetensors", EmbeddingRecognizer(Entropy())
    assert path.stat().st_size < 400_000
    assert (info(path).format, info(path).size) == (2, (24, 16))
    model = load(path, method=method if name == "custom" else None)
    answers = identify(model, probes.values())
    assert [(x.candidates[0].subject, x.view) for x in answers] == [(who, 90) for who in probes]
    # If this fails, the state has a new meaning: raise its state_version, or STATE_VERSION.
    refit = model.clone_unfitted().fit_store(model.gallery_.store)
    for found, expected in zip(answers, identify(refit, probes.values()), strict=True):
        assert dict(found.candidates) == pytest.approx(dict(expected.candidates), abs=2e-3)
        assert found.threshold == pytest.approx(expected.threshold, abs=2e-3)


@pytest.mark.parametrize("name", ["fusion", "bands"])
def test_large_state_changes_only_with_its_version(name, tmp_path):
    stored = json.loads((FORMAT_2 / f"{name}.json").read_text())
    model = load(FORMAT_2 / f"{name}.safetensors", device="cpu")
    model.save(tmp_path / "model")
    # With a new version, write the summary again.
    assert header_of(tmp_path / "model")["fitted"]["by"] == stored["by"]
    found = state_summary(model)
    assert found == {name: pytest.approx(x, rel=1e-3) for name, x in stored["state"].items()}
