"""Times one epoch of a Recommender or a Forecaster on made-up events in Spark.

    python scripts/scale_events.py recommender 500000 5000000

It also gives the peak of the memory that the training process holds, without mapped files.
"""

import argparse
import statistics
import tempfile
import threading
import time

import psutil
from pyspark.sql import SparkSession

import orca
from orca.events import Events, Forecaster, Recommender

EVENTS_AN_ENTITY = 200


class PeakMemory(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.bytes = 0

    def run(self):
        while True:
            memory = psutil.Process().memory_info()
            self.bytes = max(self.bytes, memory.rss - memory.shared)
            time.sleep(0.05)


def made_up(spark, count, arguments):
    entities = arguments.entities or max(count // EVENTS_AN_ENTITY, 1)
    df = spark.range(count).selectExpr(f"id % {entities} entity", f"id div {entities} time")
    item = f"pmod(hash(entity) + time, {arguments.items}) item"
    value = "(1 + entity % 7) * (10 + sin(time * pi() / 6) + randn(0) / 5) value"
    return Events(df.selectExpr("*", item, value), "entity", "time")


def served_milliseconds(recommender):
    with tempfile.TemporaryDirectory() as folder:
        model = orca.load_model(recommender.export(f"{folder}/model"))
    seconds = []
    for entity in range(200):
        request = [{"entity": entity, "time": step, "item": entity + step} for step in range(50)]
        start = time.perf_counter()
        model.recommend(request)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds), len(model.encoder.vocabulary("items"))


def measure(spark, count, arguments):
    keywords = {"backend": "local", "seed": 0, "worker_memory": arguments.worker_memory}
    if arguments.job == "recommender":
        model = Recommender("item", **keywords)
    else:
        model = Forecaster("value", 12, **keywords)
    with model:
        model.fit(made_up(spark, count, arguments), epochs=1, max_steps=arguments.max_steps)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["recommender", "forecaster"])
    parser.add_argument("events", type=int, nargs="+")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument(
        "--entities", type=int, help=f"by default one for {EVENTS_AN_ENTITY} events"
    )
    parser.add_argument("--worker-memory", default="256m")
    parser.add_argument("--max-steps", type=int)
    arguments = parser.parse_args()
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "1g")
    spark = builder.config("spark.ui.showConsoleProgress", False).getOrCreate()
    measure(spark, 5000, arguments)  # Warms the JVM up.
    peak = PeakMemory()
    peak.start()
    for count in arguments.events:
        before = psutil.Process().memory_info()
        peak.bytes = 0
        start = time.perf_counter()
        model = measure(spark, count, arguments)
        growth = (peak.bytes - before.rss + before.shared) >> 20
        print(f"{count:,} events: {time.perf_counter() - start:.0f} s, {growth:,} MB", flush=True)
    if arguments.job == "recommender":
        print("a served request: {:.1f} ms among {:,} items".format(*served_milliseconds(model)))


if __name__ == "__main__":
    main()
