"""The embedding network's training step: batch sampling, augmentation, loss and validation."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gaittorch.errors import GaitError
from gaittorch.evaluation.distributed import Team
from gaittorch.ops.segments import arange_like
from gaittorch.synthetic.sampling import ParameterSampler
from gaittorch.training.checkpoint import Checkpoint
from gaittorch.training.data import WALKS, FeatureDataset
from gaittorch.training.optimizer import MuonWithAdamW

WEIGHT_DECAY = 0.1
WARMUP_FRACTION, DECAY_FRACTION = 0.01, 0.7
GLOBAL_TEMPERATURE, PART_TEMPERATURE = 0.05, 0.08
MOTION_DROPOUT = 0.12  # the probability of zeroing the motion channels, as for a precomputed GEI
VALIDATION_BATCH_SUBJECTS = 64


class RandomStream(IntEnum):
    """Independent random streams, so that any step can be replayed from its index alone."""

    WEIGHTS, SUBJECTS, HELD_OUT, VALIDATION, ORDER, SEQUENCES, AUGMENTATION = range(7)

    def make_numpy_rng(self, seed: int, *indices: int) -> np.random.Generator:
        return np.random.default_rng([seed, self, *indices])

    def make_generator(self, seed: int, *indices: int) -> torch.Generator:
        torch_seed = int(self.make_numpy_rng(seed, *indices).integers(2**32))
        return torch.Generator().manual_seed(torch_seed)


@dataclass(frozen=True)
class TrainingConfig:
    """The field names are keys of `TrainingResult.settings`. `batch` counts subjects."""

    steps: int
    batch: int
    learning_rate: float
    mixed_precision: bool
    seed: int


class ValidationResult(NamedTuple):
    """The metrics of a training run after `step` steps.

    Attributes:
        loss: The mean training loss since the previous validation. None at step 0.
        rank1: The rank-1 rate on the held-out subjects, in [0, 1]. None if there are none.
    """

    step: int
    loss: float | None
    rank1: float | None


class Trainer:
    """Trains a network one step at a time. All processes of `team` must make the same calls."""

    def __init__(
        self, network: nn.Module, config: TrainingConfig, device: torch.device, team: Team
    ) -> None:
        self.network, self.config = network.to(device).train(), config
        self.completed_steps, self.history = 0, list[ValidationResult]()
        self._device, self._team = device, team
        self._parallel_network = DistributedDataParallel(network) if team.size > 1 else network
        self._optimizer = MuonWithAdamW(
            network,
            config.steps,
            learning_rate=config.learning_rate,
            weight_decay=WEIGHT_DECAY,
            warmup_fraction=WARMUP_FRACTION,
            decay_fraction=DECAY_FRACTION,
            mixed_precision=config.mixed_precision,
        )
        # Since the last validation. It stays on the device, to avoid a wait at every step.
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._epoch, self._subject_order = -1, np.arange(0)

    def train_step(self, dataset: FeatureDataset) -> None:
        feature_maps, labels = self._sample_batch(dataset)
        with torch.autocast(self._device.type, torch.bfloat16, self.config.mixed_precision):
            embeddings = self._parallel_network(feature_maps)
        loss = compute_contrastive_loss(embeddings.float(), labels)
        self.network.zero_grad()
        loss.backward()
        self._optimizer.step()
        self._loss_sum += loss.detach()
        self.completed_steps += 1

    def validate(self, dataset: FeatureDataset | None) -> ValidationResult:
        """Append the main process's metrics to `history`, and return them."""
        self._check_finite_weights()
        step, rank1 = self.completed_steps, None
        loss = self._loss_sum.item() / (step - self.history[-1].step) if self.history else None
        self._loss_sum.zero_()
        if dataset is not None and self._team.is_main_process:
            rng = RandomStream.VALIDATION.make_numpy_rng(self.config.seed)
            rank1 = compute_validation_rank1(self.network, dataset, rng, self._device)
        self.history.append(self._team.gather(ValidationResult(step, loss, rank1))[0])
        return self.history[-1]

    def make_checkpoint(self, settings: dict[str, object]) -> Checkpoint:
        self._check_finite_weights()
        loss_sum = self._loss_sum.item()
        record = {"step": self.completed_steps, "loss": loss_sum, "history": self.history}
        return Checkpoint(settings, record, self.network.state_dict(), self._optimizer.state_dict())

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.completed_steps = checkpoint.record["step"]
        self.history = [ValidationResult(*row) for row in checkpoint.record["history"]]
        self._loss_sum.fill_(checkpoint.record["loss"])
        self.network.load_state_dict(checkpoint.network_state)
        self._optimizer.load_state_dict(checkpoint.optimizer_state, self.completed_steps)

    def _sample_batch(self, dataset: FeatureDataset) -> tuple[Tensor, Tensor]:
        """Return feature maps and labels. Each epoch shuffles the subjects and drops the rest."""
        seed, size = self.config.seed, self.config.batch
        rank, step = self._team.rank, self.completed_steps
        epoch, batch_index = divmod(step, dataset.people // size)
        if epoch != self._epoch:
            rng = RandomStream.ORDER.make_numpy_rng(seed, rank, epoch)
            self._epoch, self._subject_order = epoch, rng.permutation(dataset.people)
        subjects = dataset.take(self._subject_order[batch_index * size : (batch_index + 1) * size])
        rows = subjects.sample_rows(WALKS, RandomStream.SEQUENCES.make_numpy_rng(seed, rank, step))
        feature_maps = dataset.get_feature_maps(rows, self._device)
        labels = torch.arange(len(feature_maps), device=self._device) // WALKS
        generator = RandomStream.AUGMENTATION.make_generator(seed, rank, step)
        return _augment_feature_maps(feature_maps, generator), labels

    def _check_finite_weights(self) -> None:
        """Check in float16, the precision of the weights file."""
        if not all(weight.half().isfinite().all() for weight in self.network.parameters()):
            raise GaitError(
                f"training has diverged by step {self.completed_steps}; "
                f"use a learning_rate below {self.config.learning_rate:g}"
            )


def compute_contrastive_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the InfoNCE loss of `(n, parts, D)` unit embeddings: half global, half per part."""
    parts, is_same_subject = embeddings.transpose(0, 1), labels[:, None] == labels
    cosines = parts @ parts.mT
    logits = torch.cat([cosines.mean(0)[None] / GLOBAL_TEMPERATURE, cosines / PART_TEMPERATURE])
    negatives = logits.masked_fill(is_same_subject, -torch.inf).logsumexp(2, keepdim=True)
    is_positive = is_same_subject.clone().fill_diagonal_(False)
    losses = (F.softplus(negatives - logits) * is_positive).sum((1, 2)) / is_positive.sum()
    return (losses[0] + losses[1:].mean()) / 2


@torch.no_grad()
def compute_validation_rank1(
    network: nn.Module, dataset: FeatureDataset, rng: np.random.Generator, device: torch.device
) -> float:
    """Sample a few sequences per subject. Each in turn is the gallery, and the rest are probes."""
    rows, subject_count = dataset.sample_rows(WALKS, rng), dataset.people
    batch_starts = range(VALIDATION_BATCH_SUBJECTS, subject_count, VALIDATION_BATCH_SUBJECTS)
    was_training = network.training
    network.eval()
    batches = [
        network(dataset.get_feature_maps(batch, device)) for batch in np.split(rows, batch_starts)
    ]
    network.train(was_training)
    embeddings = torch.cat(batches).flatten(1).unflatten(0, rows.shape)
    hit_count = probe_count = 0
    for gallery_index in range(WALKS):
        predicted = (embeddings @ embeddings[:, gallery_index].T).argmax(2).cpu().numpy()
        is_probe = rows != rows[:, gallery_index, None]  # a sequence may be sampled twice
        hit_count += int((predicted == np.arange(subject_count)[:, None])[is_probe].sum())
        probe_count += int(is_probe.sum())
    return hit_count / probe_count


def _augment_feature_maps(maps: Tensor, generator: torch.Generator) -> Tensor:
    """Simulate other cameras and segmenters on `(n, 3, 64, 44)` feature maps."""

    def upsample(grid: Tensor) -> Tensor:
        return F.interpolate(grid.to(maps), maps.shape[2:], mode="bilinear")

    rng = ParameterSampler(len(maps), generator)
    maps = _apply_random_warp(maps, rng) * upsample(_sample_visibility(rng))
    gains = torch.cat([rng.sample_uniform(*x) for x in ((1, 1), (0.7, 1.05), (0.4, 1.05))], 1)
    noise = rng.sample_uniform(0, 0.07) * rng.sample_normal(3, (16, 11))
    gains[:, 1:] *= ~rng.sample_bernoulli(MOTION_DROPOUT)
    return torch.addcmul(maps, maps[:, :1], upsample(noise)) * gains.to(maps)


def _apply_random_warp(images: Tensor, rng: ParameterSampler) -> Tensor:
    """Flip, shift, scale and blur, with one resampling matrix per axis."""
    zoom = 1 + 0.008 * rng.sample_normal()
    blur = 2.5 * rng.sample_bernoulli(0.6) * rng.sample_uniform(0, 1).square()
    x_scale = rng.sample_sign() * zoom * (1 + 0.01 * rng.sample_normal())
    x_axis = x_scale, 0.4 * rng.sample_normal(), 1 + blur
    y_axis = zoom, 0.3 * rng.sample_normal(), 1 + blur * rng.sample_uniform(0.4, 1)
    for axis in (x_axis, y_axis):
        scale, shift, radius = (x[:, 0].to(images) for x in axis)
        grid = arange_like(images.shape[3], images) - (images.shape[3] - 1) / 2
        weights = (1 - (grid[:, None] - grid * scale - shift).abs() / radius).clamp_min(0)
        weights = weights / weights.sum(1, keepdim=True).maximum(0.9 * radius)
        images = (images.flatten(1, 2) @ weights).view(images.shape).mT
    return images


def _sample_visibility(rng: ParameterSampler) -> Tensor:
    """Return a coarse gain map, for stripes and patches of clothing that a segmenter misses."""
    stripes = F.interpolate(rng.sample_normal(1, (9, 1)), (17, 1), mode="bilinear")
    stripes = stripes * rng.sample_uniform(0, 1.2)
    similarity = stripes + rng.sample_normal(1, (17, 8)) * rng.sample_uniform(0, 0.7)
    missed = ((similarity - rng.sample_uniform(-0.3, 1)) * rng.sample_uniform(0, 1)).clamp(0, 0.95)
    return 1 - rng.sample_bernoulli(0.5) * missed
