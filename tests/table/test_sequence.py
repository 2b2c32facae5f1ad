"""The Sequence kind: arrays of structs, from raw rows to a served model."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.sql import Row

import orca
from orca.errors import DataError
from orca.learn.pytorch import Estimator
from orca.table import (
    Categorical,
    Hashed,
    Numeric,
    Sequence,
    TableEncoder,
    TableEnsemble,
    TableInput,
    TableNet,
    Text,
)
from tests.table.tables import learnt, stacked, table_estimator

START = datetime.datetime(2026, 1, 1)


def visitors(rows=300, seed=0, pages=("home", "cart", "help")):
    """Return histories whose label says if the newest event is in the cart."""
    random = np.random.default_rng(seed)
    histories = []
    for size in random.integers(0, 21, rows):
        ages = np.sort(random.uniform(0, 90, size))[::-1].tolist()
        histories.append(
            [
                {"page": str(random.choice(pages)), "spend": random.normal(9, 3), "age": age}
                for age in ages
            ]
        )
    buys = [bool(each) and each[-1]["page"] == "cart" for each in histories]
    return pd.DataFrame({"history": histories, "buys": buys})


def encoded(encoder, rows):
    made = encoder.transform(rows)
    return {name: stacked(made[name]) for name in ("history", "history_ids") if name in made}


def test_spark_rows_are_events(tmp_path):
    rows = visitors(40)
    as_rows = rows.assign(history=[[Row(**event) for event in each] for each in rows.history])
    estimator = Estimator.from_table("classification", backend="local", seed=0)
    estimator.fit(as_rows, epochs=1, label_cols="buys")
    wanted = encoded(TableEncoder().fit(rows[["history"]]), rows[["history"]])
    np.testing.assert_equal(encoded(estimator.encoder, as_rows[["history"]]), wanted)
    model = orca.load_model(estimator.export(tmp_path / "model"))
    served = model.predict({"history": as_rows.history[0]})
    np.testing.assert_equal(served, model.predict({"history": rows.history[0]}))


@pytest.mark.filterwarnings("error")
def test_a_field_like_an_id_gives_a_warning():
    rows = pd.DataFrame({"history": [[{"order": each, "age": each}] for each in range(200)]})
    with pytest.warns(Warning, match=r"'history\.order' has a different whole number"):
        TableEncoder().fit(rows)
    TableEncoder({"history": Sequence(columns={"order": Numeric()})}).fit(rows)


def test_the_last_events_are_encoded_as_the_rows_of_a_table():
    rows = visitors()[["history"]]
    encoder = TableEncoder({"history": Sequence(5)}).fit(rows)
    made = encoded(pickle.loads(pickle.dumps(encoder)), rows)

    kept = [each[::-1][:5] for each in rows.history]
    flat = pd.DataFrame([event for each in kept for event in each])[["age", "page", "spend"]]
    wanted = TableEncoder().fit(flat).transform(flat)
    present = np.arange(5) < np.array([len(each) for each in kept])[:, None]
    assert (made["history"][..., -1] == present).all()
    assert not made["history"][~present].any()
    assert (made["history"][present][:, :4] == stacked(wanted["numbers"])).all()
    assert (made["history_ids"][present] == stacked(wanted["categories"])).all()
    gaps = flat.age.groupby(present.nonzero()[0]).diff(-1).abs().fillna(0)
    times = np.column_stack([flat.age, gaps]) / flat.age.quantile(0.75)
    np.testing.assert_allclose(made["history"][present][:, 4:6], times, rtol=1e-5)
    described = encoder.describe().set_index("column")
    assert described.loc["history.spend", "median"] == pytest.approx(flat.spend.median())


def test_nulls_and_the_order_of_fields():
    histories = [[{"a": 1, "b": "x"}, None, {"a": None, "b": "x"}], None, [], [{"a": 3, "b": None}]]
    table = pa.table({"history": histories})
    encoder = TableEncoder(min_count=1).fit(pa.Table.from_batches(table.to_batches(1)))
    made = encoder.transform(table).to_pydict()
    assert np.array(made["history"])[..., 1:].tolist() == [
        [[1, 1], [0, 1], [0, 0]],
        [[0, 0]] * 3,
        [[0, 0]] * 3,
        [[0, 1], [0, 0], [0, 0]],
    ]
    assert made["history_ids"][0] == [[2], [2], [0]]
    other = pa.list_(pa.struct({"b": pa.string(), "extra": pa.int8(), "a": pa.float64()}))
    reordered = pa.table({"history": pa.array(histories, other)})
    assert encoder.transform(reordered).to_pydict() == made
    assert encoder.transform(table.slice(3)).to_pydict()["history"] == made["history"][3:]
    with pytest.raises(DataError, match=r"lack the field 'history\.b'"):
        encoder.transform(pa.table({"history": [[{"a": 1}]]}))


def test_what_a_sequence_refuses():
    with pytest.raises(TypeError, match="field 'note' of a Sequence cannot be Text"):
        Sequence(columns={"note": Text()})
    with pytest.raises(DataError, match=r"field 'history\.tags' is of type list"):
        TableEncoder().fit(pa.table({"history": [[{"tags": ["a"]}]]}))
    with pytest.raises(DataError, match="names the field 'pag'"):
        TableEncoder({"history": Sequence(columns={"pag": Categorical()})}).fit(visitors(9))
    with pytest.raises(DataError, match=r"'history_ids'.*Rename"):
        TableEncoder().fit(visitors(9).assign(history_ids=1))


def test_the_layer_pools_each_row_by_itself():
    rows = visitors(40)[["history"]]
    encoder = TableEncoder().fit(rows)
    layer = TableInput(encoder)
    made = {name: torch.tensor(each) for name, each in encoded(encoder, rows).items()}

    def pooled(part):
        none = torch.zeros(40, 0)[part]
        return layer(none, none.long(), **{name: each[part] for name, each in made.items()})

    together = pooled(slice(None))
    assert together.shape == (40, layer.out_features)
    torch.testing.assert_close(torch.cat([pooled([row]) for row in range(40)]), together)
    counts = (2 * together[:, 123]).exp() - 0.1  # The scale at which all events weigh the same.
    np.testing.assert_allclose(counts.detach(), rows.history.map(len), atol=1e-4)


@pytest.fixture(scope="module")
def trained():
    config = {"members": 2, "width": 16}
    with Estimator.from_table("classification", config=config, backend="local", seed=0) as est:
        est.fit(visitors(), epochs=8, label_cols="buys")
        yield est


def test_an_ensemble_learns_from_history_and_is_served(trained, tmp_path):
    later = visitors(100, seed=1)
    predicted = trained.predict(later).concat_to_pdf()
    assert (predicted.predicted_label == later.buys).mean() > 0.95
    model = orca.load_model(trained.export(tmp_path))
    served = model.predict(later[["history"]].to_dict("records"))
    np.testing.assert_allclose(
        stacked(served["probability"]), stacked(predicted.probability), atol=1e-5
    )

    whole = [{"age": 3, "spend": None, "page": "cart"}]
    unseen = [None, {"age": 3.0, "spend": 9.0, "page": "new"}]
    served = model.predict([{"history": each} for each in (whole, unseen, [], None)])
    in_cart, new, empty, null = stacked(served["probability"])[:, 1]
    assert in_cart > 0.9
    assert 0.01 < new < 0.9  # It might be any page.
    assert empty == pytest.approx(null)
    assert empty < 0.1
    with_null = model.predict(pa.table({"history": [unseen]}))["probability"][0]
    np.testing.assert_allclose(with_null, served["probability"][1], atol=1e-6)
    assert not model.predict([{"history": []}])["predicted_label"][0]
    with pytest.raises(DataError, match=r"lacks the field 'history\.spend'"):
        model.predict([{"history": [{"age": 3, "page": "cart"}]}])
    with pytest.raises(DataError, match=r"'history\.age' must hold numbers"):
        model.predict([{"history": [{"age": "old", "spend": 1, "page": "cart"}]}])


def test_it_is_described_and_reported(trained):
    described = trained.describe().set_index("name")
    assert described.loc["history", "shape"] == (20, 7)
    assert described.loc["history_ids", "columns"] == ["history"]
    report = trained.report(visitors(100, seed=1))
    assert report.importance.select_dtypes("number").iloc[0, 0] > 0.1


def test_onnx_gives_the_same(trained, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    rows = visitors(7, seed=2)
    session = runtime.InferenceSession(str(trained.export(tmp_path / "m.onnx", format="onnx")))
    inputs = orca.load_model(trained.export(tmp_path / "own")).encode(rows)
    (found,) = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    wanted = stacked(trained.predict(rows).concat_to_pdf().prediction)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_times_as_text_a_checkpoint_and_a_later_fit(tmp_path):
    def table(plan):
        days = [START + datetime.timedelta(day) for day in range(60)]
        histories = [[{"at": at, "shop": at.day}] * (at.day % 3) for at in days]
        return pd.DataFrame({"history": histories, "plan": plan, "y": [True, False] * 30})

    encoder = TableEncoder({"history": Sequence(columns={"shop": Hashed(8)})})
    first = table_estimator(encoder=encoder)
    first.fit(table("free"), label_cols="y")
    est = table_estimator(encoder=encoder)
    est.load(first.save(tmp_path / "checkpoint"))
    est.fit(table("pro"), label_cols="y")
    assert list(est.encoder.vocabulary("plan")) == ["free", "pro"]
    model = orca.load_model(est.export(tmp_path / "export"))
    rows = [{"plan": "pro", "history": [{"at": at, "shop": 1}]} for at in (START, "2026-01-01")]
    as_time, as_text = model.predict(rows)["probability"]
    np.testing.assert_allclose(as_time, as_text, atol=1e-6)


def test_a_history_that_is_newest_first_is_refused():
    encoder = TableEncoder().fit(visitors()[["history"]])
    events = [{"page": "home", "spend": 1.0, "age": age} for age in (7.0, 7.0, None, 2.0, 0.5)]
    assert encoded(encoder, pd.DataFrame({"history": [events, events]}))["history"].any()
    with pytest.raises(DataError, match=r"oldest event first.* the age 7 comes before 9"):
        encoder.transform(pd.DataFrame({"history": [events, [events[0], events[0] | {"age": 9}]]}))


def own_model(config):
    first = TableInput(config["encoder"])
    return torch.nn.Sequential(first, torch.nn.Linear(first.out_features, 2))


@pytest.mark.filterwarnings("ignore:Most values")
@pytest.mark.parametrize(
    "model", [TableNet, own_model, pytest.param(TableEnsemble, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("from_export", [False, True])
def test_a_later_fit_learns_the_new_values_of_a_field(model, from_export, tmp_path):
    est = table_estimator(model=model, config={"members": 2} if model is TableEnsemble else {})
    est.fit(visitors(), label_cols="buys")
    known = est.encoder.vocabulary("history.page")
    if from_export:
        est = Estimator.from_trained(est.export(tmp_path / "first"), backend="local", seed=0)
    # Of two new pages, the one acts as the cart does. One id for both could not show that.
    later = visitors(600, 1, ("home", "cart", "help", "offer", "jobs"))
    later["buys"] = [bool(each) and each[-1]["page"] in ("cart", "offer") for each in later.history]
    later["history"] = [[event | {"tags": ["new"]} for event in each] for each in later.history]
    est.fit(later, epochs=12, batch_size=32)

    grown = est.encoder.vocabulary("history.page")
    assert grown.items() > known.items()
    assert grown.keys() - known.keys() == {"offer", "jobs"}
    served = orca.load_model(est.export(tmp_path / "second"))
    probes = [{"history": [{"page": each, "spend": 9.0, "age": 5.0}]} for each in ("offer", "jobs")]
    assert served.predict(probes)["predicted_label"].tolist() == [True, False]


def test_a_later_fit_names_a_field_that_has_another_type():
    est = table_estimator()
    est.fit(visitors(), label_cols="buys")
    later = visitors()
    later["history"] = [[event | {"page": 7} for event in each] for each in later.history]
    with pytest.raises(DataError, match=r"'history\.page' held text"):
        est.fit(later)


def test_a_fixed_encoder_warns_of_the_new_values_of_a_field():
    est = table_estimator(encoder=TableEncoder(grow=False))
    est.fit(visitors(), label_cols="buys")
    with pytest.warns(match=r"'history\.page', .* new and frequent, such as 'offer'"):
        est.fit(visitors(pages=("home", "cart", "offer")))


def test_spark_and_pandas_agree(spark):
    rows = visitors(60)
    types = "history array<struct<spend: double, page: string, age: double>>, buys boolean"
    df = spark.createDataFrame(rows.to_dict("records"), types).coalesce(2)
    est = table_estimator()
    est.fit(df, label_cols="buys")
    local = TableEncoder().fit(rows, label_cols="buys")
    assert learnt(est.encoder)["columns"] == learnt(local)["columns"]
    ids = [row.history_ids for row in local.transform(df).collect()]
    assert ids == encoded(local, rows)["history_ids"].tolist()
    found = [row.probability for row in est.transform(df).collect()]
    wanted = stacked(est.predict(rows).concat_to_pdf().probability)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_mlflow_takes_histories(trained, tmp_path):
    pyfunc = pytest.importorskip("mlflow.pyfunc")
    from orca.mlflow import save_model

    save_model(trained, str(tmp_path / "model"), pip_requirements=[])
    rows = visitors(30, seed=3)[["history"]]
    found = pyfunc.load_model(str(tmp_path / "model")).predict(rows)
    wanted = trained.predict(rows).concat_to_pdf()
    np.testing.assert_allclose(stacked(found.probability), stacked(wanted.probability), atol=1e-5)
