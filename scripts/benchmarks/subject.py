"""orca's side of each measure. It uses only the public API."""

import contextlib
import os
import re
import statistics
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import torch
from torch import nn

from benchmarks.peers import summary
from benchmarks.workloads import EPOCHS, SEED, WORKERS, WORKLOADS
from orca import OrcaContext, init_orca_context
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback


def spark_session(cores=WORKERS):
    """Return a session that has run a job, as a user's has by the time they train."""
    init_orca_context(cores=cores, memory="4g", master=f"local[{WORKERS}]")
    spark = OrcaContext.get_spark_session()
    spark.range(10).count()
    return spark


def estimator(workload, workers=WORKERS, **options):
    return Estimator.from_torch(
        model=workload.model,
        optimizer=lambda model, config: torch.optim.Adam(model.parameters(), workload.rate),
        loss=nn.MSELoss(),
        workers_per_node=workers,
        seed=SEED,
        use_tqdm=False,
        **options,
    )


def fit(est, workload, data, **options):
    columns = {"feature_cols": workload.features, "label_cols": "y"}
    return est.fit(data, batch_size=workload.batch_size, **columns, **options)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(repeats=3, **measures):
    """Run each measure once to warm up, and then all in turn."""
    rounds = [{key: run() for key, run in measures.items()} for _ in range(repeats + 1)]
    return {key: statistics.median(each[key] for each in rounds[1:]) for key in measures}


class Clock(Callback):
    def before_train_epoch(self, runner):
        self.begin = time.time()

    def after_train_epoch(self, runner):
        runner.epoch_stats.update(begin=self.begin, end=time.time())


def train(name, contender):
    workload = WORKLOADS[name]
    workers = 4 if contender == "orca-4" else WORKERS
    df = spark_session(workers).read.parquet(str(workload.folder()))
    start = time.time()
    options = {"orca-bf16": {"precision": "bf16"}, "orca-local": {"backend": "local"}}
    est = estimator(workload, workers, **options.get(contender, {}))
    history = fit(est, workload, df, epochs=EPOCHS, callbacks=[Clock()])
    result = summary([each["end"] for each in history], history[-1]["train_loss"], start)
    # An epoch without the snapshot before it.
    steps = statistics.mean(each["end"] - each["begin"] for each in history[1:])
    return result | {"steps_s": steps, "first_step_s": history[0]["begin"] - start}


def compiled(name, contender):
    """Epochs with and without ``compile=True`` take turns, as the machine's drift is larger."""
    workload = WORKLOADS[name]
    files = pyarrow.dataset.dataset(workload.folder())

    def epochs_of(**options):
        est = estimator(workload, backend="local", **options)

        def epoch():
            (stats,) = fit(est, workload, files, callbacks=[Clock()])
            return stats["end"] - stats["begin"]

        return epoch

    return medians(5, default_s=epochs_of(), compiled_s=epochs_of(compile=True))


def nothing(batches):
    yield pa.RecordBatch.from_pydict({"rows": [sum(batch.num_rows for batch in batches)]})


def move(name, contender):
    """Until the rows are checked, converted and ready for the first step."""
    workload = WORKLOADS[name]
    df, est = spark_session().read.parquet(str(workload.folder())), estimator(workload)

    def moving(data):
        return fit(est, workload, data, max_steps=1, profile=True)[0]["profile"]["data_move_s"]

    return medians(
        floor_s=lambda: timed(df.mapInArrow(nothing, "rows long").collect),
        spark_s=lambda: moving(df),
        dataset_s=lambda: moving(pyarrow.dataset.dataset(workload.folder())),
    )


def batch_udf(model):
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import FloatType

    model.eval()

    def load():
        return torch.no_grad()(lambda x: model(torch.from_numpy(x)).numpy()[:, 0])

    return predict_batch_udf(
        load, return_type=FloatType(), batch_size=1024, input_tensor_shapes=[[64]]
    )


def infer(name, contender):
    from pyspark.sql import functions as sf

    workload = WORKLOADS[name]
    df, est = spark_session().read.parquet(str(workload.folder())), estimator(workload)
    udf = batch_udf(est.get_model())
    features = sf.col("x") if name == "tabular" else sf.array(*workload.features)

    def theirs():
        return df.withColumn("prediction", udf(features))

    def ours():
        return est.transform(df, workload.features)

    def drain(make):
        return timed(lambda: make().write.format("noop").mode("overwrite").save())

    def cached(action):
        seconds = timed(action)
        df.sparkSession.catalog.clearCache()
        return seconds

    means = [make().agg(sf.avg("prediction")).first()[0] for make in (theirs, ours)]
    assert abs(means[0] - means[1]) < 1e-6, means
    return medians(
        repeats=1,
        udf_s=lambda: drain(theirs),
        transform_s=lambda: drain(ours),
        udf_cached_s=lambda: cached(lambda: theirs().cache().count()),
        predict_s=lambda: cached(lambda: est.predict(df, 1024, workload.features)),
    )


class Pid(Callback):
    def after_train_epoch(self, runner):
        pids = [None] * runner.size
        torch.distributed.all_gather_object(pids, os.getpid())
        runner.epoch_stats["pids"] = pids


def anonymous_mb(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024e-6


@contextlib.contextmanager
def peak_growth(pids):
    """Yield a list that ends up with the most that each process's anonymous memory grew."""
    before, peaks, done = list(map(anonymous_mb, pids)), [0.0] * len(pids), threading.Event()

    def sample():
        while not done.wait(0.02):
            for index, pid in enumerate(pids):
                peaks[index] = max(peaks[index], anonymous_mb(pid) - before[index])

    (thread := threading.Thread(target=sample)).start()
    yield peaks
    done.set()
    thread.join()


def resources(name, contender):
    """A second estimator's start, features that are not in use, memory, and ten times the rows."""
    workload, spark = WORKLOADS[name], spark_session()
    df = spark.read.parquet(str(workload.folder()))
    small, result = df.limit(1000), {}
    for key in ("first_s", "second_s"):
        with estimator(workload) as est:
            result[key] = timed(lambda: fit(est, workload, small, max_steps=1))
    est, files = estimator(workload, metrics=MAE()), pyarrow.dataset.dataset(workload.folder())
    share = result["share_mb"] = df.count() * 65 * 4e-6 / WORKERS
    result["budget_mb"] = 10 * share / 4
    tenfold = spark.read.parquet(*[str(workload.folder())] * 10)
    for key, data, memory in (("1x", df, None), ("10x", tenfold, int(result["budget_mb"] * 1e6))):
        with estimator(workload, worker_memory=memory, initialization_hook=lambda: None) as each:
            pids = fit(each, workload, small, callbacks=[Pid()])[0]["pids"]
            with peak_growth([os.getpid(), *pids]) as peaks:
                result[f"{key}_s"] = timed(lambda: fit(each, workload, data))  # noqa: B023
        result |= {f"{key}_driver_mb": peaks[0], f"{key}_worker_mb": max(peaks[1:])}
    return result | medians(
        plain_s=lambda: timed(lambda: fit(est, workload, files)),
        idle_callbacks_s=lambda: timed(
            lambda: fit(est, workload, files, callbacks=[Callback()] * 5)
        ),
    )
