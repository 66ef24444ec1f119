"""Training data: the feature maps of rendered or recorded sequences, stored in 8 bits."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.evaluation.dataset import DistributedReader, Source
from gaittorch.evaluation.distributed import Team
from gaittorch.features.extraction import Aligner, FeatureExtractor
from gaittorch.features.templates import TemplateBatch
from gaittorch.io.index import SkippedFile
from gaittorch.io.loader import make_no_usable_error
from gaittorch.models.gait_fusion.network import (
    CHANNELS,
    SIZE,
    FeatureMapEncoder,
    compute_feature_maps,
    get_feature_maps,
)
from gaittorch.ops.segments import make_chunks
from gaittorch.synthetic.crowd.rendering import FRAMES, render_aligned_cycles, sample_subjects

SHAPE = (CHANNELS, *SIZE)
QUANTIZATION_SCALE = 127  # maps [-1, 1] to int8
WALKS = 4  # rendered sequences per subject
RENDER_BATCH_SIZE = 256  # subjects that are sampled at a time
RENDER_BYTES = 350_000  # of working memory per sequence
MAX_MEMORY_FRACTION = 0.8
CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")

IndexArray = NDArray[np.int64]


@dataclass(frozen=True)
class FeatureDataset:
    """Feature maps grouped by subject. Selecting subjects copies none, as they may take gigabytes.

    Attributes:
        feature_maps: `(N, 3, 64, 44)`, quantized. It may include unselected subjects.
        rows: Indices into `feature_maps`, sorted by subject.
        starts, counts: `(subjects,)`: each selected subject's range in `rows`.
    """

    feature_maps: NDArray[np.int8]
    rows: IndexArray
    starts: IndexArray
    counts: IndexArray

    @staticmethod
    def from_labels(feature_maps: NDArray[np.int8], subject_ids: IndexArray) -> FeatureDataset:
        """Group feature maps by `subject_ids`, which are numbered from 0 without gaps."""
        counts, rows = np.bincount(subject_ids), subject_ids.argsort(kind="stable")
        return FeatureDataset(feature_maps, rows, counts.cumsum() - counts, counts)

    @property
    def people(self) -> int:
        """The number of subjects."""
        return len(self.counts)

    @property
    def walks(self) -> int:
        """The number of sequences."""
        return int(self.counts.sum())

    def take(self, subject_ids: IndexArray) -> FeatureDataset:
        """Select these subjects, in this order."""
        return replace(self, starts=self.starts[subject_ids], counts=self.counts[subject_ids])

    def sample_rows(self, sequence_count: int, random: np.random.Generator) -> IndexArray:
        """Sample `(subjects, sequence_count)` rows, repeating only if a subject has too few."""
        counts = self.counts[:, None]
        keys = random.random((self.people, counts.max()))
        permutations = (keys + (np.arange(counts.max()) >= counts)).argsort(1)
        offsets = np.take_along_axis(permutations, np.arange(sequence_count) % counts, 1)
        return self.rows[self.starts[:, None] + offsets]

    def get_feature_maps(self, rows: IndexArray, device: torch.device) -> Tensor:
        """Return the feature maps at `rows` as `(rows.size, 3, 64, 44)` floats in [-1, 1]."""
        quantized = torch.from_numpy(self.feature_maps[rows.ravel()])
        return quantized.to(device).float().div_(QUANTIZATION_SCALE)

    def compute_checksum(self) -> int:
        index_crc = zlib.crc32(self.rows.tobytes() + self.counts.tobytes())
        return zlib.crc32(self.feature_maps.data, index_crc)


def render_dataset(
    subject_count: int,
    generator: torch.Generator,
    device: torch.device,
    progress: Callable[[int], None],
) -> FeatureDataset:
    """Render random subjects. `progress` is called with the number of sequences done."""
    _check_available_memory(subject_count * WALKS)
    feature_maps, offset = np.empty((subject_count * WALKS, *SHAPE), np.int8), 0
    for batch in _render_feature_maps(subject_count, generator, device):
        feature_maps[offset : offset + len(batch)] = _quantize(batch)
        offset += len(batch)
        progress(offset)
    return FeatureDataset.from_labels(feature_maps, np.arange(len(feature_maps)) // WALKS)


def read_dataset(
    source: Source,
    aligner: Aligner,
    progress: Callable[[int, int], None],
    team: Team,
    workers: int,
) -> tuple[FeatureDataset, list[str], list[SkippedFile]]:
    """Return all usable sequences on every process, the subjects' names, and the skipped files."""
    infos = source.walks
    _check_available_memory(len(infos))
    extractor = FeatureExtractor(aligner, FeatureMapEncoder(), mirror=False, assess_quality=False)
    reader = DistributedReader(
        source.reader.with_options(progress=progress, workers=workers), team, len(team.share(infos))
    )
    # A video has any number of tracklets. A bytearray grows in place, which an array cannot.
    buffer, subject_ids, id_by_name = bytearray(), [], dict[str, int]()
    cpu = torch.device("cpu")
    for info, template in reader.read_all(infos, extractor):
        batch = TemplateBatch.from_templates([template], extractor.names, cpu, aligner.dtype)
        buffer += _quantize(get_feature_maps(batch)).tobytes()
        subject_ids.append(id_by_name.setdefault(info.subject, len(id_by_name)))
    if not subject_ids:
        raise make_no_usable_error(reader.skipped)
    pool = FeatureDataset.from_labels(
        np.frombuffer(buffer, np.int8).reshape(-1, *SHAPE), np.array(subject_ids)
    )
    return pool, list(id_by_name), source.reader.strays + reader.skipped


def _render_feature_maps(
    subject_count: int, generator: torch.Generator, device: torch.device
) -> Iterator[Tensor]:
    """Yield `(n * WALKS, 3, 64, 44)` floats in [-1, 1] for each batch of n new subjects."""
    for start in range(0, subject_count, RENDER_BATCH_SIZE):
        batch_size = min(RENDER_BATCH_SIZE, subject_count - start)
        sampled = sample_subjects(batch_size, WALKS, generator)
        parameters = {name: values.to(device) for name, values in sampled.items()}
        chunks = (
            {name: values[chunk] for name, values in parameters.items()}
            for chunk in make_chunks(batch_size * WALKS, RENDER_BYTES, device)
        )
        yield torch.cat(
            [compute_feature_maps(render_aligned_cycles(x, FRAMES, SIZE)) for x in chunks]
        )


def _quantize(feature_maps: Tensor) -> NDArray[np.int8]:
    return feature_maps.clamp(-1, 1).mul_(QUANTIZATION_SCALE).round_().to(torch.int8).cpu().numpy()


def _check_available_memory(sequence_count: int) -> None:
    """Fail now, instead of being killed for lack of memory when the data is nearly loaded."""
    required = sequence_count * math.prod(SHAPE) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if required > MAX_MEMORY_FRACTION * (limit := _get_memory_limit()):
        raise GaitError(
            f"{sequence_count:,} walks would take {required / 1e9:,.1f} GB, over "
            f"{MAX_MEMORY_FRACTION:.0%} of this machine's {limit / 1e9:,.1f} GB of memory; "
            "train on fewer people"
        )


def _get_memory_limit() -> float:
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows fails the allocation itself
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):  # the file may say "max"
        limits.append(int(CGROUP_LIMIT_FILE.read_bytes()))
    return min(limits)
