"""Files that commit f548ee8 wrote, through `make.py`, still load with all their contents."""

import io
import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gaittorch
from gaittorch import GaitError, GaitWarning

DIRECTORY = Path(__file__).parent
WEIGHTS = DIRECTORY / "network.safetensors"
OVERLAPPING, STANDING, TOO_SHORT, NOT_A_PERSON, AT_EDGE = range(1, 6)  # in rejections.passes


def read_tracklets(name):
    """Return the index, and the first tracklet's frames as `.npy` bytes, without gaittorch."""
    with ZipFile(DIRECTORY / f"{name}.passes") as archive:
        return json.loads(archive.read("passes.json")), archive.read("0.npy")


def write_tracklets(directory, entries, frames):
    """Write a variant of a released file. All its valid tracklets have the same frames."""
    with ZipFile(directory / "variant.passes", "w") as archive:
        archive.writestr("passes.json", json.dumps(entries))
        for index, entry in enumerate(entries):
            if entry["dropped"] is None:
                archive.writestr(f"{index}.npy", frames)
    return directory / "variant.passes"


@pytest.fixture(scope="module")
def model(walkers):
    return gaittorch.GaitFusion(size=(64, 44), device="cpu").fit(walkers.gallery[:4], "aabb")


def assert_first_tracklet_is_loaded(model, name):
    (entry, *_), frames = read_tracklets(name)
    frames = np.load(io.BytesIO(frames))
    [result] = gaittorch.identify(model, DIRECTORY / f"{name}.passes")
    [expected] = gaittorch.identify(model, model.template(frames))
    assert (result.track, result.start, result.end) == (1, entry["start"], entry["end"])
    assert (result.error, result.quality.usable_frames) == (None, len(frames))
    assert dict(result.candidates) == pytest.approx(dict(expected.candidates))


def test_tracklet_of_a_color_video_is_loaded(model):
    assert_first_tracklet_is_loaded(model, "color")


def test_rejected_tracklets_are_omitted_and_only_an_overlap_warns(model):
    with pytest.warns(GaitWarning, match=r"track 2, 4\.0 to 7\.0 s.*overlap") as warnings:
        assert_first_tracklet_is_loaded(model, "rejections")
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("index", "keyword"),
    [
        (OVERLAPPING, "overlap"),
        (STANDING, "stand|stationary"),
        (TOO_SHORT, "short"),
        (NOT_A_PERSON, "shape"),
        (AT_EDGE, "edge"),
    ],
)
def test_rejection_reason_is_reported(model, tmp_path, index, keyword):
    entries, frames = read_tracklets("rejections")
    [result] = gaittorch.identify(model, write_tracklets(tmp_path, [entries[index]], frames))
    assert any(word in result.error for word in keyword.split("|"))


@pytest.mark.parametrize("index", [OVERLAPPING, STANDING, TOO_SHORT, NOT_A_PERSON, AT_EDGE])
def test_rejection_reason_decides_whether_there_is_a_second_subject(model, tmp_path, index):
    entries, frames = read_tracklets("rejections")
    concurrent = entries[0] | {"track": 2, "dropped": entries[index]["dropped"]}
    path = write_tracklets(tmp_path, [entries[0], concurrent], frames)
    if index in (OVERLAPPING, STANDING):
        with pytest.raises(GaitError, match="more than one"):
            gaittorch.verify(model, "a", path)
    else:
        assert gaittorch.verify(model, "a", path).error is None


def test_stored_colors_tell_two_subjects_apart(model, tmp_path):
    [entry], frames = read_tracklets("color")
    later = entry | {"track": 2, "start": 10, "end": 12.8}
    path = write_tracklets(tmp_path, [entry, later], frames)
    assert gaittorch.verify(model, "a", path).error is None
    later["colours"] = (1 - np.array(entry["colours"])).tolist()
    with pytest.raises(GaitError, match="more than one"):
        gaittorch.verify(model, "a", write_tracklets(tmp_path, [entry, later], frames))


def test_weights_give_the_released_embedding(walkers):
    frames = (torch.arange(4 * 64 * 44).view(1, 4, 64, 44) % 97) / 96
    with torch.no_grad():
        embedding = gaittorch.nn.GaitNet(WEIGHTS)(frames)
    np.testing.assert_allclose(embedding, np.load(DIRECTORY / "embedding.npy"), atol=1e-4)
    model = gaittorch.GaitFusion(weights=WEIGHTS, size=(64, 44)).fit(walkers.gallery[:4], "aabb")
    assert model.predict(walkers.gallery[:4]) == list("aabb")


def test_checkpoint_resumes_to_the_released_weights(tmp_path):
    shutil.copy(DIRECTORY / "network.safetensors.checkpoint", tmp_path)
    options = {"people": 2, "held_out": 0, "width": 1, "steps": 4, "learning_rate": 0.05}
    result = gaittorch.train(
        tmp_path / WEIGHTS.name, **options, mixed_precision=False, device="cpu"
    )
    assert result.resumed_at == 2
    assert [validation.step for validation in result.history] == [0, 1, 2, 3, 4]
    torch.testing.assert_close(load_file(result.out), load_file(WEIGHTS), atol=5e-3, rtol=0)
