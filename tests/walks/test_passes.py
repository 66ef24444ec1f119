from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from gaittorch import align
from gaittorch.errors import GaitError, GaitWarning, RejectionReason
from gaittorch.synthetic.person import Person, render_walk
from gaittorch.walks import passes
from gaittorch.walks.passes import find_passes, split_walk
from gaittorch.walks.tracker import SEGMENT_SECONDS, TAIL_SECONDS
from tests.helpers import seeded
from tests.walks.scenes import (
    filter_valid,
    find_subject,
    find_tracklets,
    label_tracklets,
    make_times,
    render_subject,
    restore_masks,
)

RIGHT, LEFT = [(0, 0.6), (5, 5.4)], [(0, 5.4), (5, 0.6)]


@pytest.mark.parametrize("view", [0, 45, 90, 270])
def test_single_tracklet_aligns_like_the_full_frames(view):
    sequence = render_walk(Person(), seed=view, view=view, frames=40)
    (tracklet,) = find_tracklets(sequence, make_times(1.6))
    assert (tracklet.track, tracklet.start, tracklet.end, tracklet.dropped) == (1, 0, 1.56, None)
    assert tracklet.frames.dtype == torch.uint8
    assert tracklet.frames.numel() < sequence.numel()
    assert (align(tracklet.frames) - align(sequence)).abs().mean() < 1e-3


def test_boxes_restore_the_masks_that_no_edge_truncates():
    times = make_times(7)
    masks = render_subject(0, times, [(0, -0.5), (7, 6.5)])
    (tracklet,) = find_tracklets(masks, times)
    is_complete = masks.any(1).any(1) & ~masks[:, :, [0, -1]].any(1).any(1)
    restored = restore_masks(tracklet, masks.shape[1:])
    assert torch.equal(restored[restored.any(1).any(1)], masks[is_complete])


