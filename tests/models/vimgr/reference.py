"""Compare a fitted model with the float64 loop of the benchmarks."""

import numpy as np
import torch

from benchmarks.baselines import vimgr as baseline


def compare_with_baseline(model, gallery, labels, probes):
    """Fit on GEIs. Return the largest relative distance error and the fraction of changed votes."""
    matcher = model.fit(gallery, labels).get_submodule("gallery_.views.0.matcher")
    probe_indices = torch.arange(len(probes), device=model.device)
    features = matcher.projection(probes.to(model.device))
    counts = matcher.ensemble.vote(features, probe_indices, len(probes))
    distances = counts.distances[0].cpu().numpy() / model.n_subspaces
    votes = (model.decision_function(probes) * (model.n_subspaces + 1)).ceil().cpu().numpy() - 1
    expected = baseline.compute_classifier_distances(
        baseline.multiscale(gallery.numpy(), model.scales),
        np.asarray(labels),
        baseline.multiscale(probes.numpy(), model.scales)[:, None],
        matcher.ensemble.members.cpu().numpy(),
        n_directions=model.n_directions,
        ridge=model.ridge,
    )
    changed_count = np.abs(votes - baseline.count_votes(expected)).sum() / 2
    return np.abs(distances / expected.mean(0) - 1).max(), changed_count / votes.sum()
