"""Trains and predicts on three kinds of data, in a process that cannot import Ray or Spark."""

# ruff: noqa: E402
import sys

sys.modules.update(ray=None, pyspark=None)
import pyarrow
import pyarrow.dataset

from tests.support import COLUMNS, as_pandas, estimator, regression

data, est = regression(20), estimator()
files = pyarrow.dataset.dataset(pyarrow.Table.from_pandas(as_pandas(data)))
for each, columns in (data, {}), (as_pandas(data), COLUMNS), (files, COLUMNS):
    print(est.fit(each, **columns)[0]["num_samples"], len(est.predict(each)))
