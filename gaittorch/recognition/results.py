"""The results of identification and verification."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from gaittorch.features.sequence import TimeRange, make_time_range
from gaittorch.transforms.quality import Quality


class Candidate(NamedTuple):
    subject: Any
    score: float


@dataclass(frozen=True)
class Identification:
    """The result for one probe, or for one tracklet of a recording.

    Attributes:
        walk: The probe's path as given, or else a name with its index in the list.
        match: The best candidate if its score exceeds the threshold, and otherwise None.
        candidates: The best subjects in the probe's view, by descending score.
        view: The gallery view that the probe was compared in, if there are views.
        threshold: None if no match was possible; `needs` or `error` then gives the reason.
        needs: What the gallery lacks, if it is too small to set a threshold.
        familiarity: The probe's in-distribution score, from 0 to 1. Scores shrink with it.
        quality: None if the probe could not be read or aligned.
        error: Why the probe is unusable or fails the quality check.
        track, start, end: A tracklet's track ID, and its times in seconds; otherwise None. Frames
            without timestamps are assumed to be at 25 per second.
    """

    walk: str
    match: Any
    candidates: list[Candidate]
    view: Any = None
    threshold: float | None = None
    needs: str | None = None
    familiarity: float | None = None
    quality: Quality | None = None
    error: str | None = None
    start: float | None = None
    end: float | None = None
    track: int | None = None

    @property
    def place(self) -> TimeRange | None:
        return make_time_range(self.start, self.end, self.track)

    def to_dict(self) -> dict[str, Any]:
        """Return the result's JSON form."""
        candidates = [candidate._asdict() for candidate in self.candidates]
        fields: dict[str, Any] = {"walk": self.walk} | get_time_fields(self.place)
        fields |= {"match": self.match, "candidates": candidates}
        fields |= {} if self.view is None else {"view": self.view}
        fields |= {"threshold": self.threshold, "familiarity": self.familiarity}
        fields |= {"quality": self.quality and self.quality.to_dict()}
        return fields | ({} if self.error is None else {"error": self.error})


@dataclass(frozen=True)
class Verification:
    """The result for a claimed identity. It is true if the claim is accepted.

    Attributes:
        walk, view, familiarity, quality: As in `Identification`.
        subject: The claimed subject.
        accepted: Whether `score` exceeds `threshold`.
        score: 0 if the subject is not enrolled in the probe's view, or if there is an `error`.
        error: Why the probe fails the quality check.
        place: The time range of the tracklet that was scored, if it was one.
    """

    walk: str
    subject: Any
    accepted: bool
    score: float
    threshold: float
    view: Any
    familiarity: float
    quality: Quality
    error: str | None
    place: TimeRange | None = None

    def __bool__(self) -> bool:
        return self.accepted

    def to_dict(self) -> dict[str, Any]:
        """Return the result's JSON form."""
        fields = asdict(self)
        del fields["place"]
        return fields | get_time_fields(self.place)


def get_time_fields(time_range: TimeRange | None) -> dict[str, Any]:
    """Return the `track`, `start` and `end` fields of a result."""
    if time_range is None:
        return {}
    return {"track": time_range.track, "start": time_range.start, "end": time_range.end}
