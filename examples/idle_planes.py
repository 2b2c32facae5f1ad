"""Predicts from a plane's past flights whether it leaves New York again within four weeks."""

from pathlib import Path

import orca
from orca.data import Latest
from orca.events import Events
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator

spark = orca.OrcaContext.get_spark_session()
flights = spark.read.parquet(str(Path(__file__).resolve().parents[1] / "data/flights.parquet"))
events = Events(flights.select("tailnum", "departure", "carrier"), "tailnum", "departure")
rows = events.examples(every="28D", horizon="28D", length=32).select("cutoff", "history", "label")

with Estimator.from_table("classification", metrics=[AUC()], seed=0) as estimator:
    columns = {"feature_cols": ["history"], "label_cols": "label"}
    history = estimator.fit(rows, validation_data=Latest("cutoff"), **columns)
    estimator.export("flies-again")

recent = [{"carrier": "B6", "age": days} for days in (30, 22, 15, 9, 4, 1)]
served = orca.load_model("flies-again").predict({"history": recent})
print(f"AUC {history[-1]['val_auc']:.2f}", served)
