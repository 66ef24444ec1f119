"""Time each job beside its baselines, and check that they give the same result."""

import sys

from benchmarks.runner import make_parser, parse_options, run_jobs
from benchmarks.timing import get_machine_info

if __name__ == "__main__":
    options = parse_options(make_parser("python -m benchmarks", __doc__))
    sys.exit(not run_jobs(options, {"machine": get_machine_info(options.device)}))
