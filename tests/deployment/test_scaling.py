"""Clusters that come and go: Ray's autoscaler, a shutdown, and Spark's GPUs."""

import sys

import pytest

from tests.deployment.jobs import JOBS
from tests.deployment.test_clusters import SPARK
from tests.support import run_program

pytestmark = [pytest.mark.cluster, pytest.mark.long, pytest.mark.timeout(600)]


@pytest.mark.parametrize("version", ["0", "1"], ids=["autoscaler v1", "autoscaler v2"])
def test_rays_autoscaler_brings_workers_and_gpus_from_zero(tmp_path, isolated, version):
    program = JOBS / "autoscaler_from_zero.py"
    done = run_program(tmp_path, program, version, prefix=isolated, RAY_AUTH_MODE="disabled")
    assert "Epoch 1/1" in done.stderr


def test_ray_on_spark_starts_again_after_a_shutdown(tmp_path, isolated):
    done = run_program(
        tmp_path,
        JOBS / "after_a_shutdown.py",
        prefix=isolated,
        PYSPARK_PYTHON=sys.executable,
        **SPARK,
    )
    assert done.stderr.count("Started Ray on 1 executors") == 2
    assert "on this machine" not in done.stderr


def test_workers_in_spark_take_its_gpus_and_give_the_same_bits(tmp_path, isolated):
    done = run_program(
        tmp_path, JOBS / "spark_gpus.py", prefix=isolated, PYSPARK_PYTHON=sys.executable, **SPARK
    )
    assert "Epoch 2/2" in done.stderr
