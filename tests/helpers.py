from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from gaittorch.synthetic.person import Person, render_walk


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def clean_walk(period=24.0, **options):
    return render_walk(Person(), period=period, **({"noise": 0.0} | options))


def disc(velocity, frames=8, radius=20, size=(128, 88)):
    """A soft-edged disc that crosses the frame's centre at `velocity`, x then y."""
    y, x = torch.meshgrid(*(torch.arange(side) - side / 2 for side in size), indexing="ij")
    time = torch.arange(frames)[:, None, None] - frames / 2
    return (radius + 0.5 - torch.hypot(x - velocity[0] * time, y - velocity[1] * time)).clamp(0, 1)


def cast_of_walkers(people, views=(90,)):
    """For each person and view, two gallery walks and a probe. Lengths and frame sizes differ."""
    cast = SimpleNamespace(gallery=[], labels=[], views=[], probes=[], truth=[], probe_views=[])
    for number in range(people):
        for view in views:
            *enrolled, probe = (
                render_walk(
                    Person(number, day),
                    seed=3 * number + day,
                    frames=frames + number,
                    view=view,
                    height=height,
                    noise=0.4,
                )
                for day, (frames, height) in enumerate([(56, 70), (64, 64), (60, 76)])
            )
            cast.gallery += enrolled
            cast.labels += [f"p{number}"] * 2
            cast.views += [view] * 2
            cast.probes.append(probe)
            cast.truth.append(f"p{number}")
            cast.probe_views.append(view)
    return cast


def save_frames(folder, frames, name="{:03}.png", convert=lambda image: image):
    folder.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(np.asarray(frames), 1):
        convert(Image.fromarray(frame).convert("L")).save(folder / name.format(index))
    return folder


class Entropy(torch.nn.Module):
    """A user's own method: the entropy of each pixel over a walk, in `parts` bands of rows."""

    def __init__(self, parts=None):
        super().__init__()
        self.parts = parts

    def forward(self, walks, lengths):
        mean = walks.sum(1) / lengths[:, None, None]
        entropy = (torch.special.entr(mean) + torch.special.entr(1 - mean)).flatten(1)
        return entropy.unflatten(1, (self.parts, -1)) if self.parts else entropy
