"""Run each job in a separate process, and tabulate the results."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.catalogue import GROUPS, JOBS, select_jobs
from benchmarks.jobs import UnavailableError
from benchmarks.timing import measure
from gaittorch.errors import GaitWarning
from gaittorch.evaluation.timed_job import describe_machine
from gaittorch.ops.backends import resolve_device
from gaittorch.utils.files import check_writable, write_atomically

TABLE_HEADER = (
    "| Job | First call, s | Warm, s | Peak, MB | Baseline | Its time, s | Ours beside it |\n"
    "|---|--:|--:|--:|---|--:|---|"
)


def make_parser(prog, description, device=None):
    listing = "\n".join(f"  {group}: {' '.join(jobs)}" for group, jobs in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog,
        description=description,
        epilog=f"groups and their jobs:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--jobs", nargs="+", default=["*"], metavar="JOB", help="groups, jobs or globs")
    add("--skip", nargs="+", default=[], metavar="JOB", help="groups, jobs or globs to exclude")
    add("--device", default=device, help=f"default: {device or 'cuda if available'}")
    add("--repeats", type=int, default=21, help="timed runs after the first (default: 21)")
    add("--baseline-repeats", type=int, default=3, help="0 skips the baselines (default: 3)")
    add("--budget", type=float, default=30, help="seconds of repeats per call (default: 30)")
    add("--json", type=Path, help="write the results here after each job")
    add("--markdown", type=Path, help="write the table here after each job")
    return parser


def parse_options(parser, arguments=None):
    """Parse and validate the options. `jobs` becomes a list of names, and `device` a device."""
    options = parser.parse_args(arguments)
    if options.repeats < 1 or options.baseline_repeats < 0:
        parser.error("--repeats must be at least 1, and --baseline-repeats at least 0")
    try:
        skipped = select_jobs(options.skip)
        options.jobs = [name for name in select_jobs(options.jobs) if name not in skipped]
        options.device = resolve_device(options.device)
        for path in filter(None, (options.json, options.markdown)):
            check_writable(path)
    except ValueError as error:
        parser.error(str(error))
    return options


def run_jobs(options, report):
    """Fill `report["jobs"]`, print and save after each job, and return whether all passed."""
    # Some containers pin OpenBLAS to an old processor, which would slow only the baselines.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    rows = report["jobs"] = {}
    lines = [describe_machine(report["machine"]), "", TABLE_HEADER]
    print("\n".join(lines), flush=True)
    for name in options.jobs:
        rows[name] = _run_in_subprocess(name, options)
        lines.append(format_table_rows(name, rows[name]))
        print(lines[-1], flush=True)
        save_text(options.markdown, "\n".join(lines))
        save_text(options.json, json.dumps(report, indent=2))
    return not any("error" in row for row in rows.values())


def save_text(path, text):
    if path is not None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text + "\n", "utf-8")


def format_table_rows(name, row):
    if "title" not in row:
        ((outcome, reason),) = row.items()
        return f"| {name} ({outcome}: {reason.strip().splitlines()[0]}) | | | | | | |"
    peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:,.0f}"
    if row["peak_gpu_bytes"]:
        peak += f" + {row['peak_gpu_bytes'] / 1e6:,.0f} GPU"
    job_cells = f"| {row['title']} | {row['first_seconds']:.3g} | {row['seconds']:.3g} | {peak} |"
    lines = []
    for baseline, metrics in row["baselines"].items():
        speedup = metrics["seconds"] / row["seconds"]
        ratio = f"{speedup:.1f}x faster" if speedup >= 1 else f"{1 / speedup:.1f}x its time"
        start = "| | | | |" if lines else job_cells
        lines.append(f"{start} {baseline} | {metrics['seconds']:.3g} | {ratio} |")
    return "\n".join(lines) or f"{job_cells} | | |"


def _run_in_subprocess(name, options):
    """Isolate the job's first-call time, peak memory and crashes from other jobs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, context) as pool,
    ):
        try:
            return pool.submit(_run_job, name, options, temporary_directory).result()
        except UnavailableError as error:
            return {"skipped": str(error)}
        except Exception as error:
            traceback.print_exception(error, file=sys.stderr)
            return {"error": f"{type(error).__name__}: {str(error).strip()}"}


def _run_job(name, options, temporary_directory):
    tempfile.tempdir = temporary_directory
    warnings.simplefilter("ignore", GaitWarning)
    job = JOBS[name](options.device)
    return measure(job, options.device, options.repeats, options.baseline_repeats, options.budget)
