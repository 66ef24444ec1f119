"""Terminal output. User-supplied names are printed literally, never as markup or escape codes."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gaittorch.errors import GaitWarning

if TYPE_CHECKING:  # these import torch
    from gaittorch.evaluation.comparison import Comparison
    from gaittorch.evaluation.results import Evaluation
    from gaittorch.evaluation.tables import Table

REFRESH_INTERVAL = 0.1  # seconds
MAX_TABLE_WIDTH = 10_000  # columns, so that a wide table is never wrapped


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with non-printable characters, including newlines, as Python escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_line(label: str, text: str) -> None:
    print(f"{label + ':':<10}{escape_control_characters(text)}")


def print_skipped(skipped: Iterable[tuple[Path, str]]) -> None:
    for path, reason in skipped:
        print_line("Skipped", f"{path}: {reason}")


def print_error(level: str, message: object) -> None:
    print(f"{level}: {escape_control_characters(message)}", file=sys.stderr)


@contextmanager
def print_warnings_as_lines() -> Iterator[None]:
    """Print each distinct warning once. Those with a `kind` are merged into a line at the end."""
    first_by_kind: dict[str, object] = {}
    counts: Counter[str] = Counter()

    def show_warning(warning: object, *_: object, **__: object) -> None:
        kind = warning.kind if isinstance(warning, GaitWarning) else None
        if kind is not None:
            first_by_kind.setdefault(kind, warning)
        elif str(warning) not in counts:
            print_error("warning", warning)
        counts[str(warning) if kind is None else kind] += 1

    with warnings.catch_warnings(action="always", category=GaitWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            yield
        finally:
            for kind, warning in first_by_kind.items():
                suffix = f" (and {counts[kind] - 1:,} more like it)" if counts[kind] > 1 else ""
                print_error("warning", f"{warning}{suffix}")


@contextmanager
def show_progress(label: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yield a `(done, total)` callback that draws a progress bar on a terminal's stderr."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Rich's refresh thread would prevent workers from being forked.
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, auto_refresh=False
    ) as bar:
        task, last_refresh = bar.add_task(label, total=None), 0.0

        def update_bar(done: int, total: int) -> None:
            nonlocal last_refresh
            bar.update(task, completed=done, total=total)
            if done == total or time.monotonic() - last_refresh >= REFRESH_INTERVAL:
                bar.refresh()
                last_refresh = time.monotonic()

        yield update_bar


def print_table(table: Table) -> None:
    import rich.console
    import rich.table
    from rich.box import SIMPLE_HEAD
    from rich.text import Text

    print(f"\n{escape_control_characters(table.title)}")
    rich_table = rich.table.Table(box=SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    rich_table.add_column()
    for heading in table.headings:
        rich_table.add_column(Text(escape_control_characters(heading)), justify="right")
    for section in table.sections:
        for row in section:
            rich_table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        rich_table.add_section()
    rich.console.Console(width=MAX_TABLE_WIDTH).print(rich_table)


def print_evaluation(result: Evaluation) -> None:
    from gaittorch.evaluation import tables

    _print_header(tables.describe_protocol(result), result)
    print_table(tables.make_rates_table(result))
    if "weights" in result.learnt:
        shape, *motion = (f"{weight:.2f}" for weight in result.learnt["weights"])
        source = result.learnt["weights_source"]
        print(f"Fusion ({source} weights): shape {shape}, motion {' '.join(motion)}")
    for table in tables.make_view_tables(result):
        print_table(table)
    if result.view_accuracy != 1:
        for table in tables.make_confusion_tables(result):
            print_table(table)
    if result.splits is not None:
        print_table(tables.make_splits_table(result.splits))


def print_comparison(comparison: Comparison) -> None:
    from gaittorch.evaluation import comparison_report

    _print_header(comparison_report.describe_protocol(comparison), comparison)
    for table in comparison_report.make_comparison_tables(comparison):
        print_table(table)
    print(f"\n{escape_control_characters(comparison_report.summarize_tests(comparison))}")


def _print_header(protocol: dict[str, str], result: Evaluation | Comparison) -> None:
    for label, text in protocol.items():
        print_line(label, text)
    if result.poor:
        count, (path, reason) = len(result.poor), result.poor[0]
        print_line("Poor", f"{count} scored but failed the quality check, such as {path}: {reason}")
    print_skipped(result.skipped)
