"""The documentation tables that map each paper to the code."""

import inspect
import pkgutil
import re
import sys
from functools import partial
from pathlib import Path

import pytest

from gaittorch import IOSPM, VIMGR
from gaittorch.models.vimgr.multiscale import make_passband_operators

DOCS = Path(__file__).parents[2] / "docs"
PAPERS = {
    "vi-mgr.md": partial(VIMGR, n_subspaces=4, subspace_dim=4),
    "iospm.md": partial(IOSPM, n_clusters=6, blur=8),
}
EQUATIONS = {"vi-mgr.md": set(range(1, 21)), "iospm.md": set(range(1, 18)) - {9}}


def read_tables(page):
    """Return the table of the functions that a model calls, and that of the others."""
    text = (DOCS / page).read_text(encoding="utf-8")
    section = text.partition("## From the paper to the code")[2].partition("\n## ")[0]
    called, others = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)
    return called, others


def find_code_names(table):
    return re.findall(r"`([^`]+)`", table)


def resolve_name(name):
    return pkgutil.resolve_name(f"gaittorch.{name}")


@pytest.mark.parametrize("page", PAPERS)
def test_every_equation_has_row_and_every_name_resolves(page):
    text, listed = "".join(read_tables(page)), set()
    for first, word, last in re.findall(r"[Ee]quations? (\d+)(?:(-| and )(\d+))?", text):
        ends = int(first), int(last or first)
        listed.update(range(ends[0], ends[1] + 1) if word == "-" else ends)
    assert listed == EQUATIONS[page]
    for name in find_code_names(text):
        owner, _, field = name.rpartition(".")
        is_field = owner and field in getattr(resolve_name(owner), "__dataclass_fields__", ())
        assert is_field or resolve_name(name)


@pytest.mark.parametrize("page", PAPERS)
def test_fit_and_match_call_every_function_of_first_table(page, walkers):
    model, called = PAPERS[page](size=(32, 22), device="cpu"), set()
    make_passband_operators.cache_clear()
    previous_profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        model.fit(walkers.gallery[:8], walkers.labels[:8], views=[0] * 4 + [90] * 4)
        model.match(walkers.probes[:1])
    finally:
        sys.setprofile(previous_profiler)
    names = find_code_names(read_tables(page)[0])
    assert len(names) > 15
    assert [x for x in names if inspect.unwrap(resolve_name(x)).__code__ not in called] == []
