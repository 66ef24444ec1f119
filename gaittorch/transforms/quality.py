"""The quality check: whether a sequence or a precomputed GEI shows an upright, complete walker.

Lengths are in body heights. The limits leave a wide margin around real sequences from every view,
since rejecting one of those is as harmful as accepting a non-human shape.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gaittorch.ops.linalg import use_full_precision
from gaittorch.ops.segments import make_chunks
from gaittorch.transforms.batch import (
    FrameStatus,
    SequenceBatch,
    describe_frame_statuses,
    format_frame_count,
)
from gaittorch.transforms.body_shape import (
    HEAD,
    PROFILE_BAND_COUNT,
    BodyMeasurements,
    Periodicity,
    compute_asymmetry,
    compute_concavity,
    compute_profiles,
    compute_row_moments,
    find_extent,
    measure_bodies,
)

# Length and size.
MIN_FRAME_COUNT = 10  # one cycle at 10 frames per second
MIN_FRAME_COUNT_WITHOUT_PERIOD = 16
# A partial cycle's period is underestimated, so that it appears to cover 0.6 to 0.85 of a cycle.
MIN_CYCLE_FRACTION = 0.85
MIN_HEIGHT_PIXELS = 20
MAX_ASPECT = 1.25  # width over height; the longest stride gives about 0.8
# The shape is not assessed in smaller or narrower templates, where even a valid body is unclear.
MIN_TEMPLATE_HEIGHT = 16  # pixels
MIN_TEMPLATE_ASPECT = 1 / 4

# A human shape exceeds the first of each pair, and also the second unless its legs move.
MIN_CONCAVITY = (0.03, 0.06)
MIN_ASYMMETRY = (0.05, 0.12)
MIN_LEG_TO_HEAD_MOTION = 1.5  # the ratio of their amplitudes in walking

# Proportions and orientation.
MAX_FULL_FRAME_FRACTION = 0.9
MAX_CROP_ASPECT = 0.48  # a subject in a frontal view may fill a narrower frame throughout
MIN_HEAD_WIDTH, MAX_HEAD_WIDTH = 0.04, 0.23
MAX_HEAD_TO_TRUNK = 0.85
MAX_MEAN_WIDTH = 0.33
MAX_WIDTH_VARIATION = 0.12
MIN_SHOULDER_WIDENING = -0.04
MIN_INVERTED_MOTION_RATIO = 4  # the top's amplitude over the bottom's, if the feet are at the top

# A body with a wide, solid bottom wears a robe or is truncated. If it is truncated, its head is too
# large for its height, and extends into the shoulders' bands.
MIN_HEM_WIDTH = 0.2
MIN_HEM_SOLIDITY = 0.9
MAX_ROBED_HEAD_WIDTH = 0.145
MIN_ROBED_SHOULDER_WIDENING = 0.07
LARGE_HEAD_WIDTH = 0.19
MAX_TRUNCATED_HEAD_WIDTH = 0.28  # a wider top is the hips or the shoulders

# Walking.
STRIDE_AMPLITUDE = 0.05  # larger motion counts as a stride however irregular it is
MIN_PERIODICITY_SCORE = 1.2
RELIABLE_PERIODICITY_SCORE = 3.0
MIN_STEP_STRENGTH = 0.02  # amplitude times score, so that weaker motion must be more regular
MIN_ARM_AMPLITUDE = 0.003  # where a robe hides the legs

# A GEI may have been resized, blended or compressed, so its limits are wider than a sequence's.
GEI_NOISE_FLOOR = 0.2  # of its maximum
MAX_GEI_ASPECT = 1.5
MAX_GEI_HEAD_WIDTH = 0.4
MAX_GEI_MEAN_SPREAD = 0.58  # noise spreads over the whole image
# A human shape exceeds the first of both pairs, and the second of at least one.
MIN_GEI_CONCAVITY = (0.025, 0.055)
MIN_GEI_ASYMMETRY = (0.06, 0.14)

NON_HUMAN_MESSAGE = "it shows a plain shape or noise, with no head, shoulders or legs"
STRETCHED_MESSAGE = "the body was stretched out of its proportions"
STANDING_MESSAGE = "the person is standing still, or the legs are too unclear"
HORIZONTAL_MESSAGE = "the body lies on its side, or it is no body"


@dataclass(frozen=True)
class Quality:
    """The quality of a sequence or a precomputed GEI. A field is None if it cannot be determined.

    Attributes:
        frames: The number of input frames.
        usable_frames: The number that alignment kept; without alignment, the number not blank.
        cycles: The number of complete gait cycles in those frames; 0 if no period was found.
        height: The body's height, in input pixels.
        upright: Whether the head is at the top.
        whole: Whether the body is complete from head to feet, with human proportions.
        walking: Whether the legs swing.
        fault: The reason why the sample fails the quality check, or None if it passes.
    """

    frames: int | None = None
    usable_frames: int | None = None
    cycles: int | None = None
    height: int | None = None
    upright: bool | None = None
    whole: bool | None = None
    walking: bool | None = None
    fault: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        return asdict(self)

    def __str__(self) -> str:
        """Summarize the known fields except `fault`: "58 of 60 frames usable, ..."."""
        phrases = []
        if self.frames is not None:
            phrases.append(f"{self.usable_frames} of {format_frame_count(self.frames)} usable")
            phrases.append(f"{self.cycles} whole cycle{'' if self.cycles == 1 else 's'}")
        if self.height is not None:
            phrases.append(f"{self.height} pixels tall")
        for name in ("upright", "whole", "walking"):
            if (value := getattr(self, name)) is not None:
                phrases.append(name if value else f"not {name}")
        return ", ".join(phrases)


_GEI_RESULTS = (
    Quality(upright=True, whole=True),
    Quality(whole=False, fault="it shows no upright body: the top is far too wide for a head"),
    Quality(whole=False, fault=NON_HUMAN_MESSAGE),
    Quality(upright=False, fault=f"{HORIZONTAL_MESSAGE}: it is much wider than it is tall"),
)


def assess_sequence_quality(batch: SequenceBatch, periods: Tensor) -> list[Quality]:
    """Assess an aligned or trimmed batch, given its `(n,)` gait periods in frames.

    A sequence that was already rejected keeps its reason.
    """
    metadata = batch.frame_metadata
    if metadata is None:  # every sequence was rejected before alignment
        rejections = zip(batch.spans.sizes, batch.rejections, strict=True)
        return [Quality(frame_count, 0, 0, fault=reason) for frame_count, reason in rejections]
    height, width = batch.frames.shape[1:]
    can_assess_shape = height >= MIN_TEMPLATE_HEIGHT and width >= MIN_TEMPLATE_ASPECT * height
    with use_full_precision(batch.frames.device):
        bodies = measure_bodies(batch.frames, batch.spans, metadata)
    rows = zip(
        batch.rejections, metadata.count_statuses().tolist(), periods.tolist(), bodies, strict=True
    )
    return [
        Quality(sum(status_counts), 0, 0, fault=reason)
        if reason
        else _assess_sequence(status_counts, period, body, can_assess_shape)
        for reason, status_counts, period, body in rows
    ]


def _assess_sequence(
    status_counts: Sequence[int], period: float, body: BodyMeasurements, can_assess_shape: bool
) -> Quality:
    frame_count, usable_count = sum(status_counts), status_counts[FrameStatus.NONE]
    height = round(body.height_pixels)
    cycle_count = 0 if math.isnan(period) else usable_count // round(period)
    quality = Quality(frame_count, usable_count, cycle_count, height)
    length, details = f"it has only {format_frame_count(usable_count)}", ""
    if usable_count < frame_count:
        length, details = (
            f"{length} that can be used",
            f" ({describe_frame_statuses(status_counts)})",
        )
    # A horizontal body's stride changes its height, for which alignment drops frames.
    visible_count = usable_count + status_counts[FrameStatus.WRONG_HEIGHT]
    if body.width_pixels > MAX_ASPECT * height and visible_count >= MIN_FRAME_COUNT:
        fault = f"{HORIZONTAL_MESSAGE}: it is {body.width_pixels:.0f} pixels wide and {height} tall"
        return replace(quality, upright=False, fault=fault)
    if usable_count < MIN_FRAME_COUNT:
        fault = f"{length}, and a walk needs at least {MIN_FRAME_COUNT}{details}"
        return replace(quality, fault=fault)
    if height < MIN_HEIGHT_PIXELS:
        fault = f"the body is only {height} pixels tall, and it needs at least {MIN_HEIGHT_PIXELS}"
        return replace(quality, fault=fault)
    if can_assess_shape:
        quality = _assess_shape(quality, body)
    if quality.fault:
        return quality
    is_short = usable_count < _compute_min_frame_count(period, body)
    # A standing subject has no true period, so the length is blamed only if it is very short.
    if quality.walking is False and not (is_short and usable_count < 2 * MIN_FRAME_COUNT):
        fault = f"no step is seen in {usable_count} frames{details}: {STANDING_MESSAGE}"
        return replace(quality, fault=fault)
    if is_short:
        return replace(quality, fault=f"{length}, which is less than one gait cycle{details}")
    return quality


def _compute_min_frame_count(period: float, body: BodyMeasurements) -> float:
    if math.isnan(period):
        return MIN_FRAME_COUNT_WITHOUT_PERIOD
    # In a frontal view `period` may be far too long. The feet's motion then gives the cycle.
    if body.feet.score > RELIABLE_PERIODICITY_SCORE:
        period = min(period, body.cycle_length)
    return MIN_CYCLE_FRACTION * period


def _assess_shape(quality: Quality, body: BodyMeasurements) -> Quality:
    if _is_non_human(body):
        return replace(quality, whole=False, fault=NON_HUMAN_MESSAGE)
    if _is_upside_down(body):
        return replace(quality, upright=False, fault="the body is upside down")
    if fault := _describe_wrong_proportions(body):
        return replace(quality, whole=False, fault=fault)
    return replace(quality, upright=True, whole=True, walking=_is_walking(body))


def _is_non_human(body: BodyMeasurements) -> bool:
    """Return whether the shape is a rectangle, a disc, a blob or noise."""
    is_aperiodic = max(body.head.score, body.feet.score) < MIN_PERIODICITY_SCORE
    if (
        body.head.amplitude > STRIDE_AMPLITUDE and is_aperiodic
    ) or body.head_width < MIN_HEAD_WIDTH:
        return True
    index = 0 if _get_leg_amplitude(body) > MIN_LEG_TO_HEAD_MOTION * body.head.amplitude else 1
    return body.concavity < MIN_CONCAVITY[index] or body.asymmetry < MIN_ASYMMETRY[index]


def _is_upside_down(body: BodyMeasurements) -> bool:
    top, bottom = body.head.amplitude, body.feet.amplitude
    has_steps_at_top = _has_steps(body.head) and top > MIN_INVERTED_MOTION_RATIO * bottom
    if has_steps_at_top and top > STRIDE_AMPLITUDE:
        return True
    if _has_solid_bottom(body) or body.head_width > MAX_HEAD_WIDTH or top <= bottom:
        return False
    return body.shoulder_widening < (0 if has_steps_at_top else MIN_SHOULDER_WIDENING)


def _describe_wrong_proportions(body: BodyMeasurements) -> str | None:
    fraction, variation = body.full_frame_fraction, body.width_variation
    is_wide = body.width_pixels > MAX_CROP_ASPECT * body.height_pixels
    if fraction > MAX_FULL_FRAME_FRACTION and is_wide:
        return f"{STRETCHED_MESSAGE}: it fills the whole picture in {fraction:.0%} of the frames"
    if variation > MAX_WIDTH_VARIATION:
        return f"{STRETCHED_MESSAGE}, or it is no body: its whole width pulses by {variation:.0%}"
    has_wide_top = body.head_width > MAX_HEAD_TO_TRUNK * body.trunk_width
    if _is_missing_legs(body) and not has_wide_top:
        return "the legs are missing: only the upper body is seen"
    if has_wide_top or body.head_width > MAX_HEAD_WIDTH:
        return (
            "the head or the upper body is missing, or it is no body: its top is "
            f"{body.head_width:.0%} as wide as it is tall, where a head is about 12%"
        )
    if body.mean_width > MAX_MEAN_WIDTH:
        return (
            f"{STRETCHED_MESSAGE}, or it is cut off: on average it is {body.mean_width:.0%} as "
            "wide as it is tall, where a whole body is about 20%"
        )
    return None


def _is_missing_legs(body: BodyMeasurements) -> bool:
    has_large_head = MAX_ROBED_HEAD_WIDTH < body.head_width < MAX_TRUNCATED_HEAD_WIDTH
    if body.feet_width < MIN_HEM_WIDTH or not has_large_head:
        return False
    # A hand that swings below the truncation lowers the solidity, so two indicators suffice.
    indicators = [
        body.shin_solidity > MIN_HEM_SOLIDITY,
        body.shoulder_widening < MIN_ROBED_SHOULDER_WIDENING,
        body.head_width > LARGE_HEAD_WIDTH or body.mean_width > MAX_MEAN_WIDTH,
    ]
    return sum(indicators) >= 2


def _is_walking(body: BodyMeasurements) -> bool:
    min_amplitude = max(STRIDE_AMPLITUDE, MIN_LEG_TO_HEAD_MOTION * body.head.amplitude)
    if _get_leg_amplitude(body) > min_amplitude or _has_steps(body.feet) or _has_steps(body.calves):
        return True
    arms_swing = body.arms.amplitude > MIN_ARM_AMPLITUDE and body.arms.score > MIN_PERIODICITY_SCORE
    return _has_solid_bottom(body) and arms_swing


def _has_steps(part: Periodicity) -> bool:
    return part.score > MIN_PERIODICITY_SCORE and part.amplitude * part.score > MIN_STEP_STRENGTH


def _has_solid_bottom(body: BodyMeasurements) -> bool:
    return body.feet_width > MIN_HEM_WIDTH and body.shin_solidity > MIN_HEM_SOLIDITY


def _get_leg_amplitude(body: BodyMeasurements) -> float:
    return max(body.feet.amplitude, body.calves.amplitude)


def assess_gei_quality(geis: Tensor) -> list[Quality]:
    """Assess precomputed `(n, H, W)` GEIs in [0, 1]. Only clearly non-human shapes fail."""
    count, image_height, _ = geis.shape
    if image_height < MIN_HEIGHT_PIXELS or count == 0:
        return [Quality()] * count
    stride = max(1, image_height // PROFILE_BAND_COUNT)
    chunks = make_chunks(count, 8 * geis[0, ::stride].nbytes, geis.device)
    with use_full_precision(geis.device):
        codes = torch.cat([_classify_geis(geis[c, ::stride], stride) for c in chunks]).tolist()
    # A large gallery has few distinct results, so the objects are shared.
    qualities = {}
    for code in set(codes):
        height, index = divmod(code, len(_GEI_RESULTS))
        qualities[code] = replace(_GEI_RESULTS[index], height=min(height, image_height))
    return [qualities[code] for code in codes]


def _classify_geis(geis: Tensor, row_stride: int) -> Tensor:
    """Return `height * len(_GEI_RESULTS) + result index` for GEIs with subsampled rows."""
    geis = (geis - GEI_NOISE_FLOOR * geis.amax((1, 2), keepdim=True)).float().relu_()
    moments = compute_row_moments(geis)
    top, row_count = find_extent(moments[:, 0])
    spread = compute_profiles(moments, top, row_count)[:, 1] / row_stride
    height = row_stride * row_count
    concavity, asymmetry = compute_concavity(spread), compute_asymmetry(spread)
    exceeds_both = (concavity > MIN_GEI_CONCAVITY[0]) & (asymmetry > MIN_GEI_ASYMMETRY[0])
    exceeds_either = (concavity > MIN_GEI_CONCAVITY[1]) | (asymmetry > MIN_GEI_ASYMMETRY[1])
    failures = [  # in the order of `_GEI_RESULTS`; the last one takes precedence
        spread[:, HEAD].mean(1) > MAX_GEI_HEAD_WIDTH,
        ~(exceeds_both & exceeds_either & (spread.mean(1) < MAX_GEI_MEAN_SPREAD)),  # also for NaN
        find_extent(geis.sum(1))[1] > MAX_GEI_ASPECT * height,
    ]
    result_indices = torch.zeros_like(height)
    for index, has_failed in enumerate(failures, 1):
        result_indices.masked_fill_(has_failed, index)
    return height * len(_GEI_RESULTS) + result_indices
