import sys

import pyspark
import pytest

from tests.deployment.jobs import JOBS
from tests.support import ROOT, run, run_program

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 ships no Connect server"),
]


@pytest.mark.variants
@pytest.mark.parametrize("program", ["connect_once.py", "connect_routes.py", "connect_shards.py"])
@pytest.mark.usefixtures("users_modules")
def test_on_spark_connect(tmp_path, isolated, digits_csv, program):
    done = run_program(tmp_path, JOBS / program, digits_csv, prefix=isolated)
    assert "Epoch 1/" in done.stderr


@pytest.mark.long
def test_tasks_that_predict_alone_are_told_of_on_the_driver(tmp_path, isolated):
    program = ROOT / "tests" / "deployment" / "connect_fallback.py"
    run([*isolated, sys.executable, program], tmp_path)
