"""Analysis of a finished track: what it shows, and where it stops, turns or switches identity.

Shapes are compared on square thumbnails that the body fills from top to bottom. A thumbnail's mean
is the body's area over its squared height, which is 0.12 to 0.3 for a person.

Lengths are in body heights, unless a name says otherwise.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gaittorch.ops.run_length import draw_runs
from gaittorch.walks.components import Component, collect_runs

type FloatArray = NDArray[np.float64]

THUMBNAIL_SIDE = 32  # pixels

# The shape of a person.
MAX_BODY_WIDTH = 0.9
MIN_AREA_RATIO, MAX_AREA_RATIO = 0.07, 0.45  # the area over the squared height
MAX_HEIGHT_JITTER = 0.08  # the mean absolute change of log height between frames

# A second subject in the same body.
MIN_PAIR_AREA_RATIO = 0.225
MIN_HEAD_HEIGHT, MIN_VALLEY_DEPTH = 0.7, 0.06  # in the top profile of two heads
PAIR_WINDOW_SECONDS = 0.5  # two heads must be visible for most of this time
MAX_HIDDEN_SECONDS = 3.0  # before and after that, one subject may be hidden behind the other
MIN_MERGE_GROWTH = 1.25  # of the area ratio between two frames, when two bodies merge
MAX_AREA_FACTOR = 1.35  # times the track's median area ratio

# Turns.
PATH_SMOOTHING_SECONDS = 0.5
CAMERA_DISTANCE = 2.0  # assumed, to convert a change of height to a distance walked
MIN_CORNER_DISTANCE = 0.3  # from a straight path
MIN_TURN_ANGLE = math.radians(70)
TURN_MARGIN_SECONDS = 0.15  # discarded on each side of a turn
MIN_FLIP_CHANGE = 0.24  # the fraction of the mean shape that changes when a subject turns around
MAX_MIRRORED_CHANGE = 0.75  # the fraction of that change that remains after mirroring

# Stops.
STOP_WINDOW_SECONDS = 1.0
MAX_STANDING_SPEED = 0.12  # per second
MAX_STANDING_VARIANCE = 1e-3  # of a pixel in the lower half of a thumbnail
MAX_STANDING_VARIANCE_RATIO = 0.2  # of the same subject's variance while moving
EDGE_NOISE_VARIANCE = 0.02

# Identity switches, found by comparing the mean shapes before and after each frame.
SHAPE_WINDOW_SECONDS = 0.8
MIN_SWITCH_CONTRAST = 4.5  # see `find_change_points`
MIN_CHANGE_TO_VARIANCE = 0.7
QUANTIZATION_CHANGE = 8.0  # rounding to whole pixels can cause this much change
MIN_ABRUPT_FRACTION = 0.8  # of the change, which must occur at once
HEAD_WEIGHT = 20  # of the head's vertical position, relative to a thumbnail pixel
MAX_HEIGHT_STEP = 0.04  # between two frames of a well segmented body
MAX_TURN_GROWTH = 0.07  # of log height across a turn; more is another subject


class Trajectory(NamedTuple):
    """A body's position in each of T frames, in pixels. Each field has the shape `(T,)`."""

    time: FloatArray
    x: FloatArray
    top: FloatArray
    bottom: FloatArray

    @property
    def height(self) -> FloatArray:
        return self.bottom - self.top

    def to_frame_count(self, seconds: float) -> int:
        """Convert `seconds` to a number of frames, at least 1."""
        return max(1, round(seconds / float(np.median(np.diff(self.time)))))

    def compute_path(self, radius: int) -> FloatArray:
        """Return `(T, 3)` positions in body heights: x, y and the depth towards the camera.

        x is median-filtered over `radius` frames on each side. The other two are noisier, because
        heads and feet drop out, and use twice that radius.
        """
        x = _filter_median(self.x, radius)
        y, height = (_filter_median(values, 2 * radius) for values in (self.bottom, self.height))
        steps = np.diff([x, y], prepend=[x[:1], y[:1]]) / height
        return np.stack([*steps.cumsum(1), CAMERA_DISTANCE * np.log(height)], axis=1)


