"""Identity-preserving transforms, from which the metric learns what to ignore.

Each takes `(n, H, W)` thumbnails and a sign. Lengths are in body heights from the top center.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.segments import arange_like

SHIFT = 0.024
WIDTH_CHANGE = 0.12
HEIGHT_CHANGE = 0.04
GROUND_SLOPE = 0.3
BAG_OFFSET, BAG_SHARPNESS = 0.11, 12
COLLAR_Y, COAT_EDGE_WIDTH = 0.15, 0.05
HEM_Y = {-1: 0.55, 1: 0.68}  # by sign: a jacket, and a long coat
# Rotating from the side to an oblique view narrows the stride and widens the trunk. Both are given
# at the crown, chin, shoulders, hips, thighs, shins and soles.
LANDMARK_Y = (0.0, 0.13, 0.2, 0.5, 0.6, 0.75, 1.0)
VIEW_NARROWING = (1.0, 1.0, 1.0, 1.06, 1.2, 1.45, 1.45)
VIEW_DILATION = (0.0, 0.0, 1.2, 1.5, 0.7, 0.6, 0.5)  # thumbnail pixels on each side


def _shift_horizontally(images: Tensor, sign: int) -> Tensor:
    y, x = _make_coordinates(images)
    return _resample(images, y, x + sign * SHIFT)


def _scale_width(images: Tensor, sign: int) -> Tensor:
    y, x = _make_coordinates(images)
    return _resample(images, y, x * (1 - sign * WIDTH_CHANGE))


def _scale_height(images: Tensor, sign: int) -> Tensor:
    """Simulate a shadow that adds to the height, or grass that occludes the feet."""
    y, x = _make_coordinates(images)
    return _resample(images, y * (1 + sign * HEIGHT_CHANGE), x)


def _tilt_ground(images: Tensor, sign: int) -> Tensor:
    """Simulate perspective, in which the nearer foot is lower."""
    y, x = _make_coordinates(images)
    return _resample(images, y * (1 + sign * GROUND_SLOPE * x), x)


def _change_thickness(images: Tensor, sign: int) -> Tensor:
    """Simulate over- or under-segmentation."""
    return (images + _dilate(images, sign, (3, 3))) / 2


def _add_coat(images: Tensor, sign: int) -> Tensor:
    y, _ = _make_coordinates(images)
    coverage = (torch.minimum(y - COLLAR_Y, HEM_Y[sign] - y) / COAT_EDGE_WIDTH).clamp(0, 1)
    return images.lerp(_dilate(images, 1, (1, 3)), coverage)


def _add_bag(
    images: Tensor, sign: int, *, center_y: float, radius_y: float, radius_x: float
) -> Tensor:
    """Add an ellipse in front of the body, or behind it."""
    y, x = _make_coordinates(images)
    distances = torch.hypot((y - center_y) / radius_y, (x - sign * BAG_OFFSET) / radius_x)
    return torch.maximum(images, torch.sigmoid(BAG_SHARPNESS * (1 - distances)))


def _rotate_view(images: Tensor, sign: int) -> Tensor:
    y, x = _make_coordinates(images)
    row_y = (np.arange(len(y)) + 0.5) / len(y)
    narrowing, dilation = (
        images.new_tensor(np.interp(row_y, LANDMARK_Y, values))[:, None]
        for values in (VIEW_NARROWING, VIEW_DILATION)
    )
    images = _resample(images, y, x * narrowing**sign)
    for iteration in range(int(np.ceil(max(VIEW_DILATION)))):
        images = images.lerp(_dilate(images, sign, (1, 3)), (dilation - iteration).clamp(0, 1))
    return images


NUISANCE_TRANSFORMS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "shift": _shift_horizontally,
    "width": _scale_width,
    "height": _scale_height,
    "slope": _tilt_ground,
    "thickness": _change_thickness,
    "coat": _add_coat,
    "backpack": partial(_add_bag, center_y=0.35, radius_y=0.12, radius_x=0.07),
    "handbag": partial(_add_bag, center_y=0.55, radius_y=0.08, radius_x=0.08),
    "view": _rotate_view,
}


def check_nuisance_names(names: Sequence[str]) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    if unknown := [name for name in names if name not in NUISANCE_TRANSFORMS]:
        choices = ", ".join(NUISANCE_TRANSFORMS)
        raise GaitError(f"ignore has the unknown transform {unknown[0]!r}; choose from {choices}")
    return names


def _make_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    _, height, width = images.shape
    y, x = ((arange_like(length, images) + 0.5) / height for length in (height, width))
    return y[:, None], x - width / height / 2


def _resample(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    _, height, width = images.shape
    grid = torch.stack(torch.broadcast_tensors(2 * height / width * x, 2 * y - 1), dim=2)
    return F.grid_sample(images[None], grid[None], align_corners=False)[0]


def _dilate(images: Tensor, sign: int, window: tuple[int, int]) -> Tensor:
    """Dilate with a rectangular `window`, or erode if `sign` is negative."""
    channels_last = (sign * images)[None].contiguous(memory_format=torch.channels_last)
    return sign * F.max_pool2d(channels_last, window, 1, (window[0] // 2, window[1] // 2))[0]
