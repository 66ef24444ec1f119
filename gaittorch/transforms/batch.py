"""Sequences packed into one tensor, so that each kernel launch and GPU wait serves them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.errors import UnusableWalkError
from gaittorch.ops.backends import allocate_tensor, get_chunk_bytes
from gaittorch.ops.segments import Spans
from gaittorch.transforms.samples import check_limits, inspect_intensities

MAX_BATCHED_FRAMES = 1024  # a longer sequence gets its own batch, so that none is padded to it


class FrameStatus(IntEnum):
    """Why a frame is unusable. `NONE` means that it is usable."""

    NONE = 0
    BLANK = 1
    SPECK = 2
    CUT_AT_TOP = 3
    CUT_AT_BOTTOM = 4
    CUT_AT_SIDE = 5
    WRONG_HEIGHT = 6


_STATUS_PHRASES = {  # singular and plural
    FrameStatus.BLANK: ("is blank", "are blank"),
    FrameStatus.SPECK: ("holds only a speck", "hold only a speck"),
    FrameStatus.CUT_AT_TOP: ("touches the top edge", "touch the top edge"),
    FrameStatus.CUT_AT_BOTTOM: ("touches the bottom edge", "touch the bottom edge"),
    FrameStatus.CUT_AT_SIDE: ("touches the left or right edge", "touch the left or right edge"),
    FrameStatus.WRONG_HEIGHT: ("jumps in height", "jump in height"),
}


class FrameMetadata(NamedTuple):
    """Describes a batch's original frames, before resizing and trimming."""

    size: tuple[int, int]
    spans: Spans
    frame_statuses: Tensor  # (F,): each frame's `FrameStatus`
    boxes: Tensor  # (F, 2): the body's height and width; 0 where alignment did not measure it

    def count_statuses(self) -> Tensor:
        """Return each sequence's frame count for each status, `(B, len(FrameStatus))`."""
        statuses = torch.arange(len(FrameStatus), device=self.frame_statuses.device)
        return self.spans.pad(self.frame_statuses[:, None] == statuses).sum(1)


class SequenceBatch(NamedTuple):
    """B packed sequences. An invalid one keeps its index, so that no frames are copied."""

    frames: Tensor  # (F, H, W)
    spans: Spans
    names: Sequence[str]
    rejections: Sequence[str]  # each sequence's rejection reason; empty if it is valid
    frame_metadata: FrameMetadata | None = None  # set by trimming

    @staticmethod
    def from_sequences(sequences: Sequence[Tensor], names: Sequence[str]) -> SequenceBatch:
        """Pack sequences of one frame size, dtype and device. A single one is not copied."""
        for sequence, name in zip(sequences, names, strict=True):
            check_limits(sequence.shape, sequence.itemsize, name)
        frames, lengths = sequences[0].detach(), [len(sequence) for sequence in sequences]
        if len(sequences) > 1:
            buffer = allocate_tensor((sum(lengths), *frames.shape[1:]), frames)
            frames = torch.cat(list(sequences), out=buffer)
        spans = Spans.from_lengths(lengths, frames.device)
        return SequenceBatch(frames, spans, names, [""] * len(sequences))

    def validate(self) -> tuple[SequenceBatch, Tensor]:
        """Reject sequences that are not silhouettes. Also return each frame's white, `(F,)`."""
        max_values, reasons = inspect_intensities(self.frames, self.spans)
        return self._replace(rejections=reasons), self.spans.repeat_per_row(max_values)

    def get_valid_mask(self) -> Tensor:
        """Return a `(B,)` mask of the valid sequences."""
        return torch.tensor([not reason for reason in self.rejections], device=self.frames.device)

    def trim_blank_frames(self, frames: Tensor, is_visible: Tensor) -> SequenceBatch:
        """Replace the frames, and trim each sequence to its first and last visible frame."""
        statuses = torch.where(is_visible, FrameStatus.NONE, FrameStatus.BLANK)
        return self.trim_unusable_frames(frames, statuses, statuses.new_zeros(len(statuses), 2))

    def trim_unusable_frames(
        self, frames: Tensor, statuses: Tensor, boxes: Tensor
    ) -> SequenceBatch:
        """Replace the frames, and trim unusable ones from the ends. See `FrameMetadata`."""
        size = self.frames.shape[1], self.frames.shape[2]
        metadata = FrameMetadata(size, self.spans, statuses, boxes)
        is_usable = self.spans.pad(statuses == FrameStatus.NONE) & self.get_valid_mask()[:, None]
        spans, reasons = self.spans.trim(is_usable), list(self.rejections)
        if not all(spans.sizes):
            for index, counts in enumerate(metadata.count_statuses().tolist()):
                if not (spans.sizes[index] or reasons[index]):
                    reasons[index] = (
                        f"no frame shows a whole body: {describe_frame_statuses(counts)}"
                    )
        return SequenceBatch(frames, spans, self.names, reasons, metadata)

    def unpack(self) -> Iterator[Tensor]:
        """Yield each sequence's frames, and raise `UnusableWalkError` at an invalid one."""
        rows = zip(self.names, self.rejections, self.spans.split(self.frames), strict=True)
        for name, reason, frames in rows:
            if reason:
                raise UnusableWalkError(name, reason)
            yield frames


