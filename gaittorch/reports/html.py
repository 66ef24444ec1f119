"""Write a report: a private directory with one self-contained HTML page and its side files."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.font_manager import FontProperties, findfont, get_font
from PIL import Image
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.utils.files import Paths, check_outputs, check_writable

PAGE_NAME = "report.html"
_DIGESTS_PATTERN = re.compile(r'<meta name="files" content="([^"]*)"')
# Version 0.1.0 listed no digests. Its page embeds its plots, and always came with both tables.
_LEGACY_NAMES = ("scores.csv", "probes.csv", "cmc.png", "det.png", "histograms.png", "splits.png")


class Report(NamedTuple):
    """A type of report.

    Attributes:
        template: The name of the page's Jinja template, without suffixes.
        files: The names of all files that it may write.
        generator: The page's `generator` meta tag. A report replaces only one with the same tag.
    """

    template: str
    files: tuple[str, ...] = (PAGE_NAME,)
    generator: str = "gaittorch"

    def check(self, directory: Path, inputs: Paths) -> None:
        """Raise `GaitError` if `write` would fail, so that a command can stop before its work."""
        check_outputs((), inputs, folders=[directory])
        if directory.exists() and not directory.is_dir():
            raise GaitError(f"{directory}: the report needs a directory, but this is a file")
        check_writable(directory / PAGE_NAME if directory.exists() else directory)
        replaceable = self._find_replaceable_files(directory)
        for name in self.files:
            if name not in replaceable and os.path.lexists(directory / name):
                raise GaitError(
                    f"{directory / name} is not from a report of this kind, or has been changed "
                    "since; move it, or choose another directory"
                )

    def write(
        self, directory: Path, inputs: Paths, write_files: Callable[[Path], dict[str, Any]]
    ) -> Path:
        """Replace the files of an earlier report and no others, and return the page's path.

        Args:
            directory: The output directory.
            inputs: The paths that the report describes, and must not overwrite or be inside.
            write_files: Writes the side files into a directory, and returns the template's context.
        """
        self.check(directory, inputs)
        directory.mkdir(mode=0o700, exist_ok=True)
        # The staging directory is private, and nothing leaves it until every file is written.
        with TemporaryDirectory(prefix=".report.", dir=directory) as staging_name:
            staging = Path(staging_name)
            context = write_files(staging)
            digests = {path.name: _compute_digest(path) for path in sorted(staging.iterdir())}
            page = self._render(context | {"digests": digests, "generator": self.generator})
            (staging / PAGE_NAME).write_text(page, "utf-8", "backslashreplace")
            # In this order, the page lists every side file even if the process is interrupted.
            for name in self._find_replaceable_files(directory) - {PAGE_NAME}:
                (directory / name).unlink()
            for name in (PAGE_NAME, *digests):
                (staging / name).chmod(0o600)
                (staging / name).replace(directory / name)
        return directory / PAGE_NAME

    def _render(self, context: dict[str, Any]) -> str:
        environment = Environment(
            loader=PackageLoader(__package__),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template(f"{self.template}.html.jinja").render(context)

    def _find_replaceable_files(self, directory: Path) -> set[str]:
        """Return the names of the files that an earlier report wrote, if they are unmodified."""
        page_path = directory / PAGE_NAME
        page = page_path.read_text("utf-8", "replace") if page_path.is_file() else ""
        if f'<meta name="generator" content="{self.generator}">' not in page:
            return set()
        listing = _DIGESTS_PATTERN.search(page)
        digests = dict(re.findall(r"(\S+)=(\S+)", listing[1])) if listing else {}

        def is_unmodified(path: Path) -> bool:
            if listing:
                return digests[path.name] == _compute_digest(path)
            return path.suffix == ".csv" or make_data_url(path.read_bytes()) in page

        names = digests if listing else _LEGACY_NAMES
        paths = (path for path in directory.iterdir() if path.name in names and path.is_file())
        return {PAGE_NAME, *(path.name for path in paths if is_unmodified(path))}


def make_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def make_image_url(image: Tensor) -> str:
    """Encode a grayscale image `(H, W)` in [0, 1] as a PNG data URL."""
    png = io.BytesIO()
    Image.fromarray(image.clamp(0, 1).mul(255).round().byte().cpu().numpy()).save(png, "PNG")
    return make_data_url(png.getvalue())


def escape_missing_glyphs(name: object) -> str:
    """Escape the characters that the plot font lacks, which would all render as the same box."""
    font = get_font(findfont(FontProperties()))
    return "".join(
        char if char.isprintable() and font.get_char_index(ord(char)) else ascii(char)[1:-1]
        for char in str(name)
    )


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
