import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaittorch.ops.backends import CPU_CHUNK_BYTES
from gaittorch.ops.segments import Groups, make_chunks
from tests.helpers import seeded


@given(count=st.integers(0, 300), item_bytes=st.integers(0, 2**26))
def test_chunks_cover_every_item_once_within_the_budget(count, item_bytes):
    chunks = [range(count)[chunk] for chunk in make_chunks(count, item_bytes, torch.device("cpu"))]
    assert [item for chunk in chunks for item in chunk] == list(range(count))
    assert all(len(chunk) == 1 or len(chunk) * item_bytes <= CPU_CHUNK_BYTES for chunk in chunks)


def test_group_means_match_numpy(device):
    rows = torch.randn(40, 3, 5, generator=seeded())
    group = torch.randperm(40, generator=seeded()) % 7
    groups = Groups(group.to(device), 7)
    expected = [rows.numpy()[group.numpy() == index].mean(0) for index in range(7)]
    np.testing.assert_allclose(groups.mean(rows.to(device)).cpu(), expected, atol=1e-6)
    assert groups.sizes.tolist() == np.bincount(group).tolist()


def test_contrasts_have_the_within_group_scatter(device):
    group = torch.tensor([2, 0, 2, 1, 2, 0, 3, 2, 3, 3], device=device)
    rows = torch.randn(10, 5, generator=seeded(), dtype=torch.float64).to(device)
    groups = Groups(group, 4)
    means = groups.mean(rows)
    contrasts = torch.cat(
        [samples - origins for samples, origins in groups.iter_contrasts(rows, means)]
    )
    residuals = rows - means[group]
    assert len(contrasts) == 10 - 4
    torch.testing.assert_close(contrasts.T @ contrasts, residuals.T @ residuals)
