"""Encode videos, and draw the outlines and labels of tracklets on them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np
import torch.nn.functional as F
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.transforms.masks import dilate_masks
from gaittorch.video.decoding import (
    DEFAULT_FRAME_RATE,
    DecodedFrame,
    FrameConverter,
    open_source,
    report_progress,
)
from gaittorch.walks.passes import Pass

# In seconds. MP4 stores a frame's duration in 31 bits, which this time base extends to 24.8 hours.
TIME_BASE = Fraction(1, 24_000)
# Without `cpu-independent`, x264's AVX-512 code is not deterministic for some frame sizes.
_H264 = ("libx264", {"preset": "veryfast", "crf": "20", "x264-params": "cpu-independent=1"})
_VP9 = ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "28", "b": "0"})
OUTPUT_FORMATS = {  # by suffix: the container, the codec and its options
    ".mp4": ("mp4", *_H264),
    ".mov": ("mov", *_H264),
    ".mkv": ("matroska", *_H264),
    ".webm": ("webm", *_VP9),
}
BT601_MATRIX = 6  # FFmpeg's AVCOL_SPC_SMPTE170M, with which PyAV converts RGB

MAX_OUTPUT_PIXELS = 1920 * 1200
# These remain distinct under color vision deficiency.
TRACK_COLORS = ((230, 159, 0), (86, 180, 233), (240, 228, 66), (0, 190, 140), (220, 130, 180))
OUTLINE_DIVISOR = 270  # the frame's height over an outline's thickness
FONT_DIVISOR = 24  # the frame's shorter side over the font size
MIN_FONT_SIZE = 11  # pixels
MAX_LABEL_LENGTH = 60  # characters
TIME_TOLERANCE = 1e-3  # seconds


def annotate(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    labelled: Iterable[tuple[Pass, str]],
    *,
    suffix: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write an upright copy of a video, without audio, with each tracklet's outline and label.

    Args:
        path: The video file, or the directory of RGB frames.
        out: The `.mp4`, `.mov`, `.mkv` or `.webm` file to write.
        labelled: Pairs of a tracklet that `read_video` found in `path`, and its label.
        suffix: Selects the output format instead of the suffix of `out`, for a temporary file.
        progress: Called with the seconds of video processed, and their total.

    Raises:
        GaitError: If `out` is the input file, or the suffix is not supported.
        UnusableWalkError: If the video cannot be decoded.
    """
    path, out = Path(path), Path(out)
    if out.exists() and out.samefile(path):
        raise GaitError(f"the output {out} is the input video itself; choose another path")
    pending = sorted(labelled, key=lambda pair: -pair[0].start)
    with open_source(path) as source:
        decoded_frames = report_progress(
            source.decode_frames(), lambda decoded: decoded.time, source.duration, progress
        )
        images = _annotate_frames(decoded_frames, pending, str(path))
        write_video(out, images, DEFAULT_FRAME_RATE, suffix)


def check_video_suffix(suffix: str) -> str:
    """Return `suffix` in lowercase, or raise `GaitError` if it is not an output format's."""
    if suffix.lower() not in OUTPUT_FORMATS:
        raise GaitError(f"a video is written as {', '.join(OUTPUT_FORMATS)}, not as '{suffix}'")
    return suffix.lower()


def write_video(
    path: Path,
    timed_images: Iterable[tuple[NDArray[np.uint8], float]],
    frame_rate: int,
    suffix: str | None = None,
) -> None:
    """Encode `(H, W, 3)` RGB images, each paired with its time in seconds.

    `frame_rate` goes into the header only. `suffix`, by default that of `path`, selects the format.
    """
    container, codec, options = OUTPUT_FORMATS[check_video_suffix(suffix or path.suffix)]
    timed_images = iter(timed_images)
    first = next(timed_images)  # bad input raises here, before `path` is overwritten
    height, width = (side - side % 2 for side in first[0].shape[:2])  # 4:2:0 needs even sides
    # FFmpeg writes the file itself: PyAV's callbacks for a file object lose exceptions and signals.
    with av.open(f"file:{path}", "w", container) as output:
        stream = output.add_stream(codec, frame_rate, options)
        assert isinstance(stream, VideoStream)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
        encoder.time_base = TIME_BASE
        encoder.colorspace, encoder.color_range = BT601_MATRIX, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        previous_pts = -1
        for image, time in chain([first], timed_images):
            pixels = np.ascontiguousarray(image[:height, :width])
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = previous_pts = max(previous_pts + 1, round(time / TIME_BASE))
            frame.time_base = TIME_BASE
            output.mux(stream.encode(frame))
        output.mux(stream.encode())


