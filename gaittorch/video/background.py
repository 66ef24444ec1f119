"""The background model: a temporal median of keyframes that excludes slowly moving subjects."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.backends import is_launch_bound
from gaittorch.transforms.masks import dilate_masks
from gaittorch.video.crops import Crop, resize_frames
from gaittorch.video.decoding import FrameBatch
from gaittorch.video.registration import (
    COARSE_SIGMA,
    TILE_SIZE,
    Registration,
    apply_gaussian_blur,
    detect_camera_motion,
    estimate_median,
    register_frames,
)
from gaittorch.walks.components import find_components

LOOKAHEAD_SECONDS = 4.0  # the frames of this interval are buffered
HISTORY_SECONDS = 4.0
UPDATE_SECONDS = 1.0  # the interval between background updates
MAX_EMPTY_KEYFRAME_SECONDS = 60.0  # the age up to which a keyframe without subjects is reused
KEYFRAME_COUNT = 15
THUMBNAIL_PIXELS = 8000

MIN_CHANGE = 4 / 255
NOISE_MARGIN = 2.5  # median absolute deviations

# A plain median is better for a subject who covers a pixel for a shorter time, or in fewer frames.
MIN_STATIONARY_SECONDS = 2.5
MAX_OCCLUDED_FRACTION = 0.4
# Thumbnail rows and columns. A coat without texture shows no motion between the head and the legs.
OCCUPANCY_KERNEL_SIZE = (9, 3)
MAX_SUBJECT_WIDTH = 0.7  # of the frame's width; a wider change is camera motion
MAX_SUBJECT_COUNT = 8


class Keyframe(NamedTuple):
    time: float
    frame: Tensor  # (1, 3, H, W) uint8
    thumbnail: Tensor  # (1, 3, h, w) float


class Background:
    """A background thumbnail. Full resolution is computed only for the crops that need it.

    Args:
        keyframes: An odd number, in time order.
        empty_keyframe: An earlier keyframe without subjects, which replaces the first one.
    """

    def __init__(self, keyframes: Sequence[Keyframe], empty_keyframe: Keyframe | None) -> None:
        interval = (keyframes[-1].time - keyframes[0].time) / len(keyframes)
        keyframes = [empty_keyframe or keyframes[0], *keyframes[1:]]
        self.frames = [keyframe.frame for keyframe in keyframes]
        thumbnails = torch.cat([keyframe.thumbnail for keyframe in keyframes])
        self.stabilization = register_frames(compute_median(thumbnails), thumbnails).invert()
        stabilized = self.stabilization.apply(thumbnails)
        motion = _threshold_change(_measure_change(stabilized - stabilized.roll(-1, 0)))
        motion[-1] = False  # the last keyframe does not precede the first
        self.occluded = _find_occupied_pixels(motion | motion.roll(1, 0))
        self.occluded[0] &= empty_keyframe is None
        is_occupied = self.occluded.flatten(1).any(1).tolist()
        empty_indices = [index for index, occupied in enumerate(is_occupied) if not occupied]
        self.empty_keyframe = keyframes[empty_indices[-1]] if empty_indices else None
        self.occluded &= self.occluded.sum(0).amax() * interval > MIN_STATIONARY_SECONDS
        self.thumbnail = compute_masked_median(stabilized, self.occluded)
        # Temporal noise of each pixel: foliage, screens and the sensor.
        self.noise = compute_median(_measure_change(stabilized - self.thumbnail) * ~self.occluded)

    def render_crop(self, crop: Crop, registration: Registration) -> Tensor:
        """Return the background of `crop` in each registered frame, `(T, 3, *crop.size)`."""
        transform = crop.get_transform(self.frames[0])
        images = self.stabilization.crop(transform).apply(crop.extract(*self.frames))
        occluded = crop.extract_from_thumbnails(self.occluded, self.frames[0])
        background = compute_masked_median(images, occluded)
        return registration.crop(transform).apply(background).clamp_(0, 1)


class BatchChanges(NamedTuple):
    """A batch of frames, and how it differs from its background."""

    batch: FrameBatch
    background: Background
    registration: Registration  # from the background to each frame
    changed: Tensor  # (T, 1, h, w) bool, at the thumbnails' size
    has_camera_motion: bool


def detect_changes(batches: Iterable[FrameBatch]) -> Iterator[BatchChanges]:
    """Compare each batch with a rolling background. Output lags input by `LOOKAHEAD_SECONDS`."""
    pending: deque[tuple[FrameBatch, Tensor]] = deque()
    keyframes: deque[Keyframe] = deque()
    background, update_time = None, -math.inf

    def compare_oldest_batch() -> BatchChanges:
        nonlocal background, update_time
        batch, thumbnails = pending.popleft()
        time = float(batch.times[0])
        if background is None or time - update_time >= UPDATE_SECONDS:
            while len(keyframes) > KEYFRAME_COUNT and keyframes[0].time < time - HISTORY_SECONDS:
                keyframes.popleft()
            empty = background.empty_keyframe if background else None
            if empty and not time - MAX_EMPTY_KEYFRAME_SECONDS < empty.time < time:
                empty = None
            background, update_time = Background(_select_keyframes(keyframes), empty), time
        registration = register_frames(background.thumbnail, thumbnails)
        residuals = thumbnails - registration.apply(background.thumbnail)
        changed = _threshold_change(_measure_change(residuals), background.noise)
        has_camera_motion = detect_camera_motion(thumbnails, residuals)
        return BatchChanges(batch, background, registration, changed, has_camera_motion)

    for batch in batches:
        height, width = batch.frames.shape[2:]
        scale = min(1, math.sqrt(THUMBNAIL_PIXELS / (height * width)))
        height, width = (max(2 * TILE_SIZE, round(scale * side)) for side in (height, width))
        thumbnails = resize_frames(batch.frames, (height, width))
        pending.append((batch, thumbnails))
        # The first keyframes are sampled more densely, so that a short clip has enough.
        stride = 4 if len(keyframes) < KEYFRAME_COUNT else len(thumbnails)
        for index in range(0, len(thumbnails), stride):
            frame, thumbnail = batch.frames[index : index + 1], thumbnails[index : index + 1]
            keyframes.append(Keyframe(float(batch.times[index]), frame.clone(), thumbnail))
        while len(pending) > 1 and batch.times[-1] - pending[0][0].times[-1] >= LOOKAHEAD_SECONDS:
            yield compare_oldest_batch()
    while pending:
        yield compare_oldest_batch()


def _select_keyframes(keyframes: Sequence[Keyframe]) -> list[Keyframe]:
    """Return an odd number of evenly spaced keyframes."""
    count = min(KEYFRAME_COUNT, len(keyframes) - 1 + len(keyframes) % 2)
    return [keyframes[(2 * index + 1) * len(keyframes) // (2 * count)] for index in range(count)]


def _measure_change(residuals: Tensor) -> Tensor:
    """High-pass filter `(n, 3, h, w)`, and return the largest magnitude over the channels."""
    return (residuals - apply_gaussian_blur(residuals, COARSE_SIGMA)).abs_().amax(1, keepdim=True)


def _threshold_change(change: Tensor, pixel_noise: Tensor | None = None) -> Tensor:
    noise = estimate_median(change)
    if pixel_noise is not None:
        noise = pixel_noise.maximum(noise)
    return change > MIN_CHANGE + NOISE_MARGIN * noise


def _find_occupied_pixels(motion: Tensor) -> Tensor:
    """Fill each upright region of `(n, 1, h, w)` bool motion masks.

    A subject who approaches the camera covers the same pixels for many seconds, and only the
    outline moves.
    """
    dilated = dilate_masks(motion.cpu(), OCCUPANCY_KERNEL_SIZE)  # many small steps are CPU work
    occupied = torch.zeros_like(dilated)
    max_width = MAX_SUBJECT_WIDTH * motion.shape[3]
    for index, components in enumerate(find_components(dilated[:, 0].byte(), 0)):
        for box in (component.box for component in components[:MAX_SUBJECT_COUNT]):
            if box.width < min(box.height - OCCUPANCY_KERNEL_SIZE[0], max_width):
                region = index, 0, slice(box.top, box.bottom), slice(box.left, box.right)
                occupied[region] |= _fill_gaps(_fill_gaps(dilated[region], 0), 1)
    return occupied.to(motion.device)


def _fill_gaps(mask: Tensor, dim: int) -> Tensor:
    """Set every pixel between the first and the last true pixel along `dim`."""
    counts = mask.cumsum(dim)
    return mask | ((counts > 0) & (counts < mask.sum(dim, keepdim=True)))


def compute_median(images: Tensor) -> Tensor:
    """Return the median `(1, ...)` of `(n, ...)` images, for odd n, by forgetful selection.

    Among n // 2 + 2 values, neither the minimum nor the maximum is the median, so the next value
    replaces both. On whole images this is much faster than `torch.median`.
    """
    if is_launch_bound(images.nbytes, images.device):
        return images.sort(0).values[len(images) // 2, None]
    count = len(images) // 2 + 2
    candidates, remaining = list(images[:count].split(1)), list(images[count:].unsqueeze(1))
    while len(candidates) > 1:
        first, second, *others = candidates
        minimum, maximum, candidates = first.minimum(second), first.maximum(second), []
        for image in others:
            minimum, image = minimum.minimum(image), minimum.maximum(image)
            maximum, image = maximum.maximum(image), maximum.minimum(image)
            candidates.append(image)
        if remaining:
            candidates.append(remaining.pop())
    return candidates[0]


def compute_masked_median(images: Tensor, occluded: Tensor) -> Tensor:
    """Return the median of `(n, 3, H, W)` floats, ignoring the `(n, 1, H, W)` occluded pixels.

    Pixels that are occluded in every image are interpolated along their row.
    """
    occluded_counts = occluded.sum(0)
    if occluded_counts.amax() <= MAX_OCCLUDED_FRACTION * len(images):
        return compute_median(images)
    # Occluded values alternate between +2 and -2, so that they cancel out in the median.
    extremes = occluded.cumsum(0).remainder_(2) * 4.0 - 2
    median = compute_median(torch.where(occluded, extremes, images))
    return _interpolate_rows(median, occluded_counts == len(images))


def _interpolate_rows(image: Tensor, is_missing: Tensor) -> Tensor:
    width = image.shape[3]
    x = torch.arange(width, device=image.device)
    left = torch.where(is_missing, -1, x).cummax(2).values
    right = torch.where(is_missing, width, x).flip(2).cummin(2).values.flip(2)
    left, right = left.where(left >= 0, right), right.where(right < width, left)
    left_values, right_values = (
        image.gather(3, end.clamp(0, width - 1).expand_as(image)) for end in (left, right)
    )
    weights = (x - left) / (right - left).clamp_min(1) * (right > left)
    return left_values.lerp(right_values, weights).clamp_(0, 1)
