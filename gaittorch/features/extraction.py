"""Feature extraction: batch the sequences, align each batch, and encode it into templates.

`FeatureExtractor.extract_templates` is the loop. All stages keep the order of the sequences.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, count, groupby, starmap
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning, RejectionReason, UnusableWalkError
from gaittorch.features.encoder import FRAMES_KEY, AlignedSequences, Encoder, FrameEncoder
from gaittorch.features.sequence import GaitSequence
from gaittorch.features.templates import (
    BYTE_GEIS,
    FLOAT_GEIS,
    GEI_NAMES,
    MIRRORED_SUFFIX,
    WHITE,
    Template,
    TemplateBatch,
)
from gaittorch.ops.backends import allocate_tensor, get_chunk_bytes, transfer
from gaittorch.ops.linalg import use_full_precision
from gaittorch.ops.segments import Ragged, Spans
from gaittorch.transforms.alignment import DEFAULT_SIZE, align_batch, estimate_frame_bytes
from gaittorch.transforms.batch import SequenceBatch, group_by_memory
from gaittorch.transforms.cycles import compute_energy_images, estimate_gait_periods
from gaittorch.transforms.quality import Quality, assess_gei_quality, assess_sequence_quality
from gaittorch.transforms.samples import (
    Sample,
    as_intensities,
    as_tensor,
    as_tensors,
    check_limits,
    format_size,
    inspect_intensities,
    normalize_geis,
)

SECTION_BYTES = 2**27  # of aligned frames: two minutes at 128x88
MIN_SECTION_FRAMES = 1024  # at any frame size, so that a section has many gait cycles
# Templates that are concatenated at a time. A block this large returns to the system when freed.
CONCAT_BATCH_SIZE = 4096
DEFERRED_BATCH_SIZE = 256  # GEIs that are encoded at a time after alignment in a worker

type Samples = Iterable[Sample | Template]
type FeatureRows = dict[str, Sequence[Tensor]]  # by name, a `(rows, ...)` tensor for each sample


class GeiBatch(NamedTuple):
    """The valid precomputed GEIs of a batch."""

    sequences: list[GaitSequence]
    raw: Tensor  # (B, H, W), as given
    geis: Tensor  # (B, H', W'), resized, with white at 1


@dataclass(frozen=True)
class Aligner:
    """Turns raw frames into normalized silhouettes. It can be pickled.

    Attributes:
        align: Whether sequences are cleaned, scaled and centered. GEIs never are.
        size: The output's height and width. With None, GEIs and unaligned sequences keep theirs.
        gallery_size: The size to align to if `size` is None. None until there is a gallery.
    """

    align: bool
    size: tuple[int, int] | None
    device: torch.device
    dtype: torch.dtype = torch.float32
    gallery_size: tuple[int, int] | None = None

    def extract_silhouettes(self, sequences: Iterable[GaitSequence]) -> Iterator[GaitSequence]:
        """Yield each sequence, rejected or with frames in [0, 1] and no blank ends.

        A GEI becomes one frame. The frames may be a view of their batch.
        """
        for batch in self.make_batches(sequences):
            if _get_frame_ndim(batch[0]) == 3:
                self._set_silhouettes(batch, self.align_sequences(batch))
            elif _get_frame_ndim(batch[0]) == 2:
                valid, _, geis = self.resize_geis(batch)
                for sequence, gei in zip(valid, geis.clamp(0, 1)[:, None], strict=True):
                    sequence.frames = gei
            yield from batch

    def make_batches(self, sequences: Iterable[GaitSequence]) -> Iterator[list[GaitSequence]]:
        """Group consecutive sequences of one format into batches that fit a memory chunk."""
        for _, group in groupby(map(self._align_tracklet, sequences), _get_format):
            yield from self._split_group(group)

    def align_sequences(self, batch: Sequence[GaitSequence]) -> SequenceBatch:
        """Consume the frames of a batch and align them. Invalid sequences are rejected."""
        names = [sequence.name for sequence in batch]
        packed = self.align_packed(
            SequenceBatch.from_sequences([sequence.pop_frames() for sequence in batch], names)
        )
        _reject_invalid(batch, packed.rejections)
        return packed

    def align_packed(self, batch: SequenceBatch) -> SequenceBatch:
        """Align a batch, or only resize and trim it. Frames become floats if any is valid."""
        if self.align:
            return align_batch(batch, self._aligned_size)
        batch, max_values = batch.validate()
        if all(batch.rejections):
            return batch
        frames = batch.frames.to(self.dtype) / max_values.to(self.dtype)[:, None, None]
        return batch.trim_blank_frames(self.resize(frames), batch.frames.amax((1, 2)) > 0)

    def resize_geis(self, batch: Sequence[GaitSequence]) -> GeiBatch:
        """Consume a batch of GEIs, and normalize and resize them. Invalid ones are rejected."""
        raw = transfer([sequence.pop_frames() for sequence in batch], self.device)
        geis, reasons = normalize_geis(raw, self.dtype)
        valid_indices = _reject_invalid(batch, reasons)
        if any(reasons):
            raw, geis = raw[valid_indices], geis[valid_indices]
        return GeiBatch([batch[index] for index in valid_indices], raw, self.resize(geis))

    def resize(self, images: Tensor) -> Tensor:
        """Resize `(B, H, W)` floats to `size`, if there is one."""
        if self.size is None or images.shape[1:] == self.size or not len(images):
            return images
        return F.interpolate(images[:, None], self.size, mode="bilinear", antialias=True)[:, 0]

    def get_output_size(self, frames: Tensor) -> tuple[int, int]:
        if self.align:
            return self._aligned_size
        return self.size or (frames.shape[1], frames.shape[2])

    @property
    def _aligned_size(self) -> tuple[int, int]:
        return self.size or self.gallery_size or DEFAULT_SIZE

    def _align_tracklet(self, sequence: GaitSequence) -> GaitSequence:
        """Align a tracklet even without `align`: it is the tracker's crop, not the user's."""
        if not self.align and sequence.time_range:
            [sequence] = replace(self, align=True).extract_silhouettes([sequence])
        return sequence

    def _split_group(self, group: Iterator[GaitSequence]) -> Iterator[list[GaitSequence]]:
        """Split sequences of one format into batches."""
        first = next(group)
        group = chain([first], group)
        if first.frames is None:
            yield from ([sequence] for sequence in group)
        elif first.frames.ndim == 3:
            pairs = ((x, transfer(x.pop_frames(), self.device)) for x in group)
            yield from map(_attach_frames, group_by_memory(pairs, self._estimate_frame_bytes))
        else:
            batch_size = max(1, get_chunk_bytes(self.device) // (16 * first.frames.numel()))
            # While a GEI waits for its batch, a generator may refill its array.
            pairs = ((x, x.pop_frames().clone()) for x in group)
            yield from map(_attach_frames, batched(pairs, batch_size, strict=False))

    def _set_silhouettes(self, batch: Sequence[GaitSequence], packed: SequenceBatch) -> None:
        if not all(packed.rejections):
            silhouettes = packed.spans.split(packed.frames.to(self.dtype).clamp_(0, 1))
            for sequence, frames in zip(batch, silhouettes, strict=True):
                sequence.frames = None if sequence.rejection else frames

    def _estimate_frame_bytes(self, frames: Tensor) -> int:
        float_bytes = 0 if self.align else 8 * math.prod(frames.shape[1:])
        return estimate_frame_bytes(frames, self._aligned_size) + float_bytes


@dataclass(frozen=True)
class FeatureExtractor:
    """Turns samples into the templates of one method.

    Attributes:
        mirror: Whether the templates must support mirroring.
        assess_quality: Whether each template's `quality` is computed.
    """

    aligner: Aligner
    encoder: Encoder
    mirror: bool = True
    assess_quality: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        """The names of a template's features, apart from its GEIs."""
        names = self.encoder.names
        return (*names, *(x + MIRRORED_SUFFIX for x in names)) if self._encodes_mirror else names

    def extract_templates(self, sequences: Iterable[GaitSequence]) -> Iterator[GaitSequence]:
        """Yield each sequence with its `template` or its `rejection`, reading one batch ahead."""
        for batch in self.aligner.make_batches(map(self._encode_if_long, sequences)):
            if _get_frame_ndim(batch[0]) == 3:
                self._encode_sequences(batch, self.aligner.align_sequences(batch))
            elif _get_frame_ndim(batch[0]) == 2:
                self._encode_geis(self.aligner.resize_geis(batch))
            yield from batch

    def extract_template(self, sample: Sample, name: str) -> Template:
        """Return the template of one sample, or raise `UnusableWalkError` with its `name`."""
        [sequence] = self.extract_templates([GaitSequence(name, as_tensor(sample, name))])
        return sequence.require_template()

    def extract_batch(self, samples: Samples, role: str, *, keep: bool = False) -> TemplateBatch:
        """Return the templates of all samples. An iterator is read one memory chunk at a time.

        Args:
            samples: Sequences `(T, H, W)`, GEIs `(H, W)` or templates; or GEIs as `(B, H, W)`.
            role: What messages call the samples, such as "probe".
            keep: Whether the result must not share memory with the caller's arrays.

        Raises:
            GaitError: If there is no sample, a sample is invalid, or their sizes differ.
        """
        chunks: list[TemplateBatch] = []
        size, size_origin = self.aligner.gallery_size, "the gallery"
        hint = "put a single walk in a list" if _is_gei_stack(samples) else ""
        try:
            for name, chunk in self._extract_chunks(samples, role, keep):
                if size is None:
                    size, size_origin = chunk.size, name
                if chunk.size != size:
                    raise GaitError(
                        f"{name} is {format_size(chunk.size)} but {size_origin} is "
                        f"{format_size(size)}; {hint and hint + ', or '}"
                        f"set size={size} to resize all inputs"
                    )
                chunks.append(chunk)
        except UnusableWalkError as error:
            if hint and error.reason is RejectionReason.NO_MOTION:
                raise UnusableWalkError(error.name, f"{error.reason}; {hint}") from None
            raise
        if not chunks:
            raise GaitError(f"no {role} sample was given")
        return TemplateBatch.concatenate(chunks)

    def compute_features(self, sequences: AlignedSequences) -> FeatureRows:
        """Run the encoder, and return each sequence's rows of each feature in `names`."""
        if not self._has_gallery_size(sequences.frames.shape[1:]):
            return {}  # `batch` reports the size, which an encoder's own error would not
        features = _run_encoder(self.encoder, sequences)
        if self._encodes_mirror:
            mirrored = _run_encoder(self.encoder, sequences.mirror())
            features |= {name + MIRRORED_SUFFIX: rows for name, rows in mirrored.items()}
        return features

    def make_alignment_extractor(self) -> FeatureExtractor:
        """Return an extractor whose templates hold aligned frames, for `encode_deferred`."""
        return replace(self, encoder=FrameEncoder())

    def encode_deferred(self, sequences: Iterable[GaitSequence]) -> Iterator[GaitSequence]:
        """Run `encoder` on sequences whose templates hold aligned frames."""
        for template_format, group in groupby(sequences, _get_template_format):
            if template_format is None:
                yield from group
            elif template_format.has_frames:
                pairs = ((x, self._get_deferred_frames(x)) for x in group)
                batches = group_by_memory(pairs, lambda frames: 4 * frames[0].nbytes)
                yield from chain.from_iterable(map(self._encode_deferred_frames, batches))
            else:
                for batch in batched(group, DEFERRED_BATCH_SIZE, strict=False):
                    yield from self._encode_deferred_geis(batch)

    def encode_templates(self, templates: Iterable[Template]) -> Iterator[Template | None]:
        """Apply `encode_deferred` to bare templates. Yield None for each that `encoder` rejects."""
        sequences = (GaitSequence(template.name, template=template) for template in templates)
        return (sequence.template for sequence in self.encode_deferred(sequences))

    def _encode_sequences(self, batch: Sequence[GaitSequence], packed: SequenceBatch) -> None:
        valid_indices = [index for index, reason in enumerate(packed.rejections) if not reason]
        if not valid_indices:
            return
        with use_full_precision(self.aligner.device):
            frames = packed.frames.to(self.aligner.dtype)
            periods = estimate_gait_periods(frames, packed.spans)
            qualities = [Quality()] * len(batch)
            if self.assess_quality:
                qualities = assess_sequence_quality(packed, periods)
            valid = AlignedSequences(frames, packed.spans, periods).take(valid_indices)
            geis = valid.split_by_sequence(compute_energy_images(frames, valid.cycles))
        features = {FLOAT_GEIS: geis} | self.compute_features(valid)
        _warn_if_no_cycle(packed, periods)
        for index, tensors in zip(valid_indices, _split_by_sample(features), strict=True):
            batch[index].template = Template(packed.names[index], tensors, qualities[index])

    def _encode_geis(self, batch: GeiBatch) -> None:
        if self._reject_if_motion_needed(batch.sequences) or not batch.sequences:
            return
        table_name, stored = _select_gei_storage(batch.raw, batch.geis)
        features = {table_name: stored.detach().split(1)} | self._compute_gei_features(batch.geis)
        qualities = [Quality()] * len(batch.geis)
        if self.assess_quality:
            with use_full_precision(self.aligner.device):
                qualities = assess_gei_quality(batch.geis)
        rows = zip(batch.sequences, _split_by_sample(features), qualities, strict=True)
        for sequence, tensors, quality in rows:
            sequence.template = Template(sequence.name, tensors, quality)

    def _encode_if_long(self, sequence: GaitSequence) -> GaitSequence:
        """Encode a very long sequence in sections, so that it is never held as floats."""
        frames = sequence.frames
        if frames is not None and frames.ndim == 3 and self.encoder.in_sections:
            pixel_count = math.prod(self.aligner.get_output_size(frames))
            section_length = SECTION_BYTES // (self.aligner.dtype.itemsize * pixel_count)
            section_count = math.ceil(len(frames) / max(MIN_SECTION_FRAMES, section_length))
            if section_count > 1:
                self._encode_sections(sequence, section_count)
        return sequence

    def _encode_sections(self, sequence: GaitSequence, section_count: int) -> None:
        """Concatenate the templates of equal sections, each with its own gait period."""
        frames = sequence.pop_frames().detach()
        check_limits(frames.shape, frames.itemsize, sequence.name)
        (max_value,), (reason,) = inspect_intensities(frames, Spans.from_tensor(frames))
        if reason:
            sequence.reject(reason)
            return
        # On its own, a section of faint noise would be normalized to white.
        visible = (x for x in frames.tensor_split(section_count) if x.amax() > max_value / 2)
        sections = list(self.extract_templates(replace(sequence, frames=x) for x in visible))
        templates = [section.template for section in sections if section.template]
        if not templates:
            sequence.reject(str(sections[0].rejection))
            return
        tensors = {k: torch.cat([x.tensors[k] for x in templates]) for k in templates[0].tensors}
        quality = _merge_qualities([template.quality for template in templates], len(frames))
        sequence.template = Template(sequence.name, tensors, quality)

    def _get_deferred_frames(self, sequence: GaitSequence) -> Tensor:
        return transfer(sequence.require_template().tensors[FRAMES_KEY], self.aligner.device)

    def _encode_deferred_frames(
        self, pairs: Sequence[tuple[GaitSequence, Tensor]]
    ) -> Sequence[GaitSequence]:
        batch, frames = zip(*pairs, strict=True)
        packed = SequenceBatch.from_sequences(frames, [sequence.name for sequence in batch])
        with use_full_precision(self.aligner.device):
            periods = estimate_gait_periods(packed.frames, packed.spans)
        _set_features(
            batch, self.compute_features(AlignedSequences(packed.frames, packed.spans, periods))
        )
        return batch

    def _encode_deferred_geis(self, batch: Sequence[GaitSequence]) -> Sequence[GaitSequence]:
        if not self._reject_if_motion_needed(batch):
            templates = [sequence.require_template() for sequence in batch]
            geis = self._concatenate(templates, names=()).geis
            _set_features(batch, self._compute_gei_features(geis))
        return batch

    def _reject_if_motion_needed(self, geis: Sequence[GaitSequence]) -> bool:
        needs_motion = self.encoder.ready_geis == "refused"
        for sequence in geis if needs_motion else ():
            sequence.reject(RejectionReason.NO_MOTION)
        return needs_motion

    def _compute_gei_features(self, geis: Tensor) -> FeatureRows:
        if self.encoder.ready_geis == "bare":
            return {}
        return self.compute_features(AlignedSequences.from_geis(geis.clamp(0, 1)))

    def _extract_chunks(
        self, samples: Samples, role: str, keep: bool
    ) -> Iterator[tuple[str, TemplateBatch]]:
        """Yield runs of templates of one size, each with the name of its first sample."""
        names = (f"{role} sample {index}" for index in count())
        if (stack := _as_gei_stack(samples, f"{role} sample 0")) is not None:
            raw = transfer(stack, self.aligner.device)
            must_copy = keep and raw is stack
            yield f"{role} sample 0", self._encode_gei_stack(raw, names, must_copy)
            return
        # Unlike `zip`, `map` keeps no reference to the last sample.
        named_samples = map(lambda *pair: pair, names, samples, strict=False)
        templates = map(self._check_features, self._to_templates(named_samples))
        for _, group in groupby(templates, key=lambda template: template.size):
            for chunk in batched(group, CONCAT_BATCH_SIZE, strict=False):
                yield chunk[0].name, self._concatenate(chunk, self.names)

    def _to_templates(self, named_samples: Iterable[tuple[str, Any]]) -> Iterator[Template]:
        extractor = replace(self, assess_quality=False)  # a `TemplateBatch` holds no quality
        for is_template, group in groupby(named_samples, lambda x: isinstance(x[1], Template)):
            if is_template:
                yield from (template for _, template in group)
            else:
                sequences = extractor.extract_templates(starmap(GaitSequence, as_tensors(group)))
                yield from map(GaitSequence.require_template, sequences)

    def _encode_gei_stack(self, raw: Tensor, names: Iterable[str], copy: bool) -> TemplateBatch:
        """Encode GEIs that are all in memory, without a `Template` for each."""
        geis, reasons = normalize_geis(raw, self.aligner.dtype)
        if self.encoder.ready_geis == "refused" and not any(reasons):
            reasons = [RejectionReason.NO_MOTION]
        for reason, name in zip(reasons, names, strict=False):
            if reason:
                raise UnusableWalkError(name, reason)
        geis = self.aligner.resize(geis)
        table_name, stored = _select_gei_storage(raw, geis)
        if copy and stored is raw:
            stored = allocate_tensor(stored.shape, stored).copy_(stored.detach())
        tables = {table_name: Ragged.from_rows(stored)}
        for name, rows in self._compute_gei_features(geis).items():
            tables[name] = Ragged.from_items(rows, self.aligner.device)
        return TemplateBatch(tables, self.aligner.device, self.aligner.dtype)

    def _concatenate(self, templates: Sequence[Template], names: Sequence[str]) -> TemplateBatch:
        device, dtype = self.aligner.device, self.aligner.dtype
        return TemplateBatch.from_templates(templates, names, device, dtype)

    def _check_features(self, template: Template) -> Template:
        """Reject a template that another method extracted."""
        if self.encoder.ready_geis == "bare" or not self._has_gallery_size(template.size):
            return template
        if missing := [name for name in self.names if name not in template.tensors]:
            reason = f"its template has no '{missing[0]}'; make it with this model"
            raise UnusableWalkError(template.name, reason)
        return template

    def _has_gallery_size(self, size: Sequence[int]) -> bool:
        return self.aligner.gallery_size in (None, tuple(size))

    @property
    def _encodes_mirror(self) -> bool:
        return self.mirror and not self.encoder.flips


