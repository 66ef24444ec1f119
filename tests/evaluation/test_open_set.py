import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.inputs import make_noisy_geis
from gaittorch import GEI, GaitError, compare, evaluate, identify, verify, write_report
from gaittorch.evaluation import open_set
from gaittorch.evaluation.open_set import estimate_rate
from tests.evaluation.test_report import Page
from tests.helpers import seeded

SUBJECT_COUNT = 40
OPTIONS = {"method": "gei", "open_set": True}
NOISE_LEVELS = {"gallery1": 0.01, "gallery2": 0.01, "clean": 0.01, "noisy": 0.03}


@pytest.fixture(autouse=True)
def two_splits(monkeypatch):
    monkeypatch.setattr(open_set, "SHUFFLE_COUNT", 1)


def write_geis(directory, subject_count, view_suffix=""):
    bodies = make_noisy_geis(subject_count, 1, (32, 22), 0)[:, 0]
    for seed, (name, level) in enumerate(NOISE_LEVELS.items()):
        geis = bodies + level * torch.randn(bodies.shape, generator=seeded(seed))
        geis = geis[..., ::2].repeat_interleave(2, 2).roll(4, 2) if view_suffix else geis
        for index, gei in enumerate(geis.clamp(0, 1).mul(255).byte().numpy()):
            (directory / f"p{index:03}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(gei).save(directory / f"p{index:03}/{name}{view_suffix}.png")
    return directory


@pytest.fixture(scope="module")
def gei_tree(tmp_path_factory):
    return write_geis(tmp_path_factory.mktemp("geis"), SUBJECT_COUNT)


@pytest.fixture
def fitted_models(monkeypatch):
    models, fit = [], GEI.fit
    monkeypatch.setattr(GEI, "fit", lambda model, *args: models.append(model) or fit(model, *args))
    return models


@pytest.mark.parametrize("has_views", [False, True])
def test_rates_equal_those_of_identify_and_verify(tmp_path, fitted_models, has_views):
    """With views, one is calibrated, and the other has too few subjects for a threshold."""
    data = write_geis(tmp_path, 16)
    if has_views:
        for path in list(data.glob("*/*.png")):
            path.rename(path.with_stem(f"{path.stem}-view090"))
        write_geis(data, 4, "-view000")
    model = GEI(device="cpu")
    model.set_target_rates(0.4, 0.2)
    result = evaluate(data, method=model, open_set=True).open_set
    _, *halves = fitted_models
    assert sorted(halves[0].classes_ + halves[1].classes_) == [f"p{n:03}" for n in range(16)]
    assert (result.splits, result.subjects, result.target_fpir, result.target_fmr) == (
        2,
        16,
        0.4,
        0.2,
    )

    errors = {"fpir": [], "fnir": [], "fmr": [], "fnmr": []}
    paths = sorted(data.glob("*/clean*"))
    for half in halves:
        for path, answer in zip(paths, identify(half, paths, top=16), strict=True):
            subject = path.parent.name

            def is_accepted(name):
                return answer.threshold is not None and verify(half, name, path).accepted  # noqa: B023

            if subject in half.classes_:
                errors["fnir"].append(answer.match != subject)
                errors["fnmr"].append(not is_accepted(subject))
            else:
                errors["fpir"].append(answer.match is not None)
                errors["fmr"] += [is_accepted(name) for name, _ in answer.candidates]
    assert any(errors["fpir"])
    assert any(errors["fmr"])
    for name, values in errors.items():
        assert getattr(result.conditions["clean"], name) == pytest.approx(np.mean(values))


def test_separable_subjects_have_low_error_rates(gei_tree, device):
    result = evaluate(gei_tree, probes="clean", device=device, **OPTIONS).open_set
    rates = result.overall
    assert (rates.probes, rates.subjects, result.conditions) == (40, 40, {"clean": rates})
    assert max(rates.fpir, rates.fnir, rates.fnmr) <= 0.1
    assert rates.fmr <= 0.02


def test_open_set_leaves_closed_set_unchanged_and_reads_each_file_once(gei_tree):
    calls = []
    result = evaluate(gei_tree, progress=lambda *call: calls.append(call), **OPTIONS).to_dict()
    assert len(calls) == SUBJECT_COUNT * len(NOISE_LEVELS)
    assert list(result.pop("open_set")["conditions"]) == ["clean", "noisy"]
    assert result == evaluate(gei_tree, method="gei").to_dict()


def test_seed_determines_the_halves(gei_tree, fitted_models):
    options = {"subjects": "p0[01]*", **OPTIONS}
    results = [evaluate(gei_tree, seed=seed, **options).open_set for seed in (None, 0, 1)]
    halves = [model.classes_ for model in fitted_models[1::3]]
    assert results[0] == results[1]
    assert halves[0] == halves[1] != halves[2]


def test_unusable_probe_is_a_miss_and_no_impostor_trial(gei_tree, tmp_path):
    data = shutil.copytree(gei_tree, tmp_path / "data", ignore=shutil.ignore_patterns("noisy*"))
    before = evaluate(data, **OPTIONS).open_set.overall
    for directory in data.iterdir():
        (directory / "broken.npy").write_text("not an array")
    result = evaluate(data, **OPTIONS).open_set
    broken, overall = result.conditions["broken"], result.overall
    assert (broken.probes, broken.fnir, broken.fnmr) == (SUBJECT_COUNT, 1, 1)
    assert (broken.fpir, broken.fmr_ci) == (None, None)
    assert (overall.fpir, overall.fmr) == (before.fpir, before.fmr)
    assert overall.fnir == pytest.approx((before.fnir + 1) / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": "p00[012]"}, "at least 4 subjects .* not 3"),
        ({"subjects": "p00[0-5]"}, "enrolls 3 of the 6 subjects, which is too few for gei"),
        ({"open_set": 5}, "open_set must be True or False, not 5"),
    ],
)
def test_invalid_open_set_request_raises(gei_tree, options, message):
    with pytest.raises(GaitError, match=message):
        evaluate(gei_tree, **OPTIONS | options)


