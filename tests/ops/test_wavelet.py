import numpy as np
import pytest
import pywt
import torch

from gaittorch.ops.filters import compute_wavelet_details
from tests.helpers import seeded


@pytest.mark.parametrize("size", [(32, 22), (33, 9), (8, 8)])
@pytest.mark.parametrize("wavelet", ["db6", "haar"])
def test_detail_subbands_match_pywavelets(device, size, wavelet):
    images = torch.rand(2, 3, *size, generator=seeded(), dtype=torch.float64)
    _, expected = pywt.dwt2(images.numpy(), wavelet)
    actual = compute_wavelet_details(images.to(device), wavelet)
    np.testing.assert_allclose(actual.cpu(), np.stack(expected, axis=2), atol=1e-12)
