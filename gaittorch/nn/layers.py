"""Layers for shape: the gait energy image, VI-MGR's multiscale blur, and the pretrained network."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gaittorch.defaults import SCALE_HEIGHT, SCALES
from gaittorch.errors import GaitError
from gaittorch.models.gait_fusion.network import compute_feature_maps
from gaittorch.models.gait_fusion.weights import load_network
from gaittorch.models.vimgr.multiscale import check_scales
from gaittorch.nn.batches import (
    Lengths,
    cast_like_input,
    find_filled_frames,
    prepare_batch,
    promote_to_float,
)
from gaittorch.ops.filters import KERNEL_RADIUS_SIGMAS

MIN_SIGMA = 0.05  # pixels; a Gaussian this narrow is an impulse


class GaitEnergy(nn.Module):
    """Maps sequences `(B, T, H, W)` to their mean silhouettes `(B, H, W)`, ignoring blank frames.

    Examples:
        >>> GaitEnergy()(torch.ones(2, 5, 64, 44), lengths=[5, 3]).shape
        torch.Size([2, 64, 44])
    """

    def forward(self, walks: Tensor, lengths: Lengths = None) -> Tensor:
        frames = prepare_batch(walks, lengths)
        frame_counts = find_filled_frames(frames).sum(1).clamp_min(1)
        return cast_like_input(frames.sum(1) / frame_counts[:, None, None], walks)


class MultiscaleBlur(nn.Module):
    """Maps `(B, H, W)` to `(B, S, H, W)`, with the S scales of `multiscale_image` as channels.

    Args:
        scales: The sigmas, in pixels at a height of 240; 0 is no blur.
        learnable: Whether the sigmas are parameters. They are stored as logs, to stay positive.

    Raises:
        GaitError: If a scale is out of range, or is 0 with `learnable=True`.
    """

    log_scales: Tensor

    def __init__(self, scales: Sequence[float] = SCALES, learnable: bool = False) -> None:
        super().__init__()
        scales = check_scales(scales)
        if learnable and 0 in scales:
            raise GaitError(f"scales must be above 0 with learnable=True, not {scales}")
        log_scales = torch.tensor(scales).log()
        if learnable:
            self.log_scales = nn.Parameter(log_scales)
        else:
            self.register_buffer("log_scales", log_scales)

    @property
    def scales(self) -> Tensor:
        return self.log_scales.exp().clamp_max(SCALE_HEIGHT)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim < 2:
            raise GaitError(f"images must be (B, H, W), found shape {tuple(images.shape)}")
        pixels, (height, width) = promote_to_float(images), images.shape[-2:]
        sigmas = (self.scales.to(pixels) * (height / SCALE_HEIGHT)).clamp_min(MIN_SIGMA)
        # Unlike the FFT blur's, this kernel's size is independent of the sigmas, so they can be
        # trained in a compiled graph.
        radius = max(KERNEL_RADIUS_SIGMAS * height, width)
        offsets = torch.arange(-radius, radius + 1, dtype=pixels.dtype, device=pixels.device)
        exponents = -0.5 * (offsets / sigmas[:, None]) ** 2
        kernels = exponents.masked_fill(
            exponents < -0.5 * KERNEL_RADIUS_SIGMAS**2, -torch.inf
        ).softmax(1)
        y, x = (torch.arange(length, device=pixels.device) for length in (height, width))
        y_blur, x_blur = (kernels[:, radius + index - index[:, None]] for index in (y, x))
        with torch.autocast(pixels.device.type, enabled=False):
            return cast_like_input(
                y_blur @ torch.einsum("...hw,swx->...shx", pixels, x_blur), images
            )

    def extra_repr(self) -> str:
        scales = ", ".join(f"{scale:.3g}" for scale in self.scales.tolist())
        return f"scales=({scales}), learnable={self.log_scales.requires_grad}"


class GaitNet(nn.Module):
    """Maps aligned sequences `(B, T, H, W)` of any length and size to embeddings `(B, parts, D)`.

    Each part has unit norm, so the mean of the parts' dot products is a similarity. A precomputed
    GEI is a sequence of one frame. The module starts in evaluation mode.

    Args:
        weights: A file that `gaittorch.train` wrote, or None for the pretrained weights.

    Raises:
        GaitError: If `weights` is missing, corrupted or not such a file.

    Examples:
        >>> GaitNet()(torch.ones(2, 5, 64, 44)).shape
        torch.Size([2, 8, 32])
    """

    def __init__(self, weights: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.network = load_network(weights)
        self.eval()

    def forward(self, walks: Tensor, lengths: Lengths = None) -> Tensor:
        # The motion maps are small differences of large sums, which half precision would lose.
        with torch.autocast(walks.device.type, enabled=False):
            maps = compute_feature_maps(prepare_batch(walks, lengths))
        dtype = next(self.network.parameters()).dtype
        return cast_like_input(self.network(maps.to(dtype)), walks)
