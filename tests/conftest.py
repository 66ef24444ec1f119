import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gaittorch.synthetic.dataset import write_dataset
from tests.helpers import cast_of_walkers

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # The test processes share the cores, and so do the commands that they start.
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def allow_tf32():
    """A call that allows TF32 for the rest of the test."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture(scope="session")
def walkers():
    """Six people seen from the side: `gallery` and `labels`, `probes` and `truth`."""
    return cast_of_walkers(people=6)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Four people in two views, on disk. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("tree")
    write_dataset(folder, people=4, views=(45, 90))
    return folder


@pytest.fixture(scope="session")
def data():
    if "GAITTORCH_DATA" not in os.environ:
        pytest.skip("GAITTORCH_DATA is not set")
    return Path(os.environ["GAITTORCH_DATA"])
