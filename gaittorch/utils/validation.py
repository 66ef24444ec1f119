"""Validate numeric arguments. Both limits are inclusive."""

from numbers import Integral, Real

from gaittorch.errors import GaitError


def check_integer(name: str, value: int, low: int, high: int = 2**32 - 1) -> int:
    if not (isinstance(value, Integral) and low <= value <= high):
        raise GaitError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def check_range(name: str, value: float, low: float, high: float) -> float:
    if not (isinstance(value, Real) and low <= value <= high):
        raise GaitError(f"{name} must be from {low:g} to {high:g}, not {value!r}")
    return float(value)
