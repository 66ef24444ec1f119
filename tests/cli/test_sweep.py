import json
import shutil

import numpy as np
import pytest
import torch

from gaittorch import evaluate
from gaittorch.sweeps import sweep_folder
from tests.evaluation.test_distributed import torchrun

SMALL_GRID_OPTIONS = [
    "--size",
    "32x22",
    "--subspace-dim",
    "2",
    "--n-subspaces",
    "1,4:10:3",
    "--repeats",
    "3",
]
SETTINGS = {"size": (32, 22), "subspace_dim": 2, "n_subspaces": [1, 4, 7, 10], "repeats": 3}

EXITING_WORKER_SCRIPT = """
import os, sys
from gaittorch.cli import main
from gaittorch.models.vimgr import ensemble

draw, calls = ensemble.draw_subspaces, []

def draw_until_the_third_repeat(*arguments):
    calls.append(1)
    if len(calls) == 5 and os.environ["RANK"] == "1":
        os._exit(0)  # torchrun sees no failure, as if on another machine
    return draw(*arguments)

ensemble.draw_subspaces = draw_until_the_third_repeat
main()
"""


@pytest.fixture(scope="module")
def dataset(tree, tmp_path_factory):
    """Two views, with an empty probe and an impostor."""
    data = tmp_path_factory.mktemp("dataset") / "data"
    shutil.copytree(tree, data, ignore=shutil.ignore_patterns("gallery2*", "normal*"))
    (data / "person02" / "bag2-view090").mkdir()
    shutil.copytree(data / "person01" / "bag-view090", data / "impostor" / "bag-view090")
    return data


@pytest.fixture(scope="module")
def single_process_result(dataset, device):
    return sweep_folder(dataset, device=device, **SETTINGS)


def to_json(result):
    return json.loads(json.dumps(result.to_dict()))


def test_sweep_folder_matches_evaluate(dataset, single_process_result, device):
    settings = {"size": (32, 22), "subspace_dim": 2, "n_subspaces": 1, "device": device}
    expected = evaluate(dataset, method="vimgr", seed=single_process_result.seeds[1], **settings)
    assert expected.overall.rank1 < 1
    for name, rates in expected.conditions.items():
        assert single_process_result.conditions[name].rank1[0, 0, 0, 1] == pytest.approx(
            rates.rank1
        )
    assert (single_process_result.impostors, single_process_result.skipped) == (1, expected.skipped)
    assert len(single_process_result.skipped) == 1


def test_sweep_command_prints_plots_and_saves(
    cli, dataset, single_process_result, device, tmp_path
):
    out, plot = tmp_path / "r.json", tmp_path / "r.svg"
    process = cli(
        "sweep", dataset, *SMALL_GRID_OPTIONS, "--device", device, "--out", out, "--plot", plot
    )
    assert (process.status, process.err) == (0, "")
    assert json.loads(out.read_text()) == to_json(single_process_result)
    assert "Subspaces, L" in plot.read_text()
    rows = [line.split() for line in process.out.splitlines() if line.startswith(" 3,16,21")]
    assert [row[2] for row in rows] == ["1", "4", "7", "10", "mean"]
    assert rows[0][3] == f"{100 * single_process_result.rank1[0, 0, 0].mean():.1f}"
    assert "1 of non-enrolled subjects" in process.out
    assert "bag2-view090: the folder holds no image files" in process.out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--n-subspaces=5-10", "must be like"),
        ("--n-subspaces=10:5", "must be like"),
        ("--n-subspaces=1:5:0", "must be like"),
        ("--subspace-dim=1:2:3:4", "must be like"),
        ("--n-subspaces=1:99999999999999", "from 1 to 1000000"),
        ("--scales=a", "must be like"),
        ("--plot=r.txt", "must end in"),
        ("--out=r.txt", "must end in"),
    ],
)
def test_invalid_options_fail_before_data_is_read(cli, option, message):
    process = cli("sweep", "nowhere", option)
    assert process.status == 1
    assert message in process.err


@pytest.mark.slow
def test_two_processes_match_one(dataset, single_process_result, device, tmp_path):
    processes = 2 if device.type == "cpu" else min(2, torch.cuda.device_count())
    options = [*SMALL_GRID_OPTIONS, "--device", device, "--json", "--out", tmp_path / "r.json"]
    process = torchrun(processes, "-m", "gaittorch", "sweep", dataset, *options)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == to_json(single_process_result)
    assert json.loads((tmp_path / "r.json").read_text()) == to_json(single_process_result)


@pytest.mark.slow
def test_process_exit_stops_its_peer_and_keeps_only_finished_repeats(dataset, tmp_path):
    worker, out = tmp_path / "worker.py", tmp_path / "r.json"
    worker.write_text(EXITING_WORKER_SCRIPT)
    process = torchrun(
        2, worker, "sweep", dataset, *SMALL_GRID_OPTIONS, "--device=cpu", f"--out={out}"
    )
    assert process.returncode != 0
    assert "error: another process has stopped" in process.stderr
    saved = json.loads(out.read_text())
    assert not saved["complete"]
    assert (
        saved["rows"]
        == to_json(sweep_folder(dataset, device="cpu", **SETTINGS | {"repeats": 2}))["rows"]
    )
    assert sorted(tmp_path.iterdir()) == [out, worker]


def test_scales_command_uses_only_the_gallery(cli, dataset, tmp_path):
    process = cli("scales", dataset, "--size=32x22", "--plot", tmp_path / "s.svg")
    assert "Gallery:  8 sequences of 4 subjects" in process.out
    assert "Normalized focus value" in (tmp_path / "s.svg").read_text()
    # Without gallery* names, every sequence is used.
    for path in dataset.glob("*/gallery*"):
        name = path.name.replace("gallery", "walk")
        shutil.copytree(path, tmp_path / "own" / path.parent.name / name)
    actual = json.loads(cli("scales", tmp_path / "own", "--size=32x22", "--json").out)
    assert "Scales:   {:g},{:g},{:g}\n".format(*actual["scales"]) in process.out


def test_prepare_command_reports_stored_and_skipped_sequences(cli, dataset, tmp_path):
    process = cli("prepare", dataset, "--out", tmp_path / "p", "--size=32x22")
    assert process.status == 0
    assert "bag2-view090: the folder holds no image files" in process.out
    assert process.out.endswith(f"25 sequences are in {tmp_path / 'p'}\n")


@pytest.mark.parametrize(
    "arguments",
    [
        "sweep data --partition p.json --out p.json",
        "sweep data --out data/notes.csv",
        "sweep data --plot data/ann/1.png",
        "scales data --plot data/ann/1.png",
    ],
)
def test_input_files_are_never_overwritten(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/ann").mkdir(parents=True)
    input_file = tmp_path / arguments.split()[-1]
    input_file.write_text("original")
    process = cli(*arguments.split())
    assert (process.status, input_file.read_text()) == (1, "original")
    assert "of the data" in process.err or "one of the inputs" in process.err


@pytest.mark.parametrize("name", ["rates.csv", "rates.json"])
def test_sweep_may_overwrite_its_own_result_in_the_data_directory(cli, tmp_path, name):
    for subject, index in np.ndindex(2, 2):
        (tmp_path / str(subject)).mkdir(exist_ok=True)
        gei = np.random.default_rng([subject, index]).random((16, 16))
        np.save(tmp_path / f"{subject}/{index}.npy", np.pad(gei, 4))
    for size in (2, 3):
        options = f"--n-subspaces {size} --subspace-dim 2 --repeats 1 --scales 0"
        assert cli("sweep", tmp_path, *options.split(), "--out", tmp_path / name).status == 0
