import numpy as np
import pytest
import torch

from gaittorch import GaitError, align
from gaittorch.io.frames import read_sequence
from gaittorch.io.index import index_dataset
from tests.helpers import clean_walk, save_frames
from tests.video.helpers import encode


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def get_labels(index):
    return [(info.subject, info.name, info.condition, info.view) for info in index.walks]


@pytest.mark.parametrize(
    ("path", "layout", "info"),
    [
        ("fyc/45_3/fyc-45_3-001.png", "CASIA-A", ("fyc", "45_3", "take 3", "45")),
        ("001/bg-01/090/001-bg-01-090-047.png", "CASIA-B", ("001", "bg-01/090", "bg", "090")),
        ("001/001/nm-05/018/047.png", "CASIA-B", ("001", "nm-05/018", "nm", "018")),
        (
            "001/cl-02/001-cl-02-090.png",
            "CASIA-B GEIs",
            ("001", "cl-02/001-cl-02-090", "cl", "090"),
        ),
        ("001/nm-01.png", "CASIA-B GEIs", ("001", "nm-01", "nm", None)),
        ("007/fq01/057.png", "CASIA-C", ("007", "fq01", "fq", None)),
        (
            "Silhouette_015-00/00001/0001.png",
            "OU-MVLP",
            ("00001", "Silhouette_015-00", "take 00", "015"),
        ),
        ("001/nm-01/090/090.pkl", "CASIA-B", ("001", "nm-01/090", "nm", "090")),
        ("001/fq00/090/090.pkl", "CASIA-C (OpenGait)", ("001", "fq00/090/090.pkl", "fq", None)),
        (
            "00001/01/015/015.pkl",
            "OU-MVLP (OpenGait)",
            ("00001", "01/015/015.pkl", "take 01", "015"),
        ),
        ("ann/bag1/045/045.pkl", "OpenGait", ("ann", "bag1/045/045.pkl", "bag", "045")),
        ("ann/cam2/seq0/seq0.pkl", "OpenGait", ("ann", "cam2/seq0/seq0.pkl", "cam", None)),
        ("001/A/001.png", "<person>/<walk>", ("001", "A", "A", None)),
        ("00001/probe_2km/1.png", "<person>/<walk>", ("00001", "probe_2km", "probe_2km", None)),
        ("Zoë [x]/coat 2/1.BMP", "<person>/<walk>", ("Zoë [x]", "coat 2", "coat", None)),
        ("ann/bag1-view045/1.png", "<person>/<walk>", ("ann", "bag1-view045", "bag", "045")),
        ("ann/v1.2.npy", "<person>/<walk>", ("ann", "v1.2", "v1.", None)),
        ("01/01/1.png", "<person>/<walk>", ("01", "01", "all", None)),
    ],
)
def test_layout_is_detected(tmp_path, path, layout, info):
    touch(tmp_path, path)
    index = index_dataset(tmp_path)
    assert (index.layout.name, get_labels(index), index.strays) == (layout, [info], [])


