"""Render RGB videos of synthetic subjects who walk across a procedural background."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.io.workers import map_in_workers
from gaittorch.synthetic.crowd.body import Part, compute_stride_length
from gaittorch.synthetic.crowd.rendering import GROUND_MARGIN, render_sprites
from gaittorch.synthetic.dataset import check_empty_directory
from gaittorch.synthetic.person import Person, sample_fixed_camera
from gaittorch.synthetic.sampling import MeanParameterSampler, ParameterSampler
from gaittorch.video.annotation import write_video

TEXTURE_CELL_SIZES = ((1, 1), (2, 2), (1, 6), (4, 4), (3, 24), (24, 2), (10, 10), (40, 40))
MAX_RECTANGLE_COUNT = 12  # in a background
FRAME_RATE = 25  # frames per second
POSES_PER_CYCLE = 50
SENSOR_NOISE_STD = 2  # on a scale of 0 to 255
SHADOW_HEIGHT = 0.12  # body heights
SHADOW_OPACITY = 0.4
SHADOW_SHEAR = 3  # columns per row

DEMO_SUBJECTS = ("ann", "bo", "cy", "di", "ed", "flo")
DEMO_IMPOSTOR = "a stranger"
DEMO_DIRECTIONS = ("in", "out")
GALLERY_VIDEO_SIZE, PROBE_VIDEO_SIZE = (120, 200), (136, 240)
IMPOSTOR_START_SECONDS = 4.5


@dataclass(frozen=True)
class Walker:
    """The trajectory of a subject who crosses the frame in side view.

    Attributes:
        person: The subject.
        start: The time at which the subject enters the frame, in seconds.
        leftward: Whether the subject walks from right to left.
        height: The height of an average body, as a fraction of the frame height.
        ground: The y coordinate of the feet, as a fraction of the frame height.
    """

    person: Person
    start: float = 0.0
    leftward: bool = False
    height: float = 0.6
    ground: float = 0.88


def render_video(
    path: str | os.PathLike[str],
    walkers: Sequence[Walker],
    *,
    size: tuple[int, int] = (180, 320),
    seconds: float | None = None,
    seed: int = 0,
) -> None:
    """Render a video file at 25 frames per second.

    Args:
        path: The output file. Its suffix selects the format: .mp4, .mov, .mkv or .webm.
        walkers: The subjects and their trajectories.
        size: The frame height and width, in pixels.
        seconds: The duration. None ends the video when the last subject has left the frame.
        seed: The seed of the background, the clothing colors and the noise.

    Raises:
        GaitError: If the suffix is not supported.
    """
    frames = render_frames(walkers, size=size, seconds=seconds, seed=seed)
    timed_frames = (
        (torch.stack(frame.unbind(), dim=2).numpy(), index / FRAME_RATE)
        for index, (frame, _) in enumerate(frames)
    )
    write_video(Path(path), timed_frames, FRAME_RATE)


def render_frames(
    walkers: Sequence[Walker],
    *,
    size: tuple[int, int] = (180, 320),
    seconds: float | None = None,
    seed: int = 0,
    pan: float = 0.0,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each uint8 frame `(3, H, W)` and its ground-truth bool mask `(H, W)`, on the CPU.

    Args:
        walkers, size, seconds, seed: See `render_video`.
        pan: The background's horizontal shift in pixels per frame, to simulate a panning camera.
    """
    rng = ParameterSampler(1, torch.Generator().manual_seed(seed))
    background = 40 + 180 * sample_backgrounds(rng, size)[0]
    sprites = [_Sprite(walker, size, rng) for walker in sorted(walkers, key=lambda w: w.ground)]
    if pan:
        background = torch.cat([background, background.flip(2)], dim=2)
    noise = SENSOR_NOISE_STD * rng.sample_normal(1, (2 * size[0], size[1]))[0]
    frame_count = max(s.exit_frame for s in sprites) if seconds is None else seconds * FRAME_RATE
    for index in range(math.ceil(frame_count)):
        frame = background.roll(-round(pan * index), 2)[:, :, : size[1]]
        mask = torch.zeros(size, dtype=torch.bool, device="cpu")
        for sprite in sprites:
            sprite.draw(frame, mask, index)
        frame += noise.narrow(1, int(rng.sample_indices(size[0])), size[0])
        yield frame.clamp_(0, 255).byte(), mask


