"""Benchmarks of whole methods through the Python API."""

from functools import partial

import numpy as np
import torch

from benchmarks import inputs
from benchmarks.jobs import Job, make_rank1_check
from gaittorch.models.registry import METHODS, make_model

GEI_METHODS = [name for name in METHODS if name != "iospm"]


def compute_rank1(method, device, gallery, labels, probes, probe_labels, **settings):
    model = make_model(method, seed=0, device=device, **settings)
    return np.mean(model.fit(gallery, labels).predict(probes) == probe_labels)


def make_gei_job(device, method, people, probes, size, **settings):
    geis = inputs.make_noisy_geis(people, 2 + -(-probes // people), size)
    gallery, labels = geis[:, :2].flatten(0, 1), np.repeat(np.arange(people), 2)
    probe_geis = geis[:, 2:].transpose(0, 1).flatten(0, 1)[:probes]
    probe_labels = np.arange(probes) % people
    name = ", ".join([method, *(f"{setting}={value:,}" for setting, value in settings.items())])
    return Job(
        f"{name}: fit {people:,} x 2 GEIs of {size[0]}x{size[1]}, and predict {probes:,}",
        partial(
            compute_rank1, method, device, gallery, labels, probe_geis, probe_labels, **settings
        ),
        check=make_rank1_check(people),
    )


def make_sequence_job(device, method, people=30, frames=64):
    """Enroll the first half of each sequence, and use the second half as the probe."""
    sequences = inputs.make_raw_sequences(people, (240, 320), frames=2 * frames)
    gallery, probes = zip(*(sequence.chunk(2) for sequence in sequences), strict=True)
    return Job(
        f"{method}: fit {people} raw walks of {frames} frames, and predict {people}",
        partial(compute_rank1, method, device, gallery, range(people), probes, np.arange(people)),
        check=make_rank1_check(people),
    )


def make_small_sequence_job(device, method, people=200, size=(64, 44)):
    """Use cropped frames, as in deep-learning data sets, in sequences of 40 to 100 frames."""
    generator = torch.Generator().manual_seed(0)
    sequences = inputs.make_cropped_sequences(people, size, frames=140)
    split_indices = torch.randint(40, 101, (people,), generator=generator).tolist()
    gallery, probes = zip(
        *(w.tensor_split([c]) for w, c in zip(sequences, split_indices, strict=True)), strict=True
    )
    return Job(
        f"{method}: fit {people} walks of {size[0]}x{size[1]}, and predict {people}",
        partial(
            compute_rank1,
            method,
            device,
            gallery,
            range(people),
            probes,
            np.arange(people),
            size=size,
        ),
        check=make_rank1_check(people),
    )


def make_single_probe_job(device, method, people=1000):
    geis = inputs.make_noisy_geis(people, 2, (128, 88))
    model = make_model(method, seed=0, device=device)
    model.fit(geis.flatten(0, 1), np.arange(2 * people) // 2)
    return Job(
        f"{method}: one probe against {people:,} enrolled people at 128x88",
        lambda: model.predict(geis[7, :1]),
        check=lambda names: names == [7],
    )


GEI_JOBS = {
    "small": partial(make_gei_job, people=30, probes=240, size=(128, 88)),
    "medium": partial(make_gei_job, people=500, probes=500, size=(128, 88)),
    "large": partial(make_gei_job, people=5000, probes=5000, size=(64, 44)),
    "one-probe": make_single_probe_job,
}
SEQUENCE_JOBS = {"walks": make_sequence_job, "small-walks": make_small_sequence_job}
JOBS = {
    f"{method}-{name}": partial(job, method=method)
    for methods, jobs in ((METHODS, SEQUENCE_JOBS), (GEI_METHODS, GEI_JOBS))
    for method in methods
    for name, job in jobs.items()
}
