"""What Spark writes is read as Spark reads it."""

import contextlib
import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from orca.data import SparkXShards
from orca.data._local import LocalXShards
from orca.data.pandas import read_csv, read_json, read_parquet
from orca.errors import DataError
from tests.data.files import write
from tests.data.marks import needs_pandas_2
from tests.support import HAS_PANDAS_2

TYPES = """
    select id, t, date(t) day, cast(t as timestamp_ntz) clock, array(t, null) times,
        named_struct('t', t, 'day', date(t), 'big', big) record, map('k', t) by_key, big,
        array(big, null) bigs, cast(big as decimal(38, 2)) amount, interval 3 days span
    from values
        (1, timestamp'2024-05-01 01:02:03.456789', 9007199254740993),
        (2, timestamp'9999-12-31 23:59:59.999999', null),
        (3, timestamp'1500-03-01 10:00:00', 1),
        (4, timestamp'1582-10-04 23:00:00', 2),
        (5, timestamp'0001-01-01 00:00:00', 3),
        (6, null, 4) as source(id, t, big)
"""
LEGACY = {
    "spark.sql.parquet.datetimeRebaseModeInWrite": "LEGACY",
    "spark.sql.parquet.int96RebaseModeInWrite": "LEGACY",
}
# Spark 4's default. Spark 3.5 writes far dates only if it is told how.
CORRECTED = dict.fromkeys(LEGACY, "CORRECTED")


@contextlib.contextmanager
def settings(spark, values):
    before = {key: spark.conf.get(key) for key in values}
    for key, value in values.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key, value in before.items():
            spark.conf.set(key, value)


def as_text(df):
    return sorted(df.selectExpr(*(f"cast({name} as string)" for name in df.columns)).collect())


@pytest.mark.skipif(HAS_PANDAS_2, reason="pandas 2 holds them")
def test_pandas_1_refuses_far_times(spark, tmp_path):
    df = spark.sql(TYPES).where("id = 2").select("t")
    df.write.parquet(f"{tmp_path}/t")
    for make in lambda: SparkXShards.from_spark_df(df), lambda: read_parquet(tmp_path / "t"):
        with pytest.raises(DataError, match="pandas 1 cannot hold"):
            make().collect()


@needs_pandas_2
@pytest.mark.parametrize(
    "conf",
    [CORRECTED, LEGACY, {**LEGACY, "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS"}],
    ids=["default", "legacy", "legacy-micros"],
)
def test_parquet_types_and_far_dates(spark, without_spark, tmp_path, conf):
    with settings(spark, conf):
        spark.sql(TYPES).coalesce(1).write.parquet(f"{tmp_path}/t")
    expected = spark.read.parquet(f"{tmp_path}/t")
    shards = read_parquet(tmp_path / "t")
    assert shards.first()["by_key"][1] == {"k": datetime.datetime.max.replace(tzinfo=datetime.UTC)}
    with settings(spark, {"spark.sql.session.timeZone": "+01:00"}):
        found = shards.to_spark_df().drop("by_key", "span")
        assert as_text(found) == as_text(expected.drop("by_key", "span"))
    assert shards.first()["span"][0] == pd.Timedelta(days=3)
    early = [("day", "=", datetime.date(1500, 3, 1)), ("t", "<", datetime.datetime(1600, 1, 1))]
    assert read_parquet(tmp_path / "t", ["id"], early).first()["id"].tolist() == [3]


def test_legacy_timestamps_in_another_zone_are_refused(spark, without_spark, tmp_path):
    with settings(spark, {**LEGACY, "spark.sql.session.timeZone": "Europe/Paris"}):
        spark.sql(TYPES).select("id", "t", "day").coalesce(1).write.parquet(f"{tmp_path}/t")
    with pytest.raises(DataError, match="before 1900 in Spark's legacy calendar"):
        read_parquet(tmp_path / "t").collect()
    assert read_parquet(tmp_path / "t", ["day"]).first()["day"][2] == datetime.date(1500, 3, 1)


def test_partition_folders(spark, without_spark, tmp_path):
    df = spark.sql("""
        select * from values
            (1, '007', '01', 'a/b c%', date'2024-01-02', 1.5d, 9007199254740993),
            (2, '7', '12', null, date'9999-12-31', 2d, 1)
            as source(id, code, month, text, day, share, big)
    """)
    expected = df.withColumn("month", df.month.cast("int")).toPandas()
    for reader, kind in ((read_parquet, "parquet"), (read_csv, "csv"), (read_json, "json")):
        df.write.partitionBy(df.columns[1:]).save(f"{tmp_path}/{kind}", kind, header=True)
        assert_frame_equal(reader(tmp_path / kind).concat_to_pdf(), expected, check_dtype=False)
    found = read_parquet(tmp_path / "parquet", ["id"], [("day", "in", ["9999-12-31"])])
    assert [shard["id"].tolist() for shard in found] == [[2]]
    assert (
        list(read_parquet(tmp_path / "parquet", filters=[("month", "=", 5)]).first()) == df.columns
    )
    found = read_csv(tmp_path / "csv", usecols=["id", "month"], dtype={"month": str})
    assert found.concat_to_pdf().to_dict("list") == {"id": [1, 2], "month": ["01", "12"]}


