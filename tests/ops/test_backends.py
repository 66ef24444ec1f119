import pytest
import torch
import torch.nn.functional as F

from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.ops.backends import disable_tf32, get_chunk_bytes, transfer
from tests.helpers import seeded


def test_transfer_copies_every_row_of_a_large_tensor_or_list(device):
    rows = torch.rand(70, 300, 400, generator=seeded())
    for source in (rows, list(rows), rows.mT.contiguous().mT):
        moved = transfer(source, device)
        assert moved.device.type == device.type
        assert torch.equal(moved.cpu(), rows)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, b: a @ b,
        lambda a, b: torch.bmm(a, b, out=torch.empty_like(a)),
        lambda a, b: F.linear(a, b[0], bias=b[1, 0]),
        lambda a, b: torch.einsum("bij,bjk->bik", a, b),
        lambda a, b: (total := torch.ones_like(a), total.baddbmm_(a, b, alpha=2))[0],
    ],
)
def test_exact_products_keep_float32_precision_when_tf32_is_allowed(allow_tf32, multiply):
    factors = torch.randn(2, 3, 20, 20, generator=seeded())
    allow_tf32()
    with simulate_gpu() as gpu:
        moved = factors.to(gpu)
        rounded = multiply(*moved)
        with disable_tf32(gpu):
            actual = multiply(*moved)
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert (rounded - multiply(*factors)).abs().max() > 1e-3
    torch.testing.assert_close(actual, multiply(*factors))


def test_gpu_chunk_size_is_independent_of_free_memory(monkeypatch):
    with simulate_gpu() as gpu:
        for free in (2**20, 2**36):
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, 2**36))
            assert get_chunk_bytes(gpu) == 2**31
