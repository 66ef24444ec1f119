import math

import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

import gaittorch
from gaittorch.synthetic.crowd.body import build_body, pose_legs
from gaittorch.synthetic.crowd.rendering import (
    FRAMES,
    Ellipses,
    rasterize_hulls,
    render_aligned_cycles,
    render_silhouettes,
    sample_subjects,
)
from tests.helpers import seeded

SIZE = (64, 44)
PHASES = torch.linspace(0, math.tau, 21)[:-1].view(1, 1, -1, 1)


def remove_noise(traits, **values):
    """Set a level, distant camera, and remove bags, skirts and segmentation errors."""
    zero_names = ["pitch", "roll", "path", "path_middle", "shadow", "missing_feet", "missing_head"]
    zero_names += ["mask_noise", "center_error", "outline", "bag", "backpack", "skirt"]
    values = dict.fromkeys(zero_names, 0) | {"distance": 1000, "aspect": 1, "blur": 0.008} | values
    return traits | {name: torch.full_like(traits[name], x) for name, x in values.items()}


def test_rasterized_hulls_match_scipy():
    x, y, *radii = torch.rand(4, 1, 2, 40, generator=seeded())
    ellipses = Ellipses(40 * x, 40 * y, *(3 + 2 * radius for radius in radii))
    [masks] = rasterize_hulls(ellipses, torch.tensor([[0], [1]]), 40, 40).numpy()
    angles = np.linspace(0, math.tau, 100)[:, None]
    pixels = np.stack(np.meshgrid(np.arange(40), np.arange(40)), axis=-1) + 0.5
    for frame, mask in enumerate(masks):
        x, y, half_width, half_height = (field[0, :, frame].numpy() for field in ellipses)
        contour = np.stack(
            [x + half_width * np.cos(angles), y + half_height * np.sin(angles)], axis=-1
        )
        inside = Delaunay(contour.reshape(-1, 2)).find_simplex(pixels) >= 0
        assert ((mask > 0.5) != inside).sum() <= 0.02 * inside.sum()


def test_bodies_have_adult_proportions_and_touch_the_ground():
    body = build_body(sample_subjects(50, 1, seeded()), PHASES.expand(50, -1, -1, -1))
    low, high = (body.centers[..., 2] + sign * body.radii[..., 2] for sign in (-1, 1))
    assert low.amin(1).abs().max() < 1e-6
    assert high.amax((1, 2)).sub(1).abs().max() < 0.1
    leg = pose_legs(sample_subjects(50, 1, seeded()), PHASES)
    steps = (leg.heel[:, 0] - leg.heel[:, 1])[..., 0].amax(1)
    assert steps.mean() == pytest.approx(0.39, abs=0.05)  # body heights, as for adults


def test_aligned_rendering_matches_aligned_silhouettes():
    traits = remove_noise(sample_subjects(4, 1, seeded()), view=1.2)
    direct, raw = (
        render_aligned_cycles(traits, FRAMES, SIZE),
        render_silhouettes(traits, FRAMES, FRAMES, 150),
    )
    aligned = torch.stack([gaittorch.align(masks, size=SIZE) for masks in raw])
    assert (direct - aligned).abs().sum() < 0.06 * aligned.sum()


def test_opposite_view_is_mirrored():
    traits = sample_subjects(3, 1, seeded())
    near, far = (
        render_aligned_cycles(remove_noise(traits, view=v), FRAMES, SIZE) for v in (1, 1 + math.pi)
    )
    assert (near - far.flip(3)).abs().mean() < 1e-3
    assert (near - far).abs().mean() > 0.03


def test_rendering_is_independent_of_batch_and_device(device):
    traits = sample_subjects(3, 2, seeded())
    batched = render_aligned_cycles(
        {name: x.to(device) for name, x in traits.items()}, FRAMES, SIZE
    )
    single = render_aligned_cycles({name: x[4:5] for name, x in traits.items()}, FRAMES, SIZE)
    assert (batched[4:5].cpu() - single).abs().mean() < 1e-4


def test_sequences_of_a_subject_share_body_shape_and_most_clothes():
    traits = {
        name: x.unflatten(0, (200, 2)) for name, x in sample_subjects(200, 2, seeded()).items()
    }
    assert torch.equal(*traits["thigh"].unbind(1))
    assert 0.55 < torch.eq(*traits["ease"].unbind(1)).float().mean() < 0.75
    assert not torch.eq(*traits["view"].unbind(1)).any()
