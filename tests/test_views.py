import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from benchmarks.baselines.vimgr import detect_views
from gaittorch import align, views
from gaittorch.features.templates import TemplateBatch
from gaittorch.views import (
    MirrorDetector,
    ViewDetector,
    compute_upright_thumbnails,
    entropy_image,
    leg_region,
)
from tests.helpers import seeded


def batch(geis, device):
    return TemplateBatch.from_geis(geis.to(device))


def test_entropy_is_scipys(device):
    chance = torch.linspace(0, 1, 21, dtype=torch.float64)
    expected = stats.entropy([chance, 1 - chance], base=2)
    np.testing.assert_allclose(entropy_image(chance.to(device)).cpu(), expected, atol=1e-12)


def test_legs_are_rows_below_knee():
    rows = torch.arange(200)[:, None].expand(-1, 9)
    assert torch.equal(leg_region(rows), rows[143:])


def test_nearest_reference_is_that_of_numpy_version(device):
    # On noise every reference is nearly as good, so any slip in equations 1-6 shows.
    geis = torch.rand(70, 40, 30, generator=seeded(), dtype=torch.float64)
    detector = ViewDetector().fit(batch(geis[:20], device), torch.arange(20, device=device))
    expected = detect_views(geis[:20].numpy(), np.arange(20), geis[20:].numpy())
    assert detector(batch(geis[20:], device)).tolist() == expected.tolist()


@pytest.mark.parametrize("roll", [0, 0.12, -0.12])
def test_direction_is_found_though_camera_is_rolled(device, walkers, roll):
    def filmed(walks):
        geis = torch.stack([align(walk).mean(0) for walk in walks])[:, None]
        shear = torch.tensor([[1.0, roll, 0], [0, 1, 0]]).expand(len(geis), 2, 3)
        grid = F.affine_grid(shear, geis.shape, align_corners=False)
        return batch(F.grid_sample(geis, grid, align_corners=False)[:, 0], device)

    detector = MirrorDetector()
    detector.fit(filmed(walkers.gallery))
    assert not detector(filmed(walkers.probes)).any()
    assert detector(filmed([walk.flip(2) for walk in walkers.probes])).all()


def test_symmetric_body_off_center_is_left_alone(device):
    noise = 0.05 * torch.rand(40, 64, 44, generator=seeded())
    noise[:, 4:60, 10:26] += 0.9
    detector = MirrorDetector()
    detector.fit(batch(noise[:5], device))
    assert not detector(batch(noise[5:], device)).any()


def test_large_gallery_is_sheared_upright_in_chunks(device, monkeypatch):
    assert views.MAX_GRID_SAMPLES < 2**16  # which cuDNN refuses
    samples = batch(torch.rand(20, 16, 12, generator=seeded()), device)
    assert len([*samples.iter_chunks()]) == 1  # so it is not the chunk of memory that limits them
    expected, counts, sample = compute_upright_thumbnails(samples), [], F.grid_sample

    def record_call(images, *arguments, **options):
        counts.append(len(images))
        return sample(images, *arguments, **options)

    monkeypatch.setattr(views, "MAX_GRID_SAMPLES", 8)
    monkeypatch.setattr(F, "grid_sample", record_call)
    torch.testing.assert_close(compute_upright_thumbnails(samples), expected)
    assert counts == [8, 8, 4]


def test_leaning_bar_is_sheared_upright_where_it_is(device):
    y, x = torch.meshgrid(torch.arange(32.0) - 15.5, torch.arange(32.0), indexing="ij")
    bar = torch.exp(-((x - 12 - 0.2 * y) ** 2) / 8)
    [upright] = compute_upright_thumbnails(batch(bar[None], device)).cpu().float()
    torch.testing.assert_close(
        (upright * x).sum(1) / upright.sum(1), torch.full((32,), 12.0), atol=0.01, rtol=0
    )
