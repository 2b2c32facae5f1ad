"""Forecasts each airport's flights a day for two weeks, after a backtest."""

from pathlib import Path

import orca
from orca.events import Events, Forecaster

spark = orca.OrcaContext.get_spark_session()
flights = spark.read.parquet(str(Path(__file__).resolve().parents[1] / "data/flights.parquet"))
day = "date(convert_timezone('America/New_York', departure)) day"
daily = flights.selectExpr("origin", day).groupBy("origin", "day").count()
events = Events(daily, entity="origin", time="day")

with Forecaster("count", horizon=14, seed=0) as forecaster:
    scores = forecaster.backtest(events, folds=2)
    forecaster.fit(events)
    forecaster.export("daily-flights")

recent = [row.asDict() for row in daily.where("origin = 'JFK'").collect()]
served = orca.load_model("daily-flights").forecast(recent)
print(scores, served, sep="\n")
