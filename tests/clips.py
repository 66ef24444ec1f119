"""Small synthetic videos for tests."""

from functools import cache

import torch
import torch.nn.functional as F

from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import FRAME_RATE, Walker, render_frames
from gaittorch.video.annotation import write_video

SIZE = (96, 192)
CAST = [Person(subject_index) for subject_index in range(6)]


@cache
def scene(*walkers, seed=0, seconds=None):
    """Return frames and true masks. The first subject's colors depend only on `seed`."""
    frames, masks = zip(*render_frames(walkers, size=SIZE, seed=seed, seconds=seconds), strict=True)
    return torch.stack(frames), torch.stack(masks)


def walker(subject_index, **options):
    return Walker(CAST[subject_index], height=0.7, **options)


def render_masks(subject_index, leftward=False, height=0.7):
    return scene(Walker(CAST[subject_index], leftward=leftward, height=height))[1]


def concatenate_masks(*sequences):
    """Concatenate mask sequences, with one second of empty frames after each."""
    return torch.cat([F.pad(masks, (0, 0, 0, 0, 0, FRAME_RATE)) for masks in sequences])


def save_video(path, frames):
    """Write RGB frames `(T, 3, H, W)` or bool masks `(T, H, W)`, and return `path`."""
    if frames.dtype == torch.bool:
        frames = 255 * frames[:, None].byte().expand(-1, 3, -1, -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    images = frames.permute(0, 2, 3, 1).numpy()
    write_video(
        path, ((image, index / FRAME_RATE) for index, image in enumerate(images)), FRAME_RATE
    )
    return path
