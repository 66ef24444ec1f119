import av
import numpy as np
import pytest

from gaittorch.errors import GaitError
from gaittorch.video import annotate, read_video
from gaittorch.video.annotation import TRACK_COLORS, render_text
from tests.video.helpers import decode, encode, render_crossing


@pytest.fixture(scope="module")
def tracked_video(tmp_path_factory):
    """A rotated, variable-rate video of masks that is larger than the working size."""
    masks = render_crossing()[1][25:50].numpy().repeat(7, 1).repeat(7, 2)
    path = tmp_path_factory.mktemp("annotate") / "a.mp4"
    stored = np.rot90(masks, -1, (1, 2))[..., None] * np.uint8([255] * 3)
    times = np.arange(25) * 0.04 + np.arange(25) % 2 * 0.008
    encode(path, stored, times=times, adjust=lambda stream: stream.set_display_rotation(90))
    return path, masks, times, *read_video(path)


def test_outline_follows_the_mask_and_label_is_above_it(tracked_video, tmp_path):
    path, masks, times, tracklet = tracked_video
    annotate(path, tmp_path / "partial", [(tracklet, "Zoë")], suffix=".MP4")
    images, written_times, _ = decode(tmp_path / "partial")
    np.testing.assert_allclose(written_times, times, atol=1e-3)
    is_colored = np.abs(images[12].astype(int) - TRACK_COLORS[0]).max(2) < 110
    rows, columns = np.nonzero(masks[12, ::2, ::2])
    ys, xs = np.nonzero(is_colored[rows.min() + 10 :])
    assert len(ys) > 200
    assert np.hypot(ys[:, None] + rows.min() + 10 - rows, xs[:, None] - columns).min(1).max() < 5
    assert is_colored[: rows.min() - 3].sum() > 200


@pytest.mark.parametrize("name", ["b.mov", "b.mkv", "b.webm"])
def test_output_formats_accept_odd_frame_sizes(tmp_path, name):
    path = encode(tmp_path / "a.mkv", np.full((3, 45, 61, 3), 90, np.uint8), pixels="yuv444p")
    annotate(path, tmp_path / name, [])
    images = decode(tmp_path / name)[0]
    assert images.shape == (3, 44, 60, 3)
    assert abs(images.mean() - 90) < 3


@pytest.mark.parametrize("name", ["b.mp4", "b.mov", "b.mkv", "b.webm"])
def test_output_keeps_a_long_gap_and_has_correct_color_tags(tmp_path, name):
    times = np.arange(10) / 25 + 23 * 3600 * (np.arange(10) >= 5)
    frames = np.broadcast_to(np.uint8([200, 60, 30]), (10, 48, 64, 3))
    annotate(encode(tmp_path / "a.mkv", frames, times=times), tmp_path / name, [])
    written_frames, written_times, _ = decode(tmp_path / name)
    np.testing.assert_allclose(written_times, times, atol=1e-3)
    np.testing.assert_allclose(written_frames, frames, atol=5)
    with av.open(tmp_path / name) as container:
        frame = next(container.decode(video=0))
    tags = frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc
    assert tags == (6, 1, 1, 1)  # BT.601 matrix, limited range, BT.709 primaries and transfer


def test_invalid_arguments_overwrite_nothing(tracked_video, tmp_path):
    (existing := tmp_path / "kept.mp4").write_text("kept")
    (invalid := tmp_path / "bad.mp4").write_text("bad")
    cases = [(existing, existing, "video itself"), (invalid, existing, "not a video")]
    for path, out, message in [*cases, (tracked_video[0], tmp_path / "b.gif", "is written as")]:
        with pytest.raises(GaitError, match=message):
            annotate(path, out, [])
    assert existing.read_text() == "kept"
    assert not (tmp_path / "b.gif").exists()


def test_labels_render_distinctly_in_any_script():
    names = [
        "Zoe",
        "Zoë",
        "Иван",
        "张伟",
        "张敏",
        "محمد",
        "%{pts}:'",
        "a\nb",
        "a\0b",
        "\udce9",
        "x" * 9999,
    ]
    images = [render_text(name, 16) for name in names]
    assert len({image.tobytes() for image in images}) == len(names)
    assert all(image.getbbox() and image.height == 22 and image.width < 999 for image in images)
