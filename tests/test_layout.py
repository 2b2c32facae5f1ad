"""The shape of the code, where import-linter cannot check it."""

import collections
import graphlib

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
