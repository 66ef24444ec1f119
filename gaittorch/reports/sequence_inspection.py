"""Plot the quality of one sequence, and its intermediate features in each method."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, hsv_to_rgb
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from gaittorch.defaults import SCALES
from gaittorch.features.extraction import Aligner
from gaittorch.models.gabor_bands.features import (
    THUMBNAIL_SIZE,
    WAVELENGTHS,
    BandLayout,
    compute_cycle_poses,
    compute_texture,
)
from gaittorch.models.gabor_bands.model import POSES, SHAPE
from gaittorch.models.iospm.flow import FlowSettings, pseudo_motion
from gaittorch.models.iospm.orientation import (
    compute_oriented_images,
    estimate_autocorrelation_periods,
)
from gaittorch.models.vimgr.multiscale import multiscale_image
from gaittorch.ops.backends import Device, resolve_device
from gaittorch.ops.segments import Spans
from gaittorch.transforms.batch import FrameStatus, SequenceBatch
from gaittorch.transforms.cycles import (
    Cycles,
    cycle_geis,
    estimate_gait_periods,
    find_sequence_cycles,
    gait_period,
    get_leg_rows,
)
from gaittorch.transforms.quality import Quality, assess_sequence_quality
from gaittorch.transforms.samples import Sample, as_sequence, check_size
from gaittorch.views import entropy_image, leg_region

FIGURE_WIDTH, FRAMES_HEIGHT, STAGES_HEIGHT = 11.0, 7.0, 11.4  # inches
TITLE_LINE_LENGTH = 110  # characters

# The panel of intermediate features.
MIN_STAGE_FRAME_COUNT = 2  # optical flow needs a pair
COLUMN_COUNT = 8
ARROWS = "→↘↓↙←↖↑↗"
LAYOUTS = {"shape": SHAPE, "poses": POSES}

# The grid of input frames.
MAX_GRID_FRAME_COUNT = 60
MAX_THUMBNAIL_SIDE = 160  # pixels
GRID_ASPECT = 2.0  # width over height
GRID_GAP = 0.08  # of a thumbnail's height
STATUS_STYLES = {  # label and color
    FrameStatus.NONE: ("usable", "#009e73"),
    FrameStatus.BLANK: ("blank", "#999999"),
    FrameStatus.SPECK: ("speck", "#e69f00"),
    FrameStatus.CUT_AT_TOP: ("top edge", "#56b4e9"),
    FrameStatus.CUT_AT_BOTTOM: ("bottom edge", "#0072b2"),
    FrameStatus.CUT_AT_SIDE: ("side edge", "#d55e00"),
    FrameStatus.WRONG_HEIGHT: ("height jump", "#cc79a7"),
}


def inspect(
    walk: Sample,
    *,
    align: bool = True,
    size: tuple[int, int] | None = None,
    dense: bool = False,
    device: Device = None,
    name: str = "the walk",
) -> Figure:
    """Plot a sequence's quality, and its features in GaborBands, VI-MGR and IOSPM.

    A sequence that fails the quality check is also plotted with the status of each frame.

    Args:
        walk: Raw silhouettes `(T, H, W)`.
        align: Whether to align them first.
        size: The height and the width to which they are resized, as for a model.
        dense: Whether to compute the flow on a grid instead of clusters, as for `IOSPM`.
        device: The device for the computation. None selects CUDA if available.
        name: The name of the sequence in error messages.

    Returns:
        A Matplotlib figure.

    Raises:
        UnusableWalkError: If `walk` has the wrong shape or exceeds a size limit.
        GaitError: If `size` or `device` is invalid.
    """
    return inspect_sequence(walk, align, size, dense, device, name)[0]


def inspect_sequence(
    sequence: Sample,
    align: bool,
    size: tuple[int, int] | None,
    dense: bool,
    device: Device,
    name: str,
) -> tuple[Figure, Quality]:
    """Return the figure of `inspect`, and the quality that it shows."""
    frames = as_sequence(sequence, name).detach().to(resolve_device(device))
    aligner = Aligner(align, size and check_size(size), frames.device)
    batch = aligner.align_packed(SequenceBatch.from_sequences([frames], [name]))
    periods = frames.new_full((1,), math.nan, dtype=torch.float32)
    if not batch.rejections[0]:
        periods = estimate_gait_periods(batch.frames, batch.spans)
    (quality,) = assess_sequence_quality(batch, periods)

    heights = [FRAMES_HEIGHT] if quality.fault else []
    has_stages = (quality.usable_frames or 0) >= MIN_STAGE_FRAME_COUNT
    heights += [STAGES_HEIGHT] * has_stages
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights)), layout="constrained")
    title = f"Not fit: {quality.fault}" if quality.fault else "Fit"
    figure.suptitle(f"{textwrap.fill(title, TITLE_LINE_LENGTH)}\n{quality}")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    if quality.fault and batch.frame_metadata:
        timeline_axes, grid_axes = panels[0].subplots(2, height_ratios=[1, 24])
        statuses = batch.frame_metadata.frame_statuses.tolist()
        _draw_timeline(timeline_axes, statuses)
        _draw_frame_grid(grid_axes, frames, statuses)
    elif quality.fault:  # rejected as a whole, so its frames have no status
        _draw_frame_grid(panels[0].subplots(), frames, [])
    if has_stages:
        _draw_stages(panels[-1], next(batch.unpack()).clamp(0, 1), dense)
    return figure, quality


def _draw_timeline(axes: Axes, statuses: list[int]) -> None:
    colormap = ListedColormap([color for _, color in STATUS_STYLES.values()])
    max_status = len(STATUS_STYLES) - 1
    axes.imshow(
        [statuses], colormap, vmin=0, vmax=max_status, aspect="auto", interpolation="nearest"
    )
    axes.set(yticks=[], xlabel="frame")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    keys = [
        Patch(color=color, label=f"{label}: {statuses.count(status)}")
        for status, (label, color) in STATUS_STYLES.items()
        if status in statuses
    ]
    axes.legend(
        handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(keys), frameon=False
    )


def _draw_frame_grid(axes: Axes, frames: Tensor, statuses: list[int]) -> None:
    indices = _select_frames(len(frames), statuses)
    count, aspect = len(indices), frames.shape[2] / frames.shape[1]
    column_count = min(12, count, math.ceil(math.sqrt(GRID_ASPECT * count / aspect)))
    # A narrow frame's cell must still fit its caption.
    cell_width, cell_height = max(aspect, 0.8) + GRID_GAP, 1 + 4 * GRID_GAP
    images = _make_thumbnails(frames, indices)
    for cell, (index, image) in enumerate(zip(indices, images, strict=True)):
        left, top = cell % column_count * cell_width, cell // column_count * cell_height
        extent = (left, left + aspect, top + 1, top)
        axes.imshow(image.numpy(), "gray", vmin=0, vmax=1, extent=extent)
        label, color = STATUS_STYLES[FrameStatus(statuses[index])] if statuses else ("", "black")
        axes.add_patch(Rectangle((left, top), aspect, 1, fill=False, color=color, linewidth=2))
        axes.text(left, top - GRID_GAP / 2, f"{index} {label}", fontsize="x-small", va="bottom")
    bottom = math.ceil(count / column_count) * cell_height - 3 * GRID_GAP
    axes.set(xlim=(-GRID_GAP, column_count * cell_width), ylim=(bottom, -3 * GRID_GAP))
    axes.set_axis_off()


def _select_frames(frame_count: int, statuses: list[int]) -> list[int]:
    """Return evenly spaced indices, and the first index of each status."""
    if frame_count <= MAX_GRID_FRAME_COUNT:
        return list(range(frame_count))
    examples = {statuses.index(status) for status in set(statuses)}
    spaced = torch.linspace(0, frame_count - 1, MAX_GRID_FRAME_COUNT - len(examples), device="cpu")
    return sorted(examples.union(spaced.round().long().tolist()))


def _make_thumbnails(frames: Tensor, indices: list[int]) -> Tensor:
    stride = math.ceil(max(frames.shape[1:]) / MAX_THUMBNAIL_SIDE)
    # Max pooling keeps small components visible.
    pooled = [F.max_pool2d(frames[i, None].float(), stride, ceil_mode=True) for i in indices]
    images = torch.cat(pooled).cpu().nan_to_num(0, 0, 0)
    return images / images.max().clamp_min(1e-9)


def _draw_stages(figure: SubFigure, frames: Tensor, dense: bool) -> None:
    period = gait_period(frames)
    gei = cycle_geis(frames, period).mean(0)
    settings: dict[str, Any] = vars(FlowSettings(dense=dense).scale_to_height(frames.shape[1]))
    raw, smooth = (pseudo_motion(frames, smooth=flag, **settings) for flag in (False, True))
    is_present = frames.amax((1, 2)) > 0
    lag = float(estimate_autocorrelation_periods(frames, Spans.from_tensor(frames)))
    cycles = find_sequence_cycles(frames[:-1], lag).spans
    oriented = compute_oriented_images(smooth, is_present[:-1] & is_present[1:], cycles).mean(0)
    # The columns show one step of the middle cycle.
    cycle = cycles.row_indices[len(cycles) // 2].tolist()
    indices = [cycle[column * len(cycle) // (2 * COLUMN_COUNT)] for column in range(COLUMN_COUNT)]
    max_speed = max(float(np.quantile(smooth[indices].norm(dim=1).cpu(), 0.999)), 1e-6)

    grid = figure.add_gridspec(6, COLUMN_COUNT + 1)

    def draw_row(
        row: int, label: str, images: Sequence[Any], titles: Sequence[str], max_value: float = 1
    ) -> None:
        for column, image in enumerate(images):
            axes = figure.add_subplot(grid[row, column])
            _draw_image(axes, image, titles[column] if titles else "", max_value)
            axes.set_ylabel("" if column else label)

    draw_row(0, "Aligned frames", list(frames[indices]), [f"frame {index}" for index in indices])
    features = compute_band_images(frames, find_sequence_cycles(frames, period))
    draw_row(1, "GaborBands", list(features.values()), list(features))
    for axes in figure.axes[-len(features) :]:  # the texture's cells are not square
        axes.set(aspect="auto", box_aspect=THUMBNAIL_SIZE[0] / THUMBNAIL_SIZE[1])
    draw_bands(figure.add_subplot(grid[1, COLUMN_COUNT]))
    draw_row(
        2,
        "VI-MGR",
        [gei, entropy_image(leg_region(gei)), *multiscale_image(gei).chunk(len(SCALES), dim=1)],
        ["GEI", "leg entropy", *(f"scale {scale:g}" for scale in SCALES)],
    )
    _plot_leg_signal(figure.add_subplot(grid[2, 2 + len(SCALES) :]), frames, period)
    draw_row(3, "Raw flow", [_to_flow_image(flow / max_speed) for flow in raw[indices]], [])
    draw_row(4, "Smooth flow", [_to_flow_image(flow / max_speed) for flow in smooth[indices]], [])
    _draw_color_wheel(figure.add_subplot(grid[3:5, COLUMN_COUNT]), max_speed)
    titles = [f"{code} {arrow}" for code, arrow in enumerate(ARROWS)]
    draw_row(5, "Oriented motion", list(oriented), titles, max(float(oriented.max()), 1e-6))


def compute_band_spans(layout: BandLayout) -> list[tuple[float, float]]:
    """Return each band's top and bottom, as fractions of the body's height from the head."""
    tops = range(0, layout.rows - layout.band_rows + 1, layout.band_stride)
    return [(top / layout.rows, (top + layout.band_rows) / layout.rows) for top in tops]


def compute_band_images(frames: Tensor, cycles: Cycles) -> dict[str, Tensor]:
    """Return GaborBands' mean shape, poses and texture as images in [0, 1], by title."""
    steps = compute_cycle_poses(frames, cycles).flatten(0, 1)
    poses = steps.mean(0)
    responses = compute_texture(steps.mean(1, keepdim=True), SHAPE).mean((0, 2, 4)).transpose(0, 1)
    responses = responses / responses.amax((1, 2), keepdim=True).clamp_min(1e-9)
    texture_titles = (f"texture {wavelength:g} px" for wavelength in WAVELENGTHS)
    return (
        {"shape": poses.mean(0)}
        | {f"pose {index}": pose for index, pose in enumerate(poses, 1)}
        | dict(zip(texture_titles, responses, strict=True))
    )


