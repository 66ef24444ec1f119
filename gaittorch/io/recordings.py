"""Load one recording as sequences: a GEI, a silhouette sequence, or a video's tracklets.

A `.passes` file is a ZIP archive with a JSON index and a NumPy array for each valid tracklet.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import torch
from torch import Tensor

from gaittorch.errors import GaitWarning, RejectionReason, UnusableWalkError
from gaittorch.features.extraction import Aligner
from gaittorch.features.sequence import GaitSequence, PartColors, TimeRange
from gaittorch.io.appearance import BODY_PARTS, ColorSampleBuffer, compute_appearance
from gaittorch.io.arrays import read_npy_stream
from gaittorch.io.frames import (
    DECODING_ERRORS,
    contains_photographs,
    filter_clip_names,
    filter_sample_names,
    read_sample,
)
from gaittorch.transforms.samples import as_sequence
from gaittorch.utils.formats import PASSES_SUFFIX, SUFFIXES, is_recording_file
from gaittorch.walks.passes import DEFAULT_FRAME_RATE, Pass, find_passes, split_walk

if TYPE_CHECKING:
    from gaittorch.video.reading import Segmenter

TIME_DECIMALS = 3
INDEX_NAME = "passes.json"
MAX_INDEX_BYTES = 2**26
# Part of the `.passes` format. These strings stay the same when a message is reworded.
_STORED_REASONS = {
    "it is not shaped like a person; it may be a vehicle, an animal or a shadow": (
        RejectionReason.NOT_A_PERSON
    ),
    "it is in full view for too short a time, about one step or less": RejectionReason.TOO_SHORT,
    "it stands still": RejectionReason.STANDING,
    "it shows people who overlap one another": RejectionReason.OVERLAP,
    "it is always cut by the edge of the picture": RejectionReason.AT_THE_EDGE,
}

type SegmenterChoice = Segmenter | str | None


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """How recordings are read.

    Attributes:
        segmenter: As for `read_video`.
        workers: The number of worker processes; 0 reads in this process.
        progress: Called after each recording of a directory, with the number done and the total.
        video_progress: Called with the seconds of a video that are done, and its duration.
        split_tracklets: Whether silhouettes are split into tracklets, as a video always is.
        compute_appearance: Whether each tracklet gets its `appearance`.
        keep_tracklets: Whether each tracklet keeps the tracker's output, with boxes and times.
        frame_callback: Called with each chunk's uint8 frames `(T, C, H, W)`, masks and times.
    """

    segmenter: SegmenterChoice = None
    workers: int = 0
    progress: Callable[[int, int], None] | None = None
    video_progress: Callable[[int, int], None] | None = None
    split_tracklets: bool = True
    compute_appearance: bool = False
    keep_tracklets: bool = False
    frame_callback: Callable[[Tensor, Tensor, Tensor], None] | None = None


DEFAULT_OPTIONS = LoaderOptions()


def load_recording(
    path: str | Path, aligner: Aligner, options: LoaderOptions, recording_index: int = 0
) -> Iterator[GaitSequence]:
    """Yield at least one sequence. A failure to read yields a rejected one, and raises nothing.

    Args:
        path: A file, or a directory of frames.
        aligner: The next stage. A video is segmented on its device.
        options: How to read.
        recording_index: Stored in each sequence.
    """
    recording = GaitSequence(os.fspath(path), recording_index=recording_index)
    path = path if isinstance(path, Path) else Path(path)
    clip = find_clip(path)
    try:
        if clip is None:
            recording.frames = read_sample(path)
        elif _is_tracklet_file(clip):
            yield from _read_tracklets(recording, clip, options)
        else:
            yield from _track_video(recording, clip, aligner.device, options)
    except UnusableWalkError as error:
        recording.reject(error.reason)
    except OSError as error:
        recording.reject(error.strerror or str(error))
    if clip is None or recording.rejection:
        yield from split_recording(recording, aligner, options)


def split_recording(
    recording: GaitSequence, aligner: Aligner, options: LoaderOptions
) -> Iterator[GaitSequence]:
    """Yield the tracklets of silhouettes that show several, and otherwise `recording` itself.

    Silhouettes that `aligner` will not align are used as they are.
    """
    tracklets = None
    can_split = options.split_tracklets and aligner.align
    if can_split and recording.frames is not None and recording.frames.ndim == 3:
        tracklets = split_walk(recording.frames)
    if tracklets is None:
        yield recording
        return
    frames = recording.pop_frames()
    if options.frame_callback:
        masks = frames > frames.amax() / 2
        times = torch.arange(len(masks), device="cpu") / DEFAULT_FRAME_RATE
        options.frame_callback(255 * masks[:, None].byte(), masks, times)
    for tracklet in tracklets:
        yield _to_sequence(recording, _convert_to_seconds(tracklet), None, options)


def find_clip(path: Path) -> Path | None:
    """Return the video, directory of photographs or `.passes` file at or alone in `path`."""
    if path.name.endswith(SUFFIXES):  # saves a system call for each GEI of a large gallery
        return None
    try:
        names = os.listdir(path)  # noqa: PTH208 - a Path for each frame would cost more
    except OSError:  # a file, or an error that reading will report
        return path if is_recording_file(path) else None
    if sample_names := filter_sample_names(names):
        return path if contains_photographs(path, sample_names) else None
    clip_names = filter_clip_names(path, names)
    return path / clip_names[0] if len(clip_names) == 1 else None


def find_video(path: Path) -> Path | None:
    """Like `find_clip`, but exclude `.passes` files, which hold no images of the scene."""
    clip = find_clip(path)
    return None if clip is None or _is_tracklet_file(clip) else clip


def write_tracklets(path: Path, tracklets: Iterable[GaitSequence]) -> None:
    """Write one recording's tracklets to a `.passes` file. A rejected one has no frames there."""
    codes: dict[str | None, str] = {reason: code for code, reason in _STORED_REASONS.items()}
    entries = []
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for index, tracklet in enumerate(tracklets):
            assert tracklet.time_range is not None
            entry = {
                "height": tracklet.height,
                "dropped": codes.get(tracklet.rejection, tracklet.rejection),
                "colours": tracklet.appearance and tracklet.appearance.colors,
            }
            entries.append(tracklet.time_range._asdict() | entry)
            if tracklet.frames is not None:
                with archive.open(f"{index}.npy", "w") as file:
                    np.save(file, tracklet.frames.cpu().numpy())
        archive.writestr(INDEX_NAME, json.dumps(entries))


