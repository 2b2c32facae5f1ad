"""The shape of the code, where import-linter cannot check it."""

import ast
import collections
import graphlib
import re

import grimp
import pytest

from tests.support import ROOT

PACKAGE = ROOT / "orca"


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("orca", cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_no_area_holds_over_a_fifth_of_the_code():
    lines = collections.Counter()
    for file in PACKAGE.rglob("*.py"):
        lines[file.relative_to(PACKAGE).parts[0]] += len(file.read_text().splitlines())
    assert max(lines.values()) <= lines.total() / 5


def test_the_core_does_not_mention_lightning():
    exempt = (
        "_training/lightning/",
        "_driver/estimator.py",  # The entry points.
        "_runtime/migrations/paths.py",  # Stored files name the front end's classes.
    )
    # A message may point to the entry point, and lightning_utilities is a library of its own.
    mention = re.compile(r"(?<!from_)lightning(?!_utilities)", re.IGNORECASE)
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    found = [name for name, file in files.items() if mention.search(file.read_text())]
    assert [name for name in found if not name.startswith(exempt)] == []


def _written_objects(tree):
    """Yield each expression whose attribute or item is set or deleted, also through vars()."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            yield node.args[0]
        elif isinstance(node, ast.Attribute) and node.attr in ("pop", "update", "setdefault"):
            if ast.unparse(node.value).startswith("vars("):
                yield node.value


def _writes_into_a_replica(source):
    """Return the lines that assign into a replica, its loss or its strategy, found by name."""
    lines = []
    for written in _written_objects(ast.parse(source)):
        names = {name.lstrip("_") for name in re.findall(r"\w+", ast.unparse(written))}
        # An operator's attributes are its own.
        if names & {"replica", "services", "objective", "strategy"} and "operator" not in names:
            lines.append(written.lineno)
    return lines


@pytest.mark.parametrize(
    "statement",
    [
        "replica.epoch += 1",
        "first, self._replica.progress.seed = pair",
        "self._services.loaders[role] = loader",
        "del worker.replica.models",
        "setattr(strategy, name, value)",
        "vars(objective).update(loss=None)",
    ],
)
def test_an_assignment_into_a_replica_is_found(statement):
    assert _writes_into_a_replica(statement) == [1]


def test_no_other_file_assigns_into_a_replica():
    own = {PACKAGE / "_model/replica.py", PACKAGE / "_training/replica.py"}
    others = set(PACKAGE.rglob("*.py")) - own
    found = {str(file): _writes_into_a_replica(file.read_text()) for file in others}
    assert {file: lines for file, lines in found.items() if lines} == {}
