import errno
import json
import os
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from gaittorch import GEI
from gaittorch.video import annotation
from tests.clips import concatenate_masks, render_masks, save_video
from tests.video.helpers import encode, render_crossing, to_images


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "staff.gait"
    sequences = [render_masks(n, leftward) for n in range(6) for leftward in (False, True)]
    GEI(size=(64, 44)).fit(sequences, list("aabbccddeeff")).save(path)
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A valid tracklet, an upside-down one, and a moving rectangle."""
    box = torch.zeros_like(render_masks(0)[:30])
    for time, frame in enumerate(box):
        frame[30:60, 5 + 2 * time :][:, :80] = True
    masks = concatenate_masks(render_masks(0), render_masks(1)[40:70].flip(1), box)
    return save_video(tmp_path_factory.mktemp("clip") / "clip.mp4", masks)


@pytest.fixture
def empty(tmp_path):
    return save_video(tmp_path / "empty.mp4", torch.zeros_like(render_masks(0)[:10]))


def test_identify_fails_only_for_a_video_without_usable_tracklets(cli, model, clip, empty):
    result = cli("identify", model, clip, "--json")
    valid, low_quality = json.loads(result.out)
    assert (result.status, valid["match"], low_quality["match"]) == (0, "a", None)
    assert ("error" in valid, "upside down" in low_quality["error"]) == (False, True)
    result = cli("identify", model, clip, empty, "--json")
    assert result.status == 1
    assert [entry["walk"] for entry in json.loads(result.out)] == [str(clip)] * 2 + [str(empty)]


def test_verify_reports_the_tracklet_that_it_used(cli, model, tmp_path):
    result = cli("verify", model, "c", save_video(tmp_path / "c.mp4", render_masks(2)), "--json")
    verification = json.loads(result.out)
    assert (result.status, verification["track"]) == (0, 1)
    assert 0 < verification["start"] < verification["end"] < len(render_masks(2)) / 25


def test_identify_on_a_dataset_directory_suggests_one_file(cli, model, tmp_path):
    video = tmp_path / "ann/in.mp4"
    video.parent.mkdir()
    video.touch()
    result = cli("identify", model, tmp_path)
    assert (result.status, result.out) == (1, "")
    assert result.err.endswith(f"is not one walk; give each walk, like {video}\n")


def test_annotate_does_not_overwrite_the_model(cli, model, clip):
    result = cli("identify", model, clip, "--annotate", model)
    assert (result.status, "one of the inputs" in result.err) == (1, True)


def test_inspect_reports_each_tracklet_with_its_status(cli, clip, empty, tmp_path):
    result = cli("inspect", clip, "--out", tmp_path / "clip.png")
    assert (result.status, result.err) == (0, "")
    valid, low_quality, dropped = result.out.splitlines()
    assert [line.partition(":")[0] for line in (valid, low_quality, dropped)] == [
        "Fit",
        "Not fit",
        "Dropped",
    ]
    assert "not shaped like a person" in dropped
    result = cli("inspect", empty, "--out", tmp_path / "empty.png")
    assert (result.status, "no usable tracklet" in result.err) == (1, True)
    full_height, empty_height = (
        Image.open(tmp_path / name).height for name in ("clip.png", "empty.png")
    )
    assert full_height > 4 * empty_height


def test_demo_rejects_a_video_directory_inside_its_output(cli, tmp_path):
    result = cli("demo", "--out", tmp_path / "data", "--videos", tmp_path / "data/videos")
    assert (result.status, "separate directories" in result.err, list(tmp_path.iterdir())) == (
        1,
        True,
        [],
    )


def test_inspect_reports_camera_motion(cli, tmp_path):
    path = encode(tmp_path / "pan.mp4", to_images(render_crossing(pan=3)[0][:80]))
    result = cli("inspect", path, "--out", tmp_path / "pan.png")
    assert (result.status, "the camera moves" in result.err) == (1, True)
    assert (tmp_path / "pan.png").exists()


@pytest.mark.parametrize("command", ["inspect", "identify"])
def test_wrong_frame_rate_is_reported_with_the_duration(cli, model, tmp_path, command):
    frames = render_masks(0)[:100].numpy()[..., None] * np.uint8([255] * 3)
    path = encode(tmp_path / "fast.avi", frames, "mpeg4", rate=1000)
    arguments = (path, "--out", tmp_path / "a.png") if command == "inspect" else (model, path)
    result = cli(command, *arguments)
    assert result.status == 1
    assert "declares 1000 frames per second and a duration of 0.10 s" in result.err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot handle SIGTERM")
def test_sigterm_during_annotation_leaves_no_file(cli, model, clip, tmp_path, monkeypatch):
    def terminate_once_file_exists(*_):
        if list(tmp_path.glob(".*/seen.mp4")):
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(annotation, "_draw_label", terminate_once_file_exists)
    result = cli("identify", model, clip, "--annotate", tmp_path / "seen.mp4")
    assert (result.status, list(tmp_path.iterdir())) == (128 + signal.SIGTERM, [])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("command", ["identify", "prepare"])
def test_write_failure_names_the_output_path(cli, model, clip, tmp_path, command):
    resource = pytest.importorskip("resource")
    save_video(tmp_path / "data/ann/a.mp4", render_masks(0))
    output_path = tmp_path / "output.mp4"
    inputs = (model, clip, "--annotate") if command == "identify" else (tmp_path / "data", "--out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # writes fail as on a full disk
    try:
        result = cli(command, *inputs, output_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert f"{os.strerror(errno.EFBIG)}: '{output_path}" in line
    assert not list(tmp_path.rglob("*.part"))
