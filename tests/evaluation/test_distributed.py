"""Distributed evaluation, with two processes on the loopback interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gaittorch import evaluate
from gaittorch.evaluation.distributed import SINGLE_PROCESS, init_distributed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
LOOPBACK |= {"NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}

OPEN_SET_OPTIONS = {
    "open_set": True,
    "gallery": "gallery1*090",
    "probes": "*[abg]-view090",
    "device": "cpu",
}

WORKER = """
import json, os, pathlib, sys, time, torch
from unittest import mock
import gaittorch
from gaittorch.cli import main
from gaittorch.evaluation import dataset, open_set
from gaittorch.reports.html import Report
from gaittorch.evaluation.distributed import init_distributed
from tests.evaluation.test_distributed import OPEN_SET_OPTIONS

case, data, out = sys.argv[1:]
second = os.environ["RANK"] == "1"

def watch_frames(callback):
    def handle_event(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".png"):
            callback(os.path.dirname(arguments[0]))

    sys.addaudithook(handle_event)

if case == "calls":
    dataset.RECORDINGS_PER_EXCHANGE = 2
    opened = set()
    watch_frames(opened.add)
    with init_distributed("cpu") as team:
        model = gaittorch.GEI(size=(32, 22), device="cpu")
        with dataset.open_dataset(data, team=team) as split:
            templates = split.read_gallery(model) + [t for _, t in split.read_probes(model)]
        output = {"opened": list(opened), "names": [template.name for template in templates]}
        output["sum"] = team.sum(torch.tensor([1, 10 * team.rank + 1])).tolist()
        options = {"method": "gei", "size": (32, 22), "device": "cpu"}
        output["cross"] = gaittorch.evaluate(data, views="cross", team=team, **options).to_dict()
        counted = gaittorch.evaluate(data, views="cross", team=team, max_scores=0, **options)
        output["counted"] = int(counted.errors.impostor[-1] + counted.errors.genuine[-1])
        open_set.SHUFFLE_COUNT = 1
        result = gaittorch.evaluate(data, team=team, **OPEN_SET_OPTIONS)
        output["open_set"] = result.to_dict()["open_set"]
        try:
            gaittorch.evaluate(data, subjects="*[12]" if second else "*", team=team, **options)
        except gaittorch.GaitError as error:
            output["error"] = str(error)
        if second:  # were this collective, it would deadlock
            output["alone"] = gaittorch.evaluate(data, **options).overall.probes
        pathlib.Path(out, f"{team.rank}.json").write_text(json.dumps(output))
    sys.exit()

if case == "reading" and second:
    watch_frames(lambda _: os._exit(0))  # torchrun sees no failure, as on another machine
if case == "writing":
    def block_rendering(*_):
        pathlib.Path(out, "blocked").touch()
        time.sleep(300)

    # Unlike an assignment, this raises if the method is absent.
    mock.patch.object(Report, "_render", block_rendering).start()
sys.argv[1:] = ["evaluate", data, "--method=gei", "--device=cpu", "--workers=0"]
sys.argv.append(f"--report={out}/report")
try:
    main()
finally:
    while case == "writing" and second and not pathlib.Path(out, "blocked").exists():
        time.sleep(0.05)
    if second:
        os._exit(9)
"""


def torchrun(process_count, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={process_count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.fixture(scope="module")
def tree_with_empty_sequences(tree, tmp_path_factory):
    """Each of two processes gets an empty gallery sequence and an empty probe."""
    data = tmp_path_factory.mktemp("empty_sequences") / "data"
    shutil.copytree(tree, data, ignore=shutil.ignore_patterns("gallery2*", "coat*", "normal*"))
    for sequence in ("gallery0-view045", "gallery0-view090", "a-view090", "b-view090"):
        (data / "person02" / sequence).mkdir()
    return data


@pytest.fixture(scope="module")
def worker_script(tmp_path_factory):
    path = tmp_path_factory.mktemp("worker") / "worker.py"
    path.write_text(WORKER)
    return path


@pytest.mark.slow
def test_distributed_command_equals_single_process(tree_with_empty_sequences, tmp_path, device):
    process_count = 2 if device.type == "cpu" else min(2, torch.cuda.device_count())
    options = f"--method vimgr --n-subspaces 20 --size 64x44 --device {device} --json".split()
    process = torchrun(
        process_count,
        "-m",
        "gaittorch",
        "evaluate",
        tree_with_empty_sequences,
        *options,
        "--report",
        tmp_path,
    )
    assert process.returncode == 0, process.stderr
    expected = evaluate(
        tree_with_empty_sequences, method="vimgr", n_subspaces=20, size=(64, 44), device=device
    )
    assert json.loads(process.stdout) == json.loads(json.dumps(expected.to_dict()))
    assert len(expected.skipped) == 4
    scores = np.loadtxt(tmp_path / "scores.csv", delimiter=",", skiprows=1, usecols=2)
    np.testing.assert_allclose(scores, expected.scores.flatten(), atol=1e-6)


@pytest.mark.slow
def test_calls_are_sharded_only_with_team(
    tree_with_empty_sequences, worker_script, tmp_path, monkeypatch
):
    monkeypatch.setattr("gaittorch.evaluation.open_set.SHUFFLE_COUNT", 1)
    process = torchrun(2, worker_script, "calls", tree_with_empty_sequences, tmp_path)
    assert process.returncode == 0, process.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first["opened"] + second["opened"]) == sorted(
        {str(frame.parent) for frame in tree_with_empty_sequences.glob("*/*/*.png")}
    )
    assert abs(len(first["opened"]) - len(second["opened"])) <= 2
    expected = evaluate(
        tree_with_empty_sequences, method="gei", size=(32, 22), views="cross", device="cpu"
    )
    names = [str(sequence.path) for sequence in expected.gallery] + [
        probe.path for probe in expected.probes
    ]
    open_set = evaluate(tree_with_empty_sequences, **OPEN_SET_OPTIONS).to_dict()["open_set"]
    assert open_set["overall"]["probes"] == 6
    for output in (first, second):
        assert output["open_set"] == json.loads(json.dumps(open_set))
        assert (output["names"], output["sum"]) == (names, [2, 12])
        assert output["cross"] == json.loads(json.dumps(expected.to_dict()))
        assert output["counted"] == expected.scores.numel()
        assert "find different walks" in output["error"]
    assert second["alone"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "message"),
    [("reading", "error: another process has stopped"), ("writing", "exitcode: 9")],
)
def test_process_failure_stops_peer_and_leaves_no_file(
    tree_with_empty_sequences, worker_script, tmp_path, stage, message
):
    process = torchrun(2, worker_script, stage, tree_with_empty_sequences, tmp_path)
    assert process.returncode != 0
    assert message in process.stderr
    expected = ["blocked", "report"] if stage == "writing" else []
    assert sorted(path.name for path in tmp_path.rglob("*")) == expected


def test_team_is_single_process_without_torchrun():
    handler = signal.getsignal(signal.SIGTERM)
    with init_distributed("cpu") as team:
        assert (team.rank, team.size, team.is_main_process, dist.is_initialized()) == (
            0,
            1,
            True,
            False,
        )
        assert signal.getsignal(signal.SIGTERM) is handler
    assert team is SINGLE_PROCESS
    assert (team.share("abc"), team.gather(1), team.sum(torch.ones(()))) == ("abc", [1], 1)
