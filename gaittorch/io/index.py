"""Index a data directory: detect its layout, and label each recording. Also reads partitions."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Literal, NamedTuple

import torch

from gaittorch.errors import GaitError, UnusableWalkError
from gaittorch.features.sequence import TimeRange
from gaittorch.io.frames import read_sequence
from gaittorch.io.layouts import (
    DEFAULT_LAYOUT,
    SET_FIRST_LAYOUT,
    STANDARD_LAYOUTS,
    Layout,
    parse_layout,
)
from gaittorch.io.scanning import (
    VIDEO_AMONG_FRAMES,
    FilesByDirectory,
    Listing,
    join_path,
    scan_directory,
    select_silhouette_pickles,
)
from gaittorch.transforms.samples import GRAY_RANGE, MIN_GEI_GRAY_FRACTION, compute_gray_fraction
from gaittorch.utils.formats import (
    PICKLE_SUFFIX,
    STILL_SUFFIXES,
    has_sample_suffix,
    is_recording_file,
)
from gaittorch.utils.labels import get_natural_sort_key

# A layout that matches most files misses all of this many random ones with probability 2**-64.
SAMPLED_FILE_COUNT = 64
CLASSIFIED_IMAGE_COUNT = 8  # images that are decoded to tell frames from GEIs

_SUBJECT_NAME = re.compile(r"(?i)(?:person|subj(?:ect)?|participant|user|id|p)[-_ ]?\d+|\d{3,}")
_SEQUENCE_NAME = re.compile(
    r"(?i)(?:gallery|probes?|query|train|test|enrol+|walk(?:ing)?|w|run|seq(?:uence)?|session|take"
    r"|trial|pass|visit|clip|video|cam(?:era)?|view|side|front|back|left|right|normal|bag|coat"
    r"|fast|slow|nm|bg|cl|f[nbqs]|first|second|morning|evening|(?:in|out)doors?|[a-z]*day"
    r"|\d{4}-\d\d-\d\d)(?![a-z])"
)


class SkippedFile(NamedTuple):
    """A file or directory that was not used, with the reason."""

    path: Path
    reason: str

    def to_dict(self) -> dict[str, str]:
        return {"path": str(self.path), "reason": self.reason}


@dataclass(frozen=True, slots=True)
class SequenceInfo:
    """The path and labels of a recording, or of one of its tracklets.

    Attributes:
        path: A directory of frames, or one file.
        subject, condition, view: Its labels. `view` is None if the layout has none.
        name: Its path below the data directory, without the subject's directory.
        place: A tracklet's time range; None for an entire recording.
    """

    path: Path
    subject: str
    name: str
    condition: str
    view: str | None
    place: TimeRange | None = None

    @property
    def whole(self) -> SequenceInfo:
        """The recording that it belongs to."""
        return self if self.place is None else replace(self, place=None)

    def to_skipped(self, reason: str) -> SkippedFile:
        return SkippedFile(self.path, f"{self.place}: {reason}" if self.place else str(reason))


@dataclass(frozen=True)
class DatasetIndex:
    layout: Layout
    walks: list[SequenceInfo]  # in natural order
    strays: list[SkippedFile]  # files that do not fit the layout or have no supported format

    @property
    def is_standard(self) -> bool:
        """Whether it is a published dataset."""
        return any(self.layout.regex == layout.regex for layout in STANDARD_LAYOUTS)


class Partition(NamedTuple):
    """The contents of an OpenGait partition file."""

    subjects: frozenset[str]  # TEST_SET
    probes: frozenset[str]  # PROBE_SET, which only some datasets have; see `get_partition_key`


class _LayoutMatch(NamedTuple):
    infos: list[SequenceInfo]
    unmatched: FilesByDirectory
    unused: FilesByDirectory


def index_dataset(root: Path, *, pattern: str | None = None) -> DatasetIndex:
    """Index the recordings below `root` by `pattern`, or else by the layout that fits most files.

    Raises:
        GaitError: If there is no recording, no layout fits, or the subjects' level is ambiguous.
    """
    custom = None if pattern is None else parse_layout(pattern)
    listing = scan_directory(root)
    files = listing.files
    is_sequence = re.compile(custom.regex if custom else r"[^/]+/[^/]+/[^/]+").fullmatch
    pickle_kind, selected = select_silhouette_pickles(listing, filter(is_sequence, files))
    if not any(files.values()):
        path, reason = min(item for item in listing.unreadable.items() if is_sequence(item[0]))
        raise GaitError(f"{root / path}: {reason}")

    for layout in [custom] if custom else _iter_candidate_layouts(root, files):
        infos, unmatched, unused = _match_layout(layout, root, files, set(selected))
        # A detected layout must fit most files, but a custom one may select any of them.
        fits_most = 2 * _count_files(unmatched) < _count_files(files) - _count_files(unused)
        if infos and (custom or fits_most):
            break
    else:
        directory = max(files, key=lambda name: len(files[name]))
        raise _make_layout_error(
            root, custom or DEFAULT_LAYOUT, Path(directory, min(files[directory]))
        )
    get_key = cache(get_natural_sort_key)
    infos.sort(key=lambda x: (*get_natural_sort_key(x.subject), *get_key(x.name), x.path))
    if layout in (DEFAULT_LAYOUT, SET_FIRST_LAYOUT):
        _check_root_level(root, layout, files, infos)

    strays = _list_unread_files(root, listing, infos)
    for directory, names in unmatched.items():
        if len(names) == 1:
            path, reason = join_path(directory, names[0]), "it does not fit"
        else:
            path, reason = directory, f"{len(names)} pictures in it do not fit"
        strays.append(SkippedFile(root / path, f"{reason} the layout {layout.name}"))
    if unused:
        reason = f"{layout.unused_reason} ({len(unused)} such folders are left out)"
        strays.append(SkippedFile(root / min(unused), reason))
    if pickle_kind is not None:
        layout = replace(layout, name=f"{layout.name}, reading {pickle_kind}")
    return DatasetIndex(layout, infos, sorted(strays))


def read_partition(path: Path) -> Partition:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GaitError(f"{path}: the partition is not JSON ({error})") from error

    def get_names(key: str, example: str) -> frozenset[str]:
        names = content.get(key) if isinstance(content, dict) else None
        if not (isinstance(names, list) and names and all(isinstance(x, str) for x in names)):
            raise GaitError(f'{path}: expected names in quotes, like {{"{key}": [{example}]}}')
        return frozenset(names)

    subjects = get_names("TEST_SET", '"075", "076"')
    if not content.get("PROBE_SET"):
        return Partition(subjects, frozenset())
    return Partition(subjects, get_names("PROBE_SET", '"0001-camid0_videoid2-seq0"'))


def get_partition_key(info: SequenceInfo) -> str:
    """Return a sequence's name in a `PROBE_SET`: its three directories, joined by hyphens."""
    return "-".join([info.subject, *info.name.split("/")[:2]])


