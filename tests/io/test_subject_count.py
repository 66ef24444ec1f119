import numpy as np
import pytest

from gaittorch.errors import RejectionReason
from gaittorch.features.sequence import AppearanceDescriptor, GaitSequence, TimeRange
from gaittorch.io.subject_count import require_single_subject


def make_tracklet(start, end, track, gray=0.2):
    appearance = AppearanceDescriptor(np.ones(8), [[gray] * 3] * 3)
    time_range = TimeRange(start, end, track)
    return GaitSequence("clip", time_range=time_range, height=100, appearance=appearance)


def make_dropped(start, end, track, reason, height=100):
    time_range = TimeRange(start, end, track)
    return GaitSequence(
        "clip", rejection=reason, time_range=time_range, height=height, is_dropped=True
    )


@pytest.mark.parametrize(
    ("others", "expected_count"),
    [
        ([make_tracklet(5, 7, 2)], 2),
        ([make_tracklet(2.3, 4, 1, gray=0.8)], 2),  # a turn shows another side
        ([make_dropped(2, 5, 1, RejectionReason.STANDING), make_tracklet(5, 7, 1, gray=0.8)], 2),
        # The lighting changes.
        ([make_tracklet(5, 7, 2, gray=0.36), make_tracklet(9, 11, 3, gray=0.28)], 3),
        ([make_dropped(0, 9, 2, RejectionReason.NOT_A_PERSON)], 1),
        ([make_dropped(1, 2, 2, RejectionReason.OVERLAP, height=20)], 1),
    ],
)
def test_single_subject_keeps_all_tracklets_in_order(others, expected_count):
    tracklets = require_single_subject([*others, make_tracklet(0, 2, 1)])
    assert [tracklet.rejection for tracklet in tracklets] == [None] * expected_count
    assert tracklets == sorted(tracklets, key=lambda tracklet: tracklet.time_range.start)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (make_tracklet(1, 3, 2), "two are in view at 1.0 s"),
        (make_dropped(1, 9, 2, RejectionReason.STANDING), "two are in view"),
        (make_dropped(4, 6, 2, RejectionReason.OVERLAP), "overlap"),
        (make_tracklet(5, 7, 2, gray=0.5), "the one at 5.0 s looks unlike the one at 0.0 s"),
        (make_tracklet(3, 5, 1, gray=0.5), "looks unlike"),  # the track has switched subjects
        (make_tracklet(2.2, 5, 2, gray=0.28), "looks unlike"),
    ],
)
def test_second_subject_rejects_the_recording(other, message):
    [recording] = require_single_subject([make_tracklet(0, 2, 1), other])
    assert recording.time_range is None
    assert message in recording.rejection
