"""A fast test on subsampled silhouettes, which lets most sequences skip tracking.

Lengths are in body heights, and frame counts refer to the subsampled frames.
"""

import numpy as np
from torch import Tensor

from gaittorch.transforms.alignment import CROPPED_HEIGHT
from gaittorch.walks.trajectory import FloatArray, Trajectory, find_change_points, find_turns

FRAME_STRIDE = 3
TARGET_ROW_COUNT, MAX_PIXEL_STRIDE = 48, 4
CHUNK_FRAME_COUNT = 256  # converted to float at once
MIN_FRAME_COUNT = 4
WINDOW_FRAME_COUNT = 8

MAX_CROP_ASPECT = 1.5  # width over height, of a frame that is cropped to one body
MIN_MASS_RATIO = 0.3  # of the typical mass; a frame with less is empty, or its body is leaving
MASS_QUANTILES = (0.1, 0.5, 0.9)  # unlike a bounding box, these are robust to noise
QUANTILE_HEIGHT = 0.72  # the height between the outer quantiles
MAX_WIDTH, MAX_MEDIAN_WIDTH = 0.55, 0.34  # between the outer quantiles
MAX_EMPTY_ROW_FRACTION = 0.25  # between the outer quantiles
MAX_STEP_DEVIATION = 0.2  # from the median displacement between frames
OFFSET_WEIGHT = 8  # of a row's horizontal offset, relative to its mass
MIN_TOTAL_DISTANCE = 0.4  # a subject who moves less stays in place, as on a treadmill
MAX_STANDING_DISTANCE = 0.05  # in one window
MIN_CONTRAST, MIN_MOVING_CONTRAST = 2.5, 6.0  # perspective also changes a moving subject's shape


def is_single_tracklet(silhouettes: Tensor) -> bool:
    """Return True if `(T, H, W)` frames clearly are one tracklet, False if they need tracking."""
    stride = min(MAX_PIXEL_STRIDE, max(1, silhouettes.shape[1] // TARGET_ROW_COUNT))
    _, height, width = (subsampled := silhouettes[::FRAME_STRIDE, ::stride, ::stride]).shape
    rows, columns, row_moments = _compute_projections(subsampled)
    mass = rows.sum(1)
    frames = np.flatnonzero(mass * mass.sum() > MIN_MASS_RATIO * (mass @ mass))
    if len(frames) < MIN_FRAME_COUNT:
        return True
    rows, columns = rows[frames], columns[frames]
    if width <= MAX_CROP_ASPECT * height and (rows > 0).mean() >= CROPPED_HEIGHT:
        return True
    (top, _, bottom), (left, x, right) = _compute_quantiles(rows), _compute_quantiles(columns)
    body_height = (bottom - top) / QUANTILE_HEIGHT
    widths = np.sort((right - left) / body_height)
    if widths[-2] > MAX_WIDTH or widths[len(widths) // 2] > MAX_MEDIAN_WIDTH:
        return False
    relative_y = (np.arange(height) - top[:, None]) / (bottom - top)[:, None]
    empty_fractions = ((rows == 0) & (relative_y > 0) & (relative_y < 1)).sum(1) / (bottom - top)
    if np.sort(empty_fractions)[-2] > MAX_EMPTY_ROW_FRACTION:
        return False
    is_inside = (columns[:, 0] == 0) & (columns[:, -1] == 0)
    trajectory = Trajectory(*np.stack([frames, x, top, top + body_height])[:, is_inside])
    if is_inside.sum() >= MIN_FRAME_COUNT and not _is_steady(trajectory):
        return False
    is_upper = (relative_y.mean(0) < 0.5) & rows.any(0)
    offsets = row_moments[frames][:, is_upper] - rows[:, is_upper] * x[:, None]
    features = np.hstack([rows[:, is_upper], offsets * OFFSET_WEIGHT / body_height[:, None]])
    is_moving = max(np.ptp(x), np.ptp(body_height)) > MIN_TOTAL_DISTANCE * body_height.mean()
    min_contrast = MIN_MOVING_CONTRAST if is_moving else MIN_CONTRAST
    return not find_change_points(features, WINDOW_FRAME_COUNT, min_contrast)


def _compute_projections(frames: Tensor) -> list[FloatArray]:
    """Binarize each frame, and return its row sums, its column sums and each row's sum of x."""
    pixels = frames.contiguous().cpu().numpy()
    threshold = pixels.max() // 2 if pixels.dtype == np.uint8 else pixels.max() / 2
    y_ones, x_ones = (np.ones(side, np.float32) for side in pixels.shape[1:])
    x, sums = x_ones.cumsum() - 0.5, []
    for start in range(0, len(pixels), CHUNK_FRAME_COUNT):
        masks = (pixels[start : start + CHUNK_FRAME_COUNT] > threshold).astype(np.float32)
        sums.append((masks @ x_ones, y_ones @ masks, masks @ x))
    return [np.concatenate(chunks) for chunks in zip(*sums, strict=True)]


def _compute_quantiles(counts: FloatArray) -> FloatArray:
    """Return the `(3, T)` subpixel positions of `MASS_QUANTILES` in `(T, n)` histograms."""
    cumulative = counts.cumsum(1, dtype=np.float64)
    targets = np.outer(MASS_QUANTILES, cumulative[:, -1])
    index, frame = (cumulative < targets[..., None]).sum(2), np.arange(len(counts))
    return np.asarray(index + 1 - (cumulative[frame, index] - targets) / counts[frame, index])


def _is_steady(trajectory: Trajectory) -> bool:
    """Return whether a trajectory has no jump, turn or stop."""
    intervals = np.diff(trajectory.time)
    speeds = np.diff(trajectory.x) / trajectory.height[1:] / intervals
    median_speed = np.sort(speeds)[len(speeds) // 2]
    if (np.abs(speeds - median_speed) * intervals).max() > MAX_STEP_DEVIATION:
        return False
    path = trajectory.compute_path(1)
    if find_turns(path):
        return False
    distances = np.abs(path[WINDOW_FRAME_COUNT:] - path[:-WINDOW_FRAME_COUNT]).sum(1)
    is_in_place = np.abs(path[-1] - path[0]).sum() < MIN_TOTAL_DISTANCE
    return bool(is_in_place or (distances > MAX_STANDING_DISTANCE).all())
