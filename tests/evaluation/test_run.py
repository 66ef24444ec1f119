import json
import os
import shutil
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_curve

from gaittorch import GEI, VIMGR, GaitError, align, evaluate, read_sequence
from gaittorch.evaluation import closed_set
from gaittorch.io import recordings
from gaittorch.ops import backends
from tests.helpers import save_frames

SIZE = (32, 22)
VIMGR_SETTINGS = {"n_subspaces": 30, "seed": 3, "size": SIZE}


@pytest.fixture(scope="module")
def result(small_tree, device):
    return evaluate(small_tree, method="vimgr", device=device, **VIMGR_SETTINGS)


@pytest.fixture
def side_view_tree(small_tree, tmp_path):
    return shutil.copytree(small_tree, tmp_path / "data", ignore=shutil.ignore_patterns("*045*"))


def test_scores_equal_fit_and_match(small_tree, result, device):
    paths = sorted(small_tree.glob("*/gallery*"))
    model = VIMGR(device=device, **VIMGR_SETTINGS)
    model.fit(
        map(read_sequence, paths), [p.parent.name for p in paths], [p.stem[-3:] for p in paths]
    )
    match = model.match(read_sequence(probe.path) for probe in result.probes)
    torch.testing.assert_close(result.scores, match.scores.cpu())
    assert [probe.gallery_view for probe in result.probes] == match.views
    assert len(result.probes) == 4 * 2 * 3


def test_rates_match_scikit_learn(side_view_tree):
    (side_view_tree / "person04/gallery1-view090.npy").unlink()
    result = evaluate(side_view_tree, method="gei", size=SIZE, gallery="gallery1*")
    is_genuine = np.array([[p.subject == name for name in result.classes] for p in result.probes])
    is_correct = np.array([probe.predicted == probe.subject for probe in result.probes])
    assert [probe.rank == 1 for probe in result.probes] == is_correct.tolist()
    assert [probe.rank is None for probe in result.probes] == [False] * 12 + [True] * 4
    assert (result.overall.probes, result.overall.impostors) == (12, 4)
    is_bag = np.array([probe.condition == "bag" for probe in result.probes])
    for rates, rows in ((result.overall, slice(None)), (result.conditions["bag"], is_bag)):
        fmr, hits, _ = roc_curve(is_genuine[rows].ravel(), result.scores.numpy()[rows].ravel())
        assert rates.eer == pytest.approx(np.interp(1, fmr + hits, fmr))
        assert rates.rank1 == pytest.approx(is_correct[rows].sum() / is_genuine[rows].sum())
        assert rates.rank1_ci[0] <= rates.rank1 <= rates.rank1_ci[1]


def test_condition_with_only_non_mated_probes_has_no_rates(side_view_tree):
    (side_view_tree / "impostor").mkdir()
    shutil.copy(
        side_view_tree / "person01/bag-view090.npy", side_view_tree / "impostor/visit-view090.npy"
    )
    report = json.loads(
        json.dumps(evaluate(side_view_tree, method="gei", size=SIZE).to_dict(), allow_nan=False)
    )
    visit = report["conditions"]["visit"]
    assert (visit["probes"], visit["impostors"], visit["rank1"]) == (0, 1, None)


def test_batch_size_does_not_change_results_or_progress(small_tree, result, device, monkeypatch):
    monkeypatch.setattr(closed_set, "PROBE_BATCH_SIZE", 5)
    calls = []
    batched = evaluate(
        small_tree,
        method="vimgr",
        device=device,
        progress=lambda *c: calls.append(c),
        **VIMGR_SETTINGS,
    )
    assert batched.probes == result.probes
    assert calls == [(done, 40) for done in range(1, 41)]


