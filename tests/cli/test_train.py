import json

import pytest

from gaittorch.training import run


def test_train_prints_validations_and_summary_or_json(cli, tree, tmp_path):
    out = tmp_path / "net.safetensors"
    result = cli("train", "--out", out, "--people=3", "--width=2", "--steps=2")
    assert result.status == 0
    assert "step 0: rank-1" in result.err
    assert "step 2: loss" in result.err
    assert "12 sequences of 3 synthetic subjects" in result.out
    assert "on 2 held-out subjects" in result.out

    arguments = ["--start", out, "--subjects=*[12]", "--held-out=0", "--no-mixed-precision"]
    result = cli("train", tree, "--out", out.with_stem("tuned"), *arguments, "--steps=1", "--json")
    report = json.loads(result.out)
    settings = [report["settings"][key] for key in ("people", "walks", "width", "mixed_precision")]
    assert settings == [2, 20, 2, False]
    assert [(row["step"], row["rank1"]) for row in report["history"]] == [(0, None), (1, None)]


def test_train_rejects_wrong_suffix(cli, tmp_path):
    result = cli("train", "--out", tmp_path / "net.pt")
    assert result.status == 1
    assert "must end in .safetensors" in result.err


@pytest.mark.parametrize(
    ("checkpoint_seconds", "name"), [(0, "net.safetensors.checkpoint"), (1000, "net.safetensors")]
)
def test_write_failure_is_one_error_line(cli, tmp_path, monkeypatch, checkpoint_seconds, name):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", checkpoint_seconds)
    out = tmp_path / "net.safetensors"
    arguments = "train", "--out", out, "--people=2", "--width=2", "--held-out=0"
    assert cli(*arguments, "--steps=1").status == 0
    previous_weights = out.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # writes fail, as on a full disk
    try:
        result = cli(*arguments, "--steps=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [error] = [line for line in result.err.splitlines() if not line.startswith("step ")]
    assert result.status == 1
    assert error.startswith(f"error: {tmp_path / name}")
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == previous_weights
