"""Train a digit classifier on a Spark DataFrame with two workers."""

from pathlib import Path

import torch
from pyspark.sql import functions as sf
from torch import nn

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator

init_orca_context(cores=2)
spark = OrcaContext.get_spark_session()

path = Path(__file__).resolve().parent.parent / "data" / "digits.csv"
table = spark.read.csv(str(path), header=True, inferSchema=True)
pixels = sf.array(*(sf.col(f"p{index}") / 16 for index in range(64)))
digits = table.select("id", pixels.alias("pixels"), "digit")
train, test = digits.where("id % 5 != 0"), digits.where("id % 5 = 0")

estimator = Estimator.from_torch(
    model=lambda config: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.01),
    loss=nn.CrossEntropyLoss(),
    metrics=[Accuracy()],
    workers_per_node=2,
    seed=0,
    use_tqdm=True,
)
estimator.fit(train, epochs=30, batch_size=32, feature_cols=["pixels"], label_cols=["digit"])
print(f"Test accuracy: {estimator.evaluate(test)['Accuracy']:.1%}")

scores = estimator.predict(test).to_spark_df()
best = sf.expr("array_position(prediction, array_max(prediction)) - 1")
scores.select("id", "digit", best.alias("predicted")).show(5)

stop_orca_context()
