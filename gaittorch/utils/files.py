"""Check output paths, and write files atomically."""

import csv
import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory

from gaittorch.errors import GaitError
from gaittorch.utils.formats import PASSES_SUFFIX, SAMPLE_SUFFIXES, has_video_suffix, is_ignored

type Paths = Iterable[str | os.PathLike[str] | None]

_TEMPORARY_SUFFIX = ".part"
_DATA_SUFFIXES = (*SAMPLE_SUFFIXES, PASSES_SUFFIX)
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `GaitError` if `write_atomically` would fail. Call it before the expensive work."""
    target = Path(path).resolve()
    if target.is_dir():
        raise GaitError(f"{path} is a directory, expected a file")
    if Path(path).exists() and not target.is_file():
        raise GaitError(f"{path} is a device or a pipe, expected a file")
    if not target.parent.is_dir():
        raise GaitError(f"{path}: there is no directory {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise GaitError(f"{path}: the directory {target.parent} is read-only")


def check_outputs(
    files: Paths,
    inputs: Paths,
    *,
    folders: Paths = (),
    is_earlier_output: Callable[[Path], bool] = lambda _: False,
) -> None:
    """Raise `GaitError` if an output would replace an input or another output, or join the data.

    Paths are compared after resolving links. None entries are ignored.

    Args:
        files, folders: The output files and directories.
        inputs: The input files and directories. A directory includes its contents.
        is_earlier_output: Whether a file in an input directory is a previous run's output, and so
            may be replaced.
    """
    files, folders, sources = (
        [Path(path) for path in paths if path is not None] for paths in (files, folders, inputs)
    )
    for file, other in combinations(files, 2):
        if os.path.realpath(file) == os.path.realpath(other) or _is_same_file(file, other):
            raise GaitError(f"{other} is the path of two outputs; give each its own path")
    for output, source in product(files + folders, sources):
        if _is_same_file(output, source):
            raise GaitError(f"{output} is one of the inputs; choose another output path")
        if not source.is_dir():
            continue
        if output in folders or _has_data_suffix(output):
            consequence = "become part of the data"
        elif output.is_file() and not is_earlier_output(output):
            consequence = "replace a file of the data"
        else:
            continue
        if _is_inside(output, source):
            raise GaitError(f"{output} would {consequence}; choose a path outside {source}")


def _has_data_suffix(path: Path) -> bool:
    if path.name.lower().endswith(_DATA_SUFFIXES):
        return True
    return not is_ignored(path.name.lstrip(".")) and has_video_suffix(path)


def _is_same_file(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def _is_inside(path: Path, directory: Path) -> bool:
    # Links can point outside the directory, so both the literal and the resolved path count.
    variants = [Path(os.path.normpath(path.absolute())), Path(os.path.realpath(path))]
    ancestors = [x for variant in variants for x in (variant, *variant.parents)]
    if any(_is_same_file(ancestor, directory) for ancestor in ancestors):
        return True
    # Scanning a large data set is slow, so it is done only if a file would be replaced.
    return path.is_file() and not set(ancestors).isdisjoint(_find_link_targets(directory))


def _find_link_targets(directory: Path) -> set[Path]:
    """Return the targets of the links in `directory`, following links to directories."""
    targets: set[Path] = set()
    pending = [os.fspath(directory)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif entry.is_symlink():
                    if (target := Path(os.path.realpath(entry))) not in targets:
                        pending.append(os.fspath(target))
                    targets.add(target)
    return targets


@contextmanager
def write_atomically(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block succeeds.

    It has the same file name, in a hidden owner-only directory. A link is followed, not replaced.

    Args:
        private: Whether to set mode 0o600. Otherwise an existing file keeps its mode.
    """
    check_writable(path)
    target = Path(path).resolve()
    with (
        _name_path_in_space_errors(path),
        TemporaryDirectory(_TEMPORARY_SUFFIX, f".{target.name}.", target.parent) as directory,
    ):
        temporary_path = Path(directory, target.name)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if private:
            temporary_path.chmod(0o600)
        elif target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def _name_path_in_space_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add `path` to a full disk's `OSError`, which names either no file or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error


@contextmanager
def lock_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold an exclusive lock on `path`, across processes and threads.

    Temporary files of killed writers are deleted first, since they may hold removed subjects.
    """
    from filelock import FileLock

    check_writable(path)
    target = Path(path).resolve()
    lock = target.with_name(f".{target.name}.lock")
    with FileLock(lock):
        try:
            for entry in target.parent.glob(f".*{_TEMPORARY_SUFFIX}"):
                if entry.stem.rpartition(".")[0] == f".{target.name}":
                    shutil.rmtree(entry)
            yield
        finally:
            with suppress(PermissionError):  # Windows deletes it on release
                lock.unlink()


def write_csv(
    path: str | os.PathLike[str], header: Iterable[str], rows: Iterable[Iterable[object]]
) -> None:
    """Write a UTF-8 table atomically. Text that a spreadsheet would run gets a leading `'`."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerow(map(_escape_formula, header))
        # Quotes keep a name in one cell, also where a spreadsheet splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
