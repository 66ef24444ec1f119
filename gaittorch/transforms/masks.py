"""Binary morphology, and the conversion of body part labels to masks.

A human parser gives each body part its own label, so a threshold at half of the maximum would
remove the parts with low labels. Labels form flat patches that reach the outline. The gray values
of a soft mask, a GEI or a lossy file do not.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.ops.backends import copy_to_host

MAX_LABELS = 64
SAMPLE_FRAME_COUNT = 4
MIN_SAMPLE_PIXELS = 64  # less foreground is noise
MIN_FLAT_FRACTION = 0.3  # flat 2x2 patches per pixel that thresholding would remove
MIN_OUTLINE_RANK_RATIO = 0.5  # the mean rank of the outline's values over that of the body's
MIN_BRIGHT_OUTLINE_FRACTION = 0.01  # with less, the dim patches are a backdrop around a mask
SHADOW_MASK_VALUES = [127, 255]  # shadow and foreground in OpenCV's background subtractors
MIN_FOREGROUND_ROW_FRACTION = 0.75  # of the nonzero rows, in a mask with such shadows


def dilate_masks(masks: Tensor, kernel_size: tuple[int, int]) -> Tensor:
    """Dilate bool `(..., H, W)` masks with a rectangle of odd height and width.

    Shifted ORs stay in bool, which on a CPU is much faster than `max_pool2d` on floats.
    """
    height, width = kernel_size
    masks = F.pad(masks, (width // 2, width // 2, height // 2, height // 2))
    for dim, size in ((-2, height), (-1, width)):
        masks = reduce(torch.bitwise_or, masks.unfold(dim, size, 1).unbind(-1))
    return masks


def find_outline(masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the foreground pixels of `(..., H, W)` masks that have a background 4-neighbor."""
    padded = np.pad(masks, [(0, 0)] * (masks.ndim - 2) + [(1, 1)] * 2, constant_values=True)
    vertical = padded[..., :-2, 1:-1] & padded[..., 2:, 1:-1]
    return masks & ~(vertical & padded[..., 1:-1, :-2] & padded[..., 1:-1, 2:])


def get_border_pixels(images: NDArray[Any]) -> NDArray[Any]:
    """Return the outermost pixels of `(..., H, W)` images as a flat array."""
    sides = images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]
    return np.concatenate(sides, axis=None)


def find_border_intensity(images: NDArray[Any]) -> Any:
    """Return the value of more than half of the outermost pixels, or None if there is none."""
    pixels = get_border_pixels(images)
    median = np.partition(pixels, len(pixels) // 2)[len(pixels) // 2]
    return median if 2 * np.count_nonzero(pixels == median) > len(pixels) else None


def binarize_part_labels(sequences: Sequence[Tensor]) -> list[Tensor]:
    """Convert `(T, H, W)` sequences of part labels to uint8 masks, and return others unchanged.

    All must have one frame size, dtype and device, so that their samples take one transfer.
    """
    strides = [-(-len(frames) // SAMPLE_FRAME_COUNT) for frames in sequences]
    samples = copy_to_host(
        [frames[stride // 2 :: stride] for frames, stride in zip(sequences, strides, strict=True)]
    )
    return list(map(_binarize_if_labeled, sequences, samples, strict=True))


def _binarize_if_labeled(frames: Tensor, sample: NDArray[Any]) -> Tensor:
    if np.count_nonzero(sample != sample[:, :1, :1]) < MIN_SAMPLE_PIXELS:
        sample = _sample_fullest_frames(frames)
    if not _has_intermediate_integers(sample):
        return frames
    sample = sample[sample.max((1, 2)) > sample.min((1, 2))]  # a blank frame may have any value
    background = find_border_intensity(sample) if len(sample) else None
    if background is None or not _has_part_labels(sample, background):
        return frames
    if frames.is_floating_point() and not frames.sum().isfinite():
        return frames  # validation rejects it later
    is_nonblank = frames.amax((1, 2), keepdim=True) > frames.amin((1, 2), keepdim=True)
    return (frames != background.item()).logical_and_(is_nonblank).view(torch.uint8).mul_(255)


def _sample_fullest_frames(frames: Tensor) -> NDArray[Any]:
    areas = (frames[:, ::4, ::4] != frames[:, :1, :1]).sum((1, 2))
    return copy_to_host([frames[areas.argsort()[-SAMPLE_FRAME_COUNT:]]])[0]


def _has_intermediate_integers(sample: NDArray[Any]) -> bool:
    """Return whether all values are integers, and some are neither 0 nor the maximum."""
    if not ((sample != 0) & (sample != sample.max())).any():
        return False
    return sample.dtype.kind != "f" or np.array_equal(sample, sample.round())


def _has_part_labels(sample: NDArray[Any], background: Any) -> bool:
    body = sample != background
    pixels = sample[body]
    if pixels.min() == pixels.max():
        return bool(pixels[0] > background)  # an inverted mask gets its own error later
    contrast = np.abs(np.subtract(sample, background, dtype=np.float32))
    threshold = contrast.max() / 2
    dim = body & (contrast <= threshold)
    if _compute_flat_fraction(sample, dim if dim.any() else body) < MIN_FLAT_FRACTION:
        return False
    labels, edge = np.unique(contrast[body]), contrast[find_outline(body)]
    if len(labels) > MAX_LABELS or _has_shadow_labels(contrast, labels):
        return False
    edge_rank, body_rank = (1 + labels.searchsorted(x).mean() for x in (edge, contrast[body]))
    has_bright_outline = (edge > threshold).mean() >= MIN_BRIGHT_OUTLINE_FRACTION
    return bool(has_bright_outline and edge_rank >= MIN_OUTLINE_RANK_RATIO * body_rank)


def _compute_flat_fraction(images: NDArray[Any], mask: NDArray[np.bool_]) -> float:
    """Return the fraction of the pixels in `mask` that are the last of a constant 2x2 patch."""
    corner = images[:, 1:, 1:]
    is_flat = mask[:, 1:, 1:].copy()
    for neighbor in (images[:, :-1, 1:], images[:, 1:, :-1], images[:, :-1, :-1]):
        is_flat &= corner == neighbor
    return np.count_nonzero(is_flat) / np.count_nonzero(mask)


def _has_shadow_labels(sample: NDArray[Any], labels: NDArray[Any]) -> bool:
    if labels.tolist() != SHADOW_MASK_VALUES:
        return False
    row_maxima = sample.max(2)
    foreground_row_count = (row_maxima == labels[-1]).sum()
    return bool(foreground_row_count >= MIN_FOREGROUND_ROW_FRACTION * (row_maxima > 0).sum())
