"""Check that a recording shows a single subject, as it must if it is to have one label."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

from gaittorch.errors import RejectionReason
from gaittorch.features.sequence import GaitSequence, TimeRange
from gaittorch.io.appearance import compute_appearance_distance

MAX_TURN_SECONDS = 0.6  # after a longer gap, a track may have switched to another subject
MIN_BYSTANDER_HEIGHT_RATIO = 1 / 3  # to the subject; a smaller rejected tracklet is clutter
# Nobody leaves the frame and returns sooner than this, so a new track that starts sooner has to be
# more similar to count as the same subject.
MIN_RETURN_SECONDS, MAX_FOLLOWER_DISTANCE = 1.0, 0.5
MAX_LISTED_REASONS = 3


def require_single_subject(sequences: list[GaitSequence]) -> list[GaitSequence]:
    """Return one recording's sequences by start time, without those that the tracker dropped.

    If it is unreadable, shows several subjects or has no valid tracklet, return one rejected
    sequence instead. Tracklets must have their `appearance`.
    """
    if untracked := [sequence for sequence in sequences if sequence.time_range is None]:
        return untracked
    tracklets = sorted(sequences, key=_get_time_range)
    accepted = [tracklet for tracklet in tracklets if not tracklet.is_dropped]
    min_height = MIN_BYSTANDER_HEIGHT_RATIO * max((x.height for x in accepted), default=0)
    subjects = [x for x in tracklets if not x.is_dropped or x.height >= min_height]
    if evidence := _find_concurrent_subjects(subjects) or _find_consecutive_subjects(subjects):
        reason = f"it shows more than one person, so whose walk it is cannot be told: {evidence}"
    elif all(tracklet.rejection for tracklet in tracklets):
        reason = summarize_rejections([(x.time_range, str(x.rejection)) for x in tracklets])
    else:
        return accepted
    first = tracklets[0]
    return [GaitSequence(first.recording, rejection=reason, recording_index=first.recording_index)]


def group_tracklets(tracklets: Iterable[GaitSequence]) -> list[int]:
    """Return a group ID per tracklet, sorted by start: equal while a subject stays in view."""
    group_ids: list[int] = []
    last_by_track: dict[int, tuple[int, float]] = {}
    for start, end, track in map(_get_time_range, tracklets):
        group_id, last_end = last_by_track.get(track, (0, -math.inf))
        group_ids.append(group_id if start - last_end < MAX_TURN_SECONDS else len(group_ids))
        last_by_track[track] = group_ids[-1], end
    return group_ids


def summarize_rejections(rejections: Sequence[tuple[TimeRange | None, str]]) -> str:
    """Combine the rejection reasons of a recording's longest tracklets into one message."""
    longest = sorted(rejections, key=lambda x: x[0].start - x[0].end if x[0] else -math.inf)
    reasons = [
        f"{time_range}: {reason}" if time_range else reason
        for time_range, reason in longest[:MAX_LISTED_REASONS]
    ]
    if len(rejections) > MAX_LISTED_REASONS:
        reasons.append(f"and {len(rejections) - MAX_LISTED_REASONS} more")
    return f"it has no usable pass ({'; '.join(reasons)})"


def _find_concurrent_subjects(tracklets: Iterable[GaitSequence]) -> str | None:
    """Describe the first time at which two subjects are visible, in tracklets sorted by start."""
    latest = None
    for tracklet in tracklets:
        current = _get_time_range(tracklet)
        if tracklet.rejection is RejectionReason.OVERLAP:
            return f"people overlap one another at {current.start:.1f} s"
        if not tracklet.is_dropped or tracklet.rejection is RejectionReason.STANDING:
            if latest and current.start < latest.end and current.track != latest.track:
                return f"two are in view at {current.start:.1f} s"
            latest = current if latest is None or current.end > latest.end else latest
    return None


def _find_consecutive_subjects(tracklets: Sequence[GaitSequence]) -> str | None:
    """Describe the first group that no chain of similar tracklets links to the first group."""
    entries = [
        (group_id, _get_time_range(tracklet), tracklet.appearance)
        for group_id, tracklet in zip(group_tracklets(tracklets), tracklets, strict=True)
        if tracklet.appearance
    ]
    clusters = {group_id: group_id for group_id, _, _ in entries}
    for (id_a, range_a, appearance_a), (id_b, range_b, appearance_b) in combinations(entries, 2):
        kept, merged = clusters[id_a], clusters[id_b]
        gap_seconds = range_b.start - range_a.end
        is_follower = range_b.track != range_a.track and gap_seconds < MIN_RETURN_SECONDS
        max_distance = MAX_FOLLOWER_DISTANCE if is_follower else 1
        if (
            kept != merged
            and compute_appearance_distance(appearance_a, appearance_b) < max_distance
        ):
            clusters = {key: kept if value == merged else value for key, value in clusters.items()}
    for group_id, current, _ in entries:
        first_id, first, _ = entries[0]
        if clusters[group_id] != clusters[first_id]:
            return f"the one at {current.start:.1f} s looks unlike the one at {first.start:.1f} s"
    return None


def _get_time_range(tracklet: GaitSequence) -> TimeRange:
    assert tracklet.time_range is not None
    return tracklet.time_range
