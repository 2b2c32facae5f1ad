"""Trains in a thread after the main thread has ended with the statement in its argument."""

import sys
import threading

from pyspark.sql import SparkSession

from tests.support import COLUMNS, as_spark, estimator, regression

spark = SparkSession.builder.master("local-cluster[1,2,1024]").getOrCreate()
est, df = estimator(backend="ray"), as_spark(spark, regression(9), [9])
est.evaluate(df, **COLUMNS)


def train():
    threading.main_thread().join()
    print("trained on", est.fit(df, **COLUMNS)[0]["num_samples"])


threading.Thread(target=train).start()
exec(sys.argv[1])
