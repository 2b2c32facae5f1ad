"""No label, integer or timestamp changes on its way. The generated round trips try many more."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

from orca.data._local import LocalXShards
from orca.errors import DataError
from orca.learn.metrics import MAE
from tests.support import Echo, estimator, predictions

NOISE = np.random.default_rng(0).normal(size=50)


def constant(value, dtype):
    model = nn.Linear(1, 1).to(dtype)
    model.weight.data.zero_(), model.bias.data.fill_(value)
    return model


def given_to_preprocess(est_options, data, fit_first=None):
    seen = []

    def preprocess(columns):
        seen.append(columns["it"])
        return torch.zeros(len(columns["it"]), 4)

    est = estimator(preprocess=preprocess, **est_options)
    if fit_first is not None:
        est.fit(fit_first.assign(y=0.0), batch_size=2, feature_cols="it", label_cols="y")
        seen.clear()
    est.predict(data, 2, "it")
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_model_rounds_neither_the_loss_nor_the_metrics_labels(workers, dtype):
    metrics = {"MAE": MAE(), "own": lambda output, target: (output - target).abs().mean()}
    est = estimator(workers, model=constant(1000, dtype), metrics=metrics)
    found = est.evaluate({"x": np.zeros((50, 1)), "y": 1000 + NOISE})
    expected = [np.mean(NOISE**2), *[np.abs(NOISE).mean()] * 2]
    assert [found[key] for key in ("val_loss", "MAE", "own")] == pytest.approx(expected, 1e-4)


def test_labels_that_a_narrow_model_can_hold_keep_its_dtype():
    def loss(output, target):
        return nn.functional.binary_cross_entropy(output, target)

    est = estimator(model=constant(0.5, torch.bfloat16), loss=loss)
    found = est.evaluate({"x": np.zeros((50, 1)), "y": (NOISE > 0) * 1.0})["val_loss"]
    assert found == pytest.approx(np.log(2), 1e-2)


def test_labels_that_float32_rounds_are_warned_of_and_metrics_see_them_as_given():
    metrics = {"MAE": MAE(), "own": lambda output, target: (output - target).abs().mean()}
    est = estimator(model=constant(2.0**30, torch.float32), metrics=metrics)
    with pytest.warns(UserWarning, match="labels of 'y' as float32"):
        found = est.evaluate({"x": np.zeros((50, 1)), "y": 2.0**30 + NOISE})
    assert [found["MAE"], found["own"]] == pytest.approx([np.abs(NOISE).mean()] * 2, 1e-5)


def test_ids_beside_a_float_label_are_refused_or_kept_whole():
    table = pd.DataFrame({"a": NOISE, "y": NOISE, "user": 10**9 + np.arange(50)})

    def share_of_distinct_users(output, target):
        return output.sum() * 0 + len(target[:, 1].unique()) / len(target)

    options = {"model": nn.Linear(1, 1), "loss": share_of_distinct_users}
    columns = {"batch_size": 50, "feature_cols": "a", "label_cols": ["y", "user"]}
    with pytest.raises(DataError, match=r"number 2 holds 1000000001.*float64"):
        estimator(**options).evaluate(table, **columns)
    wide = estimator(**options, dtypes={"y": torch.float64})
    assert wide.evaluate(table, **columns)["val_loss"] == 1


def test_a_fill_value_leaves_large_ids_whole():
    table = pa.table({"id": [2**60 + 1, None]})
    est = estimator(model=Echo(), dtypes={"id": torch.int64}, handle_invalid={"id": 2**61 + 1})
    assert predictions(est.predict(table, feature_cols="id")).tolist() == [2**60 + 1, 2**61 + 1]


def test_a_finite_number_never_becomes_infinite_unasked():
    data = {"x": np.array([1.0, 1e300])}
    with pytest.raises(
        DataError, match=r"'x' holds a value that torch.float32 would turn into inf"
    ):
        estimator(model=Echo()).predict(data)
    asked = estimator(model=Echo(), dtypes={"x": torch.float32})
    assert predictions(asked.predict(data)).tolist() == [1, np.inf]


def test_preprocess_gets_an_integer_column_in_one_dtype_whichever_batch_has_a_null():
    holed = pd.DataFrame({"it": pd.array([1, 2, None, 4], "Int16")})
    for policy, dtype in [(0, np.int16), (70_000, np.int64), (0.5, np.float64), ("keep", object)]:
        seen = given_to_preprocess({"handle_invalid": {"it": policy}}, holed)
        assert [each.dtype for each in seen] == [dtype] * 2
        assert np.concatenate(seen).tolist() == [1, 2, None if policy == "keep" else policy, 4]
    later = given_to_preprocess({"handle_invalid": "keep"}, holed[:2], fit_first=holed)
    assert later[0].dtype == object


def test_timestamps_come_in_the_zone_that_fit_saw():
    noon = pd.Series(pd.to_datetime(["2026-07-01 12:00"] * 2)).dt.tz_localize("Asia/Tokyo")
    in_utc = pd.DataFrame({"it": noon.dt.tz_convert("UTC")})
    assert given_to_preprocess({}, in_utc)[0][0].hour == 3
    ((moment, _),) = given_to_preprocess({}, in_utc, fit_first=pd.DataFrame({"it": noon}))
    assert (moment.hour, moment.utcoffset()) == (12, datetime.timedelta(hours=9))


def test_a_tensor_column_of_booleans_is_read():
    x = np.arange(12).reshape(3, 2, 2) % 3 == 0
    storage = pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), 4)
    column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.bool_(), [2, 2]), storage)
    shards = estimator(model=Echo()).predict(pa.table({"x": column}), feature_cols="x")
    np.testing.assert_array_equal(predictions(shards), x)


def test_a_shard_without_rows_has_predictions_like_the_others():
    shards = LocalXShards([{"x": np.ones((rows, 4))} for rows in (0, 2)])
    assert predictions(estimator(model=nn.Linear(4, 3)).predict(shards)).shape == (2, 3)
