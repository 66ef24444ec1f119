import pytest
import torch

from benchmarks import operations
from benchmarks.catalogue import JOBS
from benchmarks.jobs import Job


def test_counts_include_kernels_and_reads_but_not_views_or_setup():
    def make_job(device):
        values = torch.arange(6.0, device=device)

        def run_job():
            matrix = (values * 2).view(2, 3).T  # one operation
            selected = matrix[matrix > 3]  # two, and a read of the size
            host_sum = float(torch.ones(2).sum())  # two host operations
            return selected.sum().item() + host_sum  # one, and a read

        return Job("", run_job)

    counts = operations.count_events(make_job)
    assert [counts[event].total() for event in operations.EVENTS] == [4, 2, 2]


def test_counts_by_function_sum_to_job_total(capsys):
    operations.main(["--jobs", "flow-dense", "--by-function"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    (job, total), *functions = ((name, int(count.replace(",", ""))) for name, count, *_ in rows)
    assert job == "`flow-dense`"
    assert sum(count for _, count in functions) == total
    assert any(name.startswith("- models.iospm.smoothing.") and n > 0 for name, n in functions)


@pytest.mark.slow
def test_paper_job_stays_within_operation_budget():
    counts = operations.count_events(JOBS["paper"])
    assert counts["operation"].total() <= 300
    assert counts["read"].total() <= 12
