"""Templates: the GEIs and encoder features that are kept of each sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.backends import allocate_tensor
from gaittorch.ops.segments import Groups, Ragged, make_chunks
from gaittorch.transforms.quality import Quality
from gaittorch.transforms.samples import format_size

# A sample's GEIs have one of these keys. An 8-bit GEI stays in 8 bits, at a quarter of the size.
FLOAT_GEIS, BYTE_GEIS = GEI_NAMES = "geis", "geis8"
WHITE = 255
MIRRORED_SUFFIX = "_mirrored"  # marks a feature of the sample's mirror image


@dataclass(frozen=True)
class Template:
    """The features of one sample. A model accepts it wherever it accepts the sample.

    Attributes:
        name: Its name in messages.
        tensors: Its GEIs and the encoder's features, by name. Each is `(rows, ...)`.
        quality: Whether it is good enough for enrollment or identification.
    """

    name: str
    tensors: Mapping[str, Tensor]
    quality: Quality

    @property
    def geis(self) -> Tensor:
        """`(cycles, H, W)`, with white at 1."""
        tensors = self.tensors
        return tensors[FLOAT_GEIS] if FLOAT_GEIS in tensors else tensors[BYTE_GEIS] / WHITE

    @property
    def size(self) -> tuple[int, int]:
        return _get_size(self.tensors[FLOAT_GEIS if FLOAT_GEIS in self.tensors else BYTE_GEIS])

    def map_tensors(self, convert: Callable[[Any], Any]) -> Template:
        """Return a template with `convert` applied to each tensor."""
        tensors = {name: convert(tensor) for name, tensor in self.tensors.items()}
        return Template(self.name, tensors, self.quality)


@dataclass(frozen=True, eq=False)
class TemplateBatch:
    """A matcher's input: the templates of `count` samples.

    `batch[name]` is a feature's rows for all samples, concatenated, and `geis` is the same for the
    GEIs. Both are on `device` and, if they are floats, of `dtype`. Selecting and mirroring are
    lazy, so `in_parts` can process a large gallery in bounded memory.

    Attributes:
        tables: Each feature's rows, on any device.
        chosen: The indices of the batch's samples in `tables`, on the CPU; None for all.
        reflected: A `(count,)` mask of the mirrored samples, on the CPU; None if there are none.
    """

    tables: Mapping[str, Ragged]
    device: torch.device
    dtype: torch.dtype
    chosen: Tensor | None = None
    reflected: Tensor | None = None

    @staticmethod
    def from_geis(geis: Tensor) -> TemplateBatch:
        """Build a batch with one sample for each float GEI of `(B, H, W)`."""
        return TemplateBatch({FLOAT_GEIS: Ragged.from_rows(geis)}, geis.device, geis.dtype)

    @staticmethod
    def from_templates(
        templates: Sequence[Template],
        names: Sequence[str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> TemplateBatch:
        """Copy the templates' GEIs, and the features in `names`, into a batch."""
        tables = {}
        for name in (*GEI_NAMES, *names):
            items = [template.tensors.get(name) for template in templates]
            if present := [rows for rows in items if rows is not None]:
                _check_row_shapes(name, present)
                if present[0].is_floating_point():
                    items = [None if rows is None else rows.to(dtype) for rows in items]
                tables[name] = Ragged.from_items(items, device)
        return TemplateBatch(tables, device, dtype)

    @staticmethod
    def concatenate(batches: list[TemplateBatch]) -> TemplateBatch:
        """Concatenate batches. The list is emptied, so that memory is freed during the copy."""
        device, dtype = batches[0].device, batches[0].dtype
        sources = [(dict(batch.compact().tables), batch.count) for batch in batches]
        batches.clear()
        joined = {}
        for name in dict.fromkeys(name for tables, _ in sources for name in tables):
            _check_row_shapes(
                name, [tables[name].values for tables, _ in sources if name in tables]
            )
            parts = [x.pop(name) if name in x else _make_empty_table(count) for x, count in sources]
            joined[name] = Ragged.join(parts)
        return TemplateBatch(joined, device, dtype)

    @property
    def count(self) -> int:
        return len(self._gei_table.counts if self.chosen is None else self.chosen)

    @property
    def size(self) -> tuple[int, int]:
        """The GEIs' height and width."""
        return _get_size(self._gei_table.values)

    @cached_property
    def geis(self) -> Tensor:
        """`(cycles, H, W)`, with white at 1. A precomputed GEI counts as one cycle."""
        if BYTE_GEIS not in self.tables:
            return self[FLOAT_GEIS]
        scaled = self[BYTE_GEIS].to(self.dtype).div_(WHITE)
        if FLOAT_GEIS not in self.tables:
            return scaled
        order = torch.cat([self.owner_of(name) for name in GEI_NAMES]).argsort(stable=True)
        return torch.cat([self[FLOAT_GEIS], scaled])[order]

    @cached_property
    def cycles(self) -> Tensor:
        """Each sample's number of rows in `geis`, `(count,)`, on the CPU."""
        return self.rows_of(FLOAT_GEIS) + self.rows_of(BYTE_GEIS)

    @cached_property
    def owner(self) -> Tensor:
        """The sample index of each row of `geis`, in ascending order."""
        return torch.repeat_interleave(self.cycles).to(self.device)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tables:
            raise GaitError(f"the templates have no '{name}', only {', '.join(self.tables)}")
        rows = self._load_rows(name)
        if self.reflected is None:
            return rows
        mirrored = (
            self._load_rows(name + MIRRORED_SUFFIX)
            if name + MIRRORED_SUFFIX in self.tables
            else None
        )
        is_mirrored = self.reflected.repeat_interleave(self.rows_of(name)).to(self.device)
        is_mirrored = is_mirrored.view(-1, *[1] * (rows.ndim - 1))
        return torch.where(is_mirrored, rows.flip(-1) if mirrored is None else mirrored, rows)

    def rows_of(self, name: str) -> Tensor:
        """Return each sample's number of rows of a feature, `(count,)`, on the CPU."""
        if name not in self.tables:
            return _make_empty_table(self.count).counts
        counts = self.tables[name].counts
        return counts if self.chosen is None else counts[self.chosen]

    def owner_of(self, name: str) -> Tensor:
        """Return the sample index of each row of a feature, in ascending order."""
        return torch.repeat_interleave(self.rows_of(name)).to(self.device)

    def split(self, name: str) -> Sequence[Tensor]:
        """Return each sample's rows of a feature."""
        return self[name].split(self.rows_of(name).tolist())

    def sample_means(self, values: Tensor) -> Tensor:
        """Average `(cycles, ...)`, such as `geis`, over each sample's cycles."""
        return values if len(values) == self.count else Groups(self.owner, self.count).mean(values)

    def take(self, index: Tensor) -> TemplateBatch:
        """Select the samples at these indices, in that order."""
        index = index.cpu()
        if torch.equal(index, torch.arange(self.count, device="cpu")):
            return self
        reflected = None if self.reflected is None else self.reflected[index]
        chosen = index if self.chosen is None else self.chosen[index]
        return replace(self, chosen=chosen, reflected=None).mirror(reflected)

    def mirror(self, mask: Tensor | None) -> TemplateBatch:
        """Mirror the samples where the `(count,)` mask is true."""
        if mask is None or not (mask := mask.cpu()).any():
            return self
        return replace(self, reflected=mask if self.reflected is None else mask ^ self.reflected)

    def iter_chunks(self) -> Iterator[TemplateBatch]:
        """Yield consecutive sub-batches that each fit a memory chunk."""
        height, width = self.size
        sample_bytes = 4 * height * width * int(self.cycles.sum()) // self.count
        indices = torch.arange(self.count, device="cpu")
        uncached = replace(self)  # with a single chunk, `self` would cache its float GEIs
        chunks = make_chunks(self.count, sample_bytes, self.device)
        return (uncached.take(indices[chunk]) for chunk in chunks)

    def in_parts(
        self, function: Callable[[TemplateBatch], Tensor], *, by_cycle: bool = False
    ) -> Tensor:
        """Apply `function` to each memory chunk of samples, and concatenate the results.

        It must return one row per sample, or with `by_cycle` one row per GEI.
        """
        offset, row_count = 0, int(self.cycles.sum()) if by_cycle else self.count
        for rows in map(function, self.iter_chunks()):
            if len(rows) == row_count:
                return rows
            if offset == 0:
                # Small results kept between the chunks' large blocks would fragment the heap.
                output = allocate_tensor((row_count, *rows.shape[1:]), rows)
            output[offset : offset + len(rows)] = rows
            offset += len(rows)
        return output

    def compact(self) -> TemplateBatch:
        """Return a batch whose tables hold only the selected samples."""
        if self.chosen is None:
            return self
        tables = {name: table.take(self.chosen) for name, table in self.tables.items()}
        nonempty = {name: table for name, table in tables.items() if len(table.values)}
        return replace(self, tables=nonempty, chosen=None)

    @property
    def _gei_table(self) -> Ragged:
        return self.tables.get(FLOAT_GEIS) or self.tables[BYTE_GEIS]

    def _load_rows(self, name: str) -> Tensor:
        table = self.tables[name]
        rows = table.values if self.chosen is None else table.get_values(self.chosen)
        return rows.to(self.device, self.dtype if rows.is_floating_point() else None)


def _get_size(images: Tensor) -> tuple[int, int]:
    return images.shape[1], images.shape[2]


def _make_empty_table(count: int) -> Ragged:
    return Ragged(torch.empty(0, device="cpu"), torch.zeros(count, dtype=torch.long, device="cpu"))


def _check_row_shapes(name: str, tensors: Sequence[Tensor]) -> None:
    if len(shapes := {rows.shape[1:] for rows in tensors}) > 1:
        description = " and ".join(sorted(map(format_size, shapes))[:2])
        raise GaitError(f"the samples' '{name}' must have one shape, but some are {description}")
