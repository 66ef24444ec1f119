import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from gaittorch import __version__, evaluate
from gaittorch.synthetic import dataset, video


def parse_demo_matches(output):
    return [line.rpartition(": ")[2] for line in output.splitlines() if line.startswith("Seen")]


def parse_rank1(output, row):
    [line] = (line for line in output.splitlines() if line.startswith(f" {row} "))
    return float(line.split()[2])


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"], ["demo", "-h"]])
def test_help_does_not_import_torch_or_numpy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gaittorch", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Usage: gaittorch")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy"})


def test_command_summaries_are_not_truncated(cli):
    command_list = " ".join(cli("--help").out.partition("Commands:")[2].split())
    assert "and identify them in a video. evaluate " in command_list
    assert "..." not in command_list


def test_help_has_a_panel_for_each_method(cli):
    _, *panels = cli("evaluate", "--help").out.split("Options of --method ")
    panel_by_method = dict(panel.split(":", 1) for panel in panels)
    assert panel_by_method.keys() == {"fusion", "vimgr", "iospm"}
    assert "--network-share" in panel_by_method["fusion"]
    assert "--n-subspaces" in panel_by_method["vimgr"]
    assert "--n-clusters" in panel_by_method["iospm"]


def test_version_is_printed(cli):
    assert cli("--version").out == f"gaittorch {__version__}\n"


def test_json_output_equals_python_result(cli, tree):
    options = "--method vimgr --n-subspaces 20 --subspace-dim 8 --scales 2,9.5"
    options += " --n-directions 2 --ridge 0.1"
    options += (
        " --size 64x44 --seed 5 --no-mirror --device cpu --subjects person0[12] --subjects *3"
    )
    options += " --gallery gallery1* --probes bag* --probes coat* --json"
    result = cli("evaluate", tree, *options.split())
    expected = evaluate(
        tree,
        method="vimgr",
        n_subspaces=20,
        subspace_dim=8,
        scales=(2, 9.5),
        n_directions=2,
        ridge=0.1,
        size=(64, 44),
        seed=5,
        mirror=False,
        device="cpu",
        subjects=["person0[12]", "*3"],
        gallery="gallery1*",
        probes=["bag*", "coat*"],
    )
    report = json.loads(result.out)
    assert (result.status, result.err) == (0, "")
    assert report == json.loads(json.dumps(expected.to_dict()))
    assert (report["method"], report["device"], report["skipped"]) == ("vimgr", "cpu", [])
    for rates in (report["overall"], report["conditions"]["bag"]):
        assert rates.keys() >= {"probes", "rank1", "rank5", "eer"}
    assert len(report["probes"]) == report["overall"]["probes"] == 12


