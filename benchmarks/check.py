"""Validate a device: run the tests, compare its results with the CPU's, and run the benchmarks.

--device cpu part_functions the same checks without a GPU.
"""

import json
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import torch

from benchmarks.commands import get_data_directory
from benchmarks.jobs import UnavailableError
from benchmarks.runner import make_parser, parse_options, run_jobs, save_text
from benchmarks.timing import get_machine_info
from gaittorch import GaitWarning, evaluate
from gaittorch.models.registry import METHODS

PARTS = ("tests", "agreement", "benchmarks")
DATASETS = {"casia-c": {}, "casia-a": {}, "usf": {"align": False}}
MAX_SCORE_DIFFERENCE = 0.01  # three votes of 300; only subjects this close to a tie can swap ranks


def run_tests(options, report):
    """Run pytest. Tests that use the `device` fixture also run on CUDA if it is available."""
    with TemporaryDirectory() as directory:
        junit_path = Path(directory, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-m", "", f"--junitxml={junit_path}"]
        process = subprocess.run(
            command + shlex.split(options.pytest), cwd=Path(__file__).parents[1]
        )
        cases = list(ElementTree.parse(junit_path).iter("testcase")) if junit_path.exists() else []

    def get_test_names(*outcomes):
        matching = (case for case in cases if any(child.tag in outcomes for child in case))
        return [f"{case.get('classname')}::{case.get('name')}" for case in matching]

    failed, skipped = get_test_names("failure", "error"), get_test_names("skipped")
    passed = len(cases) - len(failed) - len(skipped)
    report["tests"] = {"passed": passed, "failed": failed, "skipped": skipped}
    return process.returncode == 0


def run_agreement(options, report):
    rows = report["agreement"] = []
    for name in options.sets:
        for method in options.methods:
            settings = DATASETS[name] | {"method": method, "subjects": options.subjects}
            with warnings.catch_warnings(action="ignore", category=GaitWarning):
                devices = "cpu", options.device, options.device
                results = [
                    evaluate(get_data_directory(name), device=d, **settings) for d in devices
                ]
            rows.append({"set": name, "method": method} | compare_evaluations(*results))
            print(rows[-1], flush=True)
            save_text(options.json, json.dumps(report, indent=2))
    return all(row["agrees"] for row in rows)


def compare_evaluations(cpu_result, first, second):
    """Compare a CPU evaluation with two repeated evaluations on the device."""
    pairs = list(zip(cpu_result.probes, first.probes, strict=True))
    difference = float((cpu_result.scores - first.scores).abs().max())
    is_deterministic = torch.equal(first.scores, second.scores)
    changed = {
        field: sum(getattr(a, field) != getattr(b, field) for a, b in pairs)
        for field in ("rank", "predicted", "gallery_view", "mirrored")
    }
    return {
        "probes": len(pairs),
        "rank1": {"cpu": cpu_result.overall.rank1, "device": first.overall.rank1},
        "changed": changed,
        "largest_score_gap": difference,
        "same_bits_twice": is_deterministic,
        "agrees": is_deterministic and difference <= MAX_SCORE_DIFFERENCE,
    }


def main(arguments=None):
    parser = make_parser("python -m benchmarks.check", __doc__, device="cuda")
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--pytest", default="", metavar="TEXT", help="pytest arguments, as in --pytest='-k cuda'")
    add(
        "--sets",
        nargs="+",
        choices=DATASETS,
        default=list(DATASETS),
        help="data sets to compare on",
    )
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="methods to compare")
    add("--subjects", nargs="+", metavar="GLOB", help="compare on these subjects only")
    options = parse_options(parser, arguments)
    try:
        for name in options.sets if "agreement" in options.parts else ():
            get_data_directory(name)
    except UnavailableError as error:
        parser.error(f"the agreement check needs real data, but {error}")

    report = {"machine": get_machine_info(options.device), "passed": {}}
    part_functions = dict(zip(PARTS, (run_tests, run_agreement, run_jobs), strict=True))
    for part in options.parts:
        report["passed"][part] = part_functions[part](options, report)
        save_text(options.json, json.dumps(report, indent=2))
    print(report["passed"])
    return all(report["passed"].values())


if __name__ == "__main__":
    sys.exit(not main())
