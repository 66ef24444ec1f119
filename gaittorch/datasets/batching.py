"""Sample the sequences of a batch, and pad them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Sampler

from gaittorch.errors import GaitError
from gaittorch.transforms.samples import format_size
from gaittorch.utils.labels import encode_labels
from gaittorch.utils.validation import check_integer


class Batch(NamedTuple):
    """The output of `collate`."""

    walks: Tensor  # (B, T, H, W), padded with blank frames
    lengths: Tensor  # (B,)
    labels: Tensor  # (B,)


def collate(items: Sequence[tuple[Tensor, int]]) -> Batch:
    """Pad sequences of any lengths into one batch, as a `DataLoader`'s `collate_fn`.

    Args:
        items: Pairs of frames `(T, H, W)` and an integer label.

    Returns:
        The frames `(B, T, H, W)`, padded with zeros, the lengths `(B,)` and the labels `(B,)`.

    Raises:
        GaitError: If the frame sizes differ.

    Examples:
        >>> batch = collate([(torch.ones(2, 8, 8), 0), (torch.ones(5, 8, 8), 1)])
        >>> batch.walks.shape, batch.lengths.tolist()
        (torch.Size([2, 5, 8, 8]), [2, 5])
    """
    sequences, labels = zip(*items, strict=True)
    sizes = sorted({frames.shape[1:] for frames in sequences})
    if len(sizes) > 1:
        raise GaitError(
            f"frames of {format_size(sizes[0])} and {format_size(sizes[-1])} cannot share a "
            "batch; set the dataset's size"
        )
    lengths = torch.tensor([len(frames) for frames in sequences], device="cpu")
    padded = pad_sequence(list(sequences), batch_first=True)
    return Batch(padded, lengths, torch.tensor(labels, device="cpu"))


class IdentitySampler(Sampler[list[int]]):
    """A `batch_sampler` of P different subjects with K sequences each, as triplet losses need.

    A sequence repeats in a batch only if its subject has fewer than K. Each epoch is sampled anew.

    Args:
        labels: Each item's subject, such as a dataset's `targets`.
        people: P.
        walks: K.
        batches: The number per epoch. None means enough to hold as many items as `labels` has.
        seed: The random seed. Give each process of a distributed run its own.

    Raises:
        GaitError: If `people` exceeds the number of subjects, or a count is below 1.

    Examples:
        >>> [len(batch) for batch in IdentitySampler("aabbccdd", people=2, walks=2)]
        [4, 4]
    """

    def __init__(
        self,
        labels: Iterable[Hashable],
        people: int,
        walks: int,
        *,
        batches: int | None = None,
        seed: int = 0,
    ) -> None:
        names, codes = encode_labels(labels, "labels", torch.device("cpu"))
        self.people = check_integer("people", people, 1, len(names))
        self.walks = check_integer("walks", walks, 1)
        epoch_batch_count = math.ceil(len(codes) / (people * walks))
        self.batches = (
            epoch_batch_count if batches is None else check_integer("batches", batches, 1)
        )
        self.generator = torch.Generator().manual_seed(check_integer("seed", seed, 0))
        self._sorted_indices = codes.argsort(stable=True)
        self._counts = codes.bincount()
        self._starts = self._counts.cumsum(0) - self._counts

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.batches):
            yield self._sample_batch()

    def _sample_batch(self) -> list[int]:
        with torch.device("cpu"):
            subjects = torch.randperm(len(self._counts), generator=self.generator)[: self.people]
            counts = self._counts[subjects, None]
            keys = torch.rand(self.people, int(counts.max()), generator=self.generator)
            permutations = (keys + (torch.arange(keys.shape[1]) >= counts)).argsort(stable=True)
            offsets = permutations.gather(1, torch.arange(self.walks) % counts)
        return self._sorted_indices[self._starts[subjects, None] + offsets].flatten().tolist()
