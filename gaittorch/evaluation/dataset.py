"""The data of an evaluation: which recordings are gallery and probes, and their templates.

`index_source` indexes a directory, and `open_evaluation_setup` splits it by a protocol.
Each `Dataset` then reads one split, distributed over the processes of a `Team`.
"""

import os
import pickle
import re
import typing
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import batched, chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.evaluation.distributed import SINGLE_PROCESS, Team
from gaittorch.evaluation.protocol import (
    Selection,
    filter_subjects,
    get_default_gallery,
    matches_globs,
)
from gaittorch.evaluation.published import PUBLISHED, Experiment, Protocol
from gaittorch.features.extraction import FeatureExtractor
from gaittorch.features.templates import Template
from gaittorch.io.index import SequenceInfo, SkippedFile, get_partition_key, read_partition
from gaittorch.io.loader import DatasetReader, open_directory
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice
from gaittorch.retrieval.ranking import DEFAULT_RULE, Rule

VIEW_MODES = ("detect", "given", "cross")
RECORDINGS_PER_EXCHANGE = 64  # that each process reads before the templates are gathered
MAX_BYTES_IN_MEMORY = 2**28  # of cached templates

type Globs = str | Sequence[str] | None


class HasExtractor(typing.Protocol):
    """Anything that has a feature extractor, such as a model."""

    @property
    def extractor(self) -> FeatureExtractor: ...


@dataclass(frozen=True)
class Source:
    """The recordings of the selected subjects, before any is read.

    Attributes:
        reader: Lists and reads them.
        listed_probes: The partition's `PROBE_SET`, which may be empty.
        metadata: The description of the data in a result.
    """

    reader: DatasetReader
    listed_probes: frozenset[str]
    metadata: dict[str, Any]

    @property
    def walks(self) -> Sequence[SequenceInfo]:
        return self.reader.infos

    def make_selection(self, gallery: tuple[str, ...], probes: tuple[str, ...]) -> Selection:
        """Without `gallery` globs, the partition or else the layout defines the gallery."""
        if self.listed_probes and not gallery:
            return Selection((), probes, self.listed_probes)
        return Selection(gallery or get_default_gallery(self.reader.layout, self.walks), probes)


