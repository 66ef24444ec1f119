"""The command-line interface. It imports torch only when a command runs."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gaittorch.cli.app import app
from gaittorch.cli.console import print_error, print_warnings_as_lines
from gaittorch.errors import GaitError


def main() -> None:
    """Run a command. Invalid input prints one line to standard error and exits with status 1."""
    _configure_process()
    try:
        with _exit_on_termination(), print_warnings_as_lines():
            # On Windows, Typer expands globs, even quoted ones. `identify` needs that for its
            # list of paths, but it would break `--gallery 'gallery*'`.
            app(prog_name="gaittorch", windows_expand_args=sys.argv[1:2] == ["identify"])
    except (GaitError, OSError) as error:
        print_error("error", error)
        sys.exit(1)
    except RuntimeError as error:
        from gaittorch.io.workers import describe_worker_failure

        if not (description := describe_worker_failure(error)):
            raise
        print_error("error", description)
        sys.exit(1)


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM or SIGHUP, so that unwinding deletes partial output files."""
    with ExitStack() as stack:
        for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if signal.getsignal(signal_number) is signal.SIG_DFL:  # `nohup` ignores SIGHUP
                signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


def _configure_process() -> None:
    """Apply process-wide settings that a library must not. Call it before importing torch."""
    # Idle OpenMP threads busy-wait. That takes cores from decoding, and on a loaded machine it
    # can make a command ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Garbage collection over torch's many objects slows both its import and the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may not cover all names
        sys.stdout.reconfigure(errors="backslashreplace")
