"""Multi-subject tracking on connected components.

No subject is tracked through an overlap. The subjects' tracks pause, the merged body is tracked as
a group, and each body that leaves the group starts a new track. A new track is linked to a paused
one only if position, speed and size are unambiguous. The same rule bridges an occlusion or a
segmentation dropout.

Lengths are in body heights and speeds in body heights per second, unless a name says otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from gaittorch.walks.components import Box, Component, exclude_components, group_components

MAX_BODIES = 16  # the largest of a frame
MIN_HEIGHT_PIXELS = 12
MIN_HEIGHT_RATIO = 0.25  # of the tallest body's height, for a body to be counted as a person

# A track's life cycle.
MIN_TRACK_SECONDS = 0.3  # a shorter track is noise
MAX_MISSED_SECONDS = 0.3  # a track without a detection for longer is paused
MAX_PAUSE_SECONDS = 3.0
MIN_VISIBLE_AREA_RATIO = 0.3  # of a track's area; with less, it has left by the frame's side
# A long track is emitted in segments, to bound memory. Its tail is kept, to form a full tracklet.
SEGMENT_SECONDS, TAIL_SECONDS = 20.0, 4.0
MAX_RUN_COUNT = 2**21

# Association between consecutive frames.
SMOOTHING_SECONDS = 0.3  # the time constant of the moving averages of speed and size
MAX_JUMP = 0.22  # from the predicted position
MAX_SPEED = 2.0  # allowed until the speed has been estimated
SPEED_TOLERANCE = 0.35  # between two estimates of one speed
SEARCH_MARGIN = 0.08  # on both sides of the predicted box
MIN_OVERLAP = 0.25  # of the smaller of two boxes
MAX_AREA_JITTER = 0.1  # a stationary track with more is clutter
MAX_FRAGMENT_DISTANCE = 0.35
MAX_FRAGMENT_GROWTH = 1.2  # of the track's height and area, after a fragment is merged

# Merging and splitting of subjects.
MIN_MERGE_AREA_RATIO = 0.12  # of a body's area; a smaller object does not corrupt its silhouette
MIN_SPLIT_HEIGHT_RATIO, MIN_SPLIT_AREA_RATIO = 0.55, 0.25  # of the smaller body to the larger
MIN_SPLIT_DISTANCE = 0.15
MIN_GROUP_AREA_FACTOR = 1.15  # times a single subject's area
MIN_SINGLE_FRACTION = 0.75  # of a single subject's frames, in which the area is below that

# Linking of a new track to a paused one.
LINK_AGES = (MIN_TRACK_SECONDS, 0.6, 1.0)  # seconds, at which a link is attempted
LINK_WINDOW_SECONDS = 0.8  # of the paused track, to which a line is fitted
MIN_UNOCCLUDED_AREA_RATIO = 0.7  # of the largest area
LINK_POSITION_TOLERANCE = 0.2
LINK_DRIFT_TOLERANCE = 0.12  # added to that for each second of the pause
LINK_SIZE_TOLERANCE = 0.1
MIN_LINK_COST_RATIO = 1.6  # of every other pairing to the best


class Detection(NamedTuple):
    """A body in one frame."""

    frame: int
    time: float  # seconds
    body: Component
    touches_side: bool  # whether it touches the frame's left or right edge


@dataclass(eq=False)
class Track:
    """The detections of one subject or of one group, and the state that predicts the next."""

    detections: list[Detection]
    start_time: float
    height: float  # pixels; this and the next three are moving averages
    area: float
    speed: float = 0.0  # pixels per second, to the right
    area_jitter: float = 0.0  # the absolute change of log area between frames
    track_id: int = 0  # 0 until the track is confirmed
    is_paused: bool = False
    is_from_group: bool = False  # it left a group, so it is a subject however short it is
    member_ratio: float = 0.0  # for a possible group, its largest member's `area_height_ratio`
    is_group: bool = False  # whether it certainly contains several subjects
    link_attempt_count: int = 0
    run_count: int = 0

    @property
    def last(self) -> Detection:
        return self.detections[-1]

    @property
    def is_subject(self) -> bool:
        return bool(self.track_id or self.is_from_group or self.member_ratio)

    @property
    def is_linkable(self) -> bool:
        return self.link_attempt_count < len(LINK_AGES) and not self.member_ratio

    @property
    def is_clutter(self) -> bool:
        """Whether it flickers without moving, as foliage does."""
        is_stationary = abs(self.speed) < SPEED_TOLERANCE * self.height
        return self.area_jitter > MAX_AREA_JITTER and is_stationary

    @property
    def timeout_seconds(self) -> float:
        """The time without a detection after which a paused track ends."""
        if self.member_ratio:
            return 2 * MIN_TRACK_SECONDS
        return (
            MAX_PAUSE_SECONDS + LINK_AGES[-1] if self.track_id and not self.last.touches_side else 0
        )

    def predict_box(self, time: float, margin: float = 0.0) -> Box:
        top, bottom, left, right = box = self.last.body.box
        shift = self.speed * (time - self.last.time)
        # A body whose head or legs were just lost is still searched for at its full height.
        y_pad, x_pad = max(0.0, self.height - box.height), margin * self.height
        return Box(top - y_pad, bottom + y_pad, left + shift - x_pad, right + shift + x_pad)

    def compute_match_cost(self, body: Component, time: float) -> float:
        """Return the distance of `body` from the predicted position, where 1 is the limit."""
        previous, elapsed = self.last.body, time - self.last.time
        limit = MAX_JUMP + elapsed * (MAX_SPEED if len(self.detections) < 3 else SPEED_TOLERANCE)
        dx = body.x - previous.x - self.speed * elapsed
        dy = min(abs(body.box.top - previous.box.top), abs(body.box.bottom - previous.box.bottom))
        size = max(self.height, previous.box.width, body.box.height)
        return max(abs(dx), dy / 2) / (limit * size)

    def add_detection(self, detection: Detection) -> None:
        body, previous, elapsed = detection.body, self.last.body, detection.time - self.last.time
        weight = max(1 - math.exp(-elapsed / SMOOTHING_SECONDS), 1 / len(self.detections))
        self.speed += weight * ((body.x - previous.x) / elapsed - self.speed)
        self.height += weight * (body.box.height - self.height)
        self.area += weight * (body.area - self.area)
        self.area_jitter += weight * (abs(math.log(body.area / previous.area)) - self.area_jitter)
        self.run_count += len(body.runs[0])
        self.detections.append(detection)


class Tracker:
    """Associates the components of consecutive frames, which are `frame_width` pixels wide.

    Attributes:
        overflow_frame_count: The number of frames with more than `MAX_BODIES` people.
        max_person_count: The most people in any of those frames.
    """

    def __init__(self, frame_width: int) -> None:
        self._frame_width = frame_width
        self._tracks: list[Track] = []
        self._emitted: list[Track] = []
        self._ids = count(1)
        self._frame, self._time = -1, -math.inf
        self.overflow_frame_count = self.max_person_count = 0

    def step(self, components: Sequence[Component], time: float) -> list[Track]:
        """Process one frame. Return the tracks, and segments of long tracks, that it completes."""
        self._frame, self._time = self._frame + 1, time
        for track in list(self._tracks):
            elapsed = time - track.last.time
            is_missed = track.last.frame < self._frame - 1 or elapsed > 2 * MAX_MISSED_SECONDS
            if elapsed > MAX_MISSED_SECONDS and is_missed:
                track.is_paused = True
            if track.is_paused and elapsed > track.timeout_seconds:
                self._end_track(track)
        active_tracks = [track for track in self._tracks if not track.is_paused]
        boxes = [track.predict_box(time) for track in active_tracks if track.track_id]
        bodies = group_components(components, boxes if len(boxes) > 1 else ())
        if len(bodies) > MAX_BODIES and (person_count := _count_people(bodies)) > MAX_BODIES:
            self.overflow_frame_count += 1
            self.max_person_count = max(self.max_person_count, person_count)
        self._assign_bodies(active_tracks, bodies[:MAX_BODIES])
        for track in [track for track in self._tracks if not track.is_paused]:
            self._confirm_track(track)
            self._emit_old_segment(track)
        emitted, self._emitted = self._emitted, []
        return emitted

    def finish(self) -> list[Track]:
        """End and return the tracks that are still open."""
        for track in list(self._tracks):
            self._end_track(track)
        return self._emitted

    def assign_new_id(self, track_id: int) -> int:
        """Replace `track_id` with a new ID, after an identity switch was found in that track."""
        new_id = next(self._ids)
        for track in self._tracks:
            if track.track_id == track_id:
                track.track_id = new_id
        return new_id

    def _assign_bodies(self, tracks: list[Track], bodies: list[Component]) -> None:
        """Match each track to the body with the highest Dice overlap with its predicted box."""
        matches: list[list[Track]] = [[] for _ in bodies]
        for track in tracks:
            box = track.predict_box(self._time, SEARCH_MARGIN)
            overlaps = [
                (box.compute_intersection_area(body.box) / (box.area + body.box.area), index)
                for index, body in enumerate(bodies)
                if _has_overlap(box, body.box)
            ]
            if overlaps:
                matches[max(overlaps)[1]].append(track)
        unmatched = [body for body, matched in zip(bodies, matches, strict=True) if not matched]
        for body, matched in zip(bodies, matches, strict=True):
            if matched:
                consumed = self._update_tracks(matched, body, unmatched)
                unmatched = exclude_components(unmatched, consumed)
        for body in unmatched:
            self._start_track(body)

    def _update_tracks(
        self, tracks: list[Track], body: Component, unmatched: list[Component]
    ) -> list[Component]:
        """Update the tracks that match `body`. Return the `unmatched` bodies that this consumes."""
        track, *others = sorted(tracks, key=lambda item: (not item.is_subject, -item.area))
        members = [track, *(other for other in others if _are_merging(track, other, body))]
        for other in others:
            other.is_paused = True
        # A subject who enters by the side is often fragmented, so that ratio is unreliable.
        ratios = [
            member.member_ratio or member.area / member.height**2
            for member in members
            if member.member_ratio or not member.last.touches_side
        ]
        if len(members) > 1 and ratios:
            track.is_paused = True
            self._update_group(body, max(ratios))
            return []

        box = track.predict_box(self._time, SEARCH_MARGIN)
        neighbors = [other for other in unmatched if _has_overlap(box, other.box)]
        unpack = [other for other in neighbors if _are_separate_subjects(body, other, track)]
        if unpack and (track.member_ratio or _is_area_conserved(track, body, unpack)):
            self._split_track(track, [body, *unpack])
            return unpack

        fragments = [other for other in neighbors if _is_missing_fragment(track, body, other)]
        body = reduce(Component.merge, fragments, body)
        detection = self._make_detection(body)
        if (
            detection.touches_side
            and body.area < MIN_VISIBLE_AREA_RATIO * track.area
            and track.track_id
        ):
            track.detections.append(detection)
            self._end_track(track)  # the next body to enter there may be another subject
        elif track.compute_match_cost(body, self._time) <= 1:
            track.add_detection(detection)
        else:
            track.is_paused = True
            self._start_track(body, member_ratio=track.member_ratio)
        return fragments

    def _make_detection(self, body: Component) -> Detection:
        touches_side = body.box.left == 0 or body.box.right == self._frame_width
        return Detection(self._frame, self._time, body.pack(), touches_side)

    def _start_track(
        self, body: Component, *, member_ratio: float = 0.0, is_from_group: bool = False
    ) -> None:
        if body.box.height >= MIN_HEIGHT_PIXELS:
            track = Track([self._make_detection(body)], self._time, body.box.height, body.area)
            track.member_ratio, track.is_from_group = member_ratio, is_from_group
            self._tracks.append(track)

    def _update_group(self, body: Component, member_ratio: float) -> None:
        """Resume a nearby group, or start one. Subjects side by side merge again at every step."""
        for group in self._tracks:
            is_resumable = group.member_ratio and group.is_paused and group.last.frame < self._frame
            if is_resumable and _has_overlap(group.predict_box(self._time), body.box):
                group.is_paused = False
                group.add_detection(self._make_detection(body))
                return
        self._start_track(body, member_ratio=member_ratio)

    def _split_track(self, track: Track, bodies: list[Component]) -> None:
        """Pause a track that has turned out to contain several subjects, and start one for each."""
        track.is_paused = True
        ratio = max(body.area_height_ratio for body in bodies)
        single_count = (
            0 if track.member_ratio else _count_single_detections(track.detections, ratio)
        )
        if single_count:
            del track.detections[single_count:]
        else:
            track.member_ratio, track.is_group = track.member_ratio or ratio, True
        for body in bodies:
            self._start_track(body, is_from_group=True)

    def _confirm_track(self, track: Track) -> None:
        """Give an ID to a track that is old enough: that of a paused track, or else a new one."""
        age = track.last.time - track.start_time
        if track.member_ratio and not track.track_id and age >= MAX_PAUSE_SECONDS:
            track.track_id = next(self._ids)
        is_due = track.is_linkable and age >= LINK_AGES[track.link_attempt_count]
        if not is_due or len(track.detections) < 4:
            return
        track.link_attempt_count += 1
        if predecessor := _find_predecessor(track, self._tracks):
            self._tracks.remove(predecessor)
            track.detections[:0] = predecessor.detections
            track.run_count += predecessor.run_count
            track.track_id, track.link_attempt_count = predecessor.track_id, len(LINK_AGES)
        track.track_id = track.track_id or next(self._ids)
        if track.is_from_group:  # a brief overlap that has ended is not reported
            self._tracks = [
                other
                for other in self._tracks
                if other.track_id or not (other.is_paused and other.is_group)
            ]

    def _emit_old_segment(self, track: Track) -> None:
        start = track.detections[0].time
        duration, max_duration = track.last.time - start, SEGMENT_SECONDS + TAIL_SECONDS
        is_too_large = duration > max_duration or track.run_count > MAX_RUN_COUNT
        if track.track_id and duration and is_too_large:
            end = start + duration * SEGMENT_SECONDS / max_duration
            stop = sum(detection.time < end for detection in track.detections)
            self._emit_track(track, track.detections[:stop])
            del track.detections[:stop]
            track.run_count = sum(len(detection.body.runs[0]) for detection in track.detections)
            track.link_attempt_count = len(LINK_AGES)

    def _end_track(self, track: Track) -> None:
        self._tracks.remove(track)
        if track.member_ratio and track.last.time - track.start_time >= LINK_WINDOW_SECONDS:
            track.track_id = track.track_id or next(self._ids)
        if track.track_id:
            self._emit_track(track, track.detections)

    def _emit_track(self, track: Track, detections: list[Detection]) -> None:
        is_group = track.is_group
        if track.member_ratio and not is_group:
            # A group that never splits may be one subject, whose other member was only noise.
            max_ratio = MIN_GROUP_AREA_FACTOR * track.member_ratio
            singles = [item for item in detections if item.body.area_height_ratio <= max_ratio]
            is_group = len(singles) < MIN_SINGLE_FRACTION * len(detections)
            detections = detections if is_group else singles
        if detections:
            self._emitted.append(replace(track, detections=detections, is_group=is_group))


def _count_people(bodies: Sequence[Component]) -> int:
    """Count the upright bodies that are too tall to be segmentation noise."""
    min_height = max(MIN_HEIGHT_PIXELS, MIN_HEIGHT_RATIO * max(body.box.height for body in bodies))
    return sum(body.box.height >= max(min_height, body.box.width) for body in bodies)


def _has_overlap(first: Box, second: Box) -> bool:
    return first.compute_intersection_area(second) > MIN_OVERLAP * min(first.area, second.area)


def _are_merging(track: Track, other: Track, body: Component) -> bool:
    """Return whether two tracks that both match `body` are two objects, not fragments of one."""
    if not other.is_subject or other.area < MIN_MERGE_AREA_RATIO * track.area:
        return False
    if other.area < track.area / 2 and other.is_clutter:
        return False
    if other.last.frame < track.last.frame and not other.track_id:
        return False
    y_gap, _ = track.last.body.box.compute_gaps(other.last.body.box)
    is_stacked = -y_gap < 0.3 * min(track.height, other.height)
    has_same_speed = abs(track.speed - other.speed) < SPEED_TOLERANCE * body.box.height / 2
    return not (is_stacked and has_same_speed)


def _are_separate_subjects(first: Component, second: Component, track: Track) -> bool:
    """Return whether two bodies that emerge from `track` are two subjects, not fragments of one."""
    min_height, max_height = sorted((first.box.height, second.box.height))
    min_area, max_area = sorted((first.area, second.area))
    if abs(first.x - second.x) < MIN_SPLIT_DISTANCE * max_height:
        return False
    if track.member_ratio:
        return min_area > MIN_MERGE_AREA_RATIO * max_area
    return (
        -first.box.compute_gaps(second.box)[0] > min_height / 2
        and min_height > MIN_SPLIT_HEIGHT_RATIO * max(max_height, track.height)
        and min_area > MIN_SPLIT_AREA_RATIO * max_area
    )


def _is_area_conserved(track: Track, body: Component, others: list[Component]) -> bool:
    """Return whether the track's area is divided among these bodies, so that none is new."""
    max_area = (body.area + sum(other.area for other in others)) / MIN_UNOCCLUDED_AREA_RATIO
    return MIN_GROUP_AREA_FACTOR * body.area < track.area < max_area or len(track.detections) < 4


