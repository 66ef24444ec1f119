"""Linear filters as matrix products: Gaussian, Gabor and wavelet filters, and cross-correlation."""

import math
from collections.abc import Sequence

import numpy as np
import pywt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaittorch.ops.backends import disable_tf32
from gaittorch.ops.segments import arange_like, make_chunks

KERNEL_RADIUS_SIGMAS = 6  # a kernel's radius in sigmas; the Gaussian is 1.5e-8 of its peak there
SAMPLER_SIGMA = 1.1  # in sample spacings; narrower samples alias, wider ones are ill-conditioned
SAMPLER_RADIUS = 4.5  # in sigmas; a least-squares fit corrects most of the truncation
GABOR_SIGMA = 0.5  # of the envelope, in wavelengths
MIN_CHUNK_CHANNELS = 256  # matrix products over fewer channels are inefficient


def make_gaussian_kernel(length: int, sigma: float, like: Tensor) -> Tensor:
    """Return a circular 1D Gaussian with its peak at index 0 and a sum of 1."""
    offsets = arange_like(length, like)
    kernel = torch.exp(-0.5 * (torch.minimum(offsets, length - offsets) / sigma) ** 2)
    return kernel / kernel.sum()


def apply_fft_blur(signals: Tensor, sigma: float) -> Tensor:
    """Blur the last axis with zero padding, by multiplying its spectrum with the Gaussian's."""
    if sigma == 0:
        return signals
    length, radius = signals.shape[-1], math.ceil(KERNEL_RADIUS_SIGMAS * sigma)
    fft_size = max(length, radius + 1) + radius  # prevents wraparound between the borders
    gains = torch.fft.rfft(make_gaussian_kernel(fft_size, sigma, signals)).real
    return torch.fft.irfft(torch.fft.rfft(signals, fft_size) * gains, fft_size)[..., :length]


def make_blur_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    """Return `apply_fft_blur` as a symmetric float64 matrix `(length, length)`."""
    # On a GPU this short impulse response would cost many kernel launches and an FFT plan.
    response = apply_fft_blur((torch.arange(length, device="cpu") == 0).double(), sigma)
    return torch.cat([response[1:].flip(0), response]).to(device).unfold(0, length, 1).flip(0)


