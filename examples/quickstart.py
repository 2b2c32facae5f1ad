"""From a raw table to an exported model: will a flight from New York arrive late?"""

from pathlib import Path
from tempfile import TemporaryDirectory

import orca
from orca.learn.metrics import AUC
from orca.learn.pytorch import Estimator
from orca.table import Calendar, TableEncoder, TableNet

path = Path(__file__).resolve().parent.parent / "data" / "flights.parquet"
flights = orca.OrcaContext.get_spark_session().read.parquet(str(path))
# A model is used on later flights than it learns from, so it is tested on later ones too.
is_later = flights.departure >= "2013-11-01 00:00:00-04:00"
train = flights.where(~is_later)
test = flights.where(is_later)

estimator = Estimator.from_torch(
    model=TableNet,
    encoder=TableEncoder({"departure": Calendar("America/New_York")}),
    task="classification",
    metrics=[AUC()],
    workers_per_node="auto",
    seed=0,
    use_tqdm=True,
)
estimator.fit(train, epochs=3, batch_size=256, label_cols="late")
print(f"Test AUC: {estimator.evaluate(test, batch_size=1024)['AUC']:.3f}")
estimator.transform(test).drop("prediction").show(5)

with TemporaryDirectory() as folder:
    model = orca.load_model(estimator.export(f"{folder}/late-flights"))
flight = {"carrier": "EV", "tailnum": None, "origin": "EWR", "dest": "ATL", "distance": 746}
print("A new flight:", model.predict({**flight, "departure": "2014-01-09 19:00"}))