def _get_frame_ndim(sequence: GaitSequence) -> int:
    """Return 3 for silhouettes, 2 for a GEI, and 0 if it is already encoded or rejected."""
    return 0 if sequence.frames is None else sequence.frames.ndim


def _get_format(sequence: GaitSequence) -> object:
    """Return a key that is equal for GEIs that can be stacked, and for all silhouette sequences."""
    frames = sequence.frames
    if frames is not None and frames.ndim == 2:
        return frames.shape, frames.dtype, frames.device
    return _get_frame_ndim(sequence)


class _TemplateFormat(NamedTuple):
    has_frames: bool
    size: tuple[int, int]


def _get_template_format(sequence: GaitSequence) -> _TemplateFormat | None:
    if (template := sequence.template) is None:
        return None
    return _TemplateFormat(FRAMES_KEY in template.tensors, template.size)


def _attach_frames(pairs: Sequence[tuple[GaitSequence, Tensor]]) -> list[GaitSequence]:
    for sequence, frames in pairs:
        sequence.frames = frames
    return [sequence for sequence, _ in pairs]


def _reject_invalid(batch: Sequence[GaitSequence], reasons: Sequence[str]) -> list[int]:
    """Reject each sequence that has a reason, and return the indices of the others."""
    for sequence, reason in zip(batch, reasons, strict=True):
        if reason:
            sequence.reject(reason)
    return [index for index, reason in enumerate(reasons) if not reason]