def _iter_candidate_layouts(root: Path, files: FilesByDirectory) -> Iterator[Layout]:
    """Yield the standard layouts that match a random sample of the files, then a generic one."""
    random = Random(0)
    weights = [len(names) for names in files.values()]
    sample: FilesByDirectory = {}
    for directory in random.choices(list(files), weights, k=SAMPLED_FILE_COUNT):
        sample.setdefault(directory, []).append(random.choice(files[directory]))
    for layout in STANDARD_LAYOUTS:
        if _count_files(_match_layout(layout, root, sample).unmatched) < SAMPLED_FILE_COUNT:
            yield layout
    yield SET_FIRST_LAYOUT if _has_sets_first(files) else DEFAULT_LAYOUT


def _has_sets_first(directories: Collection[str]) -> bool:
    """Return whether a top directory is the gallery set, and not a stray among the subjects."""
    gallery = [path for path in directories if path.startswith(("gallery", "Gallery"))]
    if not gallery:
        return False
    subjects = {path.partition("/")[2] for path in gallery} - {""}
    others = [path.partition("/") for path in set(directories).difference(gallery) if path]
    return not others or any(x in subjects or _SEQUENCE_NAME.match(top) for top, _, x in others)


def _match_layout(
    layout: Layout, root: Path, files: FilesByDirectory, selected: Collection[str] = ()
) -> _LayoutMatch:
    """Label the files. In a `selected` directory, the sequence is its one remaining file."""
    match_path, is_unused = re.compile(layout.regex).fullmatch, re.compile(layout.unused).fullmatch
    result, remaining, has_frame_directories = _LayoutMatch([], {}, {}), [], False
    for directory, names in files.items():
        if is_unused(directory):
            result.unused[directory] = names
        elif layout.samples != "files" and (match := match_path(directory)):
            if names and not any(map(has_sample_suffix, names)):
                result.infos.extend(_label_videos(_make_info(root / directory, match), names))
                continue
            path = join_path(directory, names[0]) if directory in selected else directory
            result.infos.append(_make_info(root / path, match))
            has_frame_directories = has_frame_directories or bool(names)
        else:
            remaining.append(directory)
    # Beside directories of frames, a single image is a snapshot and not a GEI.
    snapshot_suffixes = STILL_SUFFIXES if has_frame_directories else ()
    for directory in remaining:
        for name in files[directory]:
            path, lowercase = join_path(directory, name), name.lower()
            match = match_path(posixpath.splitext(path)[0]) or match_path(path)
            is_sequence = lowercase.endswith(".npz") or not has_sample_suffix(name)
            is_allowed = is_sequence or layout.samples != "directories"
            if match and is_allowed and not lowercase.endswith(snapshot_suffixes):
                result.infos.append(_make_info(root / path, match))
            else:
                result.unmatched.setdefault(directory, []).append(name)
    return result


