"""The options of `evaluate` for views and reports, and the commands in docs/protocols.md."""

import json
import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from PIL import Image

from gaittorch import align, evaluate
from gaittorch.synthetic.person import Person, render_walk
from tests.evaluation.test_open_set import write_geis
from tests.helpers import save_frames

PAGE = Path(__file__).parents[2].joinpath("docs/protocols.md").read_text(encoding="utf-8")
CASIA_B, USF, OU_ISIR_B, OU_ISIR_D, CROSS = (
    shlex.split(line) for line in re.findall(r"^gaittorch (.*)$", PAGE, re.MULTILINE)
)
SUBJECTS = ("001", "002", "003", "004")
VIEWS = ("000", "054", "090")
SEQUENCE_NAMES = (*(f"nm-0{take}" for take in range(1, 7)), "bg-01", "bg-02", "cl-01", "cl-02")


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """A directory with a small tree in each data set's layout."""
    root = tmp_path_factory.mktemp("sets")

    def save_gei(path, frames):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frames.mean(0).mul(255).byte().numpy()).save(root / f"{path}.png")

    for index, name in enumerate(SUBJECTS):
        for view in VIEWS:
            scene = render_walk(
                Person(index),
                seed=index + int(view),
                frames=90,
                view=int(view),
                height=48,
                noise=0.3,
            )
            frames = align(scene, size=(32, 22))
            for start, sequence in enumerate(SEQUENCE_NAMES):
                save_gei(
                    f"casia-b/{name}/{sequence}/{name}-{sequence}-{view}",
                    frames[start : start + 50],
                )
        for directory, sequence in zip(("gallery", "probe"), frames.chunk(2), strict=True):
            save_frames(root / "ou-isir-d" / name / directory, sequence > 0.5)
        for start, directory in enumerate(("gallery", "A", "B")):
            save_frames(root / "usf" / directory / name, frames[9 * start :][:60] > 0.5)
        for start, path in enumerate(("gallery/{}/9", "probe/{}/2", "probe/{}/X", "train/t{}/2")):
            save_gei("ou-isir-b/" + path.format(name), frames[start : start + 50])
    (root / "CASIA-B.json").write_text(json.dumps({"TRAIN_SET": ["001"], "TEST_SET": SUBJECTS[1:]}))
    return root


@pytest.fixture
def run_command(cli, datasets, monkeypatch):
    def run_successfully(*arguments):
        process = cli(*arguments)
        assert (process.status, process.err) == (0, "")
        return json.loads(process.out) if "--json" in arguments else process.out

    monkeypatch.chdir(datasets)
    return run_successfully


def parse_table(output, title):
    """Return the cells of a printed table, by row and heading."""
    _, headings, _, *rows = output[output.index(title) :].split("\n\n")[0].splitlines()
    cells = (row.split() for row in rows if row.strip())
    return {
        name: dict(zip(headings.split()[-len(row) :], row, strict=True)) for name, *row in cells
    }


@pytest.mark.slow
def test_casia_b_command_prints_the_paper_tables(run_command):
    result = run_command(*CASIA_B, "--json")
    assert (result["protocol"]["gallery_walks"], result["settings"]["n_subspaces"]) == (48, 300)
    assert result["overall"]["rank1"] > 0.9
    printed = run_command(*CASIA_B)
    for condition, view in product(("nm", "bg", "cl"), VIEWS):
        rates, matching = (
            result["condition_views"][condition][view],
            result["view_matching"][condition],
        )
        assert rates["probes"] == sum(matching["counts"][VIEWS.index(view)]) == 8
        for title, rate in (("Rank-1 by", rates["rank1"]), ("Views det", matching["rates"][view])):
            assert parse_table(printed, title)[view][condition] == f"{100 * rate:.1f}"


