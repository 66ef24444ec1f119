import numpy as np
import torch
from scipy.signal import correlate2d

from gaittorch.ops.filters import GaborBank
from tests.helpers import seeded


def test_magnitudes_match_a_direct_correlation(device):
    images = torch.rand(3, 12, 10, generator=seeded(), dtype=torch.float64)
    actual = GaborBank((12, 10), (3, 7), 5, 1, images.to(device))(images.to(device)).cpu()
    y, x = np.mgrid[-12:13, -12:13]
    for index, (wavelength, angle) in enumerate(
        (w, t) for w in (3, 7) for t in np.arange(5) * np.pi / 5
    ):
        carrier = np.exp(2j * np.pi / wavelength * (x * np.cos(angle) + y * np.sin(angle)))
        kernel = np.exp(-2 * (x**2 + y**2) / wavelength**2) / (np.pi * wavelength**2 / 2) * carrier
        expected = [np.abs(correlate2d(image, kernel, "same")) for image in images.numpy()]
        np.testing.assert_allclose(actual[index].permute(2, 1, 0), expected, atol=1e-12)
