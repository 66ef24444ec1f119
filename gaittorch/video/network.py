"""The mask network, which separates a person from shadows, noise and the background."""

from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("segmenter.safetensors")
CHANNEL_COUNTS = (16, 32, 48, 64)  # at 1/2, 1/4, 1/8 and 1/16 of the resolution
STRIDE = 2 ** len(CHANNEL_COUNTS)  # a crop's sides must be multiples of this
CROP_HEIGHT = 128  # the height of the training crops
CONTRAST_GAIN = 24  # differences under 1/24 of the range are encoded linearly, larger ones by log
LUMA_EPSILON = 0.05  # added to both terms of a luma ratio


def to_grayscale(images: Tensor) -> Tensor:
    """Convert float RGB `(..., 3, H, W)` to luma `(..., 1, H, W)`."""
    # kornia's `rgb_to_grayscale` gives the same values, but launches extra kernels for its weights.
    red, green, blue = images.split(1, dim=-3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _compute_input_features(frames: Tensor, backgrounds: Tensor) -> Tensor:
    """Map `(n, 3, H, W)` RGB in [0, 1] to the network's `(n, 4, H, W)` input.

    The channels are both lumas, their difference, and the chroma change that shading leaves.
    """
    luma, background_luma = to_grayscale(frames), to_grayscale(backgrounds)
    shading = (luma + LUMA_EPSILON) / (background_luma + LUMA_EPSILON)
    chroma = frames[:, ::2] - luma - (backgrounds[:, ::2] - background_luma) * shading
    change = torch.cat([luma - background_luma, chroma.abs_().sum(1, keepdim=True)], dim=1)
    log_change = change.mul_(CONTRAST_GAIN).abs().add_(1).log_().copysign_(change)
    return torch.cat([4 * luma - 2, 4 * background_luma - 2, log_change], dim=1)


class MaskNet(nn.Module):
    """A U-Net from crops and their backgrounds to `(n, 1, H, W)` foreground logits."""

    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(CHANNEL_COUNTS))
        self.down = nn.ModuleList(
            nn.Conv2d(a, b, 4, 2, 1) for a, b in [(4, CHANNEL_COUNTS[0]), *pairs]
        )
        self.encode = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1) for width in CHANNEL_COUNTS
        )
        self.context = nn.Conv2d(CHANNEL_COUNTS[-1], CHANNEL_COUNTS[-1], 3, padding=1)
        self.up = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in reversed(pairs))
        self.decode = nn.ModuleList(nn.Conv2d(a, a, 3, padding=1) for a, _ in reversed(pairs))
        self.head = nn.Conv2d(CHANNEL_COUNTS[0], 4, 3, padding=1)

    def forward(self, frames: Tensor, backgrounds: Tensor) -> Tensor:
        x = _compute_input_features(frames, backgrounds).contiguous(
            memory_format=torch.channels_last
        )
        skips = []
        for down, encode in zip(self.down, self.encode, strict=True):
            x = down(x).relu_()
            x = encode(x).add_(x).relu_()
            skips.append(x)
        x = self.context(x).add_(skips.pop()).relu_()
        for up, decode in zip(self.up, self.decode, strict=True):
            x = decode(F.interpolate(up(x), scale_factor=2).add_(skips.pop())).relu_()
        return F.pixel_shuffle(self.head(x), 2)


@cache
def load_mask_network(device: torch.device) -> MaskNet:
    """Load `MaskNet` with the packaged weights."""
    with torch.device("meta"):  # random initialization would advance the caller's generator
        network = MaskNet()
    weights = {name: value.to(device, torch.float32) for name, value in load_file(WEIGHTS).items()}
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).to(memory_format=torch.channels_last)
