"""Identification and verification of recordings with several tracklets."""

import shutil
import stat

import pytest
import torch
from PIL import Image

from gaittorch import GEI, GaitError, UnusableWalkError, enroll, identify, verify
from gaittorch.video import reading
from tests.clips import CAST, concatenate_masks, render_masks, save_video, scene, walker
from tests.helpers import save_frames
from tests.video.helpers import decode

pytestmark = pytest.mark.filterwarnings("ignore:.*no whole gait cycle")


@pytest.fixture(scope="module")
def model():
    sequences = [render_masks(n, back) for n in range(len(CAST)) for back in (False, True)]
    return GEI(size=(64, 44)).fit(sequences, [f"p{n // 2}" for n in range(len(sequences))])


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    scenes = {
        "returns": torch.cat([scene(walker(0))[0], scene(walker(0, leftward=True))[0]]),
        "together": scene(walker(1), walker(2, leftward=True, ground=0.95))[0],
        "in turn": scene(walker(3), walker(4, start=6), seed=1)[0],
        "empty": scene(seconds=1)[0],
    }
    return {name: save_video(directory / f"{name}.mp4", frames) for name, frames in scenes.items()}


def get_best_subjects(results):
    return [result.candidates[0].subject for result in results]


def test_each_tracklet_gets_a_result_with_its_time_range(model, clips):
    seconds = []
    *results, empty = identify(
        model, [clips["in turn"], clips["empty"]], progress=lambda done, _: seconds.append(done)
    )
    assert get_best_subjects(results) == ["p3", "p4"]
    first, second = (result.to_dict() for result in results)
    assert first["walk"] == second["walk"] == str(clips["in turn"])
    assert first["track"] != second["track"]
    assert 0 < first["start"] < first["end"] < 6 < second["start"] < second["end"] <= max(seconds)
    assert (empty.candidates, empty.place, "nobody" in empty.error) == ([], None, True)


def test_annotation_segments_once_and_draws_only_during_tracklets(
    model, clips, tmp_path, monkeypatch
):
    calls, subtract, out = [], reading.subtract_background, tmp_path / "seen.mp4"
    monkeypatch.setattr(
        reading, "subtract_background", lambda *given: calls.append(1) or subtract(*given)
    )
    results = identify(model, clips["together"], annotate=out)
    assert (sorted(get_best_subjects(results)), len(calls)) == (["p1", "p2"], 1)
    assert [(file, stat.S_IMODE(file.stat().st_mode)) for file in tmp_path.iterdir()] == [
        (out, 0o600)
    ]
    (drawn, times, _), (given, _, _) = decode(out), decode(clips["together"])
    marked = (abs(drawn.astype(int) - given).max(3) > 60).sum((1, 2)) > 50
    assert marked[round(25 * results[0].start) + 2]
    assert not marked[(times < results[0].start) | (times > max(a.end for a in results))].any()


def test_annotation_never_replaces_an_input(model, clips, tmp_path):
    video, link = clips["empty"], tmp_path / "link.mp4"
    link.symlink_to(video)
    model.save(file := tmp_path / "model.mp4")
    (earlier := tmp_path / "earlier.mp4").write_text("kept")
    before = [path.read_bytes() for path in (video, file, earlier)]
    for sequences, out, message in [
        ([video], video, "one of the inputs"),
        ([video], link, "one of the inputs"),
        ([video], file, "one of the inputs"),
        ([video], tmp_path / "seen.txt", "written as"),
        ([video, video], earlier, "exactly one"),
        ([save_frames(tmp_path / "masks", render_masks(0)[:3])], earlier, "only a video"),
    ]:
        with pytest.raises(GaitError, match=message):
            identify(file, sequences, annotate=out)
    assert identify(file, video, annotate=earlier)[0].error
    assert [path.read_bytes() for path in (video, file, earlier)] == before


