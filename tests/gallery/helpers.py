import json

import torch
from PIL import Image
from safetensors import safe_open

from benchmarks.inputs import make_noisy_geis
from gaittorch.io.archive import read_archive, write_archive
from tests.helpers import seeded

SIZE = (32, 22)


def people(count, each, seed=0):
    """`(count * each, H, W)` GEIs, and their labels."""
    geis = make_noisy_geis(count, each, SIZE, seed).flatten(0, 1)
    return geis, [f"p{index // each:03}" for index in range(len(geis))]


def steady_people(count, each, noise=0.02):
    """Like `people`, but only noise differs between a person's GEIs."""
    bodies, names = people(count, 1)
    geis = bodies[:, None] + noise * torch.randn(count, each, *SIZE, generator=seeded())
    return geis.clamp(0, 1).flatten(0, 1), [name for name in names for _ in range(each)]


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["gaittorch"])


def rewrite(path, change):
    """Apply `change(header, tensors)` and give the file a valid checksum, as a release would."""
    header, tensors = read_archive(path)
    tensors = {name: torch.clone(tensor) for name, tensor in tensors.items()}
    change(header, tensors)
    write_archive(path, header, tensors)


def write_people(folder, count, each, seed=0):
    """Write `p000/walk0.png` and so on: GEIs that are easy to tell apart."""
    bodies, labels = people(count, 1, seed)
    noise = 0.01 * torch.randn(each, *bodies.shape, generator=seeded())
    for walk, geis in enumerate((bodies + noise).clamp(0, 1).mul(255).byte().numpy()):
        for gei, label in zip(geis, labels, strict=True):
            (folder / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(gei).save(folder / label / f"walk{walk}.png")
    return folder


def state_summary(model):
    """The shape and the norm of each tensor that a model file would store as fitted state."""
    model.get_normalizer()
    state = model.gallery_.state_dict().items()
    return {name: [*x.shape, float(x.double().nan_to_num(0, 0, 0).norm())] for name, x in state}
