"""Each standard layout and protocol, on synthetic data, against the reference metrics."""

import json
import pickle
import shutil
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gaittorch import GEI, GaitError, align, compare, evaluate, prepare, write_report
from gaittorch.evaluation import tables
from gaittorch.evaluation.published import PUBLISHED
from gaittorch.io.index import index_dataset
from gaittorch.synthetic.person import Person, render_walk
from tests.helpers import save_frames
from tests.retrieval import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*cycle:gaittorch.errors.GaitWarning")
OPTIONS = {"method": "gei", "align": False, "mirror": False, "device": "cpu"}
SUBJECT_COUNT, FRAME_COUNT = 4, 3
MODALITIES = ("aligned-sils", "sils", "ratios", "rgbs")


class DatasetCase(NamedTuple):
    """`path` is a frame directory or a pickle. `columns` has each gallery with its probes."""

    layout: str
    path: str
    views: tuple
    columns: dict
    unused: tuple = ()  # sequences that the protocol excludes
    sibling_files: tuple = ()  # other modalities


CASIA_B = {"nm": ("nm-01 nm-04", "nm-05"), "cl": ("nm-01 nm-04", "cl-02")}
CASIA_E = {
    "nm": ("H-scene1-nm-1 L-scene1-nm-2", "H-scene2-nm-1 L-scene3_s-nm-2"),
    "bg": ("H-scene1-nm-1 L-scene1-nm-2", "H-scene3-bg-1"),
}
CCPG = {
    "CL": ("U1_D1 U2_D2 U3_D3", "U0_D0 U0_D0_BG"),
    "UP": ("U0_D3", "U3_D3"),
    "DN": ("U1_D1", "U1_D0"),
    "BG": ("U0_D0", "U0_D0_BG"),
}
SUSTECH = {
    "normal": ("00-nm", "01-nm"),
    "bag": ("00-nm", "01-bg 02-bg-nt"),
    "night": ("00-nm", "02-bg-nt"),
    "all": ("00-nm", "01-nm 01-bg 02-bg-nt"),
}
MVLP, LP = {"nm": ("01", "00")}, {"nm": ("Seq00", "Seq01")}
ANGLES, FAR = ("000", "090"), ("000-far", "090")
CCPG_FILES = tuple(f"{{v}}_0-{kind}.pkl" for kind in MODALITIES[1:])
CCPG_CASE = DatasetCase(
    "CCPG, reading *-aligned-sils.pkl",
    "1{p:02}/{w}/{v}_0/{v}_0-aligned-sils.pkl",
    ("01", "02"),
    CCPG,
    sibling_files=CCPG_FILES,
)
MVLP_CASE = DatasetCase("OU-MVLP", "Silhouette_{v}-{w}/{p:05}", ANGLES, MVLP)
CASES = [
    ("casia-b", DatasetCase("CASIA-B", "{p:03}/{w}/{v}", ANGLES, CASIA_B)),
    (
        "casia-b",
        DatasetCase(
            "CASIA-B, reading *-aligned-sils.pkl",
            "{p:03}/{w}/{v}/{v}-aligned-sils.pkl",
            ANGLES,
            CASIA_B,
            sibling_files=tuple(f"{{v}}-{kind}.pkl" for kind in MODALITIES[1:]),
        ),
    ),
    (
        "casia-e",
        DatasetCase(
            "CASIA-E (OpenGait)",
            "{p:03}/{w}/{v}/{v}.pkl",
            (*ANGLES, "270"),
            CASIA_E,
            ("H-scene1-bg-1",),
        ),
    ),
    (
        "casia-e",
        DatasetCase(
            "CASIA-E",
            "{p:03}/{e[0]}/{e[1]}/{e[2]}/{v}/{e[3]}",
            (*ANGLES, "270"),
            CASIA_E,
            ("H-scene1-bg-1",),
        ),
    ),
    ("ou-mvlp", MVLP_CASE),
    ("ou-mvlp-present", MVLP_CASE),
    ("ou-mvlp", DatasetCase("OU-MVLP (rearranged)", "{p:05}/{w}/{v}", ANGLES, MVLP)),
    ("ou-mvlp", DatasetCase("OU-MVLP (OpenGait)", "{p:05}/{w}/{v}/{v}.pkl", ANGLES, MVLP)),
    ("ou-lp", DatasetCase("OU-LP", "{w}/{p:07}", ("",), LP)),
    ("ou-lp-angles", DatasetCase("OU-LP (by angle)", "{p:07}/{w}/{v}", ("55", "85"), LP)),
    ("ccpg", CCPG_CASE),
    ("ccpg-reid", CCPG_CASE),
    ("ccpg-reid", DatasetCase("CCPG", "1{p:02}/{w}/{v}_1", ("01", "02"), CCPG)),
    (
        "sustech1k",
        DatasetCase(
            "SUSTech1K (OpenGait), reading *-Camera-Sils_aligned.pkl",
            "{p:04}/{w}/{v}/06-{v}-Camera-Sils_aligned.pkl",
            FAR,
            SUSTECH,
            sibling_files=("02-{v}-LiDAR-PCDs_sils.pkl", "14-sync-{v}-Camera-Sils_aligned.pkl"),
        ),
    ),
    (
        "sustech1k",
        DatasetCase(
            "SUSTech1K",
            "{p:04}/{w}/{v}/Sils_aligned",
            FAR,
            SUSTECH,
            sibling_files=("PCDs_sils/1.png", "RGB_raw/1.jpg", "Sils_raw/1.png"),
        ),
    ),
    (
        "grew",
        DatasetCase(
            "GREW (OpenGait)", "{p:05}/{w}/4XPn5Z{w}/4XPn5Z{w}.pkl", ("",), {"all": ("01", "02")}
        ),
    ),
    ("grew", DatasetCase("GREW", "test/gallery/{p:05}/4XPn5Z{w}", ("",), {"all": ("01", "02")})),
]
GAIT3D = {"all": ("camid0_videoid2 camid3_videoid1", "camid9_videoid2")}
GAIT3D_CASES = [
    DatasetCase("Gait3D", "{p:04}/{w}/{v}", ("seq0", "seq1"), GAIT3D),
    DatasetCase(
        "Gait3D, reading <folder>.pkl",
        "{p:04}/{w}/{v}/{v}.pkl",
        ("seq0",),
        GAIT3D,
        sibling_files=("pose.pkl",),
    ),
    DatasetCase(
        "Gait3D, reading sils-*.pkl",
        "{p:04}/{w}/{v}/sils-{v}.pkl",
        ("seq0",),
        GAIT3D,
        sibling_files=("smpls-{v}.pkl",),
    ),
]
# Restated from the papers, so that an error in PUBLISHED cannot pass.
POOLED = {"ou-lp", "ccpg-reid", "gait3d", "grew"}
MISSES = {"casia-b", "casia-e", "ou-mvlp", "ccpg", "sustech1k", "grew"}


