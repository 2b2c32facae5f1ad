"""Fits twenty times, and checks the memory and the open files of the driver and the workers."""

import ctypes
import gc
import os

import numpy as np
import psutil
from torch import nn

from orca import OrcaContext, init_orca_context
from tests.support import COLUMNS, adam, on_ray, on_workers

init_orca_context(cores=2)
spark = OrcaContext.get_spark_session()
df = spark.range(0, 20_000, 1, 2).selectExpr("array_repeat(float(id % 7), 128) x", "1.0 y")
est = on_ray(2, model=nn.Linear(128, 1), optimizer=adam)


def trimmed(_):
    ctypes.CDLL(None).malloc_trim(0)  # Workers keep freed memory, up to a bound, for speed.
    return os.getpid()


def usage_after(fits):
    for _ in range(fits):
        est.fit(df, batch_size=5000, **COLUMNS)
    gc.collect()
    processes = map(psutil.Process, [os.getpid(), *on_workers(est, trimmed)])
    return np.array([(each.memory_info().rss, each.num_fds()) for each in processes])


before = usage_after(4)
growth = usage_after(16) - before
assert growth[:, 0].max() < 30e6, growth  # A worker is sent 80 MB in those.
assert growth[:, 1].max() <= 4, growth
