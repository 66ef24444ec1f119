"""Generate the site's command reference, API reference and changelog in docs/reference."""

import html
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUTPUT_DIRECTORY = ROOT / "docs/reference"
PUBLIC_MODULES = (
    "gaittorch",
    "gaittorch.video",
    "gaittorch.functional",
    "gaittorch.nn",
    "gaittorch.datasets",
    "gaittorch.retrieval",
)


def render_commands() -> str:
    """Return Typer's Markdown help for each command, without the index of commands."""
    typer = [sys.executable, "-m", "typer", "gaittorch.cli.app", "utils", "docs"]
    text = subprocess.check_output([*typer, "--name", "gaittorch"], cwd=ROOT, text=True)
    spans = text[text.index("\n## ") :].split("`")
    # Outside code spans, a placeholder such as <subject> would be parsed as HTML.
    spans[::2] = [html.escape(html.unescape(span), quote=False) for span in spans[::2]]
    return "# Commands\n" + "`".join(spans)


def render_api() -> str:
    """Return a mkdocstrings directive for each name in the public modules' `__all__`."""
    blocks = ["# Python API"]
    for module in PUBLIC_MODULES:
        blocks.append(f"## {module}")
        blocks += [f"::: {module}.{name}" for name in import_module(module).__all__]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    pages = {
        "commands.md": render_commands(),
        "api.md": render_api(),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"),
    }
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name, text in pages.items():
        (OUTPUT_DIRECTORY / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
