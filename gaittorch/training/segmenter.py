"""Train the default segmenter's network on rendered scenes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from gaittorch.io.workers import start_loader
from gaittorch.ops.backends import Device, has_fast_bfloat16, resolve_device
from gaittorch.training.optimizer import MuonWithAdamW
from gaittorch.training.scenes import SceneBatch, SceneGenerator
from gaittorch.video.network import MaskNet

STEP_COUNT = 13_000
BATCH_SIZE = 16
SUBJECT_COUNT = 1000
BACKGROUND_COUNT = 512
PEAK_LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.03
WARMUP_FRACTION, DECAY_FRACTION = 0.02, 0.6


@dataclass(frozen=True)
class _SceneDataset(Dataset[SceneBatch]):
    """One batch per step. Each has its own seed, so the result is independent of the workers."""

    scene_generator: SceneGenerator
    seed: int

    def __getitem__(self, step: int) -> SceneBatch:
        seed = int(np.random.default_rng([self.seed, step]).integers(2**32))
        return self.scene_generator.sample_batch(BATCH_SIZE, torch.Generator().manual_seed(seed))


def train_segmenter(
    step_count: int = STEP_COUNT,
    *,
    subject_count: int = SUBJECT_COUNT,
    background_count: int = BACKGROUND_COUNT,
    seed: int = 0,
    device: Device = None,
    worker_count: int = 0,
    loss_callback: Callable[[int, float], None] | None = None,
) -> MaskNet:
    """Return a trained network, on the CPU. `loss_callback` gets each step, from 1, and loss."""
    device, generator = resolve_device(device), torch.Generator().manual_seed(seed)
    dataset = _SceneDataset(SceneGenerator(generator, subject_count, background_count), seed)
    batches = start_loader(dataset, worker_count, batch_size=None, sampler=range(step_count))
    mixed_precision = has_fast_bfloat16(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = MaskNet().to(device)
    optimizer = MuonWithAdamW(
        network,
        step_count,
        learning_rate=PEAK_LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        warmup_fraction=WARMUP_FRACTION,
        decay_fraction=DECAY_FRACTION,
        mixed_precision=mixed_precision,
        adamw_prefixes=("head",),
    )
    for step, batch in enumerate(batches, 1):
        frames, backgrounds, masks = (images.to(device) for images in batch)
        with torch.autocast(device.type, torch.bfloat16, mixed_precision):
            logits = network(frames, backgrounds)
        loss = F.binary_cross_entropy_with_logits(logits.float(), masks)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        if loss_callback is not None:
            loss_callback(step, loss.item())
    return network.cpu()


@torch.no_grad()
def evaluate_segmenter(
    network: Callable[[Tensor, Tensor], Tensor], batch_count: int = 32, seed: int = 1
) -> float:
    """Return the masks' intersection over union, on new subjects and backgrounds."""
    generator = torch.Generator().manual_seed(seed)
    scene_generator = SceneGenerator(generator, 2 * batch_count, 2 * batch_count)
    intersection = union = 0
    for _ in range(batch_count):
        frames, backgrounds, masks = scene_generator.sample_batch(BATCH_SIZE, generator)
        predicted, expected = network(frames, backgrounds) > 0, masks > 0.5
        intersection += int((predicted & expected).sum())
        union += int((predicted | expected).sum())
    return intersection / union