def test_names_are_escaped_and_warnings_are_one_line(cli, tree, tmp_path):
    data = shutil.copytree(tree, tmp_path / "data")
    (data / "person01/bag-view090").rename(data / "person01/[bold]:smile:")
    (data / "person02/new\nline\x1b[2J").mkdir()
    (data / "person03/bag-view090/007.png").write_bytes(b"")
    result = cli("evaluate", data, "--method", "gei")
    assert result.status == 0
    assert "[bold]:smile:" in result.out
    assert "new\\nline\\x1b[2J: the folder holds no image files" in result.out
    assert result.err.startswith("warning: ")
    assert "007.png" in result.err
    assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate {}/absent", "no such folder"),
        ("evaluate {}/person01/bag-view090/001.png", "not a folder"),
        ("evaluate {}/person01", "expected <person>/<walk>"),
        ("evaluate {} --subjects person01", "only one subject"),
        ("evaluate {} --gallery * --probes bag*", "overlap"),
        ("evaluate {} --layout {{who}}", "no field {who}"),
        ("evaluate {} --size big", "--size must be like"),
        ("evaluate {} --size 64", "size must be"),
        ("evaluate {} --scales 1;2", "--scales must be like"),
        ("evaluate {} --device tpu", "no device 'tpu'"),
        ("evaluate {} --method gei --n-subspaces 5", "no setting n_subspaces"),
        ("evaluate {} --dense", "no setting dense"),
        ("evaluate {} --splits 5", "fusion has not"),
        ("evaluate {} --method iospm --steps 4,4", "steps must be three"),
        ("evaluate {} --method iospm --plot roc.png", "needs that option"),
        ("evaluate {} --method iospm --splits 2 --plot roc.doc", "must end in"),
        ("inspect {}/absent --out x.png", "No such file"),
        ("inspect {0}/person01/bag-view090 --out {0}/absent/x.png", "no directory"),
        (
            "inspect {0}/person01/bag-view090 --out {0}/person01/bag-view090/001.png",
            "part of the data",
        ),
        ("inspect {}/person01/bag-view090/001.png --out x.png", "a ready GEI has no motion"),
        ("demo --out {}", "not empty"),
        ("demo --out {}/person01/bag-view090/001.png", "001.png"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_1(cli, tree, arguments, message):
    result = cli(*(word.format(tree) for word in arguments.split()))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert result.err.startswith("error: ")
    assert message in result.err


def test_iospm_reports_its_settings_weights_and_splits(cli, tree, tmp_path):
    options = "--method iospm --size 32x22 --n-clusters 20 --blur 3 --steps 8,12,2 --smoothness 0.5"
    options += " --background 0.1 --normalisation global --probes normal* --splits 2"
    report = json.loads(cli("evaluate", tree, *options.split(), "--json").out)
    settings = {
        "n_clusters": 20,
        "blur": 3,
        "steps": [8, 12, 2],
        "smoothness": 0.5,
        "background": 0.1,
    }
    assert report["settings"] | settings | {"normalisation": "global"} == report["settings"]
    assert report["learnt"]["weights_source"] == "gallery"
    assert len(report["splits"]["test"]["fused"]["eers"]) == 2

    result = cli("evaluate", tree, *options.split(), "--dense", "--plot", tmp_path / "roc.png")
    assert (result.status, result.err) == (0, "")
    assert "Fusion (gallery weights): shape" in result.out
    assert "2 splits" in result.out
    assert Image.open(tmp_path / "roc.png").size == (1500, 900)


def test_inspect_writes_a_figure(cli, tree, tmp_path):
    result = cli("inspect", tree / "person01/bag-view090", "--out", tmp_path / "walk.png")
    assert (result.status, result.err) == (0, "")
    assert Image.open(tmp_path / "walk.png").size == (1100, 1140)


def test_demo_writes_usable_data_and_identifies_its_video(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        dataset, "write_dataset", partial(dataset.write_dataset, people=3, views=(90,))
    )
    monkeypatch.setattr(video, "DEMO_SUBJECTS", video.DEMO_SUBJECTS[:2])
    monkeypatch.setattr(video, "DEMO_DIRECTIONS", video.DEMO_DIRECTIONS[:1])
    result = cli("demo", "--out", tmp_path / "data", "--videos", tmp_path / "videos")
    assert result.status == 0
    assert "synthetic" in result.out
    assert parse_demo_matches(result.out)[0] == "bo"
    assert len(list(tmp_path.glob("videos/staff/*/*.mp4"))) == 2
    assert (tmp_path / "videos/corridor.mp4").is_file()
    evaluation = cli("evaluate", tmp_path / "data", "--method", "gei")
    assert parse_rank1(evaluation.out, "overall") == parse_rank1(result.out, "gei")


@pytest.mark.skipif("GAITTORCH_DEMO_OUTPUT" not in os.environ, reason="CI sets it after its demo")
def test_full_demo_separates_methods_and_rejects_impostor():
    """`GAITTORCH_DEMO_OUTPUT` is a file with the output of `gaittorch demo`, including stderr."""
    output = Path(os.environ["GAITTORCH_DEMO_OUTPUT"]).read_text(encoding="utf-8")
    assert "warning:" not in output
    assert "with 6 subjects enrolled" in output
    assert parse_demo_matches(output) == ["bo", "nobody who is enrolled"]
    fusion, vimgr, gei = (parse_rank1(output, row) for row in ("fusion", "vimgr", "gei"))
    assert gei < fusion - 3
    assert 50 < gei < vimgr - 3 < 97
