import struct
import zlib

import pytest

from gaittorch import UnusableWalkError, read_sequence
from gaittorch.errors import TooLargeError

SIGNATURE = b"\x89PNG\r\n\x1a\n"


def make_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def make_png(size, *data_chunks):
    header = make_chunk(b"IHDR", struct.pack(">IIB4x", *size, 8))
    pixels = b"".join(make_chunk(b"IDAT", data) for data in data_chunks)
    return SIGNATURE + header + pixels + make_chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (make_png((21, 30), b"not compressed"), UnusableWalkError),
        (make_png((21, 30)), UnusableWalkError),
        (make_png((0, 30), zlib.compress(b"")), UnusableWalkError),
        (make_png((2**31 - 1, 2**31 - 1), zlib.compress(b"")), TooLargeError),
    ],
    ids=["garbled", "no pixels", "no width", "huge"],
)
def test_png_with_valid_chunks_and_invalid_contents_raises(tmp_path, content, error):
    (tmp_path / "frame.png").write_bytes(content)
    with pytest.raises(error, match=r"frame\.png"):
        read_sequence(tmp_path / "frame.png")