@pytest.mark.parametrize("views", ["given", "cross"])
def test_open_set_rejects_view_modes_before_reading(tree, views):
    with pytest.raises(GaitError, match=f"cannot be combined with views='{views}'"):
        evaluate(tree, views=views, progress=lambda *_: pytest.fail("read a file"), **OPTIONS)


def test_open_set_is_in_json_and_reports(gei_tree, tmp_path):
    comparison = compare(gei_tree, [GEI(), GEI()], open_set=True, subjects="p0[01]*")
    result = comparison.results["gei"]
    assert result.open_set == evaluate(gei_tree, subjects="p0[01]*", **OPTIONS).open_set
    rates = json.loads(json.dumps(result.to_dict(), allow_nan=False))["open_set"]["overall"]
    assert rates["fmr_ci"][0] <= rates["fmr"] < rates["fmr_ci"][1]
    for reported in (result, comparison):
        texts = Page(write_report(reported, tmp_path / "report")).texts
        assert {"FPIR (target 5)", "FMR (target 1)"} <= set(texts)
        assert any(text.endswith(f"-{100 * rates['fmr_ci'][1]:.1f})") for text in texts)


@pytest.mark.parametrize("error_counts", [[0] * 12, [0] * 9 + [1, 2, 8]])
def test_repeating_probes_does_not_narrow_the_interval(error_counts):
    errors, trials = torch.tensor(error_counts), torch.full((12,), 8)
    rate, interval = estimate_rate(errors, trials, trials)
    repeated = estimate_rate(50 * errors, 50 * trials, 50 * trials)
    assert (repeated[0], *repeated[1]) == pytest.approx((rate, *interval))
    more_subjects = (counts.repeat(10) for counts in (errors, trials, trials))
    assert estimate_rate(*more_subjects)[1][1] < interval[1]


@pytest.mark.parametrize("true_rate", [0.02, 0.2])
def test_interval_covers_the_rate_when_subjects_differ(true_rate):
    generator, trials = np.random.default_rng(0), torch.full((30,), 80)
    errors = generator.binomial(80, generator.beta(2 * true_rate, 2 - 2 * true_rate, (400, 30)))
    low, high = np.array([estimate_rate(row, trials, trials)[1] for row in torch.tensor(errors)]).T
    assert np.mean((low <= true_rate) & (true_rate <= high)) >= 0.95
    assert np.mean(high - low) < 0.3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no whole gait cycle")
def test_casia_c_open_set_rates_with_default_method(data, device, monkeypatch):
    monkeypatch.setattr(open_set, "SHUFFLE_COUNT", 3)
    rates = evaluate(data / "casia-c", open_set=True, device=device).open_set.overall
    assert rates.fpir <= 0.1
    assert rates.fnir <= 0.2