@pytest.mark.parametrize(
    ("pattern", "path", "info"),
    [
        ("{view}/{subject}/{condition}", "side/ann/bag/1.png", ("ann", "side/bag", "bag", "side")),
        ("*/{subject}_{condition}.png", "a/ann_coat.png", ("ann", "a/ann_coat.png", "coat", None)),
        ("{subject}/{subject}+{walk}/", "a.b/a.b+run1/1.png", ("a.b", "a.b+run1", "run", None)),
    ],
)
def test_custom_pattern_gives_labels(tmp_path, pattern, path, info):
    touch(tmp_path, path)
    assert get_labels(index_dataset(tmp_path, pattern=pattern)) == [info]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{view}/*", "needs a .subject"),
        ("{subject}/{cam}", "no field .cam"),
        ("x/{subject}", "found a/b/1"),
    ],
)
def test_invalid_pattern_raises(tmp_path, pattern, message):
    touch(tmp_path, "a/b/1.png")
    with pytest.raises(GaitError, match=message):
        index_dataset(tmp_path, pattern=pattern)


def test_sequences_are_in_natural_order(tmp_path):
    touch(tmp_path, "p10/w1/1.png", "p2/w10/1.png", "p2/w9/1.png")
    assert [info[:2] for info in get_labels(index_dataset(tmp_path))] == [
        ("p2", "w9"),
        ("p2", "w10"),
        ("p10", "w1"),
    ]


def test_hidden_files_are_ignored_and_strays_are_listed(tmp_path):
    touch(tmp_path, *(f"00{subject}/fn00/{frame}.png" for subject in (1, 2) for frame in range(9)))
    touch(tmp_path, ".git/x/1.png", "__MACOSX/001/1.png", "001/bkgrd/090/1.png", "notes.txt")
    touch(tmp_path, "001/fn00/old/1.png", "001/fn00/old/2.png", "002/fn01.png", "plot.png")
    index = index_dataset(tmp_path)
    assert (index.layout.name, len(index.walks)) == ("CASIA-C", 2)
    assert [path.relative_to(tmp_path).as_posix() for path, _ in index.strays] == [
        "001/fn00/old",
        "002/fn01.png",
        "plot.png",
    ]


def test_one_matching_name_does_not_select_a_standard_layout(tmp_path):
    touch(tmp_path, *(f"ann/{info}/1.png" for info in ("fn00", "monday", "tuesday")))
    assert len(index_dataset(tmp_path).walks) == 3


def test_empty_directory_does_not_hide_geis(tmp_path):
    touch(tmp_path, "ann/1.png", "ann/2.png", "ann/empty/notes.txt")
    assert [info.name for info in index_dataset(tmp_path).walks] == ["1", "2", "empty"]


def test_root_too_high_reports_expected_and_found_paths(tmp_path):
    touch(tmp_path, "set/ann/walk/1.png")
    with pytest.raises(GaitError, match=r"expected <person>/<walk>.* found set/ann/walk/1\.png"):
        index_dataset(tmp_path)


@pytest.mark.parametrize("soft", [False, True])
def test_root_too_low_is_not_indexed_as_geis(tmp_path, soft):
    frames = clean_walk(frames=10)
    for name in ("walk1", "walk2"):
        save_frames(
            tmp_path / name, (align(frames, size=(64, 64)) * 255).byte() if soft else frames
        )
    with pytest.raises(GaitError, match=r"found walk1/001\.png"):
        index_dataset(tmp_path)
    with pytest.raises(GaitError, match=r"found 001\.png"):
        index_dataset(tmp_path / "walk1")


@pytest.mark.parametrize(
    "path",
    [
        "nm-01/090/047.png",
        "nm-01/090/090.pkl",
        "nm-01/001-nm-01-090.png",
        "fn00/057.png",
        "U0_D0/01_0/1.png",
        "camid0_videoid2/seq0/seq0.pkl",
    ],
)
def test_one_subject_of_a_standard_dataset_is_rejected(tmp_path, path):
    touch(tmp_path / "001", path)
    with pytest.raises(GaitError, match=f"found {path}"):
        index_dataset(tmp_path / "001")


def test_geis_with_root_too_high_are_not_indexed_as_frames(tmp_path):
    aligned = (align(clean_walk(), size=(64, 44)) * 255).byte()
    save_frames(tmp_path / "geis/set/ann", aligned.float().mean(0).byte().expand(2, -1, -1))
    with pytest.raises(GaitError, match=r"found set/ann/001\.png"):
        index_dataset(tmp_path / "geis")
    save_frames(tmp_path / "frames/ann/monday", aligned)
    assert len(index_dataset(tmp_path / "frames").walks) == 1


@pytest.mark.parametrize("view", [0, 90])
def test_numbered_geis_are_not_indexed_as_frames(tmp_path, view):
    gei = (align(clean_walk(view=view, noise=1.0)).mean(0) * 255).byte()
    save_frames(tmp_path / "ann", gei.expand(10, -1, -1))
    assert len(index_dataset(tmp_path).walks) == 10


def test_symlinks_are_followed_and_a_loop_raises(tmp_path):
    touch(tmp_path, "store/walk/1.png", "data/notes.txt")
    (tmp_path / "data/ann").symlink_to(tmp_path / "store")
    assert get_labels(index_dataset(tmp_path / "data")) == [("ann", "walk", "walk", None)]
    (tmp_path / "store/loop").symlink_to(tmp_path / "data")
    with pytest.raises(GaitError, match="folders deep"):
        index_dataset(tmp_path / "data")


def get_skipped(root):
    return {
        path.relative_to(root).as_posix(): reason for path, reason in index_dataset(root).strays
    }


def test_dangling_symlinks_are_listed(tmp_path):
    touch(tmp_path, "ann/walk1/1.png")
    for link in ("bob", "ann/walk2", "ann/walk3.pkl"):
        (tmp_path / link).symlink_to(tmp_path / "unmounted")
    (tmp_path / "cy").symlink_to(tmp_path / "cy")
    assert get_skipped(tmp_path) == dict.fromkeys(
        ("ann/walk2", "bob", "cy"), "it is a link that leads nowhere"
    )
    # A file's error is reported when it is read.
    assert [info.name for info in index_dataset(tmp_path).walks] == ["walk1", "walk3"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["ann/1.7z", "bob/walk/1.zip"], "only ann/1.7z and 1 more: it is an archive"),
        (["001.tar.gz", "notes.txt"], "only 001.tar.gz: it is an archive; extract"),
    ],
)
def test_directory_of_archives_raises(tmp_path, paths, message):
    touch(tmp_path, *paths)
    with pytest.raises(GaitError, match=message):
        index_dataset(tmp_path)
    with pytest.raises(GaitError, match=message.partition(": ")[2]):
        index_dataset(tmp_path / paths[0])


def test_archives_and_superseded_videos_are_listed(tmp_path):
    touch(
        tmp_path,
        "ann/w1/1.png",
        "ann.zip",
        "ann/w1.avi",
        "ann/w1/source.mp4",
        "ann/w2/clip.mov",
        "bob.tar.xz",
    )
    assert get_skipped(tmp_path).keys() == {
        "ann.zip",
        "ann/w1.avi",
        "ann/w1/source.mp4",
        "bob.tar.xz",
    }
    assert [info.path.name for info in index_dataset(tmp_path).walks] == ["w1", "clip.mov"]


def test_videos_with_any_names_need_no_layout(tmp_path):
    names = ["IMG 1.2.MOV", "x.mp4", "x.jpg", "y-view090.mkv"]
    touch(tmp_path, *(f"{subject}/{name}" for subject in ("ann", "bob") for name in names))
    index = index_dataset(tmp_path)
    assert [(w.name, w.path.suffix, w.view) for w in index.walks if w.subject == "bob"] == [
        ("IMG 1.2", ".MOV", None),
        ("x", ".mp4", None),
        ("y-view090", ".mkv", "090"),
    ]
    ((path, reason),) = index.strays
    assert path.name == "x.jpg"
    assert "thumbnail" in reason
    assert "2 such files" in reason


def test_videos_are_detected_by_content_and_other_files_are_listed(tmp_path):
    formats = {"a.264": "h264", "b.asf": "asf", "c.dat": "mpegts", "d": "mp4", "e.3gp": "mp4"}
    touch(tmp_path, "ann.lee/notes.txt", "ann.lee/Thumbs.db", "ann.lee/empty.mkv")
    for name, container in formats.items():
        frames = np.zeros((30, 48, 48, 3), np.uint8)
        encode(tmp_path / "ann.lee" / name, frames, format=container)
    for name in ("f.rm", "g", "a.heic"):
        (tmp_path / "ann.lee" / name).write_bytes(np.random.default_rng(0).bytes(2000))
    assert [info.name for info in index_dataset(tmp_path).walks] == [*"abcde", "empty"]
    assert get_skipped(tmp_path) == dict.fromkeys(
        ("ann.lee/a.heic", "ann.lee/f.rm", "ann.lee/g"),
        "it is not an image, an array or a video in a supported format",
    )


def test_unknown_files_among_frames_share_one_entry_and_metadata_has_none(tmp_path):
    for suffix in ("png", "flo", "txt", "pkl"):
        touch(tmp_path, *(f"ann/w{n}/{frame}.{suffix}" for n in (1, 2) for frame in (1, 2)))
    touch(tmp_path, "bob/w1.npy", "bob/w2.pkl")
    reasons = get_skipped(tmp_path)
    assert reasons.keys() == {"ann/w1/1.flo", "bob/w2.pkl"}
    assert "4 such files" in reasons["ann/w1/1.flo"]


def test_gei_beside_frames_is_not_a_frame(tmp_path):
    directory = save_frames(tmp_path / "ann/79XJefi8", clean_walk(frames=10))
    expected = read_sequence(directory)
    save_frames(directory, expected.float().mean(0, keepdim=True).byte(), "79XJefi8_gei.png")
    assert torch.equal(read_sequence(directory), expected)
    touch(tmp_path, "geis/bob/1_gei.png", "geis/bob/2.png")
    assert len(index_dataset(tmp_path / "geis").walks) == 2


def test_each_video_in_a_sequence_directory_is_a_recording(tmp_path):
    touch(tmp_path, "ann/day1/a.mp4", "ann/day1/b.mp4", "bob/day1/c.mp4")
    assert [info.name for info in index_dataset(tmp_path).walks] == ["day1/a", "day1/b", "day1"]


@pytest.mark.parametrize(
    ("paths", "subdirectory", "message"),
    [
        (["videos/ann/a.mp4", "videos/bob/b.mp4"], "", "just above the people"),
        (["staff/ann/a.mp4", "staff/bob/a.mp4", "hall.mp4"], "", "a person named staff"),
        (["staff/ann/a.mp4", "staff/bob/a.mp4", "guests/cy/a.mp4"], "", "a person named guests"),
        ([*(f"staff/{name}/a.mp4" for name in "abc"), "new/hall.mp4"], "", "a person named staff"),
        (["ann/a.mp4", "ann/b.mp4"], "ann", "just above the people"),
        (["ann/a.mp4"], "ann/a.mp4", "a single video"),
        (["day1/ann.mp4", "day1/bob.mp4", "day2/ann.mp4"], "", "either level"),
    ],
)
def test_videos_at_an_ambiguous_level_raise(tmp_path, paths, subdirectory, message):
    touch(tmp_path, *paths)
    with pytest.raises(GaitError, match=message):
        index_dataset(tmp_path / subdirectory)


def test_pattern_resolves_an_ambiguous_video_level(tmp_path):
    touch(tmp_path, "ann/lab/a.mp4", "ann/park/a.mp4", "bob/street/a.mp4")
    infos = index_dataset(tmp_path, pattern="{subject}/{walk}").walks
    assert [info.subject for info in infos] == ["ann", "ann", "bob"]


def create_grid(root, outer, inner):
    touch(root, *(f"{a}/{b}/090.png" for a in outer.split() for b in inner.split()))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("A B", "001 002 003"),
        ("day1 day2 day3", "ann bob"),
        ("normal bag", "1 2"),
        ("000 090", "001 002 003"),
        ("lab park", "ann bob cy"),
    ],
)
def test_ambiguous_subject_level_raises(tmp_path, outer, inner):
    create_grid(tmp_path, outer, inner)
    with pytest.raises(GaitError, match="either level could be the people"):
        index_dataset(tmp_path)
    infos = index_dataset(tmp_path, pattern="{condition}/{subject}").walks
    assert {info.subject for info in infos} == set(inner.split())


@pytest.mark.parametrize(
    ("outer", "inner", "subjects"),
    [
        ("gallery A B", "001 002", "001 002"),
        ("001 002", "gallery A B", "001 002"),
        ("001 002", "lab park street", "001 002"),
        ("ann bob", "monday tuesday friday", "ann bob"),
        ("ann bob", "1 2 3", "ann bob"),
        ("00001 00002", "00 01", "00001 00002"),  # its frames are not OU-MVLP's views
    ],
)
def test_subject_level_is_inferred_from_names(tmp_path, outer, inner, subjects):
    create_grid(tmp_path, outer, inner)
    index = index_dataset(tmp_path)
    assert {info.subject for info in index.walks} == set(subjects.split())
    assert all(info.path.is_dir() for info in index.walks)


def test_stray_gallery_directory_does_not_change_the_layout(tmp_path):
    create_grid(tmp_path, "ann bob", "w1 w2")
    touch(tmp_path, "gallery_of_plots/cmc.png")
    assert {info.subject for info in index_dataset(tmp_path).walks} == {"ann", "bob"}


def test_ambiguous_pickles_need_a_pattern(tmp_path):
    touch(tmp_path, "ann/w/090/mask.pkl", "ann/w/090/pose.pkl")
    with pytest.raises(GaitError, match=r"which pickle holds the silhouettes, of mask\.pkl, pose"):
        index_dataset(tmp_path)
    (info,) = index_dataset(tmp_path, pattern="{subject}/{walk}/{view}/mask.pkl").walks
    assert info.path.name == "mask.pkl"


def test_one_pickle_kind_applies_to_the_whole_dataset(tmp_path):
    kinds = ("aligned-sils", "sils", "rgbs")
    touch(tmp_path, *(f"001/nm-01/090/090-{kind}.pkl" for kind in kinds))
    touch(tmp_path, "001/nm-02/090/090-rgbs.pkl")
    index = index_dataset(tmp_path)
    assert index.layout.name == "CASIA-B, reading *-aligned-sils.pkl"
    assert [info.path.name for info in index.walks] == ["090-aligned-sils.pkl"]
    assert get_skipped(tmp_path).keys() == {"001/nm-02/090"}
