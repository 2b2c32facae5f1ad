"""An export runs in a new environment that has only what predicting needs."""

import importlib.metadata
import json
import shutil
import sysconfig
import venv
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement

from tests.released.models import MODELS
from tests.serving import models
from tests.support import ROOT, run
from tests.table.tables import as_frame

PROGRAM = ROOT / "tests/serving/programs/predict_offline.py"


def new_environment(folder, names):
    """Make a virtual environment with these packages of this one, and what they require."""
    venv.create(folder, symlinks=True)
    site, seen = Path(sysconfig.get_path("purelib", "venv", {"base": folder})), set()
    while names:
        found = importlib.metadata.distribution(names.pop())
        if found.name not in seen:
            seen.add(found.name)
            needs = map(Requirement, found.requires or ())
            names += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
    shutil.copytree(ROOT / "orca", site / "orca")
    return folder / "bin/python"


@pytest.mark.parametrize(
    ("makers", "more"),
    [
        ([models.ready_made, models.own_table_model, models.custom_predict_batch], []),
        pytest.param(
            [models.tokenized, models.dict_outputs], ["transformers"], marks=pytest.mark.long
        ),
    ],
)
def test_without_spark_ray_java_a_network_or_the_sources(makers, more, tmp_path):
    needed = ["torch", "numpy", "pandas", "pyarrow", "cloudpickle", "fsspec", *more]
    python, wanted = new_environment(tmp_path / "environment", needed), {}
    for make in makers:
        est, rows = make()
        est.export(tmp_path / make.__name__)
        records = rows[:5].to_dict("records")
        (tmp_path / f"{make.__name__}.json").write_text(json.dumps(records, default=str))
        wanted[make.__name__] = as_frame(est.predict(rows[:5]))
    bare = {"PATH": str(python.parent), "PYTHONPATH": "", "HOME": str(tmp_path), "HF_HOME": "empty"}
    found = json.loads(run([python, "-c", PROGRAM.read_text(), *wanted], tmp_path, **bare).stdout)
    for name in wanted:
        models.assert_same(pd.DataFrame(found[name]), wanted[name])


def test_models_of_events_answer_with_their_requirements_alone(tmp_path):
    needed = set()
    for name in "recommender", "forecaster":
        with MODELS[name].make(None) as model:
            MODELS[name].fit(model)
            model.export(tmp_path / name)
        _, *lines = (tmp_path / name / "requirements.txt").read_text().splitlines()
        needed.update(Requirement(line).name for line in lines)
    assert needed == {"torch", "numpy", "pandas", "pyarrow", "cloudpickle", "fsspec"}
    python = new_environment(tmp_path / "environment", list(needed))
    program = ROOT / "tests/serving/programs/answer_events.py"
    bare = {"PATH": str(python.parent), "PYTHONPATH": ""}
    assert run([python, "-c", program.read_text()], tmp_path, **bare).stdout.split() == ["2", "3"]
