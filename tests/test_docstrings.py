"""Every public name has a docstring with its arguments and an example, and the examples run."""

import importlib
import inspect
import re
import sys

import pytest

from orca import Report, TrainedModel
from orca.automl import AutoEstimator
from orca.data._local import LocalXShards
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch._history import History
from orca.learn.pytorch._meters import Timers
from orca.learn.pytorch.callbacks import Runner
from tests.docstrings import run_examples
from tests.released.surface import is_orcas, public_modules
from tests.support import ROOT, run

SOURCES = sorted(path for path in (ROOT / "orca").rglob("*.py") if ">>> " in path.read_text())
CONTEXT = ROOT / "orca/context.py"
NEEDS_CLUSTER = re.compile(
    r">>> .*(get_spark_(session|context)|XShards\.partition|read_(csv|json|parquet))\("
)
# Users get instances of these, but no module exports them.
RETURNED = [History, LocalXShards, Timers]
# Only orca calls these constructors.
BUILT_BY_ORCA = (*RETURNED, AutoEstimator, Report, Runner, TrainedModel, TrainingOperator)


def case_of(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    needs_cluster = bool(NEEDS_CLUSTER.search(path.read_text()))
    return pytest.param(path, id=name, marks=[pytest.mark.cluster] * needs_cluster)


@pytest.mark.parametrize("path", [case_of(path) for path in SOURCES if path != CONTEXT])
def test_the_examples_of_a_module_run(path, request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("cluster"):
        request.getfixturevalue("spark")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    run_examples(path)


@pytest.mark.cluster
def test_the_examples_that_start_and_stop_spark_run(tmp_path):
    # In this process they would stop the session that all tests share.
    run([sys.executable, "-m", "tests.docstrings", CONTEXT], tmp_path)


def public_objects():
    """Return each public function and class once, however many modules export it."""
    found = list(RETURNED)
    for module in public_modules().values():
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if callable(value) and value not in found:
                found.append(value)
    return found


def public_classes():
    return [each for each in public_objects() if inspect.isclass(each)]


def definitions(kind, name):
    """Return what a class and its bases in orca define under a name, the class's own first."""
    bases = [base for base in kind.__mro__ if is_orcas(base) and name in vars(base)]
    return [getattr(base, name) for base in bases]


def described_arguments(documented):
    """Return the names in the Args section of an object's own docstring."""
    text = inspect.cleandoc(documented.__doc__ or "")
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", text, re.MULTILINE)
    if section is None:
        return set()
    return set(re.findall(r"^ {4}\**(\w+): \S", section[1], re.MULTILINE))


def argument_faults(title, function, documented):
    """Compare a function's signature with the Args in the docstrings of ``documented``."""
    parameters = inspect.signature(function).parameters
    taken = set(parameters) - {"self"}
    described = set().union(*map(described_arguments, documented))
    faults = [f"{title} does not describe {name}" for name in sorted(taken - described)]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        faults += [f"{title} has no argument {name}" for name in sorted(described - taken)]
    return faults


def test_every_public_function_and_class_has_a_docstring_with_an_example():
    faults = []
    for each in public_objects():
        is_exception = inspect.isclass(each) and issubclass(each, Exception)
        if not each.__doc__:
            faults.append(f"{each.__name__} has no docstring")
        elif not is_exception and not re.search(r"Examples:\n +>>> ", each.__doc__):
            faults.append(f"{each.__name__} has no example")
    assert faults == []


def test_every_public_function_describes_its_arguments():
    faults = []
    for function in filter(inspect.isfunction, public_objects()):
        faults += argument_faults(function.__name__, function, [function])
    assert faults == []


def test_every_public_class_describes_the_arguments_of_its_constructor():
    faults = []
    for kind in public_classes():
        constructors = definitions(kind, "__init__")
        if constructors and not issubclass(kind, BUILT_BY_ORCA):
            faults += argument_faults(kind.__name__, constructors[0], [kind, constructors[0]])
    assert faults == []


def test_every_public_method_describes_its_arguments():
    faults = []
    for kind in public_classes():
        for name in dir(kind):
            methods = definitions(kind, name)
            if name.startswith("_") or not methods or not inspect.isroutine(methods[0]):
                continue
            title = f"{kind.__name__}.{name}"
            if not inspect.getdoc(methods[0]):
                faults.append(f"{title} has no docstring")
            # An override may leave its arguments to the method that it overrides.
            faults += argument_faults(title, methods[0], methods)
    assert faults == []


def test_the_manual_shows_every_public_function_and_class():
    shown = []
    for name in re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        module = importlib.import_module(name)
        shown += [getattr(module, each) for each in module.__all__]
    assert [each for each in public_objects() if each not in shown] == RETURNED


def test_examples_have_one_heading():
    assert [path.name for path in SOURCES if "Example:" in path.read_text()] == []
