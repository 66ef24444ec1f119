import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from gaittorch import EmbeddingRecognizer, GaitError, GaitWarning, identify, load
from gaittorch.io import archive
from gaittorch.io.frames import read_sample
from gaittorch.models.registry import METHODS
from gaittorch.recognition import enroll, info
from tests.gallery.helpers import write_people
from tests.helpers import Entropy, save_frames

quickly = partial(enroll, method="gei")


def assert_alike(first, second, probes, tolerance=1e-6):
    first, second = load(first), load(second)
    assert (first.classes_, first.views_) == (second.classes_, second.views_)
    scores = (model.decision_function(probes) for model in (first, second))
    torch.testing.assert_close(*scores, rtol=0, atol=tolerance)
    for found, expected in zip(first.calibration_, second.calibration_, strict=True):
        assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_edits_without_frames_equal_fresh_enrollment(method, tree, path, device):
    run = partial(enroll, method=method, size=(32, 22), device=device)
    run = partial(run, dense=True) if method == "iospm" else run
    run(tree, path, gallery="gallery1*", subjects="person0[123]")
    enroll(tree, path, gallery="gallery1*", subjects="person04", add=True, device=device)
    enroll(out=path, remove="person02", device=device)
    enroll(tree, path, gallery="gallery2*", subjects="person0[134]", add=True, device=device)
    run(tree, path.with_name("fresh"), gallery="gallery*", subjects="person0[134]")
    probes = list(map(read_sample, tree.glob("*/normal-view090")))
    assert_alike(path, path.with_name("fresh"), probes, 1e-3 if method == "iospm" else 1e-5)
    assert info(path).holds_silhouettes == (method == "iospm")


def test_edit_recalibrates_for_files_own_rates(crowd, path):
    quickly(crowd, path, subjects="p00*", fpir=0.2, fmr=0.1)
    done = enroll(crowd, path, subjects="p01*", add=True, remove=["p003", "p004"])
    assert (len(done.added), done.removed) == (6, ["p003", "p004"])
    quickly(crowd, path.with_name("fresh"), subjects=["p00[!34]", "p01*"], fpir=0.2, fmr=0.1)
    assert_alike(path, path.with_name("fresh"), list(map(read_sample, crowd.glob("*/walk0.png"))))
    assert [bar.rate for bar in enroll(out=path, fmr=0.02).model.calibration_] == [0.2, 0.02]


def test_nothing_of_removed_subject_is_left(crowd, path):
    model = quickly(crowd, path).model
    traces = [b"p007"]
    store = model.gallery_.store
    for gei in store.templates.geis[store.subjects.codes == 7, 10:14].cpu():
        traces += [x.numpy().tobytes() for x in (gei.mul(255).round().byte(), gei.double())]
    assert all(trace in path.read_bytes() for trace in traces)
    enroll(out=path, remove="p007")
    assert list(path.parent.iterdir()) == [path]
    assert not any(trace in path.read_bytes() for trace in traces)


def test_gallery_may_start_and_end_with_one_subject(crowd, path):
    enroll(crowd, path, subjects="p000")
    enroll(crowd, path, subjects="p001", add=True)
    assert enroll(out=path, remove="p000").model.classes_ == ["p001"]
    with pytest.raises(GaitError, match="delete the file"):
        enroll(out=path, remove="p001")


def test_sequence_is_enrolled_once(crowd, path):
    quickly(crowd, path, gallery="walk[01]")
    done = enroll(crowd, path, add=True)
    assert (len(done.added), len(done.repeated)) == (12, 24)
    assert set(info(path).people.values()) == {3}


def test_new_sequences_are_aligned_to_gallery_of_geis(crowd, tree, path):
    quickly(crowd, path)
    done = enroll(tree, path, add=True, layout="{subject}/{walk}-view090", gallery="normal*")
    assert (done.model.size_, len(done.model.classes_)) == ((32, 22), 16)


def test_name_is_one_subject_however_it_is_stored(crowd, path, tmp_path):
    for folder, name, source in [("a", "Zoe\u0308", "p000"), ("b", "Zo\xeb", "p001")]:
        shutil.copytree(crowd / source, tmp_path / folder / name)
    shutil.copytree(crowd / "p002", tmp_path / "a/007")
    quickly(tmp_path / "a", path)
    enroll(tmp_path / "b", path, add=True)
    assert info(path).people == {"007": 3, "Zoe\u0308": 6}
    assert enroll(out=path, remove="Zo\xeb").model.classes_ == ["007"]


def test_unusable_sequences_are_listed_and_progress_ends(crowd, path, tmp_path):
    copy = shutil.copytree(crowd, tmp_path / "copy")
    (copy / "p000/walk0.png").write_bytes(b"")
    steps = []
    done = quickly(copy, path, progress=lambda *step: steps.append(step))
    assert [skip.path for skip in done.skipped] == [copy / "p000/walk0.png"]
    assert (len(done.added), steps[-1]) == (35, (36, 36))
    with pytest.raises(GaitError, match=r"no walk is usable, such as .*walk0.png: the file"):
        enroll(copy, path, add=True, subjects="p000", gallery="walk0")


@pytest.mark.filterwarnings("ignore:.*no whole gait cycle")
def test_sequences_of_low_quality_are_left_out_with_reason(walkers, path, tmp_path):
    walk, box = walkers.gallery[0], torch.zeros(40, 60, 140, dtype=torch.bool)
    for time, frame in enumerate(box):
        frame[10:50, 10 + 2 * time : 26 + 2 * time] = True
    for name, frames in {"good": walk, "glimpse": walk[:2], "box": box}.items():
        save_frames(tmp_path / "data/ann" / name, frames)
    done = enroll(tmp_path / "data", path, size=(32, 22))
    assert [added.name for added in done.added] == ["good"]
    reasons = {skip.path.name: skip.reason for skip in done.skipped}
    assert "only 2 frames" in reasons["glimpse"]
    assert "plain shape" in reasons["box"]
    with pytest.raises(GaitError, match=r"no walk is usable, such as .*glimpse: it has only 2"):
        enroll(tmp_path / "data", path, add=True, gallery="glimpse")


