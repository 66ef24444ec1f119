"""Reference alignment: one frame at a time, with SciPy's labeling and area resampling."""

import numpy as np
from scipy import ndimage


def align_frame(frame, size=(128, 88)):
    """Align one mask that contains a complete body."""
    mask = frame > frame.max() / 2
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    body = select_body(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    scale = size[0] / body.shape[0]
    mass = np.concatenate([[0], body.sum(0).cumsum()])
    # Where no mass lies at the halfway point, these two are the ends of the gap.
    medians = np.interp(mass[-1] / 2 + np.array([-1e-6, 1e-6]), mass, np.arange(len(mass)))
    left = medians.mean() - size[1] / 2 / scale
    y_weights = make_area_weights(body.shape[0], 0, scale, size[0])
    return y_weights @ body @ make_area_weights(body.shape[1], left, scale, size[1]).T


def select_body(mask):
    """Return the largest component and the fragments near it, cropped."""
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    areas = np.bincount(labels[mask])[1:]
    boxes = np.array([(y.start, x.start, y.stop, x.stop) for y, x in ndimage.find_objects(labels)])
    max_gaps = np.outer(np.sqrt(areas) * (areas >= 0.01 * areas.max()), [3, 1.5])
    is_selected = np.arange(len(areas)) == areas.argmax()
    for _ in range(3):
        low, high = boxes[is_selected, :2].min(0), boxes[is_selected, 2:].max(0)
        is_selected = (np.maximum(low - boxes[:, 2:], boxes[:, :2] - high) < max_gaps).all(1)
    (top, left), (bottom, right) = boxes[is_selected, :2].min(0), boxes[is_selected, 2:].max(0)
    return np.concatenate([[False], is_selected])[labels[top:bottom, left:right]]


def make_area_weights(length, origin, scale, output_length):
    """Return `(output_length, length)`: the fraction of each output pixel under each input one."""
    edges = (np.arange(length + 1) - origin) * scale
    coverage = np.clip(edges - np.arange(output_length)[:, None], 0, 1)
    return np.diff(coverage, axis=1).astype(np.float32)
