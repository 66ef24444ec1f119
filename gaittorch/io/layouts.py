"""Directory layouts, which map a path to its subject, condition and view."""

import re
from dataclasses import dataclass
from typing import Literal

from gaittorch.errors import GaitError

FIELDS = ("subject", "walk", "condition", "view", "take")
_PLACEHOLDER = re.compile(r"(\{[^{}]*\}|\*)")


@dataclass(frozen=True)
class Layout:
    """A dataset's naming scheme.

    Attributes:
        name: Its name in reports.
        regex: Matches a recording's path below the data directory, without a file suffix.
        gallery: Globs of the default gallery; empty if the dataset defines none.
        protocols: The names of the dataset's published protocols.
        samples: What a recording may be. With "directories", the only files allowed are videos and
            those that `prepare` writes, since any numbered frames could match `regex`.
        unused: Matches the dataset's directories that hold no labeled silhouettes.
        unused_reason: The reason to report for them.
    """

    name: str
    regex: str
    gallery: tuple[str, ...] = ()
    protocols: tuple[str, ...] = ()
    samples: Literal["any", "files", "directories"] = "any"
    unused: str = "(?!)"
    unused_reason: str = ""


_SUBJECT = r"(?P<subject>[^/]+)"
_ANGLE = r"(?P<view>\d{3})"
_PICKLE = r"[^/]+\.pkl"
_CASIA_B_SUBJECT = rf"{_SUBJECT}(?:/(?P=subject))?"  # some archives unpack as 001/001/
_CASIA_B_SEQUENCE = r"(?P<condition>nm|bg|cl)-\d\d"
_CASIA_B_DEFAULTS = ("nm-0[1-4]",), ("casia-b",)
_CASIA_C_SEQUENCE = r"(?P<condition>f[nbqs])\d\d"
_CASIA_C_DEFAULTS = ("fn0[01]",), ("casia-c",)
_CASIA_E_SEQUENCE = r"[HL][-_/]scene\d(?:_s)?[-_/](?P<condition>nm|bg|cl)"
_CASIA_E_DEFAULTS = ("*scene1?nm*",), ("casia-e",)
_MVLP_SEQUENCE = rf"(?P<subject>\d{{5}})/(?P<take>0[01])/{_ANGLE}"
_MVLP_PROTOCOLS = ("ou-mvlp", "ou-mvlp-present")
_LP_TAKE = r"[Ss]eq(?P<take>0[01])"
_SUSTECH_SEQUENCE = (
    rf"{_SUBJECT}/\d\d-(?P<condition>[a-z]{{2}}(?:-[a-z0-9]+)*)/(?P<view>\d{{3}}(?:-[a-z]+)?)"
)
_SUSTECH_DEFAULTS = ("00-nm*",), ("sustech1k",)
_GREW_NAME = r"(?!\d+$)[^/]+"  # a number would be a view