def test_model_never_replaces_file_of_data(crowd):
    before = (crowd / "p000/walk0.png").read_bytes()
    with pytest.raises(GaitError, match="of the data"):
        enroll(crowd, crowd / "p000/walk0.png", overwrite=True)
    assert (crowd / "p000/walk0.png").read_bytes() == before


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("crowd", {}, "exists; set add"),
        ("crowd", {"add": True, "overwrite": True}, "choose one"),
        ("crowd", {"remove": "p000"}, "omit data"),
        ("crowd", {"add": True, "method": "vimgr"}, "has method=gei"),
        ("crowd", {"add": True, "size": (64, 44)}, "has size=None"),
        ("crowd", {"add": True, "ridge": 1}, "no setting ridge"),
        ("crowd", {"add": True, "gallery": "none"}, "no usable sequence matches"),
        ("crowd", {"overwrite": True, "fpir": 5}, "fpir must be"),
        ("tree", {"add": True}, "has a view, but the others none"),
        (None, {"add": True}, "need data"),
        (None, {"remove": ["p000", "p0001"]}, "nobody named 'p0001'.*did you mean"),
    ],
)
def test_refusal_says_why_and_loses_nothing(crowd, tree, path, source, options, cause):
    quickly(crowd, path, subjects="p00[01]")
    before = path.read_bytes()
    with pytest.raises(GaitError, match=cause):
        enroll({"crowd": crowd, "tree": tree}.get(source), path, **options)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_overwrite_starts_afresh_and_add_needs_file(crowd, path):
    with pytest.raises(GaitError, match="no such file"):
        enroll(crowd, path, add=True)
    quickly(crowd, path, subjects="p00[01]")
    assert quickly(crowd, path, subjects="p01*", overwrite=True).model.classes_ == ["p010", "p011"]


def test_full_disk_leaves_old_file(crowd, path, monkeypatch):
    def half_written(_, draft, __):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    quickly(crowd, path, subjects="p00*")
    before = path.read_bytes()
    monkeypatch.setattr(archive, "save_file", half_written)
    with pytest.raises(OSError, match="No space"):
        enroll(crowd, path, add=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_killed_edit_leaves_old_file_and_next_clears_up(crowd, path):
    quickly(crowd, path, subjects="p00*")
    before = path.read_bytes()
    script = (
        "import os, sys; from gaittorch import enroll\n"
        "os.fsync = lambda _: os._exit(9)\n"  # the draft is written, and no clean-up runs
        "enroll(sys.argv[1], sys.argv[2], add=True, device='cpu')"
    )
    assert subprocess.run([sys.executable, "-c", script, crowd, path]).returncode == 9
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) > 1
    assert len(enroll(out=path, remove="p000").model.classes_) == 9
    assert list(path.parent.iterdir()) == [path]


def test_edits_at_once_lose_nobody(crowd, path):
    quickly(crowd, path, subjects="p00[01]")
    start = threading.Barrier(4)

    def add(number):
        start.wait()
        enroll(crowd, path, subjects=f"p00{number}", add=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(2, 6)))
    assert list(info(path).people) == [f"p00{number}" for number in range(6)]


def test_impostors_calibrate_gallery_and_are_not_stored(crowd, path, tmp_path):
    visitors = write_people(tmp_path / "visitors", 24, 1, seed=9)
    for directory in visitors.iterdir():
        directory.rename(visitors / f"visitor-{directory.name}")
    quickly(crowd, path)
    size, old_scores = path.stat().st_size, load(path).get_normalizer().impostor_scores
    enroll(out=path, impostors=visitors)
    threshold = info(path).calibration.identify
    assert (threshold.from_impostors, threshold.trials) == (True, 24)
    assert path.stat().st_size <= size + 100
    assert b"visitor" not in path.read_bytes()
    scores = [x.candidates[0].score for x in identify(path, sorted(visitors.glob("*/*.png")))]
    stored_scores = load(path).get_normalizer().impostor_scores
    assert stored_scores.tolist() == pytest.approx(sorted(scores), abs=1e-4)
    assert len(old_scores) == 36
    assert sum(score > threshold.score for score in scores) <= 2
    with pytest.warns(GaitWarning, match="give impostors again"):
        enroll(out=path, remove="p000")


def test_invalid_impostors_raise_and_keep_file(crowd, path, tmp_path):
    quickly(crowd, path, subjects="p00*")
    before = path.read_bytes()
    shutil.copytree(crowd / "p011", tmp_path / "few/p011")
    for directory, cause in [(crowd, "'p000', who is enrolled"), (tmp_path / "few", "at least 10")]:
        with pytest.raises(GaitError, match=cause):
            enroll(out=path, impostors=directory)
    assert path.read_bytes() == before


def test_subject_is_removed_without_custom_encoder(crowd, path):
    method = EmbeddingRecognizer(Entropy())
    enroll(crowd, path, method=method)
    assert enroll(out=path, remove="p007").removed == ["p007"]
    assert b"p007" not in path.read_bytes()
    enroll(crowd, path.with_name("fresh"), method=method, subjects=["p00[!7]", "p01*"])
    probes = list(map(read_sample, crowd.glob("*/walk0.png")))
    actual, expected = (load(x, method=method) for x in (path, path.with_name("fresh")))
    assert torch.equal(actual.decision_function(probes), expected.decision_function(probes))