def _annotate_frames(
    decoded_frames: Iterator[DecodedFrame], pending: list[tuple[Pass, str]], name: str
) -> Iterator[tuple[NDArray[np.uint8], float]]:
    """Yield each annotated image and its time. `pending` is sorted by descending start time."""
    first = next(decoded_frames)
    convert = FrameConverter(first.get_reduced_size(MAX_OUTPUT_PIXELS), name)
    box_scale = np.tile(np.divide(convert.size, first.get_reduced_size())[::-1], 2)
    active: list[tuple[Pass, str]] = []
    for decoded in chain([first], decoded_frames):
        while pending and pending[-1][0].start <= decoded.time + TIME_TOLERANCE:
            active.append(pending.pop())
        active = [pair for pair in active if pair[0].end >= decoded.time - TIME_TOLERANCE]
        image = Image.fromarray(convert(decoded))
        for tracklet, label in active:
            index = int((tracklet.times - decoded.time).abs().argmin())
            box = (tracklet.boxes[index].numpy() * box_scale).round().astype(int).tolist()
            color = TRACK_COLORS[(tracklet.track - 1) % len(TRACK_COLORS)]
            _draw_outline(image, tracklet.frames[index].cpu(), box, color)
            _draw_label(image, label, box, color)
        yield np.asarray(image), decoded.time


def _draw_outline(image: Image.Image, mask: Tensor, box: list[int], color: tuple[int, ...]) -> None:
    left, top, right, bottom = box
    radius = max(1, round(image.height / OUTLINE_DIVISOR))
    body = F.interpolate(mask[None, None].float(), (bottom - top, right - left), mode="bilinear")
    body = F.pad(body[0, 0] > 127, (radius,) * 4)
    contour = dilate_masks(body, (2 * radius + 1, 2 * radius + 1)) & ~body
    image.paste(color, (left - radius, top - radius), Image.fromarray(contour.numpy()))


def _draw_label(image: Image.Image, label: str, box: list[int], color: tuple[int, ...]) -> None:
    text = render_text(label, max(MIN_FONT_SIZE, min(image.size) // FONT_DIVISOR))
    x = max(0, min((box[0] + box[2] - text.width) // 2, image.width - text.width))
    y = max(0, box[1] - text.height)
    image.paste(color, (x, y, x + text.width, y + text.height))
    image.paste("black", (x, y), text)


@lru_cache(maxsize=256)
def render_text(text: str, font_size: int) -> Image.Image:
    """Render one line, white on black. A character that no font has is escaped: `\\u5f20`."""
    text = text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"
    text = "".join(char if _find_font(char) else ascii(char)[1:-1] for char in f" {text} ")
    runs = [
        (ImageFont.truetype(path, font_size), "".join(chars))
        for path, chars in groupby(text, _find_font)
    ]
    widths = [font.getlength(chars) for font, chars in runs]
    image = Image.new("L", (round(sum(widths)), round(1.4 * font_size)))
    for index, (font, chars) in enumerate(runs):
        ImageDraw.Draw(image).text((sum(widths[:index]), 1.05 * font_size), chars, 255, font, "ls")
    return image


@cache
def _find_font(char: str) -> str:
    """Return the path of the first installed font that has `char`, or "" if there is none."""
    from matplotlib import font_manager

    if char.isprintable():
        default_path = font_manager.findfont("DejaVu Sans")  # ships with Matplotlib
        fonts = sorted(font_manager.fontManager.ttflist, key=lambda f: (f.weight != 400, f.fname))
        # The font "Last Resort" has a placeholder glyph for every character.
        paths = [default_path, *(font.fname for font in fonts if "Last Resort" not in font.name)]
        for path in paths:
            with suppress(OSError, RuntimeError):  # the font was deleted, or cannot be scaled
                if font_manager.get_font(path).get_char_index(ord(char)):
                    ImageFont.truetype(path)
                    return str(path)
    return ""
