"""Train a small network with and without motion features, and test it on unseen subjects.

Each seed splits the subjects in half. Sequences are cut into clips of about one cycle. The input
for a clip is its GEI, with or without its eight oriented motion images.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from gaittorch.datasets import GaitDataset, IdentitySampler
from gaittorch.evaluation.dataset import open_dataset
from gaittorch.nn import WRSL, GaitEnergy, OrientedMotion
from gaittorch.ops.backends import resolve_device
from gaittorch.ops.segments import Groups
from gaittorch.retrieval.scores import evaluate_embeddings, evaluate_scores

SIZE = (32, 22)
FLOW_SETTINGS = {"blur": 0.5, "steps": (1, 1, 1)}  # the defaults, scaled to that height
PARTS, WIDTH = 16, 32
BATCH_SUBJECTS, CLIPS_PER_SUBJECT = 8, 4
MARGIN = 0.2


class Clips(NamedTuple):
    images: torch.Tensor  # (clips, 9, H, W): the GEI, then the motion images
    sequence_indices: torch.Tensor  # one per clip
    labels: torch.Tensor  # one per sequence
    in_gallery: torch.Tensor  # one per sequence


class PartNetwork(nn.Module):
    """Three convolutions, then an embedding of each horizontal part: (n, PARTS, WIDTH)."""

    def __init__(self, channels):
        super().__init__()

        def make_block(in_channels, out_channels):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            return convolution, nn.BatchNorm2d(out_channels), nn.ReLU()

        self.channels = channels
        self.body = nn.Sequential(
            nn.BatchNorm2d(channels),
            *make_block(channels, 16),
            nn.MaxPool2d(2),
            *make_block(16, WIDTH),
            *make_block(WIDTH, WIDTH),
        )
        self.parts = nn.Parameter(torch.randn(PARTS, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, images):
        maps = self.body(images[:, : self.channels].contiguous(memory_format=torch.channels_last))
        return torch.einsum("ncp,pcd->npd", maps.mean(3) + maps.amax(3), self.parts)


def read_clips(directory, frames, align, device):
    data = GaitDataset(directory, align=align, size=SIZE, preload=True)
    with open_dataset(directory) as split:
        gallery = set(split.gallery)
    energy, motion, images = GaitEnergy(), OrientedMotion(**FLOW_SETTINGS), []
    for sequence, _ in data:
        clips = sequence.to(device).unfold(0, min(frames, len(sequence)), frames // 2).movedim(3, 1)
        images.append(torch.cat([energy(clips)[:, None], motion(clips)], dim=1))
    return Clips(
        torch.cat(images),
        torch.repeat_interleave(torch.tensor([len(x) for x in images], device=device)),
        torch.tensor(data.targets, device=device),
        torch.tensor([info in gallery for info in data.walks], device=device),
    )


def compute_triplet_loss(embeddings, labels):
    """Average over the triplets that violate the margin, and then over the parts."""
    distances = torch.cdist(*[embeddings.transpose(0, 1)] * 2)
    is_same_subject = labels[:, None] == labels
    positives, negatives = (
        distances[:, pairs].view(PARTS, len(labels), -1)
        for pairs in (is_same_subject, ~is_same_subject)
    )
    losses = F.relu(MARGIN + positives[..., None] - negatives[:, :, None]).flatten(1)
    return (losses.sum(1) / (losses > 0).sum(1).clamp_min(1)).mean()


def train_network(images, labels, channels, steps, seed):
    torch.manual_seed(seed)
    network = PartNetwork(channels).to(images.device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    subject_count = min(BATCH_SUBJECTS, len(labels.unique()))
    sampler = IdentitySampler(labels, subject_count, CLIPS_PER_SUBJECT, batches=steps, seed=seed)
    for batch in sampler:
        optimizer.zero_grad()
        compute_triplet_loss(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        scheduler.step()
    return network.eval().requires_grad_(False)


def compute_rank1_rates(features, clips, is_test, seed):
    """Return rank-1 for nearest neighbor and for WRSL, on each sequence's mean clip features."""
    means = Groups(clips.sequence_indices, len(clips.labels)).mean(features)
    gallery, probes = is_test & clips.in_gallery, is_test & ~clips.in_gallery
    probe_labels, is_gallery_clip = clips.labels[probes], gallery[clips.sequence_indices]
    nearest = evaluate_embeddings(
        means[probes], means[gallery], probe_labels, clips.labels[gallery]
    )
    head = WRSL(seed=seed).fit(
        features[is_gallery_clip], clips.labels[clips.sequence_indices][is_gallery_clip]
    )
    voted = evaluate_scores(head.hard_vote(means[probes]), probe_labels, head.classes_)
    return nearest.rank1, voted.rank1


def run_experiment(clips, seeds, steps):
    """Return the `(seeds, 2)` rank-1 rates of each feature type."""
    rates = defaultdict(list)
    for seed in range(seeds):
        subject_count = int(clips.labels.max()) + 1
        order = torch.randperm(subject_count, generator=torch.Generator().manual_seed(seed))
        is_test = order.to(clips.labels.device)[clips.labels] >= subject_count // 2
        is_training = ~is_test[clips.sequence_indices]
        images = clips.images[is_training]
        labels = clips.labels[clips.sequence_indices][is_training]
        features = {"GEI, no network": clips.images[:, 0]}
        for name, channels in (("Network on the GEI", 1), ("Network on the GEI and motion", 9)):
            network = train_network(images, labels, channels, steps, seed)
            features[name] = torch.cat([network(batch) for batch in clips.images.split(256)])
        for name, values in features.items():
            rates[name].append(compute_rank1_rates(values, clips, is_test, seed))
    return {name: torch.tensor(values) for name, values in rates.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.network", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=26, help="per clip; about one cycle")
    parser.add_argument("--aligned", action="store_true", help="skip alignment")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=600, help="training steps")
    parser.add_argument("--device", help="default: cuda if available")
    options = parser.parse_args(arguments)
    device = resolve_device(options.device)
    clips = read_clips(options.data, options.frames, not options.aligned, device)
    print("| Features | Nearest neighbour | WRSL head |\n|---|--:|--:|")
    for name, rates in run_experiment(clips, options.seeds, options.steps).items():
        cells = [f"{100 * column.mean():.1f} ± {100 * column.std():.1f}" for column in rates.T]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
