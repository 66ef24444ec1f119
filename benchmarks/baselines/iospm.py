"""The reference IOSPM: scikit-fuzzy's clusters, POT's exact EMD, and SciPy's sparse CG."""

from itertools import pairwise, product

import numpy as np
import ot
import skfuzzy
from scipy import sparse
from scipy.sparse import linalg
from scipy.spatial.distance import cdist


def cluster_frame(frame, cluster_count=100, tolerance=2e-3):
    """Return the centers (K, 2) and weights of the clusters of a silhouette's pixels.

    The centers start evenly spread, and the stopping rule is gaittorch's. scikit-fuzzy's own
    random initialization and stopping rule take several times as long.
    """
    points = np.argwhere(frame > 0.5)[:, ::-1].astype(float)
    rows = np.array_split(points, 2 * cluster_count // 5)
    path = np.concatenate([row[np.argsort(row[:, 0], kind="stable")] for row in rows])
    initial_centers = path[
        ((np.arange(cluster_count) + 0.5) * len(path) / cluster_count).astype(int)
    ]
    affinity = 1 / (cdist(initial_centers, points, "sqeuclidean") + 1e-3)
    membership = affinity / affinity.sum(0)
    while True:
        centers, membership, _, _, costs, *_ = skfuzzy.cmeans(
            points.T, cluster_count, 2, 0, 4, init=membership
        )
        if 1 - costs[-1] / costs[-2] <= tolerance:
            return centers, membership.mean(1)


def make_interpolation_matrix(points, nodes, spacings):
    """Return the sparse matrix that interpolates a lattice at (n, 3) points, in t, y, x order."""
    coordinates = points / spacings
    low = np.floor(coordinates).astype(int)
    corners = low + np.array(list(product((0, 1), repeat=3)))[:, None]
    weights = (1 - np.abs(coordinates - corners)).prod(2)
    columns = np.ravel_multi_index(tuple(corners.reshape(-1, 3).T), nodes, mode="clip")
    rows = np.tile(np.arange(len(points)), 8)
    matrix = sparse.csr_array((weights.ravel(), (rows, columns)), (len(points), np.prod(nodes)))
    matrix.eliminate_zeros()
    return matrix


def make_normal_equations(points, mass, flows, damping, spacings, smoothness):
    """Return the matrix and right-hand side of equation 6. `damping` has the lattice's shape."""
    interpolator = make_interpolation_matrix(points, damping.shape, np.array(spacings))
    matrix = interpolator.T @ (interpolator * mass[:, None]) + sparse.diags_array(damping.ravel())
    index = np.arange(damping.size).reshape(damping.shape)
    identity = sparse.eye_array(damping.size, format="csr")
    for axis in range(3):
        ordered = np.moveaxis(index, axis, 0)
        difference = identity[ordered[1:].ravel()] - identity[ordered[:-1].ravel()]
        matrix += smoothness * (difference.T @ difference)
    return matrix.tocsr(), interpolator.T @ (mass[:, None] * flows)


def compute_smooth_flow(sequence, spacing=4, smoothness=1.0, background=0.02):
    """Equations 2 to 11: (T, H, W) to (T - 1, 2, H, W)."""
    points, mass, flows = [], [], []
    for time, ((x, a), (y, b)) in enumerate(pairwise(map(cluster_frame, sequence))):
        plan = ot.emd(a, b, cdist(x, y))
        source, target = plan.nonzero()
        points.append(np.column_stack([np.full(len(source), time), x[source, ::-1]]))
        mass.append(100 * plan[source, target])
        flows.append(y[target] - x[source])
    rows, columns = (
        np.minimum(np.arange(0, n - 1 + spacing, spacing), n - 1) for n in sequence.shape[1:]
    )
    damping = background * (1 - sequence[:-1, rows[:, None], columns].astype(float))
    matrix, rhs = make_normal_equations(
        *map(np.concatenate, (points, mass, flows)), damping, (1, spacing, spacing), smoothness
    )
    jacobi = sparse.diags_array(1 / matrix.diagonal())
    field = np.stack([linalg.cg(matrix, column, rtol=3.5e-4, M=jacobi)[0] for column in rhs.T])
    y_weights, x_weights = (
        np.maximum(0, 1 - np.abs(np.arange(n)[:, None] / spacing - np.arange(nodes)))
        for n, nodes in zip(sequence.shape[1:], damping.shape[1:], strict=True)
    )
    return (y_weights @ field.reshape(2, *damping.shape) @ x_weights.T).swapaxes(0, 1)


def compute_shape_distance(probe, cycles, gallery):
    """Equations 13 and 14, as a root mean over the overlap. `cycles` lists each cycle's frames."""
    minima = []
    for cycle in cycles:
        shifts = [
            [
                np.square(probe[frame] - gallery[shift + t]).sum()
                for t, frame in enumerate(cycle)
                if 0 <= shift + t < len(gallery) and probe[frame].any() and gallery[shift + t].any()
            ]
            for shift in range(-len(cycle), len(gallery))
        ]
        max_overlap = max(map(len, shifts))
        minima.append(min(np.mean(errors) for errors in shifts if 2 * len(errors) >= max_overlap))
    return np.median(np.sqrt(minima))
