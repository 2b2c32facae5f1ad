"""A backtest of three folds, beside the time that its epochs alone take."""

from pyspark.sql import functions

from benchmarks.subject import Clock, estimator, fit, spark_session, timed
from benchmarks.workloads import SEED, WORKLOADS
from orca.learn.pytorch.callbacks import DriverCallback

EPOCHS = 10


def backtest(name, contender):
    """The workers are running already. The time includes moving the rows, and scoring them."""
    workload = WORKLOADS[name]
    spark = spark_session()
    df = spark.read.parquet(str(workload.folder()))
    df = df.withColumn("day", functions.floor(functions.rand(SEED) * 365))
    est = estimator(workload)
    fit(est, workload, df.limit(1000))
    epochs = []
    options = {
        "epochs": EPOCHS,
        "batch_size": workload.batch_size,
        "callbacks": [Clock(), DriverCallback(epochs.append)],
    }
    seconds = timed(lambda: est.backtest(df, "day", **options))

    read = spark.sparkContext.accumulator(0)

    def counted(batches):
        for batch in batches:
            read.add(batch.num_rows)
            yield batch

    est.backtest(df.mapInArrow(counted, df.schema), "day", max_steps=1, batch_size=8192)
    return {
        "total_s": seconds,
        "epochs_s": sum(each["end"] - each["begin"] for each in epochs),
        "read_rows": read.value,
        "table_rows": df.count(),
    }