def _is_missing_fragment(track: Track, body: Component, fragment: Component) -> bool:
    return (
        body.box.merge(fragment.box).height < MAX_FRAGMENT_GROWTH * track.height
        and body.area + fragment.area < MAX_FRAGMENT_GROWTH * track.area
        and abs(fragment.x - body.x) < MAX_FRAGMENT_DISTANCE * track.height
    )


def _count_single_detections(detections: list[Detection], member_ratio: float) -> int:
    """Count the detections before the body's `area_height_ratio` grew beyond one subject's."""
    times = np.array([detection.time for detection in detections])
    ratios = np.array([detection.body.area_height_ratio for detection in detections])
    touches_side = np.array([detection.touches_side for detection in detections])
    is_doubtful = (ratios > MIN_GROUP_AREA_FACTOR * member_ratio) | touches_side
    window_starts = np.searchsorted(times, times - LINK_WINDOW_SECONDS)
    window_sizes = np.arange(len(times)) + 1 - window_starts
    cumulative = np.concatenate([[0], is_doubtful.cumsum()])
    doubtful_counts = cumulative[1:] - cumulative[window_starts]
    is_single = (doubtful_counts <= (1 - MIN_SINGLE_FRACTION) * window_sizes) & ~is_doubtful
    indices = np.flatnonzero(is_single & (times - times[0] >= LINK_WINDOW_SECONDS))
    return int(indices[-1]) + 1 if len(indices) else 0