def test_custom_segmenter_reads_a_directory_of_photographs(model, tmp_path):
    masks = render_masks(5)
    frames = scene(seconds=len(masks) / 25)[0][: len(masks)].clamp(max=200)
    frames[:, 0][masks] = 255
    for index, frame in enumerate(frames.permute(0, 2, 3, 1).numpy()):
        Image.fromarray(frame).save(tmp_path / f"{index}.bmp")
    [result] = identify(model, tmp_path, segmenter=lambda frames: frames[:, 0] == 255)
    assert (result.match, result.track) == ("p5", 1)
    assert "nobody" in identify(model, tmp_path, segmenter=lambda x: x[:, 0] * 0)[0].error


def test_array_and_directory_give_the_same_tracklets(model, tmp_path):
    sequence = torch.cat([render_masks(1), render_masks(2, leftward=True)])
    results, from_directory = (
        identify(model, sequence),
        identify(model, save_frames(tmp_path, sequence)),
    )
    assert get_best_subjects(results) == ["p1", "p2"]
    assert [(a.place, a.candidates) for a in results] == [
        (a.place, a.candidates) for a in from_directory
    ]
    assert results[0].end < len(render_masks(1)) / 25 < results[1].start


def test_single_tracklet_sequence_is_not_split(model):
    [result], [direct] = (
        identify(model, render_masks(1)),
        identify(model, model.template(render_masks(1))),
    )
    assert (result.candidates, result.quality) == (direct.candidates, direct.quality)
    assert "track" not in result.to_dict()


def test_vehicle_gets_no_result(model):
    sequence = torch.nn.functional.pad(render_masks(2), (0, 0, 60, 0))
    for time, frame in enumerate(sequence):
        frame[5:50, 5 + time // 2 :][:, :110] = True
    assert [result.match for result in identify(model, sequence)] == ["p2"]


def test_enroll_adds_all_tracklets_of_one_subject_and_skips_videos_of_two(clips, tmp_path):
    for subject, clip in zip(("ann", "bob", "cy", "di"), clips.values(), strict=True):
        (tmp_path / "videos" / subject).mkdir(parents=True)
        shutil.copy(clip, tmp_path / "videos" / subject)
    done = enroll(tmp_path / "videos", tmp_path / "staff.gait", method="gei")
    assert [path.name for path in done.added] == ["returns.mp4"] * 2
    concurrent, consecutive, empty = (skip.reason for skip in done.skipped)
    assert "more than one person" in concurrent
    assert "looks unlike" in consecutive
    assert "nobody" in empty


def test_verify_rejects_a_recording_of_two_subjects(model):
    assert verify(model, "p1", render_masks(1))
    other = render_masks(2, leftward=True)[: len(render_masks(1))]
    with pytest.raises(UnusableWalkError, match="more than one person"):
        verify(model, "p1", render_masks(1)[: len(other)] | other)


def test_additional_tracklets_never_raise_a_verification_score(model, monkeypatch):
    """This holds even if the appearance check cannot tell the subjects apart."""
    monkeypatch.setattr("gaittorch.io.subject_count.compute_appearance_distance", lambda *_: 0)
    sequence = concatenate_masks(*map(render_masks, range(3)))
    results = identify(model, sequence, top=len(CAST))
    assert [result.match for result in results] == ["p0", "p1", "p2"]
    for name in model.classes_:
        verification = verify(model, name, sequence)
        scores = [verify(model, name, render_masks(index)).score for index in range(3)]
        assert (verification.accepted, verification.score) == (
            False,
            pytest.approx(min(scores), rel=1e-3),
        )
    assert verify(model, "p0", concatenate_masks(render_masks(0), render_masks(0, leftward=True)))


def test_verify_scores_the_longest_tracklet_of_a_track(model):
    outbound = render_masks(0)[:-55]
    sequence = torch.cat([outbound, outbound.flip(0)[:38]])
    longer, shorter = identify(model, sequence)
    assert longer.track == shorter.track
    assert longer.place.end - longer.place.start > shorter.place.end - shorter.place.start
    assert {verify(model, name, sequence).place for name in model.classes_} == {longer.place}
