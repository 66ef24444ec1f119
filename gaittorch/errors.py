"""Exceptions, warnings and rejection reasons."""

from enum import StrEnum


class GaitError(ValueError):
    """The input or the parameters cannot give a result."""


class UnusableWalkError(GaitError):
    """One sequence or GEI is invalid. The rest of a dataset can still be used.

    Attributes:
        name: The sample's path or name.
        reason: Why it is invalid.
    """

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class TooLargeError(UnusableWalkError):
    """A sequence exceeds the limits on frame count, frame size or bytes."""


class GaitWarning(UserWarning):
    """A result was computed from incomplete or unreliable data.

    Attributes:
        kind: A category, such as "no whole gait cycle". A command prints one line per category.
    """

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind


class RejectionReason(StrEnum):
    """The rejection reasons that code acts on. Compare them with `is`; a value is only a message.

    Any other reason is a plain string, which is reported and never compared.
    """

    NOT_A_PERSON = "it is not shaped like a person; it may be a vehicle, an animal or a shadow"
    TOO_SHORT = "it is in full view for too short a time, about one step or less"
    STANDING = "it stands still"
    OVERLAP = "it shows people who overlap one another"
    AT_THE_EDGE = "it is always cut by the edge of the picture"
    NO_SUBJECT = "nobody is seen to walk in it"
    NO_MOTION = "a ready GEI has no motion, which this method needs"