def draw_body_thumbnails(
    bodies: Sequence[Component], trajectory: Trajectory, device: torch.device
) -> FloatArray:
    """Draw the bodies centered, as `(T, THUMBNAIL_SIDE, THUMBNAIL_SIDE)` in [0, 1]."""
    # The height is smoothed, so that flickering feet or shadows do not change the scale suddenly.
    radius = min(trajectory.to_frame_count(SHAPE_WINDOW_SECONDS), len(trajectory.time))
    height = _compute_moving_average(np.pad(trajectory.height, radius, "symmetric"), 2 * radius + 1)
    origin = torch.from_numpy(np.stack([trajectory.top, trajectory.x - height / 2], axis=1))
    scale = torch.from_numpy(THUMBNAIL_SIDE / height).to(device)
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    return (
        draw_runs(collect_runs(bodies, device), origin.to(device), scale, size)
        .cpu()
        .double()
        .numpy()
    )


def is_person_shaped(trajectory: Trajectory, widths: FloatArray, thumbnails: FloatArray) -> bool:
    """Return whether a track has a person's proportions. `widths` is `(T,)`, in pixels."""
    # Foliage and the edges of a shaken background are stationary, and their size fluctuates.
    is_stationary = np.ptp(trajectory.x) < np.median(trajectory.height)
    is_flickering = np.abs(np.diff(np.log(trajectory.height))).mean() > MAX_HEIGHT_JITTER
    is_upright = np.median(widths / trajectory.height) <= MAX_BODY_WIDTH
    has_person_area = MIN_AREA_RATIO < np.median(thumbnails.mean((1, 2))) < MAX_AREA_RATIO
    return bool(is_upright and has_person_area and not (is_stationary and is_flickering))


def find_multi_subject_frames(trajectory: Trajectory, thumbnails: FloatArray) -> NDArray[np.bool_]:
    """Mark the frames that include a second subject, who never separated and so has no track."""
    time, ratios = trajectory.time, thumbnails.mean((1, 2))
    is_pair = _has_two_heads(thumbnails) & (ratios > MIN_PAIR_AREA_RATIO)
    radius = trajectory.to_frame_count(PAIR_WINDOW_SECONDS / 2)
    pair_frames = np.flatnonzero(_filter_median(1.0 * is_pair, radius))
    is_multiple = ratios > MAX_AREA_FACTOR * np.median(ratios)
    if len(pair_frames):
        # The second subject is assumed present until a gap in time or a jump in area.
        is_jump = np.abs(np.diff(np.log(ratios.clip(MIN_AREA_RATIO)))) > np.log(MIN_MERGE_GROWTH)
        segment_ids = np.append(0, (is_jump | (np.diff(time) > PAIR_WINDOW_SECONDS)).cumsum())
        following = np.searchsorted(pair_frames, np.arange(len(ratios)))
        for indices in (following - 1, following):
            nearest = pair_frames.take(indices, mode="clip")
            is_close = np.abs(time[nearest] - time) < MAX_HIDDEN_SECONDS
            is_multiple |= (segment_ids[nearest] == segment_ids) & is_close
    return np.asarray(is_multiple)


def _has_two_heads(thumbnails: FloatArray) -> NDArray[np.bool_]:
    """Return whether the top profile of each thumbnail has two peaks with a valley between them."""
    profile = np.maximum.accumulate(thumbnails > 0.5, axis=1).mean(1)
    # A head is at least 3 columns wide. A narrower peak is noise, or half of a head with a hole.
    eroded = sliding_window_view(np.pad(profile, ((0, 0), (1, 1))), 3, axis=1).min(2)
    left_peak = np.maximum.accumulate(eroded, axis=1)
    right_peak = np.maximum.accumulate(eroded[:, ::-1], axis=1)[:, ::-1]
    lower_peak = np.minimum(left_peak, right_peak)
    is_valley = (lower_peak >= MIN_HEAD_HEIGHT) & (lower_peak - profile >= MIN_VALLEY_DEPTH)
    return np.asarray(is_valley.any(1))


