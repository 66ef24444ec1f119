"""Measure a body's size, shape and periodic motion, for the quality check.

A silhouette is reduced to a profile of horizontal bands, which is invariant to position and scale.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.filters import compute_cross_correlation
from gaittorch.ops.segments import Spans, arange_like
from gaittorch.transforms.batch import FrameMetadata, FrameStatus
from gaittorch.transforms.cycles import MAX_PERIOD, MIN_PERIOD, remove_trend

PROFILE_BAND_COUNT = 32
HEAD = slice(0, 4)
FACE = slice(2, 5)
SHOULDERS = slice(6, 9)
TRUNK = slice(6, 20)
ARMS = slice(9, 18)
CALVES = slice(22, 28)  # where the feet are if the floor reflects them
SHINS = slice(26, 32)
FEET = slice(28, 32)
MOVING_PARTS = (FEET, CALVES, ARMS, HEAD)  # in the order of `BodyMeasurements`

MIN_LINE_MASS = 0.06  # of the largest row or column sum; less is noise beside the body
CONCAVITY_RADII = (2, 3, 4, 6, 8, 11)  # bands
FULL_FRAME_FRACTION = 0.95  # of the frame's height and width
# In a frontal view the feet shift sideways once per cycle. In others they separate once per step.
MIN_LATERAL_POWER_RATIO = 1.5  # the offset's power over the mean of its own and the spread's
MAX_LAG = 32  # frames
PERIOD_COUNT = 45  # candidates, from the shortest step to the longest cycle


class Periodicity(NamedTuple):
    """The strongest periodic component of a body part's profile."""

    amplitude: float  # root mean square, in body heights
    score: float  # its fraction of the variance times the root of the frame count; 0.5 for noise


class BodyMeasurements(NamedTuple):
    """Statistics of a sequence's usable frames. Widths are in body heights unless named pixels."""

    height_pixels: float  # the median, in the input
    width_pixels: float
    full_frame_fraction: float  # of the frames, in which the body's box fills the frame
    mean_width: float
    head_width: float
    trunk_width: float  # at its widest
    feet_width: float
    shoulder_widening: float  # the widening below the top, minus that above the bottom
    shin_solidity: float  # 1 if the legs never separate
    concavity: float
    asymmetry: float
    width_variation: float  # the relative variation of head and trunk width at the feet's period
    cycle_length: float  # frames, estimated from the feet
    feet: Periodicity
    calves: Periodicity
    arms: Periodicity
    head: Periodicity


