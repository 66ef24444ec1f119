"""The manual's examples, links and navigation."""

import ast
import re
from pathlib import Path

import pytest

from gaittorch.synthetic.dataset import write_dataset

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGE_TEXTS = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "notebooks/README.md", *MANUAL_PAGES]
}
EXAMPLES = {
    page: "\n".join(blocks)
    for page, text in PAGE_TEXTS.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}
LINK_PATTERN = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")

parametrize_examples = pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """The dataset that `gaittorch demo --out data` writes, rendered once for all pages."""
    directory = tmp_path_factory.mktemp("demo")
    write_dataset(directory)
    return directory


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_links():
    """Yield the source page, target path and anchor of each relative link."""
    notebook_texts = {path: path.read_text("utf-8") for path in ROOT.glob("notebooks/*.ipynb")}
    for page, text in (PAGE_TEXTS | notebook_texts).items():
        for path, anchor in LINK_PATTERN.findall(text):
            yield page, page.parent / path if path else page, anchor


@pytest.mark.slow
@parametrize_examples
def test_examples_run(page, demo_directory, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(demo_directory)
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[page], page, "exec"), {})


@parametrize_examples
def test_examples_have_a_nonconstant_top_level_assertion(page):
    conditions = [
        statement.test
        for statement in ast.parse(EXAMPLES[page]).body
        if isinstance(statement, ast.Assert)
    ]
    assert any(isinstance(node, ast.Name) for test in conditions for node in ast.walk(test))


def test_link_targets_exist():
    missing = [(page.name, target.name) for page, target, _ in find_links() if not target.exists()]
    assert missing == []


def test_link_anchors_exist():
    missing = [
        (page.name, target.name, anchor)
        for page, target, anchor in find_links()
        if anchor and target.exists() and anchor not in get_anchors(target)
    ]
    assert missing == []


def test_contents_link_to_every_page():
    contents = ROOT / "docs/README.md"
    linked_pages = {target for page, target, _ in find_links() if page == contents}
    assert set(MANUAL_PAGES) - linked_pages == {contents}


def test_site_navigation_lists_every_page():
    config = (ROOT / "zensical.toml").read_text(encoding="utf-8")
    assert set(re.findall(r'"([\w-]+\.md)"', config)) == {page.name for page in MANUAL_PAGES}