def _is_tracklet_file(path: Path) -> bool:
    return path.suffix.lower() == PASSES_SUFFIX and not path.is_dir()


def _read_tracklets(
    recording: GaitSequence, path: Path, options: LoaderOptions
) -> Iterator[GaitSequence]:
    if not path.is_file():  # opening a pipe would block
        raise UnusableWalkError(str(path), "it is not a regular file")
    try:
        with ZipFile(path) as archive:
            with archive.open(INDEX_NAME) as file:
                entries = json.loads(file.read(MAX_INDEX_BYTES))
            for index, entry in enumerate(entries):
                start, end, track = float(entry["start"]), float(entry["end"]), int(entry["track"])
                sequence = replace(recording, time_range=TimeRange(start, end, track))
                if code := entry["dropped"]:
                    sequence.reject(_STORED_REASONS.get(str(code), str(code)))
                    yield replace(sequence, height=int(entry["height"]), is_dropped=True)
                    continue
                with archive.open(f"{index}.npy") as file:
                    frames = as_sequence(read_npy_stream(file, 0, str(path)), str(path))
                colors = entry["colours"]
                colors = colors and np.array(colors, float).reshape(len(BODY_PARTS), 3).tolist()
                yield _set_frames(sequence, frames, colors, options)
    except UnusableWalkError:
        raise
    except DECODING_ERRORS as error:
        raise UnusableWalkError(str(path), f"the file cannot be read ({error})") from error
    if not entries:
        raise UnusableWalkError(str(path), RejectionReason.NO_SUBJECT)


def _track_video(
    recording: GaitSequence, path: Path, device: torch.device, options: LoaderOptions
) -> Iterator[GaitSequence]:
    # Imported here, so that reading silhouettes does not import FFmpeg.
    from gaittorch.video.reading import describe_unusual_timing, read_masks

    color_buffer = ColorSampleBuffer()
    stream = read_masks(
        path, segmenter=options.segmenter, device=device, progress=options.video_progress
    )

    def iter_masks() -> Iterator[tuple[Tensor, Tensor]]:
        for (frames, times), masks in stream:
            if options.compute_appearance:
                color_buffer.add(frames[0], masks[0], float(times[0]))
            if options.frame_callback:
                options.frame_callback(frames, masks, times)
            yield masks, times

    has_tracklet = has_valid_tracklet = False
    with closing(stream):
        for tracklet in find_passes(iter_masks(), name=str(path)):
            has_tracklet, has_valid_tracklet = True, has_valid_tracklet or not tracklet.dropped
            yield _to_sequence(recording, tracklet, color_buffer.compute_colors(tracklet), options)
    timing = None if has_valid_tracklet else describe_unusual_timing(path)
    if not has_tracklet:
        reason = RejectionReason.NO_SUBJECT
        raise UnusableWalkError(str(path), f"{reason}: {timing}" if timing else reason)
    if timing:
        warnings.warn(GaitWarning(f"{path}: {timing}", "unusual timing"), stacklevel=2)


def _to_sequence(
    recording: GaitSequence, tracklet: Pass, colors: PartColors | None, options: LoaderOptions
) -> GaitSequence:
    start, end = round(tracklet.start, TIME_DECIMALS), round(tracklet.end, TIME_DECIMALS)
    sequence = replace(recording, time_range=TimeRange(start, end, tracklet.track))
    sequence.tracklet = tracklet if options.keep_tracklets else None
    if tracklet.dropped:
        sequence.reject(tracklet.dropped)
        return replace(sequence, height=tracklet.frames.shape[1], is_dropped=True)
    return _set_frames(sequence, tracklet.frames, colors, options)


def _set_frames(
    sequence: GaitSequence, frames: Tensor, colors: PartColors | None, options: LoaderOptions
) -> GaitSequence:
    sequence.frames, sequence.height = frames, frames.shape[1]
    if options.compute_appearance:
        sequence.appearance = compute_appearance(frames, colors)
    return sequence


def _convert_to_seconds(tracklet: Pass) -> Pass:
    start, end = tracklet.start / DEFAULT_FRAME_RATE, tracklet.end / DEFAULT_FRAME_RATE
    return replace(tracklet, start=start, end=end, times=tracklet.times / DEFAULT_FRAME_RATE)
