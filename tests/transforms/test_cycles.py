from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gaittorch import GaitError, align, cycle_geis, gait_period
from gaittorch.synthetic.person import Person, render_walk
from tests.helpers import clean_walk, seeded


@pytest.mark.parametrize("view", [90, 270, 60])
@pytest.mark.parametrize("period", [9.5, 13, 21.3, 26, 35, 66, 80])  # 10 to 60 frames per second
def test_period_matches_the_rendered_period(device, period, view):
    sequence = align(
        clean_walk(period, frames=round(2.6 * period), view=view, noise=1.0).to(device)
    )
    assert gait_period(sequence) == pytest.approx(period, rel=0.04)


@pytest.mark.slow
def test_period_is_rarely_doubled_in_near_frontal_views(device):
    ratios = []
    cases = product([0, 18, 36, 162, 198, 342], [13, 24, 28, 50], range(2))
    for subject, (view, period, _) in enumerate(cases):
        frames = render_walk(
            Person(subject), seed=subject, period=period, frames=3 * period, view=view, noise=0.5
        )
        ratios.append(gait_period(align(frames.to(device), size=(64, 44))) / period)
    assert np.mean(np.abs(np.array(ratios) - 1) < 0.05) >= 0.9


@pytest.mark.parametrize("width", [22, 44, 66])
@pytest.mark.parametrize(("view", "options"), [(90, {}), (90, {"coat": 0.04}), (18, {})])
def test_period_does_not_depend_on_the_pixel_aspect_ratio(view, options, width):
    frames = align(render_walk(Person(8), period=24, frames=72, view=view, **options))
    stretched = F.interpolate(frames[None], (64, width), mode="area")[0]
    assert gait_period(stretched) == pytest.approx(24, rel=0.05)


def test_blank_frames_still_count_as_time(device):
    sequence = align(clean_walk(26, frames=80).to(device))
    sequence[20:29] = sequence[50:53] = 0
    assert gait_period(sequence) == pytest.approx(26, rel=0.03)


def test_long_sequence_may_change_its_period():
    sequence = torch.cat(
        [align(clean_walk(p, frames=400, height=40), size=(32, 22)) for p in (24, 25, 26)]
    )
    assert gait_period(sequence) == pytest.approx(25, abs=1.2)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_standing_still_has_no_period(device, noise):
    assert gait_period(align(clean_walk(1e9, frames=60, noise=noise).to(device))) is None


@pytest.mark.parametrize("frames", [1, 2, 5, 10, 16, 20])
def test_partial_cycle_is_not_mistaken_for_a_full_one(frames):
    period = gait_period(align(clean_walk(26, frames=frames)))
    assert period is None or period > frames


def test_each_gei_is_the_mean_of_its_cycle(device):
    sequence = torch.rand(30, 9, 8, generator=seeded())
    expected = sequence.numpy().reshape(3, 10, 9, 8).mean(1)
    np.testing.assert_allclose(cycle_geis(sequence.to(device), 10.2).cpu(), expected, atol=1e-6)


@pytest.mark.parametrize(("frames", "cycles"), [(24, 1), (33, 1), (40, 2), (55, 2), (100, 4)])
def test_gei_of_a_periodic_sequence_does_not_depend_on_its_length(frames, cycles):
    cycle = torch.rand(24, 9, 8, generator=seeded())
    geis = cycle_geis(cycle.repeat(5, 1, 1)[:frames], 24)
    torch.testing.assert_close(geis, cycle.mean(0).expand(cycles, -1, -1))


def test_blank_frames_and_mostly_blank_cycles_are_ignored(device):
    sequence = torch.rand(30, 9, 8, generator=seeded()).to(device)
    sequence[8:19] = 0
    torch.testing.assert_close(
        cycle_geis(sequence, 10), torch.stack([sequence[:8].mean(0), sequence[20:].mean(0)])
    )


@pytest.mark.parametrize("period", [None, 50])
def test_sequence_without_a_full_cycle_gives_one_gei(period):
    sequence = torch.rand(7, 9, 8, generator=seeded())
    torch.testing.assert_close(cycle_geis(sequence, period), sequence.mean(0, keepdim=True))


@pytest.mark.parametrize(
    ("convert", "max_value"),
    [
        (torch.Tensor.numpy, 1),
        (torch.Tensor.bool, 1),
        (lambda sequence: 255 * sequence.byte(), 255),
    ],
)
def test_array_and_mask_inputs_match_float_input(convert, max_value):
    sequence = align(clean_walk(24, frames=48)).round()
    assert gait_period(convert(sequence)) == gait_period(sequence)
    torch.testing.assert_close(
        cycle_geis(convert(sequence), 24), max_value * cycle_geis(sequence, 24)
    )


@pytest.mark.parametrize("stage", [gait_period, lambda sequence: cycle_geis(sequence, 10)])
@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (torch.ones(9, 9), "expected frames"),
        (torch.ones(0, 9, 9), "no frames"),
        (torch.zeros(20, 9, 9), "blank"),
        (torch.full((20, 9, 9), torch.nan), "NaN"),
    ],
)
def test_invalid_sequence_is_rejected(stage, sequence, message):
    with pytest.raises(GaitError, match=message):
        stage(sequence)


@pytest.mark.parametrize("period", [0, -3, float("nan"), "24"])
def test_invalid_period_is_rejected(period):
    with pytest.raises(GaitError, match="period must be"):
        cycle_geis(torch.ones(20, 9, 9), period)
