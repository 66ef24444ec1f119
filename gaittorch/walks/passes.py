"""Split a stream of masks, or a silhouette sequence, into tracklets."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import numpy as np
import torch
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning, RejectionReason
from gaittorch.ops.segments import Spans, make_chunks
from gaittorch.transforms.alignment import CROPPED_HEIGHT
from gaittorch.transforms.samples import MIN_SIDE, as_sequence, inspect_intensities
from gaittorch.walks.components import collect_runs, find_components
from gaittorch.walks.single_subject_check import is_single_tracklet
from gaittorch.walks.tracker import MAX_BODIES, MAX_JUMP, Detection, Track, Tracker
from gaittorch.walks.trajectory import (
    Trajectory,
    draw_body_thumbnails,
    find_multi_subject_frames,
    is_person_shaped,
    split_trajectory,
)

MIN_SECONDS, MIN_FRAMES = 0.6, 5  # fully visible: about one step
MAX_PASS_BYTES = 2**28
MAX_CROPPED_SWAY = 0.15  # of the frame height; a body that moves less is not entering or leaving
MIN_UNCLIPPED_FRAMES = 30  # not touching an edge: enough to form a sequence

# For silhouettes, which have no timestamps.
DEFAULT_FRAME_RATE = 25
MIN_VISIBLE_FRAMES = 10  # a shorter tracklet does not justify a split
MIN_MOVING_AREA_RATIO, MIN_STATIC_AREA_RATIO = 0.1, 0.7  # to the main subject's area
MOVING_DISTANCE = (
    0.8  # in body heights; the displacement at which a tracklet fully counts as moving
)
MIN_CLUTTER_TRACKS = 3  # small tracks


@dataclass(frozen=True, eq=False)
class Pass:
    """A tracklet: one subject walking in one direction, or another tracked object.

    Attributes:
        frames: `(T, h, w)` uint8, 0 or 255, on the masks' device: this body only, at the masks'
            scale. A frame is blank where the body overlaps another or is clipped by the scene.
        track: The track ID, from 1. It stays the same while a subject remains in view.
        start, end: The times of the first and the last frame, in seconds.
        times: `(T,)` float64, evenly spaced, on the CPU. Each frame is the mask nearest its time.
        boxes: `(T, 4)` int64, on the CPU: the left, top, right and bottom of each frame in the
            masks. Right and bottom are exclusive, and a box may extend beyond the masks.
        dropped: Why it was rejected, as a `RejectionReason`, which is a string. None if valid.
    """

    frames: Tensor
    track: int
    start: float
    end: float
    times: Tensor
    boxes: Tensor
    dropped: RejectionReason | None = None


def find_passes(
    chunks: Iterable[tuple[Tensor, Tensor]], *, name: str = "the masks"
) -> Iterator[Pass]:
    """Track all subjects in a stream of masks, and yield their tracklets as their tracks end.

    Args:
        chunks: Pairs of masks `(T, H, W)`, bool or uint8 with 0 as the background, and their
            times `(T,)` in seconds. The result does not depend on the chunk boundaries.
        name: The stream's name in warnings.

    Raises:
        GaitError: If the masks have a wrong shape or dtype, or their times decrease.
    """
    tracker, last_time = None, -math.inf
    for masks, times in chunks:
        if tracker is None:
            size, device = masks.shape[1:], masks.device
        _check_chunk(masks, times, size, last_time)
        tracker = tracker or Tracker(size[1])
        components_by_frame = find_components(masks.view(torch.uint8), 0)
        for components, time in zip(components_by_frame, times.tolist(), strict=True):
            if time > last_time:  # some containers give two frames one time
                for finished in tracker.step(components, time):
                    yield from _split_track(finished, tracker, size[0], device)
            last_time = time
    if tracker:
        for finished in tracker.finish():
            yield from _split_track(finished, tracker, size[0], device)
        if tracker.overflow_frame_count >= MIN_FRAMES:
            message = (
                f"{name}: up to {tracker.max_person_count} people are in view at once, over the "
                f"limit of {MAX_BODIES}; the smallest are left out of "
                f"{tracker.overflow_frame_count} frames, so crop the video to include them"
            )
            warnings.warn(GaitWarning(message, "too many people"), stacklevel=2)


def split_walk(walk: Tensor) -> list[Pass] | None:
    """Split a silhouette sequence at turns, stops and changes of subject.

    Args:
        walk: Silhouettes `(T, H, W)`.

    Returns:
        The tracklets by start, with frame indices as their times. None means that `walk` should
        be used as it is. That includes invalid silhouettes, which alignment diagnoses better.

    Raises:
        UnusableWalkError: If `walk` does not have the shape of a sequence.

    Examples:
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> walk = render_walk(Person())
        >>> split_walk(walk) is None
        True
        >>> len(split_walk(torch.cat([walk, walk.flip(2)])))
        2
    """
    walk = as_sequence(walk, "the walk").detach()
    if is_single_tracklet(walk):
        return None
    (max_value,), (reason,) = inspect_intensities(walk, Spans.from_tensor(walk))
    if reason:
        return None
    threshold = max_value / 2 if walk.is_floating_point() else max_value // 2
    times = torch.arange(len(walk), dtype=torch.float64, device="cpu") / DEFAULT_FRAME_RATE
    chunks = make_chunks(len(walk), walk[0].nbytes, walk.device)
    stream = ((walk[chunk] > threshold, times[chunk]) for chunk in chunks)
    candidates = list(map(_convert_to_frame_indices, find_passes(stream)))
    tracklets = sorted(_filter_small_tracklets(candidates), key=lambda x: (x.start, x.track))
    # Clutter around a body can look like a second head, or like a change of subject.
    small_tracks = {x.track for x in candidates} - {x.track for x in tracklets}
    is_cluttered = len(small_tracks) >= MIN_CLUTTER_TRACKS
    if not is_cluttered and any(x.dropped is RejectionReason.OVERLAP for x in tracklets):
        return tracklets
    pairs = pairwise(x for x in tracklets if x.dropped is not RejectionReason.OVERLAP)
    is_single = all(
        _is_continuation(x, y) and (is_cluttered or x.track == y.track) for x, y in pairs
    )
    return None if is_single else tracklets


def _is_continuation(first: Pass, second: Pass) -> bool:
    """Return whether `second` starts when and where `first` ends."""
    shift = (second.boxes[0] - first.boxes[-1]).view(2, 2).sum(0).abs().max() / 2
    is_near = bool(shift < MAX_JUMP * first.frames.shape[1])
    return is_near and (first.end + 1, first.dropped) == (second.start, second.dropped)


def _convert_to_frame_indices(tracklet: Pass) -> Pass:
    times = (tracklet.times * DEFAULT_FRAME_RATE).round()
    return replace(tracklet, start=float(times[0]), end=float(times[-1]), times=times)


def _filter_small_tracklets(tracklets: list[Pass]) -> list[Pass]:
    """Remove the small artifacts of poor segmentation, which alignment tolerates."""
    with_areas = [(x, area) for x in tracklets if (area := _compute_median_area(x))]
    if not with_areas:
        return []
    accepted = [(x, area) for x, area in with_areas if not x.dropped] or with_areas
    main, main_area = max(accepted, key=lambda pair: len(pair[0].frames) * pair[1])

    def get_min_area_ratio(tracklet: Pass) -> float:
        if tracklet.track == main.track:
            return MIN_MOVING_AREA_RATIO
        if tracklet.dropped is RejectionReason.NOT_A_PERSON:
            return MIN_STATIC_AREA_RATIO
        shift = int((tracklet.boxes[-1] - tracklet.boxes[0]).abs().max())
        distances = MOVING_DISTANCE / 4, MOVING_DISTANCE
        ratios = MIN_STATIC_AREA_RATIO, MIN_MOVING_AREA_RATIO
        return float(np.interp(shift / tracklet.frames.shape[1], distances, ratios))

    return [x for x, area in with_areas if area >= get_min_area_ratio(x) * main_area]


def _compute_median_area(tracklet: Pass) -> float:
    """Return the body's median area in pixels, or 0 if it is visible in too few frames."""
    # `count_nonzero` would first copy every pixel into 64 bits.
    areas = tracklet.frames.sign().sum(2, dtype=torch.int16).sum(1)
    visible = areas[areas > 0]
    return float(visible.median()) if len(visible) >= MIN_VISIBLE_FRAMES else 0