class DistributedReader:
    """Divides the reading of recordings among the processes of a team.

    Attributes:
        skipped: The unusable sequences of all processes, as of the last exchange.
        low_quality: Likewise, the sequences that were read but fail the quality check.
    """

    def __init__(self, reader: DatasetReader, team: Team, progress_total: int) -> None:
        """`progress_total` is the number of recordings that this process expects to read."""
        self.skipped: list[SkippedFile] = []
        self.low_quality: list[SkippedFile] = []
        self._local_skipped: list[SkippedFile] = []
        self._local_low_quality: list[SkippedFile] = []
        self._reader, self._team = reader, team
        self._done_count, self._total_count = 0, progress_total

    def read_shard(
        self, infos: Sequence[SequenceInfo], extractor: FeatureExtractor
    ) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield the templates of this process's shard of `infos`. Call `gather` afterward."""
        reader = self._reader.select(self._team.share(infos)).with_options(progress=self._advance)
        for info, template in reader.read_templates(extractor, self._local_skipped):
            if template.quality.fault is not None:
                self._local_low_quality.append(info.to_skipped(template.quality.fault))
            yield info, template

    def read_all(
        self, infos: Sequence[SequenceInfo], extractor: FeatureExtractor
    ) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield the templates of all `infos`, in order, on every process."""
        if self._team.size == 1:
            yield from self.read_shard(infos, extractor)
            self.gather(infos, [])
            return
        for chunk in batched(infos, RECORDINGS_PER_EXCHANGE * self._team.size, strict=False):
            # A pickled tensor would be restored on its sender's GPU.
            shard = self.read_shard(chunk, extractor)
            yield from self.gather(chunk, ((info, x.map_tensors(Tensor.cpu)) for info, x in shard))

    def gather[T](
        self, infos: Sequence[SequenceInfo], results: Iterable[tuple[SequenceInfo, T]]
    ) -> list[tuple[SequenceInfo, T]]:
        """Return the results of all processes, in the order of `infos`."""
        shards = self._team.gather((list(results), self._local_skipped, self._local_low_quality))
        pairs, skipped, low_quality = (chain.from_iterable(x) for x in zip(*shards, strict=True))
        self._local_skipped, self._local_low_quality = [], []
        # One process reads all tracklets of a recording, so a stable sort keeps their order.
        order = {info.path: index for index, info in enumerate(infos)}
        self.skipped += sorted(skipped, key=lambda entry: order[entry.path])
        self.low_quality += sorted(low_quality, key=lambda entry: order[entry.path])
        return sorted(pairs, key=lambda pair: order[pair[0].path])

    def _advance(self, *_: int) -> None:
        self._done_count += 1
        if progress := self._reader.options.progress:
            progress(min(self._done_count, self._total_count), self._total_count)


class Dataset:
    """One split of a directory into gallery and probes. Read the gallery before the probes.

    Attributes:
        gallery, probes: The recordings on each side. Reading removes the unusable ones, and
            replaces a recording by its tracklets.
        selected_gallery, selected_probes: Both sides as first selected, unusable ones included.
        skipped: The unusable sequences, with the reasons.
        poor: The sequences that are used although they fail the quality check, with the reasons.
    """

    def __init__(self, source: Source, selection: Selection, team: Team) -> None:
        self._source, self._selection = source, selection
        self.gallery, self.probes = selection.split(source.walks)
        self.selected_gallery, self.selected_probes = self.gallery, self.probes
        shard_size = len(team.share(self.gallery)) + len(team.share(self.probes))
        self._reader = DistributedReader(source.reader, team, shard_size)
        self.skipped, self.poor = self._reader.skipped, self._reader.low_quality

    @property
    def protocol(self) -> dict[str, Any]:
        """The description of the data and the split in a result."""
        return self._source.metadata | {
            "gallery": self._selection.gallery_rule,
            "probes": self._selection.probe_rule,
            "people": len({info.subject for info in self.gallery}),
            "gallery_walks": len(self.gallery),
        }

    def read_gallery(self, model: HasExtractor) -> list[Template]:
        """Return the templates of `gallery`, in its order, on every process."""
        templates = dict(self.stream_gallery(model))
        return [templates[info] for info in self.gallery]

    def stream_gallery(self, model: HasExtractor) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield the gallery's templates in any order. `gallery` is final only at the end."""
        sequences: dict[SequenceInfo, list[SequenceInfo]] = {}  # by recording
        unusable: set[SequenceInfo] = set()
        # If a subject's first recording is unusable, the next one may replace it.
        while unread := [x for x in _list_recordings(self.gallery) if x not in sequences]:
            for info, template in self._reader.read_all(unread, model.extractor):
                sequences.setdefault(info.whole, []).append(info)
                yield info, template
            if not sequences:
                raise GaitError("no gallery walk is usable")
            if failed := [info for info in unread if info not in sequences]:
                unusable.update(failed)
                self._exclude(unusable)
        self.gallery = [info for x in _list_recordings(self.gallery) for info in sequences[x]]

    def read_probes(self, model: HasExtractor) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield the templates of all usable probes, on every process."""
        usable = []
        for info, template in self._reader.read_all(_list_recordings(self.probes), model.extractor):
            usable.append(info)
            yield info, template
        self._set_probes(usable)

    def read_probe_shard(self, model: HasExtractor) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield this process's shard of the usable probes. Call `gather_probes` afterward."""
        return self._reader.read_shard(_list_recordings(self.probes), model.extractor)

    def gather_probes[T](self, results: Iterable[tuple[SequenceInfo, T]]) -> list[T]:
        """Gather every process's result for each of its probes, in the order of `probes`."""
        pairs = self._reader.gather(_list_recordings(self.probes), results)
        self._set_probes([info for info, _ in pairs])
        return [result for _, result in pairs]

    def _exclude(self, unusable: set[SequenceInfo]) -> None:
        if self._selection.is_fixed:
            self.gallery = [info for info in self.gallery if info not in unusable]
            self._selection.check_gallery(self.gallery)
        else:
            usable = [info for info in self._source.walks if info not in unusable]
            self.gallery, self.probes = self._selection.split(usable)

    def _set_probes(self, usable: list[SequenceInfo]) -> None:
        self.probes = usable
        if {info.subject for info in usable}.isdisjoint(info.subject for info in self.gallery):
            raise GaitError("no probe of an enrolled person is usable")


