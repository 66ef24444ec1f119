"""Measure a job, and describe the machine."""

import re
import statistics
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy
import torch

from benchmarks.jobs import MeasuredResult
from gaittorch.evaluation import timed_job


def measure(job, device, repeats, baseline_repeats, budget):
    """Time a job and then its baselines. Raise `AssertionError` if a result is wrong."""
    result, row = time_call(job.ours, device, repeats, budget)
    if not job.check(result):
        raise AssertionError(f"the result is wrong: {result}")
    baselines = ({job.baseline_name: job.baseline} if job.baseline else {}) | job.further
    row = {"title": job.title, **row, "baselines": {}}
    for name, call in baselines.items() if baseline_repeats else ():
        expected, row["baselines"][name] = time_call(call, device, baseline_repeats, budget)
        if job.tolerance is not None:
            np.testing.assert_allclose(
                result, expected, rtol=0, atol=job.tolerance, equal_nan=False, err_msg=name
            )
    return row


def time_call(call, device, repeats, budget):
    """Return the call's result and metrics. Warm runs stop once they exceed `budget` seconds."""
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    tracks_memory = _reset_peak_memory()
    seconds = []
    while len(seconds) <= repeats and (len(seconds) < 2 or sum(seconds[1:]) < budget):
        run = None  # or the previous result would count in this run's peak memory
        start = time.perf_counter()
        run = call()
        if not isinstance(run, MeasuredResult):
            if on_gpu:
                torch.cuda.synchronize(device)
            run = MeasuredResult(
                run, time.perf_counter() - start, _read_peak_memory() if tracks_memory else None
            )
        seconds.append(run.seconds)
    return run.result, {
        "first_seconds": seconds[0],
        "seconds": statistics.median(seconds[1:]),
        "warm_seconds": seconds[1:],
        "peak_bytes": run.peak_bytes,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
    }


def get_machine_info(device):
    info = timed_job.machine(device)
    info["versions"]["scipy"] = scipy.__version__
    return info


def _reset_peak_memory():
    """Reset the peak RSS to exclude the setup. Return False if the system is not Linux."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return True
    return False


def _read_peak_memory():
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