def test_partition_folders_at_a_url_that_only_spark_can_open(spark, tmp_path):
    frame = pd.DataFrame({"id": [1]})
    write(tmp_path / "csv/code=007/f", frame.to_csv(index=False))
    write(tmp_path / "parquet/code=007/f", frame.to_parquet(index=True))
    hadoop = spark.sparkContext._jsc.hadoopConfiguration()
    hadoop.set("fs.viewfs.mounttable.folders.link./data", tmp_path.as_uri())
    for reader, kind in ((read_csv, "csv"), (read_parquet, "parquet")):
        found = reader(f"viewfs://folders/data/{kind}").first()
        assert found.to_dict("list") == {"id": [1], "code": ["007"]}


def test_text_that_spark_wrote(spark, without_spark, tmp_path):
    rows = [(1, 'say "hi", ok', "NA", "007", True), (2, "a\\b", "None", "7", None)]
    rows.append((3, 'c\\,"\nd\\', "null", None, None))
    df = spark.createDataFrame(rows, "id long, text string, land string, code string, ok boolean")
    df = df.repartitionByRange(3, "id")
    df.write.csv(f"{tmp_path}/csv", header=True)
    df.write.json(f"{tmp_path}/json")
    for shards in (read_csv(tmp_path / "csv"), read_json(tmp_path / "json")):
        assert sorted(map(tuple, shards.to_spark_df().select(df.columns).collect())) == rows
    df.write.csv(f"{tmp_path}/bare")
    with pytest.raises(DataError, match="no header"):
        read_csv(tmp_path / "bare")
    renamed = next((tmp_path / "csv").glob("part-00000*")).rename(tmp_path / "export.csv")
    assert read_csv(renamed).first()["text"][0] == rows[0][1]


def test_a_stored_index_is_no_column(without_spark, tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3]})
    frame.to_parquet(tmp_path / "a")
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "b")
    copied = pq.read_table(tmp_path / "b").replace_schema_metadata()
    pq.write_table(copied, tmp_path / "c")
    expected = [frame, frame.iloc[[2, 0, 1]], frame.iloc[[2, 0, 1]]]
    for found, wanted in zip(read_parquet(tmp_path), expected, strict=True):
        assert_frame_equal(found, wanted)


def test_each_file_keeps_its_own_named_index(small_pieces, tmp_path):
    frame = pd.DataFrame({"x": range(8)}).rename_axis("id")
    frame[:4].to_parquet(tmp_path / "a", row_group_size=2)
    frame[4:].to_parquet(tmp_path / "b", row_group_size=2)
    assert_frame_equal(read_parquet(tmp_path).concat_to_pdf(), frame)


def test_files_whose_types_grew(without_spark, tmp_path):
    pq.write_table(pa.table({"n": pa.array([1], pa.int32()), "s": [{"a": 1}]}), tmp_path / "a")
    pq.write_table(pa.table({"n": [2**40], "s": [{"a": 2, "b": "x"}]}), tmp_path / "b")
    assert read_parquet(tmp_path).concat_to_pdf().to_dict("list") == {
        "n": [1, 2**40],
        "s": [{"a": 1, "b": None}, {"a": 2, "b": "x"}],
    }


@needs_pandas_2
def test_far_dates_through_the_methods_of_shards(spark, tmp_path):
    df = spark.sql(TYPES).select("id", "t", "day", "clock", "times", "record").coalesce(1)
    with settings(spark, {"spark.sql.session.timeZone": "America/New_York"}):
        df = df.where("id != 5 and id != 2")
        SparkXShards.from_spark_df(df).repartition(2).save_pickle(tmp_path / "saved")
        assert as_text(SparkXShards.load_pickle(tmp_path / "saved").to_spark_df()) == as_text(df)


def test_the_fields_of_dicts_keep_their_order_and_are_matched_by_name(spark):
    first = [None, {"z": 1, "a": [{"y": 2, "b": 3}]}]
    second = [{"a": [{"b": 6, "y": 5}, None], "z": 4}, {"z": 7}]
    frames = [pd.DataFrame({"s": each}) for each in (first, second)]
    df = SparkXShards(spark.sparkContext.parallelize(frames, 2)).to_spark_df()
    assert df.dtypes == [("s", "struct<z:bigint,a:array<struct<y:bigint,b:bigint>>>")]
    assert [row.s for row in df.collect()] == [None, (1, [(2, 3)]), (4, [(5, 6), None]), (7, None)]


@needs_pandas_2
def test_shards_of_near_and_far_times_are_joined_whole():
    near = np.array(["2024-05-01"], "datetime64[ns]")
    far = np.array(["9999-12-31"], "datetime64[us]")
    expected = np.array(["2024-05-01", "9999-12-31"], "datetime64[us]")
    frames = LocalXShards([pd.DataFrame({"t": each}) for each in (near, far)])
    assert_frame_equal(frames.concat_to_pdf(), pd.DataFrame({"t": expected}))
    assert frames.max_values("t") == expected[1]
    np.testing.assert_array_equal(frames["t"].unique(), expected)
    np.testing.assert_array_equal(LocalXShards([near, far]).repartition(1).first(), expected)
    with pytest.raises(DataError, match="nanoseconds"):
        LocalXShards([near + 1, far]).repartition(1)
