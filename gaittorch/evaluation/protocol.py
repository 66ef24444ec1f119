"""Split a data set's sequences into a gallery and probes, by globs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate

from gaittorch.errors import GaitError
from gaittorch.io.index import SequenceInfo, get_partition_key
from gaittorch.io.layouts import Layout

DEFAULT_GALLERY_GLOBS = ("gallery*",)


@dataclass(frozen=True)
class Selection:
    """How to split sequences into a gallery and probes.

    Attributes:
        gallery: Globs. Without any: all but `listed`, or each subject's first sequence per view.
        probes: Globs. Without any: all sequences that are not in the gallery.
        listed: The names in a partition's `PROBE_SET`.
        is_fixed: Whether an unusable gallery sequence is dropped, and not replaced by a probe.
    """

    gallery: tuple[str, ...]
    probes: tuple[str, ...]
    listed: frozenset[str] = frozenset()
    is_fixed: bool = False

    @property
    def gallery_rule(self) -> str:
        """The JSON value `protocol.gallery`."""
        default = "all but the PROBE_SET" if self.listed else "each person's first walk"
        return " or ".join(self.gallery) or default

    @property
    def probe_rule(self) -> str:
        """The JSON value `protocol.probes`."""
        return " or ".join(self.probes) or ("the PROBE_SET" if self.listed else "all other walks")

    def split(
        self, sequences: Sequence[SequenceInfo]
    ) -> tuple[list[SequenceInfo], list[SequenceInfo]]:
        """Return the gallery and the probes, or raise `GaitError` if they define no rate."""
        if self.gallery:
            gallery = select_sequences(sequences, self.gallery, "gallery")
        elif self.listed:
            gallery = [
                sequence for sequence in sequences if get_partition_key(sequence) not in self.listed
            ]
        else:
            first_sequences: dict[tuple[str, str | None], SequenceInfo] = {}
            for sequence in sequences:
                first_sequences.setdefault((sequence.subject, sequence.view), sequence)
            gallery = list(first_sequences.values())
        self.check_gallery(gallery)
        enrolled = set(gallery)
        if not self.probes:
            probes = [sequence for sequence in sequences if sequence not in enrolled]
        else:
            probes = select_sequences(sequences, self.probes, "probe")
            if overlap := [probe for probe in probes if probe in enrolled]:
                raise GaitError(
                    f"the gallery ({self.gallery_rule}) and the probes ({self.probe_rule}) "
                    f"overlap in {len(overlap)} sequences, such as {overlap[0].path}"
                )
        if {sequence.subject for sequence in gallery}.isdisjoint(p.subject for p in probes):
            raise GaitError(
                f"no subject of the gallery ({self.gallery_rule}) has a probe sequence; "
                "select a smaller gallery"
            )
        return gallery, probes

    def check_gallery(self, gallery: Sequence[SequenceInfo]) -> None:
        """Raise `GaitError` if `gallery` has fewer than two subjects."""
        if len(subjects := {sequence.subject for sequence in gallery}) < 2:
            found = f"only one subject, {min(subjects)}" if subjects else "no subject"
            raise GaitError(
                f"the gallery ({self.gallery_rule}) has {found}; recognition needs at least two"
            )


def get_default_gallery(layout: Layout, sequences: Sequence[SequenceInfo]) -> tuple[str, ...]:
    """Return the layout's gallery globs, else `gallery*` if it matches, else none."""
    if layout.gallery:
        return layout.gallery
    is_named = any(matches_globs(sequence, DEFAULT_GALLERY_GLOBS) for sequence in sequences)
    return DEFAULT_GALLERY_GLOBS if is_named else ()


def filter_subjects(sequences: Sequence[SequenceInfo], globs: Sequence[str]) -> list[SequenceInfo]:
    """Return the sequences whose subject matches a glob; all if there is no glob."""
    for glob in globs:
        if not any(_match_glob(sequence.subject, glob) for sequence in sequences):
            raise GaitError(f"no subject matches '{glob}'; one is named {sequences[0].subject}")
    return [s for s in sequences if not globs or any(_match_glob(s.subject, g) for g in globs)]


def select_sequences(
    sequences: Sequence[SequenceInfo], globs: Sequence[str], role: str
) -> list[SequenceInfo]:
    """Return the sequences that match a glob. Each glob must match at least one."""
    for glob in globs:
        if not any(matches_globs(sequence, (glob,)) for sequence in sequences):
            names = list(dict.fromkeys(sequence.name for sequence in sequences))
            raise GaitError(
                f"no usable sequence matches the {role} glob '{glob}'; "
                f"their names are like {', '.join(names[:4])}"
            )
    return [sequence for sequence in sequences if matches_globs(sequence, globs)]


def matches_globs(sequence: SequenceInfo, globs: Sequence[str]) -> bool:
    """Test the sequence's name, with and without the file suffix, and its parent directories."""
    return _match_name(sequence.name, sequence.path.suffix, tuple(globs))


@lru_cache(maxsize=2**14)  # a large data set repeats a few names
def _match_name(name: str, suffix: str, globs: tuple[str, ...]) -> bool:
    candidates = [*accumulate(name.split("/"), "{}/{}".format), name + suffix]
    return any(_match_glob(text, glob.rstrip("/")) for text in candidates for glob in globs)


def _match_glob(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)  # a name may itself contain brackets
