"""Decode a video file or an image directory into upright RGB frames with square pixels."""

import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import av
import numpy as np
import torch
from av.container import InputContainer
from av.filter import Graph
from av.format import Flags
from av.stream import Disposition
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from gaittorch.errors import TooLargeError, UnusableWalkError
from gaittorch.transforms.samples import check_limits
from gaittorch.utils.formats import (
    DECODER_OPTIONS,
    RGB_IMAGE_SUFFIXES,
    list_video_streams,
    open_container,
)
from gaittorch.utils.labels import get_natural_sort_key

MAX_HOURS = 24
DEFAULT_FRAME_RATE = 25  # for an image directory, or a stream that declares no rate
MAX_SAMPLED_FRAME_RATE = 35  # more frames per second add cost but no gait information
DURATION_TOLERANCE = 0.25  # seconds by which the header of an intact file may be wrong
TS_PACKET_BYTES = (188, 192, 204)
# Larger timestamp jumps are removed, in seconds. These are the ffmpeg command's defaults:
DTS_DELTA_THRESHOLD = 10  # for formats that allow discontinuities, such as MPEG-TS
DTS_ERROR_THRESHOLD = 30 * 3600  # for all other formats
PROBE_PACKET_COUNT = 500  # video packets that are read to tell still images from video streams

# At this size, a subject who spans a quarter of the height still fills an aligned frame.
MAX_WORKING_PIXELS = 960 * 576
MIN_FRAME_SIDE = 32  # pixels
MAX_ASPECT_CHANGE = 0.02  # relative, when a stream changes its resolution
BATCH_FRAME_COUNT = 8


class DecodedFrame(NamedTuple):
    """A frame as it is stored, with the metadata for displaying it."""

    frame: av.VideoFrame
    time: float  # seconds since the first frame
    pixel_aspect: float = 1.0
    # With (a, b, c, d), the stored point (x, y) is displayed at (a x + c y, b x + d y).
    display_matrix: tuple[int, int, int, int] = (1, 0, 0, 1)

    @property
    def is_transposed(self) -> bool:
        return abs(self.display_matrix[1]) > abs(self.display_matrix[0])

    @property
    def display_size(self) -> tuple[float, float]:
        height, width = self.frame.height, self.frame.width * self.pixel_aspect
        return (width, height) if self.is_transposed else (height, width)

    def get_reduced_size(self, max_pixels: int = MAX_WORKING_PIXELS) -> tuple[int, int]:
        """Divide `display_size` by the smallest integer that brings it within `max_pixels`."""
        height, width = self.display_size
        factor = math.ceil(math.sqrt(height * width / max_pixels))
        return round(height / factor), round(width / factor)


class FrameBatch(NamedTuple):
    """Consecutive frames at the working size."""

    frames: Tensor  # (T, 3, H, W) uint8 RGB
    times: Tensor  # (T,) float64 seconds, on the CPU


class FrameSource(Protocol):
    """An open video file or image directory, which can be decoded once.

    Attributes:
        duration: The declared duration in seconds, or 0 if there is none.
        frame_rate: The declared frames per second.
        damage: After decoding, a description of any frames that were lost.
    """

    duration: float
    frame_rate: float
    damage: str | None

    def decode_frames(self) -> Iterator[DecodedFrame]: ...


@contextmanager
def open_source(path: Path) -> Iterator[FrameSource]:
    """Open a video file or an image directory, and check its declared size and duration."""
    path.stat()  # a missing path raises FileNotFoundError, and is not reported as a damaged video
    with ExitStack() as stack:
        source = _ImageDirectory(path) if path.is_dir() else _VideoFile(path, stack)
        _check_duration(source.duration, path)
        yield source


def _check_duration(seconds: float, path: Path) -> None:
    if seconds > MAX_HOURS * 3600:
        reason = f"the duration is {seconds / 3600:.1f} hours, over the limit of {MAX_HOURS} hours"
        raise TooLargeError(str(path), f"{reason}; split the video")


def report_progress[T](
    items: Iterable[T],
    get_time: Callable[[T], float],
    duration: float,
    progress: Callable[[int, int], None] | None,
) -> Iterator[T]:
    """Yield `items`, and call `progress` each second. The total grows if `duration` is too low."""
    second = -1
    for item in items:
        if progress is not None and int(get_time(item)) > second:
            second = int(get_time(item))
            progress(second, max(second + 1, math.ceil(duration)))
        yield item
    if progress is not None:
        progress(second + 1, second + 1)


class _Timeline:
    """Converts a stream's timestamps to increasing seconds since its first frame."""

    def __init__(self, time_base: Fraction, frame_rate: Fraction, max_jump: float) -> None:
        self.time_base, self.frame_duration, self.max_jump = time_base, 1 / frame_rate, max_jump
        self.seconds: Fraction | None = None
        self._previous: int | None = None

    def add_frame(self, timestamp: int | None) -> float:
        """Return the next frame's time. A missing or discontinuous `timestamp` adds one frame."""
        previous, self._previous = self._previous, timestamp
        jump = 0 if timestamp is None or previous is None else timestamp - previous
        step = jump * self.time_base
        step = step if 0 < step <= self.max_jump else self.frame_duration
        self.seconds = Fraction(0) if self.seconds is None else self.seconds + step
        return float(self.seconds)


