import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.open_set import claims
from gaittorch import GEI, VIMGR, GaitError, calibrate, identify
from gaittorch.gallery import calibration
from gaittorch.gallery.calibration import fit_margin_tail
from gaittorch.gallery.gallery import Gallery
from tests.gallery.helpers import people, steady_people
from tests.helpers import seeded


def compute_exceedance(count, repeats, scale, rate=0.05):
    """The mean probability that a new exponential margin exceeds a fitted threshold."""
    galleries = torch.empty(300, count, dtype=torch.float64).exponential_(
        1 / scale, generator=seeded()
    )
    tails = [fit_margin_tail(margins.repeat(repeats), count, count, rate) for margins in galleries]
    return np.mean([math.exp(-(x + width * math.log(1 / rate - 1)) / scale) for x, width in tails])


@pytest.mark.parametrize(("count", "scale"), [(10, 0.4), (28, 0.35), (200, 0.3), (2000, 3.0)])
def test_fitted_tail_keeps_rate_for_another_distribution(count, scale):
    # Exponential margins vary more than real ones, whose deviation is 0.6 of their mean.
    assert 0.02 < compute_exceedance(count, 1, scale) < 0.07


def test_repeated_sequences_of_subject_count_once():
    assert compute_exceedance(5, 4, 0.5) == pytest.approx(compute_exceedance(5, 1, 0.5), abs=0.01)


@pytest.mark.parametrize("each", [1, 2])
def test_new_impostors_pass_at_about_target_rates(each, device):
    geis, labels = people(1200, each)
    model = GEI(device=device).fit(geis[: 300 * each], labels[: 300 * each])
    calibrate(model, fpir=0.1, fmr=0.02)
    impostors = list(map(model.template, geis[300 * each :: each]))
    # Margins are wider among the fewer subjects of a refit, which errs on the strict side.
    assert (
        0.04 < np.mean([answer.match is not None for answer in identify(model, impostors)]) < 0.13
    )
    # `verify` reserves a factor for a subject who attracts impostors.
    assert 0.001 < claims(model, impostors)[0].mean() < 0.025


def fit_recordings(geis, labels, recordings):
    model = GEI(device="cpu").fit(geis, labels)
    return model.fit_store(replace(model.gallery_.store, recordings=recordings))


def test_miss_rate_is_estimated_only_from_other_recordings():
    geis, labels = steady_people(12, 4)
    samples = torch.arange(48)
    for recordings in (None, samples // 4):
        assert calibrate(fit_recordings(geis, labels, recordings)).identify.miss_rate is None
    assert calibrate(fit_recordings(geis, labels, samples // 2)).identify.miss_rate < 0.2
    # The second recording shows another subject. Its tracklets match only each other.
    mixed = torch.where(
        (samples % 4 < 2)[:, None, None], geis, people(12, 1, seed=5)[0][samples // 4]
    )
    assert calibrate(fit_recordings(mixed, labels, samples // 2)).identify.miss_rate > 0.8


@pytest.mark.parametrize(("count", "refits"), [(6, 6), (20, 8), (120, 4)])
def test_folds_hold_out_whole_subjects_and_recordings(count, refits, monkeypatch):
    geis, labels = people(count, 3)
    model = fit_recordings(geis, labels, torch.arange(len(geis)))
    make_shortlist, seen = Gallery.make_shortlist, []

    def record_fold(refit, probes, top_k):
        assert set(refit.store.templates.chosen.tolist()).isdisjoint(probes.chosen.tolist())
        assert len(refit.store) + probes.count == len(geis)
        seen.append(set(labels) - set(refit.store.subjects.names))
        return make_shortlist(refit, probes, top_k)

    monkeypatch.setattr(Gallery, "make_shortlist", record_fold)
    assert calibrate(model).identify.trials == len(geis)
    assert len(seen) == refits
    assert sorted(name for held_out in seen for name in held_out) == sorted(set(labels))


@settings(max_examples=3, phases=[Phase.generate])
@given(order=st.permutations(range(24)), names=st.permutations(range(12)))
def test_order_and_names_change_no_threshold_or_score(order, names):
    geis, labels = people(13, 2)
    first = VIMGR(n_subspaces=20).double().fit(geis[:24], labels[:24])
    second = VIMGR(n_subspaces=20).double().fit(geis[order], [names[i // 2] for i in order])
    for found, expected in zip(calibrate(second), calibrate(first), strict=True):
        assert found == pytest.approx(expected, abs=1e-6)
    for found, expected in zip(*(identify(m, list(geis)) for m in (second, first)), strict=True):
        renamed = {names[int(name[1:])]: score for name, score in expected.candidates}
        assert dict(found.candidates) == pytest.approx(renamed)


@pytest.mark.parametrize(
    ("count", "each", "identify_needs", "verify_needs"),
    [
        (4, 9, "at least 5 subjects enrolled in the view, not 4", "at least 5 subjects"),
        (5, 1, "at least 10 enrolled sequences for a rate of 5%, not 5", "at least 50 comparisons"),
        (9, 1, "at least 10 enrolled sequences for a rate of 5%, not 9", None),
        (5, 2, None, "at least 50 comparisons"),
        (6, 2, None, None),
        (8, 1, "at least 10", None),
        (10, 1, None, None),
    ],
)
def test_small_gallery_reports_its_requirement(count, each, identify_needs, verify_needs):
    found = calibrate(GEI().fit(*people(count, each)))
    for threshold, needs in zip(found, (identify_needs, verify_needs), strict=True):
        assert (threshold.score is None) == (needs is not None)
        assert (threshold.needs or "").startswith(needs or "")


def test_large_gallery_is_sampled_by_one_refit(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_EXHAUSTIVE_SUBJECTS", 20)
    model, refitted, sizes = (
        fit_recordings(*steady_people(400, 2), torch.arange(800)),
        Gallery.refit,
        [],
    )
    monkeypatch.setattr(
        Gallery,
        "refit",
        lambda g, store, **kw: sizes.append(len(store)) or refitted(g, store, **kw),
    )
    threshold, _ = calibrate(model, fpir=0.5, fmr=0.1)
    assert (threshold.trials, len(sizes)) == (80, 1)
    assert 440 <= sizes[0] < 640  # minus 80 impostors, and a sequence of up to 200 others
    assert threshold.miss_rate < 0.5


def test_new_fit_discards_thresholds_and_keeps_rates():
    model = GEI().fit(*people(10, 2))
    loose = calibrate(model, fpir=0.3).identify
    assert model.fit(*people(10, 2)).calibration_ is None
    assert calibrate(model).identify == loose
    assert calibrate(model, fpir=0.05).identify.score > loose.score


@pytest.mark.parametrize("rates", [{"fpir": 5}, {"fmr": 0}, {"fpir": float("nan")}])
def test_rate_must_be_fraction(rates):
    with pytest.raises(GaitError, match=r"(fpir|fmr) must be from"):
        calibrate(GEI().fit(*people(2, 1)), **rates)
