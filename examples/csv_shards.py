"""From CSV files through transform_shard to fit."""

from pathlib import Path

import torch
from torch import nn

from orca.data.pandas import read_csv
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator


def to_arrays(frame):
    return {"x": frame.filter(regex=r"^p\d+$").to_numpy() / 16, "y": frame["digit"].to_numpy()}


shards = read_csv(Path(__file__).resolve().parent.parent / "data" / "*.csv").repartition(4)
train = shards.transform_shard(lambda frame: to_arrays(frame[frame["id"] % 5 != 0]))
test = shards.transform_shard(lambda frame: to_arrays(frame[frame["id"] % 5 == 0]))

with Estimator.from_torch(
    model=nn.Linear(64, 10),
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.03),
    loss=nn.CrossEntropyLoss(),
    metrics=[Accuracy()],
    workers_per_node=2,
) as estimator:
    estimator.fit(train, epochs=10)
    result = estimator.evaluate(test)
print(result)
