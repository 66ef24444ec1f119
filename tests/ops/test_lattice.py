import numpy as np
import torch
from scipy.interpolate import RegularGridInterpolator

from gaittorch.ops.lattice import Axis, Lattice
from tests.helpers import seeded

SHAPE = (6, 14, 11)


def test_interpolation_matches_scipy(device):
    spacings = (2, 3, 5)
    lattice = Lattice(*map(Axis, SHAPE, spacings, strict=True))
    nodes = lattice.t.node_count, lattice.y.node_count, lattice.x.node_count
    field = torch.rand(nodes, generator=seeded(), dtype=torch.float64)
    interpolator = RegularGridInterpolator(
        [np.arange(n) * s for n, s in zip(nodes, spacings, strict=True)], field.numpy()
    )
    actual = lattice.interpolate(field.to(device)[None, None]).cpu()
    np.testing.assert_allclose(actual.ravel(), interpolator(np.argwhere(np.ones(SHAPE))))
