import csv
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gaittorch.errors import GaitError
from gaittorch.utils.files import check_outputs, lock_file, write_atomically, write_csv


def test_atomic_write_appears_only_when_complete(tmp_path):
    path = tmp_path / "plot.png"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.suffix == ".png"
        assert not path.exists()
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "new")]


def test_failed_write_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["n"], ([1 / n] for n in (1, 0)))
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_private_file_is_private_while_it_is_written(tmp_path):
    path = tmp_path / "model"
    path.touch(0o644)
    with write_atomically(path, private=True) as temporary_path:
        temporary_path.write_text("secret")
        assert stat.S_IMODE(temporary_path.parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "t.csv").touch(0o640)
    write_csv(tmp_path / "t.csv", ["n"], [])
    assert stat.S_IMODE((tmp_path / "t.csv").stat().st_mode) == 0o640


def test_write_follows_a_symlink(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_csv(tmp_path / "link", ["n"], [[1]])
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "n\n1\n"


@pytest.mark.parametrize(
    ("name", "message"), [("", "a directory"), ("missing/file", "no directory"), ("pipe", "a pipe")]
)
def test_unwritable_path_raises(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GaitError, match=message):
        write_csv(tmp_path / name, ["n"], [])


def test_csv_escapes_formulas_and_keeps_numbers(tmp_path):
    names = ["=1+1", " +1", "-a", "@b", "\t=c", "007", 'a;=b,"c"', "张三"]
    write_csv(tmp_path / "t.csv", ["name", "score"], ([name, -0.5] for name in names))
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        assert file.readline() == "name,score\n"
        rows = list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert rows == [[f"'{name}" if i < 5 else name, -0.5] for i, name in enumerate(names)]


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """A partition, and a data directory in which one subject and one GEI are symlinks."""
    monkeypatch.chdir(tmp_path)
    for name in ("data/ann/1.png", "data/notes.csv", "disk/bob/1.png", "disk/2.png", "p.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("theirs")
    Path("data/earlier.csv").write_text("ours")
    links = {"data/bob": "disk/bob", "data/ann/2.png": "disk/2.png", "data/loop": "data"}
    for link, target in (links | {"alias": "data", "link.json": "p.json"}).items():
        Path(link).symlink_to(tmp_path / target)
    Path("hard.json").hardlink_to("p.json")
    return ["data", None, "p.json"]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        *[(name, "one of the inputs") for name in ("data/../p.json", "link.json", "hard.json")],
        *[(name, "part of the data") for name in ("data/ann/1.png", "data/new.PNG", "alias/a.png")],
        *[(name, "part of the data") for name in ("data/bob/3.png", "data/ann/2.png")],
        *[(name, "part of the data") for name in ("disk/bob/1.png", "disk/2.png")],
        ("data/notes.csv", "replace a file of the data"),
        ("a.png disk/../a.png", "two outputs"),
    ],
)
def test_output_cannot_replace_an_input(inputs, outputs, message):
    with pytest.raises(GaitError, match=message):
        check_outputs(outputs.split(), inputs)


def test_output_files_but_not_directories_may_be_inside_the_data(inputs):
    harmless = ["data/new.csv", "data/earlier.csv", "data/../a.png", "data.png", None]
    check_outputs(harmless, inputs, is_earlier_output=lambda file: file.read_text() == "ours")
    with pytest.raises(GaitError, match="part of the data"):
        check_outputs([], inputs, folders=["alias/new/report"])


def test_lock_serializes_writers_and_is_removed(tmp_path, monkeypatch):
    path, unlink = tmp_path / "count", os.unlink
    path.write_text("0")

    def slow_unlink(*arguments, **options):
        """Let another writer create a new lock file, which a second deletion would remove."""
        unlink(*arguments, **options)
        time.sleep(0.03)

    def increment(_):
        with lock_file(path):
            count = int(path.read_text())
            time.sleep(0.05)
            path.write_text(str(count + 1))

    monkeypatch.setattr(os, "unlink", slow_unlink)
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(increment, range(16)))
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "16")]
