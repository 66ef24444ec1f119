import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.errors import GaitWarning, UnusableWalkError
from gaittorch.synthetic.crowd.rendering import render_sprites
from gaittorch.synthetic.person import Person, sample_fixed_camera
from gaittorch.synthetic.sampling import ParameterSampler
from gaittorch.synthetic.video import Walker, render_frames
from gaittorch.video.background import LOOKAHEAD_SECONDS, compute_masked_median, compute_median
from gaittorch.video.decoding import FrameBatch
from gaittorch.video.network import WEIGHTS
from gaittorch.video.registration import register_frames
from gaittorch.video.segmentation import subtract_background
from tests.helpers import seeded
from tests.video.helpers import compute_iou, render_crossing, to_batches


def segment(frames):
    return torch.cat([masks for _, masks in subtract_background(to_batches(frames), "a")]).cpu()


def make_texture(size):
    sampler = ParameterSampler(1, seeded())
    return 0.5 + 0.1 * (
        sampler.sample_smooth_noise(size, (4, 4), 3) + sampler.sample_smooth_noise(size, (12, 12))
    )


@pytest.mark.parametrize("count", [1, 3, 5, 15])
def test_median_matches_torch(count):
    images = torch.randint(9, (count, 3, 20, 20), generator=seeded())
    assert torch.equal(compute_median(images), images.median(0, keepdim=True).values)


def test_registration_recovers_camera_motion_despite_an_occluder():
    scene, angle = make_texture((64, 96)), math.radians(1)
    motion = torch.tensor([[1.01, -angle / 1.5, 0.03], [angle * 1.5, 1.01, -0.02], [0, 0, 1]])
    grid = F.affine_grid(motion.inverse()[None, :2], scene.shape, align_corners=False)
    frame = 0.8 * F.grid_sample(scene, grid, padding_mode="border", align_corners=False)
    frame[:, :, 10:55, 30:45] = 0.05
    registration = register_frames(scene, frame)
    torch.testing.assert_close(registration.motion[0], motion, atol=0.005, rtol=0)
    assert (registration.apply(scene) - frame).abs().median() < 0.003


def test_masks_exclude_shadows(device):
    frames, expected = render_crossing(seed=1)
    masks = segment(frames.to(device))
    assert compute_iou(masks, expected) > 0.85
    assert masks[:, 88:].sum() < 0.01 * expected.sum()


def test_subject_in_every_frame_of_a_short_clip_is_segmented():
    frames, expected = (tensor[25:55] for tensor in render_crossing(seed=1))
    assert expected.flatten(1).any(1).all()
    assert compute_iou(segment(frames), expected) > 0.8


@pytest.mark.parametrize(("empty_frames", "min_iou"), [(0, 0.75), (24, 0.85)])
def test_approaching_subject_is_not_absorbed_into_the_background(empty_frames, min_iou):
    walker = Person().get_traits() | sample_fixed_camera(0, ParameterSampler(1, seeded()))
    covers = (render_sprites(walker, 25, 80).alphas[0] > 0.5).float()
    expected = torch.zeros(empty_frames + 100, 1, 108, 72)
    for index in range(100):
        zoom = torch.tensor([[[1.0, 0, 0], [0, 1, 0]]]) * (1.6 - index / 160)
        grid = F.affine_grid(zoom, (1, 1, 108, 72), align_corners=False)
        expected[empty_frames + index] = F.grid_sample(
            covers[None, None, index % 25], grid, align_corners=False
        )
    expected = F.pad(expected, (40, 40))
    frames = (
        render_crossing((108, 152), 1, seconds=0.04)[0]
        .float()
        .lerp(torch.tensor(20.0), expected)
        .byte()
    )
    assert compute_iou(segment(frames), expected[:, 0] > 0.5) > min_iou


def test_masked_median_ignores_occluded_pixels_and_interpolates_missing_ones():
    images = torch.linspace(0, 1, 20).expand(5, 3, 4, 20)
    occluded = torch.zeros(5, 1, 4, 20, dtype=torch.bool)
    occluded[1:, ..., 2:6] = occluded[:3, ..., 7] = occluded[..., 10:15] = True
    torch.testing.assert_close(
        compute_masked_median(images.masked_fill(occluded, 1), occluded), images[:1]
    )


def test_segmentation_tolerates_exposure_change_and_camera_drift():
    frames, expected = render_crossing(seed=2)
    time = torch.linspace(0, 1, len(frames))
    shifts = (2 * torch.sin(9 * time)).round().long().tolist()
    exposed = (frames * (0.6 + 0.5 * time).view(-1, 1, 1, 1)).byte()
    frames, expected = (
        torch.stack([x.roll(s, -1) for x, s in zip(tensor, shifts, strict=True)])[..., 2:-2]
        for tensor in (exposed, expected)
    )
    assert compute_iou(segment(frames), expected) > 0.8


def test_empty_noisy_scene_gives_empty_masks():
    noise = 0.03 * torch.randn(40, 3, 96, 128, generator=seeded())
    assert not segment((255 * (make_texture((96, 128)) + noise)).clamp(0, 255).byte()).any()


def test_near_and_far_subjects_are_both_segmented():
    walkers = [Walker(Person(), -1, height=0.75), Walker(Person(), -2, True, 0.16, 0.4)]
    frames, expected = map(
        torch.stack,
        zip(*render_frames(walkers, size=(400, 900), seconds=1.6, seed=1), strict=False),
    )
    masks = segment(frames)
    for side in (slice(0, 660), slice(660, None)):
        assert compute_iou(masks[:24, :, side], expected[:24, :, side]) > 0.75


def test_camera_motion_raises_or_warns():
    scene = (255 * make_texture((96, 400))[0]).clamp(0, 255).byte()
    panning = torch.stack([scene[:, :, 4 * n : 4 * n + 128] for n in range(68)])
    with pytest.raises(UnusableWalkError, match=r"the camera moves.*'pretrained'"):
        segment(panning)
    with pytest.warns(GaitWarning, match=r"the camera moves for [23]\.\d of 6\.8 seconds"):
        assert not segment(torch.cat([panning[:1].expand(104, -1, -1, -1), panning])).any()


def test_lookahead_buffer_is_bounded():
    frames, start_times = render_crossing()[0][:1].expand(8, -1, -1, -1), []

    def generate_batches():
        while True:
            start_times.append(len(start_times) * 8 / 25)
            yield FrameBatch(frames, start_times[-1] + torch.arange(8).double() / 25)

    for _, (batch, _) in zip(range(40), subtract_background(generate_batches(), "a"), strict=False):
        assert start_times[-1] - batch.times[0] < LOOKAHEAD_SECONDS + 0.5


def test_simulated_gpu_gives_the_same_masks():
    frames = render_crossing(seed=1)[0][25:49]
    with simulate_gpu() as device:
        masks = segment(frames.to(device))
    assert compute_iou(masks, segment(frames)) > 0.95


def test_weights_file_is_under_2_mb():
    assert WEIGHTS.stat().st_size < 2e6
