"""Datasets whose recordings hold several tracklets."""

import json

import numpy as np
import pytest
import torch

from gaittorch import enroll, evaluate, prepare, sweep_folder
from gaittorch.datasets import GaitDataset
from gaittorch.video import reading
from tests.clips import concatenate_masks, render_masks, save_video
from tests.helpers import save_frames
from tests.video.helpers import encode

OPTIONS = {"method": "gei", "size": (32, 22)}


def make_round_trip(index):
    return concatenate_masks(render_masks(index), render_masks(index, leftward=True))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Each subject's first recording has two tracklets, and so has one other recording."""
    root = tmp_path_factory.mktemp("videos")
    for index, subject in enumerate(("ann", "bob", "cy")):
        save_video(root / subject / "a.1.mp4", make_round_trip(index))
    save_video(root / "ann/b.mkv", render_masks(0))
    save_video(root / "bob/b/clip.mp4", render_masks(1, leftward=True))
    save_frames(root / "cy/b", make_round_trip(2))
    (root / "ann/a.0.mp4").write_text("no video")
    return root


@pytest.fixture(scope="module")
def result(videos):
    return evaluate(videos, **OPTIONS)


def get_probe_rows(result):
    return [(p.subject, p.condition, p.track, p.start, p.end, p.rank) for p in result.probes]


def test_each_tracklet_is_a_sample_and_no_recording_is_in_both_splits(result, videos):
    assert [info.name for info in result.gallery] == ["a.1"] * 6
    assert [(p.subject, p.track, p.rank) for p in result.probes] == [
        *[("ann", 1, 1), ("bob", 1, 1)],
        *[("cy", 1, 1), ("cy", 2, 1)],
    ]
    assert result.probes[2].end < result.probes[3].start
    assert [skip.path for skip in result.skipped] == [videos / "ann/a.0.mp4"]


def test_workers_give_the_same_tracklets_and_scores(result, videos):
    parallel = evaluate(videos, workers=2, **OPTIONS)
    assert (get_probe_rows(parallel), parallel.skipped) == (get_probe_rows(result), result.skipped)
    torch.testing.assert_close(parallel.scores, result.scores)


def test_prepared_videos_give_the_same_scores_without_decoding(
    result, videos, tmp_path, monkeypatch
):
    file_count, skipped = prepare(videos, tmp_path)
    assert (file_count, skipped) == (6, result.skipped)
    monkeypatch.setattr(reading, "read_masks", None)
    prepared = evaluate(tmp_path, **OPTIONS)
    assert get_probe_rows(prepared) == get_probe_rows(result)
    assert torch.equal(prepared.scores, result.scores)
    assert evaluate(tmp_path, align=False, **OPTIONS).overall.rank1 == 1

    preloaded = GaitDataset(tmp_path, size=(32, 22))
    assert [w.place for w in preloaded.walks if w.name == "a.1"] == [
        w.place for w in result.gallery
    ]
    assert [preloaded[n][0].shape[1:] for n in range(len(preloaded))] == [(32, 22)] * 10
    sweep_result = sweep_folder(tmp_path, n_subspaces=3, subspace_dim=3, repeats=1, size=(32, 22))
    assert sweep_result.protocol["gallery_walks"] == 6

    damaged = tmp_path / "ann/b.passes"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert "cannot be read" in dict(evaluate(tmp_path, **OPTIONS).skipped)[damaged]


def test_dataset_yields_all_tracklets_if_preloaded_and_else_the_longest(videos):
    options = {"subjects": "cy", "select": lambda info: info.name == "b"}
    [(lazy, _)], preloaded = (
        GaitDataset(videos, **options),
        GaitDataset(videos, preload=True, **options),
    )
    assert len(preloaded) == 2
    assert len(lazy) == max(len(frames) for frames, _ in preloaded)


@pytest.fixture
def casia_b(tmp_path):
    """A dataset in CASIA-B's layout, in which every sequence holds two tracklets."""
    for index in range(2):
        for take, view in (("nm-01", "090"), ("nm-05", "072"), ("nm-01", "072")):
            directory = tmp_path / f"data/00{index}" / take
            directory.mkdir(parents=True, exist_ok=True)
            np.save(directory / f"{view}.npy", make_round_trip(index))
    return tmp_path / "data"


def test_enroll_does_not_split_a_standard_dataset_into_tracklets(casia_b, tmp_path):
    options = OPTIONS | {"gallery": "nm-01"}
    standard = enroll(casia_b, tmp_path / "standard.gait", **options)
    assert standard.added == [info.path for info in evaluate(casia_b, **options).gallery]
    layout = "{subject}/{condition}/{view}"
    custom = enroll(casia_b, tmp_path / "custom.gait", layout=layout, **options)
    assert len(custom.added + custom.repeated) == 2 * len(standard.added) == 8


def test_standard_dataset_or_protocol_is_not_split_into_tracklets(casia_b):
    custom_layout = OPTIONS | {"layout": "{subject}/{condition}/{view}"}
    assert len(evaluate(casia_b, **custom_layout).gallery) == 8
    for options in (OPTIONS, custom_layout | {"protocol": "casia-b"}):
        assert [info.place for info in evaluate(casia_b, **options).gallery] == [None] * 4


def test_videos_with_any_suffix_are_enrolled_and_prepared(tmp_path):
    names = {"ann/a.264": "h264", "bob/a.asf": "asf", "cy/a.dat": "mpegts", "di/a": "mp4"}
    for index, (name, container) in enumerate(names.items()):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True)
        encode(path, render_masks(index).numpy()[..., None] * np.uint8([255] * 3), format=container)
    enrollment = enroll(tmp_path / "data", tmp_path / "a.gait", **OPTIONS)
    assert (enrollment.model.classes_, enrollment.skipped) == (["ann", "bob", "cy", "di"], [])
    assert prepare(tmp_path / "data", tmp_path / "prepared") == (4, [])


def test_probe_in_grew_test_set_is_not_a_missing_subject(tmp_path):
    for index in range(2):
        for name in ("4XPn5Z01", "4XPn5Z02"):
            save_frames(
                tmp_path / f"data/test/gallery/0000{index}" / name, render_masks(index)[30:80]
            )
    (partition := tmp_path / "GREW.json").write_text(
        json.dumps({"TEST_SET": ["00000", "00001", "probe"]})
    )
    # The test configuration turns a GaitWarning into an error.
    assert evaluate(tmp_path / "data", partition=partition, **OPTIONS).classes == ["00000", "00001"]
