"""Gait period estimation, and one gait energy image (GEI) per cycle."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.filters import compute_cross_correlation
from gaittorch.ops.segments import Spans, arange_like, reduce_groups
from gaittorch.transforms.samples import MAX_FRAMES, Sample, as_float_sequence
from gaittorch.utils.validation import check_range

LEG_REGION = 0.377  # of the body's height; no hand swings below it (VI-MGR section 3.2.1)
TRUNK_REGION = 0.6  # of the body's height, from the top

# The candidate periods run from 7 to 158 frames, which covers 10 to 100 frames per second.
MIN_PERIOD = 7
PERIODS_PER_OCTAVE = 80
CANDIDATE_COUNT = 361
MAX_PERIOD = MIN_PERIOD * 2 ** ((CANDIDATE_COUNT - 1) / PERIODS_PER_OCTAVE)
SEGMENT_LENGTH = 192  # the period is assumed constant over this many frames
MIN_PEAK_TO_NOISE = 2.0
MIN_HARMONIC = 2 / 3  # of the rows' power at the peak
MAX_SUBHARMONIC = 0.5  # of the columns' power at the peak
MIN_SUBHARMONIC_CYCLES = 0.85  # a shorter sequence cannot show that the subharmonic is absent
# The legs' mean distance from the center column, in trunk widths, is above this in a side view.
MAX_FRONTAL_SPREAD = 0.25
SECOND_PEAK_WEIGHT = 0.4  # raises that limit, in proportion to the in-phase second harmonic


def get_leg_rows(frames: Tensor) -> Tensor:
    """Return a view of the bottom `LEG_REGION` of aligned `(..., H, W)` frames."""
    return frames[..., -round(LEG_REGION * frames.shape[-2]) :, :]


def gait_period(walk: Sample) -> float | None:
    """Estimate the length of one gait cycle (two steps).

    The leg region's pixel count peaks once per step. It is counted by row and by column, since the
    total barely changes in an oblique view, and the counts' strongest frequency is the step's. In
    near-frontal views that frequency may be the cycle's, which the legs' spread then reveals.

    Args:
        walk: Aligned silhouettes `(T, H, W)`. Blank frames are ignored, but count as time.

    Returns:
        The period in frames, which may exceed T, or None if the motion is not periodic.

    Raises:
        UnusableWalkError: If `walk` has the wrong shape, is blank or is not finite.

    Examples:
        >>> from gaittorch import align
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> round(gait_period(align(render_walk(Person(), period=24, frames=72))))
        24
    """
    frames = as_float_sequence(walk, "the walk").detach()
    period = float(estimate_gait_periods(frames, Spans.from_tensor(frames)))
    return None if math.isnan(period) else period


def estimate_gait_periods(frames: Tensor, spans: Spans) -> Tensor:
    """Return each sequence's `gait_period` as `(n,)` float64, with NaN in place of None."""
    legs = get_leg_rows(frames)
    counts = spans.pad(torch.cat([legs.sum(2), legs.sum(1)], dim=1)).double()
    leg_size = [legs.shape[1], legs.shape[2]]
    is_present = (counts[..., : leg_size[0]].sum(2, keepdim=True) > 0).double()
    segments = _split_segments(remove_trend(counts, is_present), spans)

    # The extra octave holds only subharmonics.
    octaves = arange_like(CANDIDATE_COUNT + PERIODS_PER_OCTAVE, segments) / PERIODS_PER_OCTAVE
    periods = MIN_PERIOD * 2**octaves
    lags = arange_like(segments.shape[2], segments)
    # A periodogram is the cosine transform of the autocorrelation at positive and negative lags.
    cosines = torch.outer(lags, 2 * math.tau / periods).cos_().mul_(1 + lags.sign()[:, None])
    products = torch.stack(
        [compute_cross_correlation(x, x).sum(1) for x in segments.split(leg_size, dim=3)]
    )
    # Rows and columns have equal weight. White noise has a strength of 1 at every period.
    row_power, column_power = products @ cosines / products[..., :1].clamp_min(1e-9)
    strength = (row_power + column_power) / 2
    # In an oblique view, left and right steps differ, which adds a peak at half the step's
    # frequency. Weighting by frequency suppresses that peak.
    peak = (strength / periods)[:, :CANDIDATE_COUNT].argmax(1, keepdim=True)
    # In a frontal view the columns have only that peak, but the rows still have the step's.
    harmonic = torch.where(peak >= PERIODS_PER_OCTAVE, peak - PERIODS_PER_OCTAVE, peak)
    has_row_harmonic = row_power.gather(1, harmonic) > MIN_HARMONIC * row_power.gather(1, peak)
    # Both steps look alike only in a side view. In any other view, a peak without a
    # subharmonic is therefore the cycle's.
    period, subharmonic = periods[peak], column_power.gather(1, peak + PERIODS_PER_OCTAVE)
    is_cycle_peak = (
        (subharmonic < MAX_SUBHARMONIC * column_power.gather(1, peak))
        & (is_present.sum(1) >= MIN_SUBHARMONIC_CYCLES * period)
        & ~_is_side_view(frames, spans, counts[..., leg_size[0] :], is_present, period / 2)
    )
    selected = torch.where(has_row_harmonic | is_cycle_peak, harmonic, peak)
    is_noise = strength.gather(1, peak) < MIN_PEAK_TO_NOISE
    return torch.where(is_noise, torch.nan, periods[selected])[:, 0]


