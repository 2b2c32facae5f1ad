"""Fitting and applying a TableEncoder, beside Spark ML's stages and beside rows encoded before."""

import statistics

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import torch
from pyspark.ml import Pipeline, feature
from torch import nn

from benchmarks.subject import Clock, Pid, medians, nothing, peak_growth, spark_session, timed
from benchmarks.workloads import RAW_NUMBERS, RAW_TEXTS, SEED, WORKERS, WORKLOADS
from orca.learn.pytorch import Estimator
from orca.table import Categorical, TableEncoder


class Embeds(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ids, self.out = nn.Embedding(10_002, 4), nn.Linear(20 + 10 * 4, 1)

    def forward(self, numbers, categories):
        return self.out(torch.cat([numbers, self.ids(categories).flatten(1)], 1))


def estimator(encoder, model=Embeds, **options):
    where = {"workers_per_node": WORKERS, "seed": SEED, "use_tqdm": False}
    return Estimator.from_torch(model=model, encoder=encoder, task="regression", **where, **options)


def spark_ml(df):
    filled, ids = [f"{n}f" for n in RAW_NUMBERS], [f"{n}i" for n in RAW_TEXTS]
    stages = [
        feature.Imputer(inputCols=RAW_NUMBERS, outputCols=filled, strategy="median"),
        feature.VectorAssembler(inputCols=filled, outputCol="filled"),
        feature.RobustScaler(inputCol="filled", outputCol="numbers", withCentering=True),
        feature.StringIndexer(inputCols=RAW_TEXTS, outputCols=ids, handleInvalid="keep"),
    ]
    return Pipeline(stages=stages).fit(df).transform(df).select("numbers", *ids, "y")


def drain(df):
    df.write.format("noop").mode("overwrite").save()


def to_first_step(df):
    """From the raw DataFrame to encoded rows on the workers, which are running already."""
    with estimator(TableEncoder()) as est:  # Idle workers end in time, so these start them again.
        est.fit(df.limit(50_000), label_cols="y", max_steps=1)
    with estimator(TableEncoder()) as est:
        return timed(lambda: est.fit(df, label_cols="y", max_steps=1))


def encode(name, contender):
    folder, spark = str(WORKLOADS[name].folder()), spark_session()
    df = spark.read.parquet(folder)
    result = medians(
        repeats=1,
        floor_s=lambda: timed(df.mapInArrow(nothing, "rows long").collect),
        spark_ml_s=lambda: timed(lambda: drain(spark_ml(df))),
        alone_s=lambda: timed(lambda: drain(TableEncoder().fit(df, None, "y").transform(df))),
        in_fit_s=lambda: to_first_step(df),
    )
    return result | {"10x_s": to_first_step(spark.read.parquet(*[folder] * 10))}


def encoded_epoch(name, contender):
    workload = WORKLOADS[name]
    raw = pq.read_table(workload.folder())
    before = TableEncoder().fit(raw, None, "y").transform(raw)

    def epoch(encoder, data, features):
        with estimator(encoder, backend="local") as est:
            arguments = {"feature_cols": features, "label_cols": "y", "callbacks": [Clock()]}
            history = est.fit(data, 2, workload.batch_size, **arguments)
        return statistics.mean(each["end"] - each["begin"] for each in history)

    return medians(
        repeats=1,
        raw_s=lambda: epoch(TableEncoder(), raw, None),
        before_s=lambda: epoch(None, before, ["numbers", "categories"]),
    )


def distinct(name, contender):
    """The workers' memory while they count ten times the rows, each with a value of its own."""
    raw = WORKLOADS[name].folder()
    spark_session()
    rows, budget = 10 * pyarrow.dataset.dataset(raw).count_rows(), 200e6
    if not (path := raw.with_name(f"distinct-{rows}.parquet")).exists():
        numbers = pa.array(range(10**12, 10**12 + rows))
        pq.write_table(pa.table({"id": numbers.cast("string"), "y": numbers}), path, 100_000)
    model = nn.Sequential(nn.Embedding(2, 1), nn.Flatten())
    options = {"worker_memory": int(budget), "dtypes": {"y": torch.float64}}
    options["preprocess"] = lambda columns: columns["categories"]
    encoder, small = TableEncoder({"id": Categorical()}), pa.table({"id": ["a"] * 4, "y": [0] * 4})
    with estimator(encoder, model, **options) as est:  # The next estimator gets its processes.
        pids = est.fit(small, label_cols="y", callbacks=[Pid()])[0]["pids"]
    with estimator(encoder, model, **options) as est, peak_growth(pids) as peaks:
        data = pyarrow.dataset.dataset(path)
        seconds = timed(lambda: est.fit(data, label_cols="y", max_steps=1))
    return {"fit_s": seconds, "worker_mb": max(peaks), "budget_mb": budget / 1e6}
