"""A weekly job: train the registered model on, and register the result if it is better.

The flights arrive in a Delta table, and this plays three weeks in a temporary folder. It needs
the extras delta and mlflow, and for the registry on SQLite the packages sqlalchemy and alembic.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import pandas as pd
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

import orca.mlflow
from orca.data import Latest
from orca.learn.pytorch import Estimator
from orca.table import Calendar, TableEncoder, TableNet

NAME = "late-flights"
ZONE = "America/New_York"
SETTINGS = {"backend": "local", "seed": 0}


def weekly_job(table, monday, experiment):
    """Train on the flights before ``monday``, and judge by those since. Return the outcome."""
    registry = mlflow.MlflowClient()
    latest_week = pa.table(table.scan(predicate=f"departure >= '{monday.isoformat()}'"))
    if registry.search_registered_models(f"name = '{NAME}'"):
        estimator = Estimator.from_trained(
            f"models:/{NAME}@champion", config={"lr": 1e-3}, **SETTINGS
        )
        old_loss = estimator.evaluate(latest_week)["val_loss"]  # It is still the old model.
    else:
        encoder = TableEncoder({"departure": Calendar(ZONE)})
        estimator = Estimator.from_torch(
            model=TableNet, encoder=encoder, task="classification", **SETTINGS
        )
        old_loss = None

    with estimator, mlflow.start_run(experiment_id=experiment):
        held_out = Latest("departure", since=monday)
        history = estimator.fit(table, batch_size=256, label_cols="late", validation_data=held_out)
        new_loss = history[-1]["val_loss"]
        is_better = old_loss is None or new_loss < old_loss
        if is_better:
            logged = orca.mlflow.log_model(estimator, registered_model_name=NAME)
            registry.set_registered_model_alias(NAME, "champion", logged.registered_model_version)
    return {"old_loss": old_loss, "new_loss": new_loss, "registered": is_better}


flights = pd.read_parquet(Path(__file__).resolve().parent.parent / "data" / "flights.parquet")
with TemporaryDirectory() as folder:
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    experiment = mlflow.create_experiment(NAME, artifact_location=f"{folder}/models")
    outcomes = {}
    for monday in pd.date_range("2013-06-03", periods=3, freq="7D", tz=ZONE):
        has_arrived = flights["departure"] < monday + pd.Timedelta("7D")
        arrived = pa.Table.from_pandas(flights[has_arrived], preserve_index=False)
        write_deltalake(f"{folder}/flights", arrived, mode="append")
        flights = flights[~has_arrived]
        outcomes[monday.date()] = weekly_job(DeltaTable(f"{folder}/flights"), monday, experiment)
    champion = orca.load_model(f"models:/{NAME}@champion")

weeks = pd.DataFrame.from_dict(outcomes, orient="index")
print(weeks)
print("The champion was trained on", champion.data_versions)