class _VideoFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self.damage: str | None = None
        self.container = stack.enter_context(open_container(path))
        self.stream = _select_stream(self.container, path)
        decoder = self.stream.codec_context
        check_limits((1, decoder.height, decoder.width), 1, str(path))
        decoder.thread_type, decoder.options = "AUTO", DECODER_OPTIONS
        self.frame_rate = float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.allows_discontinuities = Flags.ts_discont in Flags(self.container.format.flags)
        self.duration = self._estimate_duration()

    def decode_frames(self) -> Iterator[DecodedFrame]:
        pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        timeline, display_matrix = self._make_timeline(), None
        for frame in self._decode_packets():
            check_limits((1, frame.height, frame.width), 1, str(self.path))
            time = timeline.add_frame(frame.best_effort_timestamp)
            _check_duration(time, self.path)
            display_matrix = display_matrix or _read_display_matrix(frame)
            yield DecodedFrame(frame, time, pixel_aspect, display_matrix)
        if timeline.seconds is None:
            raise UnusableWalkError(str(self.path), "no frame of the video can be decoded")

    def _make_timeline(self) -> _Timeline:
        max_jump = DTS_DELTA_THRESHOLD if self.allows_discontinuities else DTS_ERROR_THRESHOLD
        frame_rate = Fraction(self.frame_rate).limit_denominator()
        time_base = Fraction(str(self.stream.time_base or 0))
        return _Timeline(time_base, frame_rate, max_jump)

    def _estimate_duration(self) -> float:
        seconds = (self.container.duration or 0) / av.time_base
        if self.allows_discontinuities:
            # FFmpeg subtracts the first timestamp from the last, whatever jumps lie between.
            return self._measure_duration() if seconds > MAX_HOURS * 3600 else seconds
        if self.container.format.name == "avi":  # FFmpeg shortens a truncated file's duration
            return max(seconds, float(self.stream.frames * (self.stream.time_base or 0)))
        # Some muxers store the end time as the duration, so this is a lower bound.
        start = (self.container.start_time or 0) / av.time_base
        return seconds - start if 0 < start < seconds else seconds

    def _measure_duration(self) -> float:
        """Add up the packets' durations without decoding them."""
        timeline = self._make_timeline()
        with open_container(self.path) as probe, suppress(av.FFmpegError, IndexError):
            for packet in probe.demux(self.stream.index):
                _check_duration(timeline.add_frame(packet.dts), self.path)
        return float(timeline.seconds or 0)

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        """Yield every decodable frame, including those after a damaged packet."""
        for packet in self._read_packets():
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                frames = None
            if frames is None or any(frame.decode_error_flags for frame in frames):
                self.damage = self.damage or "the video is damaged or cut off; some frames are lost"
            yield from frames or ()

    def _read_packets(self) -> Iterator[av.Packet[Any] | None]:
        start, end, is_complete = math.inf, -math.inf, True
        try:
            # Audio packets count towards the duration, since the audio may outlast the video.
            for packet in self.container.demux():
                if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                    start = min(start, float(ticks * packet.time_base))
                    end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self.stream and packet.size:
                    is_complete = not packet.is_corrupt
                    yield packet
        except av.FFmpegError, IndexError:  # PyAV raises IndexError if a stream appears midway
            is_complete = False
        if self.container.format.name == "mpegts":  # the format declares no duration
            is_complete &= any(self.path.stat().st_size % size == 0 for size in TS_PACKET_BYTES)
        elif start < end and not self.allows_discontinuities:
            is_complete &= end - start > self.duration - DURATION_TOLERANCE
        if not is_complete:
            self.damage = f"the video is cut off after {max(0, end - start):.1f} seconds"
        yield None  # flushes the decoder


def _select_stream(container: InputContainer, path: Path) -> VideoStream:
    """Return the default video stream, or else the largest. A single image comes last."""
    streams = list_video_streams(container)
    if not streams:
        raise UnusableWalkError(str(path), "the file has no video stream that can be decoded")
    packet_counts: Counter[int] = Counter()
    if len(streams) > 1:  # most formats declare no frame count
        with open_container(path) as probe, suppress(av.FFmpegError, IndexError):
            packets = islice(probe.demux([stream.index for stream in streams]), PROBE_PACKET_COUNT)
            packet_counts.update(packet.stream_index for packet in packets if packet.size)
    return max(
        streams,
        key=lambda stream: (
            max(stream.frames, packet_counts[stream.index]) > 1,
            Disposition.default in stream.disposition,
            stream.codec_context.width * stream.codec_context.height,
        ),
    )


def _read_display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    return a, b, c, d


