"""Equations 7 and 8: the multiscale gait image, a GEI blurred at several scales (section 3.2)."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gaittorch.defaults import RIDGE, SCALE_HEIGHT, SCALES
from gaittorch.errors import GaitError
from gaittorch.ops.backends import allocate_tensor
from gaittorch.ops.filters import (
    apply_gaussian_blurs,
    compute_passband_basis,
    count_passband_modes,
    make_blur_matrix,
    make_gaussian_sampler,
    sample_rows,
)
from gaittorch.ops.linalg import compute_whitening
from gaittorch.ops.segments import make_chunks
from gaittorch.ops.state import AutoBufferModule
from gaittorch.transforms.samples import Sample, as_numeric_tensor
from gaittorch.utils.validation import check_range

MIN_COLUMN_GAIN = 1e-4  # column modes with a lower gain under the blur are dropped
# Weak row modes vanish under the LDA's ridge. A mode is dropped if its squared gain is below this
# multiple of `ridge / height`.
MIN_ROW_POWER = 1.75
ROW_MODE_MULTIPLE = 16  # matrix products run fastest on whole vector registers
MAX_SAMPLED_FRACTION = 0.75  # of the rows; sampling more would save no time
EXTRA_SAMPLE_COUNT = 8  # sampled rows beyond one per mode
MIN_SAMPLE_COUNT = 88  # fewer would miss the borders of a coarse blur
OPERATOR_CACHE_SIZE = 8


def check_scales(scales: Sequence[float]) -> tuple[float, ...]:
    """Return `scales` as floats, or raise `GaitError` unless all are from 0 to 240."""
    values = scales.tolist() if isinstance(scales, Tensor) else scales
    if isinstance(values, str) or not np.iterable(values) or not (sigmas := list(values)):
        raise GaitError(f"scales must be a non-empty sequence such as {SCALES}, not {scales!r}")
    return tuple(check_range("scales", sigma, 0, SCALE_HEIGHT) for sigma in sigmas)


def compute_pixel_sigmas(scales: Sequence[float], height: int) -> list[float]:
    """Convert sigmas at a height of 240 to pixels at `height`."""
    return [scale * height / SCALE_HEIGHT for scale in scales]


def multiscale_image(geis: Sample, *, scales: Sequence[float] = SCALES) -> Tensor:
    """Blur GEIs at each scale and concatenate the results horizontally (equations 7 and 8).

    Args:
        geis: `(..., H, W)`, a tensor or an array.
        scales: S sigmas, in pixels at a height of 240. They scale with H, and 0 is no blur.

    Returns:
        Floating-point images `(..., H, S * W)`, on the device of `geis`.

    Raises:
        GaitError: If `geis` has no pixels, or a scale is not from 0 to 240.

    Examples:
        >>> multiscale_image(torch.rand(5, 64, 44), scales=(3, 16, 21)).shape
        torch.Size([5, 64, 132])
    """
    images = as_numeric_tensor(geis, "geis")
    if images.ndim < 2 or 0 in images.shape[-2:]:
        raise GaitError(f"geis has shape {tuple(images.shape)}, expected non-empty (..., H, W)")
    sigmas = compute_pixel_sigmas(check_scales(scales), images.shape[-2])
    return torch.cat(apply_gaussian_blurs(images, sigmas).unbind(-3), dim=-1)


class MultiscaleProjection(AutoBufferModule):
    """Compute `multiscale_image` in orthonormal coordinates of the blur's passband.

    Scatters and distances are the same in any orthonormal coordinates, and these are far fewer:
    80 x 150 for the paper's 240 x 720. Tall images are first reduced to sparse Gaussian samples of
    their rows, which shrinks the dense products.
    """

    row_indices: Tensor | None  # see `make_gaussian_sampler`; None if rows are not sampled
    row_weights: Tensor | None
    row_operators: Tensor  # (S, row modes, sampled rows or H)
    column_operator: Tensor  # (W, column modes of all scales)

    def __init__(self, scales: Sequence[float], ridge: float) -> None:
        super().__init__()
        self.scales, self.ridge = scales, ridge
        self.row_indices = self.row_weights = None

    def fit(self, size: tuple[int, int], device: torch.device) -> Self:
        """Set the operators for GEIs of `size`, `(H, W)`."""
        sigmas = tuple(compute_pixel_sigmas(self.scales, size[0]))
        for name, operator in make_passband_operators(
            *size, sigmas, min(self.ridge, RIDGE)
        ).items():
            setattr(self, name, operator.to(device, copy=True))
        return self

    def forward(self, geis: Tensor) -> Tensor:
        """Map `(n, H, W)` to `(n, row modes, column modes)`."""
        count, height, width = geis.shape
        row_operators = self.row_operators.to(geis.dtype)
        column_operator = self.column_operator.to(geis.dtype)
        mode_counts = _count_column_modes(width, compute_pixel_sigmas(self.scales, height))
        features = allocate_tensor((count, row_operators.shape[1], sum(mode_counts)), geis)
        for chunk in make_chunks(count, 16 * row_operators.shape[2] * width, geis.device):
            images = geis[chunk]
            if self.row_indices is not None and self.row_weights is not None:
                images = sample_rows(images, self.row_indices, self.row_weights)
            column_modes = (images @ column_operator).split(mode_counts, dim=2)
            by_scale = zip(row_operators, column_modes, strict=True)
            blurred = [rows.expand(len(images), -1, -1).bmm(modes) for rows, modes in by_scale]
            torch.cat(blurred, dim=2, out=features[chunk])
        return features


@lru_cache(maxsize=OPERATOR_CACHE_SIZE)
def make_passband_operators(
    height: int, width: int, sigmas: tuple[float, ...], ridge: float
) -> dict[str, Tensor]:
    """Return the buffers of `MultiscaleProjection` on the CPU, for every view, fit and device."""
    cpu = torch.device("cpu")
    y_blurs = torch.stack([make_blur_matrix(height, sigma, cpu) for sigma in sigmas])
    x_blurs = (
        y_blurs if width == height else [make_blur_matrix(width, sigma, cpu) for sigma in sigmas]
    )
    column_operators = [
        blur @ compute_passband_basis(blur, mode_count)
        for blur, mode_count in zip(x_blurs, _count_column_modes(width, sigmas), strict=True)
    ]
    min_row_gain = math.sqrt(MIN_ROW_POWER * ridge / height)
    row_mode_count = count_passband_modes(height, min(sigmas), min_row_gain)
    row_mode_count = ROW_MODE_MULTIPLE * math.ceil(row_mode_count / ROW_MODE_MULTIPLE)
    row_buffers = _compute_row_operators(y_blurs, row_mode_count)
    return row_buffers | {"column_operator": torch.cat(column_operators, dim=1)}


def _compute_row_operators(blurs: Tensor, mode_count: int) -> dict[str, Tensor]:
    """Return the buffers that map image rows to row modes, given the `(S, H, H)` blurs."""
    # The LDA mixes rows across scales, so all scales use one basis: that with the least error.
    basis = torch.linalg.eigh((blurs @ blurs).sum(0)).eigenvectors
    operators, height = basis.flip(1)[:, :mode_count].T @ blurs, len(basis)
    sample_count = max(MIN_SAMPLE_COUNT, mode_count + EXTRA_SAMPLE_COUNT)
    if sample_count >= MAX_SAMPLED_FRACTION * height:
        return {"row_operators": operators}
    indices, weights = make_gaussian_sampler(height, sample_count, blurs.device)
    sampler = weights.new_zeros(sample_count, height).scatter_(1, indices, weights)
    whitening = compute_whitening(sampler @ sampler.T)
    operators = operators @ (sampler.T @ whitening @ whitening.T)  # least squares
    return {"row_operators": operators, "row_indices": indices, "row_weights": weights}


def _count_column_modes(width: int, sigmas: Sequence[float]) -> list[int]:
    return [count_passband_modes(width, sigma, MIN_COLUMN_GAIN) for sigma in sigmas]
