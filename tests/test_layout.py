"""The shape of the code, where import-linter cannot check it."""

import collections
import graphlib
import re

import grimp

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
