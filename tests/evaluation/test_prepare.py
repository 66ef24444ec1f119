import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gaittorch import GaitError, align, evaluate, read_sequence
from gaittorch.evaluation.prepare import STAGING_DIRECTORY, prepare
from gaittorch.io import recordings
from gaittorch.io.index import index_dataset
from tests.helpers import clean_walk, save_frames

SIZE = (32, 22)
FRAMES = clean_walk(frames=6).numpy()


def get_labels(directory, **options):
    tree = index_dataset(directory, **options)
    return tree.layout, [(w.subject, w.name, w.condition, w.view) for w in tree.walks]


def read_contents(directory):
    return {p.relative_to(directory): p.is_file() and p.read_bytes() for p in directory.rglob("*")}


def interrupt(done, total):
    if done == 4:
        raise KeyboardInterrupt


@pytest.fixture
def data_directory(tmp_path):
    for subject in "abc":
        for sequence in "12":
            save_frames(tmp_path / "data" / subject / sequence, FRAMES)
    return tmp_path / "data"


@pytest.mark.parametrize("options", [{}, {"size": (64, 44)}])
def test_prepared_dataset_gives_the_same_scores(tree, tmp_path, options, device):
    raw = shutil.copytree(tree, tmp_path / "raw", ignore=shutil.ignore_patterns("*045", "*2-*"))
    assert prepare(raw, tmp_path / "p", device=device, **options) == (16, [])
    before, after = (evaluate(data, method="gei", **options) for data in (raw, tmp_path / "p"))
    torch.testing.assert_close(after.scores, before.scores, atol=1e-4, rtol=0)
    assert after.conditions == before.conditions


def test_blank_and_repeated_frames_are_preserved(tmp_path):
    sequence = FRAMES[[0, 0, 0, 1, 2, 3, 4, 5]]
    sequence[4:6] = False
    save_frames(tmp_path / "data" / "a" / "1", sequence)
    prepare(tmp_path / "data", tmp_path / "p")
    (stored,) = (tmp_path / "p").glob("*/*")
    torch.testing.assert_close(
        align(read_sequence(stored)), align(sequence), atol=0.51 / 255, rtol=0
    )


@pytest.mark.parametrize(
    ("paths", "layout"),
    [
        (["001/nm-01/090", "001/bg-01/000", "002/002/nm-01/090"], None),
        (["fyc/00_1", "fyc/45_2"], None),
        (["Silhouette_000-00/00001", "Silhouette_015-01/00002"], None),
        (["Zoë [1]/walk 1.5", "Zoë [1]/walk 1.6", "007/day.2"], None),
        (["090/a/bag", "090/b/coat"], "{view}/{subject}/{condition}"),
    ],
)
def test_layout_is_preserved(tmp_path, paths, layout):
    for path in paths:
        save_frames(tmp_path / "data" / path, FRAMES)
    prepare(tmp_path / "data", tmp_path / "p", size=SIZE, layout=layout)
    assert get_labels(tmp_path / "p", pattern=layout) == get_labels(
        tmp_path / "data", pattern=layout
    )
    assert sum(map(bool, read_contents(tmp_path / "p").values())) == len(paths)


@pytest.mark.parametrize("sequence", ["001/nm-01/090/090", "00001/01/015/015", "a/walk1/side/side"])
def test_opengait_layout_is_preserved(tmp_path, sequence):
    source = tmp_path / "data" / f"{sequence}.pkl"
    source.parent.mkdir(parents=True)
    source.write_bytes(pickle.dumps(FRAMES.astype(np.uint8)))
    prepare(tmp_path / "data", tmp_path / "p", size=SIZE)
    assert get_labels(tmp_path / "p") == get_labels(tmp_path / "data")
    assert read_sequence(index_dataset(tmp_path / "p").walks[0].path).shape == (6, *SIZE)


def test_geis_are_copied_and_array_files_are_aligned(tmp_path):
    subject = tmp_path / "data" / "a"
    subject.mkdir(parents=True)
    Image.fromarray((255 * FRAMES.mean(0)).astype(np.uint8)).save(subject / "1.png")
    np.save(subject / "2.npy", FRAMES)
    prepare(tmp_path / "data", tmp_path / "p", size=SIZE)
    gei, sequence = sorted((tmp_path / "p" / "a").iterdir())
    assert gei.read_bytes() == (subject / "1.png").read_bytes()
    assert read_sequence(sequence).shape == (6, *SIZE)


