"""List the files below a data directory. Only a file of unknown type is opened."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gaittorch.errors import GaitError
from gaittorch.io.frames import filter_clip_names, filter_sample_names
from gaittorch.utils.formats import (
    ARCHIVE_SUFFIXES,
    PICKLE_SUFFIX,
    describe_unsupported_file,
    has_sample_suffix,
    is_ignored,
    is_recording_file,
)

MAX_DEPTH = 8  # levels below the data directory; this also stops at a symlink loop
IGNORED_DIRECTORIES = ("__MACOSX", "bkgrd")  # archive metadata, and CASIA-B's empty scenes
THUMBNAIL_SUFFIXES = (".jpg", ".jpeg")
# Regexes for the silhouettes among one sequence's pickles, by description, in order of preference.
SILHOUETTE_PICKLES = {
    "*-Camera-Sils_aligned.pkl": r"(?!.*-sync-).*-Camera-Sils_aligned\.pkl",
    "*-aligned-sils.pkl": r".*-aligned-sils\.pkl",
    "sils-*.pkl": r"(?:.*/)?sils-[^/]*\.pkl",
    "<folder>.pkl": r"([^/]+)/\1\.pkl",
}
UNKNOWN_FORMAT = "it is not an image, an array or a video in a supported format"
VIDEO_AMONG_FRAMES = "it is a video beside a sequence's images or arrays, which are read instead"

type FilesByDirectory = dict[str, list[str]]


@dataclass
class Listing:
    """The contents of a data directory. Paths are relative to it, and use `/`.

    Attributes:
        files: Each directory's images, arrays and videos. An empty leaf directory is included.
        unreadable: Entries that may be a subject or a sequence but cannot be read, with reasons.
        superseded: Files for which another entry is read instead, with the reasons.
    """

    files: FilesByDirectory = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    superseded: dict[str, str] = field(default_factory=dict)


def scan_directory(root: Path) -> Listing:
    """List `root` recursively. Raise `GaitError` if it holds no image, array or video."""
    if not root.exists():
        raise GaitError(f"{root}: no such folder")
    if not root.is_dir():
        description = describe_unsupported_file(root)
        if is_recording_file(root):
            description = "a single video; give the folder just above the people, <person>/<video>"
        raise GaitError(f"{root}: {f'it is {description}' if description else 'not a folder'}")
    listing = Listing()
    _scan(os.fspath(root), "", listing)
    if not any(listing.files.values()):
        detail = ""
        if listing.unreadable:
            path, reason = min(listing.unreadable.items())
            others = f" and {len(listing.unreadable) - 1} more" * (len(listing.unreadable) > 1)
            detail = f", only {path}{others}: {reason}"
        raise GaitError(f"{root}: no image files or videos were found in it or below it{detail}")
    return listing


def join_path(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def select_silhouette_pickles(
    listing: Listing, directories: Iterable[str]
) -> tuple[str | None, list[str]]:
    """Where a sequence's directory has a pickle per modality, keep only the silhouettes.

    Returns:
        The key of `SILHOUETTE_PICKLES` that applies to the whole dataset, or None, and the
        directories in which a file was selected.
    """
    files = listing.files
    pickled = [x for x in directories if files[x] and files[x][0].lower().endswith(PICKLE_SUFFIX)]
    for directory in pickled:  # a video among pickles is their source
        videos = [name for name in files[directory] if not has_sample_suffix(name)]
        listing.superseded |= {join_path(directory, name): VIDEO_AMONG_FRAMES for name in videos}
        files[directory] = [name for name in files[directory] if name not in videos]
    multimodal = [directory for directory in pickled if len(files[directory]) > 1]

    def find_matches(kind: str, directory: str) -> list[str]:
        regex, parent = re.compile(SILHOUETTE_PICKLES[kind]), directory.rpartition("/")[2]
        return [name for name in files[directory] if regex.fullmatch(f"{parent}/{name}")]

    kinds = (x for x in SILHOUETTE_PICKLES if any(find_matches(x, path) for path in multimodal))
    kind, selected = next(kinds, None), []
    for directory in pickled if kind else multimodal:
        if kind and len(names := find_matches(kind, directory)) == 1:
            files[directory] = names
            selected.append(directory)
        else:
            listing.unreadable[directory] = (
                f"it is not clear which pickle holds the silhouettes, of "
                f"{', '.join(sorted(files.pop(directory)))}; name it in the layout, "
                "such as '{subject}/{condition}/{view}/sil*.pkl'"
            )
    return kind, selected


def _scan(path: str, relative_path: str, listing: Listing) -> None:
    if relative_path.count("/") >= MAX_DEPTH:
        raise GaitError(f"{path}: more than {MAX_DEPTH} folders deep")
    try:
        directories, files, dangling = _list_entries(path)
    except PermissionError:
        if "/" not in relative_path:
            raise
        directories, files, dangling = [], [], []  # loading the sequence reports the error
    names, unreadable = filter_sample_names(files), {}
    if len(names) < len(files):
        others = [name for name in set(files).difference(names) if not is_ignored(name)]
        clips = filter_clip_names(Path(path), others)
        superseded = _find_superseded(names, clips, others, directories)
        listing.superseded |= {join_path(relative_path, k): v for k, v in superseded.items()}
        names = [name for name in names + clips if name not in superseded]
        for name in set(others).difference(clips, superseded):
            unreadable[name] = _explain_unreadable(Path(path, name), name in dangling)
    for name, reason in unreadable.items():
        listing.unreadable[join_path(relative_path, name)] = reason
    if names or not (directories or unreadable):
        listing.files[relative_path] = names
    for name in directories:
        if not name.startswith(IGNORED_DIRECTORIES):
            _scan(f"{path}{os.sep}{name}", join_path(relative_path, name), listing)


def _list_entries(path: str) -> tuple[list[str], list[str], list[str]]:
    """Return the visible directories, all other visible entries, and the dangling symlinks."""
    directories: list[str] = []
    files: list[str] = []
    dangling = []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_symlink() and not Path(entry).exists():
                dangling.append(entry.name)
            else:
                (directories if entry.is_dir() else files).append(entry.name)
    return directories, files + dangling, dangling


def _find_superseded(
    images: list[str], clips: list[str], others: list[str], directories: list[str]
) -> dict[str, str]:
    """Return the files that duplicate an entry with the same stem, each with the reason.

    A JPEG is taken for a video's thumbnail, and any other entry for what was extracted from a
    video or an archive.
    """
    video_stems = set(map(_get_stem, clips))
    reasons = {
        name: "it is taken for the thumbnail of the video with the same name"
        for name in images
        if _get_stem(name) in video_stems and name.lower().endswith(THUMBNAIL_SUFFIXES)
    }
    stems = {*directories, *(_get_stem(name) for name in images if name not in reasons)}
    for name in clips:
        if _get_stem(name) in stems:
            reasons[name] = "the frames, array or GEI with the same name are read instead"
    stems |= video_stems
    for name in others:
        if (
            name.lower().endswith(ARCHIVE_SUFFIXES)
            and _get_stem(name).removesuffix(".tar") in stems
        ):
            reasons[name] = "it is an archive, and the entry with the same name is read instead"
    return reasons


def _explain_unreadable(path: Path, is_dangling: bool) -> str:
    if is_dangling:
        return "it is a link that leads nowhere"
    if path.suffix.lower() == PICKLE_SUFFIX:
        return "it is a pickle, and those are read only from a directory without images or arrays"
    return (
        f"it is {description}"
        if (description := describe_unsupported_file(path))
        else UNKNOWN_FORMAT
    )


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name
