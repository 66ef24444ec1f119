import json

from gaittorch import enroll
from tests.gallery.helpers import write_people


def test_figures_leave_json_as_it_is_and_spare_model(cli, tmp_path):
    model, walk = tmp_path / "model.png", tmp_path / "data/p001/walk0.png"
    enroll(write_people(tmp_path / "data", 6, 2), model, method="gei")
    for command, option, written in [
        (("identify", model, walk), ("--explain", tmp_path / "why.svg"), "why.svg"),
        (("info", model), ("--report", tmp_path / "page"), "page/report.html"),
    ]:
        found = json.loads(cli(*command, "--json", *option).out)
        assert found == json.loads(cli(*command, "--json").out)
        assert "p001" in (tmp_path / written).read_text("utf-8")
    assert "one of the inputs" in cli("identify", model, walk, "--explain", model).err