DEFAULT_LAYOUT = Layout(
    "<person>/<walk>", rf"{_SUBJECT}/(?P<walk>[^/]+?)(?:[-_]view(?P<view>\d+))?"
)
SET_FIRST_LAYOUT = Layout("<set>/<person>", rf"(?P<condition>[^/]+)/{_SUBJECT}", ("[Gg]allery*",))
# A directory with an OpenGait pickle matches the same layout as one with frames.
STANDARD_LAYOUTS = (
    Layout("CASIA-A", rf"{_SUBJECT}/(?P<view>00|45|90)_(?P<take>[1-4])", ("*_[12]",)),
    Layout("CASIA-B", rf"{_CASIA_B_SUBJECT}/{_CASIA_B_SEQUENCE}/{_ANGLE}", *_CASIA_B_DEFAULTS),
    Layout(
        "CASIA-B GEIs",
        rf"{_CASIA_B_SUBJECT}/{_CASIA_B_SEQUENCE}(?:/(?P=subject)-(?P=condition)-\d\d-{_ANGLE})?",
        *_CASIA_B_DEFAULTS,
        samples="files",
    ),
    Layout("CASIA-C", rf"{_SUBJECT}/{_CASIA_C_SEQUENCE}", *_CASIA_C_DEFAULTS),
    Layout(
        "CASIA-C (OpenGait)",
        rf"{_SUBJECT}/{_CASIA_C_SEQUENCE}/[^/]+/{_PICKLE}",
        *_CASIA_C_DEFAULTS,
        samples="files",
    ),
    Layout(
        "CASIA-E",
        rf"{_SUBJECT}/{_CASIA_E_SEQUENCE}/{_ANGLE}/\d+",
        *_CASIA_E_DEFAULTS,
        samples="directories",
    ),
    Layout(
        "CASIA-E (OpenGait)",
        rf"{_SUBJECT}/{_CASIA_E_SEQUENCE}[-_]\d+/{_ANGLE}",
        *_CASIA_E_DEFAULTS,
        samples="directories",
    ),
    Layout(
        "OU-MVLP",
        rf"Silhouette_{_ANGLE}-(?P<take>\d\d)/{_SUBJECT}",
        ("Silhouette_*-01",),
        _MVLP_PROTOCOLS,
    ),
    Layout("OU-MVLP (OpenGait)", rf"{_MVLP_SEQUENCE}/{_PICKLE}", ("01",), _MVLP_PROTOCOLS, "files"),
    Layout("OU-MVLP (rearranged)", _MVLP_SEQUENCE, ("01",), _MVLP_PROTOCOLS, "directories"),
    Layout("OU-LP", rf"{_LP_TAKE}/(?P<subject>\d+)", ("[Ss]eq00",), ("ou-lp",), "directories"),
    Layout(
        "OU-LP (by angle)",
        rf"{_SUBJECT}/{_LP_TAKE}/(?P<view>0?[5-8]5)",
        ("[Ss]eq00",),
        ("ou-lp-angles",),
        "directories",
    ),
    Layout(
        "CCPG",
        rf"{_SUBJECT}/(?P<condition>U\d+_D\d+(?:_BG)?)/(?P<view>\d+)_\d+",
        ("U0_D0",),
        ("ccpg", "ccpg-reid"),
        "directories",
    ),
    Layout(
        "SUSTech1K",
        rf"{_SUSTECH_SEQUENCE}/Sils_aligned",
        *_SUSTECH_DEFAULTS,
        samples="directories",
        unused=r"(?:[^/]+/){3}(?:PCDs\w*|Pose|RGB_raw|Sils_raw)",
        unused_reason="only the camera's silhouettes, in Sils_aligned, are read",
    ),
    Layout("SUSTech1K (OpenGait)", _SUSTECH_SEQUENCE, *_SUSTECH_DEFAULTS, samples="directories"),
    Layout("Gait3D", rf"{_SUBJECT}/camid\d+_videoid\d+/seq\d+", (), ("gait3d",), "directories"),
    Layout(
        "GREW",
        r"(?:test/)?gallery/(?P<subject>\d{5})/[A-Za-z0-9]{8}",
        protocols=("grew",),
        samples="directories",
        unused=r"(?:test/)?probe(?:/[^/]+)?|(?:train|distractor)/.*",
        unused_reason="only the test people's labelled walks, in test/gallery, are read",
    ),
    Layout(
        "GREW (OpenGait)",
        rf"(?P<subject>\d{{5}}(?:train)?)/(?P<take>0[012])/{_GREW_NAME}",
        ("01",),
        ("grew",),
        "directories",
        unused=r"probe(?:/.*)?",
        unused_reason="the walks in probe have no labels",
    ),
    Layout(
        "OpenGait",
        rf"{_SUBJECT}/(?P<walk>[^/]+)/(?:(?P<view>\d+)|[^/]+)/{_PICKLE}",
        samples="files",
    ),
)


def parse_layout(pattern: str) -> Layout:
    """Build a layout from a pattern such as `{view}/{subject}/{condition}`.

    `*` matches any part of a name. A field that appears twice must have the same value twice.
    """
    regex, seen = "", set()
    for token in _PLACEHOLDER.split(pattern.strip("/")):
        field = token[1:-1]
        if not _PLACEHOLDER.fullmatch(token):
            regex += re.escape(token)
        elif token == "*":
            regex += "[^/]*"
        elif field in FIELDS:
            regex += f"(?P={field})" if field in seen else f"(?P<{field}>[^/]+?)"
            seen.add(field)
        else:
            placeholders = ", ".join(f"{{{name}}}" for name in FIELDS)
            raise GaitError(f"the layout '{pattern}' has no field {token}; use {placeholders} or *")
    if "subject" not in seen:
        raise GaitError(f"the layout '{pattern}' needs a {{subject}} field")
    return Layout(pattern, regex)
