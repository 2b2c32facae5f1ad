"""Recommends destinations that a plane has not flown to yet, from the order of its flights."""

from pathlib import Path

import orca
from orca.events import Events, Recommender

spark = orca.OrcaContext.get_spark_session()
flights = spark.read.parquet(str(Path(__file__).resolve().parents[1] / "data/flights.parquet"))
earlier, later = Events(flights, entity="tailnum", time="departure").split("2013-11-01")

with Recommender("dest", seed=0) as recommender:
    recommender.fit(earlier)
    scores = recommender.evaluate(earlier, later)
    recommender.export("destinations")

trips = [{"tailnum": "N1", "departure": "2014-01-02 08:00", "dest": "MCO"}]
served = orca.load_model("destinations").recommend(trips, k=3)
print(scores, served, sep="\n")
