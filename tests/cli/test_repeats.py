import pytest
from typer.main import get_command

from gaittorch.cli.app import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_repeated_single_valued_option_is_rejected(cli, name):
    options = [p for p in COMMANDS[name].params if p.param_type_name == "option" and not p.multiple]
    assert options
    for option in options[:: 1 + len(options) // 5]:
        arguments = [option.opts[0]] if option.is_flag else [option.opts[0], "1"]
        result = cli(name, *arguments, *arguments)
        assert (result.status, result.out) == (2, "")
        assert f"{option.opts[0]}" in result.err
        assert "given 2 times" in result.err


@pytest.mark.parametrize(
    "arguments", [("--method=bands", "--method", "gei"), ("--align", "--no-align")]
)
def test_repeat_in_another_spelling_is_rejected(cli, arguments):
    assert "given 2 times" in cli("evaluate", "data", *arguments).err


def test_glob_option_may_be_repeated(cli, tmp_path):
    result = cli("evaluate", tmp_path, "--gallery", "a", "--gallery", "b")
    assert "no image files" in result.err