def _run_encoder(encoder: Encoder, sequences: AlignedSequences) -> FeatureRows:
    """Run the encoder, validate its output, and split it by sequence."""
    with use_full_precision(sequences.frames.device):
        outputs, class_name = encoder(sequences), type(encoder).__name__
    if sorted(outputs) != sorted(encoder.names):
        raise GaitError(
            f"{class_name} gave {sorted(outputs)}, but its names are {sorted(encoder.names)}"
        )
    features, batch_size = {}, len(sequences.spans)
    for name, rows in outputs.items():
        if name in GEI_NAMES or name.endswith((MIRRORED_SUFFIX, "_rows")):
            raise GaitError(f"{class_name} cannot call a feature '{name}': the name is reserved")
        features[name] = rows.split(1) if isinstance(rows, Tensor) else rows
        if len(features[name]) != batch_size:
            raise GaitError(f"{class_name} gave {len(rows)} of '{name}' for {batch_size} walks")
    return features


def _split_by_sample(features: FeatureRows) -> Iterator[dict[str, Tensor]]:
    return (dict(zip(features, row, strict=True)) for row in zip(*features.values(), strict=True))


def _set_features(batch: Sequence[GaitSequence], features: FeatureRows) -> None:
    """Give each sequence a template with its GEIs and quality, and with these features."""
    for index, sequence in enumerate(batch):
        template = sequence.require_template()
        tensors = {name: rows for name, rows in template.tensors.items() if name in GEI_NAMES}
        tensors |= {name: rows[index] for name, rows in features.items()}
        sequence.template = replace(template, tensors=tensors)


