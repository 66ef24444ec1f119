"""Input validation: convert users' arrays to tensors, and check their sizes and intensities."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.errors import GaitError, TooLargeError, UnusableWalkError
from gaittorch.ops.backends import allocate_tensor, get_read_ahead_bytes
from gaittorch.ops.segments import Spans
from gaittorch.transforms.masks import binarize_part_labels

type Sample = Tensor | NDArray[Any]
"""A sequence `(T, H, W)` or a precomputed GEI `(H, W)`: bool, integer or float."""

MIN_SIDE = 8  # pixels
MAX_SIDE = 8192
MAX_FRAMES = 50_000
MAX_SEQUENCE_BYTES = 8 * 2**30  # decoded; over a thousand 4K frames
MAX_TEMPLATE_SIDE = 2048

# Intensities are fractions of white. A silhouette's left and right borders are mostly background.
MAX_BORDER_INTENSITY = 0.75  # mean; above it the image is inverted
MAX_GRAY_BORDER_FRACTION = 0.5  # above it the image is a photograph
GRAY_RANGE = (0.05, 0.95)
# A silhouette is white except for its outline, whereas a photograph on black is shaded throughout.
SHADED_RANGE, MAX_SHADED_BODY_FRACTION = (0.1, 0.75), 0.65
# Dark clothes, or part labels blurred by lossy compression, would be thresholded as background.
DARK_RANGE, MAX_DARK_BODY_FRACTION = (0.1, 0.45), 0.35
SAMPLED_ROW_COUNT = 240  # one frame is subsampled to about this height for those two tests
# A GEI has gray areas where the limbs swing. A single silhouette has at most a gray outline.
MIN_GEI_GRAY_FRACTION = 0.05
GEI_MAX_VALUES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)


def format_size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def check_size(size: Sequence[int]) -> tuple[int, int]:
    """Validate a `(height, width)` parameter, and return it as a tuple."""
    is_pair = isinstance(size, Sequence) and len(size) == 2
    if not (is_pair and all(side in range(MIN_SIDE, MAX_TEMPLATE_SIDE + 1) for side in size)):
        raise GaitError(
            f"size must be a height and a width of {MIN_SIDE} to {MAX_TEMPLATE_SIDE} pixels, "
            f"not {size}"
        )
    return int(size[0]), int(size[1])


def check_limits(shape: Sequence[int], itemsize: int, name: str) -> None:
    """Raise `TooLargeError` if a sequence of shape `(T, H, W)` is too large to allocate."""
    frame_count, *size = shape
    if max(size) > MAX_SIDE:
        raise TooLargeError(
            name, f"a frame of {format_size(size)} is over the limit of {MAX_SIDE} pixels a side"
        )
    if frame_count > MAX_FRAMES:
        raise TooLargeError(name, f"it is over the limit of {MAX_FRAMES:,} frames; split it")
    # Any dtype wider than a byte is processed as floats.
    if math.prod(shape) * (1 if itemsize == 1 else max(4, itemsize)) > MAX_SEQUENCE_BYTES:
        raise TooLargeError(
            name,
            f"{frame_count} frames of {format_size(size)} are over the limit of "
            f"{MAX_SEQUENCE_BYTES / 2**30:g} GiB per sequence; split, crop or shrink it",
        )


def as_numeric_tensor(sample: Sample, name: str) -> Tensor:
    """Convert a numeric array of any shape to a tensor, sharing its memory if possible."""
    if isinstance(sample, Tensor):
        return sample
    array = np.asarray(sample)
    if array.dtype.kind not in "buif":
        raise UnusableWalkError(
            name,
            f"expected an array of numbers, found {array.dtype}; "
            "read files with gaittorch.read_sequence",
        )
    # torch supports no long doubles, negative strides, read-only memory or non-native byte order.
    dtype = np.float64 if array.dtype.char == "g" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def as_intensities(sample: Sample, name: str) -> Tensor:
    """Validate a sample's shape, and convert it to uint8, float32 or float64."""
    sample = as_numeric_tensor(sample, name)
    if sample.ndim == 4 and sample.shape[1] == 1:  # torch's channel axis
        sample = sample[:, 0]
    if sample.ndim not in (2, 3):
        raise UnusableWalkError(
            name, f"expected a walk (T, H, W) or a GEI (H, W), found shape {tuple(sample.shape)}"
        )
    if len(sample) == 0:
        raise UnusableWalkError(name, "it has no frames")
    if min(sample.shape[-2:]) < MIN_SIDE:
        raise UnusableWalkError(
            name,
            f"a frame of {format_size(sample.shape[-2:])} is too small, under {MIN_SIDE} pixels a "
            "side; expected a walk (T, H, W) or a GEI (H, W), with no colour axis",
        )
    check_limits((1, *sample.shape[-2:]), sample.itemsize, name)  # it may be a stack of GEIs
    if sample.dtype == torch.bool:
        return sample.view(torch.uint8)
    if sample.dtype in (torch.uint8, torch.float32, torch.float64):
        return sample
    return sample.float()


