"""The two back ends on a standalone cluster of two executors, each with a worker."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyspark

from benchmarks.peers import summary
from benchmarks.subject import Clock, estimator, fit
from benchmarks.workloads import EPOCHS, WORKERS, WORKLOADS
from orca import OrcaContext, init_orca_context, stop_orca_context

MASTER = "spark://127.0.0.1:7077"


def on_spark(name, contender):
    scala = "2.12" if pyspark.__version__ < "4" else "2.13"
    os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION=scala)
    os.environ.update(SPARK_LOCAL_HOSTNAME="localhost", PYSPARK_PYTHON=sys.executable)
    workload, launch = WORKLOADS[name], f"{pyspark.__path__[0]}/bin/spark-class"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        worker = f"worker.Worker --cores {2 * WORKERS} --memory 4g --work-dir {folder} {MASTER}"
        daemons = [
            subprocess.Popen(
                [launch, *f"org.apache.spark.deploy.{each}".split()], stderr=log, stdout=log
            )
            for each in ("master.Master --host 127.0.0.1", worker)
        ]
        try:
            while "Successfully registered" not in Path(log.name).read_text():
                time.sleep(0.5)
            init_orca_context("standalone", 2, "2g", WORKERS, master=MASTER)
            df = OrcaContext.get_spark_session().read.parquet(str(workload.folder()))
            df.count()
            start = time.time()
            est = estimator(workload, 1, backend="spark" if contender == "on_spark" else "pytorch")
            history = fit(est, workload, df, epochs=EPOCHS, callbacks=[Clock()])
            assert est.num_workers == WORKERS
            result = summary([each["end"] for each in history], history[-1]["train_loss"], start)
            return result | {"first_step_s": history[0]["begin"] - start}
        finally:
            stop_orca_context()
            for each in daemons:
                each.terminate()
                each.wait()


on_ray = on_spark
