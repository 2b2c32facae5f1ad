"""An encoder inside an estimator."""

from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn
from torch.nn import functional

from orca._arrow.encoding.encoding import Encoding
from orca.data._local import LocalXShards
from orca.errors import CheckpointError, DataError
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import ModelCheckpoint
from orca.table import Categorical, Hashed, Passthrough, TableEncoder, TableInput, TableNet
from tests.support import ROOT, assert_same_weights, sgd, train_plainly
from tests.table.tables import (
    SMALL,
    Plain,
    Shows,
    as_frame,
    customers,
    learnt,
    stacked,
    table_estimator,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RAW, LABEL = customers(), {"label_cols": "churned"}


def test_a_raw_table_trains_as_its_encoded_rows_do_in_plain_pytorch(workers):
    mine = TableEncoder(train_unseen=False)
    with table_estimator(workers, model=Plain, optimizer=sgd, encoder=mine) as est:
        est.fit(RAW, 1, 60 // workers, shuffle=False, **LABEL)
        found = as_frame(est.predict(RAW.drop(columns="churned").iloc[:, ::-1]))
    encoder = TableEncoder(train_unseen=False).fit(RAW, ["age", "plan", "joined", "tags"])
    assert learnt(est.encoder) == learnt(encoder) and "not fitted" in repr(mine)
    rows = encoder.transform(RAW)
    numbers, ids = torch.tensor(stacked(rows.numbers)), torch.tensor(stacked(rows.categories))

    class ByRow(nn.Sequential):
        def forward(self, rows):
            return self[0](numbers[rows], ids[rows])

    torch.manual_seed(0)
    model = ByRow(Plain({"encoder": encoder, "classes": "ab"}))
    steps = [(i, (RAW.churned.values[i] == "yes") * 1) for i in np.split(np.arange(300), 5)]
    expected = train_plainly(model, steps, functional.cross_entropy)[0][0]
    assert_same_weights(est.get_model(), expected)
    np.testing.assert_allclose(
        stacked(found.prediction), expected(numbers, ids).detach(), atol=1e-5
    )


def test_the_encoder_is_the_same_however_the_rows_lie(tmp_path):
    random = np.random.default_rng(0)
    ids = [f"{each:040}" for each in random.zipf(1.1, 150_000)]
    frame = pd.DataFrame({"id": ids, "x": random.normal(size=len(ids)), "y": 1.0})
    kinds, shuffled = {"id": Categorical(min_count=2, max_categories=999)}, frame.sample(frac=1)
    expected = TableEncoder(kinds).fit(frame, label_cols="y")
    counted = sorted(frame.id.value_counts().items(), key=lambda pair: (-pair[1], pair[0]))
    assert list(expected.vocabulary("id")) == [value for value, _ in counted[:999]]
    pyarrow.parquet.write_table(pa.table(dict(shuffled.items())), tmp_path / "a", 20_000)
    shards = LocalXShards([shuffled[:9], shuffled[9:]])
    for workers, data in (2, shards), (3, pyarrow.dataset.dataset(tmp_path / "a")):
        options = {"encoder": TableEncoder(kinds), "task": "regression", "worker_memory": "1m"}
        with table_estimator(workers, **options) as est:
            est.fit(data, label_cols="y", max_steps=1)
        assert learnt(est.encoder) == learnt(expected)


def test_only_training_rows_count_and_each_is_encoded_once():
    frame = RAW.assign(id=[f"id{n}" for n in range(len(RAW))])
    est = table_estimator(encoder=TableEncoder({"id": Categorical(min_count=1)}))
    spy = mock.patch.object(Encoding, "apply", autospec=True, side_effect=Encoding.apply)
    with spy as apply, pytest.warns(UserWarning, match="Most values of column 'id' are unseen"):
        entry = est.fit(frame, 3, validation_data=0.3, **LABEL)[0]
    assert sum(call.args[1].num_rows for call in apply.call_args_list) == len(frame)
    assert len(est.encoder.vocabulary("id")) == entry["num_samples"] < len(frame)
    first = est.encoder
    est.fit(frame.assign(age=frame.age + 50))
    assert est.encoder.describe()["median"].equals(first.describe()["median"])
    assert first.vocabulary("id").items() < est.encoder.vocabulary("id").items()
    assert len(est.encoder.vocabulary("id")) == len(frame)
    fitted = learnt(est.encoder)
    est.encoder.fit(RAW.assign(id="x"))
    assert learnt(est.encoder) == fitted
    with pytest.raises(DataError, match="feature_cols differs in 'id', 'joined', 'tags'"):
        est.predict(frame, feature_cols=["age", "plan"])
    with pytest.raises(DataError, match="'age' held numbers"):
        est.evaluate(frame.assign(age="old"))


def test_the_model_and_preprocess_get_the_same_names():
    frame = RAW.assign(**{"my vector": [[1, 2]] * len(RAW), "note": "hello", "w": 1.0})
    (est := table_estimator(model=Shows)).fit(frame.drop(columns="note"), weight_col="w", **LABEL)
    rows, shown = est.encoder.transform(frame), as_frame(est.predict(frame)).prediction
    for name in "numbers", "categories", "tags", "my vector":
        np.testing.assert_array_equal([each[name] for each in shown], stacked(rows[name]))
    described = est.describe().set_index("name")
    assert described["columns"]["numbers"] == ["age", "joined"]
    assert described.passed["my vector"] == "to the model, by keyword"

    def preprocess(columns):
        assert list(columns) == ["numbers", "categories", "tags", "note"]
        assert columns["tags"].shape[1:] == (3,) and columns["note"][0] == "hello"
        return columns["numbers"]

    options = {"encoder": TableEncoder({"note": Passthrough()}), "model": nn.Linear(4, 2)}
    features = ["age", "joined", "plan", "tags", "note"]
    table_estimator(preprocess=preprocess, **options).fit(frame, feature_cols=features, **LABEL)
    with pytest.raises(DataError, match=r"called as forward\(numbers, categories, tags=...\)"):
        table_estimator(model=nn.Linear(4, 2)).fit(RAW, **LABEL)


def test_skipping_leaves_the_encoders_nulls_alone_unless_it_names_them():
    frame = RAW.assign(churned=[None, *RAW.churned[1:]])
    with pytest.warns(UserWarning, match="Skipped 1 of 300"):
        (est := table_estimator(handle_invalid="skip")).fit(frame, **LABEL)
    assert as_frame(est.predict(frame)).predicted_label.notna().all()
    with pytest.warns(UserWarning, match=f"Skipped {RAW.age.isna().sum()} of 300"):
        (est := table_estimator(handle_invalid={"age": "skip", "plan": "?"})).fit(RAW, **LABEL)
    assert "?" in est.encoder.vocabulary("plan")
    for rows in RAW, RAW[RAW.age.isna()]:
        assert as_frame(est.predict(rows)).predicted_label.isna().equals(rows.age.isna())


def test_a_checkpoint_holds_the_encoder_and_resumes_to_the_same_bits(workers, tmp_path):
    arguments = {"epochs": 2, "batch_size": 40, "validation_data": 0.2, **LABEL}
    each_step = [ModelCheckpoint(tmp_path / "{iter}", by_epoch=False)]
    with table_estimator(workers, seed=None) as whole:
        history = whole.fit(RAW, callbacks=each_step, **arguments)
    (tmp_path / "run").mkdir()
    assert torch.load(tmp_path / "iter=2.ckpt", weights_only=True)["encoder"]["version"] == 2
    (tmp_path / "iter=2.ckpt").rename(tmp_path / "run" / "checkpoint-000001.ckpt")
    with table_estimator(workers, seed=None, model_dir=tmp_path / "run") as resumed:
        assert resumed.fit(RAW, resume=True, **arguments) == history
    assert_same_weights(resumed.get_model(), whole.get_model(), tolerance=0)
    with pytest.raises(CheckpointError, match=r"an encoder, and this estimator has.*no encoder"):
        table_estimator(encoder=None).load(tmp_path / "iter=1.ckpt")


def test_bare_weights_need_their_own_encoder(tmp_path):
    (est := table_estimator(task="regression")).fit(RAW.dropna(), label_cols="age")
    torch.save(est.get_model().state_dict(), tmp_path / "bare")
    (other := table_estimator(task="regression", encoder=est.encoder)).load(tmp_path / "bare")
    assert other.evaluate(RAW.dropna(), label_cols="age") == est.evaluate(RAW.dropna())
    with pytest.warns(UserWarning, match="holds weights alone, and the encoder is not fitted"):
        table_estimator().load(tmp_path / "bare")
    with pytest.raises(DataError, match="'churned' is of type string"):
        table_estimator(task="regression").fit(RAW, **LABEL)


def test_a_stored_encoder_of_version_1_scores_as_it_did():
    (est := table_estimator()).load(ROOT / "tests/formats/encoder-v1.ckpt")
    rows = pyarrow.parquet.read_table(ROOT / "tests/formats/encoder-v1.parquet").to_pandas()
    found = as_frame(est.predict(rows.drop(columns="probability")))
    np.testing.assert_allclose(stacked(found.probability), stacked(rows.probability), atol=1e-5)


def test_tablenet_learns_and_scores_what_it_has_not_seen_between_what_it_has():
    frame = customers(3000).dropna(subset="plan")[["plan", "age", "churned"]]
    est = table_estimator(metrics=[AUC()])
    est.fit(frame, 4, 64, **LABEL)
    new = pd.DataFrame({"plan": ["pro", "new", None, "free"], "age": 40.0})
    pro, unseen, null, free = stacked(as_frame(est.predict(new)).probability)[:, 1]
    assert pro + 0.1 < unseen == null < free - 0.1
    rows = customers(500, seed=1)
    chance = stacked(as_frame(est.predict(rows)).probability)[:, 1]
    assert est.evaluate(rows)["AUC"] == pytest.approx(roc_auc_score(rows.churned, chance), 1e-4)
    # The rule that made the labels, on what is left to see of the rows.
    rule = (rows.plan == "free") * 3 + rows.plan.isna() * 1.5 - rows.age.fillna(40) / 5
    assert roc_auc_score(rows.churned, chance) > roc_auc_score(rows.churned, rule) - 0.01


@pytest.mark.variants
@pytest.mark.parametrize("unit", [1e-7, 1, 1e11])
def test_tablenet_regresses_in_the_labels_own_units(unit):
    frame = customers(1000).dropna(subset="age").drop(columns=["churned", "joined"])
    labels = {"a": (500 + frame.age) * unit, "b": (frame.plan == "pro") * unit / 1000}
    est = table_estimator(
        task="regression", encoder=TableEncoder().fit(frame.assign(c=1, d=2), None, ["c", "d"])
    )
    est.get_model()  # It is built for other labels, whose scale must not stay.
    est.fit(frame.assign(**labels), 5, label_cols=["a", "b"])
    found = stacked(as_frame(est.predict(frame)).prediction)
    assert min(r2_score(pd.DataFrame(labels), found, multioutput="raw_values")) > 0.85


def test_tablenet_keeps_the_digits_of_labels_far_from_zero():
    frame = RAW[["age"]].dropna().assign(y=1.7e9 + RAW.age)
    est = table_estimator(task="regression", dtypes={"y": torch.float64})
    est.fit(frame, 10, label_cols="y")
    assert r2_score(frame.y, as_frame(est.predict(frame)).prediction) > 0.9


def test_tableinput_begins_a_sequential_and_takes_every_kind():
    def model(config):
        return nn.Sequential(
            first := TableInput(config["encoder"]), nn.Linear(first.out_features, 2)
        )

    frame = RAW.assign(vector=[[1, 2]] * len(RAW), city="Oslo", flag=RAW.age > 40)
    est = table_estimator(model=model, encoder=TableEncoder({"city": Hashed(9)}))
    first, *_, last = est.fit(frame, 5, **LABEL)
    assert last["train_loss"] < first["train_loss"]
    for columns in ["age"], ["plan"], ["tags"], ["vector"]:
        assert table_estimator().fit(frame, feature_cols=columns, max_steps=1, **LABEL)
    with pytest.raises(ValueError, match="TableNet needs an encoder"):
        Estimator.from_torch(model=TableNet, config=SMALL).get_model()


@pytest.mark.parametrize(
    "setting", [{"handle_invalid": {"agee": "skip"}}, {"dtypes": {"agee": torch.float64}}]
)
def test_a_misspelt_key_is_refused_where_only_the_workers_see_the_columns(setting):
    est = table_estimator(**setting)
    with pytest.raises(DataError, match=r"names 'agee', which is not among .* 'age'"):
        est.fit(LocalXShards([RAW]), **LABEL)
    assert est.history == []