def test_cross_view_table_uses_the_partition(run_command):
    expected = evaluate("casia-b", views="cross", subjects=SUBJECTS[1:]).cross_view["bg"]
    printed = parse_table(run_command(*CROSS), "bg: rank-1")
    cells = torch.tensor([[float(printed[row][column]) for column in VIEWS] for row in VIEWS])
    torch.testing.assert_close(cells, 100 * expected.rank1.float(), atol=0.051, rtol=0)
    expected_mean = float(cells[~torch.eye(3, dtype=torch.bool)].mean())
    assert float(printed["Mean"]["Mean"]) == pytest.approx(expected_mean, abs=0.1)


def test_published_protocol_prints_its_rule(run_command):
    command = "evaluate casia-b --protocol casia-b --partition CASIA-B.json --method gei"
    printed = run_command(*command.split())
    assert "Protocol: casia-b, as published\nRule:     rank-k counts sequences" in printed
    # For a nearest neighbor, the best sequence belongs to the best subject.
    expected = evaluate("casia-b", method="gei", views="cross", subjects=SUBJECTS[1:]).cross_view[
        "cl"
    ]
    assert parse_table(printed, "Means over")["cl"]["Rank-1"] == f"{100 * expected.mean:.1f}"


@pytest.mark.parametrize(
    ("plot", "message"), [("data/roc.png", "part of the data"), ("out/cmc.png", "two outputs")]
)
def test_unsafe_plot_path_is_rejected(cli, tmp_path, plot, message):
    for name in ("data", "out"):
        (tmp_path / name).mkdir()
    options = "--splits", 2, "--plot", tmp_path / plot, "--report", tmp_path / "out"
    assert message in cli("evaluate", tmp_path / "data", *options).err


@pytest.mark.slow
def test_documented_commands_run_on_their_layouts(run_command):
    clothes = run_command(*OU_ISIR_B, "--json")
    assert (list(clothes["conditions"]), clothes["overall"]["impostors"]) == (["2", "X"], 0)
    assert len(run_command(*OU_ISIR_D, "--json")["splits"]["test"]["fused"]["eers"]) == 5
    assert len(run_command(*USF, "--repeats", 1, "--size", "32x22", "--json")["n_subspaces"]) == 80


def test_view_errors_print_confusion_matrices(cli, datasets, tmp_path):
    data = shutil.copytree(datasets / "casia-b", tmp_path / "data")
    (data / "001/bg-01/001-bg-01-090.png").replace(data / "001/bg-01/001-bg-01-000.png")
    printed = cli("evaluate", data, "--method", "gei").out
    assert parse_table(printed, "bg: probes by")["000"] == {"000": "7", "054": "0", "090": "1"}
    assert "probes by" not in cli("evaluate", data, "--method", "gei", "--views", "given").out


@pytest.mark.parametrize(
    ("directory", "message"),
    [
        ("data/report", "part of the data"),
        ("absent/report", "there is no directory"),
        ("scores.csv", "but this is a file"),
        (".", "scores.csv is not from a report"),
    ],
)
def test_unsafe_report_directory_is_rejected(cli, tmp_path, directory, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "scores.csv").write_text("mine")
    process = cli("evaluate", tmp_path / "data", "--report", tmp_path / directory)
    assert (process.status, process.out, (tmp_path / "scores.csv").read_text()) == (1, "", "mine")
    assert message in process.err


def test_open_set_option_prints_the_json_rates(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("gaittorch.evaluation.open_set.SHUFFLE_COUNT", 1)
    command = "evaluate", write_geis(tmp_path, 16), "--method", "gei", "--workers", 0, "--open-set"
    rates = json.loads(cli(*command, "--json").out)["open_set"]["conditions"]["noisy"]
    table = cli(*command).out.partition("Open set: 2 random halves of 16 subjects")[2]
    [row] = re.findall(r"noisy +16 (.*)", table)
    expected = [f"{100 * rates[name]:.1f}" for name in ("fpir", "fnir", "fmr", "fnmr")]
    assert row.split()[::2] == expected
