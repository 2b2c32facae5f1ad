"""Uses Spark and Ray workers that have another orca, in the folder that its argument names."""

import os
import sys

import pytest

from orca import OrcaContext, init_orca_context
from orca.data import XShards
from orca.errors import ClusterError
from tests.support import on_ray, on_workers, regression

os.environ["PYTHONPATH"] = sys.argv[1]
init_orca_context(cores=2, master="local[1]")
spark = OrcaContext.get_spark_session()


def import_the_installed(batches):
    from orca.errors import OTHER  # noqa: F401

    return batches


spark.range(1).mapInArrow(import_the_installed, "id long").collect()
with pytest.raises(ClusterError, match=r"^A worker on .* another orca than the driver's"):
    XShards.partition(regression(9), 1).transform_shard(len).collect()


def describe(_):
    import orca.errors

    with pytest.raises(ModuleNotFoundError):
        import orca.dropped
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("orca.")]
    other = hasattr(orca.errors, "OTHER") or any("/site/" in file for file in files)
    return any(folder.endswith("/site") for folder in sys.path), other


shards, est = XShards.partition(regression(9), 2), on_ray(2)
assert est.fit(shards)[0]["num_samples"] == 9
assert shards.transform_shard(describe).collect() == [(True, False)] * 2
assert on_workers(est, describe) == [(True, False)] * 2
