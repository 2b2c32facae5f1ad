"""The code in the manual. A text block right after a Python block is what that one prints."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")


def blocks(page):
    """Return each piece of code, with the output that the page shows."""
    return BLOCK.findall(page.read_text())


def run(page):
    """Run a page as one program, here. Return what each block printed, and its variables."""
    Path("data").symlink_to(ROOT / "data")
    Path("page.py").write_text('print(end="\\f")\n'.join(code for code, _ in blocks(page)))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        variables = runpy.run_path("page.py", run_name="__main__")
    return printed.getvalue().split("\f"), variables


def assert_alike(printed, shown):
    """Words and integers must be equal. Decimals vary a little with the processor and threads."""

    def parts(text):
        pieces = NUMBER.split(re.sub(r"\+[-+]+\+|\.\.\.", "", text))
        return re.sub(r"\s", "", "#".join(pieces[::2])), list(map(float, pieces[1::2]))

    (words, numbers), (expected_words, expected) = parts(printed), parts(shown)
    assert words == expected_words, printed
    assert numbers == pytest.approx(expected, rel=0.05, abs=0.03), printed


def tutorial_cells():
    """Return the tutorial as the kinds and sources of a notebook's cells, for examples/."""
    pieces = BLOCK.split((ROOT / "docs/tutorial.md").read_text())
    cells = []
    for prose, code in zip(pieces[::3], [*pieces[1::3], ""], strict=True):
        prose = re.sub(r"\]\((?=[\w-]+\.md)", "](../docs/", prose)
        cells += [
            ("markdown", prose.strip()),
            ("code", code.replace('"data/', '"../data/').strip()),
        ]
    return [cell for cell in cells if cell[1]]
