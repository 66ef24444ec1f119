import numpy as np
import pytest
import torch
from scipy import ndimage

from gaittorch.transforms.masks import dilate_masks
from tests.helpers import seeded


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 3), (9, 3), (1, 5)])
def test_dilation_matches_scipy(device, kernel_size):
    masks = torch.rand(2, 7, 20, generator=seeded()) < 0.05
    expected = ndimage.binary_dilation(masks, np.ones((1, *kernel_size)))
    np.testing.assert_array_equal(dilate_masks(masks.to(device), kernel_size).cpu(), expected)
