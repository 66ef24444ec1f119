import tempfile

import pytest

from benchmarks import timing, video
from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_video
from tests.video.helpers import decode


def test_looped_video_repeats_frames_with_continuous_times(tmp_path):
    render_video(tmp_path / "a.mp4", [Walker(Person())], size=(48, 64), seconds=0.4)
    images, times, damage = decode(video.write_looped_video(tmp_path / "a.mp4", 3))
    assert (images[20:] == decode(tmp_path / "a.mp4")[0]).all()
    assert (times[-1], damage) == (pytest.approx(29 / 25), None)


@pytest.mark.slow
def test_video_job_identifies_its_subject(device, tmp_path, monkeypatch):
    pytest.importorskip("cv2")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = video.make_video_job(device, size=(120, 160), crossing_count=1, subject_count=2)
    row = timing.measure(job, device, 1, 1, budget=0)  # raises if the label is wrong
    assert list(row["baselines"]) == ["OpenCV's MOG2 alone", "decoding alone"]


@pytest.mark.slow
def test_decoded_frames_job_identifies_its_subject(device, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = video.make_decoded_job(device, size=(120, 160), crossing_count=1, subject_count=2)
    assert list(job.ours()) == [0]


@pytest.mark.slow
def test_casia_b_videos_are_identified_among_its_geis(data, device):
    labels = video.identify_casia_b(device)
    assert labels.pop("001-bkgrd-090") == []
    assert list(labels.values()) == [["001"]] * 3
