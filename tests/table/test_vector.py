"""Arrays of numbers, scaled place by place. The reference is scikit-learn's RobustScaler."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from pyspark.ml.linalg import Vectors
from scipy.stats import ks_2samp
from sklearn.metrics import r2_score
from sklearn.preprocessing import RobustScaler

import orca
from orca._arrow import arrays
from orca._arrow.encoding import in_tasks
from orca._arrow.encoding.encoding import Encoding
from orca._serving import predictor
from orca.errors import DataError
from orca.table import Passthrough, TableEncoder, TableNet, Vector
from orca.table._encoder import encoding_of
from tests.support import ROOT
from tests.table.tables import Shows, as_frame, learnt, stacked, table_estimator

RANDOM = np.random.default_rng(0)
SALES = RANDOM.normal(50_000, 10_000, (600, 4))
ROWS = pd.DataFrame({"v": list(SALES), "y": SALES @ [0.1, 0.2, 0.3, 0.4]})


def reference(matrix):
    finite = np.where(np.isfinite(matrix), matrix, np.nan)
    standard = RobustScaler().fit_transform(finite)
    return np.nan_to_num(standard / np.sqrt(1 + standard**2 / 9))


def fitted(column):
    return TableEncoder({"v": Vector()}).fit(pa.table({"v": column}))


def encoded(encoder, column):
    return encoder.transform(pa.table({"v": column})).to_pydict()


def regressor(**options):
    return table_estimator(task="regression", **options)


def kind_of(est):
    return est.encoder.describe().set_index("column").loc["v", "kind"]


@pytest.mark.parametrize(
    "matrix",
    [
        SALES,
        SALES.astype(np.float32),
        SALES.astype(np.int64),
        SALES[:, :1],
        RANDOM.integers(0, 256, (50, 3, 4, 2)).astype(np.uint8),
        np.arange(120).reshape(40, 3) % 2 == 0,
        RANDOM.normal(size=(30, 1100)),
    ],
)
def test_each_place_is_scaled_by_itself(matrix):
    column = arrays.from_numpy(matrix)
    flat = matrix.reshape(len(matrix), -1).astype(np.float64)
    encoder = pickle.loads(pickle.dumps(fitted(column)))
    found = encoded(encoder, column)
    np.testing.assert_allclose(found["v"], reference(flat), atol=1e-6)
    assert found["numbers"][0] == found["categories"][0] == []
    described = encoder.describe().iloc[0]
    assert (described["kind"], described["places"]) == ("Vector", flat.shape[1])
    assert (described["min"], described["max"]) == (flat.min(), flat.max())


def test_gaps_are_zero_and_have_flags_and_a_constant_place_is_zero():
    rows = [[1, 10, 7], [2, None, 7], None, [4, np.inf, 7], [9, 30, 7], [np.nan] * 3]
    encoder = fitted(pa.array(rows, pa.list_(pa.float64())))
    found = encoded(encoder, rows)
    matrix = np.array([row or [None] * 3 for row in rows], float)
    np.testing.assert_allclose(found["v"], reference(matrix), atol=1e-6)
    assert found["categories"] == [[1, 1], [1, 0], [0, 0], [1, 0], [1, 1], [0, 0]]
    assert encoder.cardinalities == [2, 2]
    assert encoder.describe()["nulls"][0] == 2
    assert encoded(encoder, [[None, 20, 1e308]])["v"] == [[0, 0, 0]]
    assert encoded(encoder, [None]) == {"numbers": [[]], "categories": [[0, 0]], "v": [[0, 0, 0]]}


def test_a_model_learns_from_the_gaps():
    matrix = SALES.copy()
    matrix[::2, 1] = np.nan
    rows = pd.DataFrame({"v": list(matrix), "y": np.isnan(matrix[:, 1])})
    est = table_estimator()
    est.fit(rows, epochs=4, label_cols="y")
    assert as_frame(est.predict(rows))["predicted_label"].tolist() == rows.y.tolist()


def test_the_statistics_of_long_arrays_do_not_depend_on_order_or_pieces(monkeypatch):
    matrix = RANDOM.lognormal(size=(4000, 300))  # More values than a place has buckets.
    matrix[:1000] = np.nan
    whole = fitted(arrays.from_numpy(matrix))
    monkeypatch.setattr(in_tasks, "MEMORY", 1)
    pieces = np.split(matrix[::-1], [7, 1500, 3000])
    assert learnt(fitted(pa.chunked_array(map(arrays.from_numpy, pieces)))) == learnt(whole)
    found = encoded(whole, arrays.from_numpy(matrix[-50:]))["v"]
    np.testing.assert_allclose(found, reference(matrix)[-50:], atol=2e-3)


def test_sparse_vectors_are_fitted_as_their_dense_form_is():
    matrix = RANDOM.poisson(0.4, (200, 5)) * np.array([1.0, -1, 1, 100, 0])
    matrix[3, 2] = matrix[4] = np.nan
    cells = [Vectors.sparse(5, np.flatnonzero(row), row[row != 0]) for row in matrix]
    sparse = pd.DataFrame({"v": [*cells, None, Vectors.dense(matrix[0])]})
    dense = pd.DataFrame({"v": [*matrix, None, matrix[0]]})
    found, wanted = (
        TableEncoder({"v": Vector()}).fit(each).transform(each) for each in (sparse, dense)
    )
    for name in "v", "categories":
        np.testing.assert_array_equal(stacked(found[name]), stacked(wanted[name]))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([[[1, 2], [3, 4, 5]]], r"different lengths, 2 and 3.*CategoryList\(3\)"),
        ([[[1.0, 2.0]], [[3.0]]], "different lengths, 1 and 2.*Fill them up"),
        ([[[1.0]], pa.array([[]], pa.list_(pa.float64()))], "different lengths, 0 and 1"),
        ([[[[1, 2]], [[1, 2, 3]]]], "different lengths, 1x2 and 1x3.*Fill them up"),
        ([[[0.5] * 4097]], r"at most 4,096.*Passthrough\(\)"),
        ([[["a"]]], "takes arrays of numbers or arrays of booleans"),
        ([[1.0]], "takes arrays of numbers"),
    ],
)
def test_what_is_no_vector_is_refused(pieces, message, monkeypatch):
    monkeypatch.setattr(in_tasks, "MEMORY", 1)
    with pytest.raises(DataError, match=f"Column 'v' .*{message}"):
        fitted(pa.chunked_array(pieces))


@pytest.mark.parametrize(
    ("column", "message"),
    [([[1.0]], r"shape \(2,\)"), ([[]], r"shape \(2,\)"), ([1.0], "now holds numbers")],
)
def test_later_rows_must_have_the_fitted_shape(column, message):
    with pytest.raises(DataError, match=message):
        encoded(fitted([[1.0, 2.0]]), column)


def test_a_column_without_values_is_ignored():
    with pytest.warns(UserWarning, match="'v' has no value"):
        encoder = fitted(pa.array([None, [None]], pa.list_(pa.float64())))
    assert encoded(encoder, [[1.0, 2.0]]) == {"numbers": [[]], "categories": [[]]}


@pytest.mark.parametrize("width", [4, 100])
def test_tablenet_scales_arrays_by_default_and_a_later_fit_keeps_the_scale(width):
    noise = np.random.default_rng(1).normal(0, 3000, (600, width))
    rows = ROWS.assign(v=list(np.tile(SALES, width // 4) + noise * (width > 4)))
    est = regressor()
    est.fit(rows[:500], epochs=4, label_cols="y")
    assert kind_of(est) == "Vector"
    assert r2_score(rows.y[500:], stacked(as_frame(est.predict(rows[500:])).prediction)) > 0.9
    assert est.encoder.fit(rows, label_cols="y").describe().kind.tolist() == ["Vector"]
    before = learnt(est.encoder)["columns"]
    est.fit(rows.assign(v=rows.v * 2))
    assert learnt(est.encoder)["columns"] == before
    with pytest.raises(DataError, match="Give them the same shape"):
        est.fit(rows.assign(v=list(SALES[:, :3])))


def test_tablenet_refuses_ids_of_varying_length_and_passes_long_arrays_through():
    with pytest.raises(DataError, match=r"CategoryList\(3\)"):
        regressor().fit(ROWS[:2].assign(v=[[7], [8, 9, 7]]), label_cols="y")
    est = regressor()
    with pytest.warns(UserWarning, match=r"as large as 255.*too long for Vector\(\)"):
        est.fit(ROWS[:2].assign(v=[np.full((65, 64), 255, np.uint8)] * 2), label_cols="y")
    assert kind_of(est) == "Passthrough"


def test_a_users_model_gets_arrays_as_they_are_unless_it_names_the_kind():
    rows = ROWS.assign(y=ROWS.y > 50_000)
    for kinds, wanted in ({}, SALES), ({"v": Vector()}, reference(SALES)):
        est = table_estimator(model=Shows, encoder=TableEncoder(kinds))
        est.fit(rows, label_cols="y")
        given = [each["v"] for each in as_frame(est.predict(rows)).prediction]
        np.testing.assert_allclose(given, wanted, rtol=1e-6, atol=1e-6)


def test_tableinput_warns_of_large_values_that_nobody_chose_to_pass_through():
    by_itself = TableEncoder().fit(ROWS, label_cols="y")
    for options in {"model": lambda config: TableNet(config)}, {"encoder": by_itself}:
        est = regressor(**options)
        with pytest.warns(UserWarning, match=r"'v' has values as large as .* Vector\(\)"):
            est.fit(ROWS, label_cols="y")
        assert kind_of(est) == "Passthrough"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        named = TableEncoder({"v": Passthrough()}).fit(ROWS, label_cols="y")
        small = TableEncoder().fit(ROWS.assign(v=ROWS.v / 50_000), label_cols="y")
        for encoder in named, small:
            TableNet({"encoder": encoder})


def test_a_checkpoint_that_passed_an_array_through_trains_on_so():
    est = table_estimator()
    est.load(ROOT / "tests/formats/encoder-v1.ckpt")
    kinds = est.encoder.describe().kind.tolist()
    assert "Passthrough" in kinds
    rows = pyarrow.parquet.read_table(ROOT / "tests/formats/encoder-v1.parquet").to_pandas()
    est.fit(rows.assign(label=np.resize(est.classes, len(rows))), label_cols="label")
    assert est.encoder.describe().kind.tolist() == kinds
    assert not encoding_of(est.encoder).for_builtin_model


def test_drift_is_that_of_the_place_that_moved_most():
    est = regressor()
    est.fit(ROWS, label_cols="y")
    later = SALES[:300] + np.array([0, 0, 8000, 0])
    report = est.report(ROWS[:400].assign(v=[*later, *[None] * 100]))
    drift = report.drift.iloc[0]
    assert drift["null_share"] == 0.25
    moved = ks_2samp(SALES[:, 2], later[:, 2]).statistic
    assert drift["distance"] == pytest.approx(moved, abs=0.02)
    assert report.importance.select_dtypes("number").iloc[0, 0] > 0


def test_many_rows_are_encoded_in_pieces_for_prediction(monkeypatch):
    est = regressor(handle_invalid={"v": "skip"})
    est.fit(ROWS, label_cols="y")
    rows = ROWS[:40].assign(v=[*[None] * 10, *SALES[:30]])
    wanted = as_frame(est.predict(rows, batch_size=8)).prediction
    sizes = []
    apply = Encoding.apply

    def noted(self, batch, unseen):
        sizes.append(batch.num_rows)
        return apply(self, batch, unseen)

    monkeypatch.setattr(Encoding, "apply", noted)
    monkeypatch.setattr(predictor, "_VECTOR_BYTES", 1)
    found = as_frame(est.predict(rows, batch_size=8)).prediction
    assert max(sizes) == 8
    assert found.isna().tolist() == [True] * 10 + [False] * 30
    np.testing.assert_allclose(stacked(found[10:]), stacked(wanted[10:]), rtol=1e-5)


def test_a_served_row_may_bring_floats_for_integers(tmp_path):
    est = regressor()
    est.fit(ROWS.assign(v=list(SALES.astype(int))), label_cols="y")
    row = [50_000.5, None, 4e4, 6e4]
    served = orca.load_model(est.export(tmp_path)).predict([{"v": row}])
    wanted = as_frame(est.predict(pd.DataFrame({"v": [row]})))
    np.testing.assert_allclose(stacked(served.prediction), stacked(wanted.prediction), rtol=1e-6)


def test_spark_ml_vectors_score_alike_in_every_way(spark, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    matrix = np.where(SALES > 45_000, SALES, 0)
    cells = [Vectors.sparse(4, np.flatnonzero(row), row[row != 0]) for row in matrix]
    cells[::2] = map(Vectors.dense, matrix[::2])
    cells[5] = None
    labels = matrix @ [0.1, 0.2, 0.3, 0.4]
    df = spark.createDataFrame(list(zip(cells, labels.tolist(), strict=True)), ["v", "y"])
    matrix[5] = np.nan
    est = regressor()
    est.fit(df, epochs=4, label_cols="y")
    assert kind_of(est) == "Vector"
    wanted = np.ravel([row.prediction for row in est.predict(df).to_spark_df().collect()])
    assert r2_score(labels, wanted) > 0.9

    scored = [row.prediction for row in est.transform(df).collect()]
    np.testing.assert_allclose(np.ravel(scored), wanted, rtol=1e-5)
    model = orca.load_model(est.export(tmp_path / "model", example=df.offset(5)))
    rows = [{"v": None if cell is None else cell.toArray().tolist()} for cell in cells[:6]]
    served = stacked(model.predict(rows).prediction).ravel()
    np.testing.assert_allclose(served, wanted[:6], rtol=1e-5)
    session = onnxruntime.InferenceSession(est.export(tmp_path / "model.onnx", "onnx"))
    np.testing.assert_allclose(session.run(None, model.encode(rows))[0].ravel(), served, rtol=1e-4)

    by_itself = TableEncoder({"v": Vector()}).fit(df, label_cols="y")
    assert learnt(by_itself)["columns"] == learnt(est.encoder)["columns"]
    given = [row.v for row in by_itself.transform(df).collect()]
    np.testing.assert_allclose(given, reference(matrix), atol=1e-6)
