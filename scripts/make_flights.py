"""Write data/flights.parquet, a sample of the flights that left New York in 2013."""

import tempfile
from pathlib import Path

import pandas as pd
from benchmarks.public_tables import all_flights

with tempfile.TemporaryDirectory() as folder:
    flights = all_flights(Path(folder)).sample(60_000, random_state=0).sort_index()
departure = pd.to_datetime(flights.time_hour) + pd.to_timedelta(flights.minute, "min")
table = flights[["carrier", "tailnum", "origin", "dest", "distance"]].assign(
    departure=departure.dt.tz_convert("America/New_York").dt.as_unit("us"),
    late=(flights.arr_delay > 15).map({True: "yes", False: "no"}),
)
path = Path(__file__).parent.parent / "data" / "flights.parquet"
table.to_parquet(path, index=False, compression="zstd")
