"""The reference metric of the open-set decision, which serves every method.

It fuses the shipped network with Gabor texture, and is not fitted to the enrolled subjects. So it
cannot learn a camera as an identity, and its scale is nearly the same at every site.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from gaittorch.features.templates import GEI_NAMES, TemplateBatch
from gaittorch.gallery.outliers import COHORT_SIZE, sample_evenly
from gaittorch.models.gabor_bands.features import (
    BandLayout,
    compute_gei_thumbnails,
    compute_texture,
)
from gaittorch.models.gabor_bands.metric import BandMetric, StepImages
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from gaittorch.models.gait_fusion.network import CHANNELS, SIZE
from gaittorch.models.gait_fusion.weights import Weights, embed
from gaittorch.ops.linalg import compute_squared_distances
from gaittorch.ops.segments import make_chunks

# The constants of `gallery.decision` were measured with these.
LAYOUT = BandLayout(rows=16, columns=5, band_rows=4, band_stride=2)
NETWORK_WEIGHT = 0.5
MIN_DISTANCE = 1e-3  # rounding decides smaller ones
MAX_CACHED_SAMPLES = 2048  # at 13 KB each
FEATURE_BYTES = 60_000  # of working memory for one sample

_read_shipped_weights = cache(Weights.read)


class ReferenceMetric:
    """Computes similarities that ignore the walking direction: negative logarithms of distances.

    Args:
        gallery: Only its mean silhouette is used, at the first call. The texture is whitened by
            the effect that the simulated nuisance transforms have on it.
    """

    def __init__(self, gallery: TemplateBatch) -> None:
        self._gallery = gallery
        self._cache: dict[int, Tensor] = {}  # whitened textures, by row of the gallery's tables
        self._whitening = _TextureWhitening(LAYOUT, tuple(NUISANCE_TRANSFORMS))

    def __call__(self, probes: TemplateBatch, templates: TemplateBatch) -> Tensor:
        """Return `(P, G)` similarities of P probes to G templates."""
        if not self._whitening.is_fitted:
            gallery = self._gallery
            rows = torch.tensor(sample_evenly(range(gallery.count), COHORT_SIZE), device="cpu")
            self._whitening.fit_shape(_compute_shapes(gallery.take(rows)).mean(0, keepdim=True))
        shapes = _compute_shapes(probes)
        probe_textures = self._whitening.whiten(torch.cat([shapes, shapes.flip(-1)]))
        probe_embeddings, tables = _embed_samples(probes), []
        indices = torch.arange(templates.count, device="cpu")
        for chunk in make_chunks(templates.count, FEATURE_BYTES + 64 * probes.count, probes.device):
            samples = templates.take(indices[chunk])
            textures = self._get_textures(samples)
            distances = compute_squared_distances(probe_textures, textures) / textures.shape[2]
            # The harmonic mean lets the matching parts decide, and discounts a part under a bag.
            by_texture = distances.clamp_min_(MIN_DISTANCE).reciprocal_().mean(0).log_()
            cosines = probe_embeddings @ _embed_samples(samples).T
            by_network = -(1 - cosines).clamp_min_(MIN_DISTANCE).log_()
            either_direction = by_texture.unflatten(0, (2, -1)).amax(0)
            tables.append(either_direction.lerp_(by_network, NETWORK_WEIGHT))
        return torch.cat(tables, dim=1)

    def _get_textures(self, samples: TemplateBatch) -> Tensor:
        """Return whitened textures. A small gallery's are cached, for calibration's many folds."""
        if samples.tables is not self._gallery.tables or self._gallery.count > MAX_CACHED_SAMPLES:
            return self._whitening.whiten(_compute_shapes(samples))
        keys = range(samples.count) if samples.chosen is None else samples.chosen.tolist()
        if missing := [index for index, key in enumerate(keys) if key not in self._cache]:
            shapes = _compute_shapes(samples.take(torch.tensor(missing, device="cpu")))
            textures = self._whitening.whiten(shapes).unbind(1)
            self._cache |= zip((keys[index] for index in missing), textures, strict=True)
        return torch.stack([self._cache[key] for key in keys], dim=1)


class _TextureWhitening(BandMetric):
    factor: Tensor  # (parts, D, D): the Cholesky factor of the precision

    def fit_shape(self, shape: Tensor) -> None:
        first = torch.zeros(1, dtype=torch.long, device=shape.device)
        self.fit(StepImages((shape + shape.flip(-1)) / 2, first), first, 1, None)
        self.factor = torch.linalg.cholesky(self.precision.double()).to(shape.dtype)

    def whiten(self, shapes: Tensor) -> Tensor:
        """Map `(n, 1, 32, 22)` thumbnails to `(parts, n, D)` whitened textures."""
        return self.unfold_bands(compute_texture(shapes, LAYOUT) - self.mean) @ self.factor


def _compute_shapes(samples: TemplateBatch) -> Tensor:
    """Return `(n, 1, 32, 22)` thumbnails of the mean GEIs."""
    return samples.sample_means(compute_gei_thumbnails(samples))[:, None]


def _embed_samples(samples: TemplateBatch) -> Tensor:
    """Return `(n, D)` unit vectors, from GaitFusion's feature maps or else from the GEIs."""
    tables = {
        name: table
        for name, table in samples.tables.items()
        if name in GEI_NAMES or (name == "summary" and table.values.shape[1:] == (CHANNELS, *SIZE))
    }
    parts = embed(replace(samples, tables=tables), _read_shipped_weights()).parts
    return parts.flatten(1) / parts.shape[1] ** 0.5
