"""Every column type, with nulls and extreme values, through each kind of input."""

import datetime
import decimal
import math
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from orca.data import SparkXShards
from orca.errors import DataError
from orca.learn.pytorch import TrainingOperator
from tests import support
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings


def whole(least, most):
    edges = [
        each for each in (least, most, 2**24 + 1, 2**53 + 1, -(2**53) - 1) if least <= each <= most
    ]
    return (
        st.sampled_from(edges)
        | st.integers(max(least, -9), min(most, 9))
        | st.integers(least, most)
    )


def integers(kind):
    limits = np.iinfo(kind.to_pandas_dtype())
    return whole(int(limits.min), int(limits.max))


INTEGERS = [pa.int64(), pa.int8(), pa.int16(), pa.int32()]
UNSIGNED = [pa.uint8(), pa.uint32(), pa.uint64()]
NUMBERS = {
    **{kind: integers(kind) for kind in INTEGERS + UNSIGNED},
    pa.bool_(): st.booleans(),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.float64(): st.floats(allow_nan=False),
    pa.decimal128(20, 0): whole(1 - 10**20, 10**20 - 1).map(decimal.Decimal),
    pa.decimal128(9, 2): st.decimals(-(10**6), 10**6, places=2),
}
MOMENTS = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1))
OTHERS = {
    pa.string(): st.text(max_size=4) | st.sampled_from(["NA", "nan", "1"]),
    pa.binary(): st.binary(max_size=4),
    pa.date32(): MOMENTS.map(datetime.datetime.date),
    pa.timestamp("us", "UTC"): MOMENTS.map(lambda each: each.replace(tzinfo=datetime.UTC)),
    pa.list_(pa.int64()): st.lists(st.none() | integers(pa.int64()), max_size=3),
    pa.list_(pa.string()): st.lists(st.none() | st.text(max_size=2), max_size=3),
    pa.struct([("a", pa.int64())]): st.fixed_dictionaries({"a": st.none() | integers(pa.int64())}),
}


def nullable(kind):
    """Return pandas' own type that loses nothing."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
    return pd.ArrowDtype(kind) if pa.types.is_nested(kind) else None


def as_files(table, folder, spark):
    pyarrow.parquet.write_table(table, f"{folder}/rows.parquet", row_group_size=2)
    return pyarrow.dataset.dataset(folder)


def as_spark(table, folder, spark):
    as_files(table, folder, spark)
    return spark.read.parquet(folder)


def as_dict(table, folder, spark):
    columns = zip(table.column_names, table.columns, strict=True)
    plain = lambda c: not c.null_count and c.type in NUMBERS and not pa.types.is_decimal(c.type)  # noqa: E731
    return {name: each.to_numpy() if plain(each) else each.to_pylist() for name, each in columns}


INPUTS = {
    "table": lambda table, folder, spark: table,
    "pandas": lambda table, folder, spark: table.to_pandas(types_mapper=nullable),
    "dict": as_dict,
    "files": as_files,
    "frame": as_spark,
    "shards": lambda *given: SparkXShards.from_spark_df(as_spark(*given)),
}
ON_SPARK = ("frame", "shards")


def text_of(value):
    """Return the same text for equal values, whatever their Python types."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | dict | np.ndarray):
        return repr(
            [text_of(each) for each in (value.values() if isinstance(value, dict) else value)]
        )
    if isinstance(value, datetime.datetime):
        return value.astimezone(datetime.UTC).isoformat()
    if value is None or value != value:
        return "null"
    number = isinstance(value, int | float | decimal.Decimal)
    return (
        str(int(value))
        if number and math.isfinite(value) and value == int(value)
        else repr(float(value) if number else value)
    )


class Describes(TrainingOperator):
    """Predicts a text of what the model would be given."""

    def predict_batch(self, batch):
        return [
            text_of(each) for each in (batch[0].tolist() if torch.is_tensor(batch[0]) else batch[0])
        ]


def expected_texts(cells, policy, cast=lambda value: value):
    def text(cell):
        cell = policy if cell is None and not isinstance(policy, str) else cell
        if isinstance(cell, list):
            return repr([text(each) for each in cell])
        return text_of(None if cell is None else cast(cell))

    skipped = lambda c: policy == "skip" and (c is None or (isinstance(c, list) and None in c))  # noqa: E731
    return [None if skipped(cell) else text(cell) for cell in cells]


def draw_column(draw, kinds, on_spark, widths=(0,)):
    kind = one_of(draw, "type", *(k for k in kinds if not (on_spark and k in UNSIGNED)))
    values, width = kinds[kind], one_of(draw, "width", *widths)
    gaps = flag(draw, "nulls")
    cell = st.none() | values if gaps else values
    if width:
        kind, cell = pa.list_(kind), st.lists(cell, min_size=width, max_size=width)
    return kind, draw(st.lists(cell, min_size=1, max_size=5), "cells")


