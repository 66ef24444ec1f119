"""The reader that all commands share: index a directory, then load, align and encode its files.

`DatasetReader` is for labeled directories, and `load_templates` for plain paths. Both distribute
the work over worker processes and keep the order of their inputs.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.features.extraction import Aligner, FeatureExtractor
from gaittorch.features.sequence import GaitSequence
from gaittorch.features.templates import WHITE, Template
from gaittorch.io.index import SequenceInfo, SkippedFile, index_dataset
from gaittorch.io.layouts import Layout
from gaittorch.io.recordings import DEFAULT_OPTIONS, LoaderOptions, load_recording
from gaittorch.io.subject_count import require_single_subject
from gaittorch.io.workers import MIN_ITEMS_PER_WORKER, limit_worker_count, map_in_workers
from gaittorch.utils.formats import is_video_file

_CPU = torch.device("cpu")

type IndexedPaths = Sequence[tuple[int, Path]]


@dataclass(frozen=True)
class DatasetReader:
    """Reads the labeled recordings of a data directory. `open_directory` creates it.

    Attributes:
        layout: The directory's layout.
        infos: The recordings to read, in natural order.
        strays: Files that do not fit the layout or have no supported format, with the reasons.
        options: How to read them.
    """

    layout: Layout
    infos: Sequence[SequenceInfo]
    strays: list[SkippedFile]
    options: LoaderOptions

    def select(self, infos: Sequence[SequenceInfo]) -> DatasetReader:
        """Return a reader of these recordings only."""
        return replace(self, infos=infos)

    def with_options(self, **changes: Any) -> DatasetReader:
        """Return a reader in which these fields of `options` are replaced."""
        return replace(self, options=replace(self.options, **changes))

    def read_templates(
        self, extractor: FeatureExtractor, skipped: list[SkippedFile]
    ) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield the labels and template of each valid sequence. Append the others to `skipped`."""
        sequences = load_templates(self.paths, extractor, self.options)
        return ((info, x.require_template()) for info, x in self._attach_labels(sequences, skipped))

    def read_silhouettes(
        self, aligner: Aligner, skipped: list[SkippedFile]
    ) -> Iterator[tuple[SequenceInfo, Tensor]]:
        """Like `read_templates`, but yield aligned uint8 frames `(T, H, W)` on the CPU."""
        results = map_recordings(_extract_byte_silhouettes, self.paths, aligner, self.options)
        sequences = (_map_tensors(sequence, torch.from_numpy) for sequence in results)
        return ((info, x.pop_frames()) for info, x in self._attach_labels(sequences, skipped))

    @property
    def paths(self) -> list[Path]:
        return [info.path for info in self.infos]

    def _attach_labels(
        self, sequences: Iterable[GaitSequence], skipped: list[SkippedFile]
    ) -> Iterator[tuple[SequenceInfo, GaitSequence]]:
        """Yield the valid sequences of single-subject recordings, and report progress."""
        for index, recording in groupby(sequences, attrgetter("recording_index")):
            info = self.infos[index]
            for sequence in require_single_subject(list(recording)):
                label = replace(info, place=sequence.time_range) if sequence.time_range else info
                if sequence.rejection:
                    skipped.append(label.to_skipped(sequence.rejection))
                else:
                    yield label, sequence
            if self.options.progress:
                self.options.progress(index + 1, len(self.infos))


def open_directory(
    directory: str | os.PathLike[str],
    layout: str | None = None,
    options: LoaderOptions = DEFAULT_OPTIONS,
) -> DatasetReader:
    """Index a data directory, without reading its recordings.

    The silhouettes of a standard dataset are never split into tracklets, since its authors have
    already cut them into sequences.

    Args:
        directory: The directory just above the subjects.
        layout: A pattern such as "{view}/{subject}/{condition}". None detects the layout.
        options: How the recordings are to be read.

    Raises:
        GaitError: If the directory is missing, holds no recordings, or fits no layout.
    """
    index = index_dataset(Path(directory), pattern=layout)
    split_tracklets = options.split_tracklets and not index.is_standard
    options = replace(options, split_tracklets=split_tracklets, compute_appearance=True)
    return DatasetReader(index.layout, index.walks, index.strays, options)


