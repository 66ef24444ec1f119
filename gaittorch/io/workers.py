"""Map a function over items in `DataLoader` workers. Threads gain little, because of the GIL."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gaittorch.errors import GaitError
from gaittorch.utils.validation import check_integer

MAX_WORKERS = 256
MAX_DEFAULT_WORKERS = 8  # each holds a chunk of decoded sequences
MIN_ITEMS_PER_WORKER = 8  # fewer do not justify starting a worker
MAX_BATCH_SIZE = 16
EXIT_TIMEOUT = 0.5  # seconds, for a loader's workers and threads


def get_default_worker_count() -> int:
    """Return one worker per torch thread, for a program that owns its process."""
    thread_count = torch.get_num_threads()
    return (
        min(thread_count, MAX_DEFAULT_WORKERS)
        if thread_count > 1 and sys.platform == "linux"
        else 0
    )


def limit_worker_count(workers: int, item_count: int) -> int:
    """Validate `workers`, and reduce it to the number that `item_count` items keep busy."""
    return min(
        check_integer("workers", workers, 0, MAX_WORKERS), item_count // MIN_ITEMS_PER_WORKER
    )


def select_start_method() -> str:
    """Return "fork", which needs no new import of torch, unless the child could deadlock.

    A forked child inherits the locks of CUDA, of a process group and of other threads in whatever
    state they are. The idle OpenMP pool is harmless, since a worker computes on one thread.
    """
    if sys.platform != "linux":
        return "spawn"
    has_process_group = dist.is_available() and dist.is_initialized()
    is_unsafe = torch.cuda.is_initialized() or has_process_group or threading.active_count() > 1
    return "forkserver" if is_unsafe else "fork"


def start_loader(dataset: Any, worker_count: int, **options: Any) -> Iterator[Any]:
    """Return an iterator over `DataLoader(dataset, **options)`, whose workers start safely.

    The caller's script needs no `__main__` guard. If workers cannot be forked, and the dataset or
    an option cannot be pickled without that script, the loader runs in this process instead.
    """
    start_method = select_start_method()
    options.setdefault("generator", torch.Generator())  # leaves the global generator unchanged
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than CPUs
        if torch.get_default_device().type != "cpu":  # the loader draws its seed on that device
            stack.enter_context(torch.device("cpu"))
        if worker_count and start_method != "fork":
            stack.enter_context(_hide_main_module())
            try:
                pickle.dumps((dataset, options.get("collate_fn")))
            except pickle.PicklingError, AttributeError, TypeError:
                worker_count = 0
        if worker_count:
            if start_method == "forkserver":  # the server imports torch once for all workers
                multiprocessing.set_forkserver_preload(["gaittorch.io.loader"])
            options |= {"multiprocessing_context": start_method, "worker_init_fn": _init_worker}
        return iter(DataLoader(dataset, num_workers=worker_count, **options))


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Prevent `multiprocessing` from running the caller's script again in each new process."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _init_worker(_: int) -> None:
    gc.freeze()  # a collection would copy every inherited page
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """`DataLoader`'s own watchdog cannot end a worker whose result is blocked in a full pipe."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def map_in_workers[T, R](
    function: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T], worker_count: int
) -> Iterator[R]:
    """Yield the results of `function` on consecutive batches of `items`, in order.

    Its warnings and errors are raised here, at their position among the results. At most two
    batches per worker are prefetched. `function` must not use CUDA.
    """
    if worker_count == 0:
        yield from function(items)
        return
    batch_size = max(1, min(MAX_BATCH_SIZE, len(items) // (MIN_ITEMS_PER_WORKER * worker_count)))
    earlier_threads = threading.enumerate()
    task = _BatchTask(function, items)
    loader = start_loader(range(len(items)), worker_count, batch_size=batch_size, collate_fn=task)
    queue_threads = set(threading.enumerate()).difference(earlier_threads)
    try:
        for message in loader:
            for result, error, caught_warnings in pickle.loads(message):
                for warning in caught_warnings:
                    warnings.warn(warning, stacklevel=2)
                if error is not None:
                    raise error
                yield result
    except RuntimeError as error:
        if description := describe_worker_failure(error):
            traceback.clear_frames(error.__traceback__)  # they refer to the loader
            raise GaitError(description) from None
        raise
    finally:
        # Deleting the loader stops its workers, but waits five seconds for each one that is busy.
        timer = threading.Timer(
            EXIT_TIMEOUT, _terminate_processes, [getattr(loader, "_workers", [])]
        )
        timer.start()
        del loader
        timer.cancel()
        for thread in (timer, *queue_threads):  # while they run, the next call cannot fork
            thread.join(EXIT_TIMEOUT)


class _BatchTask[T, R]:
    """Runs a function on the items at some indices, and is sent to a worker by value.

    `multiprocessing` would pass a file descriptor for each tensor, of which a fork server accepts
    only about 250.
    """

    def __init__(self, function: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> None:
        self.function, self.items = function, items

    def __call__(self, indices: Sequence[int]) -> bytes:
        return _run_batch(self.function, [self.items[index] for index in indices])

    def __getstate__(self) -> bytes:
        return pickle.dumps((self.function, self.items))

    def __setstate__(self, state: bytes) -> None:
        self.function, self.items = pickle.loads(state)


def _terminate_processes(processes: Iterable[multiprocessing.Process]) -> None:
    for process in processes:
        process.terminate()


def describe_worker_failure(error: RuntimeError) -> str | None:
    """Return a one-line message if `error` reports a worker's death, and otherwise None.

    torch raises that error from a SIGCHLD handler, so it can surface anywhere in the main thread.
    """
    if not str(error).startswith("DataLoader worker"):
        return None
    cause = str(error).partition(". ")[0].strip(". ")
    return f"{cause}; if memory ran out, use fewer workers"


def _run_batch[T, R](function: Callable[[Sequence[T]], Iterable[R]], batch: Sequence[T]) -> bytes:
    """Return pickled `(result, error, preceding warnings)` tuples, which end at the first error.

    `DataLoader` would reduce an error to text, and put tensors in shared memory, which is often
    small in containers.
    """
    entries: list[tuple[R | None, Exception | None, list[Any]]] = []
    with warnings.catch_warnings(record=True, action="always") as records:
        assert records is not None
        try:
            for result in function(batch):
                entries.append((result, None, [record.message for record in records]))
                records.clear()
        except Exception as error:
            if not isinstance(error, GaitError | OSError):
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
            entries.append((None, error, [record.message for record in records]))
    return pickle.dumps(entries, pickle.HIGHEST_PROTOCOL)
