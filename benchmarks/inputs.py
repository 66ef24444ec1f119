"""Seeded synthetic inputs of any size."""

import tempfile
from pathlib import Path

import torch
from PIL import Image

import gaittorch
from gaittorch.features.templates import TemplateBatch
from gaittorch.synthetic.dataset import make_noisy_geis as make_noisy_geis
from gaittorch.synthetic.dataset import make_view_references as make_view_references
from gaittorch.synthetic.person import Person, render_walk


def make_raw_sequences(count, frame_size, seed=0, frames=64):
    """Return noisy, unaligned uint8 sequences, whose bodies span half of the frame height."""
    sequences = []
    for masks in _render_sequences(count, seed, frames, frame_size[0] // 2):
        # Pan the camera if the path is wider than the frame.
        windows = masks.unfold(2, min(masks.shape[2], frame_size[1] - 10), 1)
        offsets = torch.linspace(0, windows.shape[2] - 1, frames).long()
        crops = windows[torch.arange(frames), :, offsets]
        sequence = torch.zeros(frames, *frame_size, dtype=torch.uint8)
        sequence[:, 10 : 10 + crops.shape[1], 10 : 10 + crops.shape[2]] = crops * 255
        sequences.append(sequence)
    return sequences


def make_cropped_sequences(count, size, frames, seed=0):
    """Return uint8 sequences that are cropped but one pixel off center, so need alignment."""
    sequences = _render_sequences(count, seed, frames, size[0])
    return [255 * gaittorch.align(x, size=size).roll(1, 2).round().byte() for x in sequences]


def _render_sequences(count, seed, frame_count, height):
    for index in range(seed * count, (seed + 1) * count):
        yield render_walk(Person(index), seed=index, frames=frame_count, height=height, noise=0.7)


def to_template_batch(geis, device):
    """Convert `(n, H, W)` GEIs to a batch of n templates."""
    return TemplateBatch.from_geis(geis.to(device))


def make_temporary_directory():
    """Create a directory under `tempfile.tempdir`, which the runner sets and later removes."""
    return Path(tempfile.mkdtemp())


def save_png_frames(sequence):
    """Write the frames as PNG files to a new directory, and return it."""
    directory = make_temporary_directory()
    for index, frame in enumerate(sequence.numpy()):
        Image.fromarray(frame).save(directory / f"{index:03}.png")
    return directory