def load_sequences(
    paths: Iterable[tuple[int, Path]], aligner: Aligner, options: LoaderOptions
) -> Iterator[GaitSequence]:
    """Yield the raw sequences of each `(recording_index, path)`, in this process."""
    for index, path in paths:
        yield from load_recording(path, aligner, options, index)


def load_templates(
    paths: Sequence[Path], extractor: FeatureExtractor, options: LoaderOptions = DEFAULT_OPTIONS
) -> Iterator[GaitSequence]:
    """Yield the sequences of all paths, each with its `template` or its `rejection`."""
    aligner = extractor.aligner
    if not _count_workers(paths, aligner, options):
        return extractor.extract_templates(load_sequences(enumerate(paths), aligner, options))
    remote = extractor if extractor.encoder.in_workers else extractor.make_alignment_extractor()
    results = map_recordings(partial(_extract_array_templates, remote), paths, aligner, options)
    sequences = (_map_tensors(sequence, torch.from_numpy) for sequence in results)
    return sequences if remote is extractor else extractor.encode_deferred(sequences)


def map_recordings[Result](
    function: Callable[[Aligner, LoaderOptions, IndexedPaths], Iterable[Result]],
    paths: Sequence[Path],
    aligner: Aligner,
    options: LoaderOptions,
) -> Iterator[Result]:
    """Yield the results of `function` on batches of paths, in order. Workers use only the CPU."""
    if worker_count := _count_workers(paths, aligner, options):
        aligner = replace(aligner, device=_CPU)
    options = replace(options, progress=None)  # it runs in this process, and may not be picklable
    return map_in_workers(partial(function, aligner, options), list(enumerate(paths)), worker_count)


def quantize_frames(frames: Tensor) -> Tensor:
    """Convert frames in [0, 1] to uint8 on the CPU."""
    return frames.mul(WHITE).round_().byte().cpu()


def make_no_usable_error(skipped: Sequence[SkippedFile]) -> GaitError:
    return GaitError(f"no walk is usable, such as {skipped[0].path}: {skipped[0].reason}")


def _count_workers(paths: Sequence[Path], aligner: Aligner, options: LoaderOptions) -> int:
    """Videos stay in this process if it has a GPU for them, or a segmenter that may use one."""
    worker_count = limit_worker_count(options.workers, len(paths) * MIN_ITEMS_PER_WORKER)
    if not worker_count or options.segmenter is not None:
        return 0
    video_count = sum(map(is_video_file, paths))
    if video_count and (aligner.device != _CPU or len(paths) == 1):
        return 0
    # One video is enough work to justify starting a worker.
    return limit_worker_count(worker_count, len(paths) + (MIN_ITEMS_PER_WORKER - 1) * video_count)


def _extract_array_templates(
    extractor: FeatureExtractor, aligner: Aligner, options: LoaderOptions, paths: IndexedPaths
) -> Iterator[GaitSequence]:
    extractor = replace(extractor, aligner=aligner)
    for sequence in extractor.extract_templates(load_sequences(paths, aligner, options)):
        yield _map_tensors(sequence, Tensor.numpy)


def _extract_byte_silhouettes(
    aligner: Aligner, options: LoaderOptions, paths: IndexedPaths
) -> Iterator[GaitSequence]:
    for sequence in aligner.extract_silhouettes(load_sequences(paths, aligner, options)):
        yield _map_tensors(sequence, lambda frames: quantize_frames(frames).numpy())


def _map_tensors(sequence: GaitSequence, convert: Callable[[Any], Any]) -> GaitSequence:
    """Workers send arrays, since a tensor is pickled with the entire batch that it is a view of."""
    if sequence.frames is not None:
        sequence.frames = convert(sequence.frames)
    if sequence.template is not None:
        sequence.template = sequence.template.map_tensors(convert)
    return sequence
