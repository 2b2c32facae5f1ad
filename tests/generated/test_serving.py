"""``predict``, ``transform``, an export and MLflow give the module's numbers for the same rows."""

import datetime
import decimal
import json
import sys
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import orca
from orca.table import Categorical, CategoryList, TableEncoder, TableInput, TableNet
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings, seeds
from tests.serving.models import assert_same
from tests.table.tables import as_frame, table_estimator

START = datetime.datetime(2026, 1, 1)
# By a column's name: its type, and its value for a small number.
COLUMNS = {
    "text": (pa.string(), lambda n: ["spring", "Summer sale", "NA", "é"][n % 4]),
    "code": (pa.string(), lambda n: f"0{n % 3}"),
    "count": (pa.int64(), lambda n: n * n),
    "small": (pa.int16(), lambda n: n - 3),
    "amount": (pa.float64(), lambda n: n / 7),
    "single": (pa.float32(), lambda n: n / 7),
    "grade": (pa.float64(), lambda n: n % 3 / 10),
    "price": (pa.decimal128(9, 2), lambda n: decimal.Decimal(n) / 4),
    "new": (pa.bool_(), lambda n: n % 2 == 0),
    "day": (pa.date32(), lambda n: (START + datetime.timedelta(days=40 * n)).date()),
    "at": (pa.timestamp("us", "UTC"), lambda n: START + datetime.timedelta(hours=31 * n)),
    "tags": (pa.list_(pa.string()), lambda n: ["a", "b", "c"][: n % 4]),
    "items": (pa.list_(pa.int64()), lambda n: [5, 6, 7][: n % 4]),
}
KINDS = {"grade": Categorical(min_count=1), "items": CategoryList(3)}


class WithExtras(nn.Module):
    """Returns more than its predictions, as a decoder does."""

    def __init__(self, config):
        super().__init__()
        self.input = TableInput(config["encoder"])
        self.head = nn.Linear(self.input.out_features, len(config["classes"]))

    def forward(self, numbers, categories, **lists):
        logits = self.head(self.input(numbers, categories, **lists))
        return {"logits": logits, "doubled": 2 * logits, "penalty": logits.mean(), "cache": self}


def table_of(names, numbers):
    """A negative number stands for a null."""
    columns = {}
    for name, column in zip(names, numbers.T.tolist(), strict=True):
        kind, value = COLUMNS[name]
        columns[name] = pa.array([None if n < 0 else value(n) for n in column], kind)
    return pa.table(columns)


def fitted(draw):
    """Return an estimator, and new rows for it, of which one column may be wholly empty."""
    names = draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=3, unique=True), "columns")
    random = np.random.default_rng(draw(seeds, "seed"))
    known = random.integers(-1, 8, (40, len(names)))
    known[0] = -1
    model, task, labels = one_of(
        draw,
        "model",
        (TableNet, "classification", ["no", "yes", "maybe", "yes"]),
        (TableNet, "classification", [False, True] * 2),
        (TableNet, "regression", [0.5, 1.5, 20.0, -3.0]),
        (WithExtras, "classification", [3, 7] * 2),
    )
    kinds = {name: kind for name, kind in KINDS.items() if name in names}
    est = table_estimator(model=model, task=task, encoder=TableEncoder(kinds))
    est.fit(table_of(names, known).append_column("y", [labels * 10]), label_cols="y")
    new = random.integers(-1, 10, (draw(st.integers(1, 6), "rows"), len(names)))
    if flag(draw, "an empty column"):
        new[:, 0] = -1
    return est, table_of(names, new)


def frames_of(table):
    """Yield the same rows in the types that pandas' users have them in."""
    frame = table.to_pandas()
    yield frame
    yield frame.convert_dtypes()
    yield table.to_pandas(types_mapper=pd.ArrowDtype)
    present = set(frame)
    yield frame.astype(dict.fromkeys(present & {"text", "code", "count", "new"}, "category"))
    yield frame.astype(dict.fromkeys(present & {"grade"}, "float32"))
    # As after read_csv or a merge: NaN for what is missing, and floats for an empty column.
    empty = [name for name in frame if frame[name].isna().all()]
    yield frame.where(frame.notna(), np.nan).assign(**dict.fromkeys(empty, np.nan))
    yield frame[frame.columns[::-1]].set_axis(range(len(frame), 0, -1))


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a model puts its code first.
    pytest.importorskip("orca.mlflow")
    return pytest.importorskip("mlflow")


def over_http(served, table):
    """Return what MLflow's server answers to a request, without starting one."""
    from mlflow.pyfunc import scoring_server

    request = json.dumps({"dataframe_records": table.to_pylist()}, default=str)
    schema = served.metadata.get_input_schema()
    answer = scoring_server.invocations(request, "application/json", served, schema)
    return pd.DataFrame(json.loads(answer.response)["predictions"])


@pytest.mark.variants
def test_predict_an_export_and_mlflow_agree(mlflow):
    def check(draw):
        with orcas_warnings(), tempfile.TemporaryDirectory() as folder:
            est, table = fitted(draw)
            wanted = as_frame(est.predict(table.to_pandas()))
            model = orca.load_model(est.export(f"{folder}/export"))
            orca.mlflow.save_model(model, f"{folder}/mlflow")
            served = mlflow.pyfunc.load_model(f"{folder}/mlflow")
            inputs = {name: torch.tensor(each) for name, each in model.encode(table).items()}
            output = est.get_model()(**inputs)
            if isinstance(output, dict):
                output = output["logits"]
                scores = [each["logits"] for each in wanted["prediction"]]
            else:
                scores = list(wanted["prediction"])
            np.testing.assert_allclose(np.ravel(scores), output.detach().ravel(), 1e-4, 1e-5)
            for rows in table, table.to_pylist():
                assert_same(model.predict(rows), wanted)
            assert_same(over_http(served, table), wanted)
            for frame in frames_of(table):
                own, through_mlflow = model.predict(frame), served.predict(frame)
                assert_same(own, wanted)
                assert_same(through_mlflow, wanted)
                assert list(own.index) == list(frame.index)
                # An earlier MLflow drops the index as it checks the signature, before orca runs.
                checked = mlflow.pyfunc._validate_prediction_input(
                    frame, None, served.input_schema, None
                )[0]
                assert list(through_mlflow.index) == list(checked.index)
        return RIGHT

    explore(check, 8, right=1)


@pytest.mark.long
def test_predict_and_both_transforms_agree(spark):
    from pyspark.sql.pandas.types import from_arrow_schema

    def check(draw):
        with orcas_warnings(), tempfile.TemporaryDirectory() as folder:
            est, table = fitted(draw)
            wanted = as_frame(est.predict(table.to_pandas()))
            df = spark.createDataFrame(table.to_pylist(), from_arrow_schema(table.schema))
            for model in est, orca.load_model(est.export(folder)):
                scored = model.transform(df).drop(*table.column_names).collect()
                assert_same(pd.DataFrame(row.asDict(True) for row in scored), wanted)
        return RIGHT

    explore(check, 3, right=1)