class WrittenSequence(NamedTuple):
    subject: int
    name: str
    view: str
    frames: np.ndarray


@pytest.fixture(scope="module")
def clips():
    """Each subject's frames. Clips shorter than a cycle differ enough to cause errors."""
    sequences = (
        render_walk(Person(n), seed=n, frames=70, height=48, noise=0.3)
        for n in range(SUBJECT_COUNT)
    )
    return [align(sequence, size=(32, 22)).mul(255).byte().numpy() for sequence in sequences]


def write_case(root, case, clips):
    """Return the written sequences. The last subject has no gallery in the first view."""
    galleries = {sequence for gallery, _ in case.columns.values() for sequence in gallery.split()}
    sequences = sorted({*" ".join(map(" ".join, case.columns.values())).split(), *case.unused})
    written = []
    for subject, (start, (sequence, view)) in product(
        range(SUBJECT_COUNT), enumerate(product(sequences, case.views))
    ):
        absent = subject == SUBJECT_COUNT - 1 and sequence in galleries and view == case.views[0]
        if absent and case.layout != "GREW":  # there, the next sequence would become the gallery
            continue
        frames = clips[subject][(4 * start + subject) :][:FRAME_COUNT]
        path = root / case.path.format(p=subject + 1, w=sequence, v=view, e=sequence.split("-"))
        if path.suffix:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(frames))
        else:
            save_frames(path, frames)
        for name in case.sibling_files:  # empty, so reading one would add to `skipped`
            (other := path.parent / name.format(v=view)).parent.mkdir(exist_ok=True)
            other.touch()
        written.append(WrittenSequence(subject, sequence, view, frames))
    return written