def test_frames_truncated_at_the_top_are_dropped_even_if_most():
    sequence = render_walk(Person(), view=0, frames=100, noise=0)
    head = int(sequence.any(2).any(0).nonzero()[0])
    # The camera tilts slowly, until the head is out of the frame.
    tops = [head - 8 + time // 5 for time in range(100)]
    masks = torch.stack(
        [F.pad(x, (0, 0, 0, 60))[top : top + 110] for x, top in zip(sequence, tops, strict=True)]
    )
    complete_count = int((~masks[:, 0].any(1)).sum())
    assert 30 <= complete_count < 50
    (tracklet,) = find_tracklets(masks, make_times(4))
    assert tracklet.frames.flatten(1).any(1).sum() <= complete_count


@pytest.mark.parametrize("rate", [10, 25, 100])
def test_crossing_subjects_keep_their_tracks(rate):
    times = make_times(5, rate)
    assert label_tracklets(
        [render_subject(0, times, RIGHT), render_subject(1, times, LEFT)], times
    ) in (
        [(0, 1), (1, 2)],
        [(1, 1), (0, 2)],
    )


def test_chunks_do_not_change_the_result():
    times = make_times(5)
    masks = render_subject(0, times, RIGHT) | render_subject(1, times, LEFT)
    expected = list(find_passes([(masks, times)]))
    sizes = [1, 0, 7, 60, 57]
    chunked = list(
        find_passes(zip((masks * 255).byte().split(sizes), times.split(sizes), strict=True))
    )
    assert len(expected) == len(chunked) == 2
    for first, second in zip(expected, chunked, strict=True):
        assert first.track == second.track
        assert torch.equal(first.frames, second.frames)
        assert torch.equal(first.boxes, second.boxes)


def test_turn_splits_one_track_into_two_tracklets():
    times = make_times(6)
    outward, inward = find_tracklets(render_subject(0, times, [(0, 1), (3, 4), (6, 1)]), times)
    assert outward.track == inward.track
    assert 2.6 < outward.end < 3 < inward.start < 3.4


def test_vehicle_is_dropped():
    times = make_times(5)
    masks = render_subject(0, times, RIGHT)
    for step, mask in enumerate(masks):
        mask[2:28, 5 + step :][:, :90] = True
    tracklets = find_tracklets(masks, times)
    assert {x.dropped for x in tracklets} == {None, RejectionReason.NOT_A_PERSON}
    assert torch.equal(
        restore_masks(filter_valid(tracklets)[0], masks.shape[1:]), render_subject(0, times, RIGHT)
    )


@pytest.mark.parametrize(
    ("masks", "times", "message"),
    [
        (torch.zeros(2, 20, 20), [0, 1], "bool or uint8"),
        (torch.zeros(2, 20, 20).bool(), [0], "as many times"),
        (torch.zeros(2, 20, 20).bool(), [1, 0], "backwards"),
        (torch.zeros(2, 20, 20).bool(), [0, torch.nan], "finite"),
    ],
)
def test_invalid_chunks_are_rejected(masks, times, message):
    with pytest.raises(GaitError, match=message):
        list(find_passes([(masks, torch.tensor(times))]))


def test_empty_stream_has_no_tracklets():
    assert list(find_passes([])) == []
    assert find_tracklets(torch.zeros(25, 20, 20, dtype=torch.bool), make_times(1)) == []


NEAR, FAR = (1.2, 108), (0.7, 75)
# Each subject's route, and for each track the subjects of its tracklets.
ENCOUNTERS = {
    "overtaking": ([[(0, 0.5), (6, 5.6)], [(0, 1.8), (6, 4.2)]], [[0], [1]]),
    "far and near": ([RIGHT, [(0, 5.4, 0.6, 70), (5, 0.6, 0.6, 70)]], [[0], [1]]),
    "three": ([RIGHT, LEFT, [(0, 4), (5, 2)]], [[0], [1], [2]]),
    "in file": ([[(0, 0.5), (6, 4.7)], [(0, 1.3), (6, 5.5)]], [[0], [1]]),
    "both turn back": (
        [[(0, 0.6), (3, 3), (6, 0.6)], [(0, 5.4), (3, 3), (6, 5.4)]],
        [[0], [0], [1], [1]],
    ),
    "parting": ([[(0, 0.6), (6, 5.4)], [(0, 0.65), (2, 2.3), (6, 4)]], [[0], [1]]),
    "joining": ([[(0, 0.6), (6, 4.8)], [(0, 2), (3, 2.85), (6, 4.95)]], [[0], [1]]),
    "one after another": ([[(0, 0.6), (3, 3)], [(3, 0.6), (6, 3)]], [[0], [1]]),
    "a relay": ([[(0, 0.6), (3, 3)], [(3, 3), (6, 5.4)]], [[0], [1]]),
    "out and in": ([[(0, 4), (3, 6.3)], [(3, 6.3), (6, 4)]], [[0], [1]]),
    "leaving and returning": ([[(0, 4), (3, 6.6), (6, 4)]], [[0], [0]]),
}


@pytest.mark.parametrize("name", ENCOUNTERS)
def test_no_tracklet_or_track_mixes_subjects(name):
    routes, expected = ENCOUNTERS[name]
    times = make_times(6)
    subject_masks = [render_subject(subject, times, route) for subject, route in enumerate(routes)]
    labels = label_tracklets(subject_masks, times)
    assert None not in dict(labels)
    track_subjects = [
        [subject for subject, x in labels if x == track] for track in {track for _, track in labels}
    ]
    assert sorted(track_subjects) == expected
    assert len(filter_valid(split_walk(torch.stack(subject_masks).any(0)))) == len(labels)


@pytest.mark.parametrize("distance", [0.22, 0.35])
def test_subjects_who_always_overlap_are_dropped(distance):
    times = make_times(4)
    masks = render_subject(2, times, [(0, 0.5), (4, 3.3)])
    masks |= render_subject(3, times + 0.2, [(0.2, 0.5 + distance), (4.2, 3.3 + distance)])
    assert {x.dropped for x in find_tracklets(masks, times)} == {RejectionReason.OVERLAP}
    assert {x.dropped for x in split_walk(masks)} == {RejectionReason.OVERLAP}
    # With the heads out of the frame, the two bodies may be one subject's legs.
    headless = masks[:, int(masks.any(2).any(0).nonzero()[0]) + 6 :]
    assert RejectionReason.OVERLAP not in {
        x.dropped for x in find_tracklets(F.pad(headless, (0, 0, 0, 30)), times)
    }


def test_subjects_approaching_side_by_side_are_separated():
    times = make_times(4)
    routes = ([(0, x, *FAR), (4, x, *NEAR)] for x in (2, 2.5))
    subject_masks = [
        render_subject(subject, times, route, view=0) for subject, route in enumerate(routes)
    ]
    assert sorted(subject for subject, _ in label_tracklets(subject_masks, times)) == [0, 1]


@pytest.mark.parametrize(
    ("route", "view", "rate"),
    [
        ([(0, 3), (4, 3)], 90, 10),
        ([(0, 3), (4, 3)], 0, 25),
        ([(0, 3, *FAR), (4, 3, *NEAR)], 0, 25),
        ([(0, 0.5, *FAR), (4, 5, *NEAR)], 45, 25),
    ],
    ids=["treadmill", "frontal treadmill", "towards", "diagonal"],
)
def test_straight_path_is_one_tracklet(route, view, rate):
    times = make_times(4, rate)
    masks = render_subject(0, times, route, view=view)
    assert [(len(x.frames), x.dropped) for x in find_tracklets(masks, times)] == [
        (len(times), None)
    ]
    assert split_walk(masks) is None


def test_cropped_sequence_is_one_tracklet():
    sequence = align(render_walk(Person()), size=(64, 30)) > 0.5
    (tracklet,) = filter_valid(find_tracklets(sequence, make_times(2)))
    assert tracklet.frames.amax((1, 2)).all()
    assert len(tracklet.frames) == len(sequence)
    assert split_walk(sequence) is None


def test_turn_is_detected_in_depth_and_under_a_panning_camera():
    times = make_times(6)
    in_depth = render_subject(0, times, [(0, 3, *FAR), (3, 3, *NEAR), (6, 3, *FAR)], view=0)
    for masks in (in_depth, render_subject(0, times, [(0, 3), (3, 3.01), (6, 3)])):
        outward, inward = find_tracklets(masks, times)
        assert outward.track == inward.track
        assert 2.6 < outward.end < inward.start < 3.5
        assert len(split_walk(masks)) == 2


def test_stop_splits_one_track_into_two_tracklets():
    times = make_times(6)
    masks = render_subject(0, times, [(0, 0.6), (2, 2.4), (4, 2.4), (6, 4.2)], still=(2, 4))
    tracklets = find_tracklets(masks, times)
    assert [(x.track, x.dropped) for x in tracklets] == [
        (1, None),
        (1, RejectionReason.STANDING),
        (1, None),
    ]
    assert (tracklets[1].start, tracklets[1].end) == pytest.approx((2, 4), abs=0.25)
    assert len(split_walk(masks)) == 3


def test_brief_track_is_dropped_as_too_short():
    times = make_times(0.48)
    (tracklet,) = find_tracklets(render_subject(0, times, RIGHT), times)
    assert tracklet.dropped == RejectionReason.TOO_SHORT


@pytest.mark.parametrize("subject", [0, 4, 5], ids=["slim", "in a skirt", "stout"])
def test_fragments_noise_and_dropouts_leave_one_tracklet(subject):
    times = make_times(5)
    masks = render_subject(subject, times, RIGHT)
    masks[:, 50:53] = masks[:, 66:71] = masks[:, 84:87] = False
    masks[30:33] = masks[60:80] = False
    noise = torch.rand(masks.shape, generator=seeded()) < 3e-4
    (tracklet,) = find_tracklets(masks | noise, times)
    restored = restore_masks(tracklet, masks.shape[1:])
    assert (tracklet.dropped, len(restored)) == (None, len(times))
    assert torch.equal(restored & masks, masks)
    assert not restored[60:80].any()


def test_variable_frame_rate_is_resampled():
    times = torch.cat([make_times(2, 50), 2 + make_times(3, 20)])
    masks = render_subject(0, times, RIGHT)
    (tracklet,) = find_tracklets(masks, times)
    assert tracklet.times.diff().std() < 1e-9
    nearest = (tracklet.times[:, None] - times).abs().argmin(1)
    assert torch.equal(restore_masks(tracklet, masks.shape[1:]), masks[nearest])


def test_long_track_is_emitted_in_segments():
    second = render_subject(0, make_times(1), [(0, 0.6), (1, 0.6)], size=(90, 72))
    start_times = []

    def generate_chunks():
        for start in range(50):
            start_times.append(start)
            yield second, start + make_times(1)

    tracklets = []
    for tracklet in find_passes(generate_chunks()):
        assert len(start_times) - tracklet.start <= SEGMENT_SECONDS + TAIL_SECONDS + 1
        tracklets.append(tracklet)
    assert [(x.track, x.dropped) for x in tracklets] == [(1, None)] * 3
    assert sum(len(x.frames) for x in tracklets) == 50 * 25
    assert split_walk(second.repeat(30, 1, 1)) is None


def test_tracklet_over_the_byte_limit_is_split(monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASS_BYTES", 150_000)
    times = make_times(5)
    tracklets = find_tracklets(render_subject(0, times, RIGHT), times)
    assert len(tracklets) > 1
    assert all(x.frames.numel() <= 150_000 for x in tracklets)
    assert all(y.start - x.end == pytest.approx(0.04) for x, y in pairwise(tracklets))


@pytest.mark.parametrize("view", [0, 45, 90, 180])
def test_clean_sequence_skips_tracking(view, monkeypatch):
    sequence = render_walk(Person(), seed=view, view=view, height=64, bag=0.08)
    monkeypatch.delattr(passes, "find_passes")
    assert split_walk(sequence) is None


@pytest.mark.parametrize(
    "convert", [lambda x: x, lambda x: 255 * x.byte(), lambda x: x.double() / 2]
)
def test_split_walk_uses_frame_indices_as_times(convert):
    times = make_times(4)
    subject_masks = [
        render_subject(0, times, [(0, 1), (2, 3)]),
        render_subject(1, times, [(2, 1), (4, 3)]),
    ]
    tracklets = split_walk(convert(subject_masks[0] | subject_masks[1]))
    assert [(x.start, x.end) for x in tracklets] == [(0, 49), (50, 99)]
    assert [find_subject(x, subject_masks, torch.arange(100)) for x in tracklets] == [0, 1]


def test_split_walk_separates_a_vehicle_at_the_edge():
    times = make_times(3)
    masks = render_subject(0, times, RIGHT)
    masks[:, 2:28, :150] = True
    assert {x.dropped for x in split_walk(masks)} == {None, RejectionReason.AT_THE_EDGE}


def test_split_walk_returns_none_for_non_silhouettes():
    times = make_times(4)
    crossing = render_subject(0, times, RIGHT) | render_subject(1, times, LEFT)
    natural_images = torch.rand(30, 40, 60, generator=seeded())
    for sequence in (
        ~crossing,
        crossing * torch.nan,
        crossing & False,
        crossing[:1],
        natural_images,
    ):
        assert split_walk(sequence) is None


def test_warning_names_the_limit_only_when_people_exceed_it():
    times = make_times(1)
    single = render_subject(0, times, [(0, 0.5), (1, 1)], size=(80, 90))
    with pytest.warns(GaitWarning, match="up to 20 people .* limit of 16"):
        assert len(find_tracklets(single.repeat(1, 1, 20), times)) == 16
    assert len(find_tracklets(single.repeat(1, 1, 16), times)) == 16
    noise = torch.zeros_like(single)
    noise[:, 30:38, 40:45] = True
    assert len(find_tracklets(torch.cat([single, noise.repeat(1, 1, 20)], 2), times)) == 1
