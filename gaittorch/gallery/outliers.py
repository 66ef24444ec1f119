"""Find templates that are unlike the rest of a gallery, by their GEIs, which every method keeps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.ops.linalg import compute_distances
from gaittorch.views import leg_region

type SimilarityFunction = Callable[[TemplateBatch, TemplateBatch], Tensor]
"""Returns the `(P, G)` reference similarities of P probes to G templates."""

DESCRIPTOR_HEIGHT = 32  # pixels, at least
COHORT_SIZE = 256  # samples that represent a gallery
GROWTH_ROUNDS = 3
# One subject's reference similarity is about 0.5 across 45 degrees, and over 1.3 within a view.
MAX_SECONDARY_SIMILARITY = 1.2


class OutlierLimits(NamedTuple):
    """The ratios that a secondary sample exceeds. A median distance is one to the cohort."""

    to_gallery: float  # its median distance, over the median sample's
    to_subject: float  # its median distance, over that of its subject's most typical sample
    isolation: float  # its distance to every typical sample, over the median sample's


BODY_LIMITS, LEG_LIMITS = OutlierLimits(1.2, 1.1, 0.85), OutlierLimits(1.3, 1.15, 1.0)


def sample_evenly[T](items: Sequence[T], limit: float) -> list[T]:
    """Return at most `ceil(limit)` evenly spaced items."""
    count = min(len(items), math.ceil(limit))
    return [items[index * len(items) // count] for index in range(count)]


def compute_shape_descriptors(samples: TemplateBatch) -> Tensor:
    """Return `(n, h, w)` float64 subsampled mean GEIs, which ignore the walking direction."""
    height, width = samples.size
    step = max(1, height // DESCRIPTOR_HEIGHT)
    rows, columns = slice(step // 2, None, step), slice((width - 1) % step // 2, None, step)
    small = samples.in_parts(lambda part: part.sample_means(part.geis[:, rows, columns].double()))
    return small + small.flip(2)


def compute_median_distances(descriptors: Tensor) -> Tensor:
    """Return `(n,)`: each of `(n, D)` descriptors' median distance to a cohort of them."""
    return compute_distances(descriptors, descriptors[_select_cohort(descriptors)]).median(1).values


def find_secondary_samples(store: LabeledTemplates, reference: SimilarityFunction) -> Tensor:
    """Return an `(n,)` CPU mask of the samples that show their subject from an unusual angle.

    Such a sample would attract every probe from that angle, whoever it shows. A subject's most
    typical sample is never among them.
    """
    samples, codes = store.templates, store.subjects.codes
    bodies, subjects = compute_shape_descriptors(samples), codes.to(samples.device)
    # The legs show an angle best, unless a robe hides them.
    by_legs = _find_isolated(leg_region(bodies).flatten(1), subjects, LEG_LIMITS)
    by_body = _find_isolated(bodies.flatten(1), subjects, BODY_LIMITS)
    by_legs, by_body = torch.stack([by_legs, by_body]).cpu()
    mask = torch.where(torch.isin(codes, codes[by_legs]), by_legs, by_body)
    is_typical = ~mask
    # The reference metric is costlier, so it only confirms the candidates.
    for subject in codes[mask].unique():
        rows, others = (((codes == subject) & x).nonzero()[:, 0] for x in (mask, is_typical))
        similarities = reference(samples.take(rows), samples.take(others))
        mask[rows] = similarities.amax(1).cpu() < MAX_SECONDARY_SIMILARITY
    return mask


def _find_isolated(descriptors: Tensor, subjects: Tensor, limits: OutlierLimits) -> Tensor:
    cohort = _select_cohort(descriptors)
    table = compute_distances(descriptors, descriptors[cohort])
    distances = table.median(1).values
    smallest = distances.scatter_reduce(0, subjects, distances, "amin", include_self=False)[
        subjects
    ]
    rows = torch.arange(len(subjects), device=subjects.device) * (distances == smallest)
    most_typical = torch.zeros_like(rows).scatter_reduce_(0, subjects, rows, "amax")[subjects]
    own_distances = torch.linalg.vector_norm(descriptors - descriptors[most_typical], dim=1)
    median = distances.median()
    is_isolated = distances > torch.maximum(
        limits.to_gallery * median, limits.to_subject * smallest
    )
    is_isolated &= own_distances > limits.isolation * median
    # The tail of a continuous distribution is linked to its typical samples through neighbors.
    is_neighbor = table < limits.isolation * median
    for _ in range(GROWTH_ROUNDS):
        is_isolated &= ~(is_neighbor & ~is_isolated[cohort]).any(1)
    return is_isolated


def _select_cohort(descriptors: Tensor) -> Tensor:
    """Return the indices of at most `COHORT_SIZE` descriptors, regardless of their order."""
    return descriptors.sum(1).argsort(stable=True)[:: -(-len(descriptors) // COHORT_SIZE)]