class _Sprite:
    """One subject's pre-rendered gait cycle, which `draw` composites into frames."""

    def __init__(self, walker: Walker, size: tuple[int, int], rng: ParameterSampler) -> None:
        self.walker, self.period = walker, walker.person.period
        height, ground_y = round(walker.height * size[0]), walker.ground * size[0]
        camera = sample_fixed_camera(
            270 if walker.leftward else 90, MeanParameterSampler(1, rng.generator)
        )
        traits = walker.person.get_traits() | camera
        [self.alphas], [self.parts] = render_sprites(traits, POSES_PER_CYCLE, height)
        row_count, self.width = self.alphas.shape[1:]
        self.top = round(ground_y + GROUND_MARGIN * height) - row_count
        self.shadow_top = round(ground_y - GROUND_MARGIN * SHADOW_HEIGHT * height) - 1
        self.shadow_gains = 1 - SHADOW_OPACITY * _project_shadows(self.alphas)
        self.speed = float(compute_stride_length(traits)) * height / self.period  # pixels per frame
        self.path_length = size[1] + self.width
        self.exit_frame = walker.start * FRAME_RATE + self.path_length / self.speed
        shirt, trousers, dark = (sample_colors(rng, 0.05, x).flatten() for x in (0.9, 0.4, 0.15))
        skin = torch.tensor([0.8, 0.6, 0.5], device="cpu")
        colors = {Part.HEAD: skin, Part.HANDS: skin, Part.HAIR: dark, Part.SHOES: dark}
        colors |= {Part.SHINS: trousers, Part.THIGHS: trousers, Part.TRUNK: shirt}
        self.palette = 255 * torch.stack([colors.get(part, 0.85 * shirt) for part in Part], dim=1)

    def draw(self, frame: Tensor, mask: Tensor, frame_index: int) -> None:
        elapsed_frames = frame_index - self.walker.start * FRAME_RATE
        distance = round(elapsed_frames * self.speed)
        if not 0 < distance < self.path_length:
            return
        left = (self.path_length - distance if self.walker.leftward else distance) - self.width
        pose = round(POSES_PER_CYCLE * elapsed_frames / self.period) % POSES_PER_CYCLE
        target, source = _clip_patch(self.shadow_top, left, self.shadow_gains[pose], mask)
        frame[:, *target] *= self.shadow_gains[pose][source]
        target, source = _clip_patch(self.top, left, self.alphas[pose], mask)
        alpha, parts = self.alphas[pose][source], self.parts[pose][source]
        colors = self.palette.index_select(1, parts.flatten().long()).unflatten(1, parts.shape)
        frame[:, *target].lerp_(colors, alpha)
        mask[target] |= alpha > 0.5


def _project_shadows(alphas: Tensor) -> Tensor:
    """Flip, flatten and shear `(poses, H, W)` masks into their shadows on the ground."""
    row_count = max(1, round(SHADOW_HEIGHT * alphas.shape[1]))
    shadows = F.interpolate(alphas.flip(1)[None], (row_count, alphas.shape[2]), mode="area")[0]
    rows = F.pad(shadows, (0, SHADOW_SHEAR * row_count)).unbind(1)
    return torch.stack([row.roll(SHADOW_SHEAR * y, 1) for y, row in enumerate(rows)], dim=1)


def _clip_patch(top: int, left: int, patch: Tensor, image: Tensor) -> tuple[tuple[slice, ...], ...]:
    """Return the intersection of `image` and a patch at `(top, left)`, as slices of each."""
    image_slices, patch_slices = [], []
    for start, length, limit in zip((top, left), patch.shape, image.shape, strict=True):
        low, high = (min(max(edge, 0), limit) for edge in (start, start + length))
        image_slices.append(slice(low, high))
        patch_slices.append(slice(low - start, high - start))
    return tuple(image_slices), tuple(patch_slices)


def sample_colors(rng: ParameterSampler, min_intensity: float, max_intensity: float) -> Tensor:
    """Return RGB colors `(count, 3, 1, 1)`. Most have low saturation, as in real scenes."""
    tint = rng.sample_normal(3) * rng.sample_log_uniform(0.03, 0.5)
    return (rng.sample_uniform(min_intensity, max_intensity) * tint.exp()).clamp(0, 1)


