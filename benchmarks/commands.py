"""Jobs that time a complete command-line process, including its start-up."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import inputs
from benchmarks.jobs import Job, MeasuredResult, UnavailableError, make_rank1_check
from gaittorch import align
from gaittorch.models.registry import METHODS
from gaittorch.recognition import enroll
from gaittorch.synthetic.dataset import write_dataset
from gaittorch.synthetic.person import Person, render_walk

# A child inherits its parent's peak RSS, so a small intermediate process launches the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


def run_python(*arguments):
    """Run a new Python process, and return its standard output, time and peak memory."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    *output_lines, metrics_line = process.stdout.splitlines()
    seconds, peak = metrics_line.split()
    return MeasuredResult("\n".join(output_lines), float(seconds), int(peak) * RSS_UNIT)


run_gaittorch = partial(run_python, "-m", "gaittorch")


def get_data_directory(name):
    if "GAITTORCH_DATA" not in os.environ:
        raise UnavailableError("GAITTORCH_DATA is not set")
    directory = Path(os.environ["GAITTORCH_DATA"], name)
    if not directory.is_dir():
        raise UnavailableError(f"GAITTORCH_DATA has no {name}")
    return directory


def make_help_job(device):
    return Job(
        "`gaittorch --help`",
        partial(run_gaittorch, "--help"),
        partial(run_python, "-c", "import torch"),
        "importing torch",
        tolerance=None,
        check=lambda text: text.startswith("Usage"),
    )


def make_synthetic_evaluation_job(device, method, subject_count=12):
    directory = inputs.make_temporary_directory()
    write_dataset(directory, people=subject_count, views=(90,))
    return _make_evaluation_job(
        device, method, directory, f"{subject_count} x 5 synthetic sequences"
    )


def make_casia_c_job(device, method):
    return _make_evaluation_job(device, method, get_data_directory("casia-c"), "CASIA-C")


def make_usf_sweep_job(device, subspace_count=10_000):
    options = f"--no-align --n-subspaces {subspace_count} --repeats 1"
    return Job(
        f"`gaittorch sweep usf {options}`",
        partial(
            run_gaittorch, "sweep", get_data_directory("usf"), *options.split(), "--device", device
        ),
        check=lambda text: f"L={subspace_count}" in text,
    )


def make_long_sequence_job(device, method, frame_count=49_000):
    """Measure peak memory on a long sequence, which repeats four aligned cycles at 120x160."""
    size, model = (96, 66), inputs.make_temporary_directory() / "model"
    data, probe_path = inputs.make_temporary_directory(), model.with_name("sequence.npy")
    for subject, sequence in enumerate(inputs.make_cropped_sequences(3, size, frames=100)):
        (data / str(subject)).mkdir()
        np.save(data / str(subject) / "sequence.npy", sequence.numpy())
    enroll(data, model, method=method, device=device)
    cycles = align(render_walk(Person(), frames=100), size=size)
    cycles = np.pad(255 * cycles.round().byte().numpy(), [(0, 0), (12, 12), (47, 47)])
    np.save(probe_path, cycles[np.arange(frame_count) % len(cycles)])
    return Job(
        f"`gaittorch identify` with {method}: one sequence of {frame_count:,} frames of 120x160",
        partial(run_gaittorch, "identify", model, probe_path, "--device", device, "--json"),
        check=lambda text: all(len(result["candidates"]) == 3 for result in json.loads(text)),
    )


def make_identify_job(device, subject_count=1000):
    """Identify one unaligned sequence with the default method, enrolled from GEIs."""
    data, model = inputs.make_temporary_directory(), inputs.make_temporary_directory() / "model"
    for subject, geis in enumerate(inputs.make_noisy_geis(subject_count, 2, (128, 88))):
        (data / str(subject)).mkdir()
        for index, gei in enumerate(geis.mul(255).byte().numpy()):
            Image.fromarray(gei).save(data / str(subject) / f"{index}.png")
    enroll(data, model, device=device)
    probe_path = inputs.save_png_frames(inputs.make_raw_sequences(1, (240, 320))[0])
    return Job(
        f"`gaittorch identify`: one sequence against {subject_count:,} subjects",
        partial(run_gaittorch, "identify", model, probe_path, "--device", device, "--json"),
        partial(run_python, "-c", "import torch"),
        "importing torch",
        tolerance=None,
        check=lambda text: len(json.loads(text)[0]["candidates"]) == 5,
    )


def _make_evaluation_job(device, method, directory, name):
    """The baseline is a lower bound: it neither lists the files nor starts a process."""
    paths = sorted(directory.glob("*/*/*.png"))

    def decode_frames():
        for path in paths:
            with Image.open(path) as image:
                image.load()

    def check_output(text):
        result = json.loads(text)
        return make_rank1_check(result["protocol"]["people"])(result["overall"]["rank1"])

    return Job(
        f"`gaittorch evaluate --method {method}` on {name} ({len(paths):,} frames)",
        partial(
            run_gaittorch, "evaluate", directory, "--method", method, "--device", device, "--json"
        ),
        decode_frames,
        "one thread of Pillow only decoding",
        tolerance=None,
        check=check_output,
    )


JOBS = {
    "help": make_help_job,
    **{
        f"evaluate-{method}": partial(make_synthetic_evaluation_job, method=method)
        for method in METHODS
    },
    **{f"casia-c-{method}": partial(make_casia_c_job, method=method) for method in METHODS},
    "identify": make_identify_job,
    "usf-sweep": make_usf_sweep_job,
    **{
        f"long-walk-{name}": partial(make_long_sequence_job, method=name)
        for name in ("fusion", "vimgr")
    },
}
