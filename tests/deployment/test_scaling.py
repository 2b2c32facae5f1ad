"""Clusters that come and go: Ray's autoscaler, a shutdown, and Spark's GPUs."""

import sys

import pytest

from tests.deployment.test_clusters import SPARK
from tests.support import ROOT, run_program

pytestmark = [pytest.mark.cluster, pytest.mark.long, pytest.mark.timeout(600)]

FROM_ZERO = ROOT / "tests/deployment/jobs/autoscaler_from_zero.py"


@pytest.mark.parametrize("version", ["0", "1"], ids=["autoscaler v1", "autoscaler v2"])
def test_rays_autoscaler_brings_workers_and_gpus_from_zero(tmp_path, isolated, version):
    assert (
        "Epoch 1/1"
        in run_program(
            tmp_path, FROM_ZERO.read_text(), version, prefix=isolated, RAY_AUTH_MODE="disabled"
        ).stderr
    )


IDLE = ROOT / "tests/deployment/jobs/after_a_shutdown.py"


def test_ray_on_spark_starts_again_after_a_shutdown(tmp_path, isolated):
    done = run_program(
        tmp_path, IDLE.read_text(), prefix=isolated, PYSPARK_PYTHON=sys.executable, **SPARK
    )
    assert done.stderr.count("Started Ray on 1 executors") == 2
    assert "on this machine" not in done.stderr


WITH_GPUS = ROOT / "tests/deployment/jobs/spark_gpus.py"


def test_workers_in_spark_take_its_gpus_and_give_the_same_bits(tmp_path, isolated):
    done = run_program(
        tmp_path, WITH_GPUS.read_text(), prefix=isolated, PYSPARK_PYTHON=sys.executable, **SPARK
    )
    assert "Epoch 2/2" in done.stderr
