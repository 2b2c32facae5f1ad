"""An exported model beside a scikit-learn pipeline, and Parquet to Parquet beside a UDF."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from sklearn import compose, impute, neural_network, pipeline, preprocessing

import orca
from benchmarks.subject import batch_udf, estimator, medians, spark_session, timed
from benchmarks.workloads import RAW_NUMBERS, RAW_TEXTS, SEED, WORKLOADS
from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet

FIRST = """
import sys, time
import orca, pandas
load = orca.load_model
start = time.perf_counter()
load(sys.argv[1]).predict(eval(sys.argv[2]))
print(time.perf_counter() - start)
"""


def exported(table, folder):
    options = {"task": "regression", "config": {"width": 128, "depth": 2}, "backend": "local"}
    est = Estimator.from_torch(
        model=TableNet, encoder=TableEncoder(min_count=1), seed=SEED, **options
    )
    est.fit(table, label_cols="y", max_steps=2)
    return est.export(folder)


def exported_ensemble(table, folder):
    est = Estimator.from_table("regression", backend="local", seed=SEED)
    est.fit(table, label_cols="y", max_steps=2)
    return est.export(folder)


def scikit(frame):
    """Ordinal codes, which are its quickest way to encode a string."""
    numbers = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.RobustScaler()
    )
    texts = preprocessing.OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
    )
    columns = compose.make_column_transformer((numbers, RAW_NUMBERS), (texts, RAW_TEXTS))
    model = neural_network.MLPRegressor(hidden_layer_sizes=(128, 128), max_iter=1)
    return pipeline.make_pipeline(columns, model).fit(frame.drop(columns="y"), frame["y"])


def one_row(name, contender):
    warnings.simplefilter("ignore")
    table = pq.read_table(WORKLOADS[name].folder())[:100_000]
    rows = table.drop_columns("y")[:200].to_pylist()
    ids = pa.array([f"s9-value-{each % 90_000}" for each in range(len(table))])
    wider = table.set_column(table.column_names.index("s9"), "s9", ids)
    theirs = scikit(table.to_pandas())
    frames = [pd.DataFrame([row]).astype(dict.fromkeys(RAW_NUMBERS, float)) for row in rows]

    with tempfile.TemporaryDirectory() as folder:
        ours = orca.load_model(exported(table, f"{folder}/a"))
        larger = orca.load_model(exported(wider, f"{folder}/b"))
        ensemble = orca.load_model(exported_ensemble(table, f"{folder}/c"))
        command = [sys.executable, "-c", FIRST, f"{folder}/a", repr(rows[0])]
        first = float(subprocess.run(command, capture_output=True, check=True).stdout)
    calls = {"scikit_ms": theirs.predict, "orca_ms": ours.predict, "larger_ms": larger.predict}
    calls["ensemble_ms"] = ensemble.predict
    times = {key: [] for key in calls}
    for start in range(0, len(rows), 10):  # In short turns, as the machine's speed drifts.
        for key, predict in calls.items():
            given = (frames if key == "scikit_ms" else rows)[start : start + 10]
            times[key] += [1e3 * timed(functools.partial(predict, row)) for row in given]
    return {"first_s": first} | {key: statistics.median(each) for key, each in times.items()}


def files(name, contender):
    """Both keep the label beside the prediction, and then every column."""
    workload = WORKLOADS[name]
    spark, est, source = spark_session(), estimator(workload), str(workload.folder())
    udf, means = batch_udf(est.get_model()), []

    def writing(write):
        with tempfile.TemporaryDirectory() as parent:
            seconds = timed(lambda: write(os.path.join(parent, "out")))
            scores = pq.read_table(f"{parent}/out", columns=["prediction"])["prediction"]
        means.append(np.mean(scores.to_numpy(), dtype=float))
        assert abs(means[-1] - means[0]) < 1e-6, means
        return seconds

    def theirs(kept, out):
        spark.read.parquet(source).select(*kept, udf("x").alias("prediction")).write.parquet(out)

    def ours(kept, out):
        est.predict(pyarrow.dataset.dataset(source), 1024, "x", output_dir=out, keep_cols=kept)

    return medians(
        repeats=1,
        udf_s=lambda: writing(functools.partial(theirs, ["y"])),
        orca_s=lambda: writing(functools.partial(ours, ["y"])),
        udf_all_s=lambda: writing(functools.partial(theirs, ["x", "y"])),
        orca_all_s=lambda: writing(functools.partial(ours, ["x", "y"])),
    )
