from pathlib import Path

import pytest

from gaittorch import GaitError
from gaittorch.evaluation.protocol import Selection, filter_subjects, get_default_gallery
from gaittorch.io.index import SequenceInfo
from gaittorch.io.layouts import DEFAULT_LAYOUT


def make_sequences(*names, subjects="ab", suffix=""):
    return [
        SequenceInfo(
            Path(subject, name + suffix), subject, name, "all", name.partition("/")[2] or None
        )
        for subject in subjects
        for name in names
    ]


def get_first_subject_names(sides):
    return [[sequence.name for sequence in side if sequence.subject == "a"] for side in sides]


@pytest.mark.parametrize(
    "globs", [("nm-0[12]",), ("nm-0[12]/*",), ("nm-01/", "nm-02/090"), ("nm-0[12]/090.npy",)]
)
def test_glob_matches_sequence_or_parent_directory(globs):
    sides = Selection(globs, ()).split(
        make_sequences("bg-01/090", "nm-01/090", "nm-02/090", suffix=".npy")
    )
    assert get_first_subject_names(sides) == [["nm-01/090", "nm-02/090"], ["bg-01/090"]]


def test_name_with_brackets_matches_itself():
    assert get_first_subject_names(Selection(("x[1]",), ()).split(make_sequences("x[1]", "y"))) == [
        ["x[1]"],
        ["y"],
    ]


def test_default_gallery_is_first_sequence_per_view():
    sequences = make_sequences("w1/000", "w1/090", "w2/000", "w2/045")
    sides = Selection(get_default_gallery(DEFAULT_LAYOUT, sequences), ()).split(sequences)
    assert get_first_subject_names(sides) == [["w1/000", "w1/090", "w2/045"], ["w2/000"]]


def test_sequences_named_gallery_are_the_default_gallery():
    sequences = make_sequences("A", "gallery_2km", "probe_2km")
    sides = Selection(get_default_gallery(DEFAULT_LAYOUT, sequences), ("A",)).split(sequences)
    assert get_first_subject_names(sides) == [["gallery_2km"], ["A"]]


def test_subjects_are_filtered_by_glob():
    sequences = make_sequences("w", subjects=["007", "7", "010"])
    assert [sequence.subject for sequence in filter_subjects(sequences, ["00*", "010"])] == [
        "007",
        "010",
    ]
    with pytest.raises(GaitError, match="no subject matches '8'"):
        filter_subjects(sequences, ["7", "8"])


@pytest.mark.parametrize(
    ("selection", "sequences", "message"),
    [
        (Selection(("w1",), ("w*",)), make_sequences("w1", "w2"), "overlap in 2 sequences"),
        (
            Selection(("w1", "x"), ()),
            make_sequences("w1", "w2"),
            "gallery glob 'x'; .* like w1, w2",
        ),
        (Selection((), ("x",)), make_sequences("w1", "w2"), "probe glob 'x'"),
        (Selection((), ()), make_sequences("w1", "w2", subjects="a"), "only one subject"),
        (Selection((), ()), make_sequences("w1"), "has a probe sequence"),
        (
            Selection(("w1",), ()),
            make_sequences("w1") + make_sequences("w2", subjects="c"),
            "has a probe sequence",
        ),
    ],
)
def test_invalid_selection_raises(selection, sequences, message):
    with pytest.raises(GaitError, match=message):
        selection.split(sequences)