def predicted(draw, name, spark, kind, cells, **options):
    table = pa.table({"row": range(len(cells)), "it": pa.array(cells, kind)})
    est = support.estimator(training_operator_cls=Describes, optimizer=None, **options)
    with tempfile.TemporaryDirectory() as folder, orcas_warnings():
        shards = est.predict(
            INPUTS[name](table, folder, spark), draw(st.integers(1, 3), "batch"), "it"
        )
        found = {
            r: p for s in shards.collect() for r, p in zip(s["row"], s["prediction"], strict=True)
        }
        shards.uncache()
    return [found[row] if isinstance(found[row], str) else None for row in range(len(cells))]


def flat(cells):
    return [x for cell in cells for x in (cell if isinstance(cell, list) else [cell])]


def to_the_model(name, spark=None):
    def case(draw):
        kind, cells = draw_column(draw, NUMBERS, name in ON_SPARK, widths=(0, 0, 2))
        policy = one_of(draw, "nulls", "skip", 7, -1, "keep")
        target = one_of(draw, "model", torch.float32, torch.float64, torch.int64)
        leaf = kind.value_type if pa.types.is_list(kind) else kind
        integral = pa.types.is_integer(leaf) or pa.types.is_boolean(leaf)
        values = [each for each in flat(cells) if each is not None]
        ids = target == torch.int64 and (integral or leaf == pa.decimal128(20, 0))
        dtype = np.float64 if target == torch.float64 else np.float32
        model = nn.Embedding(1, 1) if ids else nn.Linear(2, 1).to(getattr(torch, dtype.__name__))
        asked = {"it": torch.int64} if ids and not integral else None
        with np.errstate(over="ignore"):
            if ids:
                fits = all(-(2**63) <= each < 2**63 for each in values)
                fits &= policy != "keep" or None not in flat(cells)
            elif integral:
                fits = all(int(dtype(each)) == each for each in values)
            else:
                fits = all(np.isinf(dtype(each)) == math.isinf(each) for each in values)
        try:
            found = predicted(
                draw,
                name,
                spark,
                kind,
                cells,
                model=model,
                handle_invalid={"it": policy},
                dtypes=asked,
            )
        except DataError as error:
            assert not fits and "'it'" in str(error), error
            return "refused: the model's dtype cannot hold it"
        # Floats and decimals follow the model's dtype, as documented. Whole numbers never change.
        exact = ids or integral
        assert found == expected_texts(
            cells, policy, lambda value: value if exact else dtype(float(value))
        )
        return RIGHT

    return case


def to_preprocess(name, spark=None):
    def case(draw):
        kind, cells = draw_column(draw, NUMBERS | OTHERS, name in ON_SPARK)
        policy = one_of(draw, "nulls", "keep", "skip", *[7, -1] * (kind in NUMBERS))
        large = [
            each for each in cells if kind in NUMBERS and each is not None and abs(each) > 2**53
        ]
        options = {
            "preprocess": lambda columns: (list(columns["it"]),),
            "handle_invalid": {"it": policy},
        }
        try:
            found = predicted(draw, name, spark, kind, cells, **options)
        except DataError as error:
            assert large and kind in (pa.uint64(), pa.decimal128(20, 0)), error
            return "refused: no NumPy dtype holds it"
        assert found == expected_texts(cells, policy)
        return RIGHT

    return case


@pytest.mark.parametrize("way", [to_the_model, to_preprocess])
@pytest.mark.parametrize("name", [each for each in INPUTS if each not in ON_SPARK])
def test_no_value_changes_on_its_way(name, way):
    explore(way(name), 25)


@pytest.mark.variants
@pytest.mark.parametrize("way", [to_the_model, to_preprocess])
@pytest.mark.parametrize("name", ON_SPARK)
def test_no_value_changes_on_its_way_from_spark(spark, name, way):
    explore(way(name, spark), 10, right=0.4)


def test_labels_reach_a_loss_unchanged_or_are_refused():
    def case(draw):
        kinds = {kind: NUMBERS[kind] for kind in [*INTEGERS, pa.uint32(), pa.bool_()]}
        kind, cells = draw_column(draw, kinds, False)
        columns = {
            "x": np.zeros(len(cells)),
            "it": pa.array(cells, kind),
            "other": np.ones(len(cells)),
        }
        labels, seen = one_of(draw, "labels", ["it"], ["it", "other"], [["it", "other"]]), []

        def loss(output, target):
            seen.extend(target.reshape(len(target), -1)[:, 0].tolist())
            return output.mean()

        dtype = one_of(draw, "model", torch.float32, torch.bfloat16, torch.float64)
        est = support.estimator(
            model=nn.Linear(1, 1).to(dtype), loss=loss, handle_invalid={"it": 3}
        )
        filled = [3 if each is None else each for each in cells]
        try:
            with tempfile.TemporaryDirectory() as folder:
                data = INPUTS[one_of(draw, "input", "table", "pandas", "dict", "files")]
                est.evaluate(
                    data(pa.table(columns), folder, None), 2, feature_cols="x", label_cols=labels
                )
        except DataError as error:
            assert labels != ["it"] and max(map(abs, filled)) > 256 and "would round" in str(error)
            return "refused: beside a float it would be rounded"
        assert seen == filled
        return RIGHT

    explore(case, 25)
