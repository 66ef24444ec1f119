"""Plot a recording's masks on its frames, and the outcome of each tracklet."""

import math
import os
import textwrap
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from torch import Tensor

from gaittorch.errors import GaitWarning, RejectionReason, UnusableWalkError
from gaittorch.features.sequence import GaitSequence, TimeRange
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice, load_recording
from gaittorch.models.gei import GEI
from gaittorch.ops.backends import Device

COLUMN_COUNT, MAX_ROW_COUNT = 6, 12
FIGURE_WIDTH, CAPTION_HEIGHT, TIMELINE_HEIGHT = 14.0, 0.65, 1.6  # inches
CAPTION_LINE_LENGTH = 150  # characters
THUMBNAIL_SIDE = 240  # pixels
THUMBNAIL_INTERVAL_SECONDS = 0.15
RECENT_SECONDS = 40  # longer than any tracklet
MASK_COLOR, MASK_OPACITY = (255, 0, 200), 0.45
ACCEPTED, LOW_QUALITY, DROPPED = "Fit", "Not fit", "Dropped"
STATUS_COLORS = {ACCEPTED: "#009e73", LOW_QUALITY: "#e69f00", DROPPED: "#56b4e9"}


class TrackletResult(NamedTuple):
    time_range: TimeRange
    status: str  # a key of `STATUS_COLORS`
    detail: str  # the quality summary, or the rejection reason


class _Thumbnail(NamedTuple):
    time: float
    image: NDArray[np.uint8]  # with the mask overlaid
    scale: float  # of the image, relative to the mask


class _Row(NamedTuple):
    result: TrackletResult
    thumbnails: list[_Thumbnail]
    boxes: list[list[int]]
    gei: NDArray[np.float32] | None


def inspect_video(
    path: str | os.PathLike[str],
    *,
    segmenter: SegmenterChoice = None,
    size: tuple[int, int] | None = None,
    device: Device = None,
    progress: Callable[[int, int], None] | None = None,
) -> Figure:
    """Plot a video's masks on its frames, and each tracklet with its GEI or rejection reason.

    Args:
        path: A video, or a directory of RGB frames or of silhouettes with several tracklets.
        size: The height and the width of the aligned silhouettes, as for a model.
        segmenter, device, progress: As for `read_video`.

    Returns:
        A Matplotlib figure.

    Raises:
        UnusableWalkError: If no frame can be read, or `path` is a GEI or a single sequence.
    """
    return inspect_recording(Path(path), segmenter, size, device, progress)[0]


def inspect_recording(
    path: Path,
    segmenter: SegmenterChoice,
    size: tuple[int, int] | None,
    device: Device,
    progress: Callable[[int, int], None] | None,
) -> tuple[Figure, list[TrackletResult]]:
    """Return the figure of `inspect_video`, and the results of all tracklets by start time."""
    extractor, buffer = GEI(size=size, device=device).extractor, _ThumbnailBuffer()
    options = LoaderOptions(
        segmenter=segmenter, keep_tracklets=True, video_progress=progress, frame_callback=buffer.add
    )
    results: list[TrackletResult] = []
    rows: list[_Row] = []
    failure = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no whole gait cycle", GaitWarning)  # it is plotted
        for loaded in load_recording(path, extractor.aligner, options):
            [sequence] = extractor.extract_templates([loaded])  # while its thumbnails are buffered
            if sequence.time_range is not None:
                rows.append(_make_row(sequence, buffer))
                results.append(rows[-1].result)
                rows = sorted(rows, key=_get_priority)[-MAX_ROW_COUNT:]
            elif not buffer.overview:
                sequence.require_template()
                raise UnusableWalkError(
                    str(path), "this is a single sequence or a GEI, not a video"
                )
            elif sequence.rejection is not RejectionReason.NO_SUBJECT:
                failure = sequence.rejection
    if failure:  # the frames that were read are still plotted
        warnings.warn(GaitWarning(f"{path}: {failure}"), stacklevel=3)
    results.sort()
    rows.sort(key=lambda row: row.result)
    return _draw_figure(buffer, results, rows, failure), results


class _ThumbnailBuffer:
    """A bounded sample of thumbnails from the whole recording, and all recent ones."""

    def __init__(self) -> None:
        self.overview: list[_Thumbnail] = []
        self.recent: deque[_Thumbnail] = deque()
        self._interval = THUMBNAIL_INTERVAL_SECONDS  # of the overview

    def add(self, frames: Tensor, masks: Tensor, times: Tensor) -> None:
        for index, time in enumerate(times.tolist()):
            if not self.recent or time >= self.recent[-1].time + THUMBNAIL_INTERVAL_SECONDS:
                self.recent.append(_make_thumbnail(frames[index], masks[index], time))
                if not self.overview or time >= self.overview[-1].time + self._interval:
                    self.overview.append(self.recent[-1])
                if len(self.overview) > 4 * COLUMN_COUNT:
                    self.overview, self._interval = self.overview[::2], 2 * self._interval
        while self.recent[0].time < float(times[0]) - RECENT_SECONDS:
            self.recent.popleft()