def _is_side_view(
    frames: Tensor, spans: Spans, column_counts: Tensor, is_present: Tensor, peak_period: Tensor
) -> Tensor:
    """Return `(n, 1)`: whether the legs spread as in a side view, peaking every `peak_period`.

    An oblique view has a wide step and a narrow one, which makes a second peak between each two
    main ones. The second harmonic is then in phase with the first. From the side it is in
    antiphase, since the spread has a cusp where the legs cross.

    Args:
        frames, spans: As for `estimate_gait_periods`.
        column_counts: `(n, T, W)`, the foreground of each column of the leg region.
        is_present: `(n, T, 1)`, 1 for each frame that is not blank.
        peak_period: `(n, 1)`, in frames.
    """
    width = column_counts.shape[2]
    distances = (arange_like(width, column_counts) - (width - 1) / 2).abs_()
    spread = F.normalize(column_counts, p=1, dim=2) @ distances[:, None]
    trunk_counts = spans.pad(frames[:, : round(TRUNK_REGION * frames.shape[1])].sum(1))
    trunk_widths = F.normalize(trunk_counts, p=math.inf, dim=2).sum(2, keepdim=True)
    relative_spread = spread.sum(1) / (trunk_widths * is_present).sum(1)

    segments = _split_segments(remove_trend(spread, is_present), spans)[..., 0]
    angles = arange_like(segments.shape[2], segments) * (math.tau / peak_period[..., None])
    phasors = torch.exp(1j * angles)
    first, second = ((segments * phasor).sum(2) for phasor in (phasors, phasors.square()))
    in_phase = (second * first.conj().square()).real.sum(1, keepdim=True)
    second_peak = in_phase.clamp_min(0) / first.abs().pow(3).sum(1, keepdim=True).clamp_min(1e-9)
    return relative_spread >= MAX_FRONTAL_SPREAD + SECOND_PEAK_WEIGHT * second_peak


def remove_trend(signals: Tensor, is_present: Tensor) -> Tensor:
    """Subtract from `(n, T, channels)` the lines fitted to the frames where `is_present` is 1."""
    weight = (is_present / is_present.sum(1, keepdim=True).clamp_min(1)).mT
    time = arange_like(signals.shape[1], signals)[:, None] * is_present
    time = (time - weight @ time) * is_present
    signals = (signals - weight @ signals).mul_(is_present)
    return signals.addcmul_(time / (time.mT @ time).clamp_min(1), time.mT @ signals, value=-1)


