"""View detection, and detection of the walking direction.

This is phase 1 of Das Choudhury and Tjahjadi, "Robust view-invariant multiscale gait recognition"
(section 3.1), whose equation numbers are used. Every method shares it.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.features.templates import TemplateBatch
from gaittorch.ops.backends import MAX_GRID_SAMPLES, compute_xlogx, transfer
from gaittorch.ops.linalg import compute_distances, compute_principal_axes
from gaittorch.ops.segments import make_chunks
from gaittorch.ops.state import AutoBufferModule

KNEE_HEIGHT = 0.285  # of the GEI's height
EIGENVECTOR_COUNT = 10  # d in equation 4
THUMBNAIL_HEIGHT = 32  # pixels; enough to tell left from right


def append_reflections(images: Tensor) -> Tensor:
    """Equation 1: `(n, H, W)`, followed by their n mirror images."""
    return torch.cat([images, images.flip(2)])


def leg_region(geis: Tensor) -> Tensor:
    """The rows of `(..., H, W)` from the knee down: the paper's segmented GEI."""
    return geis[..., -round(KNEE_HEIGHT * geis.shape[-2]) :, :]


def entropy_image(geis: Tensor) -> Tensor:
    """Equation 2: each pixel's entropy in bits, its value being its probability of foreground."""
    probability = geis.clamp(0, 1)
    return compute_xlogx(probability).add_(compute_xlogx(1 - probability)).div_(-math.log(2))


def compute_leading_axes(entropy: Tensor, mean: Tensor) -> Tensor:
    """Equation 3: the first d eigenvectors `(W, d)` of the entropy images' scatter."""
    _, axes = compute_principal_axes(entropy, mean)
    return axes[:, :EIGENVECTOR_COUNT].to(entropy.dtype).contiguous()


def compute_feature_images(entropy: Tensor, mean: Tensor, axes: Tensor) -> Tensor:
    """Equation 4, as `(d, n, rows)`. Subtracting the mean changes no distance."""
    return ((entropy - mean) @ axes).permute(2, 0, 1).contiguous()


def compute_feature_distances(probes: Tensor, references: Tensor) -> Tensor:
    """Equation 5: `(P, n)`, the sum of the Euclidean distances along each eigenvector."""
    return compute_distances(probes, references).sum(0)


def find_nearest_references(probes: Tensor, references: Tensor) -> Tensor:
    """Equation 6: the index `(P,)` of the reference that is nearest to each probe."""
    chunks = make_chunks(
        probes.shape[1], 4 * EIGENVECTOR_COUNT * references.shape[1], probes.device
    )
    return torch.cat(
        [compute_feature_distances(probes[:, part], references).argmin(1) for part in chunks]
    )


class ViewDetector(AutoBufferModule):
    """Assigns a probe the view of the reference with the nearest leg entropy."""

    mean: Tensor
    axes: Tensor
    references: Tensor  # (d, 2 * samples, leg rows)
    views: Tensor

    def fit(self, references: TemplateBatch, views: Tensor) -> Self:
        """Learn from the gallery and each sample's view index, which its reflection shares."""
        entropy = append_reflections(_compute_leg_entropy(references))
        self.mean = entropy.mean(0)
        self.axes = compute_leading_axes(entropy, self.mean)
        self.references, self.views = (
            compute_feature_images(entropy, self.mean, self.axes),
            views.repeat(2),
        )
        return self

    def forward(self, probes: TemplateBatch, allowed: list[int] | None = None) -> Tensor:
        """Return each probe's view index, chosen from `allowed` if that is given."""
        features = compute_feature_images(_compute_leg_entropy(probes), self.mean, self.axes)
        references, views = self.references, self.views
        if allowed is not None:
            is_allowed = torch.isin(views, views.new_tensor(allowed))
            references, views = references[:, is_allowed], views[is_allowed]
        return views[find_nearest_references(features, references)]


def _compute_leg_entropy(samples: TemplateBatch) -> Tensor:
    return samples.in_parts(lambda part: entropy_image(part.sample_means(leg_region(part.geis))))


class MirrorRule(AutoBufferModule, ABC):
    """Decides which probes are mirrored before they are compared with one view's subjects."""

    def fit(self, gallery: TemplateBatch) -> Tensor | None:
        """Learn the view's samples. Returns a mask of those to mirror, if any are."""
        return self.add(gallery)

    @abstractmethod
    def add(self, samples: TemplateBatch) -> Tensor | None:
        """`fit` for samples that join the gallery later."""

    @abstractmethod
    def forward(self, probes: TemplateBatch) -> Tensor:
        """Return a `(P,)` mask of the probes to mirror."""


class MirrorDetector(MirrorRule):
    """Mirrors a probe if that brings it nearer to one of a view's references.

    Legs are too symmetric to show the direction of a walk, so the whole GEI decides. It is sheared
    upright first: a rolled camera leans everyone the same way, whichever way they walk.
    """

    references: Tensor

    def add(self, samples: TemplateBatch) -> None:
        added = compute_upright_thumbnails(samples).flatten(1)
        self.references = torch.cat([*self.buffers(), added])

    def forward(self, probes: TemplateBatch) -> Tensor:
        both_directions = append_reflections(compute_upright_thumbnails(probes)).view(
            2, probes.count, -1
        )
        nearest = [
            compute_distances(both_directions[:, part], self.references.double()).amin(2)
            for part in make_chunks(probes.count, 16 * len(self.references), both_directions.device)
        ]
        original, mirrored = torch.cat(nearest, dim=1)
        return mirrored < original


def compute_upright_thumbnails(samples: TemplateBatch) -> Tensor:
    """Return small float64 GEIs, sheared so that the line through the rows' centres is vertical."""
    height = min(THUMBNAIL_HEIGHT, samples.size[0])
    size = height, max(2, round(samples.size[1] * height / samples.size[0]))

    def compute_chunk(part: TemplateBatch) -> Tensor:
        thumbnails = part.sample_means(F.adaptive_avg_pool2d(part.geis, size))
        return torch.cat([_shear_upright(chunk) for chunk in thumbnails.split(MAX_GRID_SAMPLES)])

    return samples.in_parts(compute_chunk)


def _shear_upright(thumbnails: Tensor) -> Tensor:
    thumbnails = thumbnails.double().clamp_min(0)
    terms = transfer(_make_moment_terms(*thumbnails.shape[1:]), thumbnails.device)
    sums = thumbnails.flatten(1) @ terms.flatten(1).T
    means = (sums[:, 1:] / sums[:, :1].clamp_min(1e-12))[..., None, None]  # of x, y, xy and yy
    covariance, variance = means[:, 2:].addcmul(means[:, :2], means[:, 1:2], value=-1).unbind(1)
    lean, x, y = covariance / variance.clamp_min(1e-12), terms[1], terms[2, :, :1]
    # The body stays where it is: mirroring moves one that is off centre, and that has to count.
    grid = torch.stack(torch.broadcast_tensors(x.addcmul(lean, y - means[:, 1]), y), dim=3)
    return F.grid_sample(thumbnails[:, None], grid, align_corners=True)[:, 0]


@lru_cache(maxsize=8)
def _make_moment_terms(height: int, width: int) -> Tensor:
    """`(5, H, W)` on the CPU: 1, x, y, xy and yy, where x and y run from -1 to 1."""
    sides = (torch.linspace(-1, 1, n, dtype=torch.float64, device="cpu") for n in (height, width))
    y, x = torch.meshgrid(*sides, indexing="ij")
    return torch.stack([torch.ones_like(x), x, y, x * y, y * y])