def _find_predecessor(new_track: Track, tracks: Sequence[Track]) -> Track | None:
    """Return the paused track that `new_track` continues, if no other pairing comes close."""
    candidates = [t for t in tracks if t.is_paused and t.track_id and not t.member_ratio]
    costs = [_compute_link_cost(candidate, new_track) for candidate in candidates]
    best_cost = min(costs, default=math.inf)
    if best_cost > 1:
        return None
    best = candidates[costs.index(best_cost)]
    competitors = [t for t in tracks if t is not new_track and t.is_linkable and not t.is_paused]
    other_costs = sorted(costs)[1:] + [_compute_link_cost(best, other) for other in competitors]
    min_other_cost = max(1, MIN_LINK_COST_RATIO * best_cost)
    return best if all(cost > min_other_cost for cost in other_costs) else None


def _compute_link_cost(paused: Track, new_track: Track) -> float:
    """Return the worst mismatch of position, speed, height and ground row, where 1 is the limit."""
    pause = new_track.start_time - paused.last.time
    if not (0 < pause <= MAX_PAUSE_SECONDS and 0.5 < new_track.height / paused.height < 2):
        return math.inf
    window_start = paused.last.time - LINK_WINDOW_SECONDS
    recent = [detection for detection in paused.detections if detection.time >= window_start]
    time, x, speed, height, bottom = _fit_linear_motion(recent)
    new_time, new_x, new_speed, new_height, new_bottom = _fit_linear_motion(new_track.detections)
    position_tolerance = LINK_POSITION_TOLERANCE + LINK_DRIFT_TOLERANCE * pause
    size_tolerance = LINK_SIZE_TOLERANCE * (1 + pause / 2)
    return max(
        abs(x + speed * (new_time - time) - new_x) / height / position_tolerance,
        abs(new_speed - speed) / height / SPEED_TOLERANCE,
        abs(math.log(new_height / height)) / size_tolerance,
        abs(new_bottom - bottom) / height / (1.5 * size_tolerance),
    )


def _fit_linear_motion(detections: Sequence[Detection]) -> tuple[float, float, float, float, float]:
    """Return the mean time and x, the speed, and the median height and bottom row, in pixels."""
    min_area = max(detection.body.area for detection in detections) * MIN_UNOCCLUDED_AREA_RATIO
    time, x, height, bottom = np.array(
        [
            (time, body.x, body.box.height, body.box.bottom)
            for _, time, body, _ in detections
            if body.area >= min_area
        ]
    ).T
    centered_time = time - time.mean()
    speed = centered_time @ x / max(centered_time @ centered_time, 1e-9)
    return time.mean(), x.mean(), speed, float(np.median(height)), float(np.median(bottom))
