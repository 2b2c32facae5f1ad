"""The time to the first step from a Delta table, beside the same Parquet files as a Dataset."""

import shutil
import tempfile

import pyarrow.dataset

from benchmarks.subject import estimator, fit, medians, timed
from benchmarks.workloads import WORKLOADS


def from_delta(name, contender):
    """Both times include opening the table. The workers are running already."""
    import deltalake

    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as parent, estimator(workload, backend="local") as est:
        folder = shutil.copytree(workload.folder(), f"{parent}/table")
        deltalake.convert_to_deltalake(folder)  # This adds a log, and leaves the files as they are.

        def first_step(open_table, path):
            return timed(lambda: fit(est, workload, open_table(path), max_steps=1))

        return medians(
            repeats=5,
            parquet_s=lambda: first_step(pyarrow.dataset.dataset, workload.folder()),
            delta_s=lambda: first_step(deltalake.DeltaTable, folder),
        )