def assert_matches_reference(result, protocol, case, written):
    assert (result.protocol["layout"], result.protocol["name"]) == (case.layout, protocol)
    assert list(result.conditions) == list(case.columns)
    model = GEI(align=False, device="cpu")
    for name, sides in case.columns.items():
        gallery, probes = (
            [s for s in written if s.name in side.split() and s.view != "270"] for side in sides
        )
        geis = (
            [model.template(s.frames).geis.mean(0).flatten() for s in side]
            for side in (probes, gallery)
        )
        arguments = -cdist(*geis), [s.subject for s in probes], [s.subject for s in gallery]
        views = [np.array([s.view for s in side]) for side in (probes, gallery)]
        if protocol in POOLED:
            same = views[0][:, None] == views[1] if protocol == "ccpg-reid" else None
            cmc, *means = reference.compute_metrics(
                *arguments, misses=protocol in MISSES, same_view=same
            )
            rates = result.conditions[name]
            actual = rates.rank1, rates.rank5, rates.rank10, rates.mean_ap, rates.mean_inp
            assert actual == pytest.approx((cmc[0], cmc[4], cmc[9], *means))
        else:
            expected = reference.compute_cross_view(*arguments, *views, misses=protocol in MISSES)
            np.testing.assert_allclose(result.cross_view[name].rank1, expected[..., 0])
            np.testing.assert_allclose(result.cross_view[name].rank5, expected[..., 4])


def test_every_protocol_is_tested():
    assert {name for name, _ in CASES} | {"gait3d", "casia-c"} == PUBLISHED.keys()


@pytest.mark.parametrize(("protocol", "case"), CASES, ids=[f"{n}, {c.layout}" for n, c in CASES])
def test_protocol_rates_match_reference(tmp_path, clips, protocol, case):
    written = write_case(tmp_path, case, clips)
    assert len(index_dataset(tmp_path).walks) == len(written)
    result = evaluate(tmp_path, protocol=protocol, **OPTIONS)
    assert_matches_reference(result, protocol, case, written)
    assert all("only the camera's" in reason for _, reason in result.skipped)
    lines = tables.describe_protocol(result)
    assert lines["Protocol"].startswith(protocol)
    assert ("a miss" in lines["Rule"]) == (protocol in MISSES)
    assert (
        json.loads(json.dumps(result.to_dict(), allow_nan=False))["protocol"]["rule"]["ranked"]
        == "sequences"
    )


@pytest.mark.parametrize("case", GAIT3D_CASES, ids=lambda case: case.layout)
def test_gait3d_partition_selects_probes(tmp_path, clips, case):
    data, partition = tmp_path / "data", tmp_path / "Gait3D.json"
    written = write_case(data, case, clips)
    probe_names = [
        f"{s.subject + 1:04}-{s.name}-{s.view}" for s in written if s.name.startswith("camid9")
    ]
    subjects = [f"{subject + 1:04}" for subject in range(SUBJECT_COUNT)]
    partition.write_text(json.dumps({"TEST_SET": subjects, "PROBE_SET": probe_names}))
    result = evaluate(data, partition=partition, **OPTIONS)
    assert_matches_reference(result, "gait3d", case, written)
    assert "mINP" in tables.make_rates_table(result).headings
    with pytest.raises(GaitError, match="needs the set's partition"):
        evaluate(data, protocol="gait3d")
    partition.write_text(json.dumps({"TEST_SET": subjects, "PROBE_SET": ["0001/seq0"]}))
    with pytest.raises(GaitError, match="the probes are named like 0001-camid0_videoid2-seq0"):
        evaluate(data, partition=partition)


def test_grew_excludes_unlabeled_probes_and_training_subjects(tmp_path, clips):
    data, case = tmp_path / "data", CASES[-2][1]
    written = write_case(data, case, clips)
    for directory in ("probe/03/etaGVnWf", "probe/eT1EXpgZ", "00001train/00/5TXe8svE"):
        (data / directory).mkdir(parents=True)
        (data / directory / f"{directory[-8:]}.pkl").write_bytes(pickle.dumps(clips[0]))
    result = evaluate(data, protocol="grew", **OPTIONS)
    assert_matches_reference(result, "grew", case, written)
    assert ["no labels" in reason for _, reason in result.skipped] == [True]
    (tmp_path / "GREW.json").write_text(json.dumps({"TEST_SET": ["00001", "00002", "probe"]}))
    assert evaluate(data, partition=tmp_path / "GREW.json", **OPTIONS).classes == ["00001", "00002"]


