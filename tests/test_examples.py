"""The examples, and the code in the README and the docs, run as they stand."""

import re
import runpy

import numpy as np
import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG = ("ml_pipeline", "search", "text_classifier")
OUTCOMES = {
    "csv_shards": lambda found: found["result"]["Accuracy"] > 0.9,
    "flights": lambda found: found["history"][-1]["val_auc"] > 0.74,
    "gan": lambda found: np.allclose(found["samples"].mean(0), [2, -1], atol=0.4),
    "recommender": lambda found: (
        len(h := found["history"]) < 50 and h[-3]["val_mae"] < 0.3 and h[-3]["val_ndcg"] > 0.95
    ),
    "images": lambda found: found["result"]["Accuracy"] > 0.85,
    "lightning_module": lambda found: found["history"][-1]["val_auc"] > 0.72,
    "ml_pipeline": lambda found: found["accuracy"] > 0.9,
    "quickstart": lambda found: found["estimator"].evaluate(found["test"])["Accuracy"] >= 0.95,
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
    assert OUTCOMES[name](
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    )


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [each for each in PAGES if code_of(each)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs_and_prints(as_a_user, tmp_path, page, capsys):
    (tmp_path / "page.py").write_text(code_of(page))
    runpy.run_path("page.py", run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []
