"""Seeded property tests of the conversion, without Spark."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import DenseMatrix, MatrixUDT, SparseMatrix

from orca._arrow import arrays, batches, vectors
from orca._arrow.digest import Digest
from orca._arrow.selection import Finder, arrow_fields
from orca.errors import DataError
from tests.support import Echo, estimator

KINDS = ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64", "bool"]


def random_array(draw, rows):
    shape = draw.integers(1, 4, size=draw.integers(0, 4))
    return draw.integers(0, 100, size=(rows, *shape)).astype(draw.choice(KINDS))


@pytest.mark.parametrize("seed", range(30))
def test_any_slice_of_an_array_survives_arrow_and_dealing(seed):
    draw = np.random.default_rng(seed)
    values = random_array(draw, 40)
    column = arrays.from_numpy(values)[3:37]
    assert arrays.shapes(column) == {values.shape[1:]}
    assert arrays.to_numpy(column).dtype == values.dtype
    hands, first = int(draw.integers(1, 5)), int(draw.integers(0, 9))
    dealt = batches.deal(pa.RecordBatch.from_arrays([column], ["x"]), hands, first)
    for hand, batch in enumerate(dealt):
        found = arrays.to_numpy(batches.from_bytes(batches.to_bytes(batch)).column(0))
        np.testing.assert_array_equal(found, values[3:37][(np.arange(34) + first) % hands == hand])


def test_a_slice_of_nested_fixed_size_lists_is_dealt_right():
    values = np.arange(60).reshape(10, 3, 2) % 7 == 0
    kind = pa.list_(pa.list_(pa.bool_(), 2), 3)
    column = arrays.whole(pa.array(values.tolist(), kind)[3:])[1:]
    first, _ = batches.deal(pa.RecordBatch.from_arrays([column], ["x"]), 2)
    assert first.column(0).to_pylist() == values[4::2].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_come_out_of_an_identity_model_beside_their_ids(seed):
    draw = np.random.default_rng(seed)
    rows = int(draw.integers(1, 90))
    columns = {f"c{i}": random_array(draw, rows) for i in range(draw.integers(1, 5))}
    table = pa.table({"id": range(rows)} | {k: arrays.from_numpy(v) for k, v in columns.items()})

    class EchoAll(Echo):
        def forward(self, **inputs):
            return inputs

    est = estimator(model=EchoAll())
    table = pa.Table.from_batches(table.to_batches(int(draw.integers(1, 40))))
    shards = est.predict(table, int(draw.integers(1, 20)), {name: name for name in columns})
    assert len(shards) == rows
    for shard in shards.collect():
        for name, values in columns.items():
            expected = values[shard["id"]].astype(np.float32)
            expected = expected.reshape(-1) if expected[0].size == 1 else expected
            np.testing.assert_array_equal(shard["prediction"][name], expected, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_matrices_in_all_four_layouts(seed):
    draw = np.random.default_rng(seed)
    dense = draw.integers(0, 3, size=(12, 2, 3)) * draw.integers(0, 2, size=(12, 2, 3)) * 1.0

    def matrix(values):
        transposed = bool(draw.integers(2))
        lines = values if transposed else values.T
        if draw.integers(2):
            return DenseMatrix(2, 3, lines.reshape(-1), transposed)
        pointers = [0, *np.cumsum((lines != 0).sum(1))]
        return SparseMatrix(2, 3, pointers, np.nonzero(lines)[1], lines[lines != 0], transposed)

    names = MatrixUDT.sqlType().names
    cells = [dict(zip(names, MatrixUDT().serialize(matrix(m)), strict=True)) for m in dense]
    column = pa.array(cells)[1:]
    assert vectors.is_ml(column.type)
    np.testing.assert_array_equal(arrays.to_dense(column, (2, 3)), dense[1:])


def test_a_fingerprint_follows_the_rows_and_not_the_batches():
    def fingerprint(table, size):
        digest = Digest()
        for batch in table.to_batches(size):
            digest.update(batch)
        return digest.value()

    table = pa.table(
        {
            "a": [[1.0], None, [2.0, None], []] * 5,
            "b": ["x", "", None, "yz"] * 5,
            "c": pa.array([[("k", 1)], None, [], [("j", 2)]] * 5, pa.map_(pa.string(), pa.int8())),
            "d": pa.array(range(20), pa.timestamp("us")),
        }
    )
    assert len({fingerprint(table, size) for size in (1, 3, 20)}) == 1
    assert fingerprint(table.take([1, 0, *range(2, 20)]), 3) != fingerprint(table, 3)


def test_names_resolve_as_in_spark():
    inner = pa.struct([("b", pa.int8()), ("c.d", pa.int8())])
    fields = [("a", inner), ("a.b", pa.int8()), ("Größe", pa.int8()), ("x`y", pa.int8())]
    cases = {
        "a.b": [1],
        "`a`.b": [0, 0],
        "A.`c.d`": [0, 1],
        "größe": [2],
        "`x``y`": [3],
        "x`y": [3],
    }
    assert {name: Finder(fields, arrow_fields)(name) for name in cases} == cases
    with pytest.raises(DataError, match="Did you mean 'Größe'"):
        Finder(fields, arrow_fields, case_sensitive=True)("größe")
    with pytest.raises(DataError, match="ambiguous"):
        Finder([*fields, ("a", pa.int8())], arrow_fields)("a")
