import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.deployment.jobs import JOBS
from tests.support import ROOT


@pytest.fixture
def digits_csv():
    return ROOT / "data" / "digits.csv"


@pytest.fixture
def users_modules(tmp_path):
    """Put the modules that the jobs on digits import beside the program."""
    for name in "digits.py", "networks.py":
        shutil.copy(JOBS / name, tmp_path)


@pytest.fixture
def isolated(tmp_path):
    """A command prefix for a network namespace of its own, where stock Ray can reach nothing."""
    prefix = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    prefix += ["--map-root-user"] * (os.geteuid() != 0)
    try:
        subprocess.run([*prefix, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs unshare and ip, and the right to make namespaces")
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = [f"HOME={home}", "RAY_USAGE_STATS_ENABLED=0", "SPARK_LOCAL_IP=127.0.0.1"]
    variables += ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", "RAY_USAGE_STATS_REPORT_URL=nowhere"]
    return [*prefix, "env", *variables, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def without_orca(tmp_path):
    """The bin folder of a Python that has orca's dependencies, and not orca."""
    folder = tmp_path / "executor-python"
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    (others := folder / "others").mkdir()  # Without orca, which a runtime's environment holds.
    for each in Path(sysconfig.get_paths()["purelib"]).iterdir():
        if each.name != "orca":
            (others / each.name).symlink_to(each)
    (packages / "dependencies.pth").write_text(str(others))
    for each in others.glob("distutils*.pth"):  # pyspark 3.5 needs it on Python 3.12.
        shutil.copy(each, packages)
    script = f"#!{folder}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n"
    (folder / "bin" / "ray").write_text(script)
    (folder / "bin" / "ray").chmod(0o755)
    check = [folder / "bin" / "python", "-I", "-c", "import orca"]
    assert subprocess.run(check, capture_output=True).returncode
    return folder / "bin"