def test_unusable_sequences_are_listed(data_directory, tmp_path):
    save_frames(data_directory / "b" / "3", 0 * FRAMES > 0)
    assert prepare(data_directory, tmp_path / "p", size=SIZE) == (
        6,
        [(data_directory / "b" / "3", "it is blank")],
    )
    with pytest.raises(GaitError, match=r"no walk is usable.*blank"):
        prepare(data_directory, tmp_path / "q", layout="{subject}/3")
    assert list((tmp_path / "q").iterdir()) == []


def test_interrupted_run_is_not_readable_and_resumes(data_directory, tmp_path, monkeypatch):
    out, read, opened_paths = tmp_path / "p", recordings.read_sample, []

    with pytest.raises(KeyboardInterrupt):
        prepare(data_directory, out, size=SIZE, progress=interrupt)
    with pytest.raises(GaitError, match="no image files"):
        index_dataset(out)
    with pytest.raises(GaitError, match="unfinished run with other settings"):
        prepare(data_directory, out)
    save_frames(out / STAGING_DIRECTORY / "c" / ".left by a kill", FRAMES)

    monkeypatch.setattr(
        recordings, "read_sample", lambda path: opened_paths.append(path) or read(path)
    )
    assert prepare(data_directory, out, size=SIZE).walks == 6
    assert sorted(opened_paths) == sorted(data_directory.glob("c/*"))
    prepare(data_directory, tmp_path / "whole", size=SIZE)
    assert read_contents(out) == read_contents(tmp_path / "whole")


@pytest.mark.parametrize("stage", ["storing", "publishing"])
def test_resumed_run_picks_up_changed_data(data_directory, tmp_path, monkeypatch, stage):
    out, rename = tmp_path / "p", Path.rename

    def rename_once(path, target):
        rename(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_once)
        with pytest.raises(KeyboardInterrupt):
            prepare(
                data_directory, out, size=SIZE, progress=interrupt if stage == "storing" else None
            )
    shutil.rmtree(data_directory / "a")
    save_frames(data_directory / "b" / "1", FRAMES[::-1])
    save_frames(data_directory / "b" / "2", 0 * FRAMES > 0)
    assert prepare(data_directory, out, size=SIZE).walks == 3
    prepare(data_directory, tmp_path / "afresh", size=SIZE)
    assert read_contents(out) == read_contents(tmp_path / "afresh")


def test_file_added_between_runs_is_not_overwritten(data_directory, tmp_path):
    out = tmp_path / "p"
    with pytest.raises(KeyboardInterrupt):
        prepare(data_directory, out, size=SIZE, progress=interrupt)
    (out / "a").write_text("notes")
    with pytest.raises(GaitError, match="in the way"):
        prepare(data_directory, out, size=SIZE)
    (out / "a").rename(out / "notes")
    assert prepare(data_directory, out, size=SIZE).walks == 6
    assert (out / "notes").read_text() == "notes"


def test_output_is_private(data_directory, tmp_path):
    np.save(data_directory / "a" / "gei.npy", FRAMES.mean(0))
    out = tmp_path / "p"
    assert prepare(data_directory, out, size=SIZE).walks == 7
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [out, *out.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_write_error_raises_and_leaves_no_partial_file(data_directory, tmp_path, monkeypatch):
    def write_partially(path, frames):
        path.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez_compressed", write_partially)
    with pytest.raises(OSError, match="no space"):
        prepare(data_directory, tmp_path / "p")
    assert b"half" not in read_contents(tmp_path / "p").values()


def test_existing_files_are_not_overwritten(data_directory, tmp_path):
    prepare(data_directory, tmp_path / "p", size=SIZE)
    before = read_contents(tmp_path)
    for out, message in ((tmp_path / "p", "not empty"), (data_directory / "p", "part of the data")):
        with pytest.raises(GaitError, match=message):
            prepare(data_directory, out)
    assert read_contents(tmp_path) == before
    np.save(data_directory / "a" / "1.npy", FRAMES)
    with pytest.raises(GaitError, match="would be stored as one file"):
        prepare(data_directory, tmp_path / "q")
