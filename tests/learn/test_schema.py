"""What ``fit`` settles, and how scoring applies it."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca._batches.binding import Binding
from orca.data._local import LocalXShards
from orca.learn.pytorch import TrainingOperator
from tests.support import adam, estimator, predictions, regression

TABLE = pd.DataFrame(
    {"item": [1, 2, 3, 4] * 2, "a": np.arange(8.0), "b": [0.5, None] * 4, "y": [0, 1, 2, 1] * 2}
)
COLUMNS = {"feature_cols": [["a", "b"], "item"], "label_cols": "y"}


class Shop(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.items, self.head = nn.Embedding(5, 3), nn.Linear(2, 3)

    def forward(self, numbers, item):
        return {"logits": self.items(item) + self.head(numbers), "norm": numbers.norm(dim=1)}


class Dtype(nn.Embedding):
    """Predicts whether it was given integers."""

    def __init__(self, config=None):
        super().__init__(1, 1)

    def forward(self, x):
        return self.weight[0] * 0 + torch.full((len(x),), float(not x.is_floating_point()))


def shop(workers=1, **options):
    parts = {"model": Shop, "optimizer": adam, "loss": nn.CrossEntropyLoss()}
    return estimator(workers, **parts, **({"handle_invalid": {"b": 0, "item": "skip"}} | options))


def test_describe_has_a_row_for_each_input_label_and_output(workers):
    est = shop(workers)
    with pytest.raises(ValueError, match="no schema yet"):
        est.describe()
    est.fit(TABLE, **COLUMNS)
    by_position, nulls = "to the model, by position", {"a": "raise", "b": "fill with 0"}
    assert list(est.describe().itertuples(index=False, name=None)) == [
        ("input", "numbers", ["a", "b"], "float32", (2,), nulls, by_position),
        ("input", "item", ["item"], "int64", (), "skip the row", by_position),
        ("label", "target", ["y"], "int64", (), "raise", "to the loss, as classes"),
        ("output", "prediction['logits']", [], "float32", (3,), None, "from the model"),
        ("output", "prediction['norm']", [], "float32", (), None, "from the model"),
    ]


def test_describe_of_keywords_preprocess_shards_and_a_creator():
    class Own(nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": (super().forward(x) - labels[:, None]).square().mean()}

    def rows(est):
        return est.describe()[["name", "dtype", "shape", "passed"]].to_numpy().tolist()

    data = regression(8)
    est = estimator(model=lambda _: Own(1, 1), loss=None)
    est.fit(TABLE, feature_cols={"x": ["a"]}, label_cols={"labels": "y"})
    assert rows(est) == [
        ["x", "float32", (1,), "to the model, by keyword"],
        ["labels", "int64", (), "to the model, by keyword"],
    ]
    est = estimator(preprocess=lambda columns: np.stack([columns["a"]] * 4, 1))
    est.fit(TABLE, feature_cols="a", label_cols="y")
    assert rows(est)[0] == ["input", None, None, "to preprocess"]
    est = estimator()
    est.fit(lambda config: [tuple(map(torch.as_tensor, data.values()))])
    assert rows(est) == [
        ["input[0]", "float32", (4,), "as it comes"],
        ["target", "float32", (), "to the loss"],
        ["prediction", "float32", (), "from the model"],
    ]
    est.fit(data)
    assert est.describe()["columns"].tolist() == [["x"], ["y"], []]


def test_a_custom_prediction_is_not_taken_for_the_models_output():
    class Classes(TrainingOperator):
        def predict_batch(self, batch):
            return super().predict_batch(batch)["logits"].argmax(1)

    est = shop(training_operator_cls=Classes)
    est.fit(TABLE, **COLUMNS)
    assert "output" not in set(est.describe()["role"])


def test_ids_stay_integers_when_pandas_holds_them_as_floats(workers, tmp_path):
    est = shop(workers)
    est.fit(TABLE, **COLUMNS)
    holed = TABLE.assign(item=TABLE.item.where(TABLE.index != 1))
    kept = holed.dropna(subset="item").astype({"item": int})
    loaded = estimator(workers, model=Shop, optimizer=adam, loss=nn.CrossEntropyLoss())
    loaded.load(est.save(tmp_path / "m"))
    pd.testing.assert_frame_equal(loaded.describe(), est.describe())
    numbers = torch.tensor(kept[["a", "b"]].fillna(0).to_numpy()).float()
    logits = est.get_model()(numbers, torch.tensor(kept.item.to_numpy()))["logits"].detach()
    got = loaded.predict(holed).concat_to_pdf()["prediction"].drop(1)
    np.testing.assert_allclose([each["logits"] for each in got], logits, atol=1e-6)
    with pytest.warns(UserWarning, match="Skipped 1 of 8"):
        loss = loaded.evaluate(holed)["val_loss"]
    expected = nn.functional.cross_entropy(logits, torch.tensor(kept.y.to_numpy()))
    assert loss == pytest.approx(expected.item(), 1e-5)


def test_rows_that_do_not_fit_are_bound_afresh_for_that_call_alone(workers):
    est = estimator(workers, model=Dtype)
    est.fit(TABLE, feature_cols="item", label_cols="y")
    before = est.describe()
    whole, fractions = TABLE.astype(float), TABLE.assign(item=[1] * 7 + [1.5])
    assert predictions(est.predict(whole)).tolist() == [1] * 8
    # One rank alone has the fraction, and all must bind alike.
    assert est.evaluate(fractions.assign(y=0))["val_loss"] == 0
    assert predictions(est.predict(TABLE, feature_cols="a")).tolist() == [0] * 8
    assert predictions(est.predict(whole)).tolist() == [1] * 8
    pd.testing.assert_frame_equal(est.describe(), before)
    est.fit(fractions)
    assert est.describe()["dtype"][0] == "float32"


def test_a_schema_for_another_float_type_or_other_dtypes_is_not_applied(tmp_path):
    trained = estimator(model=lambda _: nn.Linear(1, 1))
    trained.fit(TABLE, feature_cols="a", label_cols="y")
    wide = estimator(model=lambda _: nn.Linear(1, 1).double())
    wide.load(trained.save(tmp_path / "m"))
    assert predictions(wide.predict(TABLE)).dtype == np.float64
    ids = estimator(model=Dtype)
    ids.fit(TABLE, feature_cols="item", label_cols="y")
    asked = estimator(model=Dtype, dtypes={"item": torch.float32})
    asked.load(ids.save(tmp_path / "ids"))
    assert not predictions(asked.predict(TABLE)).any()


def test_transform_applies_it_and_knows_the_type_without_rows(spark):
    est = shop()
    est.fit(TABLE, **COLUMNS)
    df = spark.createDataFrame(TABLE.fillna(0).astype(float))
    full, empty = est.transform(df), est.transform(df.where("a < 0"))
    assert empty.schema == full.schema
    expected = est.predict(TABLE).concat_to_pdf()["prediction"]
    got = [row.prediction.logits for row in full.union(empty).collect()]
    np.testing.assert_allclose(got, [each["logits"] for each in expected], atol=1e-6)
    assert est.predict(df.where("a < 0")).to_spark_df().schema == full.schema


def hashed_ids(columns):
    hashed_ids.got = columns["id"]
    return torch.tensor(np.nan_to_num(np.asarray(columns["id"]) % 50).astype(int))


def of_ids(ids, **options):
    est = estimator(model=nn.Embedding(50, 1), preprocess=hashed_ids, **options)
    est.fit(pd.DataFrame({"id": ids, "y": 1.0}), feature_cols="id", label_cols="y")
    return est


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["int32", "uint32", "Int32", "float32", "float64"])
@pytest.mark.parametrize("policy", ["skip", 7])
def test_preprocess_gets_numbers_in_the_dtype_of_training(kind, policy):
    est = of_ids([1, 2], handle_invalid={"id": policy})
    ids = [199_999, 5] + [None] * (kind not in ("int32", "uint32"))
    est.predict(pd.DataFrame({"id": pd.Series(ids, dtype=kind)}))
    assert hashed_ids.got.dtype == np.int64
    assert hashed_ids.got.tolist() == [199_999, 5] + [7] * (policy == 7 and None in ids)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ("int64", np.array([0.5])),
        ("int64", np.array([2**25], "float32")),
        ("int64", np.array([np.nan, 1])),
        ("int64", np.array([2**63], "uint64")),
        ("int32", np.array([2**31])),
        ("uint8", np.array([-1], "int8")),
        ("float32", np.array([2**24 + 1])),
        ("float32", np.array([1e290])),
    ],
)
def test_numbers_that_do_not_fit_it_reach_preprocess_as_they_are_with_a_warning(trained, given):
    est = of_ids(np.array([1, 2], trained), handle_invalid="keep")
    with pytest.warns(UserWarning, match=f"'id' was {trained} in training"):
        est.predict(pd.DataFrame({"id": given}))
    np.testing.assert_array_equal(hashed_ids.got, given, strict=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_shard_of_nulls_leaves_the_dtype_for_preprocess_as_it_was():
    pieces = [pd.DataFrame({"id": ids}) for ids in ([None], [5])]
    of_ids([1, 2], handle_invalid={"id": 7}).predict(LocalXShards(pieces))
    np.testing.assert_array_equal(hashed_ids.got, np.array([5]), strict=True)


def test_one_call_settles_it_again_only_for_batches_of_another_type(monkeypatch):
    est = of_ids([1, 2])
    settled = []
    settle = Binding.settle

    def counted(binding, *arguments):
        settled.append(str(binding.table_stats.columns["id"].dtype))
        return settle(binding, *arguments)

    monkeypatch.setattr(Binding, "settle", counted)
    # The first floats fit the integers of training, which says nothing of the next ones.
    shards = [pd.DataFrame({"id": [each]}) for each in (1, 2, 3, 4.0, 5.5, 6.5)]
    with pytest.warns(UserWarning, match="'id' was int64 in training"):
        est.predict(LocalXShards(shards))
    assert settled == ["int64", "float64", "float64"]
    assert hashed_ids.got.tolist() == [6.5]


def test_transform_takes_the_type_of_evaluation_mode_and_an_export_reads_no_rows(spark, tmp_path):
    class Decides(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return scores if self.training else scores.argmax(1)

    est = estimator(model=Decides(2, 3), loss=nn.CrossEntropyLoss())
    est.fit(TABLE, feature_cols=["a", "item"], label_cols="y")
    df = spark.createDataFrame(TABLE[["a", "item"]])
    assert est.transform(df).dtypes[-1] == ("prediction", "bigint")
    model = orca.load_model(est.export(tmp_path))
    unreadable = df.where("assert_true(a < 0) is null")
    assert model.transform(unreadable).dtypes[-1] == ("prediction", "bigint")
    found = [row.prediction for row in model.transform(df).collect()]
    assert found == model.predict(TABLE)["prediction"].tolist()
    assert [row.prediction for row in model.transform(df, ["item", "a"]).collect()] == found
