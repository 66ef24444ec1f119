"""The definition of a benchmark job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch


def is_finite(result):
    return np.isfinite(result.cpu().numpy() if torch.is_tensor(result) else result).all()


@dataclass
class Job:
    """Callables without arguments. `ours` runs first, so a baseline may use its side effects.

    Attributes:
        tolerance: The maximum absolute difference from a baseline's result. None skips the
            comparison, for a baseline that computes something else.
        check: Returns whether the result of `ours` is correct, without a baseline.
        further: Additional baselines, by name.
    """

    title: str
    ours: Callable
    baseline: Callable | None = None
    baseline_name: str = ""
    tolerance: float | None = 0
    check: Callable[[Any], bool] = is_finite
    further: dict[str, Callable] = field(default_factory=dict)


class MeasuredResult(NamedTuple):
    """The result of a call that ran, and was measured, in another process."""

    result: Any
    seconds: float
    peak_bytes: int | None = None


class UnavailableError(Exception):
    """The job needs data or a program that is missing, so it is skipped."""


def make_rank1_check(subject_count):
    """Return a loose check of a rank-1 rate, which detects only a broken run."""
    return lambda rank1: rank1 >= min(0.5, 10 / subject_count)
