"""One synthetic subject, and its silhouette sequence from a fixed camera."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gaittorch.synthetic.crowd.rendering import (
    NOISE_GRID_SIZE,
    render_silhouettes,
    sample_cameras,
    sample_segmentation_errors,
)
from gaittorch.synthetic.crowd.subjects import (
    Traits,
    add_coat,
    perturb_gait,
    sample_identities,
    sample_unused_accessories,
)
from gaittorch.synthetic.sampling import MeanParameterSampler, ParameterSampler

PERIOD_RANGE = (22, 28)  # frames
FIXED_CAMERA = {"pitch": 0.14, "roll": 0.0, "aspect": 1.0, "distance": 8.0, "path": 0.0}
FIXED_CAMERA |= {"path_middle": 0.0, "outline": 0.003, "shadow": 0.0, "blur": 0.01}
BAG_OFFSET = (-0.09, 0.0, 0.06)  # forward, left and up from the hip
MASK_NOISE_STD = 0.4
SALT_NOISE_FRACTION = 3e-4  # of the pixels


@dataclass(frozen=True)
class Person:
    """A synthetic subject: a body shape, a gait, hair and clothes.

    Attributes:
        number: The seed of the identity. None gives the average subject.
        day: The seed of a small perturbation of the gait. 0 gives none.
    """

    number: int | None = None
    day: int = 0

    @property
    def period(self) -> float:
        """The length of the gait cycle, in frames."""
        return float(self._make_identity_sampler().sample_uniform(*PERIOD_RANGE))

    def get_traits(self) -> Traits:
        """Return the subject's parameters on the CPU, with no carried object."""
        rng = self._make_identity_sampler()
        rng.sample_uniform(*PERIOD_RANGE)  # skip the period's draw, so no trait correlates with it
        traits = sample_identities(rng) | sample_unused_accessories(rng)
        if not self.day:
            return traits
        return perturb_gait(traits, _make_sampler(hash((self.number or 0, self.day))))

    def _make_identity_sampler(self) -> ParameterSampler:
        if self.number is None:
            return MeanParameterSampler(1, torch.Generator())
        return _make_sampler(self.number)


def render_walk(
    person: Person,
    *,
    seed: int = 0,
    frames: int = 50,
    view: float = 90.0,
    height: int = 80,
    period: float | None = None,
    bag: float = 0.0,
    coat: float = 0.0,
    noise: float = 1.0,
) -> Tensor:
    """Render a sequence of unaligned silhouettes.

    Args:
        person: The subject.
        seed: The seed of the initial phase and of the noise.
        frames: The number of frames.
        view: The walking direction in degrees: 0 is towards the camera, 90 right and 270 left.
        height: The height of an average body, in pixels.
        period: The length of the gait cycle, in frames. None uses `person.period`.
        bag: The half-width of a bag behind the hip, in body heights.
        coat: The thickness of a coat, in body heights.
        noise: The strength of contour noise, holes and salt noise. 0 gives clean masks.

    Returns:
        A bool tensor `(frames, H, W)` on the CPU. `W` grows with `frames`.

    Examples:
        >>> render_walk(Person(1), frames=25).shape
        torch.Size([25, 108, 96])
    """
    rng = _make_sampler(seed)
    traits = add_coat(person.get_traits(), coat) | sample_fixed_camera(view, rng, frames)
    traits |= {"bag": traits["bag"] + bag, "bag_offset": torch.tensor(BAG_OFFSET, device="cpu")}
    traits["mask_noise"] = noise * MASK_NOISE_STD * rng.sample_normal(frames, NOISE_GRID_SIZE)
    [masks] = render_silhouettes(traits, frames, period or person.period, height, snap=True)
    salt_rng = ParameterSampler(round(noise * SALT_NOISE_FRACTION * masks.numel()), rng.generator)
    return masks.put_(salt_rng.sample_indices(masks.numel()), masks.new_ones(salt_rng.count))


def sample_fixed_camera(view: float, rng: ParameterSampler, frame_count: int = 1) -> Traits:
    """Return camera and segmentation parameters for `FIXED_CAMERA`, at `view` degrees."""
    sampled = sample_cameras(rng) | sample_segmentation_errors(rng, frame_count)
    fixed = {name: torch.full_like(sampled["view"], value) for name, value in FIXED_CAMERA.items()}
    return sampled | fixed | {"view": torch.full_like(sampled["view"], view).deg2rad()}


def _make_sampler(seed: int) -> ParameterSampler:
    return ParameterSampler(1, torch.Generator().manual_seed(seed))