@pytest.mark.parametrize(
    ("case", "gallery"),
    [
        (CASES[2][1], {"H-scene1-nm-1", "L-scene1-nm-2"}),
        (CCPG_CASE, {"U0_D0"}),
        (CASES[13][1], {"00-nm"}),
    ],
    ids=["casia-e", "ccpg", "sustech1k"],
)
def test_default_gallery_follows_layout_without_protocol(tmp_path, clips, case, gallery):
    write_case(tmp_path, case, clips)
    result = evaluate(tmp_path, subjects="*[12]", **OPTIONS)
    assert {sequence.name.split("/")[0] for sequence in result.gallery} == gallery
    assert "gaittorch's own; for the published one" in tables.describe_protocol(result)["Protocol"]


def test_prepared_data_and_report_keep_the_protocol(tmp_path, clips):
    write_case(
        tmp_path / "data", CCPG_CASE._replace(columns={"BG": CCPG["BG"], "DN": CCPG["DN"]}), clips
    )
    prepare(tmp_path / "data", tmp_path / "prepared", size=(32, 22))
    before, after = (index_dataset(tmp_path / name).walks for name in ("data", "prepared"))
    assert [(w.subject, w.name, w.view) for w in before] == [
        (w.subject, w.name, w.view) for w in after
    ]
    result = evaluate(tmp_path / "prepared", protocol="ccpg-reid", **OPTIONS)
    page = write_report(result, tmp_path / "report").read_text("utf-8")
    assert all(text in page for text in ("ccpg-reid, as published", "counts sequences", "mINP"))
    assert {sequence.condition for sequence in result.galleries["BG"]} == {"U0_D0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "mvlp"}, "casia-b, casia-c, casia-e"),
        ({"protocol": "grew"}, "laid out as OU-MVLP, whose protocol is ou-mvlp or"),
        ({"protocol": "ou-mvlp", "views": "cross"}, "sets gallery, probes and views itself"),
        (
            {"protocol": "ou-mvlp", "method": "iospm", "splits": 2},
            "combined with protocol='ou-mvlp'",
        ),
        ({"protocol": "ou-mvlp", "layout": "{walk}/{subject}"}, "needs every walk's view"),
        ({"protocol": "ccpg", "layout": "{walk}/{subject}"}, "finds no gallery with probes"),
    ],
)
def test_incompatible_protocol_raises(tmp_path, clips, options, message):
    write_case(tmp_path, MVLP_CASE, clips)
    with pytest.raises(GaitError, match=message):
        evaluate(tmp_path, **options)


def write_blank_sequence(path):
    shutil.rmtree(path)
    save_frames(path, np.zeros((FRAME_COUNT, 32, 22), np.uint8))


@pytest.mark.parametrize("max_scores", [10**8, 0])
@pytest.mark.parametrize("protocol", ["grew", "ou-lp"])
def test_pooled_protocol_counts_blank_sequences_as_misses(tmp_path, clips, protocol, max_scores):
    pattern = {"grew": "test/gallery/{0:05}/4XPn5Z0{1}", "ou-lp": "Seq0{1}/{0:07}"}[protocol]
    for subject, take in product(range(SUBJECT_COUNT), range(2)):  # each probe equals its mate
        save_frames(tmp_path / pattern.format(subject, take), clips[subject][:FRAME_COUNT])
    write_blank_sequence(tmp_path / pattern.format(0, 1))  # a probe
    write_blank_sequence(tmp_path / pattern.format(1, 0))  # a gallery sequence
    result = evaluate(tmp_path, protocol=protocol, max_scores=max_scores, **OPTIONS)
    rates = result.overall
    assert (rates.probes, rates.impostors, len(result.skipped)) == (4, 0, 2)
    assert {rates.rank1, rates.rank20, rates.mean_ap, rates.mean_inp, *result.cmc.tolist()} == {0.5}
    assert rates.eer == pytest.approx(0.5)
    assert (result.errors.genuine[-1], result.errors.impostor[-1]) == (4, 3 + 2 + 2)
    assert result.truth.tolist() == [0, -1, 1, 2]
    probes = json.loads(json.dumps(result.to_dict(), allow_nan=False))["probes"]
    assert [probe["rank"] for probe in probes] == [None, None, 1, 1]
    assert [probe["predicted"] is None for probe in probes] == [True, False, False, False]
    assert tables.describe_protocol(result)["Failed"].startswith("2 of")