def _label_videos(directory: SequenceInfo, names: list[str]) -> Iterator[SequenceInfo]:
    """Give videos the labels of their directory. If there are several, each gets its own name."""
    for name in names:
        label = directory.name if len(names) == 1 else join_path(directory.name, Path(name).stem)
        yield replace(directory, path=directory.path / name, name=label)


def _make_info(path: Path, match: re.Match[str]) -> SequenceInfo:
    fields = match.groupdict()
    subject, parts = fields["subject"], match.string.split("/")
    subject_level = match.string.count("/", 0, match.start("subject"))
    if parts[subject_level] == subject:
        del parts[subject_level]
        if len(parts) > subject_level + 1 and parts[subject_level] == subject:
            del parts[subject_level]
    condition = (
        fields.get("condition")
        or (fields.get("walk") or "").rstrip("0123456789-_ ")
        or (f"take {fields['take']}" if "take" in fields else "all")
    )
    return SequenceInfo(path, subject, "/".join(parts), condition, fields.get("view"))


def _count_files(files: FilesByDirectory) -> int:
    return sum(map(len, files.values()))


def _list_unread_files(
    root: Path, listing: Listing, infos: list[SequenceInfo]
) -> list[SkippedFile]:
    """Return an entry for each unreadable file, and one for each kind of auxiliary file.

    An auxiliary file is superseded or lies among a sequence's frames. A dataset may have millions.
    """
    sequence_paths = {info.path for info in infos}
    auxiliary = dict(listing.superseded)
    for directory, names in listing.files.items():
        # The scan puts videos last.
        if names and not has_sample_suffix(names[-1]) and root / directory in sequence_paths:
            videos = (name for name in names if not has_sample_suffix(name))
            auxiliary |= {join_path(directory, name): VIDEO_AMONG_FRAMES for name in videos}
    skipped = []
    for path, reason in listing.unreadable.items():
        if (root / path).parent not in sequence_paths:
            skipped.append(SkippedFile(root / path, reason))
        elif not path.lower().endswith(PICKLE_SUFFIX):  # beside frames, a pickle is metadata
            auxiliary[path] = reason
    for reason in set(auxiliary.values()):
        paths = [path for path in auxiliary if auxiliary[path] == reason]
        count = f" ({len(paths)} such files are left out)" if len(paths) > 1 else ""
        skipped.append(SkippedFile(root / min(paths), reason + count))
    return skipped


def _check_root_level(
    root: Path, layout: Layout, files: FilesByDirectory, infos: list[SequenceInfo]
) -> None:
    """Reject a `root` that fits a generic layout only because it is one level too high or low."""
    # A stray, such as a video beside the subjects' directories, is not a useful example.
    used = {path for info in infos for path in (info.path, info.path.parent)}
    directory = min((x for x in files if files[x]), key=lambda x: (root / x not in used, x))
    example = Path(directory, min(files[directory]))
    # In one subject's directory of a standard dataset, the sequences would pass for subjects.
    root_name = root.resolve().name
    from_parent = {join_path(root_name, directory).rstrip("/"): [example.name]}
    for standard in STANDARD_LAYOUTS:
        for info in _match_layout(standard, root.parent, from_parent).infos:
            if standard.gallery or (standard.protocols and info.subject == root_name):
                raise _make_layout_error(root, DEFAULT_LAYOUT, example)
    # `<walk>/<frame>.png` would pass for GEIs, and `<set>/<person>/<GEI>.png` for frames.
    if layout is SET_FIRST_LAYOUT:
        siblings = [info.path for info in infos if info.name == infos[0].name]
    else:
        siblings = [info.path for info in infos if info.subject == infos[0].subject]
    if len(siblings) >= CLASSIFIED_IMAGE_COUNT and _classify_images(siblings) == "frames":
        raise _make_layout_error(root, DEFAULT_LAYOUT, siblings[0].relative_to(root))
    if (layout is SET_FIRST_LAYOUT or len(siblings) == len(infos)) and example.parent.parent.name:
        paths = [root / directory / name for name in sorted(files[directory])]
        if _classify_images(paths) == "GEIs":
            raise _make_layout_error(root, DEFAULT_LAYOUT, example)
    if layout is DEFAULT_LAYOUT:
        videos = [info.path.relative_to(root) for info in infos if is_recording_file(info.path)]
        if 2 * len(videos) > len(infos):
            _check_no_group_level(root, videos, {info.subject for info in infos})
        in_subject_directories = (info.path.parent.name == info.subject for info in infos)
        _check_subjects_first(
            root, infos, len(videos) == len(infos) and all(in_subject_directories)
        )


