"""The network's safetensors file, and the cached embeddings of templates.

Templates hold feature maps and not embeddings, so that a gallery can be used with other weights.
Calibration refits a gallery many times, and without the cache would run the network each time.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.features.templates import TemplateBatch
from gaittorch.models.gait_fusion.network import (
    EMBEDDING_DIM,
    PARTS,
    PartNetwork,
    compute_log_stride,
    get_feature_maps,
)
from gaittorch.ops.segments import Ragged, make_chunks
from gaittorch.utils.files import write_atomically

PRETRAINED_PATH = Path(__file__).with_name("gaitnet.safetensors")
SUFFIX = ".safetensors"
CHECKSUM_KEY = "crc32"  # in the metadata; a file without one is not verified
NETWORK_CACHE_SIZE = 8
CHANNEL_BYTES = 6_000  # working memory per sample and per unit of the network's width

# By template table, and then by weights, device and dtype: the results, and which rows are valid.
_EMBEDDING_CACHE: WeakKeyDictionary[Ragged, dict[Hashable, tuple[EmbeddingResult, Tensor]]]
_EMBEDDING_CACHE = WeakKeyDictionary()


@dataclass(frozen=True)
class Weights:
    """The immutable contents of a weights file, unaffected by later changes to the file."""

    digest: str
    contents: bytes = field(compare=False, repr=False)

    @staticmethod
    def read(path: str | os.PathLike[str] | None = None) -> Weights:
        """Read and validate `path`, or with None the pretrained weights."""
        path = PRETRAINED_PATH if path is None else Path(path)
        if not path.is_file():
            raise GaitError(f"{path}: no such file; expected a {SUFFIX} weights file")
        contents = path.read_bytes()
        weights = Weights(hashlib.sha256(contents).hexdigest()[:16], contents)
        try:
            weights.get_cached_network(torch.device("cpu"), torch.float32)
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise GaitError(f"{path}: not a network file written by gaittorch.train") from error
        stored, actual = _read_checksums(contents)
        if stored not in (None, actual):
            raise GaitError(
                f"{path} is corrupted: its checksum is {actual}, expected {stored}; "
                "restore it from a copy"
            )
        return weights

    def build_network(self) -> PartNetwork:
        """Build a new float32 network on the CPU, in evaluation mode."""
        state = load(self.contents)
        with torch.device("meta"):
            network = PartNetwork(len(state["trunk.0.weight"]))
        network.load_state_dict({name: x.float() for name, x in state.items()}, assign=True)
        return network.eval()

    def get_cached_network(self, device: torch.device, dtype: torch.dtype) -> PartNetwork:
        """Return a cached network, which the caller must not modify."""
        return _build_cached_network(self, device, dtype)


@lru_cache(NETWORK_CACHE_SIZE)
def _build_cached_network(
    weights: Weights, device: torch.device, dtype: torch.dtype
) -> PartNetwork:
    network = weights.build_network().requires_grad_(False).to(device, dtype)
    return network.to(memory_format=torch.channels_last)


def load_network(path: str | os.PathLike[str] | None = None) -> PartNetwork:
    return Weights.read(path).build_network()


def save_network(
    network: torch.nn.Module, path: str | os.PathLike[str], *, private: bool = False
) -> None:
    """Replace `path` atomically with the float16 weights and a checksum, or raise `GaitError`.

    With `private`, only the owner may read the file.
    """
    state = {name: value.half().contiguous() for name, value in network.state_dict().items()}
    _, checksum = _read_checksums(save(state))
    try:
        with write_atomically(path, private=private) as temporary:
            temporary.write_bytes(save(state, {CHECKSUM_KEY: checksum}))
    except OSError as error:
        raise GaitError(f"{path} cannot be written: {error.strerror or error}") from error


def _read_checksums(contents: bytes) -> tuple[str | None, str]:
    """Return the stored and the actual checksum of a valid safetensors file's tensor data."""
    data_offset = 8 + int.from_bytes(contents[:8], "little")
    metadata = json.loads(contents[8:data_offset]).get("__metadata__") or {}
    return metadata.get(CHECKSUM_KEY), f"{zlib.crc32(contents[data_offset:]):08x}"


class EmbeddingResult(NamedTuple):
    parts: Tensor  # (n, parts, D)
    strides: Tensor  # (n,), of `compute_log_stride`


def embed(samples: TemplateBatch, weights: Weights) -> EmbeddingResult:
    """Run the network on the samples that are not cached. The result is invariant to mirroring."""
    device, dtype, table = samples.device, samples.dtype, next(iter(samples.tables.values()))
    network, row_count = weights.get_cached_network(device, dtype), len(table.counts)
    cache, key = _EMBEDDING_CACHE.setdefault(table, {}), (weights.digest, device, dtype)
    if key not in cache:
        parts = torch.empty(row_count, PARTS, EMBEDDING_DIM, dtype=dtype, device=device)
        is_cached = torch.zeros(row_count, dtype=torch.bool, device="cpu")
        cache[key] = EmbeddingResult(parts, parts.new_empty(row_count)), is_cached
    results, is_cached = cache[key]
    indices = torch.arange(row_count, device="cpu") if samples.chosen is None else samples.chosen
    missing = (~is_cached[indices]).nonzero()[:, 0]
    for chunk in make_chunks(len(missing), CHANNEL_BYTES * network.width, device):
        maps = get_feature_maps(samples.take(missing[chunk]))
        rows = indices[missing[chunk]].to(device)
        results.parts[rows], results.strides[rows] = network(maps), compute_log_stride(maps)
    is_cached[indices] = True
    return EmbeddingResult(*(column[indices.to(device)] for column in results))
