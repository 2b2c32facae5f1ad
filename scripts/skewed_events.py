"""Times ``join_history`` for 1,000 rows of one entity that has all the events.

python scripts/skewed_events.py
"""

import time

from pyspark.sql import SparkSession

from orca.events import Events

ROWS = 1000


def seconds_on_spark(spark, count):
    events = spark.range(count).selectExpr("id % 1 user", "id time", "id * 0.5d spend")
    rows = spark.range(1, ROWS + 1).selectExpr("id % 1 user", f"id * {count // ROWS} now")
    started = time.perf_counter()
    joined = Events(events, "user", "time").join_history(rows, "now")
    joined.write.format("noop").mode("overwrite").save()
    return time.perf_counter() - started


if __name__ == "__main__":
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "1g")
    spark = builder.config("spark.ui.showConsoleProgress", False).getOrCreate()
    seconds_on_spark(spark, ROWS)  # Warms the JVM up.
    for count in (100_000, 1_000_000):
        print(f"{count:>9,} events: {seconds_on_spark(spark, count):.1f} s")
