"""Random clips and augmentation. They use torch's global generator, which each worker seeds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from gaittorch.utils.validation import check_integer, check_range

MAX_DEGREES = 10.0
MAX_DISTORTION = 0.2  # a corner moves by up to half of this fraction of the frame
ERASED_AREA = (0.02, 0.2)  # fractions of the frame


class RandomClip(nn.Module):
    """Take consecutive frames of a sequence `(T, H, W)`, from a random start.

    A shorter sequence is looped, with a blank frame at each seam so that it shows no false motion.

    Args:
        frames: The clip's length.

    Examples:
        >>> RandomClip(30)(torch.ones(12, 64, 44)).shape
        torch.Size([30, 64, 44])
    """

    def __init__(self, frames: int) -> None:
        super().__init__()
        self.frames = check_integer("frames", frames, 1)

    def forward(self, walk: Tensor) -> Tensor:
        if len(walk) < self.frames:
            indices = torch.arange(self.frames, device=walk.device)
            return F.pad(walk, (0, 0, 0, 0, 0, 1))[indices % (len(walk) + 1)]
        start = int(torch.randint(len(walk) - self.frames + 1, (), device="cpu"))
        return walk[start : start + self.frames]

    def extra_repr(self) -> str:
        return f"frames={self.frames}"


def augmentation(
    *,
    frames: int | None = None,
    flip: float = 0.5,
    rotate: float = 0.2,
    perspective: float = 0.2,
    erase: float = 0.2,
) -> nn.Module:
    """Build the standard augmentation for a sequence `(T, H, W)`.

    torchvision treats the frames as one image's channels, so all get the same transform.

    Args:
        frames: The length of a `RandomClip` to take first. None keeps the entire sequence.
        flip, rotate, perspective, erase: The probability of each transform.

    Returns:
        A `torchvision.transforms.v2.Compose`.

    Raises:
        GaitError: If a probability is outside [0, 1].
    """
    probabilities = {"flip": flip, "rotate": rotate, "perspective": perspective, "erase": erase}
    for name, probability in probabilities.items():
        check_range(f"{name}, a probability,", probability, 0, 1)
    rotation = v2.RandomRotation(MAX_DEGREES, v2.InterpolationMode.BILINEAR)
    return v2.Compose(
        [
            *([] if frames is None else [RandomClip(frames)]),
            v2.RandomHorizontalFlip(flip),
            v2.RandomApply([rotation], rotate),
            v2.RandomPerspective(MAX_DISTORTION, perspective),
            v2.RandomErasing(erase, ERASED_AREA),
        ]
    )
