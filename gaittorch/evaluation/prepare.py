"""Cache a dataset as aligned sequences, one file each, so that later runs skip that work."""

import json
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.features.extraction import Aligner
from gaittorch.features.sequence import GaitSequence
from gaittorch.io.index import SequenceInfo, SkippedFile
from gaittorch.io.loader import (
    IndexedPaths,
    make_no_usable_error,
    map_recordings,
    open_directory,
    quantize_frames,
)
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice, load_recording, write_tracklets
from gaittorch.io.subject_count import require_single_subject
from gaittorch.ops.backends import Device, resolve_device
from gaittorch.transforms.alignment import DEFAULT_SIZE
from gaittorch.transforms.samples import check_size
from gaittorch.utils.files import check_outputs, write_atomically
from gaittorch.utils.formats import PASSES_SUFFIX

# Files stay in this hidden directory until all are written, so no command reads a partial dataset.
STAGING_DIRECTORY = ".unfinished"
PARAMETERS_FILE = ".source.json"  # in that directory: the arguments of the run
MOVED_ENTRIES_FILE = ".leaving.json"  # in that directory: the entries that are being published
OWNER_ONLY = 0o700


class PrepareResult(NamedTuple):
    """The number of recordings that were stored, and the files that were skipped."""

    walks: int
    skipped: list[SkippedFile]


@dataclass
class _Job:
    """One recording to store. Its output gets `change_time` as its modification time."""

    source: Path
    output: Path
    change_time: int


def prepare(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: tuple[int, int] = DEFAULT_SIZE,
    layout: str | None = None,
    device: Device = None,
    progress: Callable[[int, int], None] | None = None,
    workers: int = 0,
    segmenter: SegmenterChoice = None,
) -> PrepareResult:
    """Write each sequence, aligned and in 8 bits, as one file in the same layout.

    GEIs are copied. A video's tracklets go into one `.passes` file, at their original size. At the
    same `size`, the output gives the same metrics as `data`. Only its owner can read it. Repeating
    an interrupted call resumes it, and picks up any change to `data`.

    Args:
        data, layout, workers, segmenter: As for `evaluate`.
        out: A new or empty directory, outside `data`.
        size: The height and width of the stored frames, in pixels.
        device: Where sequences are aligned without workers. None means CUDA if it is available.
        progress: Called after each recording, with the number done and the total.

    Returns:
        A named tuple: `walks`, the number of files written, and `skipped`, with the reasons.

    Raises:
        GaitError: If `out` holds other files, or no recording is usable.
        OSError: If a file cannot be written.
    """
    data, out = Path(data), Path(out)
    aligner = Aligner(True, size := check_size(size), resolve_device(device))
    check_outputs([], [data], folders=[out])
    reader = open_directory(data, layout, LoaderOptions(segmenter=segmenter, workers=workers))
    output_names = _make_output_names(reader.infos, data)
    parameters: dict[str, object] = {"data": str(data.resolve()), "size": size, "layout": layout}
    if segmenter is not None:
        parameters["segmenter"] = segmenter if isinstance(segmenter, str) else "a function"
    staging = _open_staging_directory(out, parameters)

    store = partial(_store_recordings, output_names=output_names, data=data, staging=staging)
    skipped: list[SkippedFile] = []
    stored: set[Path] = set()
    for count, result in enumerate(map_recordings(store, reader.paths, aligner, reader.options), 1):
        if isinstance(result, SkippedFile):
            skipped.append(result)
        else:
            stored.add(result)
        if progress is not None:
            progress(count, len(output_names))
    _delete_stale_files(staging, stored | {staging / PARAMETERS_FILE})
    _publish(staging, out)
    if not stored:
        raise make_no_usable_error(skipped)
    return PrepareResult(len(output_names) - len(skipped), reader.strays + skipped)


def _make_output_names(infos: Sequence[SequenceInfo], data: Path) -> list[Path]:
    """Return each recording's relative output path, assuming that it is a plain sequence."""
    sources: dict[Path, Path] = {}
    for info in infos:
        name, is_directory = info.path.relative_to(data), info.path.is_dir()
        if is_directory or not info.name.endswith(".pkl"):  # else the layout depends on the suffix
            name = name.with_name(f"{name.name if is_directory else name.stem}.npz")
        if (other := sources.setdefault(name, info.path)) != info.path:
            raise GaitError(f"{other} and {info.path} would be stored as one file; rename one")
    return list(sources)