def apply_gaussian_blurs(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Blur `(..., H, W)` at each sigma, in pixels, to `(..., S, H, W)`. Sigma 0 is no blur."""
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    device, blurred = images.device, []
    # Two matrix products are several times as fast as the padded FFT that they come from.
    with torch.autocast(device.type, enabled=False), disable_tf32(device):
        for sigma in sigmas:
            y_blur, x_blur = (
                make_blur_matrix(n, sigma, device).to(images) for n in images.shape[-2:]
            )
            blurred.append(y_blur @ (images @ x_blur))
    return torch.stack(blurred, dim=-3)


def count_passband_modes(length: int, sigma: float, min_gain: float) -> int:
    """Return how many of an axis's `length` modes have at least `min_gain` under the blur."""
    if sigma == 0:
        return length
    cutoff = math.sqrt(-2 * math.log(min_gain)) / sigma  # radians per pixel
    return min(length, math.ceil(length * cutoff / math.pi) + 1)


def compute_passband_basis(blur: Tensor, mode_count: int) -> Tensor:
    """Return orthonormal columns `(length, mode_count)` that span a blur matrix's passband.

    Sines are close to the blur's eigenvectors, so one step of subspace iteration from them
    replaces an eigendecomposition.
    """
    indices = torch.arange(1, len(blur) + 1, dtype=blur.dtype, device=blur.device)
    sines = torch.sin(torch.outer(indices, indices[:mode_count]) * (math.pi / (len(blur) + 1)))
    return torch.linalg.qr(blur @ sines).Q


def make_gaussian_sampler(length: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return pixel indices and float64 weights `(count, taps)` of evenly spaced Gaussian means."""
    sigma = SAMPLER_SIGMA * length / count
    margin = length / count  # centers beyond both ends are needed to resolve the borders
    centers = torch.linspace(
        -margin, length - 1 + margin, count, dtype=torch.float64, device=device
    )
    tap_count = min(length, math.ceil(2 * SAMPLER_RADIUS * sigma))
    starts = (centers - tap_count / 2).ceil().clamp(0, length - tap_count).long()
    indices = starts[:, None] + torch.arange(tap_count, device=device)
    return indices, (-0.5 * ((indices - centers[:, None]) / sigma) ** 2).softmax(1)


def sample_rows(images: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Apply the result of `make_gaussian_sampler` vertically: `(n, H, W)` to `(n, count, W)`."""
    image_count, height, width = images.shape
    offsets = torch.arange(0, image_count * height, height, device=images.device)
    sums = F.embedding_bag(
        (indices + offsets[:, None, None]).flatten(0, 1),
        images.reshape(-1, width),
        mode="sum",
        per_sample_weights=weights.to(images.dtype).repeat(image_count, 1),
    )
    return sums.view(image_count, -1, width)


class GaborBank(nn.Module):
    """Complex Gabor filters with zero padding. They are separable, so two products apply them.

    Args:
        size: The images' `(H, W)`, both multiples of `step`.
        wavelengths: In pixels.
        orientations: The number of angles, evenly spaced in [0, pi) from the x axis.
        step: The output's stride in pixels.
        like: Gives the dtype and the device.
    """

    x_filters: Tensor  # (filters * columns * 2, W)
    y_filters: Tensor  # (filters, 2 * rows, 2 * H)

    def __init__(
        self,
        size: tuple[int, int],
        wavelengths: Sequence[float],
        orientations: int,
        step: int,
        like: Tensor,
    ) -> None:
        super().__init__()
        periods = like.new_tensor(wavelengths).repeat_interleave(orientations)[:, None, None]
        angle_indices = arange_like(orientations, like).repeat(len(wavelengths))[:, None, None]
        angles = angle_indices * (math.pi / orientations)

        def make_axis_filters(length: int, cosines: Tensor) -> tuple[Tensor, Tensor]:
            pixels = arange_like(length, like)
            offsets = pixels[::step, None] + (step - 1) / 2 - pixels
            sigmas = GABOR_SIGMA * periods
            envelope = torch.exp(-0.5 * (offsets / sigmas) ** 2) / (sigmas * math.sqrt(math.tau))
            phases = math.tau / periods * cosines * offsets
            return envelope * phases.cos(), envelope * phases.sin()

        x_filters = torch.stack(make_axis_filters(size[1], angles.cos()), 2)
        self.register_buffer("x_filters", x_filters.flatten(0, 2))
        real, imaginary = make_axis_filters(size[0], angles.sin())
        complex_product = [torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)]
        self.register_buffer("y_filters", torch.cat(complex_product, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Map `(n, H, W)` to magnitudes `(filters, columns, rows, n)`.

        Orientation varies fastest among the filters. The batch axis is last, which makes both
        products large and contiguous.
        """
        count, height, width = images.shape
        x_filters, y_filters = self.x_filters.to(images.device), self.y_filters.to(images.device)
        x_responses = x_filters @ images.permute(2, 1, 0).reshape(width, -1)
        responses = y_filters[:, None] @ x_responses.view(len(y_filters), -1, 2 * height, count)
        real, imaginary = responses.chunk(2, dim=2)
        return torch.addcmul(real.square(), imaginary, imaginary).sqrt_()


def compute_wavelet_details(images: Tensor, wavelet: str) -> Tensor:
    """Return the detail subbands `(..., 3, H', W')` of float `(..., H, W)`, like `pywt.dwt2`."""
    # The responses to each impulse are the filter matrices, with PyWavelets' border handling.
    (y_low, y_high), (x_low, x_high) = (
        map(images.new_tensor, pywt.dwt(np.eye(length), wavelet)) for length in images.shape[-2:]
    )
    low, high = images @ x_low, images @ x_high
    return torch.stack([y_high.T @ low, y_low.T @ high, y_high.T @ high], dim=-3)


def compute_cross_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Cross-correlate `(..., T, channels)` signals: `(..., T)`, for lags 0 to T - 1.

    Each value is the sum of `first[t] * second[t + lag]` over t and the channels.
    """
    length = first.shape[-2]
    fft_size = 2 << (length - 1).bit_length()  # few distinct sizes, since each needs a CUDA plan
    first_spectra = torch.fft.rfft(first.mT, fft_size)
    second_spectra = first_spectra if second is first else torch.fft.rfft(second.mT, fft_size)
    cross_spectra = torch.linalg.vecdot(first_spectra, second_spectra, dim=-2)
    return torch.fft.irfft(cross_spectra, fft_size)[..., :length]


def compute_pairwise_cross_correlation(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """Cross-correlate every pair of `(n, T, channels)` and `(m, T, channels)`, of any dtype.

    Returns float64 `(n, m, 2 T)`, for lags -T to T - 1. In the frequency domain a pair costs 4 T
    multiplications in `dtype` per channel, instead of T squared. For a small T, a DFT matrix is
    faster than an FFT.
    """
    (count, length, channel_count), device = first.shape, first.device
    lags = torch.arange(-length, length, dtype=torch.float64, device=device)
    # With half-integer frequencies, neither DC nor the Nyquist frequency is a special case.
    angles = torch.outer(lags[length:] + 0.5, lags) * (math.pi / length)
    basis = torch.stack([angles.cos(), angles.sin()])
    transform = basis[..., length:].flatten(0, 1).to(dtype)

    def compute_spectra(signals: Tensor) -> Tensor:
        return (transform @ signals.to(dtype)).reshape(2 * len(signals), length, -1).transpose(0, 1)

    products = basis.new_zeros(length, 2 * count, 2 * len(second))
    channel_bytes = 4 * dtype.itemsize * length * (count + len(second))
    for chunk in make_chunks(channel_count, channel_bytes, device, at_least=MIN_CHUNK_CHANNELS):
        products += compute_spectra(first[..., chunk]) @ compute_spectra(second[..., chunk]).mT
    by_phase = products.view(length, count, 2, -1, 2).permute(2, 4, 1, 3, 0)
    (cos_cos, cos_sin), (sin_cos, sin_sin) = by_phase
    return torch.cat([cos_cos + sin_sin, cos_sin - sin_cos], dim=2) @ (basis.flatten(0, 1) / length)
