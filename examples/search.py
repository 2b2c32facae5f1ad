"""Tune the model of the quickstart, and judge the best one on flights that it never saw."""

from pathlib import Path

import torch

from orca import OrcaContext
from orca.automl import AutoEstimator, hp
from orca.table import Calendar, TableEncoder, TableNet

path = Path(__file__).resolve().parent.parent / "data" / "flights.parquet"
flights = OrcaContext.get_spark_session().read.parquet(str(path))
train, test = flights.randomSplit([0.8, 0.2], seed=0)

search = AutoEstimator.from_torch(
    model=TableNet,
    optimizer=lambda model, config: torch.optim.AdamW(model.parameters(), config["lr"]),
    encoder=TableEncoder({"departure": Calendar("America/New_York")}),
    task="classification",
    seed=0,
)
search.fit(
    train,
    epochs=3,
    batch_size=256,
    label_cols="late",
    validation_data=0.2,
    metric="auc",
    n_sampling=6,
    search_space={"lr": hp.loguniform(5e-4, 2e-2), "dropout": hp.uniform(0, 0.3)},
    scheduler="asha",
)
print(search.get_trials())
with search.get_best_estimator() as best:
    result = best.evaluate(test, batch_size=1024)
print(search.get_best_config(), result)
search.plot().savefig("search.png")
