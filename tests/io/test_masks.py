"""Other tools' mask encodings become binary silhouettes, and other images are not changed."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFilter, ImageOps

from gaittorch import GEI, UnusableWalkError, align, evaluate, read_sequence
from gaittorch.io.frames import read_sample
from gaittorch.transforms.samples import as_tensor, normalize_geis
from tests.helpers import clean_walk, save_frames

FRAMES = clean_walk(frames=12).numpy()
BYTE_FRAMES = FRAMES * np.uint8(255)
ALIGNED = align(FRAMES)
GEI_IMAGE = GEI().template(clean_walk(frames=60)).geis[0].numpy()
COLORS = np.array([[0, 0, 0], [128, 0, 0], [0, 0, 1], [0, 85, 85], [255, 255, 0]], np.uint8)


def label_parts(mask):
    """Return 0 for the background, and 1 to 4 for head, trunk, legs and feet."""
    mask = np.asarray(mask) > 0
    rows = np.flatnonzero(mask.any(1))
    part = np.digitize((np.arange(len(mask)) - rows[0]) / np.ptp(rows), [0.15, 0.52, 0.93])
    return (mask * (1 + part[:, None])).astype(np.uint8)


PARTS = np.stack([label_parts(frame) for frame in FRAMES])


def paint_parts(values, dtype=np.uint8):
    return lambda image: Image.fromarray(np.array(values, dtype)[label_parts(image)])


def use_palette(colors, **info):
    def convert(image):
        image = Image.fromarray(label_parts(image))
        image.putpalette(np.array(colors, np.uint8).tobytes())
        image.info |= info
        return image

    return convert


def make_cutout(values, mode="RGBA"):
    def convert(image):
        output = paint_parts(values)(image).convert(mode)
        output.putalpha(image)
        return output

    return convert


def set_transparent_color(value, convert=lambda image: image):
    def add_key(image):
        image = convert(image)
        image.info["transparency"] = value
        return image

    return add_key


def crop_to_body(convert=lambda image: image, margin=0):
    padding = [-margin, -margin, margin, margin]
    return lambda image: convert(image).crop(np.add(image.getbbox(), padding).tolist())


def apply_blur(sigma):
    return lambda image: image.filter(ImageFilter.GaussianBlur(sigma))


def as_jpeg(image, quality=75):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def assert_aligns_like_binary_frames(sequence):
    torch.testing.assert_close(align(sequence), ALIGNED, atol=1e-5, rtol=0)


MASKS = {
    "labels": paint_parts([0, 1, 2, 8, 10]),
    "grey labels": paint_parts([0, 200, 100, 150, 20]),
    "two labels": paint_parts([0, 127, 127, 255, 255]),
    "16-bit labels": paint_parts([0, 1001, 7, 30000, 2], np.uint16),
    "labels on 255": paint_parts([255, 0, 1, 2, 3]),
    "grey on grey": paint_parts([100, 180, 180, 180, 180]),
    "palette of parts": use_palette(COLORS),
    "colours of parts": paint_parts(COLORS),
    "parts on white": paint_parts([[255] * 3, *COLORS[1:]]),
    "red on green": use_palette([[0, 160, 0], *[[200, 0, 0]] * 4]),
    "purple and yellow": paint_parts([[68, 1, 84, 255], *[[253, 231, 37, 255]] * 4]),
    "cut-out": make_cutout([0, 120, 210, 40, 40]),
    "cut-out with its scene": make_cutout([170, 255, 255, 0, 0]),
    "grey cut-out": make_cutout([0, 90, 255, 9, 9], "LA"),
    "alpha on black": make_cutout([0] * 5),
    "alpha on white": make_cutout([255] * 5, "LA"),
    "alpha of 0 and 1": lambda image: make_cutout([0] * 5)(image.point(lambda value: value // 255)),
    "clear index": use_palette([[0, 0, 0]] * 5, transparency=0),
    "clear grey": set_transparent_color(255, paint_parts([255, 0, 0, 0, 0])),
    "clear colour": set_transparent_color((255, 0, 255), paint_parts([[255, 0, 255], *COLORS[:4]])),
    "clear walker": set_transparent_color(255),
    "clear margin": lambda image: ImageOps.expand(image.convert("RGBA"), 9, (255, 255, 255, 0)),
    "crops": crop_to_body(),
    "loose crops": crop_to_body(margin=5),
    "crops of labels": crop_to_body(paint_parts([9, 1, 2, 8, 10])),
    "crops of colours": crop_to_body(use_palette([[0, 160, 0], *COLORS[1:]])),
    "cropped cut-outs": crop_to_body(make_cutout([50, 120, 210, 40, 40])),
}


@pytest.mark.parametrize("convert", MASKS.values(), ids=MASKS)
def test_mask_encodings_align_like_binary_frames(tmp_path, convert):
    assert_aligns_like_binary_frames(read_sequence(save_frames(tmp_path, FRAMES, convert=convert)))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    # As the EXIF standard defines each by where its first row and column belong.
    stored = {
        1: BYTE_FRAMES,
        2: BYTE_FRAMES[:, :, ::-1],
        3: BYTE_FRAMES[:, ::-1, ::-1],
        4: BYTE_FRAMES[:, ::-1],
        5: BYTE_FRAMES.swapaxes(1, 2),
        6: BYTE_FRAMES[:, :, ::-1].swapaxes(1, 2),
        7: BYTE_FRAMES[:, ::-1, ::-1].swapaxes(1, 2),
        8: BYTE_FRAMES[:, ::-1].swapaxes(1, 2),
    }[orientation]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    first, *others = map(Image.fromarray, stored[:3])
    first.save(tmp_path / f"one.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_sample(tmp_path / f"one.{suffix}"), BYTE_FRAMES[0])
    path = tmp_path / f"walk.{suffix}"
    first.save(path, exif=exif, lossless=True, save_all=True, append_images=others)
    np.testing.assert_array_equal(read_sample(path), BYTE_FRAMES[:3])


LABELS = np.array([0, 1, 2, 8, 10])[PARTS]
CROPS = [np.asarray(crop_to_body()(Image.fromarray(frame))) for frame in BYTE_FRAMES]
ARRAYS = {
    "labels": LABELS,
    "float labels": LABELS.astype(np.float32),
    "labels on -1": LABELS.astype(np.int8) - 1,
    "labels after a long wait": np.pad(LABELS, [(0, 200), (0, 0), (0, 0)]),
    "channel first": BYTE_FRAMES[:, None],
    "long doubles": FRAMES.astype(np.longdouble),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_array_encodings_align_like_binary_frames_and_are_not_modified(tmp_path, array):
    np.save(tmp_path / "walk.npy", array)
    assert_aligns_like_binary_frames(read_sequence(tmp_path / "walk.npy"))
    assert_aligns_like_binary_frames(array)
    np.testing.assert_array_equal(array, np.load(tmp_path / "walk.npy"))


def test_label_conversion_stays_on_the_device(device):
    sequence = as_tensor(torch.from_numpy(LABELS).to(device), "labels")
    assert sequence.device.type == device.type
    np.testing.assert_array_equal(sequence.cpu(), BYTE_FRAMES)


PICKLES = {
    "channel last": BYTE_FRAMES[..., None],
    "a batch of one": BYTE_FRAMES[None],
    "colours": COLORS[PARTS],
    "list": list(BYTE_FRAMES),
    "tuple of colours": tuple(COLORS[PARTS]),
    "crops": CROPS,
    "crops and misses": [np.zeros((0, 0), "u1"), *CROPS, np.zeros((480, 640), "u1")],
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("content", PICKLES.values(), ids=PICKLES)
def test_pickle_encodings_align_like_binary_frames(tmp_path, content, protocol):
    (tmp_path / "walk.pkl").write_bytes(pickle.dumps(content, protocol))
    assert_aligns_like_binary_frames(read_sequence(tmp_path))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
@pytest.mark.parametrize("duration", [40, 1000 / 30])
def test_merged_animation_frames_are_repeated(tmp_path, suffix, duration):
    sequence = BYTE_FRAMES.repeat([1, 2, 2, 1, 3, 2, 2, 2, 1, 4, 2, 2], axis=0)
    first, *others = map(Image.fromarray, sequence)
    path = tmp_path / f"walk.{suffix}"
    first.save(path, save_all=True, append_images=others, duration=duration, lossless=True)
    with Image.open(path) as saved:
        assert saved.n_frames == len(FRAMES)
    for source in (path, tmp_path):
        np.testing.assert_array_equal(read_sequence(source), sequence)


def test_uneven_durations_and_a_poster_add_no_frames(tmp_path):
    poster, *frames = map(Image.fromarray, [BYTE_FRAMES[5], *BYTE_FRAMES])
    options = {"default_image": True, "duration": [30, 30, 40] * 4}
    poster.save(tmp_path / "walk.png", save_all=True, append_images=frames, **options)
    np.testing.assert_array_equal(read_sequence(tmp_path / "walk.png"), BYTE_FRAMES)


def with_shadow(image):
    intensities = np.array(image)
    ground = intensities[image.getbbox()[3] - 6 :][:8, 5:-5]
    ground[ground == 0] = 127
    return Image.fromarray(intensities)


def add_gray_panel(image):
    return ImageOps.expand(image.point(lambda value: max(value, 16)), 9)


GRAY_CONVERSIONS = {
    "soft": apply_blur(1.5),
    "very soft": apply_blur(2.5),
    "soft in 16 levels": lambda image: ImageOps.posterize(
        apply_blur(3)(image.resize((400, 300))), 4
    ),
    "antialiased": lambda image: image.reduce(2),
    "soft on clear black": set_transparent_color(0, apply_blur(1.5)),
    "antialiased on clear black": set_transparent_color(
        0, lambda image: image.resize((400, 300), 0).reduce(2)
    ),
    "ringing": as_jpeg,
    "blocks": lambda image: as_jpeg(image, 10),
    "grey with a trace of noise": lambda image: as_jpeg(paint_parts([0, *[128] * 4])(image), 100),
    "shadow": with_shadow,
    "panel": add_gray_panel,
}


@pytest.mark.parametrize("convert", GRAY_CONVERSIONS.values(), ids=GRAY_CONVERSIONS)
def test_gray_values_that_are_not_labels_are_preserved(tmp_path, convert):
    sequence = read_sequence(save_frames(tmp_path, FRAMES, convert=convert))
    np.testing.assert_array_equal(
        sequence, [convert(Image.fromarray(frame)) for frame in BYTE_FRAMES]
    )
    assert len(align(sequence)) == len(FRAMES)


def test_lossy_two_color_mask_is_close_to_binary_frames(tmp_path):
    save_frames(tmp_path, FRAMES, "{}.jpg", lambda image: ImageOps.colorize(image, "green", "red"))
    assert (align(read_sequence(tmp_path)) - ALIGNED).abs().mean() < 0.03


def make_noise(image):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=image.size[::-1], dtype="u1")
    )


def make_color_noise(image):
    colors = np.random.default_rng(0).integers(40, 160, (*image.size[::-1], 3), dtype="u1")
    colors[::20] = 255
    return Image.fromarray(colors)


paint_green = paint_parts([[0, 160, 0]] * 5)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda image: as_jpeg(paint_parts([0, 30, 60, 60, 250])(image), 30), "photographs"),
        (lambda image: as_jpeg(paint_parts([0, 250, 250, 60, 60])(image)), "dark grey"),
        (lambda image: as_jpeg(ImageOps.invert(image), 95), "background is white"),
        (lambda image: apply_blur(0.5)(ImageOps.invert(image)), "background is white"),
        (
            lambda image: Image.composite(make_color_noise(image), paint_green(image), image),
            "photographs",
        ),
        (crop_to_body(make_noise), "photographs"),
        (crop_to_body(ImageOps.invert), "background is white"),
    ],
)
def test_ambiguous_mask_raises(tmp_path, convert, message):
    with pytest.raises(UnusableWalkError, match=message):
        align(read_sequence(save_frames(tmp_path, FRAMES, convert=convert)))


def test_label_conversion_does_not_hide_nan():
    sequence = LABELS.astype(float)
    sequence[0, 0, 0] = np.nan
    with pytest.raises(UnusableWalkError, match="NaN"):
        align(sequence)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_gei_of_any_bit_depth_is_normalized(tmp_path, bits):
    intensities = np.rint(GEI_IMAGE * (2**bits - 1)).astype(np.uint16 if bits > 8 else np.uint8)
    Image.fromarray(intensities).save(tmp_path / "gei.png")
    gei = read_sample(tmp_path / "gei.png")
    assert (gei.dtype == torch.uint8) == (bits == 8)
    np.testing.assert_allclose(normalize_geis(gei[None], torch.float32)[0][0], GEI_IMAGE, atol=2e-3)


def test_gei_intensities_survive_transparency(tmp_path):
    gei = np.rint(GEI_IMAGE * 255).astype(np.uint8)
    shape, white = (gei > 0) * np.uint8(255), np.full_like(gei, 255)
    for channels in [(gei, white), (gei, shape), (gei, gei), (white, gei), (gei | ~shape, shape)]:
        Image.fromarray(np.dstack(channels)).save(tmp_path / "gei.png")
        np.testing.assert_array_equal(read_sample(tmp_path / "gei.png"), gei)


def test_stack_of_coarse_geis_is_not_converted_as_labels():
    geis = np.stack([(ALIGNED[start:][:8] > 0.5).sum(0) * 31 for start in range(4)])
    enlarged = geis.astype(np.uint8).repeat(3, 1).repeat(3, 2)
    np.testing.assert_array_equal(as_tensor(enlarged, "GEIs"), enlarged)


@pytest.mark.filterwarnings("ignore:.*no whole gait cycle")
def test_unusual_arrays_do_not_abort_evaluation(tmp_path, walkers):
    for subject, sequence in enumerate(walkers.gallery[:4:2]):
        (tmp_path / str(subject)).mkdir()
        np.savez(tmp_path / f"{subject}/1.npz", sequence.numpy())
        np.save(tmp_path / f"{subject}/2.npy", sequence.numpy().astype(np.longdouble))
    np.savez(tmp_path / "0/3.npz", FRAMES[:1])
    np.save(tmp_path / "1/3.npy", GEI_IMAGE[None])
    assert read_sample(tmp_path / "1/3.npy").ndim == 2
    result = evaluate(tmp_path, method="gei")
    assert len(result.probes) + len(result.skipped) == 4
    assert [probe.rank for probe in result.probes if probe.path.endswith("2.npy")] == [1, 1]
