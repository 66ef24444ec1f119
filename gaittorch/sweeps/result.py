"""The result of a sweep, as tensors, records, files and tables."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.defaults import SUBSPACE_DIM
from gaittorch.errors import GaitError
from gaittorch.evaluation.tables import Table
from gaittorch.io.index import SkippedFile
from gaittorch.transforms.samples import format_size
from gaittorch.utils.files import check_writable, write_atomically, write_csv

RANKS = (1, 5)
AXES = ("scales", "subspace_dim", "n_subspaces")
COLUMNS = (*AXES, "repeat", "seed", "group", "condition", "probes", "rank1", "rank5")
DIM_COLUMNS = ("requested_subspace_dim", "min_subspace_dim")  # they follow `COLUMNS`


class SweptRates(NamedTuple):
    """A probe count and its float64 rates, `[scales, subspace_dim, n_subspaces, repeat]`."""

    probes: int
    rank1: Tensor
    rank5: Tensor

    @property
    def mean_rank1(self) -> Tensor:
        """Equation 18, whose weights make it the plain mean over the repeats."""
        return self.rank1.nanmean(3)

    @property
    def mean_rank5(self) -> Tensor:
        return self.rank5.nanmean(3)


@dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """The result of `sweep`. Rates are on the CPU, and the first four fields are their axes.

    Attributes:
        subspace_dim: The requested values of N.
        seeds: Repeat r has the base classifiers of `VIMGR(seed=seeds[r])`.
        effective_subspace_dim: `[scales, subspace_dim]` int64, the N that was used. It is half of
            the eigenvector count where that count does not exceed the requested N. Each gallery
            view has its own eigenvectors, and this is the largest N among the views.
        min_subspace_dim: Likewise, the smallest N among the views.
        overall: The rates of all probes, also available as `rank1` and `rank5`.
        conditions: The rates of each condition's probes.
        weighted: Equation 20, the mean over conditions, weighted by their subject counts.
        impostors: The number of probes whose subject is not enrolled. No rate includes them.
        protocol, skipped: The data set's split and its skipped files, from `sweep_folder`.
    """

    scales: list[tuple[float, ...]]
    subspace_dim: list[int]
    n_subspaces: list[int]
    seeds: list[int]
    effective_subspace_dim: Tensor
    min_subspace_dim: Tensor
    overall: SweptRates
    conditions: dict[Any, SweptRates]
    weighted: SweptRates
    impostors: int
    device: str
    settings: dict[str, Any]
    versions: dict[str, str]
    protocol: dict[str, Any] = field(default_factory=dict)
    skipped: list[SkippedFile] = field(default_factory=list)

    @property
    def rank1(self) -> Tensor:
        return self.overall.rank1

    @property
    def rank5(self) -> Tensor:
        return self.overall.rank5

    @property
    def reference(self) -> tuple[int, int]:
        """The indices that summaries use: of the N nearest the default, and of the largest L."""
        dim = min(self.subspace_dim, key=lambda dim: abs(dim - SUBSPACE_DIM))
        return self.subspace_dim.index(dim), self.n_subspaces.index(max(self.n_subspaces))

    def __repr__(self) -> str:
        return f"Sweep(shape={tuple(self.rank1.shape)}, probes={self.overall.probes})"

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a record per finished grid point and group, with the columns of the CSV file.

        `subspace_dim` is the N that was used.
        """
        groups = self._get_groups()
        rates = torch.stack([torch.stack([r.rank1, r.rank5], -1) for _, _, r in groups], -2)
        points = product(self._iter_points(), enumerate(self.seeds))
        finished = self.rank1.isfinite().flatten().tolist()
        for (point, run), is_done, pairs in zip(points, finished, rates.flatten(0, 3), strict=True):
            if is_done:
                for (*names, group), pair in zip(groups, pairs.tolist(), strict=True):
                    values = (*point[: len(AXES)], *run, *names, group.probes, *pair)
                    values += point[len(AXES) :]
                    yield dict(zip(COLUMNS + DIM_COLUMNS, values, strict=True))

    def averages(self) -> Iterator[dict[str, Any]]:
        """Yield records like `rows`, with the mean over the repeats (equation 18)."""
        repeats = self.rank1.isfinite().sum(3).flatten().tolist()
        for group, condition, rates in self._get_groups():
            points = self._iter_points()
            means = (mean.flatten().tolist() for mean in (rates.mean_rank1, rates.mean_rank5))
            for point, count, rank1, rank5 in zip(points, repeats, *means, strict=True):
                if count:
                    yield dict(zip(AXES + DIM_COLUMNS, point, strict=True)) | {
                        "repeats": count,
                        "group": group,
                        "condition": condition,
                        "rank1": rank1,
                        "rank5": rank5,
                    }

    def to_dict(self) -> dict[str, Any]:
        """Return all fields, `rows` and `averages` as JSON-serializable values."""
        return {name: getattr(self, name) for name in (*AXES, "seeds")} | {
            "effective_subspace_dim": self.effective_subspace_dim.tolist(),
            "complete": bool(self.rank1.isfinite().all()),
            "device": self.device,
            "settings": self.settings,
            "versions": self.versions,
            "protocol": self.protocol,
            "impostors": self.impostors,
            "skipped": [skip.to_dict() for skip in self.skipped],
            "averages": list(self.averages()),
            "rows": list(self.rows()),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` as `.csv` or `to_dict` as `.json`. The write is atomic."""
        check_result_file(path)
        if Path(path).suffix.lower() == ".csv":
            rows = (row | {"scales": describe_scales(row["scales"], " ")} for row in self.rows())
            write_csv(path, COLUMNS + DIM_COLUMNS, (row.values() for row in rows))
        else:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(
                    json.dumps(self.to_dict(), allow_nan=False), encoding="utf-8"
                )

    def describe_subspace_dim(self, scale_index: int, dim_index: int) -> str:
        """Format the N that was used, such as "16", "8 (requested 24)" or "8-16" across views."""
        requested = self.subspace_dim[dim_index]
        largest = int(self.effective_subspace_dim[scale_index, dim_index])
        smallest = int(self.min_subspace_dim[scale_index, dim_index])
        text = str(largest) if smallest == largest else f"{smallest}-{largest}"
        return text if largest == requested else f"{text} (requested {requested})"

    def describe_reference_dim(self) -> str:
        """Format the N that was used at `reference`, for each scale set if they differ."""
        texts = [self.describe_subspace_dim(i, self.reference[0]) for i in range(len(self.scales))]
        return texts[0] if len(set(texts)) == 1 else " / ".join(texts)

    def _iter_points(self) -> Iterator[tuple[Any, ...]]:
        """Yield the values of `AXES` and `DIM_COLUMNS` at each grid point, in the rates' order."""
        largest, smallest = self.effective_subspace_dim.tolist(), self.min_subspace_dim.tolist()
        axes = enumerate(self.scales), enumerate(self.subspace_dim), self.n_subspaces
        for (i, scales), (j, requested), size in product(*axes):
            yield scales, largest[i][j], size, requested, smallest[i][j]

    def _get_groups(self) -> list[tuple[str, str | None, SweptRates]]:
        groups: list[tuple[str, str | None, SweptRates]] = [("overall", None, self.overall)]
        if self.conditions:
            groups.append(("weighted", None, self.weighted))
        return groups + [("condition", str(name), r) for name, r in self.conditions.items()]


def describe_scales(scales: tuple[float, ...], separator: str = ",") -> str:
    return separator.join(f"{scale:g}" for scale in scales)


def check_result_file(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".csv", ".json"):
        raise GaitError(f"{path}: the output file's name must end in .csv or .json")
    check_writable(path)


def is_result_file(path: Path) -> bool:
    """Whether the file starts like one that `Sweep.save` writes."""
    prefixes = (",".join(COLUMNS).encode(), f'{{"{AXES[0]}": [['.encode())
    with path.open("rb") as file:
        return file.read(max(map(len, prefixes))).startswith(prefixes)


def describe_protocol(result: Sweep) -> dict[str, str]:
    """Return the labeled lines that describe the split of `sweep_folder`."""
    protocol = result.protocol
    excluded = f"; {result.impostors} of non-enrolled subjects excluded" * bool(result.impostors)
    return {
        "Layout": protocol["layout"],
        "Gallery": f"{protocol['gallery']} "
        f"({protocol['gallery_walks']} sequences of {protocol['people']} subjects)",
        "Probes": f"{protocol['probes']} ({result.overall.probes} sequences{excluded})",
    }


def make_sweep_tables(result: Sweep) -> Iterator[Table]:
    """Yield the rates at every grid point, then rank-1 by condition if there are several."""
    by_condition = len(result.conditions) > 1
    columns = {"Rank-1": result.rank1, "Rank-5": result.rank5}
    if by_condition:
        columns |= {"W-AvgI 1": result.weighted.rank1, "W-AvgI 5": result.weighted.rank5}
    sections = []
    for (i, scales), j in product(enumerate(result.scales), range(len(result.subspace_dim))):
        lines = [rates[i, j] for rates in columns.values()]
        rows = [(str(size), [x[k] for x in lines]) for k, size in enumerate(result.n_subspaces)]
        if len(rows) > 1:
            rows.append(("mean", [line.mean(0) for line in lines]))
        name, dim = describe_scales(scales), result.describe_subspace_dim(i, j)
        sections.append([[name, dim, size, *map(_format_rate, cells)] for size, cells in rows])
    yield Table(
        f"vimgr at {format_size(result.settings['size'])} on {result.device}, by scales: "
        f"the mean (and standard deviation) of {len(result.seeds)} repeats, in percent",
        ["N", "L", *columns],
        sections if len(result.n_subspaces) > 1 else [[row for (row,) in sections]],
    )
    if by_condition:
        j, k = result.reference
        yield Table(
            f"Rank-1 by condition and scales, at N={result.describe_reference_dim()} and "
            f"L={result.n_subspaces[k]}",
            ["Probes", *map(describe_scales, result.scales)],
            [
                [
                    [str(name), str(rates.probes), *map(_format_rate, rates.rank1[:, j, k])]
                    for name, rates in result.conditions.items()
                ]
            ],
        )


def _format_rate(repeats: Tensor) -> str:
    deviation = f" ({100 * repeats.std():.1f})" if len(repeats) > 1 else ""
    return f"{100 * repeats.mean():.1f}{deviation}"
