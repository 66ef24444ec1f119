"""Connected components of masks, and their grouping into bodies."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.ops.run_length import Runs, find_runs, label_runs, merge_extents
from gaittorch.ops.segments import make_chunks, reduce_groups
from gaittorch.transforms.alignment import (
    HORIZONTAL_GAP_RATIO,
    MIN_FRAGMENT_AREA,
    VERTICAL_GAP_RATIO,
)

MAX_COMPONENT_COUNT = 96  # the largest of a frame
MIN_BODY_PIXELS = 24  # in a body's largest component
SMALL_FRAGMENT_AREA = 0.12  # of a body's area: a head, a hand or a foot

# Larger fragments must be stacked vertically. These limits are fractions of their joint height.
MAX_VERTICAL_GAP = 0.25
MAX_HORIZONTAL_GAP = 0.08
MAX_VERTICAL_OVERLAP = 0.6  # with more, the component is a second subject beside the body
MAX_FRAGMENT_WIDTH = 0.9
MAX_WIDE_FRAGMENT_WIDTH = 0.45  # for a wide component that joins a body
MAX_WIDE_SEED_WIDTH = 0.55  # for a wide component that is the largest of its body

# Width-to-height ratios above which a component is wide, as a vehicle is.
WIDE_ASPECT, SOLID_WIDE_ASPECT = 1.7, 1.1
MIN_SOLID_FILL = 0.7  # of the box's area, for `SOLID_WIDE_ASPECT` to apply


class Box(NamedTuple):
    """A bounding box in pixels. `bottom` and `right` are exclusive."""

    top: float
    bottom: float
    left: float
    right: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def area(self) -> float:
        return self.height * self.width

    def compute_gaps(self, other: Box) -> tuple[float, float]:
        """Return the vertical and the horizontal gap. An overlap is a negative gap."""
        return (
            max(self.top, other.top) - min(self.bottom, other.bottom),
            max(self.left, other.left) - min(self.right, other.right),
        )

    def compute_intersection_area(self, other: Box) -> float:
        y_gap, x_gap = self.compute_gaps(other)
        return y_gap * x_gap if y_gap < 0 and x_gap < 0 else 0.0

    def merge(self, other: Box) -> Box:
        """Return the smallest box that encloses both."""
        return Box(
            min(self.top, other.top),
            max(self.bottom, other.bottom),
            min(self.left, other.left),
            max(self.right, other.right),
        )

    def expand(self, margin: float) -> Box:
        return Box(self.top - margin, self.bottom + margin, self.left - margin, self.right + margin)


class Component(NamedTuple):
    """One connected component, or a body that is merged from several."""

    box: Box
    area: int  # foreground pixels
    x: float  # of the centroid
    runs: tuple[NDArray[np.int32], ...]  # for each merged component, (n, 3): row, start and stop

    @property
    def area_height_ratio(self) -> float:
        """The area over the squared height, which is invariant to the distance from the camera."""
        return self.area / self.box.height**2

    def merge(self, other: Component) -> Component:
        area = self.area + other.area
        x = (self.x * self.area + other.x * other.area) / area
        return Component(self.box.merge(other.box), area, x, self.runs + other.runs)

    def pack(self) -> Component:
        """Copy the runs into one array, so that they no longer keep a whole chunk's alive."""
        return self._replace(runs=(np.concatenate(self.runs),))


def find_components(masks: Tensor, threshold: float) -> Iterator[list[Component]]:
    """Yield the components above `threshold` of each of `(T, H, W)` masks, by descending area."""
    for chunk in make_chunks(len(masks), 4 * masks[:1].nbytes, masks.device):
        yield from _find_chunk_components(masks[chunk], threshold)


def _find_chunk_components(masks: Tensor, threshold: float) -> Iterator[list[Component]]:
    runs = find_runs(masks, threshold)
    labels, first_runs = label_runs(runs, *masks.shape[1:])
    extents, label_count = runs.get_extents(), len(first_runs)
    lengths = extents[0]
    statistics = [
        reduce_groups(runs.frame, labels, label_count, "amin"),
        reduce_groups(lengths * (runs.start + runs.stop), labels, label_count, "sum"),
        reduce_groups(torch.ones_like(lengths), labels, label_count, "sum"),
        *merge_extents(extents, labels, label_count),
    ]
    sorted_runs = torch.stack(runs[1:], dim=1).int()[labels.argsort(stable=True)].cpu().numpy()
    frames, doubled_moments, run_counts, areas, *edges = torch.stack(statistics).cpu().numpy()
    order = np.lexsort((-areas, frames))
    table = np.stack([areas, doubled_moments, run_counts, run_counts.cumsum(), *edges], axis=1)
    table = table[order]
    for start, stop in pairwise(np.searchsorted(frames[order], np.arange(len(masks) + 1))):
        rows = table[start:stop][:MAX_COMPONENT_COUNT].tolist()
        yield [
            Component(Box(*box), area, moment / (2 * area), (sorted_runs[end - count : end],))
            for area, moment, count, end, *box in rows
        ]