def _merge_qualities(qualities: list[Quality], frame_count: int) -> Quality:
    """Sum the sections' counts. The result passes if at least half of the sections do."""
    median = sorted(qualities, key=lambda x: x.fault is not None)[(len(qualities) - 1) // 2]
    if median.frames is None:  # quality was not assessed
        return median
    usable_frames = sum(quality.usable_frames or 0 for quality in qualities)
    cycles = sum(quality.cycles or 0 for quality in qualities)
    return replace(median, frames=frame_count, usable_frames=usable_frames, cycles=cycles)


def _select_gei_storage(raw: Tensor, geis: Tensor) -> tuple[str, Tensor]:
    """Return the table name and tensor: the raw bytes if they reproduce `geis`, else `geis`."""
    if raw.dtype == torch.uint8 and raw.shape == geis.shape:
        max_values = raw.amax((1, 2)).to(geis.dtype).div_(WHITE)
        if torch.equal(max_values, geis.amax((1, 2))):
            return BYTE_GEIS, raw
    return FLOAT_GEIS, geis


def _warn_if_no_cycle(batch: SequenceBatch, periods: Tensor) -> None:
    for name, length, period in zip(batch.names, batch.spans.sizes, periods.tolist(), strict=True):
        if length and (math.isnan(period) or round(period) > length):
            message = f"{name}: no whole gait cycle was found; its {length} frames are used as one"
            warnings.warn(GaitWarning(message, kind="no whole gait cycle"), stacklevel=3)


def _is_gei_stack(samples: object) -> TypeGuard[Sample]:
    return isinstance(samples, Tensor | np.ndarray) and samples.ndim == 3 and len(samples) > 0


def _as_gei_stack(samples: Samples, name: str) -> Tensor | list[Tensor] | None:
    """Return the samples if they are one array of GEIs, or a list of GEIs of one format."""
    if _is_gei_stack(samples):
        return as_intensities(samples, name)
    if not (isinstance(samples, list | tuple) and samples):
        return None
    if not (isinstance(samples[0], Tensor | np.ndarray) and samples[0].ndim == 2):
        return None
    formats = {tuple(getattr(x, k, None) for k in ("shape", "dtype", "device")) for x in samples}
    return [as_tensor(sample, name) for sample in samples] if len(formats) == 1 else None