class _ImageDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None
        names = (entry.name for entry in os.scandir(path) if entry.is_file())
        visible_names = (name for name in names if not name.startswith("."))
        self.names = sorted(
            (name for name in visible_names if name.lower().endswith(RGB_IMAGE_SUFFIXES)),
            key=get_natural_sort_key,
        )
        if not self.names:
            suffixes = ", ".join(RGB_IMAGE_SUFFIXES)
            raise UnusableWalkError(str(path), f"the directory has no image files ({suffixes})")
        self.frame_rate: float = DEFAULT_FRAME_RATE
        self.duration = len(self.names) / DEFAULT_FRAME_RATE

    def decode_frames(self) -> Iterator[DecodedFrame]:
        failed_names = []
        for index, name in enumerate(self.names):
            try:
                frame = _read_image(self.path / name)
            except TooLargeError:
                raise
            except OSError, ValueError, SyntaxError, EOFError:
                failed_names.append(name)
            else:
                yield DecodedFrame(frame, index / DEFAULT_FRAME_RATE)
        if failed_names:
            counts = f"{len(failed_names)} of {len(self.names)}"
            self.damage = f"{counts} images cannot be read, such as {failed_names[0]}"
            if len(failed_names) == len(self.names):
                raise UnusableWalkError(str(self.path), self.damage)


def _read_image(path: Path) -> av.VideoFrame:
    try:
        with Image.open(path) as stored:
            check_limits((1, stored.height, stored.width), 1, str(path))
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError as error:
        raise TooLargeError(str(path), f"the image is over the limit ({error})") from error
    if image.getbands() == ("I",):  # convert() would clip 16 bits
        return av.VideoFrame.from_ndarray(np.asarray(image).astype(np.uint16), "gray16le")
    return av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), "rgb24")


class FrameConverter:
    """Converts frames to upright `(*size, 3)` RGB with FFmpeg's filters, before any copy."""

    def __init__(self, size: tuple[int, int], name: str) -> None:
        if min(size) < MIN_FRAME_SIDE:
            reason = f"the frame size is {size}, which is under {MIN_FRAME_SIDE} pixels on a side"
            raise UnusableWalkError(name, reason)
        self.size, self.name = size, name
        self._input_format: object = None

    def __call__(self, decoded: DecodedFrame) -> NDArray[np.uint8]:
        frame = decoded.frame
        input_format = (frame.width, frame.height, frame.format.name, frame.interlaced_frame)
        if input_format != self._input_format:
            self._input_format, self._graph = input_format, self._build_graph(decoded)
        self._graph.vpush(frame)
        return self._graph.vpull().to_ndarray().view(np.uint8)

    def _build_graph(self, decoded: DecodedFrame) -> Graph:
        frame, is_transposed = decoded.frame, decoded.is_transposed
        aspect = decoded.display_size[1] / decoded.display_size[0]
        expected_aspect = self.size[1] / self.size[0]
        if abs(expected_aspect / aspect - 1) > MAX_ASPECT_CHANGE:
            reason = (
                f"the aspect ratio changes from {expected_aspect:.2f} to {aspect:.2f} after "
                f"{decoded.time:.1f} seconds; split the video there"
            )
            raise UnusableWalkError(self.name, reason)
        a, b, c, d = decoded.display_matrix
        height, width = self.size[::-1] if is_transposed else self.size
        filters = [
            ("field", "top", frame.interlaced_frame),  # the bottom field is from another instant
            ("scale", f"{width}:{height}:flags=area", True),
            # Scaling first and converting afterwards takes half the time of doing both at once.
            ("format", "yuv420p", height < frame.height),
            ("transpose", "cclock_flip", is_transposed),
            ("hflip", None, (c if is_transposed else a) < 0),
            ("vflip", None, (b if is_transposed else d) < 0),
            ("format", "rgb24", True),
            ("buffersink", None, True),
        ]
        graph = Graph()
        graph.threads = 1
        source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
        source += f":colorspace={frame.colorspace}:range={frame.color_range}"
        nodes = [graph.add(name, options) for name, options, is_enabled in filters if is_enabled]
        graph.link_nodes(graph.add("buffer", source), *nodes).configure()
        return graph


def read_batches(source: FrameSource, name: str) -> Generator[FrameBatch]:
    """Yield batches at the working size. A thread decodes the next while the current is in use."""
    batches = _make_batches(_limit_frame_rate(source.decode_frames()), name)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, batches, None)
            yield batch


def _limit_frame_rate(decoded_frames: Iterable[DecodedFrame]) -> Iterator[DecodedFrame]:
    previous_time = -math.inf
    for decoded in decoded_frames:
        if decoded.time - previous_time >= 1 / MAX_SAMPLED_FRAME_RATE:
            previous_time = decoded.time
            yield decoded


def _make_batches(decoded_frames: Iterator[DecodedFrame], name: str) -> Iterator[FrameBatch]:
    convert = None
    while True:
        images, times = [], []
        for decoded in islice(decoded_frames, BATCH_FRAME_COUNT):
            convert = convert or FrameConverter(decoded.get_reduced_size(), name)
            try:
                images.append(convert(decoded))
            except av.FFmpegError as error:
                reason = f"the frames cannot be converted to RGB ({error})"
                raise UnusableWalkError(name, reason) from error
            times.append(decoded.time)
        if not images:
            return
        frames = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        yield FrameBatch(frames, torch.tensor(times, dtype=torch.float64, device="cpu"))
