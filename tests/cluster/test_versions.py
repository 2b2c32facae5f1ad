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


OPEN_A_PARCEL = ROOT / "tests/cluster/programs/open_a_parcel.py"


def open_a_parcel(folder, path, before=""):
    (folder / "parcel").write_bytes(shipping.pack(None))
    command = [sys.executable, "-c", OPEN_A_PARCEL.read_text(), before]
    return run(command, folder, PYTHONPATH=str(path)).stdout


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


ON_OTHER_WORKERS = ROOT / "tests/cluster/programs/on_other_workers.py"


@pytest.mark.long
@pytest.mark.cluster
def test_spark_and_ray_workers_run_the_drivers_orca_whole_or_refuse(tmp_path, installed):
    make_another_version(installed)
    run_program(tmp_path, ON_OTHER_WORKERS, installed)
