"""The examples in the public docstrings run, and print what they show."""

import doctest
import importlib
import re

import pytest

from tests.support import ROOT

SOURCES = sorted(path for path in (ROOT / "orca").rglob("*.py") if ">>> " in path.read_text())
NEEDS_CLUSTER = re.compile(r">>> .*(get_spark_session|init_orca_context|read_(csv|json|parquet)\()")


def case_of(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    needs_cluster = bool(NEEDS_CLUSTER.search(path.read_text()))
    return pytest.param(name, marks=[pytest.mark.cluster] * needs_cluster)


@pytest.mark.parametrize("name", list(map(case_of, SOURCES)))
def test_the_examples_of_a_module_run(name, request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("cluster"):
        request.getfixturevalue("spark")
    monkeypatch.chdir(tmp_path)
    options = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    result = doctest.testmod(importlib.import_module(name), optionflags=options)
    assert result.attempted and not result.failed