def _check_chunk(masks: Tensor, times: Tensor, size: Sequence[int], last_time: float) -> None:
    if masks.ndim != 3 or masks.dtype not in (torch.bool, torch.uint8):
        raise GaitError(
            f"masks must be (T, H, W), bool or uint8, not {tuple(masks.shape)} of {masks.dtype}"
        )
    if masks.shape[1:] != size:
        raise GaitError(f"the masks change size, from {tuple(size)} to {tuple(masks.shape[1:])}")
    if times.shape != masks.shape[:1]:
        raise GaitError(f"{len(masks)} masks need as many times, not {tuple(times.shape)}")
    seconds = np.array([last_time, *times.tolist()])
    if not (np.isfinite(seconds[1:]).all() and (np.diff(seconds) >= 0).all()):
        raise GaitError("the masks' times must be finite, and must not go backwards")


def _split_track(
    finished: Track, tracker: Tracker, frame_height: int, device: torch.device
) -> Iterator[Pass]:
    """Yield a finished track's tracklets, both valid and rejected."""
    track, all_detections = finished.track_id, finished.detections
    detections = _filter_clipped(all_detections, frame_height)
    if len(detections) < 2:
        if all_detections[-1].time - all_detections[0].time >= MIN_SECONDS:
            yield from _render_tracklets(all_detections, track, RejectionReason.AT_THE_EDGE, device)
        return
    rows = [(detection.time, detection.body.x, *detection.body.box) for detection in detections]
    time, x, top, bottom, left, right = np.array(rows).T
    trajectory = Trajectory(time, x, top, bottom)
    sketches = draw_body_thumbnails(
        [detection.body for detection in detections], trajectory, device
    )
    min_frames = max(MIN_FRAMES, trajectory.to_frame_count(MIN_SECONDS))
    solo_indices = np.flatnonzero(~find_multi_subject_frames(trajectory, sketches))
    if not is_person_shaped(trajectory, right - left, sketches):
        yield from _render_tracklets(detections, track, RejectionReason.NOT_A_PERSON, device)
        return
    reason: RejectionReason | None
    if finished.is_group or len(solo_indices) < min(min_frames, len(detections)):
        # If the head is outside the frame, two legs can look like two subjects.
        is_top_clipped = ((top == 0) & (bottom < frame_height)).mean() > 0.5
        reason = RejectionReason.AT_THE_EDGE if is_top_clipped else RejectionReason.OVERLAP
        yield from _render_tracklets(detections, track, reason, device)
        return
    detections = [detections[index] for index in solo_indices]
    trajectory = Trajectory(*(values[solo_indices] for values in trajectory))
    for start, stop, is_standing, is_new_subject in split_trajectory(
        trajectory, sketches[solo_indices]
    ):
        track = tracker.assign_new_id(track) if is_new_subject else track
        reason = RejectionReason.TOO_SHORT if stop - start < min_frames else None
        reason = RejectionReason.STANDING if is_standing else reason
        yield from _render_tracklets(detections[start:stop], track, reason, device)


