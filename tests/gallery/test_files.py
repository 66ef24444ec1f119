import json
import stat
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from gaittorch import GEI, IOSPM, GaitError, calibrate, load
from gaittorch.gallery import serialization as files
from gaittorch.gallery.gallery import Gallery
from gaittorch.io.archive import FORMAT
from gaittorch.models.gabor_bands.model import BandMatcher
from gaittorch.models.gei import NearestGeiMatcher
from gaittorch.models.registry import METHODS, make_model
from gaittorch.recognition import enroll, identify, info
from tests.gallery.helpers import SIZE, header_of, people, rewrite
from tests.helpers import cast_of_walkers, seeded

QUICK = {"vimgr": {"n_subspaces": 30}, "iospm": {"dense": True}}


@pytest.fixture(scope="module")
def cast():
    return cast_of_walkers(people=3, views=(50, 90))


@pytest.fixture(scope="module", params=METHODS)
def model(request, cast, device):
    settings = QUICK.get(request.param, {})
    model = make_model(request.param, seed=3, size=SIZE, device=device, **settings)
    return model.fit(cast.gallery, cast.labels, cast.views)


@pytest.fixture(scope="module")
def probes(model, cast):
    return [model.template(walk) for walk in [*cast.probes, cast.probes[1].flip(2)]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "步态 [é].gait"


@pytest.fixture
def saved(path):
    """A small model that has its thresholds."""
    model = GEI(device="cpu").fit(*people(10, 2))
    calibrate(model, fpir=0.2)
    model.save(path)
    return model


def test_loaded_model_is_saved_one_without_refit(model, probes, path, monkeypatch):
    model.save(path)
    monkeypatch.delattr(Gallery, "fit")
    loaded = load(path, device=model.device)
    assert type(loaded) is type(model)
    for name in ("settings", "fitted_parameters", "classes_", "views_", "size_", "calibration_"):
        assert getattr(loaded, name) == getattr(model, name)
    found, expected = loaded.match(probes), model.match(probes)
    torch.testing.assert_close(found.scores, expected.scores, rtol=0, atol=1e-6)
    assert found[1:3] == expected[1:3]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_file_moves_between_devices(model, probes, path, device):
    model.save(path)
    on_cpu = load(path, device="cpu")
    on_cpu.save(path)
    expected = model.decision_function(probes).cpu()
    for loaded in (on_cpu, load(path, device=device)):
        scores = loaded.decision_function(probes).cpu()
        assert torch.equal(scores.argsort(stable=True), expected.argsort(stable=True))


def test_state_of_another_version_is_never_used(model, probes, path, monkeypatch):
    def change_the_meaning(_, tensors):
        for name, tensor in tensors.items():
            if name.startswith("fitted.") and tensor.is_floating_point():
                tensor.neg_()

    model.save(path)
    rewrite(path, change_the_meaning)
    expected = model.decision_function(probes)
    assert not torch.allclose(load(path, device=model.device).decision_function(probes), expected)
    monkeypatch.setattr(files, "STATE_VERSION", 0)
    found = load(path, device=model.device).decision_function(probes)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_only_change_to_methods_own_state_takes_refit(saved, path, monkeypatch):
    rewrite(path, lambda header, _: header.update(release="0.0.1"))
    monkeypatch.setattr(BandMatcher, "state_version", 0)
    assert info(path).is_current
    monkeypatch.setattr(NearestGeiMatcher, "state_version", 0)
    assert not info(path).is_current


def test_refit_gets_new_thresholds_for_old_rates(saved, path):
    def age(header, _):
        header["fitted"]["by"][0] = 0
        header["thresholds"]["identify"]["score"] = 0.0

    rewrite(path, age)
    assert not info(path).is_current
    assert calibrate(load(path, device="cpu")) == saved.calibration_
    [answer] = identify(path, people(1, 1)[0][0], device="cpu")
    assert answer.threshold == saved.calibration_.identify.score


def test_matcher_that_promises_no_state_is_refitted(path, monkeypatch):
    monkeypatch.setattr(NearestGeiMatcher, "state_version", None)
    GEI().fit(*people(10, 2)).save(path)
    assert "fitted" not in header_of(path)
    assert load(path).predict(people(10, 2)[0]) == people(10, 2)[1]


def test_trained_fusion_outlasts_refit(cast, path, monkeypatch, device):
    model = IOSPM(dense=True, size=SIZE, normalisation="global", device=device)
    model.fit_fusion(cast.gallery, cast.labels, cast.views).fit(cast.gallery[2::4], "abc")
    model.save(path)
    monkeypatch.setattr(files, "STATE_VERSION", 0)
    loaded = load(path, device=device)
    assert loaded.fitted_parameters == model.fitted_parameters
    assert loaded.weights_source_ == "training"
    torch.testing.assert_close(*(m.decision_function(cast.probes[:2]) for m in (loaded, model)))


def test_format_is_as_documented(saved, path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
        arrays = {name: file.get_tensor(name) for name in sorted(file.keys())}
    crc = zlib.crc32(metadata["gaittorch"].encode())
    for name, array in arrays.items():
        crc = zlib.crc32(
            f"{name} {array.dtype} {list(array.shape)}".encode() + array.tobytes(), crc
        )
    assert metadata["crc32"] == f"{crc:08x}"
    header, (geis, labels) = json.loads(metadata["gaittorch"]), people(10, 2)
    assert [header["classes"][index] for index in arrays["gallery.class_of"]] == labels
    np.testing.assert_array_equal(arrays["gallery.geis"], geis)


def test_labels_and_float64_come_back(path):
    labels = ["007", 7, 2.5, None, (1, ("a", True)), "\udce9", np.int64(9), np.str_("x")]
    geis = people(8, 1)[0].double()
    model = GEI().double().fit(geis, labels)
    model.save(path)
    loaded = load(path)
    assert loaded.predict(geis) == labels
    assert torch.equal(loaded.decision_function(geis), model.decision_function(geis))


def test_what_cannot_be_saved_says_why_and_keeps_file(saved, path):
    before, geis = path.read_bytes(), people(2, 1)[0]
    for model, cause in [
        (GEI(), "call fit first"),
        (GEI().fit(geis, [Path("a"), Path("b")]), "labels can be saved only as text"),
    ]:
        with pytest.raises(GaitError, match=cause):
            model.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_loaded_model_does_not_depend_on_its_file(saved, path):
    loaded, geis = load(path, device="cpu"), people(10, 2)[0]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(loaded.decision_function(geis), saved.decision_function(geis))
    assert torch.equal(loaded.gallery_.store.templates.geis, geis)


def test_changed_bit_anywhere_is_noticed(saved, path):
    whole = path.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, header_end, 7), *torch.randint(len(whole), (60,), generator=seeded())]
    for place in [*map(int, places), len(whole) - 1]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(GaitError, match=r"damaged|not a gaittorch model"):
            load(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b"x"), "damaged"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save(torch.ones(2), path), "not a gaittorch model"),
        (lambda path: save_file({"x": torch.ones(2)}, path), "but not a gaittorch model"),
        (
            lambda path: rewrite(path, lambda h, _: h.update(format=FORMAT + 1)),
            "has format.*upgrade",
        ),
        (lambda path: rewrite(path, lambda h, _: h.update(method="new")), "no method 'new'"),
        (lambda path: rewrite(path, lambda h, _: h["settings"].update(new=1)), "cannot use.*new"),
        (lambda path: path.unlink(), "no such file"),
        (lambda path: (path.unlink(), path.mkdir()), "not a model file"),
    ],
)
def test_bad_file_is_named(saved, path, spoil, cause):
    spoil(path)
    with pytest.raises(GaitError, match=cause) as raised:
        load(path)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize("custom", [False, True])
def test_nothing_that_file_names_is_imported(saved, path, custom):
    rewrite(path, lambda header, _: header.update(method="this:s", custom=custom))
    for use in (load, lambda path: identify(path, []), lambda path: enroll(out=path)):
        with pytest.raises(GaitError, match=r"no method 'this:s'|give that again as the method"):
            use(path)
    assert "this" not in sys.modules


def test_stored_state_can_replace_no_method(saved, path):
    rewrite(
        path, lambda _, tensors: tensors.update({"fitted.views.0.matcher.score": torch.ones(1)})
    )
    with pytest.raises(GaitError, match="cannot use its"):
        load(path)