def _split_segments(signals: Tensor, spans: Spans) -> Tensor:
    """Split `(n, T, channels)` evenly into zero-padded `(n, segments, length, channels)`."""
    segment_count = math.ceil(signals.shape[1] / SEGMENT_LENGTH)
    if segment_count == 1:
        return signals[:, None]
    frame_counts = spans.lengths[:, None]
    length = (frame_counts / (frame_counts / SEGMENT_LENGTH).ceil().clamp_min(1)).ceil().long()
    offsets = torch.arange(segment_count, device=signals.device) * length
    starts = spans.to_padded_layout().starts[:, None] + offsets * (offsets < frame_counts)
    lengths = (frame_counts - offsets).clamp_min(0).minimum(length)
    segments = Spans(starts.flatten(), lengths.flatten())
    return segments.pad(signals.flatten(0, 1)).unflatten(0, (-1, segment_count))


class Cycles(NamedTuple):
    """The gait cycles of a batch of sequences, in the sequences' order."""

    spans: Spans  # of frames
    sequence_index: Tensor  # (cycles,): the sequence index
    period: Tensor  # (cycles,): the sequence's period, or the cycle's length if it has none
    is_present: Tensor  # (cycles, max length): true for the frames that are not blank


def find_cycles(frames: Tensor, spans: Spans, periods: Tensor) -> Cycles:
    """Split sequences into cycles. A NaN period gives one cycle, and an empty sequence none.

    The mean over a full cycle does not depend on its phase, so the cycles are spaced evenly and
    may overlap slightly. A cycle is dropped if it has under half as many nonblank frames as the
    fullest cycle of its sequence.
    """
    is_present = frames.flatten(1).amax(1) > 0
    periods = torch.where(periods.isnan(), spans.lengths, periods)
    lengths = periods.round().minimum(spans.lengths).clamp_min(1)
    counts, lengths = (spans.lengths / lengths).round().long(), lengths.long()
    sequence = torch.repeat_interleave(counts)
    first_cycle = (counts.cumsum(0) - counts)[sequence]
    position = torch.arange(len(sequence), device=sequence.device) - first_cycle
    max_offset, gap_count = (spans.lengths - lengths)[sequence], counts[sequence] - 1
    even_offset = position * max_offset // gap_count.clamp_min(1)
    starts = spans.starts[sequence] + torch.where(gap_count > 0, even_offset, max_offset // 2)
    lengths = lengths[sequence]

    cumulative = F.pad(is_present.cumsum(0), (1, 0))
    present_counts = cumulative[starts + lengths] - cumulative[starts]
    max_counts = reduce_groups(present_counts, sequence, len(spans), "amax")
    indices = (2 * present_counts >= max_counts[sequence]).nonzero()[:, 0]
    cycle_spans, sequence = Spans(starts[indices], lengths[indices]), sequence[indices]
    return Cycles(cycle_spans, sequence, periods[sequence], cycle_spans.pad(is_present))


def find_sequence_cycles(frames: Tensor, period: float | None) -> Cycles:
    """Apply `find_cycles` to one `(T, H, W)` sequence."""
    periods = frames.new_full((1,), math.nan if period is None else period, dtype=torch.float64)
    return find_cycles(frames, Spans.from_tensor(frames), periods)


def compute_energy_images(frames: Tensor, cycles: Cycles) -> Tensor:
    """Return the mean `(cycles, H, W)` of each cycle's nonblank frames."""
    weights = cycles.is_present[:, None].to(frames.dtype)
    return cycles.spans.sum_weighted(frames, weights)[:, 0] / weights.sum(2, keepdim=True)


def cycle_geis(walk: Sample, period: float | None) -> Tensor:
    """Compute the gait energy image (the mean silhouette) of each gait cycle.

    Args:
        walk: Aligned silhouettes `(T, H, W)`. Blank frames are ignored.
        period: The cycle's length in frames, or None to treat the sequence as one cycle.

    Returns:
        `(cycles, H, W)` floats, in the range of the input.

    Raises:
        UnusableWalkError: If `walk` has the wrong shape, is blank or is not finite.
        GaitError: If `period` is not a number between 1 and the limit on a sequence's length.

    Examples:
        >>> cycle_geis(torch.ones(48, 64, 44), period=24).shape
        torch.Size([2, 64, 44])
    """
    frames = as_float_sequence(walk, "the walk")
    period = None if period is None else check_range("period", period, 1, MAX_FRAMES)
    return compute_energy_images(frames, find_sequence_cycles(frames, period))
