"""Prints how many rows the exports of a recommender and a forecaster give, without Spark or Ray."""

import importlib.util

import orca

assert not any(map(importlib.util.find_spec, ["pyspark", "ray", "torchmetrics", "tqdm"]))
visits = [{"user": 1, "time": 0, "page": 100}]
sales = [{"shop": 0, "month": f"2024-{month:02}-01", "sold": 20.0} for month in range(1, 13)]
print(len(orca.load_model("recommender").recommend(visits, 2)))
print(len(orca.load_model("forecaster").forecast(sales)))
