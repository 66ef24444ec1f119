import numpy as np
import pytest
import torch

from gaittorch.ops.filters import compute_pairwise_cross_correlation
from tests.chunking import set_chunk_bytes


@pytest.mark.parametrize(("length", "channels"), [(1, 7), (6, 1), (9, 600)])
def test_pairwise_cross_correlation_matches_numpy(device, length, channels, monkeypatch):
    set_chunk_bytes(monkeypatch, 1)
    signals = np.random.default_rng(0).integers(0, 256, (5, length, channels), np.uint8)
    actual = compute_pairwise_cross_correlation(
        *torch.from_numpy(signals).to(device).split(3), torch.float64
    )
    products = np.einsum("nsc,mtc->stnm", signals[:3].astype(float), signals[3:].astype(float))
    expected = np.stack([products.trace(lag) for lag in range(-length, length)], axis=2)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)
