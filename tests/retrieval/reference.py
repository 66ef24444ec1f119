"""Reference implementations of the published metrics: one probe at a time, from a sorted list."""

import numpy as np


def sort_gallery(scores, gallery, subject):
    """Return the gallery's labels by descending score. In a tie, `subject` comes last."""
    pairs = sorted(zip(scores, gallery, strict=True), key=lambda p: (-p[0], p[1] == subject))
    return [label for _, label in pairs]


def compute_metrics(scores, probes, gallery, *, by_subject=False, misses=False, same_view=None):
    """Return the CMC, mAP and mINP. `same_view` masks the pairs to drop if they are mated."""
    ranks, precisions, penalties = [], [], []
    for row, subject in enumerate(probes):
        columns = [
            column
            for column, label in enumerate(gallery)
            if not (same_view is not None and same_view[row][column] and label == subject)
        ]
        labels = sort_gallery(scores[row][columns], [gallery[c] for c in columns], subject)
        mate_ranks = [rank for rank, label in enumerate(labels, 1) if label == subject]
        if not mate_ranks:
            ranks += [np.inf] * misses
            continue
        ranks.append(len(set(labels[: mate_ranks[0]])) if by_subject else mate_ranks[0])
        precisions.append(np.mean([hits / rank for hits, rank in enumerate(mate_ranks, 1)]))
        penalties.append(len(mate_ranks) / mate_ranks[-1])
    cmc = [np.mean(np.array(ranks) <= k) for k in range(1, max(20, len(gallery)) + 1)]
    return cmc, np.mean(precisions), np.mean(penalties)


def compute_cross_view(scores, probes, gallery, probe_views, gallery_views, **rule):
    """Return rank-k with one view on each side, `(probe views, gallery views, 20)`."""
    probes, gallery = np.asarray(probes), np.asarray(gallery)
    row_masks, column_masks = (np.unique(v)[:, None] == v for v in (probe_views, gallery_views))

    def compute_cell(rows, columns):
        return compute_metrics(scores[rows][:, columns], probes[rows], gallery[columns], **rule)[0]

    return np.array([[compute_cell(r, c)[:20] for c in column_masks] for r in row_masks])
