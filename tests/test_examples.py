"""The examples, and the code in the README and the docs, run as they stand."""

import re
import runpy

import nbformat
import numpy as np
import pytest

from tests import manual
from tests.manual import PAGES, ROOT

LONG = ("lightning_module", "ml_pipeline", "recommender", "search", "text_classifier")
LONG += ("daily_flights", "idle_planes", "next_destinations")
# The extras that a platform's runtime lacks.
NEEDS = {
    "data.md": "deltalake",
    "lightning_module": "lightning",
    "lightning.md": "lightning",
    "serving.md": "onnxruntime",
}
OUTCOMES = {
    "csv_shards": lambda found: found["result"]["Accuracy"] > 0.9,
    "daily_flights": lambda found: (
        len(found["served"]) == 14 and (found["scores"].mae < found["scores"].naive_mae).all()
    ),
    "idle_planes": lambda found: (
        found["history"][-1]["val_auc"] > 0.7 and found["served"]["predicted_label"] == 1
    ),
    "next_destinations": lambda found: (
        len(found["served"]) == 3 and found["scores"]["ndcg"] > found["scores"]["popular_ndcg"]
    ),
    "gan": lambda found: np.allclose(found["samples"].mean(0), [2, -1], atol=0.4),
    "recommender": lambda found: (
        len(h := found["history"]) < 50 and h[-3]["val_mae"] < 0.3 and h[-3]["val_ndcg"] > 0.95
    ),
    "images": lambda found: found["result"]["Accuracy"] > 0.85,
    "lightning_module": lambda found: found["history"][-1]["val_auc"] > 0.72,
    "ml_pipeline": lambda found: found["accuracy"] > 0.9,
    "raysgd_throughput": lambda found: min(found["rates"]) > 0,
    "search": lambda found: found["result"]["AUC"] > 0.72,
    "text_classifier": lambda found: (
        found["result"]["Accuracy"] == 1 and len(found["embedded"].first().embedding) == 384
    ),
}


@pytest.fixture
def as_a_user(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orca.stop_orca_context", lambda: None)  # Other tests share the context.
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in LONG)) for n in OUTCOMES]
)
def test_an_example_reaches_its_result(as_a_user, name):
    pytest.importorskip(NEEDS.get(name, "orca"))
    assert OUTCOMES[name](
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    )


@pytest.mark.long
def test_the_weekly_job_registers_only_what_is_better(monkeypatch):
    pytest.importorskip("deltalake")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # The example sets it, and this undoes that.
    found = runpy.run_path(str(ROOT / "examples/weekly.py"), run_name="__main__")
    weeks = found["weeks"]
    later = weeks[1:]
    assert later["old_loss"].between(0.3, 1).all()
    assert list(weeks["registered"]) == [True, *(later["new_loss"] < later["old_loss"])]
    versions = [each["version"] for each in found["champion"].data_versions]
    assert versions == list(np.flatnonzero(weeks["registered"]))


@pytest.mark.parametrize("page", list(filter(manual.blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_prints_what_the_page_shows(as_a_user, page):
    pytest.importorskip(NEEDS.get(page.name, "orca"))
    shown = [output for _, output in manual.blocks(page)]
    assert any(shown)
    outputs, _ = manual.run(page)
    for printed, expected in zip(outputs, shown, strict=True):
        manual.assert_alike(printed, expected)


def test_the_tutorials_notebook_is_the_page_with_its_output():
    cells = nbformat.read(ROOT / "examples/tutorial.ipynb", 4).cells
    assert [(cell.cell_type, cell.source) for cell in cells] == manual.tutorial_cells()
    codes = [cell for cell in cells if cell.cell_type == "code"]
    for cell, (_, shown) in zip(codes, manual.blocks(ROOT / "docs/tutorial.md"), strict=True):
        manual.assert_alike("".join(each.get("text", "") for each in cell.outputs), shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []
