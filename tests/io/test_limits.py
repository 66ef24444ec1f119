import io
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFile

from gaittorch import GEI, GaitWarning, UnusableWalkError, align, read_sequence
from gaittorch.errors import TooLargeError
from gaittorch.features import extraction
from gaittorch.transforms import samples
from tests.helpers import clean_walk, save_frames


def test_4k_frames_are_supported(tmp_path):
    sequence = clean_walk(frames=3, height=400)
    wide = F.pad(sequence, (2000, 1840 - sequence.shape[2], 900, 1260 - sequence.shape[1]))
    assert wide.shape[1:] == (2160, 3840)
    assert torch.equal(align(read_sequence(save_frames(tmp_path, wide))), align(sequence))


def test_ten_thousand_small_frames_are_supported(tmp_path):
    cycle = align(clean_walk(20.0, frames=20), size=(32, 22)) > 0.5
    np.save(tmp_path / "walk.npy", cycle.repeat(500, 1, 1).numpy())
    geis = GEI(size=(32, 22)).template(read_sequence(tmp_path / "walk.npy")).geis
    assert len(geis) == 500
    torch.testing.assert_close(geis[0], geis[-1])


@pytest.fixture
def short_sections(monkeypatch):
    monkeypatch.setattr(extraction, "SECTION_BYTES", 1)
    monkeypatch.setattr(extraction, "MIN_SECTION_FRAMES", 60)


def test_sectioned_encoding_equals_unsectioned(device, request):
    sequence, model = clean_walk(20.0, frames=180), GEI(size=(64, 44), device=device)
    unsectioned = model.template(sequence)
    request.getfixturevalue("short_sections")
    sectioned = model.template(sequence)
    assert sectioned.quality == unsectioned.quality
    torch.testing.assert_close(sectioned.geis, unsectioned.geis)


@pytest.mark.usefixtures("short_sections")
def test_quality_of_a_long_sequence_follows_most_sections():
    good, model = (clean_walk(20.0, frames=60) > 0).float(), GEI(size=(64, 44))
    still, faint = good[:1].expand_as(good), good / 100
    with pytest.warns(GaitWarning, match="no whole gait cycle"):
        passing, failing = (
            model.template(torch.cat([still, faint, middle, good])) for middle in (good, still)
        )
    assert (passing.quality.frames, passing.quality.usable_frames, passing.quality.cycles) == (
        240,
        180,
        6,
    )
    assert passing.quality.fault is None
    assert "standing still" in failing.quality.fault
    with pytest.raises(UnusableWalkError, match="NaN"):
        model.template(torch.cat([good, good, good * torch.nan]))
    with pytest.raises(UnusableWalkError, match="no frame shows a whole body"):
        model.template(F.pad(torch.ones(180, 2, 2), (9, 9, 9, 9)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 8193, 8), "8192 pixels a side"), ((50_001, 8, 8), "50,000 frames")],
)
def test_array_over_a_limit_raises(tmp_path, shape, message):
    np.save(tmp_path / "walk.npy", np.ones(shape, np.uint8))
    with pytest.raises(TooLargeError, match=message):
        read_sequence(tmp_path / "walk.npy")
    with pytest.raises(TooLargeError, match=message):
        align(np.ones(shape, np.uint8))


def test_oversized_sequence_raises_before_decoding(tmp_path, monkeypatch):
    with pytest.raises(TooLargeError, match="8 GiB"):
        align(torch.ones(1, 1, 1, dtype=torch.uint8).expand(1100, 2160, 3840))
    Image.new("1", (3840, 2160)).save(tmp_path / "0.png")
    for index in range(1, 1100):
        (tmp_path / f"{index}.png").hardlink_to(tmp_path / "0.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(TooLargeError, match=r"1100 frames of 2160x3840 .* 8 GiB"):
        read_sequence(tmp_path)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_oversized_frame_raises_from_its_header(tmp_path, side):
    save_frames(tmp_path, clean_walk(frames=2))
    (tmp_path / "003.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(TooLargeError, match=r"003\.pgm: .*over the limit"):
        read_sequence(tmp_path)


def test_too_many_files_or_pages_raise(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_FRAMES", 3)
    sequence = clean_walk(frames=4)
    first, *others = map(Image.fromarray, sequence.numpy())
    first.save(tmp_path / "walk.tif", save_all=True, append_images=others)
    for path in (tmp_path / "walk.tif", save_frames(tmp_path / "walk", sequence)):
        with pytest.raises(TooLargeError, match="3 frames"):
            read_sequence(path)


def write_long_npz(path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (51_000, 32, 22)}
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(51_000 * 32 * 22))


def make_long_pickle_writer(protocol):
    return lambda path: path.write_bytes(pickle.dumps(np.zeros((51_000, 32, 22), "u1"), protocol))


def write_long_tiff(path):
    page = io.BytesIO()
    Image.new("L", (8, 8)).save(page, "TIFF")
    content = page.getvalue()
    (entries,) = struct.unpack_from("<H", content, 8)
    tags = content[8 : 10 + 12 * entries]
    starts = [len(content) + index * (len(tags) + 4) for index in range(51_000)]
    pages = b"".join(tags + struct.pack("<I", start) for start in [*starts[1:], 0])
    path.write_bytes(content[:4] + struct.pack("<I", starts[0]) + content[8:] + pages)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npz", write_long_npz, "50,000 frames"),
        *[("a.pkl", make_long_pickle_writer(protocol), "50,000 frames") for protocol in (2, 4, 5)],
        ("a.tif", write_long_tiff, "50,000 frames"),
        ("a.pkl", lambda path: path.write_bytes(b"\x80\x03Nr\0\0\0\x01."), "damaged"),
        ("a.pkl", lambda path: path.write_bytes(b"Np16000000\n."), "damaged"),
        ("a.pkl", lambda path: path.write_bytes(b"\x80\x05\x96\0\0\0\x10\0\0\0\0."), "truncated"),
    ],
)
def test_rejecting_a_file_allocates_little_memory(tmp_path, name, write, message):
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(UnusableWalkError, match=message):
            read_sequence(tmp_path / name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * 2**20


def test_animation_durations_count_toward_the_frame_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_FRAMES", 20)
    first, *others = map(Image.fromarray, clean_walk(frames=3).numpy())
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[40, 40, 4000])
    with pytest.raises(TooLargeError, match="20 frames"):
        read_sequence(tmp_path / "a.gif")
