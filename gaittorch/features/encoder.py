"""The encoder interface: the first half of a method, from aligned sequences to features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from gaittorch.ops.segments import Spans
from gaittorch.transforms.cycles import Cycles, find_cycles

FRAMES_KEY = "aligned"  # the feature that `FrameEncoder` outputs

type Features = Mapping[str, Tensor | Sequence[Tensor]]
"""By name: `(B, ...)` with one row per sequence, or a `(rows, ...)` tensor for each sequence."""


@dataclass(frozen=True, eq=False)
class AlignedSequences:
    """An encoder's input: B sequences of one frame size, packed along the time axis.

    Attributes:
        frames: `(F, H, W)` floats in [0, 1]. An unusable frame is blank.
        spans: Each sequence's start and length in `frames`.
        periods: `(B,)` gait periods in frames; NaN where none was found.
    """

    frames: Tensor
    spans: Spans
    periods: Tensor

    @staticmethod
    def from_geis(geis: Tensor) -> AlignedSequences:
        """Treat each precomputed GEI of `(B, H, W)` as a sequence of one frame."""
        periods = geis.new_full((len(geis),), torch.nan, dtype=torch.float64)
        return AlignedSequences(geis, Spans.from_lengths([1] * len(geis), geis.device), periods)

    @property
    def lengths(self) -> Tensor:
        """`(B,)` frame counts."""
        return self.spans.lengths

    @cached_property
    def cycles(self) -> Cycles:
        """The gait cycles of all sequences."""
        return find_cycles(self.frames, self.spans, self.periods)

    def padded(self) -> Tensor:
        """Return the frames as `(B, T, H, W)`, with blank frames after the shorter sequences."""
        return self.spans.pad(self.frames)

    def split_by_sequence(self, values: Tensor) -> Sequence[Tensor]:
        """Split a tensor with one row per cycle into a tensor for each sequence."""
        return values.split(self._cycle_counts)

    def mirror(self) -> AlignedSequences:
        """Return the sequences flipped horizontally."""
        return AlignedSequences(self.frames.flip(2), self.spans, self.periods)

    def take(self, indices: Sequence[int]) -> AlignedSequences:
        """Return the sequences at these ascending indices, without copying frames."""
        if len(indices) == len(self.spans):
            return self
        index, sizes = self.lengths.new_tensor(indices), self.spans.sizes
        spans = Spans(self.spans.starts[index], self.lengths[index], [sizes[i] for i in indices])
        return AlignedSequences(self.frames, spans, self.periods[index])

    @cached_property
    def _cycle_counts(self) -> list[int]:
        return torch.bincount(self.cycles.sequence_index, minlength=len(self.spans)).tolist()


class Encoder(nn.Module, ABC):
    """Turns aligned sequences into named feature tensors.

    Every template contains its sequence's GEIs, so an encoder outputs only additional features.

    Attributes:
        names: The keys of the dictionary that `forward` returns.
        flips: Whether mirroring the input only reverses each feature's last axis, as for images.
            If not, each sequence's mirror image is encoded too.
        ready_geis: Whether a precomputed GEI is "encoded" as a sequence of one frame, left "bare"
            of features, or "refused".
        in_workers: Whether it may run on the CPU in the worker processes that load sequences.
        in_sections: Whether a sequence too long to hold as floats may be encoded in sections. Its
            rows are then those of the sections, concatenated.

    Examples:
        >>> import gaittorch
        >>> class RowWidths(Encoder):
        ...     names = ("embedding",)
        ...     def forward(self, walks):
        ...         return {"embedding": walks.padded().sum((1, 3)) / walks.lengths[:, None]}
        >>> model = gaittorch.Recognizer(RowWidths(), gaittorch.CosineMatcher())
    """

    names: tuple[str, ...] = ()
    flips: ClassVar[bool] = False
    ready_geis: ClassVar[Literal["encoded", "bare", "refused"]] = "encoded"
    in_workers: ClassVar[bool] = False
    in_sections: ClassVar[bool] = False

    @abstractmethod
    def forward(self, walks: AlignedSequences, /) -> Features:
        """Return the features. Those of a sequence must not depend on the rest of its batch."""


class GeiEncoder(Encoder):
    """The encoder of a method that needs only GEIs."""

    flips, ready_geis, in_workers, in_sections = True, "bare", True, True

    def forward(self, sequences: AlignedSequences, /) -> Features:
        return {}


class FrameEncoder(GeiEncoder):
    """Outputs the aligned frames unchanged, so that any other encoder can run later."""

    names = (FRAMES_KEY,)
    in_sections = False

    def forward(self, sequences: AlignedSequences, /) -> Features:
        return {FRAMES_KEY: sequences.spans.split(sequences.frames)}
