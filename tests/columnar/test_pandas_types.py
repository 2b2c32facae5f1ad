"""pandas' own types, as the encoder and a served model read them."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from torch import nn

from orca import load_model
from orca._arrow import shards
from orca._driver.sources import restoring
from orca.errors import DataError
from orca.table import Calendar, TableEncoder, TableNet
from tests.support import estimator, predictions

MONTHS = pd.Series(["2024-03", None, "9999-12"], dtype="period[M]")
STARTS = [datetime.datetime(2024, 3, 1), None, datetime.datetime(9999, 12, 1)]
BINS = pd.Series(pd.cut([45, np.nan, 5], [0, 30, 60]))
PLAIN = datetime.datetime(2024, 2, 1, 9)
PARIS = PLAIN.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1)))
TOKYO = PLAIN.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=9)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (MONTHS, STARTS),
        (MONTHS.astype("category"), STARTS),
        (MONTHS.astype(object), STARTS),
        (MONTHS.array, STARTS),
        (BINS, ["(30, 60]", None, "(0, 30]"]),
        (pd.Series(pd.interval_range(0.0, 1.0, 2, closed="left")), ["[0.0, 0.5)", "[0.5, 1.0)"]),
        ([pd.Interval(0, 30), None], ["(0, 30]", None]),
        (pd.Series([0, 2**53 + 1, 0], dtype=pd.SparseDtype(int, 0)), [0, 2**53 + 1, 0]),
        (pd.Series([True, False], dtype=pd.SparseDtype(bool)), [True, False]),
        (pd.Series([None, "a"], dtype=pd.SparseDtype(object)), [None, "a"]),
        (np.ma.masked_equal([1, -999], -999), [1, None]),
        ([PLAIN, PLAIN.date()], [PLAIN, datetime.datetime(2024, 2, 1)]),
        ([pd.NaT, PARIS], [None, PARIS]),
    ],
)
def test_a_column_gives_the_values_that_it_stands_for(given, expected):
    assert shards.to_column("it", given).to_pylist() == expected


@pytest.mark.parametrize("other", [PLAIN, PLAIN.date(), pd.Timestamp(PLAIN), 5])
def test_zoned_times_beside_plain_values_are_refused_in_every_order(other):
    encoder = TableEncoder({"at": Calendar(zone="UTC")}).fit(pd.DataFrame({"at": [PLAIN]}))
    for cells in itertools.permutations([PARIS, other, None]):
        with pytest.raises(DataError, match="'at' cannot be converted"):
            encoder.transform(pd.DataFrame({"at": pd.Series(cells, dtype=object)}))


def test_times_of_several_zones_keep_their_instants_and_no_row_decides_the_zone():
    for cells in ([PARIS, TOKYO], [TOKYO, PARIS]):
        column = shards.to_column("at", cells)
        assert column.type.tz == "UTC" and column.to_pylist() == cells


def rows(count=60):
    ages = np.arange(count) + 1
    months = pd.period_range("2020-01", periods=count, freq="M")
    return pd.DataFrame(
        {
            "band": pd.cut(ages, [0, 20, 40, 60]),
            "month": months,
            "shop": pd.arrays.SparseArray(ages % 4 / 2, fill_value=0.0),
            "y": ages / 60,
        }
    )


def by_hand(frame):
    return frame.assign(
        band=frame.band.astype(str), month=frame.month.dt.start_time, shop=frame.shop.to_numpy()
    )


def test_an_encoder_and_a_served_model_read_them_as_their_plain_forms(tmp_path):
    frame, plain = rows(), by_hand(rows())
    options = {"model": TableNet, "task": "regression", "encoder": TableEncoder(), "loss": None}
    est, reference = estimator(**options), estimator(**options)
    est.fit(frame, label_cols="y")
    reference.fit(plain, label_cols="y")
    assert list(est.encoder.describe()["kind"]) == ["Categorical", "Calendar", "Numeric"]
    expected = predictions(reference.predict(plain))
    table = pa.Table.from_pandas(frame.assign(shop=plain.shop))
    served = load_model(est.export(tmp_path / "model"))
    for data in (frame, table, ds.dataset(table)):
        np.testing.assert_allclose(predictions(est.predict(data)), expected, atol=1e-6)
    for data in (frame, table):
        np.testing.assert_allclose(served.predict(data)["prediction"], expected, atol=1e-6)
    answers = served.predict(frame.to_dict("records"))
    np.testing.assert_allclose(answers["prediction"], expected, atol=1e-6)


def test_a_period_is_read_where_pandas_has_not_registered_its_arrow_type():
    note = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    schema = pa.schema([pa.field("month", pa.int64(), metadata=note)])
    table = pa.table([[MONTHS[0].ordinal]], schema=schema)
    (batch,) = restoring.batches_of(table)
    assert batch.column(0).to_pandas().tolist() == [MONTHS[0]]


def test_a_model_that_knows_a_period_by_its_ordinal_goes_on_getting_that(tmp_path):
    frame = rows()[["month", "y"]]
    counted = frame.assign(month=frame.month.array.asi8)
    encoder = TableEncoder().fit(counted, label_cols="y")
    assert np.array_equal(*(list(encoder.transform(each).numbers) for each in (frame, counted)))
    est = estimator(model=lambda config: nn.Linear(1, 1))
    est.fit(counted[:1], feature_cols="month", label_cols="y")
    est.load(est.save(tmp_path / "model.ckpt"))
    assert np.array_equal(*(predictions(est.predict(each)) for each in (frame, counted)))
    served = load_model(est.export(tmp_path / "model"))
    for data in (frame, frame.to_dict("records")):
        assert served.predict(data)["prediction"].equals(served.predict(counted)["prediction"])


def test_an_arrow_dictionary_is_a_category_as_in_pandas():
    frame = pd.DataFrame({"shop": pd.Categorical([7, 3] * 10)})
    encoder = TableEncoder().fit(pa.Table.from_pandas(frame))
    assert set(encoder.vocabulary("shop")) == {3, 7}
