import kornia
import numpy as np
import pytest
import torch
from scipy import ndimage

from gaittorch.ops.filters import (
    apply_gaussian_blurs,
    compute_passband_basis,
    count_passband_modes,
    make_blur_matrix,
    make_gaussian_sampler,
    sample_rows,
)
from tests.helpers import seeded

IMAGES = torch.rand(2, 31, 22, generator=seeded(), dtype=torch.float64)


@pytest.mark.parametrize("sigma", [0, 0.4, 1.6, 5, 40])
def test_blur_matches_scipy_with_zero_padding(device, sigma):
    expected = ndimage.gaussian_filter(IMAGES, (0, sigma, sigma), mode="constant", truncate=10)
    np.testing.assert_allclose(
        apply_gaussian_blurs(IMAGES.to(device), [sigma])[:, 0].cpu(), expected, atol=1e-7
    )


def test_blur_matches_kornia(device):
    images = IMAGES.to(device)[:, None]
    expected = [kornia.filters.gaussian_blur2d(images, 41, (s, s), "constant") for s in (1.0, 3.0)]
    torch.testing.assert_close(
        apply_gaussian_blurs(images[:, 0], [1, 3]), torch.cat(expected, 1), atol=1e-6, rtol=0
    )


def test_blur_matrices_match_a_2d_fft_blur(device):
    """The reference multiplies the 2D DFTs of the zero-padded image and of the Gaussian."""
    side, sigma = 96, 2.5
    offset = np.fft.fftfreq(side, 1 / side)
    gaussian = np.exp(-(offset[:, None] ** 2 + offset**2) / (2 * sigma**2)) / (2 * np.pi * sigma**2)
    spectrum = np.fft.fft2(IMAGES.numpy(), (side, side)) * np.fft.fft2(gaussian)
    actual = (
        make_blur_matrix(31, sigma, device)
        @ IMAGES.to(device)
        @ make_blur_matrix(22, sigma, device)
    )
    np.testing.assert_allclose(actual.cpu(), np.fft.ifft2(spectrum).real[:, :31, :22], atol=1e-7)


@pytest.mark.parametrize(
    ("length", "sigma"), [(240, 3), (240, 21), (88, 1.6), (88, 8.5), (22, 0.4)]
)
def test_passband_basis_is_orthonormal_and_spans_the_blur(device, length, sigma):
    blur = make_blur_matrix(length, sigma, device)
    basis = compute_passband_basis(blur, count_passband_modes(length, sigma, 1e-4))
    np.testing.assert_allclose((basis.T @ basis).cpu(), np.eye(basis.shape[1]), atol=1e-12)
    assert torch.linalg.matrix_norm(blur - basis @ basis.T @ blur, 2) < 5e-4
    assert abs(basis.shape[1] - (np.linalg.eigvalsh(blur.cpu()) > 1e-4).sum()) <= 2


def test_sampled_rows_match_the_blurred_image(device):
    images = torch.rand(3, 61, 9, generator=seeded(), dtype=torch.float64)
    expected = ndimage.gaussian_filter1d(images, 1.1 * 61 / 20, axis=1, truncate=10)
    # The 20 centers run from -3.05 to 63.05. Those from 4 to 15 are clear of the borders.
    centers = np.linspace(-3.05, 63.05, 20)[4:16]
    expected = [ndimage.shift(expected, (0, -center, 0))[:, 0] for center in centers]
    sampled = sample_rows(images.to(device), *make_gaussian_sampler(61, 20, device))
    np.testing.assert_allclose(sampled[:, 4:16].cpu(), np.stack(expected, 1), atol=1e-3)
