"""GaitFusion's network, and its input: three feature maps of a sequence of any length.

The maps are the mean silhouette, and its regression slopes on the spread of the legs and on that
spread's rate of change. None needs the gait period, or depends on the speed or the frame rate.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaittorch.features.encoder import AlignedSequences, Encoder, Features
from gaittorch.features.templates import TemplateBatch
from gaittorch.models.gabor_bands.features import compute_thumbnails
from gaittorch.ops.segments import Groups, arange_like
from gaittorch.transforms.cycles import get_leg_rows

TABLE_NAME = "summary"  # of the feature maps, in templates and model files
SIZE = (64, 44)
CHANNELS = 3
CHANNEL_GAINS = (2.0, 4.0, 4.0)  # scale each feature map to about unit magnitude
HEAD_ROWS, SHIN_ROWS = slice(0, 9), slice(46, 58)  # without the feet, which have shadows
MIN_SPREAD_DEVIATION = 0.003  # body heights; a smaller variation is mostly noise
MAX_Z_SCORE = 2.0  # so that a corrupted frame weighs no more than a long stride

WIDTH = 32
PARTS, OUTPUT_COLUMNS = 8, 6  # the size of the last convolution's output
EMBEDDING_DIM = 32  # per part
CONTEXT_DIM = 16  # enough to encode the view, and too small to make the parts redundant


def compute_feature_maps(sequences: Tensor) -> Tensor:
    """Map `(B, T, H, W)` to `(B, 3, 64, 44)`, ignoring blank frames such as padding."""
    weights = _compute_frame_weights(_sum_leg_columns(sequences), sequences.shape[2])
    maps = (weights @ sequences.flatten(2)).unflatten(2, sequences.shape[2:])
    return compute_thumbnails(maps, SIZE)


class FeatureMapEncoder(Encoder):
    """`compute_feature_maps`, without a padded copy of the sequences."""

    names = (TABLE_NAME,)
    flips, ready_geis, in_workers, in_sections = True, "bare", True, True

    def forward(self, walks: AlignedSequences) -> Features:
        # Padding changes the summation order. In float64 that does not reach the result.
        legs = walks.spans.pad(_sum_leg_columns(walks.frames)).double()
        weights = _compute_frame_weights(legs, walks.frames.shape[1]).to(walks.frames)
        return {
            TABLE_NAME: compute_thumbnails(walks.spans.sum_weighted(walks.frames, weights), SIZE)
        }


def get_feature_maps(samples: TemplateBatch) -> Tensor:
    """Return `(count, 3, 64, 44)`. A precomputed GEI is a mean silhouette with zero slopes."""
    row_counts = samples.rows_of(TABLE_NAME)
    if (row_counts == 1).all():
        return samples[TABLE_NAME]
    means = compute_thumbnails(samples.sample_means(samples.geis), SIZE)
    maps = F.pad(means[:, None], (0, 0, 0, 0, 0, CHANNELS - 1))
    if row_counts.any():
        # A very long sequence has one row for each of its chunks.
        sequences, indices = samples.owner_of(TABLE_NAME).unique_consecutive(return_inverse=True)
        maps[sequences] = Groups(indices, len(sequences)).mean(samples[TABLE_NAME])
    return maps


def compute_log_stride(maps: Tensor) -> Tensor:
    """Return the log standard deviation `(n,)` of the shins' x, which is largest in a side view."""
    mass = F.normalize(maps[:, 0, SHIN_ROWS].sum(1), p=1)
    x = arange_like(mass.shape[1], mass)
    variance = (mass * (x - (mass @ x)[:, None]).square()).sum(1)
    return variance.clamp_min(1).log() / 2


def _sum_leg_columns(frames: Tensor) -> Tensor:
    return get_leg_rows(frames).sum(-2)


