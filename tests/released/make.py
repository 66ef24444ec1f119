"""Write this directory's files from rendered subjects, with a checkout of commit f548ee8.

    PYTHONPATH=<checkout> python make.py <output_directory>

The files stand for those that users have. Never regenerate them with later code.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import gaittorch
from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_video
from gaittorch.training import run
from tests.clips import save_video
from tests.walks.scenes import actor, clock

FRAME_SIZE = (240, 480)
TRAINING_OPTIONS = {"people": 2, "held_out": 0, "width": 1, "steps": 4, "learning_rate": 0.05}
TRAINING_OPTIONS |= {"mixed_precision": False, "device": "cpu"}


def render_rejections():
    """Return masks with one valid tracklet, and then one for each rejection reason."""

    def render_subject(subject, seconds, start_x, end_x, scale=1.0, **options):
        route = [(0, start_x, scale, 234), (seconds, end_x, scale, 234)]
        return actor(subject, clock(seconds), route, size=FRAME_SIZE, **options)

    valid = render_subject(0, 2, 1.6, 6.4, scale=3.4)
    # `prepare` stores overlapping subjects only below a third of the valid one's height.
    overlapping = render_subject(2, 3, 0.5, 2.6) | render_subject(3, 3.2, 0.7, 2.94)[5:]
    standing = render_subject(0, 3, 7, 7, still=(0, 3))
    too_short = render_subject(0, 0.48, 4, 4.5)
    vehicle, at_edge = torch.zeros(2, 50, *FRAME_SIZE, dtype=torch.bool)
    for index, mask in enumerate(vehicle):
        mask[20:46, 5 + index : 95 + index] = True
    at_edge[:, 100:126, :150] = True
    gap = torch.zeros(50, *FRAME_SIZE, dtype=torch.bool)
    scenes = valid, overlapping, standing, too_short, vehicle, at_edge
    return torch.cat([masks for scene in scenes for masks in (scene, gap)])


def write_tracklet_files(output_directory, scratch_directory):
    data_directory = scratch_directory / "data/subject"
    data_directory.mkdir(parents=True)
    save_video(data_directory / "rejections.mp4", render_rejections())
    walker = Walker(Person(1), height=0.7)
    render_video(data_directory / "color.mp4", [walker], size=(96, 192))
    result = gaittorch.prepare(data_directory.parent, scratch_directory / "prepared", device="cpu")
    assert result == (2, []), result
    for path in scratch_directory.glob("prepared/subject/*.passes"):
        shutil.copyfile(path, output_directory / path.name)


def write_training_files(output_directory):
    """Write a run's checkpoint after two steps, and its final weights."""

    def interrupt_training(stage, done, _total):
        if (stage, done) == ("Steps", 2):
            raise KeyboardInterrupt

    run.CHECKPOINT_SECONDS = 0
    path = output_directory / "network.safetensors"
    gaittorch.train(path, **TRAINING_OPTIONS)
    with suppress(KeyboardInterrupt):
        gaittorch.train(path, **TRAINING_OPTIONS, progress=interrupt_training)
    frames = (torch.arange(4 * 64 * 44).view(1, 4, 64, 44) % 97) / 96
    with torch.no_grad():
        np.save(output_directory / "embedding.npy", gaittorch.nn.GaitNet(path)(frames).numpy())


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_tracklet_files(Path(sys.argv[1]), Path(scratch))
    write_training_files(Path(sys.argv[1]))