@pytest.mark.parametrize("chunk_bytes", [2**20, backends.CPU_CHUNK_BYTES])
def test_decoded_sequence_is_freed_before_next_read(tree, monkeypatch, chunk_bytes):
    """A small chunk has one sequence, and a default chunk has copies of several."""
    monkeypatch.setattr(backends, "CPU_CHUNK_BYTES", chunk_bytes)
    read, references, counts = recordings.read_sample, [], []

    def read_tracked(path):
        sequence = read(path)
        references.append(weakref.ref(sequence))
        counts.append(sum(reference() is not None for reference in references))
        return sequence

    monkeypatch.setattr(recordings, "read_sample", read_tracked)
    evaluate(tree, method="gei", gallery="gallery1*090", probes="bag*")
    assert len(counts) == 12
    assert max(counts) == 1


def test_unusable_sequences_are_skipped(side_view_tree):
    save_frames(side_view_tree / "person01/blank", torch.zeros(3, 40, 40, dtype=torch.bool))
    (side_view_tree / "person02/empty").mkdir()
    (side_view_tree / "person03/broken.npy").write_text("not an array")
    result = evaluate(side_view_tree, method="gei", size=SIZE)
    assert result.overall.probes == 12
    reasons = {path.name: reason for path, reason in result.skipped}
    assert reasons.keys() == {"blank", "empty", "broken.npy"}
    assert "blank" in reasons["blank"]


def test_unreadable_directory_is_skipped(side_view_tree, monkeypatch):
    locked = save_frames(
        side_view_tree / "person02/x-view090", np.load(side_view_tree / "person02/bag-view090.npy")
    )

    def list_directory(list_function, path):
        if str(path) == str(locked):
            raise PermissionError(13, "Permission denied")
        return list_function(path)

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, partial(list_directory, getattr(os, name)))
    assert evaluate(side_view_tree, method="gei", size=SIZE).skipped == [
        (locked, "Permission denied")
    ]


def test_next_sequence_replaces_unusable_gallery_sequence(side_view_tree):
    for sequence in side_view_tree.glob("*/gallery*"):
        sequence.unlink()
    (side_view_tree / "person01/a-view090").mkdir()
    result = evaluate(side_view_tree, method="gei", size=SIZE)
    assert (len(result.classes), result.overall.probes, len(result.skipped)) == (4, 8, 1)


def test_unusable_gallery_error_includes_reason(tmp_path):
    for sequence in ("a/1", "a/2", "b/1", "b/2"):
        save_frames(tmp_path / sequence, torch.ones(3, 40, 40, dtype=torch.bool))
    with pytest.raises(GaitError, match=r"no gallery walk is usable.*background is white"):
        evaluate(tmp_path)


def test_precomputed_geis_keep_their_size(side_view_tree, tmp_path):
    for sequence in side_view_tree.glob("*/*"):
        (tmp_path / "geis" / sequence.parent.name).mkdir(parents=True, exist_ok=True)
        gei = (align(read_sequence(sequence), size=(64, 64)).mean(0) * 255).byte().numpy()
        Image.fromarray(gei).save(tmp_path / "geis" / sequence.parent.name / f"{sequence.stem}.png")
    result = evaluate(tmp_path / "geis", method="gei", subjects="person0[123]", probes="normal*")
    paths = sorted(tmp_path.glob("geis/person0[123]/gallery*"))
    model = GEI().fit([read_sequence(path)[0] for path in paths], [p.parent.name for p in paths])
    expected = model.decision_function([read_sequence(probe.path)[0] for probe in result.probes])
    torch.testing.assert_close(result.scores, expected.cpu())
    assert result.settings["size"] == (64, 64)


def test_unaligned_size_mismatch_names_both_sequences(tree):
    with pytest.raises(
        GaitError, match=r"gallery2-view090 is \d+x\d+ but .*gallery1-view090 is \d+x\d+"
    ):
        evaluate(tree, align=False, gallery="g*090", probes="bag*090")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "x"}, "choose from fusion, bands, vimgr, iospm, gei"),
        ({"method": "gei", "ridge": 1}, "no setting ridge"),
    ],
)
def test_unknown_method_or_setting_raises(tree, options, message):
    with pytest.raises(GaitError, match=message):
        evaluate(tree, **options)