class Split(NamedTuple):
    """One gallery with its probes, and the experiments of a published protocol that use it."""

    dataset: Dataset
    experiments: tuple[Experiment, ...] = ()

    def conditions(self, probe: SequenceInfo) -> tuple[str, ...]:
        """Return the conditions in whose metrics a probe counts."""
        if not self.experiments:
            return (probe.condition,)
        return tuple(x.name for x in self.experiments if matches_globs(probe, x.probes))


@dataclass(frozen=True)
class EvaluationSetup:
    """All splits of an evaluation, and how their sequences are compared.

    Attributes:
        protocol: The name of a published protocol, or None.
        views: One of `VIEW_MODES`, or "pooled".
    """

    source: Source
    protocol: str | None
    views: str
    rule: Rule
    rounds: list[Split]
    team: Team

    @property
    def score_count(self) -> int:
        """The number of probe-subject scores in all comparisons."""
        datasets = [dataset for dataset, _ in self.rounds]
        subject_count = len({info.subject for dataset in datasets for info in dataset.gallery})
        return subject_count * sum(len(x.probes) * len(self.parts(x.gallery)) for x in datasets)

    @property
    def gallery(self) -> list[SequenceInfo]:
        """The union of all galleries."""
        return list(dict.fromkeys(info for dataset, _ in self.rounds for info in dataset.gallery))

    @property
    def about(self) -> dict[str, Any]:
        """The description of the data and the protocol in a result."""
        metadata, gallery = self.rounds[0].dataset.protocol, self.gallery
        if len(self.rounds) > 1:
            metadata["gallery"] = "; ".join(
                f"{'+'.join(x.name for x in experiments)}: {dataset.protocol['gallery']}"
                for dataset, experiments in self.rounds
            )
        if self.protocol is not None and self.rounds[0].experiments[0].probes != ("*",):
            metadata["probes"] = "; ".join(
                f"{experiment.name}: {' or '.join(experiment.probes)}"
                for _, experiments in self.rounds
                for experiment in experiments
            )
        return metadata | {
            "people": len({info.subject for info in gallery}),
            "gallery_walks": len(gallery),
            "views": self.views,
            "name": self.protocol,
            "rule": asdict(self.rule),
            "published": list(self.source.reader.layout.protocols),
        }

    def parts(self, gallery: Sequence[SequenceInfo]) -> list[list[SequenceInfo]]:
        """Return the galleries to fit: in "cross" mode one per view, so that none leaks another."""
        groups: dict[str | None, list[SequenceInfo]] = {}
        for info in gallery:
            groups.setdefault(info.view if self.views == "cross" else None, []).append(info)
        return list(groups.values())

    def check_views(self, dataset: Dataset) -> None:
        """Raise `GaitError` unless the dataset has the views that the mode needs."""
        gallery, probes = dataset.gallery, dataset.probes
        parameter = f"protocol='{self.protocol}'" if self.protocol else f"views='{self.views}'"
        if self.views in ("detect", "pooled") and self.rule.own_view == "kept":
            return
        if unlabeled := [info for info in (*gallery, *probes) if info.view is None]:
            raise GaitError(
                f"{parameter} needs every walk's view, and {unlabeled[0].path} has none; "
                "set a layout with a {view} field"
            )
        enrolled = {(info.subject, info.view) for info in gallery}
        subject_counts = Counter(view for _, view in enrolled)
        if self.views == "given":
            if unmatched := [info for info in probes if info.view not in subject_counts]:
                raise GaitError(
                    f"the gallery lacks the view of {unmatched[0].path}; choose other probes, "
                    "or set views to 'detect' or 'cross'"
                )
        elif self.views == "cross" and (small := [v for v, n in subject_counts.items() if n < 2]):
            raise GaitError(
                f"view {small[0]} of the gallery has one person, and needs at least two; "
                "choose another gallery"
            )
        elif not any(
            (probe.subject, view) in enrolled
            for probe in probes
            for view in subject_counts.keys() - {probe.view}
        ):
            raise GaitError(f"{parameter} needs a probe whose person is enrolled in another view")


