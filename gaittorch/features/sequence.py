"""The one type that moves through the input pipeline, from a file to a template."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.errors import UnusableWalkError
from gaittorch.features.templates import Template
from gaittorch.walks.passes import Pass

type PartColors = list[list[float]]  # RGB in [0, 1] for each horizontal body part


class TimeRange(NamedTuple):
    """A tracklet's position in its recording. `start` and `end` are in seconds."""

    start: float
    end: float
    track: int

    def __str__(self) -> str:
        return f"track {self.track}, {self.start:.1f} to {self.end:.1f} s"


def make_time_range(start: float | None, end: float | None, track: int | None) -> TimeRange | None:
    """Build a `TimeRange` from a result's fields, which are None unless it is of a tracklet."""
    return None if start is None or end is None or track is None else TimeRange(start, end, track)


class AppearanceDescriptor(NamedTuple):
    """Features that tell whether two tracklets of one recording can show the same subject."""

    row_widths: NDArray[np.float32]  # of the mean silhouette
    colors: PartColors | None  # None unless the source has colors


@dataclass(eq=False, slots=True)
class GaitSequence:
    """A silhouette sequence, a tracklet or a precomputed GEI, with its metadata.

    Each stage updates it in place and drops the data that it has consumed, so no reference to a
    sequence keeps raw frames in memory. A stage skips a sequence whose `frames` is None.

    Attributes:
        recording: The path or name of its source, for messages.
        frames: `(T, H, W)`, or `(H, W)` for a GEI. None once it is encoded or rejected.
        template: The result of encoding.
        rejection: Why it cannot be used: a `RejectionReason`, or any other message.
        recording_index: Its source's index among the inputs. Each gives at least one sequence.
        time_range: None unless it is a tracklet.
        height: A tracklet's frame height, in mask pixels.
        is_dropped: Whether it was the tracker that rejected it.
        appearance, tracklet: Set for a tracklet if the `LoaderOptions` request them.
    """

    recording: str
    frames: Tensor | None = None
    template: Template | None = None
    rejection: str | None = None
    recording_index: int = 0
    time_range: TimeRange | None = None
    height: int = 0
    is_dropped: bool = False
    appearance: AppearanceDescriptor | None = None
    tracklet: Pass | None = None

    @property
    def name(self) -> str:
        return f"{self.recording} ({self.time_range})" if self.time_range else self.recording

    def pop_frames(self) -> Tensor:
        """Remove and return `frames`. Raise `UnusableWalkError` if the sequence was rejected."""
        frames, self.frames = self.frames, None
        if frames is None:
            raise UnusableWalkError(self.name, self.rejection or "it has no frames")
        return frames

    def require_template(self) -> Template:
        """Return `template`. Raise `UnusableWalkError` if the sequence was rejected."""
        if self.template is None:
            raise UnusableWalkError(self.name, self.rejection or "it has no template")
        return self.template

    def reject(self, reason: str) -> None:
        self.frames, self.template, self.rejection = None, None, reason