def split_trajectory(
    trajectory: Trajectory, thumbnails: FloatArray
) -> Iterator[tuple[int, int, bool, bool]]:
    """Split a track at its stops, turns and identity switches.

    Yields:
        `(start, stop, is_standing, is_new_subject)` for each segment of frames.
    """
    path = trajectory.compute_path(trajectory.to_frame_count(PATH_SMOOTHING_SECONDS / 2))
    side = thumbnails.shape[1]
    legs = thumbnails[:, side // 2 :, side // 8 : -side // 8].reshape(len(path), -1)
    is_standing = _find_standing_frames(trajectory.time, path, legs)
    window = max(4, trajectory.to_frame_count(SHAPE_WINDOW_SECONDS))
    boundaries = (np.flatnonzero(np.diff(is_standing)) + 1).tolist()
    for start, stop in pairwise([0, *boundaries, len(path)]):
        if is_standing[start]:
            yield start, stop, True, False
            continue
        moving = Trajectory(*(values[start:stop] for values in trajectory))
        segments = _split_moving_segment(moving, path[start:stop], thumbnails[start:stop], window)
        for low, high, is_new_subject in segments:
            yield start + low, start + high, False, is_new_subject


def _split_moving_segment(
    trajectory: Trajectory, path: FloatArray, thumbnails: FloatArray, window: int
) -> Iterator[tuple[int, int, bool]]:
    """Yield `(start, stop, is_new_subject)` between the turns and the identity switches."""
    time, height, top = trajectory.time, trajectory.height, trajectory.top
    upper_body = thumbnails[:, : thumbnails.shape[1] // 2].reshape(len(path), -1)
    head = HEAD_WEIGHT * (np.diff(top, prepend=top[0]) / height).cumsum()
    changes = find_change_points(np.column_stack([upper_body, head]), window, MIN_SWITCH_CONTRAST)
    # Shapes are unreliable where heads and feet drop out. One jump may be the change itself.
    is_jump = np.abs(np.diff(height)) > np.maximum(MAX_HEIGHT_STEP * height[1:], 2)
    changes = [index for index in changes if is_jump[index - window :][: 2 * window].sum() <= 1]
    turns = find_turns(path)
    turns += [flip for flip in _find_flips(thumbnails, window) if _is_isolated(flip, turns, window)]
    switches = [index for index in changes if _is_isolated(index, turns, window)]
    log_height, start, is_new_subject = np.log(height), 0, False
    for index in sorted(turns + switches):
        margin = 0 if index in switches else TURN_MARGIN_SECONDS
        stop, next_start = np.searchsorted(time, time[index] + [-margin, margin]).tolist()
        if start < stop:
            yield start, stop, is_new_subject
            is_new_subject = False
        growth = np.median(log_height[index:][:window]) - np.median(log_height[:index][-window:])
        is_abrupt = not _is_isolated(index, changes, window)
        is_new_subject |= index in switches or bool(is_abrupt and abs(growth) > MAX_TURN_GROWTH)
        start = next_start
    if start < len(path):
        yield start, len(path), is_new_subject


def find_change_points(features: FloatArray, window: int, min_contrast: float) -> list[int]:
    """Return the frames at which `(T, n)` features change abruptly, for at least `window` frames.

    The contrast is the change between two adjacent windows over that between the halves of each.
    Features are weighted by inverse variance, so that a swinging arm's pixels count for less.
    """
    if len(features) < 2 * window:
        return []
    means = _compute_moving_average(features, window)
    half_means = _compute_moving_average(features, window // 2)
    variance = _compute_moving_average(features**2, window) - means**2
    variance = (variance[window:] + variance[:-window]) / 2
    weights = 1 / (variance + EDGE_NOISE_VARIANCE)
    change = means[window:] - means[:-window]
    inner_change = (half_means[: len(means)] - half_means[-len(means) :]) ** 2
    pair_sums = features[1:] + features[:-1]
    local_change = (pair_sums[2:] - pair_sums[:-2])[window - 2 :][: len(change)] / 2
    between = (change**2 * weights).sum(1)
    within = ((inner_change[window:] + inner_change[:-window]) / 2 * weights).sum(1)
    abrupt = (local_change * change * weights).sum(1)
    noise = np.maximum(min_contrast * within, MIN_CHANGE_TO_VARIANCE * (variance * weights).sum(1))
    is_change = (between > noise + QUANTIZATION_CHANGE) & (abrupt > MIN_ABRUPT_FRACTION * between)
    return _find_peaks(is_change * abrupt, window)


def _find_flips(thumbnails: FloatArray, window: int) -> list[int]:
    """Return the frames at which the mean shape is mirrored: a turn, even without displacement."""
    if len(thumbnails) < 2 * window:
        return []
    means = _compute_moving_average(thumbnails, window)
    before, after = means[:-window], means[window:]
    change, mirrored_change = (np.abs(before - x).sum((1, 2)) for x in (after, after[..., ::-1]))
    is_large = change > MIN_FLIP_CHANGE * (before + after).sum((1, 2)) / 2
    return _find_peaks(is_large * (MAX_MIRRORED_CHANGE * change - mirrored_change), window)


def find_turns(path: FloatArray) -> list[int]:
    """Return the indices at which the heading of a `(T, 3)` path changes by `MIN_TURN_ANGLE`."""
    corners = [0, *_find_corners(path), len(path) - 1]
    if len(corners) == 2:
        return []
    directions = np.diff(path[corners], axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-9)
    turns, heading = [], directions[0]
    for corner, direction in zip(corners[1:-1], directions[1:], strict=True):
        if heading @ direction < math.cos(MIN_TURN_ANGLE):  # small angles accumulate
            turns.append(corner)
            heading = direction
    return turns


def _find_corners(path: FloatArray) -> list[int]:
    """Run Ramer-Douglas-Peucker simplification, with distances to the segment, not to the line."""
    corners, segments = [], [(0, len(path) - 1)]
    while segments:
        first, last = segments.pop()
        offsets, chord = path[first : last + 1] - path[first], path[last] - path[first]
        projections = (offsets @ chord / max(chord @ chord, 1e-9)).clip(0, 1)
        squared_distances = ((offsets - projections[:, None] * chord) ** 2).sum(1)
        if squared_distances.max() >= MIN_CORNER_DISTANCE**2:
            corners.append(first + int(squared_distances.argmax()))
            segments += [(first, corners[-1]), (corners[-1], last)]
    return sorted(corners)


def _find_standing_frames(
    time: FloatArray, path: FloatArray, legs: FloatArray
) -> NDArray[np.bool_]:
    """Mark the frames of every time window in which neither the body nor its legs move."""
    first = np.flatnonzero(time + STOP_WINDOW_SECONDS <= time[-1])
    last = np.searchsorted(time, time[first] + STOP_WINDOW_SECONDS)
    first, last = first[last - first >= 4], last[last - first >= 4]
    middle = (first + last) // 2
    distance = sum(np.linalg.norm(path[end] - path[middle], axis=1) for end in (first, last))
    is_slow = distance < MAX_STANDING_SPEED * (time[last] - time[first])
    if not is_slow.any():
        return np.zeros(len(time), bool)

    def average_windows(values: FloatArray) -> FloatArray:
        sums = _compute_prefix_sums(values)
        return np.asarray((sums[last] - sums[first]) / (last - first)[:, None])

    # Edge noise is independent between frames, so it cancels in the lag-1 autocovariance. A
    # swinging leg cancels only at a low frame rate, and then its variance exceeds any edge's.
    squared_mean = average_windows(legs[1:]) * average_windows(legs[:-1])
    covariance = (average_windows(legs[1:] * legs[:-1]) - squared_mean).mean(1)
    variance = (average_windows(legs[1:] ** 2) - squared_mean).mean(1)
    motion = np.maximum(covariance, variance - EDGE_NOISE_VARIANCE)
    walking_motion = 0.0 if is_slow.all() else np.median(motion[~is_slow])
    max_motion = max(MAX_STANDING_VARIANCE, MAX_STANDING_VARIANCE_RATIO * walking_motion)
    is_standing = is_slow & (motion < max_motion)
    increments = np.zeros(len(time) + 1)
    np.add.at(increments, first[is_standing], 1)
    np.add.at(increments, last[is_standing] + 1, -1)
    return increments.cumsum()[:-1] > 0


def _find_peaks(scores: FloatArray, window: int) -> list[int]:
    """Return the frames of the best positive scores, `window` apart. Score 0 is frame `window`."""
    peaks: list[int] = []
    for index in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)].tolist():
        if _is_isolated(index + window, peaks, window):
            peaks.append(index + window)
    return peaks


def _is_isolated(index: int, others: list[int], min_distance: int) -> bool:
    return all(abs(index - other) >= min_distance for other in others)


def _filter_median(values: FloatArray, radius: int) -> FloatArray:
    """Return the running median over `radius` values on each side, with symmetric padding."""
    radius = min(radius, len(values))
    padded = np.concatenate([values[:radius][::-1], values, values[::-1][:radius]])
    return np.asarray(np.sort(sliding_window_view(padded, 2 * radius + 1))[:, radius])


def _compute_prefix_sums(values: FloatArray) -> FloatArray:
    """Return the sums of the first 0, 1, ..., T rows."""
    return np.concatenate([np.zeros_like(values[:1]), values.cumsum(0)])


def _compute_moving_average(values: FloatArray, window: int) -> FloatArray:
    sums = _compute_prefix_sums(values)
    return np.asarray((sums[window:] - sums[:-window]) / window)