class TemplateCache:
    """A file-backed cache of templates. They are returned on the CPU, in insertion order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[SequenceInfo, int] = {}

    def __getitem__(self, info: SequenceInfo) -> Template:
        self._file.seek(self._offsets[info])
        return pickle.load(self._file).map_tensors(torch.from_numpy)

    def __iter__(self) -> Iterator[tuple[SequenceInfo, Template]]:
        return ((info, self[info]) for info in self._offsets)

    def put(self, info: SequenceInfo, template: Template) -> None:
        self._offsets[info] = self._file.seek(0, os.SEEK_END)
        # A tensor would be pickled with the entire batch that it is a view of.
        pickle.dump(template.map_tensors(lambda tensor: tensor.cpu().numpy()), self._file)

    def keeping(
        self, pairs: Iterable[tuple[SequenceInfo, Template]]
    ) -> Iterator[tuple[SequenceInfo, Template]]:
        """Yield each pair after caching it."""
        for info, template in pairs:
            self.put(info, template)
            yield info, template


@contextmanager
def open_template_cache() -> Iterator[TemplateCache]:
    """Open a template cache. When it is large, it moves to a private, unnamed temporary file."""
    with SpooledTemporaryFile(MAX_BYTES_IN_MEMORY) as file:
        yield TemplateCache(file)


@contextmanager
def open_dataset(
    data: str | os.PathLike[str],
    *,
    gallery: Globs = None,
    probes: Globs = None,
    subjects: Globs = None,
    partition: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    team: Team = SINGLE_PROCESS,
    workers: int = 0,
    segmenter: SegmenterChoice = None,
) -> Iterator[Dataset]:
    """Index a directory and split it into gallery and probes, without reading any recording.

    The arguments are those of `evaluate`.

    Yields:
        The dataset. After the block, its `skipped` starts with the files that fit no layout.

    Raises:
        GaitError: If no valid split exists. An error in the block also names a skipped sequence,
            which is often the cause.
    """
    source = index_source(data, as_globs(subjects), partition, layout, team, segmenter)
    source = replace(source, reader=source.reader.with_options(progress=progress, workers=workers))
    selection = source.make_selection(as_globs(gallery), as_globs(probes))
    with _open_split(source, selection, team) as dataset:
        yield dataset


def index_source(
    data: str | os.PathLike[str],
    subjects: Sequence[str],
    partition: str | os.PathLike[str] | None,
    layout: str | None,
    team: Team,
    segmenter: SegmenterChoice = None,
) -> Source:
    """Index a directory and select its subjects. The arguments are those of `evaluate`."""
    reader = open_directory(data, layout, LoaderOptions(segmenter=segmenter))
    infos, listed_probes = reader.infos, frozenset[str]()
    if partition is not None:
        test_subjects, listed_probes = read_partition(Path(partition))
        labeled = {name for name in test_subjects if not re.fullmatch(reader.layout.unused, name)}
        available = {info.subject for info in infos}
        _check_partition(partition, "test people", labeled or test_subjects, available, team)
        infos = [info for info in infos if info.subject in test_subjects]
        if listed_probes:
            _check_partition(
                partition, "probes", listed_probes, set(map(get_partition_key, infos)), team
            )
    infos = filter_subjects(infos, subjects)
    if any(other_infos != infos for other_infos in team.gather(infos)):
        raise GaitError(f"{data}: the processes find different walks there; all need the same copy")
    metadata = {
        "data": str(data),
        "layout": reader.layout.name,
        "subjects": list(subjects),
        "partition": None if partition is None else str(partition),
    }
    return Source(reader.select(infos), listed_probes, metadata)


def check_request(protocol: str | None, views: str | None, has_globs: bool) -> None:
    """Reject arguments that are invalid for any data. `has_globs` is for gallery or probes."""
    if views not in (None, *VIEW_MODES):
        raise GaitError(f"views must be one of {', '.join(VIEW_MODES)}, not '{views}'")
    if protocol not in (None, *PUBLISHED):
        raise GaitError(f"there is no protocol '{protocol}'; choose from {', '.join(PUBLISHED)}")
    if protocol and (views or has_globs):
        raise GaitError(f"protocol='{protocol}' sets gallery, probes and views itself; omit them")


@contextmanager
def open_evaluation_setup(
    source: Source,
    *,
    protocol: str | None,
    views: str | None,
    gallery: tuple[str, ...],
    probes: tuple[str, ...],
    progress: Callable[[int, int], None] | None,
    team: Team,
    workers: int,
) -> Iterator[EvaluationSetup]:
    """Split the source. The arguments are those of `evaluate`, and have passed `check_request`."""
    source = replace(source, reader=source.reader.with_options(progress=progress, workers=workers))
    if source.listed_probes and not (protocol or views or gallery or probes):
        # A partition that lists the probes implies the dataset's protocol.
        protocol = next((x for x in source.reader.layout.protocols if PUBLISHED[x].listed), None)
    splits: list[tuple[Source, Selection, tuple[Experiment, ...]]]
    if protocol is None:
        view_mode, rule = views or "detect", DEFAULT_RULE
        splits = [(source, source.make_selection(gallery, probes), ())]
    else:
        view_mode, rule = PUBLISHED[protocol].views, PUBLISHED[protocol].rule
        _check_protocol(protocol, source)
        if not (splits := list(_iter_published_splits(PUBLISHED[protocol], source))):
            raise GaitError(
                f"protocol='{protocol}' finds no gallery with probes in {source.metadata['data']}, "
                f"whose walks are named like {source.walks[0].name}"
            )
    with ExitStack() as stack:
        rounds = [
            Split(stack.enter_context(_open_split(subset, selection, team)), experiments)
            for subset, selection, experiments in splits
        ]
        setup = EvaluationSetup(source, protocol, view_mode, rule, rounds, team)
        for dataset, _ in rounds:
            setup.check_views(dataset)
        yield setup


def as_globs(globs: Globs) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs or ())


@contextmanager
def _open_split(source: Source, selection: Selection, team: Team) -> Iterator[Dataset]:
    dataset = Dataset(source, selection, team)
    try:
        yield dataset
    except GaitError as error:
        if not dataset.skipped:
            raise
        count, (path, reason) = len(dataset.skipped), dataset.skipped[0]
        raise GaitError(f"{error} ({count} skipped, such as {path}: {reason})") from error
    dataset.skipped[:0] = source.reader.strays


def _check_partition(
    partition: object, kind: str, names: Collection[str], available: set[str], team: Team
) -> None:
    missing = set(names) - available
    if len(missing) == len(names):
        raise GaitError(
            f"{partition}: its {kind} have names like {min(names)}, "
            f"but the {kind.removeprefix('test ')} are named like {min(available)}"
        )
    if missing and team.is_main_process:
        message = f"{len(missing)} of its {len(names)} {kind} have no walk, such as {min(missing)}"
        warnings.warn(f"{partition}: {message}", GaitWarning, stacklevel=2)


def _check_protocol(protocol: str, source: Source) -> None:
    layout = source.reader.layout
    if layout.protocols and protocol not in layout.protocols:
        raise GaitError(
            f"{source.metadata['data']} is laid out as {layout.name}, whose protocol is "
            f"{' or '.join(layout.protocols)} and not {protocol}"
        )
    if PUBLISHED[protocol].listed and not source.listed_probes:
        raise GaitError(f"protocol='{protocol}' needs the set's partition, with its PROBE_SET")


def _iter_published_splits(
    protocol: Protocol, source: Source
) -> Iterator[tuple[Source, Selection, tuple[Experiment, ...]]]:
    """Yield each gallery with its recordings, skipping experiments that the data lacks."""
    reader = source.reader.with_options(split_tracklets=False)
    infos = [info for info in reader.infos if not matches_globs(info, protocol.left_out)]

    def filter_present(globs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(glob for glob in globs if any(matches_globs(info, (glob,)) for info in infos))

    by_gallery: dict[tuple[str, ...], list[Experiment]] = {}
    for name, gallery_globs, probe_globs in protocol.experiments:
        gallery, probes = filter_present(gallery_globs), filter_present(probe_globs)
        if probes and (gallery or not gallery_globs):
            by_gallery.setdefault(gallery, []).append(Experiment(name, gallery, probes))
    for gallery, experiments in by_gallery.items():
        globs = (*gallery, *(glob for experiment in experiments for glob in experiment.probes))
        subset = replace(
            source, reader=reader.select([x for x in infos if matches_globs(x, globs)])
        )
        yield subset, replace(subset.make_selection(gallery, ()), is_fixed=True), tuple(experiments)


def _list_recordings(infos: Iterable[SequenceInfo]) -> list[SequenceInfo]:
    return list(dict.fromkeys(info.whole for info in infos))
