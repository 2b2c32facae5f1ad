"""Runs pages of the manual, and writes what their code prints into them.

    python scripts/refresh_manual.py docs/tutorial.md

A page's variable ``figure`` is saved beside it. With the tutorial it also writes the notebook, as a
Jupyter kernel ran it.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

sys.path.append(str(Path(__file__).resolve().parent.parent))

from tests import manual


def refresh(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        printed, variables = manual.run(page)
    outputs = iter(printed)
    if "figure" in variables:
        variables["figure"].savefig(page.with_suffix(".png"), dpi=80)

    def block(found):
        printed = "\n".join(line.rstrip() for line in next(outputs).rstrip().splitlines())
        return f"```python\n{found[1]}```\n" + f"\n```text\n{printed}\n```\n" * bool(printed)

    page.write_text(manual.BLOCK.sub(block, page.read_text()))


def write_notebook():
    make = {"code": nbformat.v4.new_code_cell, "markdown": nbformat.v4.new_markdown_cell}
    cells = [make[kind](text, id=str(n)) for n, (kind, text) in enumerate(manual.tutorial_cells())]
    notebook = nbformat.v4.new_notebook(cells=cells)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").symlink_to(manual.ROOT / "data")
        Path(folder, "examples").mkdir()
        client = nbclient.NotebookClient(notebook, record_timing=False, store_widget_state=False)
        client.execute(cwd=f"{folder}/examples")
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Bars and logs mean nothing once the kernel is gone.
            cell.outputs = [
                each
                for each in cell.outputs
                if each.get("name") == "stdout" or "image/png" in each.get("data", ())
            ]
    nbformat.write(notebook, manual.ROOT / "examples" / "tutorial.ipynb")


if __name__ == "__main__":
    pages = [Path(each).resolve() for each in sys.argv[1:]]
    if manual.ROOT / "docs/tutorial.md" in pages:
        write_notebook()
    os.chdir(manual.ROOT)
    with tempfile.TemporaryDirectory() as store:
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{store}/mlflow.db", MPLBACKEND="agg")
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        from orca import OrcaContext

        OrcaContext.get_spark_session()  # The JVM finds data/ from where it starts.
        for each in pages:
            refresh(each)
