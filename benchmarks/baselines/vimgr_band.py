"""VI-MGR with gaittorch's algebra, as an unbatched NumPy loop over the base classifiers."""

import numpy as np
from scipy import linalg

from benchmarks.baselines.vimgr import compute_principal_axes


def compute_blur_modes(length, sigma, min_gain):
    """Return the 1D blur as a matrix, and its modes with a gain of at least `min_gain`."""
    kernel = np.exp(-0.5 * (np.arange(length) / sigma) ** 2)
    blur = linalg.toeplitz(kernel / (2 * kernel.sum() - 1))
    mode_count = int(np.ceil(length * np.sqrt(-2 * np.log(min_gain)) / (np.pi * sigma))) + 1
    return blur, np.linalg.eigh(blur)[1][:, -mode_count:]


def compute_passband_images(geis, dtype, scales=(3, 16, 21)):
    """Return the multiscale images in passband coordinates, with two products per scale."""
    count, height, width = geis.shape
    sigmas = [scale * height / 240 for scale in scales]
    y_modes = [compute_blur_modes(height, sigma, 8.5e-3) for sigma in sigmas]
    x_operators = [
        np.matmul(*compute_blur_modes(width, sigma, 1e-4)).astype(dtype) for sigma in sigmas
    ]
    image_rows, rows = geis.reshape(-1, width).astype(dtype, copy=False), y_modes[0][1]
    blurred = [
        (rows.T @ blur).astype(dtype) @ (image_rows @ columns).reshape(count, height, -1)
        for (blur, _), columns in zip(y_modes, x_operators, strict=True)
    ]
    return np.concatenate(blurred, axis=2)


def count_passband_votes(gallery, classes, probes, subspaces, dtype, ridge=1e-2):
    """Return the votes (P, C) for GEIs. With more classes than row modes, LDA is a whitening."""
    count, height, _ = gallery.shape
    images, probe_images = (
        compute_passband_images(gallery, dtype),
        compute_passband_images(probes, dtype),
    )
    class_count, rows = classes.max() + 1, images.shape[1]
    assert class_count > rows, f"{class_count} classes, expected more than {rows}"
    axes = compute_principal_axes(images.astype(float))[1][:, : subspaces.max() + 1].astype(dtype)

    def project(values):
        """To (eigenvector, image, row)."""
        return (axes.T @ values.reshape(-1, len(axes)).T).reshape(-1, len(values), rows)

    means = np.stack([images[classes == index].mean(0) for index in range(class_count)])
    residuals, mean = project(images - means[classes]), images.mean(0)
    centroids, probe_images = project(means - mean), project(probe_images - mean)
    scatters = residuals.mT @ residuals / count
    traces = np.einsum("eii->e", scatters)
    scatters[:, range(rows), range(rows)] += ridge / height * traces[:, None]
    variances = traces + np.square(centroids).sum(2).mean(1)

    # Only SciPy's BLAS is called in the loop: alternating with NumPy's causes thread contention.
    potrf, trtri = linalg.get_lapack_funcs(("potrf", "trtri"), dtype=dtype)
    gemm = linalg.get_blas_funcs("gemm", dtype=dtype)
    votes = np.zeros((len(probes), class_count), dtype=int)
    for subspace in np.sort(subspaces, axis=1):
        whitening = trtri(potrf(scatters[subspace].sum(0).T, lower=True)[0], lower=True)[0]
        tail_sums = variances[subspace][::-1].cumsum()[::-1]
        significant = subspace[tail_sums > 1e-5 * tail_sums[0]]
        for probe_votes, probe in zip(votes, probe_images[significant].swapaxes(0, 1), strict=True):
            differences = (centroids[significant] - probe[:, None]).reshape(-1, rows)
            whitened = gemm(1, whitening, differences.T).T.reshape(
                len(significant), class_count, rows
            )
            probe_votes[np.einsum("ncr,ncr->c", whitened, whitened).argmin()] += 1
    return votes