def _make_thumbnail(frame: Tensor, mask: Tensor, time: float) -> _Thumbnail:
    stride = math.ceil(max(mask.shape) / THUMBNAIL_SIDE)
    image = frame.expand(3, -1, -1).float()
    image = image.lerp(image.new_tensor(MASK_COLOR)[:, None, None], MASK_OPACITY * mask.float())
    image = F.avg_pool2d(image, stride, ceil_mode=True).byte()
    return _Thumbnail(time, image.permute(1, 2, 0).cpu().numpy(), 1 / stride)


def _select_thumbnails(thumbnails: Sequence[_Thumbnail]) -> list[_Thumbnail]:
    positions = np.linspace(0, len(thumbnails) - 1, min(COLUMN_COUNT, len(thumbnails)))
    return [thumbnails[round(position)] for position in positions]


def _make_row(sequence: GaitSequence, buffer: _ThumbnailBuffer) -> _Row:
    time_range, tracklet, template = sequence.time_range, sequence.tracklet, sequence.template
    assert time_range is not None
    assert tracklet is not None
    start, end, _ = time_range
    thumbnails = _select_thumbnails([item for item in buffer.recent if start <= item.time <= end])
    indices = [(tracklet.times - thumbnail.time).abs().argmin() for thumbnail in thumbnails]
    boxes = [tracklet.boxes[index].tolist() for index in indices]
    if template is None:
        status = DROPPED if sequence.is_dropped else LOW_QUALITY
        result = TrackletResult(time_range, status, str(sequence.rejection))
        return _Row(result, thumbnails, boxes, None)
    quality = template.quality
    status = LOW_QUALITY if quality.fault else ACCEPTED
    result = TrackletResult(time_range, status, quality.fault or str(quality))
    return _Row(result, thumbnails, boxes, template.geis.mean(0).cpu().numpy())


def _get_priority(row: _Row) -> tuple[bool, float]:
    time_range, status, _ = row.result
    return status != DROPPED, time_range.end - time_range.start


def _draw_figure(
    buffer: _ThumbnailBuffer, results: list[TrackletResult], rows: list[_Row], failure: str | None
) -> Figure:
    height, width, _ = buffer.overview[0].image.shape
    row_height = CAPTION_HEIGHT + FIGURE_WIDTH / (COLUMN_COUNT + 1) * min(height / width, 1.5)
    heights = [row_height, *[TIMELINE_HEIGHT] * bool(results), *[row_height] * len(rows)]
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights)), layout="constrained")
    panels = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0])
    statuses = [status for _, status, _ in results]
    counts = ", ".join(f"{statuses.count(s)} {s.lower()}" for s in STATUS_COLORS if s in statuses)
    counts += f"; the longest {len(rows)} are below" * (len(rows) < len(results))
    caption = f"The whole recording, with its masks tinted: {counts or 'nothing was tracked'}"
    caption += f"; {failure}" if failure else ""
    _draw_thumbnails(panels[0], caption, _select_thumbnails(buffer.overview))
    if results:
        _draw_timeline(panels[1].subplots(), results, buffer.recent[-1].time)
    for panel, (result, thumbnails, boxes, gei) in zip(panels[2:], rows, strict=True):
        time_range, status, detail = result
        cells = _draw_thumbnails(panel, f"{status}: {time_range}: {detail}", thumbnails)
        for axes, thumbnail, box in zip(cells, thumbnails, boxes, strict=False):
            left, top, right, bottom = (edge * thumbnail.scale - 0.5 for edge in box)
            rectangle = Rectangle((left, top), right - left, bottom - top, fill=False, linewidth=2)
            axes.add_artist(rectangle).set(color=STATUS_COLORS[status])
        if gei is not None:
            cells[-1].imshow(gei, "gray", vmin=0, vmax=1)
            cells[-1].set_title("GEI", fontsize="small")
    return figure


def _draw_thumbnails(panel: SubFigure, caption: str, thumbnails: list[_Thumbnail]) -> list[Axes]:
    panel.suptitle(textwrap.fill(caption, CAPTION_LINE_LENGTH), x=0.005, ha="left")
    cells = list(panel.subplots(1, COLUMN_COUNT + 1))
    for axes in cells:
        axes.set_axis_off()
    for axes, thumbnail in zip(cells, thumbnails, strict=False):
        axes.imshow(thumbnail.image)
        axes.set_title(f"{thumbnail.time:.1f} s", fontsize="small")
    return cells


def _draw_timeline(axes: Axes, results: list[TrackletResult], duration: float) -> None:
    for label, color in STATUS_COLORS.items():
        if time_ranges := [time_range for time_range, status, _ in results if status == label]:
            starts, ends, tracks = zip(*time_ranges, strict=True)
            axes.hlines(tracks, starts, ends, color, label=label, linewidth=6)
    axes.set(xlim=(0, duration + THUMBNAIL_INTERVAL_SECONDS), xlabel="seconds", ylabel="track")
    axes.set_ylim(max(result.time_range.track for result in results) + 0.7, 0.3)
    axes.locator_params("y", integer=True, min_n_ticks=1, nbins=5)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
