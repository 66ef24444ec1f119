import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from gaittorch import GaitError, GaitFusion, GaitWarning, defaults, train
from gaittorch.models.gait_fusion.weights import load_network
from gaittorch.training import checkpoint, run, trainer
from gaittorch.training.data import SHAPE, FeatureDataset
from gaittorch.training.trainer import compute_validation_rank1
from tests.evaluation.test_distributed import LOOPBACK

pytestmark = pytest.mark.filterwarnings("ignore:rank-1 on the held-out")
SMALL_SETTINGS = {"width": 2, "batch": 2, "steps": 5, "device": "cpu"}
CPU = torch.device("cpu")


def make_interrupter(step):
    def report_progress(stage, done, _):
        if (stage, done) == ("Steps", step):
            raise KeyboardInterrupt

    return report_progress


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run, "VALIDATION_COUNT", 3)
    return tmp_path / "net.safetensors"


@pytest.fixture
def geis(tmp_path):
    """Six subjects, with one to six GEIs each."""
    rng = np.random.default_rng(0)
    for subject in range(1, 7):
        (directory := tmp_path / "geis" / f"p{subject}").mkdir(parents=True)
        for index in range(subject):
            image = np.zeros((64, 44), np.uint8)
            image[2:62, 20 - subject : 24 + subject] = rng.integers(99, 256, (60, 1))
            Image.fromarray(image).save(directory / f"walk{index}.png")
    return tmp_path / "geis"


@pytest.mark.slow
def test_training_improves_held_out_rank1(out, device, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 1000)
    state, validations = torch.get_rng_state(), []
    settings = {"people": 256, "held_out": 48, "width": 8, "batch": 16, "steps": 150}
    result = train(out, **settings, learning_rate=0.01, device=device, report=validations.append)
    assert validations == result.history
    assert [validation.step for validation in validations] == [0, 50, 100, 150]
    assert validations[-1].rank1 > validations[0].rank1 + 0.05
    assert validations[-1].loss < validations[1].loss
    assert load_network(out).width == 8
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("mixed", [False, True])
def test_resumed_run_matches_uninterrupted_run(out, mixed):
    settings = SMALL_SETTINGS | {"people": 5, "mixed_precision": mixed}
    uninterrupted = train(out, **settings)
    weights = out.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        train(out, **settings, progress=make_interrupter(3))
    assert out.read_bytes() == weights
    out.unlink()
    for name, value in {"seed": 1, "steps": 6, "people": 6, "learning_rate": 0.5}.items():
        with pytest.raises(GaitError, match=f"unfinished run with {name}: .*, not {value};"):
            train(out, **settings | {name: value}, progress=lambda *_: pytest.fail("rendered"))
    resumed = train(out, **settings)
    assert (resumed.resumed_at, resumed.history) == (3, uninterrupted.history)
    assert out.read_bytes() == weights
    assert list(out.parent.iterdir()) == [out]


def test_checkpoint_is_rejected_after_data_changes(out, geis):
    with pytest.raises(KeyboardInterrupt):
        train(out, geis, **SMALL_SETTINGS, progress=make_interrupter(1))
    moved = shutil.copytree(geis, geis.with_name("moved"))
    shutil.copy(geis / "p2/walk0.png", geis / "p2/walk1.png")
    with pytest.raises(GaitError, match="unfinished run with data"):
        train(out, geis, **SMALL_SETTINGS)
    assert train(out, moved, **SMALL_SETTINGS).resumed_at == 1


def test_default_width_is_that_of_the_shipped_network():
    assert load_network().width == defaults.TRAINING_WIDTH


def overwrite_block_with_zeros(path):
    contents = path.read_bytes()
    path.write_bytes(contents[:-8192] + bytes(4096) + contents[-4096:])