def find_extent(line_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return the body's first line and its length, from `(n, lines)` row or column sums."""
    is_body = (line_sums > MIN_LINE_MASS * line_sums.amax(1, keepdim=True)).byte()
    first = is_body.argmax(1)
    return first, line_sums.shape[1] - is_body.flip(1).argmax(1) - first


def compute_row_moments(images: Tensor) -> Tensor:
    """Return the `(n, 3, H)` moments of order 0, 1 and 2 in x of each row of `(n, H, W)`."""
    x = arange_like(images.shape[2], images) - (images.shape[2] - 1) / 2
    return torch.stack([torch.ones_like(x), x, x * x + 1 / 12]) @ images.mT


def compute_profiles(moments: Tensor, top: Tensor, height: Tensor) -> Tensor:
    """Return the `(n, 3, PROFILE_BAND_COUNT)` profiles of bodies of `height` rows from `top`.

    The channels are in body heights: the filled width; the spread, which is the width of a solid
    row of the same variance and so includes gaps; and the offset from the body's centroid.
    """
    mass, first_moment, second_moment = _average_bands(moments, top, height).unbind(1)
    safe_mass = mass.clamp_min(1e-2)
    centroid = first_moment.sum(1, keepdim=True) / safe_mass.sum(1, keepdim=True)
    variance = second_moment / safe_mass - (first_moment / safe_mass).square()
    spread = (12 * variance).clamp_min(0).sqrt()
    offset = (first_moment - mass * centroid) / safe_mass
    return torch.stack([mass, spread, offset], dim=1) / height[:, None, None]


def _average_bands(rows: Tensor, top: Tensor, height: Tensor) -> Tensor:
    """Average `(n, k, H)` over equal bands of the `height` rows from `top`."""
    band_height = height.to(rows.dtype)[:, None, None] / PROFILE_BAND_COUNT
    edges = top[:, None, None] + band_height * arange_like(PROFILE_BAND_COUNT + 1, rows)
    row = edges.long().clamp_max(rows.shape[2] - 1)
    index = row.expand(-1, rows.shape[1], -1)
    integrals = rows.cumsum(2).gather(2, index) + (edges - row - 1) * rows.gather(2, index)
    return integrals.diff() / band_height


def compute_concavity(spread: Tensor) -> Tensor:
    """Return the depth of the deepest concavity of `(n, bands)` widths, relative to their maximum.

    A neck, a waist or separated legs are concave. A convex shape is not, nor is a mean of such.
    """
    spread = F.avg_pool1d(spread, 3, stride=1)  # suppresses pixel quantization
    depths = [
        (spread[:, : -2 * radius] + spread[:, 2 * radius :]) / 2 - spread[:, radius:-radius]
        for radius in CONCAVITY_RADII
    ]
    return torch.cat(depths, dim=1).amax(1) / spread.amax(1)


def compute_asymmetry(spread: Tensor) -> Tensor:
    """Return the relative change of `(n, bands)` widths under a vertical flip."""
    return (spread - spread.flip(1)).abs().mean(1) / spread.mean(1)


def measure_bodies(frames: Tensor, spans: Spans, metadata: FrameMetadata) -> list[BodyMeasurements]:
    """Measure each sequence of `(F, H, W)` frames in [0, 1]; undefined for an empty one."""
    is_usable = spans.pad(metadata.frame_statuses == FrameStatus.NONE)
    sizes, profiles = _measure_frames(frames.float(), metadata)
    sizes = spans.pad(sizes).masked_fill_(~is_usable[..., None], torch.nan)
    profiles = spans.pad(profiles).masked_fill_(~is_usable[..., None, None], 0)
    mean_profiles = profiles.sum(1) / is_usable.sum(1)[:, None, None]
    columns = [
        _measure_size(sizes, is_usable, metadata.size),
        _measure_shape(mean_profiles),
        *_measure_motion(profiles, mean_profiles, is_usable),
    ]
    table, part_count = torch.cat(columns, dim=1).cpu(), len(MOVING_PARTS)
    groups = table.tensor_split([-2 * part_count, -part_count], dim=1)
    return [
        BodyMeasurements._make([*scalars, *map(Periodicity, amplitudes, scores, strict=True)])
        for scalars, amplitudes, scores in zip(*(group.tolist() for group in groups), strict=True)
    ]


def _measure_frames(frames: Tensor, metadata: FrameMetadata) -> tuple[Tensor, Tensor]:
    """Return each body's `(F, 2)` height and width in the input, and its undistorted profile."""
    y_scale, x_scale = metadata.size[0] / frames.shape[1], metadata.size[1] / frames.shape[2]
    moments = compute_row_moments(frames)
    top, height = find_extent(moments[:, 0])
    sizes = torch.stack([height * y_scale, find_extent(frames.sum(1))[1] * x_scale], dim=1)
    # A body that alignment has resampled fills the height, and keeps its aspect ratio.
    is_resampled = metadata.boxes[:, 0] > 0
    height = height.masked_fill(is_resampled, frames.shape[1])
    profiles = compute_profiles(moments, top * ~is_resampled, height)
    profiles *= torch.where(is_resampled, 1, x_scale / y_scale)[:, None, None]
    return torch.where(is_resampled[:, None], metadata.boxes, sizes), profiles


def _measure_size(sizes: Tensor, is_usable: Tensor, frame_size: tuple[int, int]) -> Tensor:
    fills_height, fills_width = (
        sizes[..., axis] >= FULL_FRAME_FRACTION * side for axis, side in enumerate(frame_size)
    )
    fraction = (fills_height & fills_width).sum(1) / is_usable.sum(1)
    return torch.cat([sizes.nanquantile(0.5, dim=1, interpolation="lower"), fraction[:, None]], 1)


def _measure_shape(profiles: Tensor) -> Tensor:
    """Return the `(n, 8)` fields of `BodyMeasurements` from `mean_width` to `asymmetry`."""
    width, spread, _ = profiles.unbind(1)
    # Holes corrupt the filled width and stray components the spread, so the larger result is used.
    flip_change = profiles[:, :2] - profiles[:, :2].flip(2)
    columns = [
        width.mean(1),
        width[:, HEAD].mean(1),
        spread[:, TRUNK].topk(4).values.mean(1),
        width[:, FEET].mean(1),
        (flip_change[..., SHOULDERS].mean(2) - flip_change[..., FACE].mean(2)).amax(1),
        width[:, SHINS].sum(1) / spread[:, SHINS].sum(1),
        compute_concavity(spread),
        compute_asymmetry(spread),
    ]
    return torch.stack(columns, dim=1)


def _measure_motion(profiles: Tensor, mean_profiles: Tensor, is_usable: Tensor) -> list[Tensor]:
    """Return `(n, 2)` width variation and cycle length, `(n, 4)` amplitudes and `(n, 4)` scores."""
    detrended = remove_trend(profiles.flatten(2), is_usable[..., None].float())
    width, spread, offset = detrended.view_as(profiles).unbind(2)
    edges = torch.stack([spread, 2 * offset], dim=2)
    # The signals are each moving part's edges, the feet's offset, and two relative widths.
    signals = [edges[..., part].flatten(2) for part in MOVING_PARTS]
    signals.append(edges[:, :, 1, FEET])
    for part in (HEAD, ARMS):
        mean_width = mean_profiles[:, None, 0, part].mean(2, keepdim=True).clamp_min(1e-3)
        signals.append(width[..., part].mean(2, keepdim=True) / mean_width)
    channels = torch.cat(signals, dim=2).mT[..., None]  # one FFT for all signals
    products = compute_cross_correlation(channels, channels)[..., : MAX_LAG + 1]
    groups = products.split([signal.shape[2] for signal in signals], dim=1)
    products = torch.stack([group.mean(1) for group in groups], dim=1)
    frame_counts, part_count = is_usable.sum(1, keepdim=True), len(MOVING_PARTS)
    ratio = (2 * MAX_PERIOD / MIN_PERIOD) ** (1 / (PERIOD_COUNT - 1))
    periods = MIN_PERIOD / 2 * ratio ** arange_like(PERIOD_COUNT, products)
    spectra = _estimate_spectra(products, is_usable, periods)
    variance = products[..., 0] / frame_counts
    power, peak = spectra[:, :part_count].clamp_min(0).max(2)
    scores = power / variance[:, :part_count].clamp_min(1e-12) * frame_counts.sqrt()
    power_at_feet_peak = spectra[:, part_count:].take_along_dim(peak[:, :1, None], dim=2)[..., 0]
    is_lateral = power_at_feet_peak[:, 0] > MIN_LATERAL_POWER_RATIO * power[:, 0]
    cycle_length = torch.where(is_lateral, 1, 2) * periods[peak[:, 0]]
    # Periodic variation counts only by as much as it exceeds the other changes of width.
    variation = (2 * power_at_feet_peak[:, 1:] - variance[:, -2:]).amin(1).clamp_min(0).sqrt()
    return [torch.stack([variation, cycle_length], dim=1), power.sqrt(), scores]


def _estimate_spectra(products: Tensor, is_usable: Tensor, periods: Tensor) -> Tensor:
    """Return the variance of the best sinusoid of each period, from `(n, k, lags)` products.

    Lag 0 is omitted, which removes the noise that is independent between frames.
    """
    products, weights = products[..., 1:], is_usable[..., None].float()
    pair_counts = compute_cross_correlation(weights, weights)[:, None, 1 : MAX_LAG + 1].round()
    cosines = torch.outer(arange_like(pair_counts.shape[2], products) + 1, math.tau / periods).cos()
    return products @ cosines / (pair_counts @ cosines.square()).clamp_min(1)
