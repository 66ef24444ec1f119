import pytest
import torch

from gaittorch.models.gait_fusion.network import PartNetwork
from gaittorch.models.gait_fusion.weights import save_network


@pytest.fixture(scope="session")
def small_weights(tmp_path_factory):
    """A narrow network with random weights, large enough for the output to depend on the input."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = PartNetwork(4)
        for weight in network.parameters():
            if weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight)
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    save_network(network, path)
    return path
