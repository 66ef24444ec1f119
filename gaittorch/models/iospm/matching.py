"""The shape distance and the eight motion distances, for all pairs of sequences (section III)."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.features.templates import WHITE
from gaittorch.models.iospm.flow import FlowSettings, compute_raw_flow, compute_smooth_flow
from gaittorch.models.iospm.orientation import (
    AUTOCORRELATION_BYTES,
    ORIENTATIONS,
    compute_oriented_images,
    estimate_autocorrelation_periods,
)
from gaittorch.ops.backends import exact_dtype, get_chunk_bytes
from gaittorch.ops.filters import compute_pairwise_cross_correlation
from gaittorch.ops.linalg import compute_distances, compute_squared_norms
from gaittorch.ops.segments import Spans, arange_like, make_chunks
from gaittorch.ops.state import AutoBufferModule
from gaittorch.transforms.cycles import find_cycles

# Equation 13 considers a shift whose overlap is at least this fraction of the largest overlap.
# So a gallery sequence of one cycle can still be matched in every phase.
MIN_OVERLAP_FRACTION = 0.5
MIN_CHUNK_CYCLES, MIN_CHUNK_FRAMES = 128, 4096  # smaller matrix products are inefficient


class MotionFeatures(AutoBufferModule):
    """The frames and oriented images of `(T, H, W)` uint8 sequences of one frame size."""

    frames: Tensor  # (all frames + 1, H * W) uint8; the last is blank
    squared_norms: Tensor  # (all frames + 1,)
    lengths: Tensor  # (sequences,)
    cycles: Tensor  # (all cycles, longest) frame indices, padded with -1
    images: Tensor  # (8, all cycles, H * W), in pixels per cycle
    sequence_indices: Tensor  # (all cycles,), ascending

    def fit(self, sequences: Sequence[Tensor], settings: FlowSettings, dtype: torch.dtype) -> Self:
        device = sequences[0].device
        spans = Spans.from_lengths([len(sequence) for sequence in sequences], device)
        frames = torch.cat([*sequences, 0 * sequences[0][:1]])
        self.frames, self.lengths = frames.flatten(1), spans.lengths
        chunks = make_chunks(len(frames), 16 * frames[0].numel(), device)
        norms = [compute_squared_norms(self.frames[chunk].to(dtype)) for chunk in chunks]
        self.squared_norms = torch.cat(norms)

        results = _extract_cycles(frames, spans, settings.scale_to_height(frames.shape[1]), dtype)
        *columns, batches = zip(*results, strict=True)
        sequence_indices, starts, lengths = map(torch.cat, columns)
        self.sequence_indices, order = sequence_indices.sort(stable=True)
        cycles = Spans(starts[order], lengths[order])
        self.cycles = cycles.row_indices.masked_fill(~cycles.mask, -1)
        self.images = batches[0].new_empty(ORIENTATIONS, len(order), frames[0].numel())
        for rows, batch in zip(order.argsort().split([*map(len, batches)]), batches, strict=True):
            self.images[:, rows] = batch.flatten(2).transpose(0, 1)
        return self

    def forward(self, probes: MotionFeatures) -> Tensor:
        """Return the `(P, G, 9)` distances from `probes` to these sequences, shape first."""
        shape = compute_shape_distances(probes, self)
        return torch.cat([shape[..., None], compute_motion_distances(probes, self)], 2)


def _extract_cycles(
    frames: Tensor, spans: Spans, settings: FlowSettings, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Section II, batch by batch: yield cycles' sequence indices, starts, lengths and images."""
    like = frames.new_empty(0, dtype=dtype)
    frame_bytes = max(4 * like.itemsize * frames[0].numel(), AUTOCORRELATION_BYTES)
    max_frames = get_chunk_bytes(like.device) // frame_bytes
    # Batching by length minimizes the padding.
    lengths, order = spans.lengths.sort(descending=True, stable=True)
    sizes, start = sorted(spans.sizes, reverse=True), 0
    while start < len(sizes):
        chunk = slice(start, start + max(1, max_frames // sizes[start]))
        start = chunk.stop
        batch = Spans(spans.starts[order[chunk]], lengths[chunk], sizes[chunk])
        masks = batch.pad(frames).to(exact_dtype(like)).div_(WHITE)
        extended = F.pad(masks, (0, 0, 0, 0, 0, 1))  # gives the last frame a flow, of zero
        raw = compute_raw_flow(extended, settings)
        flow = compute_smooth_flow(extended, raw, settings).to(dtype).flatten(0, 1)

        masks, mask_spans = masks.flatten(0, 1), batch.to_padded_layout()
        cycles = find_cycles(masks, mask_spans, estimate_autocorrelation_periods(masks, mask_spans))
        images = compute_oriented_images(flow, raw.is_valid.flatten(), cycles.spans)
        # In pixels per cycle, and not per frame, the images depend far less on the walking speed.
        images *= cycles.period.to(dtype)[:, None, None, None]
        starts = batch.row_indices.flatten()[cycles.spans.starts]
        yield order[chunk][cycles.sequence_index], starts, cycles.spans.lengths, images


def sum_shifted_errors(
    cycles: Tensor, cycle_norms: Tensor, gallery: MotionFeatures, spans: Spans
) -> tuple[Tensor, Tensor, Tensor]:
    """Return equation 13's sum, the frames it covers and the sequence index, each `(n, shifts)`.

    Args:
        cycles: `(n, length, pixels)`.
        cycle_norms: `(n, length)`, the squared norms of those frames.
        gallery, spans: The features to compare with, and which of their sequences.
    """
    cycle_count, length = cycle_norms.shape
    # Sequences are cut into segments of a cycle's length. These are concatenated, with a blank
    # segment before each sequence, so that no shift overlaps two sequences.
    segments = Spans.from_lengths([-(-size // length) for size in spans.sizes], cycles.device)
    sequence = segments.repeat_per_row(torch.arange(len(spans), device=cycles.device))
    index = arange_like(len(sequence), sequence)
    times = length * (index - segments.starts[sequence])[:, None] + arange_like(length, sequence)
    is_frame = times < spans.lengths[sequence, None]
    rows = torch.where(is_frame, spans.starts[sequence, None] + times, -1)
    shift_count, positions = (len(sequence) + len(spans)) * length, index + sequence + 1

    def concatenate_segments(values: Tensor) -> Tensor:
        timeline = values.new_zeros(*values.shape[:-2], shift_count // length + 1, length)
        return timeline.index_copy_(-2, positions, values).flatten(-2)

    lagged = compute_pairwise_cross_correlation(
        cycles, _select_frames(gallery.frames, rows), cycle_norms.dtype
    )
    negative_lags, positive_lags = map(concatenate_segments, lagged.chunk(2, dim=2))
    products = negative_lags[:, length:] + positive_lags[:, :-length]
    norms = concatenate_segments(gallery.squared_norms[rows]).unfold(0, shift_count, 1)[:length]
    cycle_mask, gallery_mask = cycle_norms.sign(), norms.sign()  # 0 for blank frames
    errors = (cycle_norms @ gallery_mask + cycle_mask @ norms - 2 * products).to(norms.dtype)
    indices = torch.repeat_interleave((segments.lengths + 1) * length, output_size=shift_count)
    return errors, cycle_mask @ gallery_mask, indices.expand(cycle_count, -1)


def minimize_over_shifts(
    errors: Tensor, overlaps: Tensor, sequence_indices: Tensor, sequence_count: int
) -> Tensor:
    """Equation 13: the minimum mean error over each sequence's shifts, `(n, sequence_count)`."""
    result = errors.new_zeros(len(errors), sequence_count)
    max_overlaps = result.scatter_reduce_(1, sequence_indices, overlaps, "amax")
    is_candidate = overlaps >= MIN_OVERLAP_FRACTION * max_overlaps.gather(1, sequence_indices)
    means = torch.where(is_candidate, errors / overlaps, torch.inf)
    result.scatter_reduce_(1, sequence_indices, means, "amin", include_self=False)
    return result.clamp_min_(0)


def compute_cycle_distances(probes: MotionFeatures, gallery: MotionFeatures) -> Tensor:
    """Return the square root of equation 13, `(probe cycles, G)`, computed in chunks."""
    device, pixel_count = gallery.frames.device, gallery.frames.shape[1]
    starts = gallery.lengths.cumsum(0) - gallery.lengths
    errors = gallery.images.new_empty(len(probes.cycles), len(gallery.lengths))
    lengths, order = (probes.cycles >= 0).sum(1).sort(descending=True, stable=True)
    sizes = lengths.tolist()
    cycle_bytes = 4 * pixel_count * sizes[0]
    mean_length = -(-len(gallery.frames) // len(gallery.lengths))
    min_sequences = -(-MIN_CHUNK_FRAMES // mean_length)
    for rows in make_chunks(len(order), cycle_bytes, device, at_least=MIN_CHUNK_CYCLES):
        cycles = probes.cycles[order[rows], : sizes[rows.start]]
        frames, norms = _select_frames(probes.frames, cycles), probes.squared_norms[cycles]
        sequence_bytes = mean_length * (pixel_count + 64 * len(cycles))
        for columns in make_chunks(len(starts), sequence_bytes, device, at_least=min_sequences):
            spans = Spans(starts[columns], gallery.lengths[columns])
            sums = sum_shifted_errors(frames, norms, gallery, spans)
            errors[order[rows], columns] = minimize_over_shifts(*sums, len(spans))
    return errors.sqrt_().div_(WHITE)


def compute_shape_distances(probes: MotionFeatures, gallery: MotionFeatures) -> Tensor:
    """Equation 14: the median over each probe's cycles, `(P, G)`."""
    distances, order = compute_cycle_distances(probes, gallery).sort(dim=0)
    distances = distances.gather(0, probes.sequence_indices[order].argsort(dim=0, stable=True))
    counts = torch.bincount(probes.sequence_indices)
    starts = counts.cumsum(0) - counts
    return (distances[starts + (counts - 1) // 2] + distances[starts + counts // 2]) / 2


def compute_image_distances(probe_images: Tensor, gallery_images: Tensor) -> Tensor:
    """The square root of equation 15, `(8, m, n)`, between the images of m and n cycles."""
    return compute_distances(probe_images, gallery_images)


def compute_motion_distances(probes: MotionFeatures, gallery: MotionFeatures) -> Tensor:
    """Equation 16: the minimum over all pairs of cycles, `(P, G, 8)`."""
    shape = ORIENTATIONS, len(probes.lengths), len(gallery.lengths)
    minima = gallery.images.new_full(shape, torch.inf).flatten(1)
    cycle_bytes, device = 4 * ORIENTATIONS * len(gallery.cycles), minima.device
    for chunk in make_chunks(len(probes.cycles), cycle_bytes, device, at_least=MIN_CHUNK_CYCLES):
        distances = compute_image_distances(probes.images[:, chunk], gallery.images).flatten(1)
        pairs = probes.sequence_indices[chunk, None] * shape[2] + gallery.sequence_indices
        minima.scatter_reduce_(1, pairs.view(-1).expand_as(distances), distances, "amin")
    return minima.view(shape).permute(1, 2, 0)


def _select_frames(frames: Tensor, indices: Tensor) -> Tensor:
    """Return `frames[indices]`, which on a CPU would copy one pixel at a time."""
    return frames.index_select(0, indices.flatten() % len(frames)).unflatten(0, indices.shape)
