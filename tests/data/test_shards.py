import datetime
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from pyspark.ml.linalg import Vectors

from orca.data import SharedValue, SparkXShards, XShards
from orca.data._local import LocalXShards
from orca.errors import DataError
from tests.support import ROOT

FRAME = pd.DataFrame(
    {
        "id": np.arange(11, dtype=np.int32),
        "key": pd.Categorical(list("abcabcabcab")),
        "when": pd.date_range("2020-01-01", periods=11),
        "n": pd.array([1, None] * 5 + [2**60], "Int64"),
    }
)


@pytest.fixture(params=["driver", pytest.param("spark", marks=pytest.mark.cluster)])
def shards(request):
    """The frame in three shards, held by the driver and by Spark."""
    if request.param == "driver":
        return LocalXShards([FRAME[:4], FRAME[4:8], FRAME[8:]])
    request.getfixturevalue("spark")
    return XShards.partition(FRAME, 3)


def check_operations(shards):
    assert (len(shards), shards.num_partitions()) == (11, 3)
    assert [len(each) for each in shards.take(2)] == [4, 4]
    assert_frame_equal(shards.concat_to_pdf(), FRAME)
    assert_frame_equal(shards.head(6), FRAME[:6])
    assert shards.transform_shard(lambda shard, k: len(shard) * k, 10).collect() == [40, 40, 30]
    assert list(shards["key"].unique()) == ["a", "b", "c"]
    assert list(shards.select(["n", "id"]).get_schema()["columns"]) == ["n", "id"]
    wider = shards.repartition(5)
    assert ([len(each) for each in wider.collect()], wider.num_partitions()) == ([3, 2, 2, 2, 2], 5)
    assert_frame_equal(wider.concat_to_pdf(), FRAME)
    grouped = shards.partition_by("key", 4).collect()
    assert sorted(key for each in grouped for key in each.key.unique()) == ["a", "b", "c"]
    assert_frame_equal(pd.concat(grouped).sort_index(), FRAME)
    ids, keys = shards["id"].zip(shards.repartition(3)["key"]).split()
    assert [len(each) for each in keys.collect()] == [4, 4, 3]
    assert pd.concat(ids.collect()).tolist() == list(range(11))


def test_operations(shards):
    check_operations(shards)


def test_a_sample_is_the_same_at_every_use(shards):
    sample = shards.sample(0.5)
    assert 5 <= len(sample) <= 6
    assert_frame_equal(sample.concat_to_pdf(), sample.concat_to_pdf())


def test_mistakes_are_named(shards):
    with pytest.raises(AttributeError, match=r"to_spark_df\(\)"):
        shards.groupBy("key")
    with pytest.raises(DataError, match=r"^There is no column 'kye'. Did you mean 'key'\?$"):
        shards.select("kye").collect()
    with pytest.raises(DataError, match="equally many shards, not 3 and 2"):
        shards.zip(shards.repartition(2))


def test_pickles_of_release_0_1_open_and_new_ones_name_no_more():
    old = b"ccopyreg\n_reconstructor\n(corca.data._local\nLocalXShards\ncbuiltins\nobject\nNtR"
    shards = pickle.loads(old + b"(dV_partitions\n((I1\nI2\nl(I3\nllsb.")
    assert shards.transform_shard(str).collect() == ["1", "2", "3"]
    content = pickle.dumps(shards)
    assert content.count(b"orca.") == 1 and pickle.loads(content).num_partitions() == 2
    assert pickle.loads(b"corca.data._spark\nSparkXShards\n.") is SparkXShards
    assert pickle.loads(b"corca.data._xshards\nXShards\n.") is XShards


def test_partition_splits_nested_arrays(spark):
    data = {"x": (np.arange(10).reshape(5, 2), {"z": np.arange(5.0)}), "y": np.arange(5)}
    shards = XShards.partition(data, 7)
    assert [len(each["y"]) for each in shards.collect()] == [1, 1, 1, 1, 1, 0, 0]
    assert shards.rdd.glom().map(len).collect() == [1] * 7
    np.testing.assert_equal(shards.repartition(1).first(), data)
    with pytest.raises(DataError, match="differ in their number of rows"):
        XShards.partition({"x": np.zeros(3), "y": np.zeros(4)})


def test_caching_computes_once(spark):
    calls = spark.sparkContext.accumulator(0)
    offset = SharedValue(100)
    rdd = spark.sparkContext.parallelize(range(4), 2)
    shards = SparkXShards(rdd).transform_shard(lambda n: calls.add(1) or n + offset.value)
    assert not shards.is_cached() and shards.compute().is_cached()
    assert shards.collect() == shards.rdd.collect() == [100, 101, 102, 103]
    assert calls.value == 4
    offset.unpersist()
    assert shards.uncache().collect()[0] == 100 and calls.value == 8


def test_in_and_out_of_spark(spark):
    rows = [
        (2**60, "é", [1.0], Vectors.sparse(3, [1], [2]), datetime.datetime(2020, 1, 2), (1, "s")),
        (None, None, [2.0, 3.0], Vectors.dense(1, 2, 3), None, (2, "t")),
    ]
    df = spark.createDataFrame(rows, ["a.b", "c d", "list", "vector", "when", "struct"])
    back = SparkXShards.from_spark_df(df).transform_shard(lambda frame: frame).to_spark_df()
    assert back.dtypes == df.dtypes and back.collect() == df.collect()
    mixed = LocalXShards(
        [{"n": np.uint8([1]), "m": np.ones((1, 2))}, {"m": np.ones((1, 2)), "n": np.array([0.5])}]
    )
    assert [tuple(row) for row in mixed.to_spark_df().collect()] == [(1, [1, 1]), (0.5, [1, 1])]
    assert XShards.partition(FRAME, 2).to_spark_df().dtypes[1:3] == [
        ("key", "string"),
        ("when", "timestamp_ntz"),
    ]


def test_saved_shards_round_trip_and_are_never_overwritten(spark, shards, tmp_path):
    shards.save_pickle(tmp_path / "saved")
    loaded = XShards.load_pickle(tmp_path / "saved")
    assert loaded.num_partitions() == 3
    assert_frame_equal(loaded.concat_to_pdf(), FRAME)
    with pytest.raises(FileExistsError):
        shards.save_pickle(tmp_path / "saved")
    next((tmp_path / "saved").glob("part-00001*")).write_bytes(b"")
    with pytest.raises(DataError, match=r"part-00001.*\.pickle"):
        loaded.collect()
    with pytest.raises(DataError, match="did not write it"):
        XShards.load_pickle(tmp_path)


@pytest.mark.parametrize("name", ["shards-v1", "shards-v2"])
def test_shards_of_each_format_version_open(spark, tmp_path, name):
    folder = shutil.copytree(ROOT / "tests" / "formats" / name, tmp_path / "shards")
    found = XShards.load_pickle(folder).collect()
    np.testing.assert_equal(
        found, [{"x": [[0, 1], [2, 3]], "y": [0, 1]}, {"x": [[4, 5]], "y": [2]}]
    )
    (folder / "_shards.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(DataError, match="Upgrade orca"):
        XShards.load_pickle(folder)
