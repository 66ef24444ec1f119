import pytest
import torch
import torch.nn.functional as F

from gaittorch import align, cycle_geis
from gaittorch.models.gabor_bands.features import compute_cycle_poses, compute_thumbnails
from gaittorch.transforms.cycles import find_sequence_cycles
from tests.helpers import clean_walk, seeded


def compute_poses(sequence, period):
    return compute_cycle_poses(sequence, find_sequence_cycles(sequence, period))


def compute_mean_poses(period, device, start=0):
    sequence = align(clean_walk(period, frames=3 * round(period)).to(device))
    return compute_poses(sequence[start:], period).mean((0, 1))


def test_thumbnails_match_antialiased_interpolation_inside_border(device):
    images = torch.rand(2, 128, 88, generator=seeded()).to(device)
    expected = F.interpolate(images[None], (32, 22), mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(compute_thumbnails(images)[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1])


def test_thumbnails_ignore_blank_margins(device):
    images = torch.rand(2, 64, 44, generator=seeded()).to(device)
    torch.testing.assert_close(
        compute_thumbnails(F.pad(images, (10, 10))), compute_thumbnails(images)
    )


def test_first_phase_has_widest_stride(device):
    legs = compute_mean_poses(24, device)[:, 24:30].sum(1)
    spread = legs @ torch.linspace(-1, 1, 22, device=device).abs() / legs.sum(1)
    assert spread[0] > 1.2 * spread[1:].max()


@pytest.mark.parametrize(("period", "start"), [(24, 5), (16, 0), (50, 0)])
def test_poses_are_invariant_to_period_and_start_frame(device, period, start):
    expected = compute_mean_poses(24, device)
    phase_distance = (expected[0] - expected[1]).norm()
    assert (compute_mean_poses(period, device, start) - expected)[0].norm() < 0.2 * phase_distance


def test_poses_average_to_gei(device):
    sequence = align(clean_walk(frames=48).to(device))
    expected = compute_thumbnails(cycle_geis(sequence, 24))
    torch.testing.assert_close(
        compute_poses(sequence, 24).mean((1, 2)), expected, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("frames", "blank"), [(1, slice(0)), (24, slice(12, 24))])
def test_blank_step_uses_frames_of_other_step(device, frames, blank):
    sequence = align(clean_walk(frames=24).to(device))[:frames]
    sequence[blank] = 0
    assert (compute_poses(sequence, 24).amax((3, 4)) > 0.99).all()
