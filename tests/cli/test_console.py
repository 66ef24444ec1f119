import io
import sys
import warnings

import pytest
from matplotlib.figure import Figure

import gaittorch.cli
from gaittorch import GEI, GaitWarning
from gaittorch.cli.console import print_warnings_as_lines
from gaittorch.cli.options import save_figure


def test_warnings_of_one_kind_are_merged(capsys):
    with print_warnings_as_lines():
        for index in range(3):
            warnings.warn(GaitWarning(f"sequence {index} is short", kind="short"), stacklevel=1)
            warnings.warn("the same again", GaitWarning, stacklevel=1)
        warnings.warn(GaitWarning("sequence 0 is dark", kind="dark"), stacklevel=1)
    assert capsys.readouterr().err.splitlines() == [
        "warning: the same again",
        "warning: sequence 0 is short (and 2 more like it)",
        "warning: sequence 0 is dark",
    ]


def test_unencodable_name_is_escaped(cli, walkers, tmp_path, monkeypatch):
    names = ["Łukasz" if label == "p0" else label for label in walkers.labels]
    GEI(size=(32, 22)).fit(walkers.gallery, names).save(tmp_path / "m.gait")
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    assert cli("info", tmp_path / "m.gait").status == 0
    assert rb"\u0141ukasz" in pipe.buffer.getvalue()


@pytest.mark.parametrize(("command", "expands"), [("evaluate", False), ("identify", True)])
def test_windows_expands_globs_only_for_identify(monkeypatch, command, expands):
    arguments = {}
    monkeypatch.setattr(gaittorch.cli, "app", arguments.update)
    monkeypatch.setattr(sys, "argv", ["gaittorch", command])
    gaittorch.cli.main()
    assert arguments["windows_expand_args"] == expands


def test_figure_is_owner_only_by_default(tmp_path):
    (tmp_path / "curve.png").touch(0o644)
    save_figure(Figure((1, 1)), tmp_path / "sequence.png")
    save_figure(Figure((1, 1)), tmp_path / "curve.png", private=False)
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == {"sequence.png": 0o600, "curve.png": 0o644}
