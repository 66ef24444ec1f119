"""The published protocols of the standard gait data sets."""

from dataclasses import dataclass
from typing import NamedTuple

from gaittorch.retrieval.ranking import Rule


class Experiment(NamedTuple):
    """One column of a paper's table. `gallery` and `probes` are globs, as in `evaluate`.

    Without gallery globs, the layout or the partition defines the gallery. A gallery sequence is
    never also a probe.
    """

    name: str
    gallery: tuple[str, ...]
    probes: tuple[str, ...]


@dataclass(frozen=True)
class Protocol:
    """A published protocol.

    Attributes:
        views: "cross" to compare each probe view with each gallery view, or "pooled" for one
            gallery of all views.
        rule: How ranks are counted.
        experiments: Its galleries and probes.
        left_out: Globs of the sequences that it excludes.
        listed: Whether the probes are the partition's `PROBE_SET`.
        uses_all_subjects: Whether published rates are on all subjects, and not on a test set.
    """

    views: str
    rule: Rule
    experiments: tuple[Experiment, ...]
    left_out: tuple[str, ...] = ()
    listed: bool = False
    uses_all_subjects: bool = False


def _make_experiments(gallery: tuple[str, ...], **probe_globs: str) -> tuple[Experiment, ...]:
    return tuple(Experiment(name, gallery, (glob,)) for name, glob in probe_globs.items())


_NON_MATED_MISS = Rule("sequences", "miss")
_MATED_ONLY = Rule("sequences", "impostor")

_CASIA_B = _make_experiments(("nm-0[1-4]",), nm="nm-0[56]", bg="bg-0[12]", cl="cl-0[12]")
_CASIA_C = _make_experiments(("fn0[0-2]",), normal="fn03", slow="fs*", fast="fq*", bag="fb*")
_CASIA_E = _make_experiments(
    ("*scene1?nm*",), nm="*scene[23]*nm*", bg="*scene[23]*bg*", cl="*scene[23]*cl*"
)
_OU_MVLP = (Experiment("nm", ("01", "Silhouette_*-01"), ("00", "Silhouette_*-00")),)
_OU_LP = _make_experiments(("[Ss]eq00",), nm="[Ss]eq01")
_CCPG = (
    Experiment("CL", ("U1_D1", "U2_D2", "U3_D3"), ("U0_D0", "U0_D0_BG")),
    Experiment("UP", ("U0_D3",), ("U3_D3",)),
    Experiment("DN", ("U1_D1",), ("U1_D0",)),
    Experiment("BG", ("U0_D0",), ("U0_D0_BG",)),
)
_SUSTECH1K = _make_experiments(
    ("00-nm*",),
    normal="01-nm*",
    bag="*-bg*",
    clothing="*-cl*",
    carrying="*-cr*",
    umbrella="*-ub*",
    uniform="*-uf*",
    occlusion="*-oc*",
    night="*-nt*",
    all="0[1-4]-*",
)
_ALL_PROBES = _make_experiments((), all="*")

PUBLISHED = {
    "casia-b": Protocol("cross", _NON_MATED_MISS, _CASIA_B),
    "casia-c": Protocol("pooled", Rule("people", "impostor"), _CASIA_C, uses_all_subjects=True),
    "casia-e": Protocol("cross", _NON_MATED_MISS, _CASIA_E, left_out=("*/270",)),
    "ou-mvlp": Protocol("cross", _NON_MATED_MISS, _OU_MVLP),
    "ou-mvlp-present": Protocol("cross", _MATED_ONLY, _OU_MVLP),
    "ou-lp": Protocol("pooled", _MATED_ONLY, _OU_LP),
    "ou-lp-angles": Protocol("cross", _MATED_ONLY, _OU_LP),
    "ccpg": Protocol("cross", _NON_MATED_MISS, _CCPG),
    "ccpg-reid": Protocol("pooled", Rule("sequences", "impostor", "dropped"), _CCPG),
    "sustech1k": Protocol("cross", _NON_MATED_MISS, _SUSTECH1K),
    "gait3d": Protocol("pooled", _MATED_ONLY, _ALL_PROBES, listed=True),
    "grew": Protocol("pooled", _NON_MATED_MISS, _ALL_PROBES, left_out=("00",)),
}
