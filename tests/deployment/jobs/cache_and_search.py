"""Counts the rows that Spark computes for a cache and for a search, on separate hosts."""

import sys

import pytest
import torch
from torch import nn

from orca import OrcaContext
from orca.automl import AutoEstimator, hp
from orca.data import WorkerCache
from orca.learn.pytorch import Estimator
from tests.deployment.hosts import Hosts
from tests.deployment.jobs.on_hosts import BATCH, standalone, table
from tests.support import COLUMNS, assert_same_weights, estimator, train_plainly

backend = sys.argv[1]
hosts = Hosts()
standalone(hosts, cores=3)
computed = OrcaContext.get_spark_context().accumulator(0)


def counting(batches):
    for batch in batches:
        computed.add(len(batch))
        yield batch


df = table().mapInArrow(counting, table().schema)
with WorkerCache(df) as rows:
    for count in 2, 1:
        with estimator(backend=backend, num_workers=count) as est:
            expected, _ = train_plainly(est.get_model(), [BATCH])
            est.fit(rows, 1, 203, **COLUMNS)
            assert_same_weights(est.get_model(), expected)
assert computed.value == 203
parts = {
    "model": lambda config: nn.Linear(4, 1),
    "optimizer": lambda model, config: torch.optim.SGD(model.parameters(), config["lr"]),
    "loss": nn.MSELoss(),
    "seed": 0,
}
search = AutoEstimator.from_torch(**parts, backend=backend, num_workers=2)
space = {"lr": hp.grid_search([0.01, 0.03, 0.1, 0.3])}
search.fit(df, 2, 0.25, search_space=space, **COLUMNS)
assert computed.value == 2 * 203
for trial in search.get_trials().itertuples():
    plain = Estimator.from_torch(**parts, backend="local", config={"lr": trial.lr})
    history = plain.fit(df, 2, validation_data=0.25, **COLUMNS)
    assert trial.score == pytest.approx(min(each["val_loss"] for each in history), rel=1e-5)
