"""The job that section 4.4 of the VI-MGR paper times, on synthetic GEIs."""

import os
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.evaluation.evaluator import get_versions
from gaittorch.features.templates import TemplateBatch
from gaittorch.models.vimgr.model import VIMGR
from gaittorch.models.vimgr.multiscale import make_passband_operators
from gaittorch.synthetic.dataset import make_noisy_geis, make_view_references
from gaittorch.views import ViewDetector

PUBLISHED_SECONDS = 52.82
PUBLISHED_ON = "Matlab R2010b on a 2.93 GHz Core i7"
PROBE_SUBJECT = 7
PROBE_VIEW = 90  # degrees


class JobResult(NamedTuple):
    view: int  # degrees
    scores: Tensor  # (subjects,), on the CPU
    model: VIMGR


class TimedJob:
    """Detect a view, fit on 4 GEIs per subject and identify one probe, at the paper's sizes."""

    def __init__(
        self,
        device: torch.device,
        people: int = 124,
        members: int = 500,
        size: tuple[int, int] = (240, 240),
    ) -> None:
        geis = make_noisy_geis(people, 5, size)
        self.gallery, self.probe = geis[:, :4].flatten(0, 1), geis[PROBE_SUBJECT, 4:]
        self.labels = np.repeat(np.arange(people), 4)
        self.references, self.angles = make_view_references(size)
        self.device, self.n_subspaces = device, members
        self.title = f"{people} x 4 GEIs of {size[0]}x{size[1]}, L={members}, one probe"

    def run(self) -> JobResult:
        """Run from GEIs in host memory to scores in host memory, with cold caches."""
        make_passband_operators.cache_clear()
        references, probe = (
            TemplateBatch.from_geis(geis.to(self.device)) for geis in (self.references, self.probe)
        )
        view = ViewDetector().fit(references, torch.tensor(self.angles, device=self.device))(probe)
        model = VIMGR(n_subspaces=self.n_subspaces, device=self.device).fit(
            self.gallery, self.labels
        )
        return JobResult(int(view), model.decision_function(self.probe)[0].cpu(), model)


def time_job(job: TimedJob, repeats: int) -> dict[str, Any]:
    """Return the first run's time, the median of `repeats` more, and the published time."""
    first, *warm = (_time_checked_run(job) for _ in range(1 + repeats))
    seconds = statistics.median(warm)
    return {
        "job": job.title,
        "machine": machine(job.device),
        "first_seconds": first,
        "seconds": seconds,
        "warm_seconds": warm,
        "published": {"seconds": PUBLISHED_SECONDS, "on": PUBLISHED_ON},
        "times_faster": PUBLISHED_SECONDS / seconds,
    }


def _time_checked_run(job: TimedJob) -> float:
    start = time.perf_counter()
    view, scores, _ = job.run()
    seconds = time.perf_counter() - start
    if (subject := int(scores.argmax()), view) != (PROBE_SUBJECT, PROBE_VIEW):
        raise GaitError(
            f"the result on {job.device} is wrong, so no time is reported: subject {subject} at "
            f"{view} degrees, expected subject {PROBE_SUBJECT} at {PROBE_VIEW}"
        )
    return seconds


def machine(device: torch.device) -> dict[str, Any]:
    """Return the hardware and the software versions, to report with a timing."""
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processor": match[1] if match else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "versions": get_versions(),
    }


def describe_machine(info: dict[str, Any]) -> str:
    gpu = "" if info["device"] == "cpu" else f"{info['device']}, with "
    software = ", ".join(f"{name} {version}" for name, version in info["versions"].items())
    cores = f"{info['cores']} cores, {info['threads']} threads"
    return f"{gpu}{info['processor']} ({cores}); {info['system']}; {software}"
