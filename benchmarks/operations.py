"""Count each job's GPU operations, and its device-to-host reads, which synchronize.

No GPU is needed. The jobs run on a simulated one, with CUDA's code paths and chunk sizes.
"""

import argparse
import inspect
from collections import Counter, defaultdict

from benchmarks.catalogue import JOBS, select_jobs
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.models.vimgr.multiscale import make_passband_operators

EVENTS = ("operation", "read", "host operation")
DEFAULT_JOBS = ("paper", "sweep", "sweep-100k", "flow", "vimgr-large", "bands-large", "align")


def count_events(make_job):
    """Run the job once, and return a counter by calling function for each of `EVENTS`."""
    counts = defaultdict(Counter)
    with simulate_gpu(record=lambda event, _: counts[event].update([_get_caller_name()])) as device:
        job = make_job(device)
        counts.clear()
        make_passband_operators.cache_clear()  # a cache hit would hide host operations
        job.ours()
    return counts


def _get_caller_name():
    """Return the name of the innermost gaittorch function on the call stack."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("gaittorch."):
            function = frame.f_code.co_qualname.partition(".<locals>")[0]
            return f"{module.removeprefix('gaittorch.')}.{function}"
    return "the job itself"


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.operations", description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=DEFAULT_JOBS, help="groups, jobs or globs")
    parser.add_argument(
        "--by-function", action="store_true", help="break the counts down by caller"
    )
    options = parser.parse_args(arguments)
    try:
        names = select_jobs(options.jobs)
    except ValueError as error:
        parser.error(str(error))
    print("| Job | Operations on the GPU | Reads | Operations on the host |\n|---|--:|--:|--:|")
    for name in names:
        counts = count_events(JOBS[name])
        _print_row(f"`{name}`", [counts[event].total() for event in EVENTS])
        if options.by_function:
            for function, _ in (counts["operation"] + counts["read"]).most_common():
                _print_row(f"- {function}", [counts[event][function] for event in EVENTS])


def _print_row(title, counts):
    print("|", " | ".join([title, *(f"{count:,}" for count in counts)]), "|", flush=True)


if __name__ == "__main__":
    main()