@pytest.mark.parametrize(
    "corrupt",
    [
        overwrite_block_with_zeros,
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(re.sub(rb'(step\\": ?)1', rb"\g<1>2", path.read_bytes())),
    ],
    ids=["tensor data", "truncated", "step number"],
)
def test_corrupted_checkpoint_is_rejected(out, geis, corrupt):
    with pytest.raises(KeyboardInterrupt):
        train(out, geis, **SMALL_SETTINGS, progress=make_interrupter(1))
    corrupt(out.with_name(out.name + ".checkpoint"))
    with pytest.raises(GaitError, match=r"\.checkpoint\b.*(damaged|corrupted).* restart training"):
        train(out, geis, **SMALL_SETTINGS)
    assert not out.exists()


def test_checkpoint_is_tied_to_the_recipe_and_not_to_the_release(out, geis, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train(out, geis, **SMALL_SETTINGS, progress=make_interrupter(1))
    monkeypatch.setattr("gaittorch.__version__", "99.0")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "RECIPE_VERSION", 99)
        with pytest.raises(GaitError, match="expected 99"):
            train(out, geis, **SMALL_SETTINGS)
    assert train(out, geis, **SMALL_SETTINGS).resumed_at == 1


def test_corrupted_weights_are_rejected(out, geis):
    train(out, geis, **SMALL_SETTINGS | {"steps": 1})
    overwrite_block_with_zeros(out)
    with pytest.raises(GaitError, match=r"net\.safetensors is corrupted"):
        GaitFusion(weights=out)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_weights_derived_from_a_dataset_are_owner_only(out, geis):
    settings = SMALL_SETTINGS | {"steps": 1, "held_out": 0}
    out.with_name("reference").touch()
    train(out, people=2, **settings)
    assert out.stat().st_mode == out.with_name("reference").stat().st_mode
    train(out, geis, **settings)
    fine_tuned = train(out.with_stem("tuned"), start=out, people=2, **settings).out
    assert out.stat().st_mode & 0o777 == fine_tuned.stat().st_mode & 0o777 == 0o600


def test_held_out_subjects_do_not_affect_weights(out, geis):
    (geis / "p6/broken.png").write_bytes(b"not an image")
    result, weights = train(out, geis, **SMALL_SETTINGS), out.read_bytes()
    assert [skip.path.name for skip in result.skipped] == ["broken.png"]
    assert (result.settings["people"], len(result.held_out)) == (4, 2)
    assert "p1" not in result.held_out
    for subject in result.held_out:
        shutil.copy(geis / "p1/walk0.png", geis / subject / "walk0.png")
    train(out, geis, **SMALL_SETTINGS)
    assert out.read_bytes() == weights


def test_fine_tuning_starts_from_weights_with_lower_learning_rate(out, tree, monkeypatch):
    first = train(out, people=2, **SMALL_SETTINGS)
    monkeypatch.setattr(run, "PRETRAINED_PATH", out)
    monkeypatch.setattr(defaults, "MIN_TRAINING_STEPS", 1)
    monkeypatch.setattr(defaults, "FINE_TUNING_EPOCHS", 2)
    tuned = train(out.with_stem("tuned"), tree, start="shipped", device="cpu")
    assert tuned.settings["learning_rate"] < first.settings["learning_rate"]
    assert [tuned.settings[key] for key in ("walks", "batch", "steps")] == [20, 2, 5]
    before, after = (load_file(path)["trunk.0.weight"] for path in (out, tuned.out))
    assert 0 < (after - before).abs().max() < 0.005
    with pytest.raises(GaitError, match="width of 2"):
        train(tuned.out, tree, start=out, width=4)
    with pytest.raises(GaitError, match="one of the inputs"):
        train(out, tree, start="shipped")


def test_decrease_in_rank1_warns(out, monkeypatch):
    rates = iter([0.9, 0.5])
    monkeypatch.setattr(
        "gaittorch.training.trainer.compute_validation_rank1", lambda *_: next(rates)
    )
    with pytest.warns(GaitWarning, match="fell from 90.0% to 50.0%"):
        train(out, people=2, **SMALL_SETTINGS | {"steps": 1})