def format_frame_count(count: int) -> str:
    return "1 frame" if count == 1 else f"{count} frames"


def describe_frame_statuses(counts: Sequence[int]) -> str:
    """Describe the count of each `FrameStatus`: "41 of 60 frames touch ..., 19 are blank"."""
    statuses = sorted((x for x in _STATUS_PHRASES if counts[x]), key=lambda x: -counts[x])
    total = f" of {format_frame_count(sum(counts))}"
    return ", ".join(
        f"{counts[status]}{'' if index else total} {_STATUS_PHRASES[status][counts[status] > 1]}"
        for index, status in enumerate(statuses)
    )


def group_by_memory[Key](
    pairs: Iterable[tuple[Key, Tensor]], get_frame_bytes: Callable[[Tensor], int]
) -> Iterator[list[tuple[Key, Tensor]]]:
    """Group consecutive sequences of one format, while they fit a memory chunk when padded.

    Args:
        pairs: Sequences `(T, H, W)`, each after a key such as its name.
        get_frame_bytes: Returns the working memory that one frame of a sequence needs.
    """
    for (_, _, device), group in groupby(
        pairs, lambda x: (x[1].shape[1:], x[1].dtype, x[1].device)
    ):
        chunk_bytes = get_chunk_bytes(device)
        batch: list[tuple[Key, Tensor]] = []
        max_length = 0
        for key, frames in group:
            capacity = chunk_bytes // get_frame_bytes(frames)
            is_long = len(frames) > min(capacity // 2, MAX_BATCHED_FRAMES)
            if batch and (is_long or (len(batch) + 1) * max(max_length, len(frames)) > capacity):
                yield batch
                batch, max_length = [], 0
            if is_long:
                yield [(key, frames)]
            else:
                batch.append((key, frames.detach().clone()))  # a generator may refill its array
                max_length = max(max_length, len(frames))
            del frames  # before the next is read, since either may take gigabytes
        if batch:
            yield batch


def make_sequence_batches(
    named_sequences: Iterable[tuple[str, Tensor]], get_frame_bytes: Callable[[Tensor], int]
) -> Iterator[SequenceBatch]:
    """Pack each group of `group_by_memory` into a `SequenceBatch`."""

    def pack(pairs: list[tuple[str, Tensor]]) -> SequenceBatch:
        names, sequences = zip(*pairs, strict=True)
        return SequenceBatch.from_sequences(sequences, names)

    return map(pack, group_by_memory(named_sequences, get_frame_bytes))
