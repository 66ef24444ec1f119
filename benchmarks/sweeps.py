"""Sweeps on the paper's gallery: 124 x 4 GEIs of 240x240, with 248 probes."""

from functools import partial

import numpy as np
import torch

import gaittorch
from benchmarks import inputs
from benchmarks.jobs import Job

SUBJECT_COUNT, PROBE_COUNT = 124, 248


def make_paper_data(subject_count=SUBJECT_COUNT):
    """Return the gallery, its labels, the probes and their labels."""
    geis = inputs.make_noisy_geis(subject_count, 6, (240, 240))
    gallery, probes = geis[:, :4].flatten(0, 1), geis[:, 4:].flatten(0, 1)
    return gallery, np.arange(4 * subject_count) // 4, probes, np.arange(2 * subject_count) // 2


def make_paper_sweep(device):
    """Section 4.1 of the VI-MGR paper. The compared values are the ten rank-1 rates at L=500."""
    data = gallery, labels, probes, probe_labels = make_paper_data()
    offsets = torch.randperm(400, generator=torch.Generator().manual_seed(0))[:79]
    sizes = [*(100 + offsets).tolist(), 500]
    seeds = gaittorch.sweep(*data, n_subspaces=1, device=device).seeds

    def run_sweep():
        return gaittorch.sweep(*data, n_subspaces=sizes, device=device).rank1[0, 0, -1]

    def run_models():
        models = (gaittorch.VIMGR(n_subspaces=500, seed=seed, device=device) for seed in seeds)
        return [
            np.mean(model.fit(gallery, labels).predict(probes) == probe_labels) for model in models
        ]

    title = f"The paper's sweep: 80 values of L in 100-500, ten runs, {PROBE_COUNT} probes"
    return Job(
        title, run_sweep, run_models, "ten runs of fit and predict at L=500", 1.5 / PROBE_COUNT
    )


def make_long_sweep(device, max_subspaces):
    data = make_paper_data()
    sizes = np.geomspace(1, max_subspaces, 30).round().astype(int)
    return Job(
        f"One sweep to L={max_subspaces:,}, {PROBE_COUNT} probes",
        lambda: gaittorch.sweep(*data, n_subspaces=sizes, repeats=1, device=device).rank1,
    )


def make_small_gallery_sweep(device, subject_count=30, n_subspaces=3000):
    """With fewer subjects than row modes, each classifier solves an eigenproblem."""

    def compute_rank1(data):
        return gaittorch.sweep(*data, n_subspaces=n_subspaces, repeats=1, device=device).rank1

    return Job(
        f"One sweep of {subject_count} subjects at L={n_subspaces:,}",
        partial(compute_rank1, make_paper_data(subject_count)),
        partial(compute_rank1, make_paper_data()),
        f"the same of {SUBJECT_COUNT} subjects",
        tolerance=None,
    )


JOBS = {
    "sweep": make_paper_sweep,
    "sweep-few": make_small_gallery_sweep,
    "sweep-1k": partial(make_long_sweep, max_subspaces=1_000),
    "sweep-10k": partial(make_long_sweep, max_subspaces=10_000),
    "sweep-100k": partial(make_long_sweep, max_subspaces=100_000),
}
