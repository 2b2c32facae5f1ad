"""Turns what earlier releases stored into what today's code reads."""

import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Users' pickles name the private module of each class in them. These have moved since a release.
_MOVED_MODULES = {
    "orca._arguments": "orca._runtime.arguments",
    "orca._cluster": "orca._runtime.cluster",
    "orca._cluster.torch_pickles": "orca._runtime.cluster.torch_pickles",
    "orca._encoding": "orca._arrow.encoding",
    "orca._encoding.kinds": "orca._arrow.encoding.kinds",
    "orca._serving.frozen": "orca._serving.exported_model",
    "orca._trained": "orca._driver.trained_model",
}
# For a module that has moved, today's name of each class that was renamed too.
_RENAMED_CLASSES = {"orca._serving.frozen": {"Frozen": "ExportedModel"}}
# Checkpoints of format 1 stored a rank's position in an epoch as two lists of these values.
_PLACE_OF_FORMAT_1 = {
    "counts": ("batches", "rows", "all_rows", "last_mass"),
    "meters": ("batches", "samples", "meters", "others"),
}


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an old path as a module that takes its names from the new one."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MOVED_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(_MOVED_MODULES[module.__name__])
        for name, value in vars(moved).items():
            if not name.startswith("__"):
                setattr(module, name, value)
        for old, new in _RENAMED_CLASSES.get(module.__name__, {}).items():
            setattr(module, old, getattr(moved, new))


def find_old_modules() -> None:
    """Let ``pickle`` import the private modules that have moved."""
    sys.meta_path.append(_MovedModules())


def upgrade_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a checkpoint of any format in today's layout."""
    saved = dict(saved)
    if saved.get("format_version") == 1 and saved.get("resume"):
        ranks = list(map(_with_named_place, saved["resume"]["ranks"]))
        saved["resume"] = {**saved["resume"], "ranks": ranks}
    split_seed = saved.pop("split_seed", None)
    if split_seed is not None:  # Format 2 held rows out by a hash of their exact values.
        saved["split"] = {"seed": split_seed, "hash": "exact"}
    return saved


def _with_named_place(rank: dict[str, Any]) -> dict[str, Any]:
    if "place" not in rank:
        return rank
    place = {
        part: dict(zip(names, rank["place"][part], strict=True))
        for part, names in _PLACE_OF_FORMAT_1.items()
    }
    return {**rank, "place": place}