def _compute_frame_weights(legs: Tensor, height: int) -> Tensor:
    """Map the leg column sums `(B, T, W)` to each frame's weight in each map, `(B, 3, T)`."""
    mass, width = legs.sum(2), legs.shape[2]
    offsets = (arange_like(width, legs) - (width - 1) / 2).abs() / height
    spread, mask = legs @ offsets / mass.clamp_min(1e-6), (mass > 0).to(legs.dtype)
    padded_spread, padded_mask = F.pad(spread, (1, 1)), F.pad(mask, (1, 1))
    velocity = padded_spread[:, 2:] - padded_spread[:, :-2]
    velocity_mask = mask * padded_mask[:, 2:] * padded_mask[:, :-2]
    weights = [mask, _standardize(spread, mask), _standardize(velocity, velocity_mask)]
    return torch.stack(weights, dim=1) / mask.sum(1).clamp_min(1)[:, None, None]


def _standardize(signal: Tensor, mask: Tensor) -> Tensor:
    weights = mask / mask.sum(1, keepdim=True).clamp_min(1)

    def subtract_mean(values: Tensor) -> Tensor:
        return (values - (weights * values).sum(1, keepdim=True)) * mask

    centered = subtract_mean(signal)
    variance = (weights * centered.square()).sum(1, keepdim=True) + MIN_SPREAD_DEVIATION**2
    return subtract_mean((centered * variance.rsqrt()).clamp(-MAX_Z_SCORE, MAX_Z_SCORE))


class PartNetwork(nn.Module):
    """Maps feature maps `(B, 3, 64, 44)` to embeddings `(B, parts, D)`, each part of unit norm.

    It is trained on both walking directions. In evaluation mode it first mirrors its input to one
    direction, so that a mirror image has exactly the same embedding.

    Args:
        width: The first layer's channel count. The other layers scale with it.
    """

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.width, hidden_dim, strip_dim = width, 6 * width, OUTPUT_COLUMNS * 4 * width
        convolutions = [
            nn.Conv2d(CHANNELS, width, 4, stride=2, padding=1),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1),
            nn.Conv2d(2 * width, 4 * width, 3, stride=2, padding=1),
            nn.Conv2d(4 * width, 4 * width, 3, padding=1),
        ]
        # These attribute names are keys in weights files.
        self.trunk = nn.Sequential(*(m for c in convolutions for m in (c, nn.ReLU(inplace=True))))
        self.strips = nn.ModuleList(nn.Linear(strip_dim, hidden_dim) for _ in range(PARTS))
        self.gather = nn.Linear(PARTS * hidden_dim, CONTEXT_DIM)
        self.spread = nn.Linear(CONTEXT_DIM, PARTS * hidden_dim)
        self.heads = nn.ModuleList(nn.Linear(hidden_dim, EMBEDDING_DIM) for _ in range(PARTS))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        nn.init.normal_(self.spread.weight, std=0.25 / CONTEXT_DIM**0.5)

    def forward(self, maps: Tensor) -> Tensor:
        inputs = maps if self.training else _normalize_direction(maps)
        inputs = inputs * inputs.new_tensor(CHANNEL_GAINS)[:, None, None]
        features = self.trunk(inputs.contiguous(memory_format=torch.channels_last))
        parts = _apply_per_part(self.strips, features.permute(0, 2, 3, 1).flatten(2))
        context = self.gather(parts.relu().flatten(1)).relu()
        parts = (parts + self.spread(context).unflatten(1, (PARTS, -1))).relu()
        return F.normalize(_apply_per_part(self.heads, parts).to(maps.dtype), dim=2)


def _apply_per_part(layers: nn.ModuleList, parts: Tensor) -> Tensor:
    return torch.stack([layer(x) for layer, x in zip(layers, parts.unbind(1), strict=True)], dim=1)


def _normalize_direction(maps: Tensor) -> Tensor:
    """Mirror the maps whose head is left of the shins. The rule needs only to be consistent."""
    x = arange_like(maps.shape[3], maps)
    head, shins = (maps[:, 0, rows].sum(1) for rows in (HEAD_ROWS, SHIN_ROWS))
    head_offset = (F.normalize(head, p=1) - F.normalize(shins, p=1)) @ (x - x.mean())
    return torch.where(head_offset[:, None, None, None] < 0, maps.flip(3), maps)
