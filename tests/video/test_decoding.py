import os
import subprocess
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image

from gaittorch.errors import GaitWarning, TooLargeError, UnusableWalkError
from gaittorch.video import read_masks, read_video
from gaittorch.video.decoding import open_source
from tests.video.helpers import decode, encode


@pytest.fixture(scope="module")
def images():
    """Smooth enough to survive compression, and distinct under shifts in time and under flips."""
    time, y, x, channel = np.ogrid[:40, :96, :128, :3]
    return (70 + x / 2 + y / 2 + 50 * np.sin(x / 14 + y / 20 + time / 2 + channel / 3)).astype("u1")


def compute_mean_error(decoded, expected):
    assert decoded.shape == expected.shape
    return np.abs(decoded.astype(float) - expected).mean()


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mp4", "libx265", "yuv420p10le"),
        ("a.mov", "libx265", "yuv420p"),
        ("a.mkv", "libx264", "yuv422p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.avi", "mpeg4", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.m2ts", "libx265", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a.wmv", "wmv2", "yuv420p"),
        ("a.flv", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
    ],
)
def test_codec_and_container_preserve_frames_and_times(tmp_path, images, name, codec, pixel_format):
    decoded, times, damage = decode(encode(tmp_path / name, images, codec, pixel_format))
    assert compute_mean_error(decoded, images) < 3
    # With reordered frames, AVI has no timestamps for the first and the last.
    np.testing.assert_allclose(np.diff(times[1:-1]), 0.04, atol=1e-3)
    assert times[0] == 0
    assert damage is None


@pytest.mark.parametrize("pixel_format", ["gray", "gray10le"])
def test_grayscale_video_is_decoded(tmp_path, images, pixel_format):
    gray = images[..., 1:2].repeat(3, axis=3)
    assert (
        compute_mean_error(
            decode(encode(tmp_path / "a.mkv", gray, "libx265", pixel_format))[0], gray
        )
        < 3
    )


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_rotation_is_applied(tmp_path, images, rotation_count, mirrored):
    upright = images[:3]
    stored = np.rot90(upright[:, :, ::-1] if mirrored else upright, -rotation_count, (1, 2))
    path = encode(
        tmp_path / "a.mp4",
        stored,
        adjust=lambda s: s.set_display_rotation(90 * rotation_count, hflip=mirrored),
    )
    assert compute_mean_error(decode(path)[0], upright) < 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_non_square_pixels_are_resampled(tmp_path, images, name):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = encode(tmp_path / name, images[:9, :, ::2], adjust=set_pixel_aspect)
    assert compute_mean_error(decode(path)[0], images[:9]) < 4


def test_variable_rate_keeps_times_and_high_rate_is_subsampled(tmp_path, images):
    times = np.cumsum([0] + [0.033, 0.1, 0.05] * 13)
    decoded = decode(encode(tmp_path / "a.mp4", images, times=times))[1]
    np.testing.assert_allclose(decoded, times, atol=1e-3)
    fast = decode(encode(tmp_path / "b.mp4", images, times=np.arange(40) / 100))
    assert compute_mean_error(fast[0], images[::3]) < 3


def test_interlaced_video_uses_one_field(tmp_path, images):
    images = images[..., :1].repeat(3, axis=3)
    interlaced = images[:4].copy()
    interlaced[:, 1::2] = images[4:8, 1::2]

    def interlace(stream):
        stream.codec_context.options |= {"x264-params": "tff=1"}

    assert (
        compute_mean_error(
            decode(encode(tmp_path / "a.ts", interlaced, adjust=interlace))[0], images[:4]
        )
        < 3
    )


def test_hdr_video_is_decoded(tmp_path, images):
    def set_hdr_tags(stream):
        encoder = stream.codec_context
        encoder.colorspace, encoder.color_primaries, encoder.color_trc = 9, 9, 18  # BT.2020, HLG

    path = encode(tmp_path / "a.mov", images[:3], "libx265", "yuv420p10le", adjust=set_hdr_tags)
    assert compute_mean_error(decode(path)[0], images[:3]) < 5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_corrupted_bytes_give_frames_or_a_one_line_error(tmp_path, images, name):
    original = np.fromfile(path := encode(tmp_path / name, images[:20]), np.uint8)
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(12):
        damaged, indices = original.copy(), random.integers(len(original), size=20)
        damaged[indices] = random.integers(256, size=20)
        damaged.tofile(path)
        try:
            outcomes.add(decode(path)[2])
        except UnusableWalkError as error:
            outcomes.add(error.reason)
    assert outcomes - {None}
    assert all("\n" not in outcome for outcome in outcomes - {None})


