import importlib
import re
import sys

import pytest

from tests.support import ROOT, run

HEAVY = "[name for name in ('torch', 'ray', 'pyspark') if name in sys.modules]"


@pytest.mark.parametrize(
    "modules",
    [
        "orca, orca.errors, orca.data, orca.learn.pytorch, orca.table, "
        "orca._arrow.encoding.in_tasks",
        "orca._driver.sources.spark.tasks, orca._arrow.transport.flight, "
        "orca._arrow.transport.staging",
        "orca._workers.backends.ray.actor, orca._workers.backends.local.fork_server",
    ],
)
def test_light_modules_load_neither_torch_nor_ray_nor_spark(modules):
    assert run([sys.executable, "-c", f"import sys, {modules}; print({HEAVY})"]).stdout == "[]\n"


def test_local_backend_works_with_ray_and_spark_absent():
    program = (ROOT / "tests/programs/without_ray_and_spark.py").read_text()
    assert run([sys.executable, "-c", program]).stdout == "20 20\n" * 3


def test_the_reference_has_every_public_name_and_each_has_a_docstring():
    listed = re.findall(r"^::: (.*)$", (ROOT / "docs/api.md").read_text(), re.M)
    shown = [getattr(m, n) for m in map(importlib.import_module, listed) for n in m.__all__]
    assert all(each.__doc__ for each in shown)
    for path in (ROOT / "orca").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name:
            module = importlib.import_module(name)
            assert all(getattr(module, each) in shown for each in vars(module).get("__all__", ()))
