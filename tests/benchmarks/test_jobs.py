"""Test each type of benchmark job at a small size, and the runner."""

import json
import mmap
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import catalogue, check, runner, timing
from benchmarks.jobs import Job, MeasuredResult
from gaittorch import evaluate

CPU = torch.device("cpu")
PAPER_OPTIONS = {"people": 36, "members": 20, "size": (32, 32)}
GEI_OPTIONS = {"people": 8, "probes": 12, "size": (32, 32)}
SMALL_JOB_OPTIONS = {
    "paper": PAPER_OPTIONS | {"people": 12},
    "paper-algebra": PAPER_OPTIONS,
    "paper-matlab": PAPER_OPTIONS | {"people": 12},
    "read": {"sequence_count": 1},
    "align": {"sequence_count": 1},
    "blobs": {"sequence_count": 1},
    "cycles": {"sequence_count": 1},
    "multiscale": {"count": 1},
    "views": {"probes": 10},
    "flow-dense-many": {"sequence_count": 2},
    "eer": {"subject_count": 50},
    "gei-walks": {"people": 2},
    "gei-small-walks": {"people": 2},
    "gei-one-probe": {"people": 8},
    "preload": {"subject_count": 2},
    "10x-members": GEI_OPTIONS | {"n_subspaces": 3},
}


@pytest.mark.parametrize("name", SMALL_JOB_OPTIONS)
def test_job_result_matches_baselines(name, device, tmp_path, monkeypatch):
    if name == "paper-matlab" and not (shutil.which("matlab") or shutil.which("octave")):
        pytest.skip("neither matlab nor octave is on the path")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = catalogue.JOBS[name](device, **SMALL_JOB_OPTIONS[name])
    row = timing.measure(job, device, 1, 1, budget=0)  # raises if a result is wrong
    assert len(row["baselines"]) == bool(job.baseline) + len(job.further)
    assert runner.format_table_rows(name, row).startswith(f"| {row['title']} |")


@pytest.mark.parametrize(
    "job",
    [
        Job("", lambda: [1.0], lambda: [1.2], "other", tolerance=0.1),
        Job("", lambda: [1.0], further={"other": lambda: [1.2]}),
        Job("", lambda: torch.tensor([1, np.nan])),
        Job("", lambda: 0, check=bool),
    ],
)
def test_wrong_result_raises(job):
    with pytest.raises(AssertionError):
        timing.measure(job, CPU, 1, 1, budget=0)


@pytest.mark.parametrize(("budget", "warm_seconds"), [(99, [1, 5, 2]), (6, [1, 5]), (0, [1])])
def test_timing_separates_first_run_and_stops_at_budget(budget, warm_seconds):
    runs = (MeasuredResult("result", seconds, 7) for seconds in (40, 1, 5, 2, 9))
    result, row = timing.time_call(runs.__next__, CPU, 3, budget)
    assert (result, row["first_seconds"], row["peak_bytes"]) == ("result", 40, 7)
    assert (row["warm_seconds"], row["seconds"]) == (warm_seconds, np.median(warm_seconds))


def test_peak_memory_is_reset_for_each_call():
    def touch_pages(size):
        with mmap.mmap(-1, size) as buffer:  # the heap may hold this much already
            buffer[::4096] = bytes(len(range(0, size, 4096)))

    large, small = (
        timing.time_call(lambda size=size: touch_pages(size), CPU, 1, 0)[1]["peak_bytes"]
        for size in (10**8, 1)
    )
    if large is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert large - small == pytest.approx(10**8, rel=0.2)


def test_jobs_are_selected_by_group_name_and_glob(capsys):
    parser = runner.make_parser("", "")
    arguments = "--jobs eer headline flow-d* --skip *-matlab *-many"
    options = runner.parse_options(parser, arguments.split())
    assert options.jobs == ["eer", "paper", "paper-algebra", "flow-dense"]
    assert len(catalogue.JOBS) == sum(map(len, catalogue.GROUPS.values()))
    with pytest.raises(SystemExit):
        runner.parse_options(parser, ["--jobs", "papr"])
    assert "no job or group matches 'papr'" in capsys.readouterr().err


def test_agreement_requires_close_and_deterministic_scores(tree):
    result = evaluate(tree, method="gei", gallery="*1-view090", probes="bag*90", size=(32, 22))
    near, far = (replace(result, scores=result.scores + offset) for offset in (1e-9, 0.1))
    cases = (result, near, near), (result, result, near), (result, far, far)
    assert [check.compare_evaluations(*case)["agrees"] for case in cases] == [True, False, False]


@pytest.mark.slow
def test_device_check_runs_all_parts_on_cpu(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("GAITTORCH_DATA", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_L2_SIZE", "512")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(check.__file__).parents[1])
    shutil.copytree(tree, "casia-a", ignore=shutil.ignore_patterns("*045", "coat*", "*2-v*"))
    Path("test_two.py").write_text("def test_good(): assert 1\ndef test_bad(): assert 0\n")
    arguments = "--device cpu --sets casia-a --methods gei --jobs help casia-c-gei --repeats 1"
    arguments += " --baseline-repeats 0 --json out.json --markdown out.md"
    tests = f"--pytest='{tmp_path}/test_two.py' --rootdir='{tmp_path}'"
    assert not check.main([*arguments.split(), tests])
    report = json.loads(Path("out.json").read_text())
    assert report["passed"] == {"tests": False, "agreement": True, "benchmarks": True}
    assert (report["tests"]["passed"], report["tests"]["failed"]) == (1, ["test_two::test_bad"])
    assert "OPENBLAS_L2_SIZE" not in os.environ
    assert report["agreement"][0]["probes"] == 8
    assert report["jobs"]["casia-c-gei"] == {"skipped": "GAITTORCH_DATA has no casia-c"}
    assert report["jobs"]["help"]["peak_bytes"] < 10**8  # excludes the parent, which imported torch
    heading, _, *table = Path("out.md").read_text().splitlines()
    assert f"torch {torch.__version__}" in heading
    assert [line.count("|") for line in table] == [8] * 4
