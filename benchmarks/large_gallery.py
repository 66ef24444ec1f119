"""Measure time and memory for a large gallery, with one 8-bit GEI of 128x88 per subject."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import gaittorch
from benchmarks import commands, inputs
from gaittorch.defaults import METHOD

SIZE = (128, 88)
BATCH_SIZE = 1000  # subjects


def write_subjects(directory, count, seed=0):
    for offset in range(0, count, BATCH_SIZE):
        geis = inputs.make_noisy_geis(min(BATCH_SIZE, count - offset), 1, SIZE, seed + offset)[:, 0]
        geis[geis < 0.1] = 0  # a real GEI's background has no noise
        for index, gei in enumerate(geis.mul_(255).round_().byte().numpy(), offset):
            (subject_directory := directory / f"{seed}-{index}").mkdir(parents=True)
            Image.fromarray(gei).save(subject_directory / "walk.png", compress_level=1)
    return directory


def time_command(title, *arguments):
    """Run a command, and print its wall time, CPU time and its largest process's peak memory."""
    before = os.times()
    result = commands.run_gaittorch(*arguments)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    print(
        f"| {title} | {result.seconds:.2f} | {cpu:.1f} | {result.peak_bytes / 1e6:,.0f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_gallery", description=__doc__)
    parser.add_argument("--people", type=int, default=20_000)
    parser.add_argument(
        "--data", type=Path, help="the GEI directory, which is created if it is missing"
    )
    parser.add_argument("--method", default=METHOD)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        tempfile.tempdir, temporary_directory = name, Path(name)
        data, model = options.data or temporary_directory / "data", temporary_directory / "model"
        if not data.exists():
            write_subjects(data, options.people)
        probe = inputs.save_png_frames(inputs.make_raw_sequences(1, (240, 320))[0])
        print("| Command | Seconds | CPU seconds | Peak, MB |\n|---|--:|--:|--:|")
        time_command("`enroll`", "enroll", data, "--out", model, "--method", options.method)
        for repeat in range(1, 4):
            time_command("`identify`, one sequence", "identify", model, probe)
            new_data = write_subjects(temporary_directory / f"new{repeat}", 1, seed=repeat)
            time_command("`enroll --add`, one subject", "enroll", new_data, "--out", model, "--add")

        loaded, frames, seconds = gaittorch.load(model), gaittorch.read_sequence(probe), []
        for _ in range(7):
            start = time.perf_counter()
            gaittorch.identify(loaded, frames)
            seconds.append(time.perf_counter() - start)
        subject_count, thread_count = len(loaded.classes_), torch.get_num_threads()
        kilobytes, latency = model.stat().st_size / subject_count / 1e3, statistics.median(seconds)
        print(f"\n{subject_count:,} subjects, with {kilobytes:.1f} KB each")
        print(f"A loaded model identifies in {latency:.3f} s, on {thread_count} threads")


if __name__ == "__main__":
    main()
