import sys

import pyspark
import pytest

from tests.deployment.programs import DIGITS, MODULE
from tests.support import ROOT, run, run_program

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 ships no Connect server"),
]

SESSION = """
from pyspark.sql import SparkSession
builder = SparkSession.builder.config("spark.sql.shuffle.partitions", 2)
spark = builder.remote("local[2]").getOrCreate()
assert init_orca_context(cores=2) is None
"""

BOTH_WAYS = """
from orca.data import SharedValue
from orca._driver.sources.spark import delivery
from tests.support import assert_same_weights
from orca.table import TableEncoder
from tests.table.tables import learnt, table_estimator

raw = spark.range(60).selectExpr("id / 7 a", "timestamp_seconds(id) t", "string(id % 2 = 0) y")
(table := table_estimator()).fit(raw, label_cols="y")
assert learnt(table.encoder) == learnt(TableEncoder().fit(raw, ["a", "t"]))
assert table.transform(raw).first().predicted_label in ("false", "true")

streamed = digits_job(spark, workers_per_node=2)
# From here on the tasks cannot reach the workers: nothing listens at these addresses.
route = delivery.FlightRoute
delivery.FlightRoute = lambda addresses, token: route(["grpc://127.0.0.1:1"] * 2, token)
with pytest.raises(ClusterError, match="cannot reach the worker.*staging_dir"):
    streamed.predict(spark.range(1).selectExpr("array_repeat(0f, 64) x"))
delivery.FlightRoute = route
init_orca_context(cores=2, staging_dir="staging")
staged = digits_job(spark, workers_per_node=2)
assert_same_weights(staged.get_model(), streamed.get_model(), tolerance=0)
assert os.listdir("staging") == []
with pytest.raises(ClusterError, match="Spark Connect has none"):
    SharedValue(1)
stop_orca_context()
assert spark.range(3).count() == 3
"""

SERVERLESS = """
from pyspark.errors import AnalysisException
from pyspark.sql.connect import catalog, conf, dataframe
from orca.data.pandas import read_csv
from tests.support import ROOT, estimator

def refuse(*arguments, **keywords):
    raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] It is not supported.")

for name in "cache", "persist", "unpersist", "checkpoint", "localCheckpoint":
    setattr(dataframe.DataFrame, name, refuse)
catalog.Catalog.cacheTable = catalog.Catalog.clearCache = refuse
allowed = conf.RuntimeConf.get
conf.RuntimeConf.get = lambda self, key, *rest: (
    refuse if "caseSensitive" in key or "files." in key else allowed)(self, key, *rest)
sys.modules["orca._runtime.cluster.spark_session"]._caching.clear()  # It did cache a moment ago.
# And its server is older than its client.
vars(spark).pop("version", None)
type(spark).version, sys.modules["pyspark.sql.functions"].arrow_udf = "4.0.0", refuse
init_orca_context(cores=2)
df, est = spark.range(9).selectExpr("array(id, 1, 2, 3) x", "id / 9 y"), estimator()
est.fit(df, feature_cols="x", label_cols="y")
wanted = est.transform(df).collect()
with pytest.raises(ClusterError, match="refuses to cache.*output_dir"):
    est.predict(df)
assert est.predict(df, 1024, output_dir="scores").to_spark_df().collect() == wanted
init_orca_context(cores=2, staging_dir="kept")
assert est.predict(df, 1024).to_spark_df().collect() == wanted
assert len(digits := read_csv(ROOT / "data" / "digits.csv")) == 1797
assert not digits.sort_values().is_cached()
with pytest.raises(ClusterError, match="Spark Connect has none"):
    estimator(backend="spark").fit(df, feature_cols="x", label_cols="y")
stop_orca_context()
assert os.listdir("kept") == []
"""

SHARDS_AND_A_LARGE_MODEL = """
from orca.data import XShards
from orca.data.pandas import read_csv
from tests.data.test_shards import FRAME, check_operations
from tests.support import ROOT, on_ray, predictions, regression

check_operations(XShards.partition(FRAME, 3))
assert len(read_csv(ROOT / "data" / "digits.csv")) == 1797
import pandas as pd
table = XShards.partition(pd.DataFrame({"k": [3, 1, 3, 2], "v": [1, None, 4, 2], "ok": True}), 2)
keys = table.select("k").deduplicates()
joined = table.group_by("k", {"v": "sum"}, join=True).merge(keys, on="k")
assert (ordered := joined.sort_values(["k", "v"], False)).is_cached()
assert ordered.concat_to_pdf()["sum(v)"].fillna(0).tolist() == [5, 5, 2, 0]
assert ordered.describe("v").v[0] == "3"
drawn = XShards.partition(pd.DataFrame({"k": range(99)}), 2).transform_shard(lambda f: f.sample(9))
kept = drawn.deduplicates().compute()
assert set(kept.concat_to_pdf().k) == {row.k for row in kept.to_spark_df().collect()}
with pytest.raises(DataError, match=r'resolve "sum.ok."'):
    table.group_by("k", {"ok": "sum"})
XShards.partition(regression(30), 4).save_pickle("saved")
shards, est = XShards.load_pickle("saved"), on_ray(2)
assert est.fit(shards)[0]["num_samples"] == len(predictions(est.predict(shards))) == 30

large = on_ray(2, model=lambda config: nn.Embedding(9_000_000, 4))  # 144 MB
ids, table = spark.range(8_999_997, 9_000_000, 1, 1), large.get_model().weight
for result in (large.transform(ids, "id"), large.predict(ids, feature_cols="id").to_spark_df()):
    assert [row.prediction for row in result.collect()] == table[-3:].tolist()
"""


@pytest.mark.parametrize(
    "program",
    [BOTH_WAYS + SERVERLESS, pytest.param(SHARDS_AND_A_LARGE_MODEL, marks=pytest.mark.long)],
    ids=["streaming, staging and serverless", "shards and a large model"],
)
def test_on_spark_connect(tmp_path, isolated, program):
    (tmp_path / "networks.py").write_text(MODULE)
    done = run_program(tmp_path, DIGITS + SESSION + program, prefix=isolated)
    assert "Epoch 1/" in done.stderr


@pytest.mark.long
def test_tasks_that_predict_alone_are_told_of_on_the_driver(tmp_path, isolated):
    program = ROOT / "tests" / "deployment" / "connect_fallback.py"
    run([*isolated, sys.executable, program], tmp_path)