def sample_textures(rng: ParameterSampler, size: tuple[int, int]) -> Tensor:
    """Return multiscale noise `(count, 1, H, W)` of about unit variance."""
    weights = rng.sample_uniform(0, 1, len(TEXTURE_CELL_SIZES)) ** 3
    weights = weights / weights.norm(dim=1, keepdim=True)
    layers = [
        weight * rng.sample_smooth_noise(size, cell_size)
        for weight, cell_size in zip(weights.split(1, dim=1), TEXTURE_CELL_SIZES, strict=True)
    ]
    return 1.4 * torch.stack(layers).sum(0)


def sample_backgrounds(rng: ParameterSampler, size: tuple[int, int]) -> Tensor:
    """Return RGB images `(count, 3, H, W)` in [0, 1]: a wall, a floor and textured rectangles."""
    y, x = torch.arange(size[0], device="cpu")[:, None], torch.arange(size[1], device="cpu")
    texture = sample_textures(rng, size)

    def sample_surface(pattern: Tensor) -> Tensor:
        return sample_colors(rng, 0.1, 0.9) * (1 + rng.sample_log_uniform(0.008, 0.25) * pattern)

    horizon = rng.sample_uniform(-0.3, 0.95) * size[0] + 0.04 * rng.sample_normal() * x
    wall = sample_surface(sample_textures(rng, size))
    images = wall.lerp(sample_surface(texture), (y - horizon).clamp(0, 1))
    rectangle_probability = rng.sample_uniform(-0.3, 1)
    for _ in range(MAX_RECTANGLE_COUNT):
        angle = rng.sample_uniform(0, math.pi) * rng.sample_bernoulli(0.3)
        dy, dx = y - rng.sample_uniform(0, size[0]), x - rng.sample_uniform(0, size[1])
        rotated_x = dx * angle.cos() + dy * angle.sin()
        rotated_y = dy * angle.cos() - dx * angle.sin()
        alpha = torch.minimum(
            rng.sample_log_uniform(0.7, size[1]) - rotated_x.abs(),
            rng.sample_log_uniform(0.7, size[0] / 2) - rotated_y.abs(),
        ).clamp_(0, 1)
        surface = sample_surface(texture)
        images.lerp_(surface, alpha * (rng.sample_uniform(0, 1) < rectangle_probability))
    return (images * (1 + 0.1 * rng.sample_smooth_noise(size, size))).clamp_(0, 1)


class DemoVideos(NamedTuple):
    staff: Path  # the gallery directory, with `<subject>/<direction>.mp4`
    corridor: Path  # the probe video
    probe_subjects: tuple[str, ...]  # in order of appearance


def write_demo_videos(
    directory: Path,
    *,
    seed: int = 0,
    workers: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> DemoVideos:
    """Write the demo's videos, each with its own background, to a new or empty directory."""
    check_empty_directory(directory)
    names, enrolled_name = (*DEMO_SUBJECTS, DEMO_IMPOSTOR), DEMO_SUBJECTS[1]
    videos = DemoVideos(
        directory / "staff", directory / "corridor.mp4", (enrolled_name, DEMO_IMPOSTOR)
    )

    def make_walker(name: str, day: int, leftward: bool, start: float = 0) -> Walker:
        return Walker(Person(seed * len(names) + names.index(name), day), start, leftward, 0.7)

    scenes = [
        (videos.staff / name / f"{way}.mp4", [make_walker(name, day, way == "out")])
        for name, (day, way) in product(DEMO_SUBJECTS, enumerate(DEMO_DIRECTIONS))
    ]
    probe_walkers = [
        make_walker(enrolled_name, len(DEMO_DIRECTIONS), False),
        make_walker(DEMO_IMPOSTOR, 0, True, IMPOSTOR_START_SECONDS),
    ]
    scenes.append((videos.corridor, probe_walkers))
    jobs = [
        (path, walkers, seed * len(scenes) + index, path == videos.corridor)
        for index, (path, walkers) in enumerate(scenes, 1)
    ]
    for done, _ in enumerate(map_in_workers(_write_demo_jobs, jobs, workers), 1):
        if progress is not None:
            progress(done, len(jobs))
    return videos


def _write_demo_jobs(jobs: Sequence[tuple[Path, list[Walker], int, bool]]) -> Iterator[Path]:
    for path, walkers, seed, is_probe in jobs:
        size = PROBE_VIDEO_SIZE if is_probe else GALLERY_VIDEO_SIZE
        path.parent.mkdir(parents=True, exist_ok=True)
        with torch.inference_mode():
            render_video(path, walkers, size=size, seed=seed)
        yield path
