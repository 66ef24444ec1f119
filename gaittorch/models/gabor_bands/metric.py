"""The whitened cosine similarity of textures in each band, and the correction of scale errors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gaittorch.models.gabor_bands.features import BandLayout, compute_asymmetry, compute_texture
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from gaittorch.ops.backends import allocate_tensor
from gaittorch.ops.lattice import make_triangle_matrix
from gaittorch.ops.linalg import invert_matrices
from gaittorch.ops.segments import Groups, arange_like, make_chunks
from gaittorch.ops.state import AutoBufferModule

MAX_SIMULATED_SUBJECTS = 64  # the nuisance transforms affect all subjects similarly
SHRINKAGE = 0.2  # of the scatter toward its diagonal
MIN_VARIANCE_RATIO = 0.05  # to the mean variance; bounds the weight of a constant feature
INVERSE_TEMPERATURE = 2.0
MIN_CHUNK_ROWS = 256  # probes or subjects; smaller matrix products are inefficient
MIN_SQUARED_NORM = 1e-24  # a single subject equals the gallery's mean, so its norm is 0
MAX_ZOOM = 0.05  # as a fraction of the height, in either direction
FULL_ZOOM_GAIN = 0.1  # in the outlier score; a zoom that gains less is applied proportionally


class StepImages(NamedTuple):
    images: Tensor  # (n, K, 32, 22)
    sample_indices: Tensor  # (n,): sample indices, ascending


class BandMetric(AutoBufferModule):
    """Whitens each band by the within-subject scatter, and compares by the cosine.

    Bands overlap, so a subject's texture takes less memory than its whitened bands. It is stored
    as it is, and the whitening of both sides is applied to the probe.

    Args:
        layout: The layout of the texture and its bands.
        changes: The keys of `NUISANCE_TRANSFORMS` to simulate.
    """

    mean: Tensor
    precision: Tensor  # (bands, d, d): the inverse of the scatter
    people: Tensor  # (C, ...): each subject's mean texture, minus `mean`
    scales: Tensor  # (bands, C): the inverse norm of each whitened band

    def __init__(self, layout: BandLayout, changes: Sequence[str]) -> None:
        super().__init__()
        self.layout, self.changes = layout, changes

    @property
    def is_fitted(self) -> bool:
        return hasattr(self, "people")

    def fit(
        self, gallery: StepImages, classes: Tensor, n_classes: int, turned: Tensor | None
    ) -> Self:
        """Fit the whitening, and each subject's mean texture.

        Args:
            gallery: The steps of all samples.
            classes, n_classes: The subject index of each sample, and the subject count.
            turned: The mask of samples that were mirrored to the common direction, or None.
        """
        subjects, images = classes[gallery.sample_indices], gallery.images
        masks = (
            None if turned is None else torch.stack([~turned, turned])[:, gallery.sample_indices]
        )
        shape = compute_texture(images[:1], self.layout).shape[1:]
        centroids = allocate_tensor((n_classes, *shape), images)
        direction_sums = images.new_zeros(2, *shape)
        band_count, _, width = self.unfold_bands(centroids[:1]).shape
        # The scatter is a sum over three sources of variation: steps, mirroring and nuisances.
        scatter = images.new_zeros(band_count, width, width)
        for chunk, steps in _chunk_by_subject(subjects, n_classes, 2 * centroids[0].nbytes):
            textures, indices = (
                compute_texture(images[steps], self.layout),
                subjects[steps] - chunk.start,
            )
            centroids[chunk] = Groups(indices, chunk.stop - chunk.start).mean(textures)
            if len(steps) > chunk.stop - chunk.start:
                step_scatter = self._compute_scatter(textures - centroids[chunk][indices])
                scatter.add_(step_scatter, alpha=1 / len(images))
            if masks is not None:
                direction_sums += torch.tensordot(masks[:, steps].to(textures), textures, 1)
        if masks is not None:
            scatter += self._compute_scatter(_estimate_mirror_bias(direction_sums, masks, subjects))
        if self.changes:
            effects = self._simulate_nuisances(_select_mean_images(images, subjects, n_classes))
            scatter.add_(self._compute_scatter(effects), alpha=len(self.changes) / len(effects))
        variances = scatter.diagonal(dim1=1, dim2=2)
        floor = (MIN_VARIANCE_RATIO * variances.mean()).clamp_min(1e-12)
        variances.add_(variances + floor, alpha=SHRINKAGE)
        self.precision, self.mean = invert_matrices(scatter), centroids.mean(0)
        self.people = centroids.sub_(self.mean)
        self.scales = self._compute_inverse_norms(self.people)
        return self

    def update(self, steps: StepImages, classes: Tensor) -> None:
        """Add or replace subjects, given all their steps. The whitening is not refitted."""
        subjects, indices = classes[steps.sample_indices].unique(return_inverse=True)
        added = (
            Groups(indices, len(subjects)).mean(compute_texture(steps.images, self.layout))
            - self.mean
        )
        old_count = len(self.people)
        new_count = max(old_count, int(subjects[-1]) + 1)
        centroids = allocate_tensor((new_count, *added.shape[1:]), added)
        scales = added.new_empty(len(self.scales), new_count)
        centroids[:old_count], scales[:, :old_count] = self.people, self.scales
        centroids[subjects], scales[:, subjects] = added, self._compute_inverse_norms(added)
        self.people, self.scales = centroids, scales

    def forward(self, probes: StepImages) -> Tensor:
        """Return the mean of `exp(2 (cosine - 1))` over the bands: `(samples, C)` in (0, 1].

        That function is convex, so matching bands dominate, and a band occluded by a bag costs
        little more than a dissimilar one.
        """
        textures = self._compute_centered_textures(probes)
        (band_count, subject_count), device = self.scales.shape, textures.device
        scores = textures.new_empty(len(textures), subject_count)
        for rows in make_chunks(
            len(textures), 16 * textures[0].nbytes, device, at_least=MIN_CHUNK_ROWS
        ):
            queries = self._make_queries(textures[rows])
            subject_bytes = 4 * band_count * (queries.shape[1] + queries.shape[2])
            for columns in make_chunks(
                subject_count, subject_bytes, device, at_least=MIN_CHUNK_ROWS
            ):
                scores[rows, columns] = self._compute_similarities(queries, columns).mean(0)
        return scores

    def score_bands(self, probes: StepImages, people: Tensor) -> Tensor:
        """Return the similarities `(bands, samples, people)` that `forward` averages, top first."""
        queries = self._make_queries(self._compute_centered_textures(probes))
        return self._compute_similarities(queries, people)

    def compute_outlier_scores(self, images: Tensor) -> Tensor:
        """Return outlier scores `(n,)`: the mean log whitened distance from the gallery mean."""
        centered = compute_texture(images, self.layout).sub_(self.mean)
        return self._compute_inverse_norms(centered).log_().mean(0).neg_()

    def _compute_centered_textures(self, probes: StepImages) -> Tensor:
        samples, indices = probes.sample_indices.unique_consecutive(return_inverse=True)
        return (
            Groups(indices, len(samples)).mean(compute_texture(probes.images, self.layout))
            - self.mean
        )

    def _make_queries(self, centered: Tensor) -> Tensor:
        weighted, inverse_norms = self._apply_precision(centered)
        return weighted.mul_(inverse_norms[..., None])

    def _compute_similarities(self, queries: Tensor, subjects: slice | Tensor) -> Tensor:
        products = queries @ self.unfold_bands(self.people[subjects]).mT
        cosines = products.mul_(self.scales[:, None, subjects]).clamp_max_(1)
        return cosines.sub_(1).mul_(INVERSE_TEMPERATURE).exp_()

    def _simulate_nuisances(self, images: Tensor) -> Tensor:
        """Return the texture differences that each transform causes, with either sign."""
        flat, count = images.flatten(0, 1), len(images)
        variants = [
            NUISANCE_TRANSFORMS[key](flat, sign) for key in self.changes for sign in (-1, 1)
        ]
        textures = compute_texture(
            torch.cat([flat, *variants]).view(-1, *images.shape[1:]), self.layout
        )
        return textures[count:].unflatten(0, (-1, count)).sub_(textures[:count]).flatten(0, 1)

    def unfold_bands(self, textures: Tensor) -> Tensor:
        """Return a view `(bands, n, d)`."""
        row_size = textures[0, 0].numel()
        size, stride = self.layout.band_rows * row_size, self.layout.band_stride * row_size
        return textures.flatten(1).unfold(1, size, stride).transpose(0, 1)

    def _compute_scatter(self, residuals: Tensor) -> Tensor:
        bands = self.unfold_bands(residuals)
        return bands.mT @ bands

    def _apply_precision(self, centered: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bands times the precision, and the inverse norms of the whitened bands."""
        bands = self.unfold_bands(centered)
        weighted = bands @ self.precision
        return weighted, torch.linalg.vecdot(weighted, bands).clamp_min_(MIN_SQUARED_NORM).rsqrt_()

    def _compute_inverse_norms(self, centered: Tensor) -> Tensor:
        result = centered.new_empty(len(self.precision), len(centered))
        row_bytes = 8 * centered[0].nbytes
        for chunk in make_chunks(
            len(centered), row_bytes, centered.device, at_least=MIN_CHUNK_ROWS
        ):
            result[:, chunk] = self._apply_precision(centered[chunk])[1]
        return result


