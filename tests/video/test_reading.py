import sys

import numpy as np
import pytest
import torch

import gaittorch
from gaittorch.errors import GaitError
from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_video
from gaittorch.video import read_masks, read_video
from tests.video.helpers import compute_iou, encode, render_crossing, to_images


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("video") / "a.mp4", to_images(render_crossing()[0]))


@pytest.mark.slow
def test_subjects_enrolled_from_videos_are_identified_in_another_scene(tmp_path, device):
    subjects = [Person(index) for index in range(3)]
    gallery = []
    for index, person in enumerate(subjects):
        render_video(tmp_path / "one.mp4", [Walker(person)], size=(120, 200), seed=index)
        (tracklet,) = read_video(tmp_path / "one.mp4", device=device)
        gallery.append(tracklet.frames)
    walkers = [Walker(subjects[2]), Walker(subjects[0], start=5.5, leftward=True, height=0.7)]
    render_video(tmp_path / "two.mkv", walkers, size=(120, 200), seed=7)
    first, second = read_video(tmp_path / "two.mkv", device=device)
    assert first.end < 5 < second.end
    assert first.track != second.track
    model = gaittorch.GaborBands(device=device).fit(gallery, [0, 1, 2])
    assert list(model.predict([first.frames, second.frames])) == [2, 0]


@pytest.mark.parametrize("color", [(255, 255, 255), (128, 0, 0)])
def test_mask_video_is_not_segmented(tmp_path, color):
    expected = torch.cat([torch.zeros(20, 96, 128, dtype=torch.bool), render_crossing()[1]])
    path = encode(tmp_path / "a.mp4", expected.numpy()[..., None] * np.uint8(color))
    masks = torch.cat([batch.cpu() for _, batch in read_masks(path, segmenter=pytest.fail)])
    assert compute_iou(masks, expected) > (0.99 if min(color) else 0.9)


def test_black_start_and_dark_scene_are_not_mistaken_for_masks(tmp_path):
    frames, expected = render_crossing()
    path = encode(tmp_path / "a.mp4", to_images(torch.cat([0 * frames[:16], frames // 4])))
    masks = torch.cat([batch.cpu() for _, batch in read_masks(path)])
    assert not masks[:16].any()
    assert compute_iou(masks[16:], expected) > 0.7


@pytest.mark.parametrize("gain", [0.12, 0.2])
@pytest.mark.parametrize("lamp_width", [0, 16, 100])
def test_dark_scene_with_a_lamp_is_segmented(tmp_path, gain, lamp_width):
    frames = (render_crossing()[0] * gain).byte()
    frames[:, :, 2:12, 4 : 4 + lamp_width] = 255
    (tracklet,) = read_video(encode(tmp_path / "a.mp4", to_images(frames)))
    assert tracklet.end - tracklet.start > 1


def test_heavily_compressed_masks_are_not_segmented(tmp_path):
    def lower_bit_rate(stream):
        stream.codec_context.options = {"b": "30k"}

    expected = render_crossing()[1]
    images = expected.numpy()[..., None] * np.uint8([255] * 3)
    path = encode(tmp_path / "a.avi", images, "mpeg4", adjust=lower_bit_rate)
    masks = torch.cat([batch.cpu() for _, batch in read_masks(path, segmenter=pytest.fail)])
    assert compute_iou(masks, expected) > 0.9


def test_custom_segmenter_receives_every_frame_in_order(video):
    frames, expected = render_crossing()
    received = []

    def segmenter(batch):
        start = sum(map(len, received))
        received.append(batch.cpu())
        return expected[start : start + len(batch)].numpy() * 0.8 + 0.1

    (tracklet,) = read_video(video, segmenter=segmenter)
    assert (torch.cat(received).float() - frames).abs().mean() < 3
    assert tracklet.frames[0].count_nonzero() == expected[round(25 * tracklet.start)].sum()


@pytest.mark.parametrize(
    ("segmenter", "message"), [("sam", "must be 'pretrained'"), (lambda x: x, "must return masks")]
)
def test_invalid_segmenter_is_rejected(video, segmenter, message):
    with pytest.raises(GaitError, match=message):
        list(read_video(video, segmenter=segmenter))


def test_dropped_tracklets_are_optional_and_progress_reaches_its_total(tmp_path):
    masks = np.zeros((60, 96, 128, 3), np.uint8)
    for index, frame in enumerate(masks):
        frame[50:70, 5 + index : 55 + index] = 255
    path, reports = encode(tmp_path / "car.mp4", masks), []
    assert list(read_video(path, progress=lambda *report: reports.append(report))) == []
    assert reports == [(0, 3), (1, 3), (2, 3), (3, 3)]
    (car,) = read_video(path, dropped=True)
    assert "not shaped like a person" in car.dropped


def test_reading_never_sets_the_thread_count(video, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", pytest.fail)
    assert len(list(read_video(video))) == 1


def test_pretrained_segmenter_names_the_missing_extra(video, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(GaitError, match=r"pip install .\.\[video\]"):
        list(read_video(video, segmenter="pretrained"))
