"""Rendered multi-subject scenes, with a ground-truth mask for each subject."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from gaittorch.synthetic.person import Person, render_walk
from gaittorch.walks.passes import find_passes

HEIGHT = 60  # pixels of an average body
SUBJECT_SEEDS = (
    0,
    8,
    2,
    3,
    1,
    7,
)  # the first two differ in stature, by which an identity switch is detected
PHASE_COUNT = 50  # per one-second gait cycle


@cache
def render_cycle(subject, view):
    sequence = render_walk(
        Person(SUBJECT_SEEDS[subject]),
        seed=subject,
        frames=PHASE_COUNT,
        view=view,
        height=HEIGHT,
        period=PHASE_COUNT,
        noise=0,
    )
    sequence = sequence.roll(HEIGHT // 12, 1)  # the feet are a tenth of the height above the bottom
    # Remove the translation, by fixing the centroid of the upper body.
    upper = sequence[:, : round(0.7 * HEIGHT)].sum(1).double()
    centroids = upper @ torch.arange(sequence.shape[2]).double() / upper.sum(1)
    line = (
        np.polyval(np.polyfit(range(PHASE_COUNT), centroids, 1), range(PHASE_COUNT))
        .round()
        .astype(int)
    )
    padded = F.pad(sequence, (HEIGHT, HEIGHT))
    return torch.stack(
        [f[:, x + HEIGHT // 2 :][:, :HEIGHT] for f, x in zip(padded, line, strict=True)]
    )


def make_times(seconds, rate=25):
    return torch.arange(round(seconds * rate), dtype=torch.float64) / rate


def render_subject(subject, times, route, *, view=None, still=(), size=(110, 360)):
    """Return one subject's masks.

    Each row of `route` has a time, x in body heights, and optionally a scale and the ground's row.
    The subject is absent outside it, and stands still between the two times of `still`.
    """
    route = np.array([[*row, *(1, size[0] - 6)[len(row) - 2 :]] for row in route], float)
    masks = torch.zeros(len(times), *size, dtype=torch.bool)
    for mask, time in zip(masks, times.tolist(), strict=True):
        if not route[0, 0] <= time < route[-1, 0]:
            continue
        x, scale, ground = (np.interp(time, route[:, 0], column) for column in route.T[1:])
        segment = np.searchsorted(route[:, 0], time, "right")
        facing = (
            view if view is not None else 90 if route[segment, 1] >= route[segment - 1, 1] else 270
        )
        phase_time = still[0] if still and still[0] <= time < still[1] else time
        body = render_cycle(subject, facing)[round(phase_time * PHASE_COUNT) % PHASE_COUNT]
        if scale != 1:
            body = F.interpolate(body[None, None].float(), scale_factor=scale, mode="bilinear")
            body = body[0, 0] > 0.5
        top, left = round(ground) - len(body), round(x * HEIGHT) - body.shape[1] // 2
        if -body.shape[1] < left < size[1]:
            padding = (left, size[1] - left - body.shape[1], top, size[0] - top - len(body))
            mask |= F.pad(body, padding)
    return masks


def find_tracklets(masks, times):
    return sorted(
        find_passes([(masks, times)]), key=lambda tracklet: (tracklet.start, tracklet.track)
    )


def filter_valid(tracklets):
    return [tracklet for tracklet in tracklets if not tracklet.dropped]


def restore_masks(tracklet, size):
    """Paste a tracklet's frames at its boxes, into masks of `size`."""
    return torch.stack(
        [
            F.pad(frame, (left, size[1] - right, top, size[0] - bottom)) > 0
            for frame, (left, top, right, bottom) in zip(
                tracklet.frames, tracklet.boxes.tolist(), strict=True
            )
        ]
    )


def find_subject(tracklet, subject_masks, times):
    """Return the index of the only subject that a tracklet shows, or None if it mixes several."""
    restored = restore_masks(tracklet, subject_masks[0].shape[1:])
    source = (tracklet.times[:, None] - times).abs().argmin(1)
    for index, masks in enumerate(subject_masks):
        excess_fractions = (restored & ~masks[source]).sum((1, 2)) / restored.sum((1, 2)).clamp_min(
            1
        )
        if excess_fractions.max() < 0.1:
            return index
    return None


def label_tracklets(subject_masks, times, masks=None):
    """Return the subject and the track of each valid tracklet, by start time."""
    scene = torch.stack(subject_masks).any(0) if masks is None else masks
    return [
        (find_subject(tracklet, subject_masks, times), tracklet.track)
        for tracklet in filter_valid(find_tracklets(scene, times))
    ]
