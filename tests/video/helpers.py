from fractions import Fraction
from functools import cache

import av
import numpy as np
import torch

from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_frames
from gaittorch.video.decoding import FrameBatch, open_source, read_batches


@cache
def render_crossing(size=(96, 128), seed=0, **options):
    """Return frames `(T, 3, H, W)` and ground-truth masks of a subject who walks to the right."""
    frames, masks = zip(
        *render_frames([Walker(Person(), height=0.7)], size=size, seed=seed, **options),
        strict=False,
    )
    return torch.stack(frames), torch.stack(masks)


def to_images(frames):
    return frames.permute(0, 2, 3, 1).contiguous().numpy()


def to_batches(frames):
    return map(
        FrameBatch, frames.split(8), (torch.arange(len(frames)).double() / 25).split(8), strict=True
    )


def compute_iou(masks, expected):
    return float((masks & expected).sum() / (masks | expected).sum())


def encode(
    path,
    images,
    codec="libx264",
    pixels="yuv420p",
    *,
    rate=25,
    times=None,
    adjust=None,
    **open_options,
):
    """Encode `(T, H, W, 3)` images with PyAV alone. `adjust` can configure the stream first."""
    options = {
        "libx264": {"preset": "superfast", "crf": "16", "g": "10"},
        "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:crf=16"},
        "libvpx-vp9": {"deadline": "realtime", "crf": "16"},
    }.get(codec, {"b": "2M"})
    with av.open(path, "w", **open_options) as output:
        stream = output.add_stream(codec, rate, options)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *images[0].shape[:2], pixels
        time_base = encoder.time_base = Fraction(1, rate if times is None else 1000)
        if adjust:
            adjust(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = index if times is None else round(1000 * times[index])
            frame.time_base = time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def decode(path):
    """Return the images `(T, H, W, 3)`, their times, and the description of any damage."""
    with open_source(path) as source:
        frames, times = zip(*read_batches(source, str(path)), strict=False)
    return to_images(torch.cat(frames)), torch.cat(times).numpy(), source.damage
