"""A standalone Spark cluster, and a Ray cluster of two hosts, each in its own namespaces."""

import shutil
import sys
import zipfile

import pyspark
import pytest

from tests.deployment.jobs import JOBS
from tests.support import run, run_program

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

SPARK = {
    "SPARK_HOME": pyspark.__path__[0],
    "SPARK_SCALA_VERSION": "2.12" if pyspark.__version__ < "4" else "2.13",
    "SPARK_LOCAL_HOSTNAME": "localhost",
}

NOTHING_IS_LEFT = JOBS / "nothing_is_left.py"


def test_a_submitted_job_with_ray_on_two_executors_ends_by_itself(
    tmp_path, isolated, without_orca, digits_csv
):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.write(JOBS / "networks.py", "networks.py")
    (tmp_path / "job").mkdir()
    shutil.copy(JOBS / "submitted.py", tmp_path / "job" / "program.py")
    shutil.copy(JOBS / "digits.py", tmp_path / "job")
    pythons = {"DRIVER": sys.executable, "EXECUTORS": str(without_orca), "PYTHONPATH": ""}
    command = [*isolated, "bash", JOBS / "standalone.sh", digits_csv]
    done = run(command, tmp_path, 500, AFTERWARDS=str(NOTHING_IS_LEFT), **SPARK, **pythons)
    output, _, token = done.stdout.rpartition("finished ")
    assert "Started Ray on 2 executors" in output
    logs = [path.read_text() for path in tmp_path.glob("work/*/*/std*")]
    assert logs and not any(token.split()[0] in text for text in [output, done.stderr, *logs])


@pytest.mark.long
@pytest.mark.parametrize(("end", "status"), [("1 / 0", 1), ("sys.exit(3)", 3)])
def test_ray_on_spark_lasts_as_long_as_the_users_threads(tmp_path, isolated, end, status):
    script = 'timeout 240 "$@"; echo "status $?"; "$1" "$AFTERWARDS"'
    prefix = [*isolated, "bash", "-c", script, "bash"]
    variables = {
        "AFTERWARDS": str(NOTHING_IS_LEFT),
        "PYSPARK_PYTHON": sys.executable,
        **SPARK,
    }
    done = run_program(tmp_path, JOBS / "with_a_thread.py", end, prefix=prefix, **variables)
    assert "Started Ray on 1 executors" in done.stderr
    assert "trained on 9\n" in done.stdout and f"status {status}\n" in done.stdout, done.stderr


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("nsenter"), reason="needs nsenter")
def test_two_ray_nodes_equal_one_process_and_a_cut_link_ends(tmp_path, isolated, without_orca):
    prefix = [*isolated, "bash", JOBS / "two_hosts.sh"]
    done = run_program(tmp_path, JOBS / "on_two_hosts.py", prefix=prefix, NODES=str(without_orca))
    assert "Using the Ray cluster at 10.77.0.1:6379" in done.stderr
