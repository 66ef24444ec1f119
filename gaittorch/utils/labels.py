"""Encode subject and view labels as integer tensors."""

import re
import reprlib
from collections.abc import Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaittorch.errors import GaitError


class ClassList(list[Any]):
    """A list of labels, with the two array members that scikit-learn requires of `classes_`."""

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def tolist(self) -> list[Any]:
        return list(self)


class EncodedLabels(NamedTuple):
    """The label of sample `i` is `names[codes[i]]`. `names` is sorted and has no duplicates."""

    names: list[Any]
    codes: Tensor

    def take(self, index: Tensor) -> EncodedLabels:
        """Return the samples at `index`, without the names that none of them has."""
        used_codes, codes = self.codes[index].unique(return_inverse=True)
        return EncodedLabels(ClassList(self.names[code] for code in used_codes.tolist()), codes)

    def concatenate(self, other: EncodedLabels) -> EncodedLabels:
        """Concatenate the samples, and merge the names."""
        names, new_codes = encode_labels([*self.names, *other.names], "labels", self.codes.device)
        old_codes = torch.cat([self.codes, len(self.names) + other.codes])
        return EncodedLabels(names, new_codes[old_codes])


def encode_labels(
    values: Iterable[Hashable], parameter_name: str, device: torch.device
) -> EncodedLabels:
    """Encode `values`. Numbers sort before other labels, and the input order has no effect."""
    labels = to_label_list(values, parameter_name)
    names = sorted(set(labels), key=lambda x: (0, x) if isinstance(x, Real) else (1, str(x)))
    code_by_name = {name: code for code, name in enumerate(names)}
    codes = [code_by_name[label] for label in labels]
    return EncodedLabels(ClassList(names), torch.tensor(codes, dtype=torch.long, device=device))


def to_label_list(values: Iterable[Hashable], parameter_name: str) -> list[Any]:
    """Return `values` as a list. Raise `GaitError` for an unhashable or NaN label."""
    items: Iterable[Any] = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    # Tensors hash by identity, so two equal ones would count as two subjects.
    labels = [item.tolist() if isinstance(item, Tensor) else item for item in items]
    for index, label in enumerate(labels):
        if not (isinstance(label, Hashable) and label == label):
            raise GaitError(
                f"{parameter_name} must be one name or number for each sample, and not NaN; "
                f"found {reprlib.repr(label)} at index {index}"
            )
    return labels


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that sorts `2.png` before `10.png`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