def as_tensor(sample: Sample, name: str) -> Tensor:
    """Apply `as_intensities`, and convert a sequence of body part labels to masks."""
    tensor = as_numeric_tensor(sample, name)
    intensities = as_intensities(tensor, name)
    if not _can_be_labels(tensor):
        return intensities
    check_limits(intensities.shape, intensities.itemsize, name)
    return binarize_part_labels([intensities])[0]


def as_tensors(named_samples: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Apply `as_tensor` to each sample. Consecutive sequences on a GPU share one wait for it."""
    for gpu_format, group in groupby(named_samples, key=lambda pair: _get_gpu_format(pair[1])):
        if gpu_format is None:
            yield from starmap(lambda name, sample: (name, as_tensor(sample, name)), group)
            continue
        while buffer := _read_ahead(group, get_read_ahead_bytes(gpu_format[0])):
            names, sequences = zip(*buffer, strict=True)
            yield from zip(names, binarize_part_labels(sequences), strict=True)
            del buffer, sequences  # before the next are read, since one may take gigabytes


def as_sequence(sample: Sample, name: str) -> Tensor:
    """Apply `as_tensor`, and reject a GEI."""
    return _require_sequence(as_tensor(sample, name), name)


def as_float_sequence(sample: Sample, name: str) -> Tensor:
    """Convert a sequence to floats, without rescaling it or detecting part labels."""
    frames = _require_sequence(as_intensities(sample, name), name)
    minimum, maximum = torch.stack([frames.amin(), frames.amax()]).tolist()
    if reason := _diagnose_intensities(minimum, maximum, border_intensity=0):
        raise UnusableWalkError(name, reason)
    return frames if frames.is_floating_point() else frames.float()


def inspect_intensities(frames: Tensor, spans: Spans) -> tuple[Tensor, list[str]]:
    """Return each packed sequence's maximum `(B,)`, and why it is not silhouettes, or ""."""
    frame_maxima = spans.pad(frames.amax((1, 2)))
    maxima = frame_maxima.amax(1)
    minima = spans.pad(frames.amin((1, 2))).amin(1) if frames.is_floating_point() else maxima
    borders = _get_side_borders(frames) / spans.repeat_per_row(maxima)[:, None, None]
    is_gray = ((borders > GRAY_RANGE[0]) & (borders < GRAY_RANGE[1])).to(borders)
    visible_counts = (frame_maxima > 0).sum(1)  # blank frames are excluded from the means
    means = [spans.pad(x.mean((1, 2))).sum(1) / visible_counts for x in (borders, is_gray)]
    stride = max(1, frames.shape[1] // SAMPLED_ROW_COUNT)
    middle_frames = frames[spans.starts + spans.lengths // 2, None, ::stride, ::stride]
    middle_frames = middle_frames / maxima[:, None, None, None]
    means += [
        compute_gray_fraction(middle_frames, *bounds) for bounds in (SHADED_RANGE, DARK_RANGE)
    ]
    rows = torch.stack([x.to(borders) for x in (minima, maxima, *means)], dim=1).tolist()
    return maxima, [_diagnose_intensities(*x[:3]) or _diagnose_shading(*x[3:]) for x in rows]


def normalize_geis(geis: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[str]]:
    """Scale `(B, H, W)` GEIs so that white is 1. Also return why each is invalid, or "".

    Each GEI may have its white at any of `GEI_MAX_VALUES`.
    """
    borders = _get_side_borders(geis).mean((1, 2), dtype=dtype)
    statistics = torch.stack([geis.amin((1, 2)).to(dtype), geis.amax((1, 2)).to(dtype), borders])
    scales, reasons = [], []
    for minimum, maximum, border in zip(*statistics.tolist(), strict=True):
        # Noise or resampling may overshoot white, by up to a factor of two.
        index = bisect_left(GEI_MAX_VALUES, maximum / 2, hi=len(GEI_MAX_VALUES) - 1)
        scales.append(GEI_MAX_VALUES[index])
        reasons.append(_diagnose_intensities(minimum, maximum, border / scales[-1]))
    if geis.dtype == dtype and max(scales, default=1) == 1:
        return geis, reasons
    scaled = allocate_tensor(geis.shape, statistics).copy_(geis)
    return scaled.div_(statistics.new_tensor(scales)[:, None, None]), reasons


def compute_gray_fraction(frames: Tensor, low: float, high: float) -> Tensor:
    """Of the 3x3 patches of `(..., T, H, W)` above `low`, return the fraction also below `high`.

    A gray outline is too thin to fill a patch. The result is NaN if no patch is above `low`.
    """
    foreground = frames > low
    masks = torch.stack([foreground & (frames < high), foreground])
    masks = masks[..., :-2, :] & masks[..., 1:-1, :] & masks[..., 2:, :]
    masks = masks[..., :-2] & masks[..., 1:-1] & masks[..., 2:]
    gray_count, foreground_count = masks.flatten(-3).sum(-1, dtype=torch.int32)
    return gray_count / foreground_count


def is_gei(image: Tensor) -> bool:
    """Return whether `(H, W)` is the mean of several silhouettes, and not a single one."""
    return bool(
        compute_gray_fraction(image[None] / image.amax(), *GRAY_RANGE) >= MIN_GEI_GRAY_FRACTION
    )


def _require_sequence(sample: Tensor, name: str) -> Tensor:
    if sample.ndim != 3:
        raise UnusableWalkError(
            name,
            f"expected frames (T, H, W), found one picture of {format_size(sample.shape)}; "
            "a ready GEI has no motion",
        )
    return sample


def _can_be_labels(sample: Tensor) -> bool:
    return sample.ndim >= 3 and sample.dtype != torch.bool


def _get_gpu_format(sample: object) -> tuple[torch.device, torch.dtype, torch.Size] | None:
    if (
        isinstance(sample, Tensor)
        and _can_be_labels(sample)
        and get_read_ahead_bytes(sample.device)
    ):
        return sample.device, sample.dtype, sample.shape[-2:]
    return None


def _read_ahead(pairs: Iterator[tuple[str, Tensor]], byte_count: int) -> list[tuple[str, Tensor]]:
    """Return the next sequences, up to and including the one that reaches `byte_count`."""
    buffer: list[tuple[str, Tensor]] = []
    for name, sample in pairs:
        frames = as_intensities(sample, name)
        if (byte_count := byte_count - frames.nbytes) <= 0:
            return [*buffer, (name, frames)]
        buffer.append((name, frames.detach().clone()))  # a generator may refill its array
    return buffer


def _get_side_borders(images: Tensor) -> Tensor:
    return images[..., :: images.shape[-1] - 1].float()


def _diagnose_intensities(minimum: float, maximum: float, border_intensity: float) -> str:
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        return "it holds NaN or infinite values"
    if maximum <= 0:
        return "it is blank"
    if border_intensity > MAX_BORDER_INTENSITY:
        return (
            f"the background is white (mean border intensity {border_intensity:.2f}, limit "
            f"{MAX_BORDER_INTENSITY}); invert it, so that the subject is white on black"
        )
    return ""


def _diagnose_shading(gray_border: float, shaded_body: float, dark_body: float) -> str:
    for fraction, limit, region in (
        (gray_border, MAX_GRAY_BORDER_FRACTION, "border"),
        (shaded_body, MAX_SHADED_BODY_FRACTION, "body"),
    ):
        if fraction > limit:
            return (
                f"the frames look like photographs ({fraction:.0%} of the {region} is grey, limit "
                f"{limit:.0%}); segment them into white-on-black silhouettes"
            )
    if dark_body > MAX_DARK_BODY_FRACTION:
        return (
            f"{dark_body:.0%} of the body is dark grey (limit {MAX_DARK_BODY_FRACTION:.0%}), as in "
            "photographs, or in part labels that were resized or saved as JPEG; "
            "make the whole body white"
        )
    return ""
