"""Importing gaittorch must not change any process-wide state.

Its dependencies are imported first, to exclude their side effects.
"""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import ast, atexit, gc, importlib, json, locale, logging, multiprocessing, os, pathlib, pkgutil
import random, signal, sys, threading, tracemalloc, warnings

package = pathlib.Path(importlib.util.find_spec("gaittorch").origin).parent
for path in package.rglob("*.py"):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "gaittorch" not in ast.unparse(node):
            exec(ast.unparse(node), {})

import matplotlib, numpy, PIL.Image, PIL.ImageFile, torch

def get_state():
    backends = torch.backends
    return {
        "seeds": (
            random.getstate(),
            numpy.random.get_state()[1].tolist(),
            numpy.random.get_state()[2],
            torch.get_rng_state().tolist(),
        ),
        "threads": (
            torch.get_num_threads(),
            torch.get_num_interop_threads(),
            threading.active_count(),
            multiprocessing.get_start_method(allow_none=True),
        ),
        "torch": (
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.cuda.is_initialized(),
            backends.cuda.matmul.fp32_precision,
            backends.cudnn.conv.fp32_precision,
            backends.cudnn.benchmark,
            backends.cudnn.deterministic,
            backends.mkldnn.enabled,
            backends.mkldnn.matmul.fp32_precision,
        ),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        "matplotlib": dict.items(matplotlib.rcParams.copy()),
        "environment": (dict(os.environ), os.getcwd(), locale.setlocale(locale.LC_ALL)),
        "interpreter": (sys.path[:], sys.getrecursionlimit(), sys.excepthook, sys.stdout),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "logging": (logging.root.level, logging.root.handlers[:]),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "handlers": (atexit._ncallbacks(), [*map(signal.getsignal, signal.valid_signals())]),
    }

before = get_state()
tracemalloc.start()
modules = [info.name for info in pkgutil.walk_packages([str(package)], "gaittorch.")]
for name in modules:
    importlib.import_module(name)
current, peak = tracemalloc.get_traced_memory()
changed = [key for key, value in get_state().items() if repr(value) != repr(before[key])]
print(json.dumps({"modules": modules, "changed": changed, "freed": peak - current}))
"""


@pytest.mark.slow
def test_importing_all_modules_has_no_side_effects():
    report = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], text=True))
    assert {"gaittorch.ops.backends", "gaittorch.cli.app"} <= set(report["modules"])
    assert report["changed"] == []
    assert report["freed"] < 2**24  # freeing a large block changes glibc's mmap threshold
