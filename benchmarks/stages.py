"""Benchmarks of the individual stages, from reading files to metrics."""

from functools import partial

import numpy as np
import torch
from kornia.contrib import connected_components_union_find
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_curve

import gaittorch
from benchmarks import inputs
from benchmarks.baselines import vimgr as reference
from benchmarks.baselines.iospm import compute_smooth_flow as compute_reference_flow
from benchmarks.baselines.silhouettes import align_frame
from benchmarks.jobs import Job
from gaittorch.models.iospm.flow import FlowSettings, compute_raw_flow, compute_smooth_flow
from gaittorch.ops.backends import transfer
from gaittorch.ops.run_length import find_runs, label_runs
from gaittorch.retrieval.metrics import compute_equal_error
from gaittorch.views import ViewDetector


def make_read_job(device, sequence_count=20):
    directories = [
        inputs.save_png_frames(x) for x in inputs.make_raw_sequences(sequence_count, (240, 320))
    ]
    return Job(
        f"Read {sequence_count} x 64 PNG frames of 240x320",
        lambda: [gaittorch.read_sequence(directory)[-1].numpy() for directory in directories],
        lambda: [np.stack([Image.open(p) for p in sorted(f.iterdir())])[-1] for f in directories],
        "Pillow loop",
    )


def make_alignment_job(device, sequence_count, frame_size):
    raw = inputs.make_raw_sequences(sequence_count, frame_size)

    def run():
        aligned = gaittorch.align_each(transfer(x, device) for x in raw)
        return torch.stack([x.mean(0) for x in aligned]).cpu()

    return Job(
        f"Align {sequence_count} x 64 frames of {frame_size[0]}x{frame_size[1]}",
        run,
        lambda: [np.mean([align_frame(frame) for frame in x.numpy()], axis=0) for x in raw],
        "SciPy loop",
        tolerance=0.005,
    )


def make_components_job(device, sequence_count=10):
    """Compare run-length labeling with the fastest library for the device."""
    raw = inputs.make_raw_sequences(sequence_count, (240, 320))

    def run():
        return [len(label_runs(find_runs(x.to(device), 0), 240, 320)[1]) for x in raw]

    def run_scipy():
        return [sum(ndimage.label(frame, np.ones((3, 3)))[1] for frame in w.numpy()) for w in raw]

    def run_kornia():
        results = (connected_components_union_find(x.to(device)[:, None] > 0) for x in raw)
        return [len(labels.unique()) - 1 for labels in results]

    peer = (run_kornia, "kornia") if device.type == "cuda" else (run_scipy, "SciPy")
    return Job(f"Count the blobs of {sequence_count} x 64 frames of 240x320", run, *peer)


def make_cycles_job(device, sequence_count=20):
    aligned = [gaittorch.align(x) for x in inputs.make_raw_sequences(sequence_count, (240, 320))]

    def run():
        on_device = (transfer(x, device) for x in aligned)
        return [len(gaittorch.cycle_geis(w, gaittorch.gait_period(w)).cpu()) for w in on_device]

    title = f"Periods and GEIs of {sequence_count} x 64 frames of 128x88"
    return Job(title, run, check=lambda counts: all(1 <= count <= 3 for count in counts))


def make_multiscale_job(device, count=100):
    geis = inputs.make_noisy_geis(count, 1, (240, 240))[:, 0]
    return Job(
        f"Multiscale images of {count} GEIs of 240x240",
        lambda: gaittorch.multiscale_image(transfer(geis, device)).cpu(),
        lambda: reference.multiscale(geis.numpy()),
        "SciPy's FFT",
        tolerance=1e-5,
    )


def make_view_job(device, probes=1000):
    """The result compared is the fraction of the probes assigned to each view."""
    references, angles = inputs.make_view_references((128, 88))
    geis = inputs.make_noisy_geis(probes, 1, (128, 88))[:, 0]
    view_indices = torch.arange(len(angles))

    def run():
        detector = ViewDetector().fit(
            inputs.to_template_batch(references, device), view_indices.to(device)
        )
        return compute_fractions(detector(inputs.to_template_batch(geis, device)).cpu())

    def compute_fractions(results):
        return np.bincount(results, minlength=len(angles)) / probes

    return Job(
        f"Detect the views of {probes:,} GEIs of 128x88 against 22 references",
        run,
        lambda: compute_fractions(
            reference.detect_views(references.numpy(), view_indices.numpy(), geis.numpy())
        ),
        "NumPy loop",
        tolerance=0.002,
    )


def make_flow_job(device, *, dense, sequence_count):
    """The results compared are each sequence's mean speeds in the upper and lower half."""
    aligned = torch.stack(
        [gaittorch.align(x) for x in inputs.make_raw_sequences(sequence_count, (240, 320))]
    )
    settings = FlowSettings(dense=dense)

    def run():
        results = []
        for batch in aligned.split(256 if device.type == "cuda" else 1):
            batch = transfer(batch, device)
            flow = compute_smooth_flow(batch, compute_raw_flow(batch, settings), settings)
            results.append(compute_mean_speeds(flow, batch))
        return torch.cat(results).cpu()

    def run_baseline():
        flow = torch.from_numpy(np.stack([compute_reference_flow(x.numpy()) for x in aligned]))
        return compute_mean_speeds(flow, aligned)

    def compute_mean_speeds(flow, sequences):
        speed, foreground = torch.hypot(flow[:, :, 0], flow[:, :, 1]), sequences[:, :-1]
        totals = [
            x.view(len(x), -1, 2, 64 * 88).sum((1, 3)) for x in (speed * foreground, foreground)
        ]
        return totals[0] / totals[1]

    mode = "dense" if dense else "with clusters"
    title = f"Smooth flow, {mode}: {sequence_count} x 64 frames of 128x88"
    if sequence_count > 1:
        return Job(title, run, check=lambda speeds: bool(((speeds > 0) & (speeds < 10)).all()))
    return Job(title, run, run_baseline, "scikit-fuzzy, POT and SciPy", tolerance=0.3)


def make_eer_job(device, subject_count=2000):
    scores = torch.randn(
        subject_count, subject_count, generator=torch.Generator().manual_seed(0)
    ).double()
    is_genuine = torch.eye(subject_count, dtype=torch.bool)
    genuine, impostor = scores[is_genuine] + 3, scores[~is_genuine]

    def run_baseline():
        labels = np.arange(subject_count**2) < subject_count
        fmr, true_match_rate, _ = roc_curve(labels, np.concatenate([genuine, impostor]))
        return np.interp(1, fmr + true_match_rate, fmr)

    return Job(
        f"The EER of {subject_count:,} x {subject_count:,} scores",
        lambda: compute_equal_error(genuine.to(device), impostor.to(device)).rate,
        run_baseline,
        "scikit-learn",
        tolerance=1e-9,
    )


JOBS = {
    "read": make_read_job,
    "align": partial(make_alignment_job, sequence_count=20, frame_size=(240, 320)),
    "align-hd": partial(make_alignment_job, sequence_count=1, frame_size=(1080, 1920)),
    "blobs": make_components_job,
    "cycles": make_cycles_job,
    "multiscale": make_multiscale_job,
    "views": make_view_job,
    "flow": partial(make_flow_job, dense=False, sequence_count=1),
    "flow-dense": partial(make_flow_job, dense=True, sequence_count=1),
    "flow-many": partial(make_flow_job, dense=False, sequence_count=100),
    "flow-dense-many": partial(make_flow_job, dense=True, sequence_count=100),
    "eer": make_eer_job,
}
