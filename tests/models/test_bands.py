import pytest
import torch

from gaittorch import GaborBands, GaitError, align, cycle_geis, gait_period


def compute_mean_gei(sequence):
    aligned = align(sequence)
    return cycle_geis(aligned, gait_period(aligned)).mean(0)


@pytest.fixture(scope="module")
def model(walkers, device):
    return GaborBands(device=device).fit(walkers.gallery, walkers.labels)


@pytest.mark.parametrize("mirrored_indices", [[0], [0, 1], [0, 1, 2, 3], [1, 3, 5, 7, 9, 11]])
def test_gallery_may_mix_walking_directions(walkers, device, mirrored_indices):
    gallery = [
        x.flip(2) if index in mirrored_indices else x for index, x in enumerate(walkers.gallery)
    ]
    fitted = GaborBands(device=device).fit(gallery, walkers.labels)
    probes = walkers.probes + [probe.flip(2) for probe in walkers.probes]
    assert fitted.predict(probes) == walkers.truth * 2


def test_probe_batch_may_mix_geis_and_sequences(model, walkers):
    sequence, gei = walkers.probes[0], compute_mean_gei(walkers.probes[1])
    batched = model.decision_function([sequence, gei])
    separate = torch.cat([model.decision_function([probe]) for probe in (sequence, gei)])
    torch.testing.assert_close(batched, separate, atol=1e-4, rtol=0)
    assert batched.argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("gei_count", [1, 2, 12])
def test_gallery_may_mix_geis_and_sequences(walkers, device, gei_count):
    gallery = [*map(compute_mean_gei, walkers.gallery[:gei_count]), *walkers.gallery[gei_count:]]
    fitted = GaborBands(device=device).fit(gallery, walkers.labels)
    assert fitted.predict(walkers.probes) == walkers.truth


def test_simulated_bag_raises_genuine_score_with_bag(model, walkers, device):
    with_bag = align(walkers.probes[2])
    with_bag[:, 32:60, 22:40] = 1
    unsimulated = GaborBands(ignore=(), device=device).fit(walkers.gallery, walkers.labels)
    scores = [fitted.decision_function([with_bag])[0] for fitted in (model, unsimulated)]
    assert scores[0].argmax() == 2
    assert scores[0][2] > scores[1][2]


def test_identical_geis_give_finite_scores(walkers, device):
    gei = compute_mean_gei(walkers.gallery[0])
    fitted = GaborBands(ignore=(), device=device).fit([gei] * 4, [0, 0, 1, 1])
    assert fitted.decision_function([gei, compute_mean_gei(walkers.probes[1])]).isfinite().all()


def test_unknown_nuisance_name_raises():
    with pytest.raises(GaitError, match="unknown transform 'hat'; choose from shift"):
        GaborBands(ignore=["coat", "hat"])
