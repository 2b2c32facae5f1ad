"""From a raw table to a model in one call: will a flight from New York arrive late?"""

from pathlib import Path

from orca import OrcaContext
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator
from orca.table import Calendar, TableEncoder, TableNet

path = Path(__file__).resolve().parent.parent / "data" / "flights.parquet"
flights = OrcaContext.get_spark_session().read.parquet(str(path))

encoder = TableEncoder({"departure": Calendar("America/New_York")})
with Estimator.from_torch(
    model=TableNet, encoder=encoder, task="classification", metrics=[AUC()], seed=0
) as estimator:
    history = estimator.fit(
        flights, epochs=3, batch_size=256, label_cols="late", validation_data=0.2
    )
print(estimator.encoder.describe())
print(history.to_pandas()[["epoch", "train_loss", "val_loss", "val_auc"]])
estimator.transform(flights).drop("prediction").show(5, truncate=False)