def _chunk_by_subject(
    subjects: Tensor, subject_count: int, step_bytes: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield chunks of subjects, each with the indices of all their steps."""
    ordered, order = subjects.sort(stable=True)
    chunks = make_chunks(subject_count, step_bytes * len(order) // subject_count, order.device)
    ends = torch.searchsorted(ordered, subjects.new_tensor([chunk.stop for chunk in chunks[:-1]]))
    return zip(chunks, order.tensor_split(ends.tolist()), strict=True)


def _select_mean_images(images: Tensor, subjects: Tensor, subject_count: int) -> Tensor:
    """Return the mean images of subjects at even quantiles of the silhouette area.

    That selection is independent of the labels and of the gallery's order.
    """
    areas = Groups(subjects, subject_count).mean(images.flatten(1).sum(1).double())
    count = min(MAX_SIMULATED_SUBJECTS, subject_count)
    ranks = (2 * torch.arange(count, device=images.device) + 1) * subject_count // (2 * count)
    selected = areas.argsort()[ranks]
    steps = torch.isin(subjects, selected).nonzero()[:, 0]
    return Groups((subjects[steps, None] == selected).byte().argmax(1), count).mean(images[steps])


def _estimate_mirror_bias(sums: Tensor, masks: Tensor, subjects: Tensor) -> Tensor:
    """Return the mean texture difference between mirrored and unmirrored steps, as one row.

    Mirroring also reverses the perspective. Mirrored subjects have that bias in common, and would
    attract every mirrored probe.

    Args:
        sums: `(2, ...)`, the texture sums of the unmirrored and of the mirrored steps.
        masks: `(2, steps)` bool, which steps those are.
        subjects: `(steps,)` subject indices.
    """
    bias = (sums.movedim(0, -1) / masks.sum(1).clamp_min(1)).movedim(-1, 0).diff(dim=0)
    min_subject_count = min(len(subjects[mask].unique()) for mask in masks)
    # With one subject in a direction, the difference is mostly identity, which must be preserved.
    return bias if min_subject_count > 1 else compute_asymmetry(bias) * min_subject_count


def estimate_zooms(metric: BandMetric, shapes: StepImages, count: int) -> Tensor:
    """Return the zoom `(count,)` that moves each sample toward the gallery mean; 0 if none does.

    Occluded feet or a shadow make alignment misjudge the scale, which moves edges too far for a
    linear metric to ignore. The subjects' textures are not used, so no subject can bias the zoom.
    """
    means = Groups(shapes.sample_indices, count).mean(shapes.images)
    zooms = means.new_tensor([0, -MAX_ZOOM, MAX_ZOOM])
    scores = metric.compute_outlier_scores(
        apply_zoom(means.repeat(3, 1, 1, 1), zooms.repeat_interleave(count))
    )
    gains = scores[:count] - scores[count:].view(2, count)
    return zooms[1:] @ (gains / FULL_ZOOM_GAIN).clamp_(0, 1)


def apply_zoom(images: Tensor, zooms: Tensor) -> Tensor:
    """Shrink each of `(n, K, H, W)` by the factor `1 + zoom`, about the center of its top edge."""

    def make_resampler(length: int, origin: float) -> Tensor:
        pixels = arange_like(length, images)
        sources = torch.addcmul(pixels, pixels - origin, zooms[:, None])
        return make_triangle_matrix(sources[:, None], pixels)

    height, width = images.shape[2:]
    return make_resampler(height, -0.5) @ images @ make_resampler(width, (width - 1) / 2).mT
