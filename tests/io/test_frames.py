import numpy as np
import pytest
import torch
from PIL import Image

from gaittorch import GaitWarning, UnusableWalkError, align, read_sequence
from gaittorch.io.frames import read_sample
from tests.helpers import clean_walk, save_frames

FRAMES = clean_walk(frames=12)
ALIGNED = align(FRAMES)


def reverse_palette(image):
    """Index 0 is white, so reading indices as intensities would invert the silhouette."""
    indexed = Image.fromarray((np.asarray(image) == 0).astype(np.uint8))
    indexed.putpalette([255, 255, 255, 0, 0, 0])
    return indexed


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        *[
            ("{:03}.png", lambda image, m=m: image.convert(m))
            for m in ("1", "L", "RGB", "RGBA", "LA")
        ],
        *[(f"{{:03}}.{suffix}", lambda image: image) for suffix in ("bmp", "pgm", "tif", "PNG")],
        ("{:03}.png", reverse_palette),
        ("{:03}.png", lambda image: image.point(lambda value: value // 255)),
        ("{:03}.png", lambda image: Image.fromarray(np.asarray(image) * np.uint16(257))),
        ("{:03}.jpg", lambda image: image),
        ("{}.png", lambda image: image),
        ("take 2 – 步态 [é] ({}).png", lambda image: image),  # noqa: RUF001
    ],
)
def test_image_modes_and_formats_give_the_same_sequence(tmp_path, name, convert):
    assert torch.equal(align(read_sequence(save_frames(tmp_path, FRAMES, name, convert))), ALIGNED)


def test_only_blank_frames_may_have_another_bit_depth(tmp_path):
    frames16 = FRAMES.numpy() * np.uint16(65535)
    for index, frame in enumerate(
        [0 * frames16[0].astype(np.uint8), *frames16, frames16[0] > 65535]
    ):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    assert torch.equal(align(read_sequence(tmp_path)), ALIGNED)
    Image.fromarray(frames16[0] > 0).save(tmp_path / "5.png")
    with pytest.raises(UnusableWalkError, match="differ in bit depth"):
        read_sequence(tmp_path)


def test_16_bit_intensities_are_preserved(tmp_path):
    intensities = np.arange(0, 64000, 250, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(intensities).save(tmp_path / "gei.png")
    np.testing.assert_array_equal(read_sample(tmp_path / "gei.png"), intensities)


@pytest.mark.parametrize("name", ["walk.tiff", "walk.gif", "walk.npy"])
def test_sequence_is_read_from_one_file(tmp_path, name):
    first, *others = (Image.fromarray(frame).convert("L") for frame in FRAMES.numpy())
    if name.endswith("npy"):
        np.save(tmp_path / name, FRAMES.numpy())
    else:
        first.save(tmp_path / name, save_all=True, append_images=others)
    assert torch.equal(align(read_sample(tmp_path / name)), ALIGNED)


def test_non_image_files_are_ignored(tmp_path):
    save_frames(tmp_path, FRAMES)
    for name in (".DS_Store", "._001.png", "Thumbs.db", "notes.txt", "meta.pkl"):
        (tmp_path / name).write_text("not a frame")
    assert torch.equal(read_sequence(str(tmp_path)), FRAMES.byte() * 255)


@pytest.mark.parametrize("kept_size", [0, 20, 0.5])
def test_damaged_frame_warns_and_becomes_blank(tmp_path, kept_size):
    damaged = save_frames(tmp_path, FRAMES) / "005.png"
    content = damaged.read_bytes()
    damaged.write_bytes(content[: kept_size if isinstance(kept_size, int) else len(content) // 2])
    with pytest.warns(GaitWarning, match="005.png"):
        sequence = read_sequence(tmp_path)
    assert (sequence.amax((1, 2)) > 0).tolist() == [index != 4 for index in range(12)]


def test_damaged_frames_share_one_warning(tmp_path):
    for name in ("003.png", "004.png", "009.png"):
        (tmp_path / name).touch()
    save_frames(tmp_path, FRAMES[:2])
    with pytest.warns(GaitWarning, match=r"003\.png: .*; 3 damaged frames are left out") as caught:
        read_sequence(tmp_path)
    assert [(warning.message.kind, warning.filename) for warning in caught] == [
        ("damaged frame", __file__)
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("walk.MP4", "is a video; read its passes"), ("a.tar.gz", "is an archive; extract")],
)
def test_video_or_archive_error_names_the_file_type(tmp_path, name, message):
    (tmp_path / name).write_bytes(bytes(100))
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(UnusableWalkError, match=f"{name}.*{message}"):
            read_sequence(path)
    assert len(read_sequence(save_frames(tmp_path, FRAMES))) == len(FRAMES)


def test_pickle_in_npy_file_is_not_loaded(tmp_path):
    np.save(tmp_path / "walk.npy", np.array([{}], dtype=object))
    with pytest.raises(UnusableWalkError, match="cannot be read"):
        read_sequence(tmp_path / "walk.npy")


def test_invalid_sequence_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_sequence(tmp_path / "absent")
    with pytest.raises(UnusableWalkError, match="no image files"):
        read_sequence(tmp_path)
    (tmp_path / "001.png").touch()
    with pytest.raises(UnusableWalkError, match="none of its 1 frames"):
        read_sequence(tmp_path)
    save_frames(save_frames(tmp_path, ALIGNED[:, :50, :60] > 0), ALIGNED[:1, :40, :45] > 0)
    with pytest.raises(UnusableWalkError, match="40x45 and 50x60"):
        read_sequence(tmp_path)
    np.save(tmp_path / "0walk.npy", FRAMES.numpy())
    with pytest.raises(UnusableWalkError, match=r"walk\.npy is a whole walk"):
        read_sequence(tmp_path)


def test_npz_file_must_hold_one_intact_array(tmp_path):
    path = tmp_path / "walk.npz"
    np.savez_compressed(path, FRAMES.numpy())
    assert torch.equal(read_sequence(path), FRAMES)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UnusableWalkError, match="cannot be read"):
        read_sequence(path)
    np.savez(path, FRAMES.numpy(), FRAMES.numpy())
    with pytest.raises(UnusableWalkError, match="expected one array, found 2"):
        read_sequence(path)


def test_directory_of_sequences_raises(tree):
    with pytest.raises(UnusableWalkError, match="not one walk; give each walk, like"):
        read_sequence(tree / "person01")
