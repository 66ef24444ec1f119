import json
import shutil

import pytest

from gaittorch.recognition import enroll, identify, info
from tests.gallery.helpers import rewrite, write_people


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("crowd"), 12, 3)


@pytest.fixture
def model(crowd, tmp_path):
    enroll(crowd, tmp_path / "m", method="gei", subjects="p00*", gallery="walk[01]")
    return tmp_path / "m"


def test_gallery_is_made_edited_and_described(cli, crowd, tmp_path):
    out = tmp_path / "m"
    options = "--method vimgr --n-subspaces 9 --seed 4 --fpir 0.2 --fmr 0.1 --subjects p00*"
    done = cli("enroll", crowd, "--out", out, *options.split(), "--gallery", "walk0")
    assert (done.status, done.err) == (0, "")
    assert "10 sequences of 10 subjects" in done.out
    assert "names about 20% of impostors' sequences" in done.out
    assert "26 sequences; 10 were there already" in cli("enroll", crowd, "--out", out, "--add").out
    assert "p003, p005" in cli("enroll", "--out", out, "--remove", "p003", "--remove", "p005").out

    described = json.loads(cli("info", out, "--json").out)
    assert described == json.loads(json.dumps(info(out).to_dict()))
    assert (described["settings"]["n_subspaces"], described["settings"]["seed"]) == (9, 4)
    assert described["people"][3] == {"subject": "p004", "walks": 3}
    shown = cli("info", out).out
    assert all(text in shown for text in ("vimgr", "n_subspaces=9", "Format:   2", "3  p011"))


def test_identify_prints_what_python_finds(cli, crowd, model):
    walks = [crowd / "p002/walk2.png", crowd / "p011/walk2.png"]
    done = cli("identify", model, *walks, "--top", 2, "--json")
    printed = json.loads(done.out)
    assert printed == [answer.to_dict() for answer in identify(model, walks, top=2)]
    assert [(list(one), one["match"]) for one in printed] == [
        (["walk", "match", "candidates", "threshold", "familiarity", "quality"], name)
        for name in ("p002", None)
    ]
    assert [list(one) for one in printed[0]["candidates"]] == [["subject", "score"]] * 2
    lines = cli("identify", model, *walks).out.splitlines()
    assert lines[0].startswith(f"{walks[0]}: p002 (threshold")
    assert lines[7].startswith(f"{walks[1]}: no match")


def test_small_gallery_gives_view_and_says_what_it_needs(cli, tree, tmp_path):
    options = ["--method", "iospm", "--dense", "--size", "32x22", "--gallery", "gallery1*"]
    assert "aligned silhouettes" in cli("enroll", tree, "--out", tmp_path / "m", *options).out
    walk = tree / "person02/gallery1-view045"
    done = cli("identify", tmp_path / "m", walk, "--json")
    [answer] = json.loads(done.out)
    assert (done.status, answer["match"], answer["view"]) == (0, None, "045")
    assert answer["candidates"][0]["subject"] == "person02"
    assert "needs at least 5 subjects" in done.err
    done = cli("verify", tmp_path / "m", "person02", walk)
    assert (done.status, done.out) == (1, "")
    assert "needs at least 5 subjects" in done.err


@pytest.mark.parametrize(
    ("name", "status", "start"), [("p002", 0, "accept"), ("p003", 3, "reject"), ("ann", 1, "")]
)
def test_script_can_tell_rejection_from_error(cli, crowd, model, name, status, start):
    arguments = "verify", model, name, crowd / "p002/walk2.png"
    done = cli(*arguments)
    assert (done.status, done.out.partition(":")[0], bool(done.err)) == (status, start, not start)
    if start:
        answer = json.loads(cli(*arguments, "--json").out)
        assert answer["accepted"] == (status == 0)
        assert f"score {answer['score']:.4f}" in done.out


def test_another_releases_file_says_how_to_refresh_it(cli, crowd, model):
    rewrite(model, lambda header, _: header["fitted"].update(by=[0]))
    arguments = "identify", model, crowd / "p002/walk2.png"
    before = cli(*arguments)
    assert "another release" in before.err
    assert cli("enroll", "--out", model).status == 0
    assert (cli(*arguments).out, cli(*arguments).err) == (before.out, "")


def test_unusable_sequence_stops_no_other_and_sets_status(cli, crowd, model):
    arguments = "identify", model, crowd / "absent", crowd / "p002/walk2.png"
    done = cli(*arguments, "--json")
    failed, answered = json.loads(done.out)
    assert (done.status, failed["match"], answered["match"]) == (1, None, "p002")
    assert (failed["error"], answered["threshold"]) == (
        "no such file or folder",
        info(model).calibration.identify.score,
    )
    assert done.err == f"error: {crowd / 'absent'}: no such file or folder\n"
    assert "absent: no match (no such file" in cli(*arguments).out


def test_enroll_and_info_name_one_subject_under_two_names(cli, crowd, model, tmp_path):
    shutil.copytree(crowd / "p003", tmp_path / "new/bo")
    for arguments in (["enroll", tmp_path / "new", "--out", model, "--add"], ["info", model]):
        assert "bo and p003 seem to be one subject" in cli(*arguments).out
    assert json.loads(cli("info", model, "--json").out)["lookalikes"] == [["bo", "p003"]]


def test_method_in_current_directory_serves_every_command(cli, crowd, tmp_path, monkeypatch):
    (tmp_path / "my_gait_method.py").write_text(
        "import gaittorch\nfrom tests.helpers import Entropy\n"
        "def make(): return gaittorch.EmbeddingRecognizer(Entropy())\n"
        "def other(): return gaittorch.EmbeddingRecognizer(Entropy(4))\n"
    )
    monkeypatch.chdir(tmp_path)
    mine, walk = ["--method", "my_gait_method:make"], crowd / "p002/walk2.png"
    assert "Entropy at 32x22" in cli("enroll", crowd, "--out", "m", "--gallery", "walk0", *mine).out
    assert (
        "Added:    12"
        in cli("enroll", crowd, "--out", "m", "--add", "--gallery", "walk1", *mine).out
    )
    done = cli("identify", "m", walk, *mine)
    assert (done.out.startswith(f"{walk}: p002"), done.err) == (True, "")
    assert cli("verify", "m", "p002", walk, *mine).status == 0
    assert "give it as --method" in cli("info", "m").out
    assert json.loads(cli("evaluate", crowd, "--json", *mine).out)["overall"]["rank1"] == 1
    for method, cause in [
        ([], "give that again as the method"),
        (["--method", "gei"], "has method=Entropy, not gei"),
        (["--method", "my_gait_method:other"], "another encoder"),
        (["--method", "my_gait_method:absent"], "cannot be imported"),
        (["--method", "absent:make"], "cannot be imported"),
    ]:
        done = cli("identify", "m", walk, *method)
        assert (done.status, done.out, cause in done.err) == (1, "", True)


def test_names_are_printed_as_text(cli, crowd, model, tmp_path):
    name = "[red]\x1b[2J\n李"
    walk = shutil.copytree(crowd / "p011", tmp_path / "new" / name) / "walk0.png"
    cli("enroll", tmp_path / "new", "--out", model, "--add")
    for arguments in (["info", model], ["identify", model, walk], ["verify", model, name, walk]):
        assert "[red]\\x1b[2J\\n李" in cli(*arguments).out
    assert json.loads(cli("identify", model, walk, "--json").out)[0]["match"] == name
