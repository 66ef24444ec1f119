"""File type detection: images and arrays by their suffix, and videos by probing with FFmpeg.

PyAV is imported on first use, since images do not need it.
"""

import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaittorch.errors import UnusableWalkError

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

RGB_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".pgm", ".ppm", ".webp", ".tif", ".tiff")
STILL_SUFFIXES = (".png", ".apng", ".bmp", ".pgm", ".pbm", ".ppm", ".jpg", ".jpeg", ".webp")
SUFFIXES = (*STILL_SUFFIXES, ".tif", ".tiff", ".gif", ".npy", ".npz")
PICKLE_SUFFIX = ".pkl"
PASSES_SUFFIX = ".passes"  # the tracklets of a video, as `prepare` stores them
SAMPLE_SUFFIXES = (*SUFFIXES, PICKLE_SUFFIX)  # images and arrays
ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_IGNORED_NAME = re.compile(
    r"\..*|thumbs\.db|readme|licen[cs]e"
    r"|.*\.(?:txt|md|rst|pdf|html?|csv|tsv|json|xml|ya?ml|toml|ini|log|gait|safetensors)",
    re.IGNORECASE | re.DOTALL,
)

# FFmpeg's names. None of these can refer to another file or a URL, as a playlist does.
CONTAINERS = ("avi", "mov", "matroska", "mpeg", "mpegts", "asf", "flv", "ogg", "h264", "hevc")
DECODER_OPTIONS: dict[str, Any] = {"max_pixels": str(8192**2)}  # the largest frame that is read


def is_video(path: Path) -> bool:
    """Return whether FFmpeg finds a video stream in the file, or expects one from its suffix.

    The suffix makes a damaged video count as one, so that reading it reports the damage.
    """
    if has_video_suffix(path):
        return True
    try:
        with open_container(path) as container:
            return any(stream.frames != 1 for stream in list_video_streams(container))
    except UnusableWalkError, OSError:
        return False


def has_video_suffix(path: Path) -> bool:
    return path.suffix.lower() in _list_video_suffixes()


@cache
def _list_video_suffixes() -> frozenset[str]:
    """Return FFmpeg's suffixes for `CONTAINERS`, except those of audio files and still images."""
    import av

    suffixes = {f".{end}" for name in CONTAINERS for end in av.ContainerFormat(name).extensions}
    media_types = {suffix: mimetypes.guess_type(f"file{suffix}")[0] or "" for suffix in suffixes}
    return frozenset(s for s in suffixes if not media_types[s].startswith(("audio/", "image/")))


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a local file in one of `CONTAINERS`, which FFmpeg detects from the content."""
    import av

    if not path.is_file():
        raise UnusableWalkError(str(path), "the path is not a regular file")
    if path.stat().st_size == 0:
        raise UnusableWalkError(str(path), "the file is empty")
    # FFmpeg gets a file object without a name, and may open no other file or URL.
    whitelists = {"format_whitelist": ",".join(CONTAINERS), "protocol_whitelist": "none"}
    with os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file:
        try:
            container = av.open(file, "r", container_options=whitelists, options=DECODER_OPTIONS)
        except (av.FFmpegError, OSError) as error:
            file.seek(4)
            if file.read(4) == b"ftyp":
                reason = "the MP4 index is missing or damaged; the recording or copy may be cut off"
            else:
                reason = "the file is not a video or has a bad header; playlists are not followed"
            raise UnusableWalkError(str(path), reason) from error
        with container:
            yield container


def list_video_streams(container: InputContainer) -> list[VideoStream]:
    """Return the video streams that have a decoder and are not flagged as still images."""
    from av.stream import Disposition

    still_flags = Disposition.attached_pic | Disposition.still_image | Disposition.timed_thumbnails
    streams = container.streams.video
    return [s for s in streams if s.codec_context and not s.disposition & still_flags]


def is_ignored(name: str) -> bool:
    """Return whether `name` is a hidden file, a thumbnail cache, a text document or a model."""
    return _IGNORED_NAME.fullmatch(name) is not None


def has_sample_suffix(name: str) -> bool:
    """Return whether `name` is that of an image or an array."""
    return name.lower().endswith(SAMPLE_SUFFIXES)


def is_video_file(path: Path) -> bool:
    """Return whether `path` is a video. FFmpeg is not asked about files of another known type."""
    if path.name.lower().endswith((*SAMPLE_SUFFIXES, *ARCHIVE_SUFFIXES, PASSES_SUFFIX)):
        return False
    return not is_ignored(path.name.lstrip(".")) and not path.is_dir() and is_video(path)


def is_recording_file(path: str | Path) -> bool:
    """Return whether `path` is a video, or a file of its stored tracklets."""
    return Path(path).suffix.lower() == PASSES_SUFFIX or is_video_file(Path(path))


def describe_unsupported_file(path: Path) -> str | None:
    """Return the file type and a remedy, if `read_sequence` cannot read that type."""
    if path.name.lower().endswith(PASSES_SUFFIX):
        return "the stored passes of a recording, not a single walk"
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return "an archive; extract it first"
    return "a video; read its passes with gaittorch.read_video" if is_video_file(path) else None
