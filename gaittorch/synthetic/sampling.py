"""Seeded random parameters that broadcast against batches of images."""

import torch
import torch.nn.functional as F
from torch import Tensor


class ParameterSampler:
    """Samples a value for each of `count` items, as a CPU tensor `(count, channels, 1, 1)`."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self.count = count
        self.generator = generator

    def sample_uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        values = torch.rand(self.count, channels, 1, 1, generator=self.generator, device="cpu")
        return low + (high - low) * values

    def sample_log_uniform(self, low: float, high: float) -> Tensor:
        return low * (high / low) ** self.sample_uniform(0, 1)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return self.sample_uniform(0, 1) < probability

    def sample_sign(self, positive_probability: float = 0.5) -> Tensor:
        return 2 * self.sample_bernoulli(positive_probability) - 1

    def sample_normal(self, channels: int = 1, size: tuple[int, int] = (1, 1)) -> Tensor:
        return torch.randn(self.count, channels, *size, generator=self.generator, device="cpu")

    def sample_indices(self, limit: int) -> Tensor:
        """Return `(count,)` integers in `[0, limit)`."""
        return torch.randint(limit, (self.count,), generator=self.generator, device="cpu")

    def sample_smooth_noise(
        self, size: tuple[int, int], cell_size: tuple[int, int], channels: int = 1
    ) -> Tensor:
        """Return normal noise of `size`, interpolated from a grid with cells of `cell_size`."""
        grid_size = (size[0] // cell_size[0] + 2, size[1] // cell_size[1] + 2)
        return F.interpolate(self.sample_normal(channels, grid_size), size, mode="bilinear")


class MeanParameterSampler(ParameterSampler):
    """Returns the mean of each uniform and normal distribution instead of a sample."""

    def sample_uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return torch.full((self.count, channels, 1, 1), (low + high) / 2, device="cpu")

    def sample_normal(self, channels: int = 1, size: tuple[int, int] = (1, 1)) -> Tensor:
        return torch.zeros(self.count, channels, *size, device="cpu")