def _open_staging_directory(out: Path, parameters: dict[str, object]) -> Path:
    staging, text = out / STAGING_DIRECTORY, json.dumps(parameters)
    if (staging / PARAMETERS_FILE).is_file():
        if (previous := (staging / PARAMETERS_FILE).read_text(encoding="utf-8")) != text:
            raise GaitError(
                f"{out} holds an unfinished run with other settings, {previous}; "
                "repeat those to finish it, or choose a new folder"
            )
        if (moved := staging / MOVED_ENTRIES_FILE).is_file():  # they are checked again too
            for name in json.loads(moved.read_bytes()):
                if (out / name).exists() and not (staging / name).exists():
                    (out / name).rename(staging / name)
            moved.unlink()
    elif out.exists() and any(x != staging for x in [*out.iterdir(), *staging.glob("[!.]*")]):
        raise GaitError(f"{out} is not empty; choose a new folder, so that nothing is lost")
    else:
        out.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        staging.mkdir(OWNER_ONLY, exist_ok=True)
        _write_text(staging / PARAMETERS_FILE, text)
    return staging


def _store_recordings(
    aligner: Aligner,
    options: LoaderOptions,
    paths: IndexedPaths,
    *,
    output_names: Sequence[Path],
    data: Path,
    staging: Path,
) -> Iterator[Path | SkippedFile]:
    """Store each recording, and yield its output path or why it is skipped."""
    jobs: dict[int, _Job] = {}

    def load(index: int, source: Path) -> GaitSequence:
        """Return the sequence to align. It has no frames if the recording is now stored."""
        job = jobs[index] = _Job(source, staging / output_names[index], _get_change_time(source))
        gei_path = staging / source.relative_to(data)
        tracklet_path = job.output.with_suffix(PASSES_SUFFIX)
        done = GaitSequence(str(source), recording_index=index)
        for path in (job.output, gei_path, tracklet_path):
            if path.is_file() and path.stat().st_mtime_ns == job.change_time:
                job.output = path
                return done
        sequences = list(load_recording(source, aligner, options, index))
        first = require_single_subject(sequences)[0]
        if first.time_range:
            job.output = tracklet_path
            with _create_output(job) as file:
                write_tracklets(file, sequences)
        elif first.frames is not None and first.frames.ndim == 2:
            job.output = gei_path
            with _create_output(job) as file:
                shutil.copyfile(source, file)
        else:
            return first
        return done

    for sequence in aligner.extract_silhouettes(load(*pair) for pair in paths):
        job = jobs.pop(sequence.recording_index)
        if sequence.frames is not None:
            with _create_output(job) as file:
                _write_frames(file, sequence.pop_frames())
        yield SkippedFile(job.source, str(sequence.rejection)) if sequence.rejection else job.output


def _get_change_time(source: Path) -> int:
    """Return when a recording or one of its frames was last changed or moved, in nanoseconds."""
    change_time = 0
    for path in [source, *source.glob("[!.]*")]:
        with suppress(OSError):  # loading the recording reports it
            status = path.stat()
            change_time = max(change_time, status.st_mtime_ns, status.st_ctime_ns)
    return change_time


@contextmanager
def _create_output(job: _Job) -> Iterator[Path]:
    """Write the output atomically. Its modification time tells a later run if it is current."""
    job.output.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(job.output, private=True) as file:
        yield file
        os.utime(file, ns=(job.change_time, job.change_time))


def _write_frames(path: Path, frames: Tensor) -> None:
    array = quantize_frames(frames).numpy()
    if path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(array))
    else:
        np.savez_compressed(path, array)


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path, private=True) as file:
        file.write_text(text, encoding="utf-8")


def _delete_stale_files(staging: Path, current_files: set[Path]) -> None:
    """Delete the partial files of a killed run, and the outputs of recordings that are gone."""
    for entry in sorted(staging.rglob("*"), reverse=True):  # a directory follows its contents
        if entry.is_symlink() or not entry.is_dir():
            if entry not in current_files:
                entry.unlink()
        elif any(entry.iterdir()):
            entry.chmod(OWNER_ONLY)
        else:
            entry.rmdir()


def _publish(staging: Path, out: Path) -> None:
    names = [entry.name for entry in staging.iterdir() if entry.name != PARAMETERS_FILE]
    for name in names:
        if os.path.lexists(out / name):
            raise GaitError(f"{out / name} is in the way; move it, and repeat the command")
    _write_text(staging / MOVED_ENTRIES_FILE, json.dumps(names))
    for name in names:
        (staging / name).rename(out / name)
    shutil.rmtree(staging)
