"""The shape of the code, where import-linter cannot check it."""

import collections
import graphlib
import traceback

import grimp
from torch import nn

from tests.support import ROOT, estimator, regression

PACKAGE = ROOT / "orca"


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("orca", cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_no_room_holds_over_a_fifth_of_the_code():
    lines = collections.Counter()
    for file in PACKAGE.rglob("*.py"):
        lines[file.relative_to(PACKAGE).parts[0]] += len(file.read_text().splitlines())
    assert max(lines.values()) <= lines.total() / 5


def test_few_of_orcas_frames_stand_above_the_users_forward():
    frames = []

    class Looks(nn.Linear):
        def forward(self, x):
            frames[:] = [
                f for f in traceback.extract_stack() if f.filename.startswith(str(PACKAGE))
            ]
            return super().forward(x)

    estimator(model=lambda config: Looks(4, 1)).fit(regression(8))
    assert 0 < len(frames) <= 8
