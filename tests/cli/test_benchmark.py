import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from gaittorch.evaluation import timed_job


@pytest.fixture
def small_job(monkeypatch):
    small = partial(timed_job.TimedJob, people=12, members=20, size=(32, 32))
    monkeypatch.setattr(timed_job, "TimedJob", small)


@pytest.mark.slow
def test_benchmark_runs_without_the_test_extra(tmp_path):
    blocked_modules = dict.fromkeys(["benchmarks", "scipy", "sklearn", "skfuzzy", "cv2", "ot"])
    script = (
        f"import sys; sys.modules.update({blocked_modules}); from gaittorch.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "benchmark", "--repeats", "2", "--json"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert result["job"] == "124 x 4 GEIs of 240x240, L=500, one probe"
    assert len(result["warm_seconds"]) == 2


@pytest.mark.usefixtures("small_job")
def test_reported_time_is_the_median_of_the_warm_runs(cli, monkeypatch):
    clock = iter([0, 100, 100, 109, 110, 111, 120, 122])  # the start and the end of each run
    monkeypatch.setattr(timed_job, "time", SimpleNamespace(perf_counter=clock.__next__))
    result = json.loads(cli("benchmark", "--repeats", 3, "--json").out)
    assert (result["first_seconds"], result["warm_seconds"]) == (100, [9, 1, 2])
    assert (result["seconds"], result["times_faster"]) == (2, 26.41)


@pytest.mark.usefixtures("small_job")
def test_output_includes_the_published_time(cli, device):
    process = cli("benchmark", "--repeats", 3, "--device", device)
    assert (process.status, process.err) == (0, "")
    assert "the median of 3" in process.out
    assert "52.82 s in Matlab" in process.out


@pytest.mark.usefixtures("small_job")
def test_wrong_result_reports_no_time(cli, monkeypatch):
    monkeypatch.setattr(timed_job, "PROBE_VIEW", 0)
    process = cli("benchmark")
    assert (process.status, process.out) == (1, "")
    assert "is wrong" in process.err


def test_invalid_options_fail(cli):
    assert "there is no device 'tpu'" in cli("benchmark", "--device", "tpu").err
    assert cli("benchmark", "--repeats", 0).status == 2
