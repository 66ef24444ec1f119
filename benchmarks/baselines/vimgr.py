"""VI-MGR as the paper writes it, in float64: an FFT blur and one eigenproblem per classifier.

Terms that all classifiers have in common are computed once, and all products use BLAS.
"""

import numpy as np
from scipy import fft, linalg
from scipy.special import entr


def multiscale(geis, scales=(3, 16, 21)):
    """Equations 7 and 8: (n, H, W) to (n, H, 3W), with a zero border."""
    count, height, width = geis.shape
    sigmas = [scale * height / 240 for scale in scales]
    pad = int(np.ceil(6 * max(sigmas)))
    shape = [fft.next_fast_len(max(side, pad + 1) + pad, real=True) for side in (height, width)]
    y, x = np.meshgrid(*(fft.fftfreq(side, 1 / side) for side in shape), indexing="ij")
    kernels = [np.exp(-(x**2 + y**2) / (2 * max(sigma, 1e-3) ** 2)) for sigma in sigmas]
    gains = np.stack([fft.rfft2(kernel / kernel.sum()).real for kernel in kernels])
    images = np.empty((count, height, len(sigmas) * width))
    for start in range(0, count, 8):
        spectra = fft.rfft2(geis[start : start + 8].astype(float), shape, workers=-1)
        blurred = fft.irfft2(spectra[:, None] * gains, shape, workers=-1)[..., :height, :width]
        images[start : start + 8] = np.concatenate(blurred.swapaxes(0, 1), axis=2)
    return images


def compute_principal_axes(images):
    """Equations 3 and 9: eigenvalues, descending, and eigenvectors."""
    rows = (images - images.mean(0)).reshape(-1, images.shape[2])
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return values[::-1], vectors[:, ::-1]


def detect_views(references, views, probes):
    """Equations 1 to 6: the view of each probe's nearest reference."""

    def compute_leg_entropy(geis):
        legs = np.clip(geis[:, -round(0.285 * geis.shape[1]) :].astype(float), 0, 1)
        return (entr(legs) + entr(1 - legs)) / np.log(2)

    entropy = compute_leg_entropy(np.concatenate([references, references[:, :, ::-1]]))
    axes = compute_principal_axes(entropy)[1][:, :10]
    features = entropy @ axes
    nearest = [
        np.linalg.norm(features - probe, axis=1).sum(1).argmin()
        for probe in compute_leg_entropy(probes) @ axes
    ]
    return np.tile(views, 2)[nearest]


def compute_classifier_distances(
    gallery, classes, probes, subspaces, *, n_directions=None, ridge=1e-2
):
    """Equations 9 to 16: the distances (L, P, C) of each base classifier.

    `gallery` is (n, rows, columns), with class indices `classes`. Each probe is (cycles, rows,
    columns). `subspaces` is (L, N) eigenvector indices.
    """
    count, rows, _ = gallery.shape
    sizes = np.bincount(classes)
    direction_count = min(rows, n_directions or max(1, len(sizes) - 1))
    axes = compute_principal_axes(gallery)[1][:, : subspaces.max() + 1]
    mean = gallery.mean(0)

    def project(images):
        """To (eigenvector, image, row), so that each eigenvector's data is contiguous."""
        flat = (images - mean).reshape(-1, len(axes))
        return (axes.T @ flat.T).reshape(-1, len(images), rows)

    projected, projected_probes = project(gallery), project(np.concatenate(probes))
    centroids = np.stack([projected[:, classes == c].mean(1) for c in range(len(sizes))], axis=1)
    residuals, weighted = projected - centroids[:, classes], centroids * np.sqrt(sizes)[:, None]
    ends = np.cumsum([len(cycles) for cycles in probes])

    def compute_scatter(vectors):
        return linalg.blas.dsyrk(1 / count, vectors.reshape(-1, rows).T, lower=True)

    def embed(vectors, directions):
        flat = linalg.blas.dgemm(1, directions, vectors.reshape(-1, rows).T, trans_a=True).T
        return flat.reshape(len(vectors), -1, direction_count)

    # Only SciPy's BLAS is called in the loop: alternating with NumPy's causes thread contention.
    result = np.empty((len(subspaces), len(probes), len(sizes)))
    for distances, subspace in zip(result, subspaces, strict=True):
        within, between = compute_scatter(residuals[subspace]), compute_scatter(weighted[subspace])
        trace = max(np.trace(within), 1e-6 * np.trace(between))
        within[np.diag_indices(rows)] += ridge * trace / rows
        directions = linalg.eigh(between, within, check_finite=False)[1][:, -direction_count:]
        centers = embed(centroids[subspace], directions)
        for row, cycles in enumerate(
            np.split(embed(projected_probes[subspace], directions), ends[:-1], axis=1)
        ):
            differences = centers[:, None] - cycles[:, :, None]
            distances[row] = np.sqrt(np.einsum("ntcd,ntcd->tc", differences, differences)).mean(0)
    return result


def count_votes(distances):
    """Equation 17: (L, P, C) distances to (P, C) votes."""
    return (distances.argmin(2)[..., None] == np.arange(distances.shape[2])).sum(0)