def _filter_clipped(detections: list[Detection], frame_height: int) -> list[Detection]:
    """Remove the detections that the scene's edge clips."""
    top, bottom, x, touches_side = np.array(
        [(s.body.box.top, s.body.box.bottom, s.body.x, s.touches_side) for s in detections]
    ).T
    is_clipped = touches_side > 0
    for touches in (top == 0, bottom == frame_height):
        # If the head or feet usually touch an edge, that is the camera's framing and is accepted,
        # unless the other frames are enough to form a sequence.
        is_clipped |= touches & (
            touches.mean() <= 0.5 or (~touches & (touches_side == 0)).sum() >= MIN_UNCLIPPED_FRAMES
        )
    # In a view that is cropped to the body, the sides clip the feet at every stride.
    is_centered = touches_side.mean() > 0.5 or np.ptp(x) < MAX_CROPPED_SWAY * frame_height
    if np.median(bottom - top) >= CROPPED_HEIGHT * frame_height and is_centered:
        is_clipped[:] = False
    return list(compress(detections, ~is_clipped))


def _render_tracklets(
    detections: Sequence[Detection],
    track: int,
    reason: RejectionReason | None,
    device: torch.device,
) -> Iterator[Pass]:
    """Yield the tracklet of these detections, or several if it would exceed `MAX_PASS_BYTES`."""
    frame, time, top, bottom, left, right = np.array(
        [(s.frame, s.time, *s.body.box) for s in detections]
    ).T
    # A blank border tells alignment that the body is not clipped.
    height, width = (max(MIN_SIDE, int(side.max()) + 2) for side in (bottom - top, right - left))
    count = int(frame[-1] - frame[0]) + 1
    if count * height * width > MAX_PASS_BYTES and len(detections) > 1:
        for part in (detections[: len(detections) // 2], detections[len(detections) // 2 :]):
            yield from _render_tracklets(part, track, reason, device)
        return
    times = np.linspace(time[0], time[-1], count)
    nearest = np.interp(times, time, frame).round()
    source_indices = np.searchsorted(frame, nearest)
    visible = np.flatnonzero(frame[source_indices] == nearest)
    corners = np.stack([(left + right - width) // 2, (top + bottom - height) // 2], axis=1)
    corners = np.stack([np.interp(nearest, frame, side) for side in corners.T], axis=1)
    boxes = torch.from_numpy(corners).long().repeat(1, 2) + torch.tensor([0, 0, width, height])

    runs = collect_runs([detections[index].body for index in source_indices[visible]], device)
    frame_indices = torch.from_numpy(visible).to(device)[runs.frame]
    x, y = boxes.to(device)[frame_indices, :2].unbind(1)
    row_offsets = (frame_indices * height + runs.row - y) * width - x
    edges = torch.zeros(count * height * width, dtype=torch.uint8, device=device)
    edges[row_offsets + runs.start] = 255
    edges[row_offsets + runs.stop] = 1  # the cumulative sum wraps around to 0
    frames = edges.view(count, height, width).cumsum_(2)
    yield Pass(
        frames, track, float(time[0]), float(time[-1]), torch.from_numpy(times), boxes, reason
    )
