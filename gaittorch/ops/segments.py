"""Subsets of a tensor's rows: memory-bounded chunks, groups, spans and ragged tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.backends import allocate_tensor, get_chunk_bytes


def make_chunks(
    count: int, item_bytes: int, device: torch.device, *, at_least: int = 1
) -> list[slice]:
    """Return slices that cover `count` items, each of which needs `item_bytes` of memory."""
    step = max(at_least, get_chunk_bytes(device) // max(1, item_bytes))
    step = 1 << (step.bit_length() - 1)  # a power of two divides evenly among threads
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def arange_like(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def reduce_groups(values: Tensor, group_indices: Tensor, count: int, reduction: str) -> Tensor:
    """Return the "amin", "amax" or "sum" of each group of integers, and 0 for an empty group."""
    output = values.new_zeros(count)
    return output.scatter_reduce_(0, group_indices, values, reduction, include_self=False)


def reduce_by_subject(
    compare: Callable[[Tensor], Tensor],
    probes: Tensor,
    subject_indices: Tensor,
    subject_count: int,
    reduction: Literal["amin", "amax"],
) -> Tensor:
    """Return each subject's best value, `(P, subject_count)`; infinite if it has no sample.

    `compare` maps a chunk of `probes` to `(rows, G)` values against the gallery samples, whose
    subjects are `subject_indices`.
    """
    initial = torch.inf if reduction == "amin" else -torch.inf
    best = probes.new_full((len(probes), subject_count), initial)
    for chunk in make_chunks(len(probes), 8 * len(subject_indices), probes.device):
        values = compare(probes[chunk])
        best[chunk].scatter_reduce_(1, subject_indices.expand_as(values), values, reduction)
    return best


class Groups:
    """A partition of rows, given each row's group index in `range(count)`."""

    def __init__(self, group_indices: Tensor, count: int) -> None:
        sorted_groups, self._order = group_indices.sort(stable=True)
        self._group_range = torch.arange(count + 1, device=group_indices.device)
        self._offsets = torch.searchsorted(sorted_groups, self._group_range)
        self.sizes = self._offsets.diff()

    def mean(self, rows: Tensor) -> Tensor:
        """Map `(n, ...)` to `(count, ...)`. Unlike `index_add_`, it is deterministic on CUDA."""
        means = F.embedding_bag(
            self._order, rows.reshape(len(rows), -1), self._offsets, include_last_offset=True
        )
        return means.view(-1, *rows.shape[1:])

    def iter_contrasts(self, rows: Tensor, means: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of rows and origins whose differences have the within-group scatter.

        A group of k rows has k - 1 degrees of freedom, so a Householder reflection eliminates its
        first row. No group may be empty.
        """
        first_rows = rows.index_select(0, self._order[self._offsets[:-1]])
        root_sizes = self.sizes.to(rows.dtype).sqrt().view(-1, *[1] * (rows.ndim - 1))
        origins = first_rows.lerp_(means, root_sizes / (1 + root_sizes))
        # In sorted order, the i-th remaining row follows the first rows of groups 0 to its own.
        # Unlike `nonzero`, this does not synchronize the device.
        ordinals = torch.arange(1, len(rows) - len(origins) + 1, device=rows.device)
        groups = torch.searchsorted((self._offsets - self._group_range)[1:], ordinals)
        indices = self._order[ordinals + groups]
        for chunk in make_chunks(len(indices), 4 * rows[0].nbytes, rows.device):
            yield rows.index_select(0, indices[chunk]), origins.index_select(0, groups[chunk])


class Spans:
    """n ranges of a tensor's rows. They may overlap, leave gaps or be empty.

    Args:
        starts, lengths: `(n,)` int64.
        sizes: `lengths` on the host. Passing it avoids a device synchronization.

    Attributes:
        places: The offsets `arange(max_length)` within a span.
    """

    def __init__(self, starts: Tensor, lengths: Tensor, sizes: Sequence[int] | None = None) -> None:
        self.starts, self.lengths = starts, lengths
        self.sizes: Sequence[int] = lengths.tolist() if sizes is None else sizes
        self.offsets = torch.arange(max([1, *self.sizes]), device=starts.device)

    @staticmethod
    def from_lengths(sizes: Sequence[int], device: torch.device) -> Spans:
        """Return consecutive spans that start at row 0."""
        lengths = torch.tensor(sizes, device=device)
        return Spans(lengths.cumsum(0) - lengths, lengths, sizes)

    @staticmethod
    def from_tensor(rows: Tensor) -> Spans:
        """Return one span that covers `rows`."""
        return Spans.from_lengths([len(rows)], rows.device)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def mask(self) -> Tensor:
        """The mask `(n, max_length)` that is false in the padding."""
        return self.offsets < self.lengths[:, None]

    @cached_property
    def row_indices(self) -> Tensor:
        """The row indices `(n, max_length)`, padded with each span's start."""
        return self.starts[:, None] + self.offsets * self.mask

    def pad(self, values: Tensor) -> Tensor:
        """Gather `(rows, ...)` into zero-padded `(n, max_length, ...)`."""
        gathered = values.index_select(0, self.row_indices.view(-1)).unflatten(
            0, self.row_indices.shape
        )
        return gathered.masked_fill_(~self.mask[(..., *[None] * (values.ndim - 1))], 0)

    def to_padded_layout(self) -> Spans:
        """Return the same spans as ranges of `padded(values).flatten(0, 1)`."""
        starts = torch.arange(len(self), device=self.starts.device) * len(self.offsets)
        return Spans(starts, self.lengths, self.sizes)

    def repeat_per_row(self, values: Tensor) -> Tensor:
        """Repeat each entry of `(n, ...)` once per row of its span."""
        return values.repeat_interleave(self.lengths, 0, output_size=sum(self.sizes))

    def sum_weighted(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return deterministic weighted sums `(n, k, ...)` of `(rows, ...)`, without a copy.

        `weights` is `(n, k, max_length)`, and must be 0 in the padding.
        """
        rows = self.row_indices[:, None].expand_as(weights).flatten(0, 1)
        sums = F.embedding_bag(
            rows, values.flatten(1), mode="sum", per_sample_weights=weights.flatten(0, 1)
        )
        return sums.view(*weights.shape[:2], *values.shape[1:])

    def trim(self, mask: Tensor) -> Spans:
        """Shrink each span to its first and last true entries in the `(n, max_length)` mask."""
        first = mask.byte().argmax(1)
        return Spans(self.starts + first, ((self.offsets + 1) * mask).amax(1) - first)

    def split(self, values: Tensor) -> list[Tensor]:
        """Return a view of each span's rows."""
        starts = self.starts.tolist()
        return [values[start:][:size] for start, size in zip(starts, self.sizes, strict=True)]


class Ragged:
    """The concatenated rows of n items. An item may have no rows.

    Args:
        values: `(rows, ...)`, on any device.
        counts: `(n,)` int64, on the CPU, so that indexing never synchronizes a device.
    """

    def __init__(self, values: Tensor, counts: Tensor) -> None:
        self.values, self.counts = values, counts

    @staticmethod
    def from_items(items: Sequence[Tensor | None], device: torch.device) -> Ragged:
        """Copy the items to `device`. None means no rows, and at least one must be a tensor."""
        counts = [0 if rows is None else len(rows) for rows in items]
        tensors = [rows for rows in items if rows is not None]
        # Each transfer to a GPU synchronizes it, so concatenate first where possible.
        if len({rows.device for rows in tensors}) > 1:
            tensors = [rows.to(device) for rows in tensors]
        values = allocate_tensor((sum(counts), *tensors[0].shape[1:]), tensors[0])
        return Ragged(torch.cat(tensors, out=values).to(device), torch.tensor(counts, device="cpu"))

    @staticmethod
    def from_rows(values: Tensor) -> Ragged:
        """Make each row an item."""
        return Ragged(values, torch.ones(len(values), dtype=torch.long, device="cpu"))

    @staticmethod
    def join(parts: list[Ragged]) -> Ragged:
        """Concatenate `parts`. The list is emptied, so that each is freed once it is copied."""
        counts = torch.cat([part.counts for part in parts])
        tensors = [part.values for part in parts if len(part.values)]
        parts.clear()
        if len(tensors) == 1:
            return Ragged(tensors[0], counts)
        end = sum(map(len, tensors))
        values = allocate_tensor((end, *tensors[0].shape[1:]), tensors[0])
        while tensors:
            tensor = tensors.pop()
            values[end - len(tensor) : end] = tensor.detach()
            end -= len(tensor)
        return Ragged(values, counts)

    @cached_property
    def _starts(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts

    def get_values(self, index: Tensor) -> Tensor:
        """Return `take(index).values`, as a view if `index` is consecutive."""
        if len(index) == 0 or not (index.diff() == 1).all():
            return self.take(index).values
        first, last = index[0], index[-1]
        return self.values[self._starts[first] : self._starts[last] + self.counts[last]]

    def take(self, index: Tensor) -> Ragged:
        """Copy the items at `index`, a CPU tensor."""
        counts = self.counts[index]
        shifts = (self._starts[index] - counts.cumsum(0) + counts).repeat_interleave(counts)
        rows = shifts.add_(torch.arange(len(shifts), device="cpu")).to(self.values.device)
        values = allocate_tensor((len(rows), *self.values.shape[1:]), self.values)
        return Ragged(torch.index_select(self.values, 0, rows, out=values), counts)
