import numpy as np
import pytest

from gaittorch import align, read_sequence


@pytest.fixture(scope="session")
def small_tree(tree, tmp_path_factory):
    """`tree` with each sequence as one `.npy` file of 32x22 frames, which is quick to read."""
    directory = tmp_path_factory.mktemp("small_tree")
    for path in tree.glob("*/*"):
        (output_path := directory / path.relative_to(tree)).parent.mkdir(exist_ok=True)
        frames = align(read_sequence(path), size=(32, 22))
        np.save(output_path, frames.mul(255).round().byte().numpy())
    return directory
