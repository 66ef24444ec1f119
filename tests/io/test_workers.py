import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from functools import partial

import pytest
import torch

from gaittorch import GaitError, GaitWarning
from gaittorch.io.workers import get_default_worker_count, map_in_workers, select_start_method

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")


def square(number):
    if number == 20:
        warnings.warn(GaitWarning("twenty", kind="round"), stacklevel=1)
    if number == 30:
        raise GaitError("thirty")
    return number**2, os.getpid()


def test_results_warnings_and_errors_keep_their_order():
    state, results = torch.get_rng_state(), map_in_workers(partial(map, square), range(40), 2)
    outputs = [next(results) for _ in range(20)]
    with pytest.warns(GaitWarning, match="^twenty$") as caught:
        outputs += [next(results) for _ in range(10)]
    assert caught[0].message.kind == "round"
    with pytest.raises(GaitError, match=r"^thirty$"):
        next(results)
    squares, processes = zip(*outputs, strict=True)
    assert list(squares) == [number**2 for number in range(30)]
    assert len(set(processes) - {os.getpid()}) == 2
    assert torch.equal(torch.get_rng_state(), state)


def kill_at_20(number):
    if number == 20:
        os.kill(os.getpid(), 9)
    return bytes(10**5)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_killed_worker_raises_and_stops_the_others(capfd):
    with pytest.raises(GaitError, match=r"^DataLoader worker .* use fewer workers$"):
        list(map_in_workers(partial(map, kill_at_20), range(40), 2))
    assert (multiprocessing.active_children(), capfd.readouterr().err) == ([], "")


def test_unexpected_error_keeps_the_worker_traceback():
    with pytest.raises(TypeError) as caught:
        list(map_in_workers(partial(map, square), [None] * 16, 2))
    assert "in square" in caught.value.__notes__[0]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
@pytest.mark.slow
def test_workers_exit_when_the_parent_is_killed():
    script = (
        "import os; from gaittorch.io.workers import get_default_worker_count, map_in_workers\n"
        "from functools import partial\n"
        "for _ in map_in_workers(partial(map, bytes), [10**6] * 64, 2): os.kill(os.getpid(), 9)"
    )
    # The output ends only when the workers, which inherit it, have ended too.
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert process.returncode == -9


@needs_fork
def test_fork_is_used_only_without_cuda_and_other_threads(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert select_start_method() == "fork"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert select_start_method() == "forkserver"


UNGUARDED_SCRIPT = """
import os, sys, threading
from functools import partial
import gaittorch
from gaittorch.io.workers import get_default_worker_count, map_in_workers

print("started")
forks = []
os.register_at_fork(before=lambda: forks.append(threading.active_count()))
get_pids = lambda items: [os.getpid() for _ in items]
for _ in range(2):  # the first loader's threads must not prevent the second fork
    assert len(set(map_in_workers(get_pids, range(16), 2)) - {os.getpid()}) == 2

threading.Thread(target=threading.Event().wait, daemon=True).start()
assert set(map_in_workers(get_pids, range(16), 2)) == {os.getpid()}
pids = set(map_in_workers(partial(map, os.readlink), ["/proc/self"] * 16, 2))
assert len(pids - {str(os.getpid())}) == 2
options = {"size": (32, 22), "method": "bands"}
results = [gaittorch.evaluate(sys.argv[1], workers=count, **options) for count in (0, 2)]
assert results[0].probes == results[1].probes
assert forks == [1] * 4, forks
"""


@needs_fork
@pytest.mark.slow
def test_script_without_main_guard_runs_once_and_never_forks_beside_a_thread(tmp_path, tree):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    output = subprocess.check_output([sys.executable, script, tree], text=True, timeout=120)
    assert output == "started\n"


@needs_fork
@pytest.mark.parametrize(("thread_count", "expected"), [(1, 0), (2, 2), (5, 5), (64, 8)])
def test_default_is_one_worker_per_thread_up_to_eight(monkeypatch, thread_count, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert get_default_worker_count() == expected


def test_error_stops_busy_workers():
    with pytest.raises(ValueError, match="non-negative"):
        list(map_in_workers(partial(map, time.sleep), [-1] + [3600] * 15, 2))
    assert multiprocessing.active_children() == []


def test_prefetching_is_bounded_and_closing_stops_the_workers(tmp_path):
    paths = [tmp_path / str(index) for index in range(256)]
    results = map_in_workers(partial(map, os.mkdir), paths, 2)
    next(results)
    results.close()
    assert multiprocessing.active_children() == []
    assert len(list(tmp_path.iterdir())) <= 5 * 16  # one batch, and two prefetched per worker


def test_fork_server_accepts_items_with_many_tensors(monkeypatch):
    monkeypatch.setattr("gaittorch.io.workers.select_start_method", lambda: "forkserver")
    items = [torch.tensor(index) for index in range(400)]
    assert list(map_in_workers(list, items, 1)) == items
