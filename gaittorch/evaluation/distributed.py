"""Divide a job among the processes that `torchrun` starts."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.backends import Device, resolve_device


class Team:
    """The processes of `torch.distributed`'s default group.

    `gather` and `sum` are collectives: every process must call them, in the same order.

    Args:
        alone: Whether to ignore the process group and use this process only.
    """

    def __init__(self, *, alone: bool = False) -> None:
        # The group is not stored: one that outlives its teardown aborts the process at exit.
        self._alone = alone
        self.rank = 0 if alone else dist.get_rank()
        self.size = 1 if alone else dist.get_world_size()
        self.is_main_process = self.rank == 0  # only the main process prints and writes results

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's shard. It is strided, since adjacent items have similar costs."""
        return items[self.rank :: self.size]

    def gather[T](self, value: T) -> list[T]:
        """Return each process's `value`, by rank. It is pickled, so tensors must be on the CPU."""
        values: list[Any] = [value] * self.size
        if not self._alone:
            with _translate_communication_errors():
                dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the processes, in place."""
        if not self._alone:
            with _translate_communication_errors():
                dist.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = Team(alone=True)


@contextmanager
def init_distributed(device: Device = None) -> Iterator[Team]:
    """Initialize the process group under `torchrun`; otherwise yield a single-process team.

    "cuda" then means the GPU with index `LOCAL_RANK`. A process group that is already initialized
    belongs to the caller, and is not used.
    """
    if not dist.is_available() or not dist.is_torchelastic_launched() or dist.is_initialized():
        yield SINGLE_PROCESS
        return
    requested = resolve_device(device)
    if requested.type == "cuda":
        local_device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        if requested.index not in (None, local_device.index):
            raise GaitError(
                f"under torchrun each process has its own GPU, so device must be 'cuda', "
                f"not '{requested}'"
            )
        torch.cuda.set_device(local_device)
    with _translate_communication_errors():
        dist.init_process_group("cpu:gloo,cuda:nccl" if requested.type == "cuda" else "gloo")
    # If a process dies, torchrun terminates the others. Unwinding deletes their temporary files.
    previous_handler = signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    try:
        yield Team()
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        dist.destroy_process_group()


@contextmanager
def _translate_communication_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise GaitError(f"another process has stopped or cannot be reached ({cause})") from error
