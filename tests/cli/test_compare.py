import json

import typer.main

from gaittorch.cli.app import app

SMALL_SPLIT = "--gallery", "gallery1*090", "--probes", "coat*090", "--size", "32x22", "--workers", 0
METHODS = "--method", "gei", "--method", "bands"


def test_compare_has_the_options_of_evaluate():
    commands = typer.main.get_command(app).commands
    compare, evaluate = ([p.opts for p in commands[n].params] for n in ("compare", "evaluate"))
    assert compare == evaluate


def test_compare_json_has_each_evaluation_and_the_pair(cli, tree):
    comparison = json.loads(cli("compare", tree, *METHODS, *SMALL_SPLIT, "--json").out)
    evaluation = json.loads(cli("evaluate", tree, "--method", "bands", *SMALL_SPLIT, "--json").out)
    assert comparison["results"]["bands"] == evaluation
    (pair,) = comparison["pairs"]
    assert (pair["a"], pair["b"], pair["ci"]) == ("gei", "bands", [-1, 1])
    assert (
        pair["difference"]
        == comparison["results"]["gei"]["overall"]["rank1"] - evaluation["overall"]["rank1"]
    )


def test_compare_prints_too_few_subjects_and_keeps_report_out_of_data(cli, tree, tmp_path):
    process = cli("compare", tree, *METHODS, *SMALL_SPLIT, "--report", tmp_path / "report")
    assert "gei minus bands" in process.out
    assert "needs the probes of 6 subjects to show a difference, not 4" in process.out
    assert (tmp_path / "report/cmc.pdf").exists()
    assert "part of the data" in cli("compare", tree, *METHODS, "--report", tree / "report").err
