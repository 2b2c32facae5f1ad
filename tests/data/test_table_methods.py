"""The methods that treat pandas shards as one table, and the transformers."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyspark
import pytest
from pandas.testing import assert_frame_equal
from pyspark.ml import feature

from orca.data import SparkXShards
from orca.data._local import LocalXShards
from orca.data._partitions import SparkPartitions
from orca.data.transformer import MinMaxScaler, StandardScaler, StringIndexer
from orca.data.utils import spark_df_to_pd_sparkxshards
from orca.errors import DataError
from tests.data.marks import needs_pandas_2

# Names that Spark would parse, fold, or take for those that orca gives it.
FRAME = pd.DataFrame(
    {
        "a.b": [None, None, "x", "y", "x", None, "z", "x", "y"],
        "c0": [1.5, np.nan, 3.0, -4.0, 5.5, 6.0, np.nan, 3.0, 9.0],
        "n`": np.array([5, 3, 2**60 + 1, 1, 2, 8, 7, 2**60 + 1, 4]),
        "C0": [0.1] * 9,
    }
)
PIECES = [FRAME[:0], FRAME[:2], FRAME[2:7], FRAME[:0], FRAME[7:]]


def in_spark(pieces):
    return SparkXShards(SparkPartitions.of([pieces[:2], [], pieces[2:]]))


@pytest.fixture(params=["driver", pytest.param("spark", marks=pytest.mark.cluster)])
def make(request):
    if request.param == "driver":
        return LocalXShards
    request.getfixturevalue("spark")
    return in_spark


@pytest.fixture(scope="module")
def table(spark):
    return spark_df_to_pd_sparkxshards(in_spark(PIECES).to_spark_df().localCheckpoint())


def assert_same_rows(shards, expected):
    def rows(frame):
        plain = frame.astype(object).where(frame.notna(), None)
        return sorted(map(tuple, plain.to_numpy()), key=lambda row: [(v is None, v) for v in row])

    found = shards.concat_to_pdf()
    assert list(found.columns) == list(expected.columns)
    assert rows(found) == rows(expected)


@pytest.mark.variants
@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_merge_equals_pandas_but_null_keys_match_nothing(table, how):
    right = pd.DataFrame({"r0": [1.0, 2.0, 3.0, 4.0], "a.b": ["x", "x", "w", None]})
    exact = FRAME.astype({"n`": "Int64"})
    expected = exact.merge(right.fillna("none"), how, "a.b").replace({"a.b": {"none": None}})
    assert_same_rows(table.merge(in_spark([right[:1], right[:0], right[1:]]), how, "a.b"), expected)


def test_merges_with_two_readings_are_refused(table):
    with pytest.raises(DataError, match="Name the keys with on="):
        table.merge(table)
    with pytest.raises(DataError, match=r"\['C0', 'c0', 'n`'\] twice"):
        table.merge(table, on="a.b")
    with pytest.raises(DataError, match="string on the left and bigint on the right"):
        table.merge(in_spark([pd.DataFrame({"a.b": [1]})]), on=["a.b"])
    with pytest.raises(DataError, match=r"Did you mean 'a\.b'"):
        table.sort_values("a.bb")
    with pytest.raises(ValueError, match="Did you mean 'stddev'"):
        table.group_by("a.b", "stddevv")


def test_group_by_equals_pandas(table):
    groups = FRAME.groupby("a.b", dropna=False)
    results = {"avg(c0)": groups.c0.mean(), "max(c0)": groups.c0.max(), "count(1)": groups.size()}
    expected = pd.DataFrame(results).reset_index()
    agg = {"c0": ["mean", "max"], "*": "count"}
    assert_same_rows(table.group_by("a.b", agg), expected)
    beside = FRAME.fillna({"a.b": "-"}).merge(expected.fillna({"a.b": "-"}))
    assert_same_rows(table.group_by(["a.b"], agg, join=True), beside.replace({"a.b": {"-": None}}))
    counts = FRAME.count().add_prefix("count(").add_suffix(")").to_frame().T
    assert_same_rows(table.group_by(), counts)
    total = FRAME.assign(**{"sum(c0)": 24.0})
    assert_same_rows(table.group_by(agg={"c0": "sum"}, join=True), total)


def test_sorting_distinct_rows_and_the_summary(table):
    expected = FRAME.sort_values(["a.b", "n`"], ascending=[True, False], na_position="first")
    found = table.sort_values(["a.b", "n`"], [True, False]).concat_to_pdf()
    assert_frame_equal(found, expected.reset_index(drop=True))
    assert_same_rows(in_spark(PIECES).deduplicates(), FRAME.drop_duplicates())
    summary = table.describe("c0").set_index("summary").c0.astype(float)
    assert summary.tolist() == pytest.approx(FRAME.c0.agg(["count", "mean", "std", "min", "max"]))
    assert list(table.describe().columns) == ["summary", *FRAME.columns]


def test_maxima_nulls_and_samples(make):
    shards = make(PIECES)
    assert [shards.max_values(name) for name in FRAME][:3] == ["z", 9.0, 2**60 + 1]
    assert np.isnan(make(PIECES[:2]).max_values("a.b"))
    assert dict(shards.get_null_sum()[["col", "total"]].to_numpy()) == dict(FRAME.isna().sum())
    assert_frame_equal(shards.drop_missing_value().concat_to_pdf(), FRAME.dropna(axis=1))
    assert sorted(shards.sample_to_pdf(1.0, random_state=1)["n`"]) == sorted(FRAME["n`"])


def test_columns_are_assembled_side_by_side(make):
    frame = FRAME.assign(pair=[np.array([row, -row]) for row in range(9)])
    shards = make([frame[:0], frame[:4], frame[4:]])
    found = shards.assembleFeatureLabelCols(["c0", "pair"], ["n`"]).collect()
    x, y = (np.concatenate([shard[key] for shard in found]) for key in "xy")
    np.testing.assert_array_equal(x, np.column_stack([frame.c0, np.stack(frame.pair)]))
    assert y.tolist() == frame[["n`"]].to_numpy().tolist()
    with pytest.raises(DataError, match="'n`' has integers that would be rounded"):
        shards.assembleFeatureLabelCols(["c0", "n`"], ["C0"]).collect()
    with pytest.raises(DataError, match="holds string, not numbers"):
        shards.assembleFeatureLabelCols(["a.b"], ["C0"]).collect()


def test_pairs_are_stacked(make):
    found = make([(np.full((2, 2), row), row) for row in range(5)]).stack_feature_labels().collect()
    x, y = (np.concatenate([shard[key] for shard in found]) for key in "xy")
    assert (x.shape, x.dtype, y.dtype) == ((5, 2, 2), np.float32, np.float32)
    assert x[:, 1, 1].tolist() == y.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(DataError, match="float32 would round"):
        make([([0.0], 2**24 + 1)]).stack_feature_labels().collect()


def test_strings_become_ids_from_one(make):
    indexer = StringIndexer(["a.b", "n`"])
    found = indexer.fit_transform(make(PIECES)).concat_to_pdf()
    assert found["a.b"].tolist() == [0, 0, 1, 2, 1, 0, 3, 1, 2]
    assert sorted(found["n`"]) == [1, *range(1, 9)]
    assert_frame_equal(found[["c0", "C0"]], FRAME[["c0", "C0"]])
    new = pd.DataFrame({"a.b": pd.Categorical(["y", "new"]), "n`": [2**60, 2**60 + 1]})
    assert indexer.transform(make([new])).first().to_numpy().tolist() == [[2, 0], [0, 1]]
    with pytest.raises(DataError, match="none would be known"):
        indexer.transform(make([new.astype(str)])).collect()


SCALERS = [
    (MinMaxScaler, {"min": -1.0, "max": 2.0}),
    (StandardScaler, {}),
    (StandardScaler, {"withMean": True}),
    (StandardScaler, {"withMean": True, "withStd": False}),
]


@pytest.mark.variants
@pytest.mark.parametrize(("scaler", "options"), SCALERS)
def test_scalers_give_spark_mls_numbers(spark, scaler, options):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"far": draw.normal(1e9, 2, 40), "n": draw.integers(0, 9, 40), "one": 0.1})
    vectors = feature.VectorAssembler(inputCols=list(frame), outputCol="v")
    fit, new = (vectors.transform(spark.createDataFrame(each)) for each in (frame[:30], frame))
    model = getattr(feature, scaler.__name__)(inputCol="v", outputCol="s", **options).fit(fit)
    ours = scaler(inputCol=list(frame), outputCol="s", **options)
    ours.fit_transform(in_spark([frame[:0], frame[:1], frame[1:30]]))
    found = ours.transform(in_spark([frame[:0], frame])).to_spark_df().collect()
    expected = [row.s.toArray() for row in model.transform(new).collect()]
    np.testing.assert_allclose([row.s for row in found], expected, rtol=1e-6, atol=1e-6)


def test_scalers_leave_nulls_out_and_do_not_change_their_input():
    pieces = [FRAME[:0], FRAME[1:2], FRAME[:1], FRAME[2:]]
    shards, column = LocalXShards(pieces), pd.concat(pieces).c0
    standard = StandardScaler(True, inputCol="c0", outputCol="s").fit_transform(shards)
    both = MinMaxScaler(inputCol="s", outputCol="m").fit_transform(standard).concat_to_pdf()
    np.testing.assert_allclose(np.stack(both.s)[:, 0], (column - column.mean()) / column.std())
    np.testing.assert_allclose(np.stack(both.m)[:, 0], (column + 4) / 13, atol=1e-12)
    assert list(shards.first()) == list(FRAME)
    with pytest.raises(RuntimeError, match="fit_transform before"):
        MinMaxScaler(inputCol="c0", outputCol="s").transform(shards)


B = 2**53


def of_columns(*pieces):
    return SparkXShards(SparkPartitions.of([[pd.DataFrame(each)] for each in pieces]))


def test_every_use_of_sorted_shards_sees_the_same_shards(spark):
    rows = spark.range(0, 30000, 1, 2).selectExpr("id", "xxhash64(id) v")
    spark.conf.set(key := "spark.sql.adaptive.coalescePartitions.minPartitionSize", "1k")
    try:
        ordered = SparkXShards.from_spark_df(rows).sort_values("v")
        first, second = (ordered.sample_to_pdf(0.01, random_state=0) for _ in range(2))
        assert ordered.num_partitions() == 2
        assert_frame_equal(first, second)
        assert ordered.concat_to_pdf().v.is_monotonic_increasing
        ordered.uncache()
    finally:
        spark.conf.unset(key)


@pytest.mark.skipif(pyspark.__version__ < "4", reason="Spark 3.5 merges no partitions of a cache")
def test_a_few_sorted_rows_are_not_spread_over_every_shuffle_partition(spark, table):
    before = spark.conf.get(key := "spark.sql.shuffle.partitions")
    spark.conf.set(key, 200)
    try:
        assert table.sort_values("n`").compute().num_partitions() == 1
    finally:
        spark.conf.set(key, before)


def test_random_shards_are_drawn_once_for_a_cache_and_for_a_group_beside_its_rows(spark):
    drawn = of_columns({"k": np.arange(100)}).transform_shard(lambda frame: frame.sample(50))
    kept = drawn.deduplicates().compute()
    assert sorted(kept.concat_to_pdf().k) == [
        row.k for row in kept.to_spark_df().sort("k").collect()
    ]
    assert len(drawn.group_by("k", "count", join=True)) == 50
    own = spark.range(3).selectExpr("id", "array() nothing").cache()
    SparkXShards.from_spark_df(own).compute().uncache()
    assert own.storageLevel.useMemory
    own.unpersist()


def test_nan_is_missing_however_the_shards_were_made(spark):
    rows = spark.createDataFrame([(1.0,), (np.nan,), (None,), (3.0,)], "v double")
    shards = SparkXShards.from_spark_df(rows)
    assert shards.group_by(agg=["avg", "count"]).head().to_numpy().tolist() == [[2, 2]]
    assert len(shards.deduplicates()) == 3
    assert len(shards.merge(shards, on="v")) == 2


def test_keys_that_spark_would_convert_are_refused(spark):
    gaps = of_columns({"id": [7.0, B, np.nan], "r": [1, 2, 3]})
    assert of_columns({"id": [7, 8]}).merge(gaps, on="id").head().r.tolist() == [1]
    with pytest.raises(DataError, match="bigint on the left and double on the right"):
        of_columns({"id": [B + 1]}).merge(gaps, on="id")
    days = pd.date_range("2024-01-01", periods=2)
    with pytest.raises(DataError, match="timestamp_ntz on the left and timestamp on the right"):
        of_columns({"t": days}).merge(of_columns({"t": days.tz_localize("UTC")}), on="t")


def test_values_keep_their_meaning_on_the_way_through_spark(spark):
    full = {
        "id": [B + 1, 2],
        "month": pd.period_range("2024-01", periods=2, freq="M"),
        "bin": pd.cut([1, 7], [0, 5, 9]),
        "gaps": [np.nan, np.nan],
        "pair": [{"n": B + 1}, {"n": None}],
    }
    found = of_columns({"id": []}, full, {}).sort_values("id", np.False_).concat_to_pdf()
    expected = pd.DataFrame(full | {"month": ["2024-01", "2024-02"], "bin": ["(0, 5]", "(5, 9]"]})
    assert_frame_equal(found, expected)
    assert found.pair[0]["n"] == B + 1


@pytest.mark.parametrize(
    ("columns", "call", "message"),
    [
        ({"ok": [True]}, lambda s: s.group_by(agg={"ok": "sum"}), r'resolve "sum\(ok\)"[^\n]*$'),
        ({"ok": [True]}, lambda s: s.describe("ok"), r"which \['ok'\] are not"),
        ({"h": np.array([2**63], "u8")}, lambda s: s.describe(), "Column 'h' is uint64"),
        ({1: [0], "1": [0]}, lambda s: s.deduplicates(), "repeats a name"),
        ({"c": pd.cut([1], [0, 5])}, lambda s: s.sort_values("c"), "order of the categories"),
    ],
)
def test_what_spark_cannot_do_names_the_users_column(spark, columns, call, message):
    with pytest.raises(DataError, match=message):
        call(of_columns(columns))


def local(*pieces):
    return LocalXShards(list(map(pd.DataFrame, pieces)))


def test_maxima_and_rows_are_exact_across_shards():
    levels = pd.CategoricalDtype(["low", "medium", "high"], ordered=True)
    assert (
        local(*({"c": pd.Series([v], dtype=levels)} for v in levels.categories)).max_values("c")
        == "high"
    )
    assert local({"c": pd.Categorical(["b", "a"])}).max_values("c") == "b"
    assert int(local({"n": [float(B)]}, {"n": [B + 1]}).max_values("n")) == B + 1
    assert int(local({"n": [np.nan]}, {"n": [B + 1]}).concat_to_pdf().n[1]) == B + 1
    with pytest.raises(DataError, match="'n' has no largest value"):
        local({"n": ["a"]}, {"n": [1]}).max_values("n")


def test_a_column_of_null_arrays_is_as_wide_as_in_the_other_shards():
    shards = local({"a": [[1, 2]], "b": [None], "y": [0]}, {"a": [None], "b": [[3, 4]], "y": [1]})
    expected = [[1, 2, np.nan, np.nan], [np.nan, np.nan, 3, 4]]
    found = shards.assembleFeatureLabelCols(["a", "b"], "y").collect()
    np.testing.assert_array_equal([shard["x"][0] for shard in found], expected)
    scaled = StandardScaler(withStd=False, inputCol=["a", "b"], outputCol="s").fit_transform(shards)
    np.testing.assert_array_equal(np.stack(scaled.concat_to_pdf().s), expected)
    with pytest.raises(DataError, match="'a' holds 2 numbers a row in some shards and 1"):
        local({"a": [[1, 2]]}, {"a": [[1]]}).assembleFeatureLabelCols("a", "a")
    with pytest.raises(TypeError, match="A set has no order"):
        shards.assembleFeatureLabelCols({"a", "b"}, "y")


@pytest.mark.parametrize(
    "ids", [pd.Series([B + 1], dtype=object), [Decimal(B + 1)], pd.Categorical([B + 1]), [[B + 1]]]
)
def test_no_form_of_a_large_id_is_rounded_beside_a_float(ids):
    with pytest.raises(DataError, match="'id' has integers that would be rounded"):
        local({"id": ids, "f": [0.5]}).assembleFeatureLabelCols(["id", "f"], "f")


@pytest.mark.parametrize("pair", [([2**24 + 1, 0.5], 1), ([1e300], 1), ([0.5], "007")])
def test_pairs_that_float32_would_change_are_refused(pair):
    with pytest.raises(DataError, match="The pairs'"):
        LocalXShards([pair]).stack_feature_labels()


def test_the_indexer_refuses_one_value_in_two_types():
    with pytest.raises(DataError, match="'zip' holds numeric and text values"):
        StringIndexer("zip").fit_transform(local({"zip": [10, 20]}, {"zip": ["10", "A1"]}))
    days = pd.date_range("2024-01-01", periods=2)
    (indexer := StringIndexer("day")).fit_transform(local({"day": days}))
    assert indexer.transform(local({"day": days[::-1]})).first().day.tolist() == [2, 1]
    for other in days.date, days.tz_localize("UTC"):
        with pytest.raises(DataError, match="none would be known"):
            indexer.transform(local({"day": other}))


@pytest.mark.parametrize(
    "narrow", ["float32", "Float32", pytest.param("category", marks=needs_pandas_2)]
)
@pytest.mark.parametrize("wide", ["float64", object])
def test_the_indexer_refuses_fractions_in_two_precisions(narrow, wide):
    def shards(*values):
        given = pd.Series([*values, None])
        return {"v": given.astype("float32").astype(narrow)}, {"v": given.astype(wide)}

    single, double = shards(0.1, 0.3)
    with pytest.raises(DataError, match="'v' holds float32 and float64 values"):
        StringIndexer("v").fit_transform(local(single, double))
    for fitted, other in (single, double), (double, single):
        indexer = StringIndexer("v")
        assert indexer.fit_transform(local(fitted)).first().v.tolist() == [1, 2, 0]
        with pytest.raises(DataError, match="Between float32 and float64 values"):
            indexer.transform(local(other))
    whole = StringIndexer("v").fit_transform(local(*shards(7.0, 8.0), {"v": [8]}))
    assert [each.v.tolist() for each in whole.collect()] == [[2, 1, 0], [2, 1, 0], [1]]


def test_an_empty_first_shard_does_not_hide_the_order_of_categories():
    sizes = pd.Categorical(["small", "large"], ["small", "large"], ordered=True)
    with pytest.raises(DataError, match="order of the categories"):
        local({"size": []}, {"size": sizes}).sort_values("size")


def test_the_indexer_takes_tuples_as_values():
    shards = local({"pair": [(1, 2), (3,), (1, 2), None]})
    assert StringIndexer("pair").fit_transform(shards).first().pair.tolist() == [1, 2, 1, 0]