def draw_bands(axes: Axes) -> None:
    """Draw the horizontal bands of each of GaborBands' feature types."""
    for x, layout in enumerate(LAYOUTS.values()):
        for index, (top, bottom) in enumerate(compute_band_spans(layout)):
            left = x - 0.3 + 0.3 * (index % 2)
            axes.bar(left, bottom - top, 0.3, top, align="edge", color=f"C{x}", edgecolor="w")
    axes.set(ylim=(1, 0), yticks=[], box_aspect=128 / 88)
    axes.set_xticks(range(len(LAYOUTS)), list(LAYOUTS), fontsize="small")
    axes.set_title("bands", fontsize="medium")


def _draw_image(axes: Axes, image: Tensor, title: str, max_value: float) -> None:
    axes.imshow(image.cpu().numpy(), cmap="gray", vmin=0, vmax=max_value)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize="medium")


def _plot_leg_signal(axes: Axes, frames: Tensor, period: float | None) -> None:
    counts = get_leg_rows(frames).sum((1, 2)).cpu()
    axes.plot(torch.where(counts > 0, counts, torch.nan).numpy())
    description = "no period" if period is None else f"period {period:.1f} frames"
    axes.set_title(f"Pixels in the leg region: {description}", fontsize="medium")
    axes.set_xlabel("frame")
    axes.yaxis.tick_right()


def _draw_color_wheel(axes: Axes, max_speed: float) -> None:
    coordinates = torch.linspace(-1, 1, 101)
    flow = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"))
    image = _to_flow_image(flow * (flow.norm(dim=0) <= 1))
    _draw_image(axes, image, f"rim: {max_speed:.1f} px\na frame", 1)


def _to_flow_image(flow: Tensor) -> Tensor:
    """Convert `(2, H, W)` flow to RGB, with direction as hue and speed up to 1 as saturation."""
    dx, dy = flow.cpu()
    hue = torch.atan2(dy, dx) / (2 * math.pi) % 1
    hsv = torch.stack([hue, torch.hypot(dx, dy).clamp_max(1), torch.ones_like(hue)], dim=2)
    return torch.from_numpy(hsv_to_rgb(hsv.numpy()))