@pytest.mark.parametrize(("protocol", "non_mated"), [("ou-mvlp", 0), ("ou-mvlp-present", 1)])
def test_cross_protocol_counts_blank_sequences_as_misses(tmp_path, clips, protocol, non_mated):
    data, views = tmp_path / "data", ("000", "045", "090")
    for subject, take, view in product(range(SUBJECT_COUNT), ("00", "01"), views):
        save_frames(data / f"{subject:05}/{take}/{view}", clips[subject][:FRAME_COUNT])
    shutil.rmtree(data / "00000/01/090")
    for path in (data / "00000/00/000", *data.glob("*/01/045")):  # a probe, and a gallery view
        write_blank_sequence(path)
    result = evaluate(data, protocol=protocol, **OPTIONS)
    last = 3 / (4 - non_mated)
    expected = [[0.75, 0, last], [1, 0, last], [1, 0, last]]
    np.testing.assert_allclose(result.cross_view["nm"].rank5, expected)
    assert (result.overall.probes, result.overall.impostors) == (24 - 2 * non_mated, 2 * non_mated)
    assert result.scores.shape == (24, SUBJECT_COUNT)


def test_blank_mate_lowers_average_precision_in_comparison_and_report(tmp_path, clips):
    data = tmp_path / "data"
    for subject, name in product(range(2), ("U0_D0/01_0", "U0_D0/02_0", "U0_D0/03_0")):
        save_frames(data / f"10{subject}" / name, clips[subject][:FRAME_COUNT])
        save_frames(data / f"10{subject}/U0_D0_BG/01_0", clips[subject][:FRAME_COUNT])
    for name in ("100/U0_D0/01_0", "101/U0_D0/02_0"):  # the first is in the probe's view
        write_blank_sequence(data / name)
    save_frames(data / "101/U0_D0_BG/02_0", np.zeros((FRAME_COUNT, 32, 22), np.uint8))
    options = {"protocol": "ccpg-reid", "align": False, "mirror": False, "device": "cpu"}
    comparison = compare(data, [GEI(), GEI()], **options)
    assert comparison.pairs[0].probes == 3
    for result in comparison.results.values():
        assert result.outcomes.average_precision.tolist() == [1, 0.5, 0]
        assert result.outcomes.inverse_negative_penalty.tolist() == [1, 0, 0]
    assert "count as misses" in write_report(result, tmp_path / "report").read_text("utf-8")


def test_casia_c_enrolls_three_normal_sequences_and_ranks_subjects(tmp_path, clips):
    gallery = "fn00 fn01 fn02"
    probes = {"normal": "fn03", "slow": "fs00 fs01", "fast": "fq00 fq01", "bag": "fb00 fb01"}
    columns = {name: (gallery, names) for name, names in probes.items()}
    write_case(tmp_path, DatasetCase("CASIA-C", "{p:03}/{w}", ("",), columns), clips)
    result = evaluate(tmp_path, protocol="casia-c", **OPTIONS)
    assert {sequence.name for sequence in result.gallery} == set(gallery.split())
    assert list(result.conditions) == list(probes)
    for name, names in probes.items():
        expected = evaluate(tmp_path, gallery=gallery.split(), probes=names.split(), **OPTIONS)
        assert result.conditions[name] == expected.overall
    assert (result.overall.probes, result.overall.impostors) == (21, 7)
    assert "Subjects" not in tables.describe_protocol(result)
    assert tables.make_rates_table(result).headings[-1] == "EER"

    write_blank_sequence(tmp_path / "001/fb00")
    bag = evaluate(tmp_path, protocol="casia-c", **OPTIONS).conditions["bag"]
    assert (bag.probes, bag.rank5, bag.mean_ap) == (6, 5 / 6, None)