def test_large_frames_are_downscaled(tmp_path, images):
    large = images[:2, :90].repeat(12, 1).repeat(12, 2)
    assert compute_mean_error(decode(encode(tmp_path / "a.mp4", large))[0], large[:, ::2, ::2]) < 3


def test_concatenated_streams_keep_first_size_and_continuous_times(tmp_path, images):
    parts = [images, images.repeat(2, 1).repeat(2, 2), images[:, :, :64]]
    first, larger, narrow = (encode(tmp_path / "p.ts", part).read_bytes() for part in parts)
    (path := tmp_path / "a.ts").write_bytes(first + larger)
    decoded, times, _ = decode(path)
    assert compute_mean_error(decoded, np.concatenate([images, images])) < 3
    np.testing.assert_allclose(np.diff(times), 0.04, atol=1e-3)
    path.write_bytes(first + narrow)
    with pytest.raises(UnusableWalkError, match=r"aspect ratio changes .* after 1\.6 seconds"):
        decode(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv"])
def test_times_start_at_zero_after_a_25_hour_offset(tmp_path, images, name):
    path = encode(tmp_path / name, images[:10], times=90_000 + np.arange(10) / 25)
    _, times, damage = decode(path)
    np.testing.assert_allclose(times, np.arange(10) / 25, atol=1e-3)
    assert damage is None


@pytest.mark.parametrize(("first", "second"), [(100, 0), (0, 100), (0, 90_000)])
def test_transport_stream_discontinuity_is_removed(tmp_path, images, first, second):
    parts = [
        encode(tmp_path / "part.ts", images[:10], times=start + np.arange(10) / 25).read_bytes()
        for start in (first, second)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    np.testing.assert_allclose(decode(path)[1], np.arange(20) / 25, atol=1e-3)


@pytest.mark.parametrize(("name", "gap"), [("a.ts", 5), ("a.mkv", 7 * 3600)])
def test_gap_below_the_formats_threshold_is_kept(tmp_path, images, name, gap):
    expected = np.arange(10) / 25 + gap * (np.arange(10) >= 5)
    times = decode(encode(tmp_path / name, images[:10], times=expected))[1]
    np.testing.assert_allclose(times, expected, atol=1e-3)


@pytest.mark.slow
def test_long_transport_stream_is_rejected_before_decoding(tmp_path):
    frames = np.zeros((10_000, 32, 32, 3), np.uint8)
    path = encode(tmp_path / "a.ts", frames, times=np.arange(len(frames)) * 9)
    with pytest.raises(TooLargeError, match="24 hours"), open_source(path):
        pass


def write_streams(path, specs):
    """Write one uniform gray stream for each `(size, frame_count, is_default)`; the intensity is
    50 times the stream's number, counted from 1."""
    with av.open(path, "w") as output:
        streams = [output.add_stream("mpeg4", 25, width=s, height=s) for s, _, _ in specs]
        for stream, (_, _, is_default) in zip(streams, specs, strict=True):
            stream.disposition = Disposition.default if is_default else Disposition(0)
        for stream, (size, frame_count, _) in zip(streams, specs, strict=True):
            image = np.full((size, size, 3), 50 * (stream.index + 1), np.uint8)
            for _ in range(frame_count):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            output.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
@pytest.mark.parametrize(
    "specs",
    [
        [(96, 5, False), (48, 5, True)],
        [(96, 1, True), (48, 5, False)],
        [(48, 5, True), (96, 5, True)],
    ],
    ids=["default over larger", "video over default still", "larger of two defaults"],
)
def test_stream_selection(tmp_path, name, specs):
    frames, _, damage = decode(write_streams(tmp_path / name, specs))
    assert (len(frames), round(frames.mean() / 50), damage) == (5, 2, None)


def test_image_directory_is_read_upright_in_natural_order(tmp_path, images):
    exif = Image.Exif()
    exif[0x0112] = 6
    for index, image in enumerate(images[:12]):
        Image.fromarray(np.rot90(image)).save(tmp_path / f"{index}.JPG", exif=exif, quality=95)
    (tmp_path / "._3.jpg").write_text("a resource fork")
    (tmp_path / "5.JPG").write_text("damaged")
    decoded, times, damage = decode(tmp_path)
    assert compute_mean_error(decoded, np.delete(images[:12], 5, 0)) < 2
    np.testing.assert_allclose(times * 25, np.delete(np.arange(12), 5))
    assert "5.JPG" in damage


def test_16_bit_images_are_not_clipped(tmp_path, images):
    Image.fromarray(images[0, :, :, 1].astype(np.uint16) * 257).save(tmp_path / "1.png")
    assert compute_mean_error(decode(tmp_path)[0][0, :, :, 0], images[0, :, :, 1]) < 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_truncated_file_yields_its_frames_with_a_warning(tmp_path, images, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = encode(tmp_path / name, images, options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    decoded = decode(path)[0]
    assert 10 < len(decoded) < 35
    assert compute_mean_error(decoded[:10], images[:10]) < 3
    with pytest.warns(GaitWarning, match="cut off"):
        list(read_masks(path, segmenter=lambda frames: frames[:, 0] < 0))


def test_audio_longer_than_video_is_not_damage(tmp_path, images):
    def add_audio(stream):
        audio = stream.container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        stream.container.mux(audio.encode(silence) + audio.encode())

    assert decode(encode(tmp_path / "a.mkv", images, adjust=add_audio))[2] is None


@pytest.mark.parametrize(
    "name", ["concat:a.mp4", "100%d.mp4", "张 伟.MP4", "caf\udce9.mp4", "a.avi"]
)
def test_file_name_is_not_interpreted_by_ffmpeg(tmp_path, images, monkeypatch, name):
    if sys.platform != "linux":
        pytest.skip("other systems refuse some of these names")
    monkeypatch.chdir(tmp_path)
    path = encode(tmp_path / "b.mp4", images[:3]).rename(name)
    assert len(decode(path)[0]) == 3


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8", "list.ffconcat"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected_without_reading_its_target(tmp_path, images, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.ts", images[:10])
    (tmp_path / "list.m3u8" if "EXT" in text else tmp_path / "list.mp4").write_text(text)
    with av.open(str(next(tmp_path.glob("list.*")))) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 10
    (tmp_path / name).write_text(text)
    with pytest.raises(UnusableWalkError, match="playlists are not followed"):
        decode(tmp_path / name)


def test_invalid_file_raises_a_one_line_error(tmp_path, images):
    original = encode(tmp_path / "whole.mp4", images).read_bytes()
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "noise.mp4").write_bytes(np.random.default_rng(0).bytes(5000))
    (tmp_path / "unfinished.mp4").write_bytes(original[: len(original) // 2])
    (tmp_path / "directory").mkdir()
    encode(tmp_path / "tiny.mp4", images[:2, :16, :16])
    with av.open(tmp_path / "sound.mkv", "w") as output:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        output.mux(output.add_stream("pcm_s16le", 8000, layout="mono").encode(silence))
    messages = {
        "empty.mp4": "is empty",
        "noise.mp4": "not a video",
        "unfinished.mp4": "index is missing",
        "directory": "no image files",
        "tiny.mp4": "under 32 pixels",
        "sound.mkv": "no video stream",
    }
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.mp4")
        messages["pipe.mp4"] = "not a regular file"
    for name, message in messages.items():
        with pytest.raises(UnusableWalkError, match=rf"^.*{name}: .*{message}.*\Z"):
            list(read_video(tmp_path / name))
    with pytest.raises(FileNotFoundError):
        list(read_video(tmp_path / "missing.mp4"))


def test_size_and_duration_limits_are_checked_on_open(tmp_path, images):
    wide = encode(tmp_path / "wide.mkv", np.zeros((1, 32, 8200, 3), np.uint8))
    long = encode(tmp_path / "long.mkv", images[:26], times=np.arange(26) * 3600)
    for path, limit in ((wide, "8192 pixels"), (long, "24 hours")):
        with pytest.raises(TooLargeError, match=limit), open_source(path):
            pass


def test_closing_the_stream_stops_the_decoder_thread(tmp_path, images):
    before = threading.active_count()
    stream = read_masks(encode(tmp_path / "a.mp4", images), segmenter=lambda f: f[:, 0] < 0)
    next(stream)
    stream.close()
    assert threading.active_count() == before


def test_formats_module_imports_neither_torch_nor_av():
    script = "import sys, gaittorch.utils.formats; print({'torch', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
