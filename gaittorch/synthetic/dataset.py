"""Synthetic data sets: a `<subject>/<sequence>/` tree of PNG frames, and GEIs for benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.io.workers import map_in_workers
from gaittorch.synthetic.crowd.rendering import render_silhouettes
from gaittorch.synthetic.crowd.subjects import (
    Traits,
    add_coat,
    perturb_gait,
    sample_identities,
    sample_unused_accessories,
)
from gaittorch.synthetic.person import PERIOD_RANGE, Person, render_walk, sample_fixed_camera
from gaittorch.synthetic.sampling import ParameterSampler
from gaittorch.transforms.alignment import align

SUBJECT_COUNT = 16
VIEWS = (0, 45, 90)  # degrees
CONDITIONS = ("gallery1", "gallery2", "normal", "bag", "coat")
FRAME_COUNT = 64
HEIGHT_RANGE = (64, 80)  # pixels
PATH_LENGTH = 1.0  # body heights; the viewing angle changes slightly along the path
MAX_VIEW_ERROR = 5.0  # degrees
BASIS_GEI_COUNT = 24


class _SequenceJob(NamedTuple):
    directory: Path
    traits: Traits
    period: float
    height: int


def check_empty_directory(directory: Path) -> None:
    if directory.exists() and any(directory.iterdir()):
        raise GaitError(f"{directory} is not empty; choose a new or empty directory")


def write_dataset(
    folder: Path,
    *,
    people: int = SUBJECT_COUNT,
    views: tuple[int, ...] = VIEWS,
    seed: int = 0,
    workers: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Render five sequences per subject and view, as `person01/gallery1-view090/001.png`.

    Args:
        folder: A new or empty output directory.
        people: The number of subjects.
        views: The walking directions in degrees: 0 is towards the camera, and 90 right.
        seed: The seed of the subjects and the noise.
        workers: The number of rendering processes. It does not affect the files.
        progress: Called with the number of finished sequences and the total.

    Raises:
        GaitError: If `folder` is not empty.
    """
    check_empty_directory(folder)
    generator = torch.Generator().manual_seed(seed)
    subject_rng, rng = ParameterSampler(people, generator), ParameterSampler(1, generator)
    identities = sample_identities(subject_rng)
    periods = subject_rng.sample_uniform(*PERIOD_RANGE).flatten().tolist()

    def sample_job(subject: int, view: int, condition: str) -> _SequenceJob:
        traits = perturb_gait({name: x[subject, None] for name, x in identities.items()}, rng)
        traits = _apply_condition(traits, condition, rng) | _sample_camera(view, rng)
        directory = folder / f"person{subject + 1:02}" / f"{condition}-view{view:03}"
        height = round(float(rng.sample_uniform(*HEIGHT_RANGE)))
        return _SequenceJob(directory, traits, periods[subject], height)

    jobs = [sample_job(*key) for key in product(range(people), views, CONDITIONS)]
    for done, _ in enumerate(map_in_workers(_write_sequences, jobs, workers), 1):
        if progress is not None:
            progress(done, len(jobs))


def _apply_condition(traits: Traits, condition: str, rng: ParameterSampler) -> Traits:
    accessories = sample_unused_accessories(rng)
    if condition == "bag":
        accessories["bag"] = rng.sample_uniform(0.06, 0.1)
        accessories["backpack"] = rng.sample_uniform(0.03, 0.06)
    return add_coat(traits, rng.sample_uniform(0.01, 0.022) * (condition == "coat")) | accessories


def _sample_camera(view: int, rng: ParameterSampler) -> Traits:
    camera = sample_fixed_camera(view, rng, FRAME_COUNT)
    heading = torch.deg2rad(view + rng.sample_uniform(-MAX_VIEW_ERROR, MAX_VIEW_ERROR))
    return camera | {"view": heading, "path": torch.full_like(heading, PATH_LENGTH)}


def _write_sequences(jobs: Sequence[_SequenceJob]) -> Iterator[Path]:
    for directory, traits, period, height in jobs:
        with torch.inference_mode():
            [masks] = render_silhouettes(traits, FRAME_COUNT, period, height)
        directory.mkdir(parents=True)
        for index, mask in enumerate(masks.numpy(), 1):
            Image.fromarray(mask).save(f"{directory}/{index:03}.png", "PNG")
        yield directory


def make_noisy_geis(people: int, each: int, size: tuple[int, int], seed: int = 0) -> Tensor:
    """Return GEIs `(people, each, H, W)` that blend a few rendered ones, as rendering is slow."""
    generator = torch.Generator().manual_seed(seed)
    identity = torch.randn(people, 1, BASIS_GEI_COUNT, generator=generator)
    variation = 0.3 * torch.randn(people, each, BASIS_GEI_COUNT, generator=generator)
    geis = torch.tensordot((2 * (identity + variation)).softmax(2), _render_basis_geis(size), 1)
    return geis.add_(torch.randn(geis.shape, generator=generator), alpha=0.03).clamp_(0, 1)


def make_view_references(size: tuple[int, int], seed: int = 0) -> tuple[Tensor, list[int]]:
    """Return the average subject's GEIs `(11, H, W)` in CASIA-B's views, and those angles."""
    angles = list(range(0, 181, 18))
    return torch.stack([_render_gei(Person(), seed, size, view) for view in angles]), angles


@cache
def _render_basis_geis(size: tuple[int, int]) -> Tensor:
    # VI-MGR detects the view from the legs, which a skirt would hide.
    subjects = islice(
        (x for x in map(Person, count()) if not x.get_traits()["skirt"]), BASIS_GEI_COUNT
    )
    return torch.stack([_render_gei(subject, seed, size) for seed, subject in enumerate(subjects)])


def _render_gei(subject: Person, seed: int, size: tuple[int, int], view: float = 90) -> Tensor:
    masks = render_walk(subject, seed=seed, frames=round(subject.period), view=view, noise=0.5)
    return align(masks, size=size).mean(0)