def _classify_images(paths: list[Path]) -> Literal["frames", "GEIs"] | None:
    """Classify by the first few files. Return None unless they are readable single images."""
    gray_fractions = []
    for path in paths[:CLASSIFIED_IMAGE_COUNT]:
        if not has_sample_suffix(path.name) or not path.is_file():
            return None
        try:
            pages = read_sequence(path)
        except UnusableWalkError:
            continue  # loading it reports the error
        if len(pages) > 1:
            return None
        gray_fractions.append(compute_gray_fraction(pages / pages.amax(), *GRAY_RANGE))
    if not gray_fractions or (mean := torch.stack(gray_fractions).nanmean()).isnan():
        return None
    return "frames" if mean < MIN_GEI_GRAY_FRACTION else "GEIs"


def _check_no_group_level(root: Path, videos: Iterable[Path], subjects: Collection[str]) -> None:
    """Reject `<person>/<walk>/<video>` where it could also be `<group>/<person>/<video>`."""
    pairs = {video.parts[:2] for video in videos if len(video.parts) > 2}
    inner_names = {inner for _, inner in pairs}
    if pairs and (len(subjects) == 1 or not _is_outer_level_subjects(subjects, inner_names)):
        outer, inner = min(pairs)
        raise GaitError(
            f"{root}: the videos in {outer}/{inner} would be taken for walks of a person named "
            f"{outer}; if {inner} is the person, give the folder just above the people, "
            f"{root / outer}, and if {outer} is, set layout to '{{subject}}/{{walk}}'"
        )


def _check_subjects_first(root: Path, infos: list[SequenceInfo], are_videos: bool) -> None:
    """Reject `<person>/<walk>` where it could also be `<session>/<person>`.

    Videos may have any names, so they are ambiguous only in directories named like sessions.
    """
    children: dict[str, set[str]] = {}
    for info in infos:
        children.setdefault(info.subject, set()).add(info.name.partition("/")[0])
    names = max(children.values(), key=len)
    if len(children) < 2 or len(names) < 2 or not all(x <= names for x in children.values()):
        return
    if are_videos and not all(map(_SEQUENCE_NAME.match, children)):
        return
    if not _is_outer_level_subjects(children, names):
        outer, inner = min(children), min(names)
        raise GaitError(
            f"{root}: its folders, such as {outer}, hold the same names, such as {inner}, so "
            f"either level could be the people; set layout to '{{subject}}/{{walk}}' if {outer} "
            f"is a person, or to '{{condition}}/{{subject}}' if {inner} is"
        )


def _is_outer_level_subjects(outer: Collection[str], inner: Collection[str]) -> bool:
    """Return whether the names show clearly that the outer directories are the subjects."""
    if any(map(_SEQUENCE_NAME.match, inner)):
        return True
    if all(map(_SEQUENCE_NAME.match, outer)):
        return False
    if all(map(_SUBJECT_NAME.fullmatch, outer)) and not all(map(_SUBJECT_NAME.fullmatch, inner)):
        return True
    # Takes are numbered from 1, and there are usually more subjects than sequences per subject.
    return all(name.isdigit() and len(name) < 3 for name in inner) or len(inner) <= len(outer)


def _make_layout_error(root: Path, layout: Layout, example: Path) -> GaitError:
    return GaitError(
        f"{root}: expected {layout.name}/<frames>, but found {example.as_posix()}; "
        "check that this is the folder just above the people, or set a layout that fits"
    )
