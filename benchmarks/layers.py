"""Each layer's forward pass, and both passes. Inputs start on the device, as in training."""

import pickle
from functools import cache, partial

import torch

import gaittorch
from benchmarks import inputs
from benchmarks.jobs import Job
from gaittorch import nn
from gaittorch.retrieval.scores import evaluate_embeddings

BATCH_SIZE, FRAME_COUNT, SIZE = 32, 30, (64, 44)
BATCH_TITLE = f"{BATCH_SIZE} x {FRAME_COUNT} frames of {SIZE[0]}x{SIZE[1]}"


@cache
def make_clips():
    raw = inputs.make_raw_sequences(BATCH_SIZE, (160, 200))
    return torch.stack([gaittorch.align(sequence, size=SIZE)[:FRAME_COUNT] for sequence in raw])


def make_embeddings(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def make_sequence_case(layer, device):
    return f"{layer.__name__}, {BATCH_TITLE}", layer(), make_clips()


def make_blur_case(device):
    layer = nn.MultiscaleBlur(learnable=True).to(device)
    return f"MultiscaleBlur, learnable, {BATCH_SIZE} GEIs", layer, make_clips().mean(1)


def make_head_case(device):
    features = make_embeddings(400, 16, 64)
    layer = nn.WRSL().fit(features.to(device), torch.arange(400) // 4)
    return f"WRSL, L=300, 100 people, {BATCH_SIZE} features of 16x64", layer, features[:BATCH_SIZE]


def make_loss_case(device):
    target = make_clips().roll(1, 0).to(device)
    return f"TransportLoss, {BATCH_TITLE}", partial(nn.TransportLoss(), target=target), make_clips()


def make_layer_job(make_case, device, *, backward):
    title, layer, batch = make_case(device)
    batch = batch.to(device, copy=True).requires_grad_(backward)

    def run():
        with torch.set_grad_enabled(backward):
            result = layer(batch)
            if backward:
                batch.grad = None
                result.square().sum().backward()
        return result.detach()

    return Job(f"{title}: forward{' and backward' if backward else ''}", run)


def make_preload_job(device, subject_count=200):
    """Use OpenGait's layout: one pickle of cropped frames per sequence."""
    from gaittorch.datasets import GaitDataset  # torchvision would add 90 MB to every job's peak

    directory = inputs.make_temporary_directory()
    for subject, sequence in enumerate(
        inputs.make_cropped_sequences(subject_count, (64, 64), frames=60)
    ):
        (file := directory / f"{subject:03}/nm-01/090/090.pkl").parent.mkdir(parents=True)
        file.write_bytes(pickle.dumps(sequence.numpy()))

    def compute_means(**options):
        return torch.stack(
            [sequence.mean(0) for sequence, _ in GaitDataset(directory, size=SIZE, **options)]
        )

    return Job(
        f"GaitDataset: preload {subject_count} x 60 frames of 64x64, and take each walk",
        partial(compute_means, preload=True),
        compute_means,
        "aligning each as it is taken",
        tolerance=1 / 500,
    )


def make_retrieval_job(device):
    features, labels = make_embeddings(2, 10_000, 256).to(device), torch.arange(10_000) // 4
    return Job(
        "CMC, mAP and ROC of 10,000 x 10,000 embeddings of 256",
        lambda: evaluate_embeddings(*features, labels, labels).eer,
    )


LAYERS = {
    "energy": partial(make_sequence_case, nn.GaitEnergy),
    "blur": make_blur_case,
    "motion": partial(make_sequence_case, nn.PseudoMotion),
    "oriented": partial(make_sequence_case, nn.OrientedMotion),
    "wrsl": make_head_case,
    "loss": make_loss_case,
}
JOBS = {
    f"nn-{name}{suffix}": partial(make_layer_job, make_case, backward=bool(suffix))
    for name, make_case in LAYERS.items()
    for suffix in ("", "-backward")
} | {"preload": make_preload_job, "retrieval": make_retrieval_job}