def test_divergence_writes_no_weights(out, monkeypatch):
    monkeypatch.setattr(trainer, "compute_contrastive_loss", lambda x, _: x.sum() * torch.nan)
    with pytest.raises(GaitError, match="diverged by step 1"):
        train(out, people=2, **SMALL_SETTINGS)
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize("suffix", ["", ".checkpoint"])
def test_unrelated_file_is_not_replaced(out, suffix):
    (other := out.with_name(out.name + suffix)).write_text("notes")
    with pytest.raises(GaitError, match="not a"):
        train(out, people=2, **SMALL_SETTINGS)
    assert other.read_text() == "notes"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"people": 1}, "people must be"),
        ({"people": 4 * 10**9}, "GB of memory"),
        ({"steps": 0}, "steps must be"),
        ({"batch": 1}, "batch must be"),
        ({"held_out": 1}, "held_out must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"start": "absent.safetensors"}, "no such file"),
        ({"subjects": "p1"}, "require data"),
        ({"data": True, "people": 9}, "subjects to render"),
        ({"data": True, "subjects": "p[1-4]"}, "needs 4 subjects .* has 3"),
        ({"data": True, "subjects": "p[12]", "held_out": 0}, "needs 2 subjects .* has 1"),
    ],
)
def test_invalid_setting_is_rejected(out, geis, settings, message):
    with pytest.raises(GaitError, match=message):
        train(out, **SMALL_SETTINGS | settings | {"data": geis if "data" in settings else None})


def test_data_without_usable_sequence_is_rejected(out, geis):
    for file in geis.glob("*/*"):
        Image.new("L", (44, 64)).save(file)
    with pytest.raises(GaitError, match=r"no walk is usable, such as .*walk0\.png"):
        train(out, geis, **SMALL_SETTINGS)


def test_sampled_rows_belong_to_subject_and_repeat_only_if_too_few():
    labels = np.array([2, 0, 2, 1, 2, 1, 2, 2, 2])
    pool, rng = (
        FeatureDataset.from_labels(np.empty((9, *SHAPE), np.int8), labels),
        np.random.default_rng(0),
    )
    draws = np.stack([pool.take(np.array([2, 0, 1])).sample_rows(4, rng) for _ in range(20)])
    assert (labels[draws] == np.array([[2], [0], [1]])).all()
    assert {tuple(len(set(rows)) for rows in draw) for draw in draws} == {(4, 1, 2)}
    assert set(draws.ravel()) == set(range(9))


def test_validation_excludes_gallery_sequence_from_probes():
    features, rng = np.zeros((4, *SHAPE), np.int8), np.random.default_rng(0)
    features[[0, 1, 2, 3], 0, 0, [0, 1, 2, 3]] = 127  # orthogonal sequences, so all scores tie
    assert (
        compute_validation_rank1(
            torch.nn.Flatten(),
            FeatureDataset.from_labels(features, np.array([0, 0, 1, 1])),
            rng,
            CPU,
        )
        == 0.5
    )
    features[1], features[3] = features[0], features[2]
    assert (
        compute_validation_rank1(
            torch.nn.Flatten(),
            FeatureDataset.from_labels(features, np.array([0, 0, 1, 1])),
            rng,
            CPU,
        )
        == 1
    )


@pytest.mark.slow
def test_two_processes_train_one_network(tmp_path, geis):
    command = [sys.executable, "-m", "tests.training.two_processes", tmp_path, geis]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=240)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first.pop("pool") != second.pop("pool")
    assert first == second
    assert (first["resumed"], first["tree"]["settings"]["people"]) == (2, 4)
    resumed, _, uninterrupted = sorted((tmp_path / "0").iterdir())
    assert resumed.read_bytes() == uninterrupted.read_bytes()
    assert list((tmp_path / "1").iterdir()) == []
