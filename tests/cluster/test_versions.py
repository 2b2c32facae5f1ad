"""Workers that have an orca of their own, under the driver's version number."""

import shutil
import sys

import pytest

from orca._runtime.cluster import shipping
from tests.support import ROOT, run, run_program


@pytest.fixture
def installed(tmp_path):
    """A folder with a copy of this orca."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "orca", tmp_path / "site" / "orca", ignore=ignored).parent


def make_another_version(installed):
    with open(installed / "orca" / "errors.py", "a") as file:
        file.write("OTHER = True\n")
    (installed / "orca" / "dropped.py").touch()


OPEN_A_PARCEL = """
import pickle, sys
exec(sys.argv[1])
try:
    pickle.load(open("parcel", "rb"))
except ImportError as error:
    sys.exit(print(error))
import orca.errors
print(orca.errors.__file__, hasattr(orca.errors, "OTHER"))
"""


def open_a_parcel(folder, path, before=""):
    (folder / "parcel").write_bytes(shipping.pack(None))
    return run([sys.executable, "-c", OPEN_A_PARCEL, before], folder, PYTHONPATH=str(path)).stdout


@pytest.mark.parametrize("zipped", [False, True], ids=["folder", "zip"])
def test_an_identical_copy_is_used_even_if_it_is_imported_already(tmp_path, installed, zipped):
    path = shutil.make_archive(tmp_path / "code", "zip", installed) if zipped else installed
    assert open_a_parcel(tmp_path, path, "import orca") == f"{path}/orca/errors.py False\n"


def test_a_copy_that_lacks_a_file_is_passed_over(tmp_path, installed):
    (installed / "orca" / "context.py").unlink()
    assert open_a_parcel(tmp_path, installed) == f"{ROOT}/orca/errors.py False\n"


def test_another_version_that_is_imported_already_is_refused(tmp_path, installed):
    make_another_version(installed)
    said = open_a_parcel(tmp_path, installed, "import orca")
    assert f"another orca than the driver's, from {installed}/orca" in said


ON_OTHER_WORKERS = """
import os, sys, pytest
from orca import *
from orca.data import XShards
from orca.errors import ClusterError
from tests.support import *

os.environ["PYTHONPATH"] = sys.argv[1]
init_orca_context(cores=2, master="local[1]")
spark = OrcaContext.get_spark_session()

def import_the_installed(batches):
    from orca.errors import OTHER
    return batches

spark.range(1).mapInArrow(import_the_installed, "id long").collect()
with pytest.raises(ClusterError, match="^A worker on .* another orca than the driver's"):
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
"""


@pytest.mark.cluster
def test_spark_and_ray_workers_run_the_drivers_orca_whole_or_refuse(tmp_path, installed):
    make_another_version(installed)
    run_program(tmp_path, ON_OTHER_WORKERS, installed)