def group_components(
    components: Sequence[Component], track_boxes: Sequence[Box]
) -> list[Component]:
    """Merge one frame's components, given by descending area, into bodies.

    Two components that match different `track_boxes` are never merged, however close they are.
    """

    def is_compatible(component: Component, track_box: Box | None) -> bool:
        return track_box is None or _match_box(component, track_boxes) in (None, track_box)

    bodies, remaining = [], list(components)
    while remaining and remaining[0].area >= MIN_BODY_PIXELS:
        body, *remaining = remaining
        min_area, track_box = MIN_FRAGMENT_AREA * body.area, _match_box(body, track_boxes)
        if _is_wide(body):
            candidates = [
                c for c in remaining if c.area >= min_area and is_compatible(c, track_box)
            ]
            fragments = _find_stacked_fragments(body, candidates)
            remaining = exclude_components(remaining, fragments)
            body = reduce(Component.merge, fragments, body)
        is_wide, has_grown = _is_wide(body), True
        while has_grown:
            has_grown, unmerged = False, []
            for component in remaining:
                if is_wide or component.area < min_area:
                    is_near = body.box.compute_intersection_area(component.box) > 0
                else:
                    is_near = _is_fragment(component, body)
                if is_near and is_compatible(component, track_box):
                    body, has_grown = body.merge(component), True
                else:
                    unmerged.append(component)
            remaining = unmerged
        bodies.append(body)
    return bodies


def exclude_components(
    components: Sequence[Component], excluded: Sequence[Component]
) -> list[Component]:
    """Filter by identity, since `==` would compare the arrays of runs."""
    return [item for item in components if not any(item is other for other in excluded)]


def _match_box(component: Component, boxes: Sequence[Box]) -> Box | None:
    """Return the first of `boxes` whose intersection with the component's is over half of both."""
    for box in boxes:
        if 2 * box.compute_intersection_area(component.box) > max(box.area, component.box.area):
            return box
    return None


def _is_wide(component: Component) -> bool:
    is_solid = component.area > MIN_SOLID_FILL * component.box.area
    max_aspect = SOLID_WIDE_ASPECT if is_solid else WIDE_ASPECT
    return component.box.width > max_aspect * component.box.height


def _find_stacked_fragments(seed: Component, components: Sequence[Component]) -> list[Component]:
    """Return the components above and below a wide `seed`, such as a skirt, that form a body."""
    box, fragments = seed.box, []
    for component in sorted(components, key=lambda item: item.box.compute_gaps(seed.box)[0]):
        (y_gap, x_gap), merged_box = component.box.compute_gaps(box), component.box.merge(box)
        is_stacked = x_gap < 0 <= y_gap < MAX_VERTICAL_GAP * merged_box.height
        if is_stacked and component.box.height < seed.box.width:
            box = merged_box
            fragments.append(component)
    return fragments if seed.box.width < MAX_WIDE_SEED_WIDTH * box.height else []


def _is_fragment(component: Component, body: Component) -> bool:
    y_gap, x_gap = component.box.compute_gaps(body.box)
    if component.area < SMALL_FRAGMENT_AREA * body.area:
        size = math.sqrt(component.area)  # alignment's rule, so that both keep the same fragments
        return y_gap < VERTICAL_GAP_RATIO * size and x_gap < HORIZONTAL_GAP_RATIO * size
    height = component.box.merge(body.box).height
    return (
        -MAX_VERTICAL_OVERLAP * height < y_gap < MAX_VERTICAL_GAP * height
        and x_gap < MAX_HORIZONTAL_GAP * height
        and max(component.box.width, body.box.width) < MAX_FRAGMENT_WIDTH * height
        and not (_is_wide(component) and component.box.width > MAX_WIDE_FRAGMENT_WIDTH * height)
    )


def collect_runs(bodies: Sequence[Component], device: torch.device) -> Runs:
    """Concatenate the runs of packed bodies, one body per frame, in raster order."""
    arrays = [body.runs[0] for body in bodies]
    frame = np.repeat(np.arange(len(arrays)), [len(array) for array in arrays])
    row, start, stop = np.concatenate(arrays).T
    table = np.stack([frame, row, start, stop])[:, np.lexsort((start, row, frame))]
    return Runs(*torch.from_numpy(np.ascontiguousarray(table, np.int64)).to(device))
