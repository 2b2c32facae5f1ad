"""The import paths that stored files name, and where each leads today."""

import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Users' pickles name the private module of each class in them. These have moved since a release.
_MOVED_MODULES = {
    "orca._arguments": "orca._runtime.arguments",
    "orca._cluster": "orca._runtime.cluster",
    "orca._cluster.torch_pickles": "orca._runtime.cluster.torch_pickles",
    "orca._encoding": "orca._arrow.encoding",
    "orca._encoding.kinds": "orca._arrow.encoding.kinds",
    "orca._lightning": "orca._training.lightning",
    "orca._lightning.logbook": "orca._training.lightning.results",
    "orca._serving.frozen": "orca._serving.exported_model",
    "orca._trained": "orca._driver.trained_model",
}
# For a module that has moved, today's name of each class that was renamed too.
_RENAMED_CLASSES = {
    "orca._lightning.logbook": {"Logbook": "ResultCollection"},
    "orca._serving.frozen": {"Frozen": "ExportedModel"},
}
# Aliases for private names that a model may refer to. Exports store the keys: never change one.
EXPORT_ALIASES = {
    "orca:table-numbers": "orca.table._input:_Numbers",
    "orca:table-places": "orca.table._input:_Places",
    "orca:table-ids": "orca.table._input:_Ids",
    "orca:table-bag": "orca.table._input:_Bag",
    "orca:table-events": "orca.table._events:_Events",
    "orca:table-units": "orca.table._net:_Units",
    "orca:members": "orca.table._members:_TableMembers",
    "orca:member-linear": "orca.table._members:_MemberLinear",
    "orca:member-numbers": "orca.table._member_inputs:_MemberNumbers",
    "orca:member-ids": "orca.table._member_inputs:_MemberIds",
    "orca:member-words": "orca.table._member_inputs:_MemberWords",
    "orca:recommender": "orca.events._recommend.serving:_RecommenderModel",
    "orca:next-item": "orca.events._recommend.network:_NextItemNetwork",
    "orca:next-item-block": "orca.events._recommend.network:_AttentionBlock",
    "orca:forecaster": "orca.events._forecast.serving:_ForecasterModel",
    "orca:forecast": "orca.events._forecast.network:_ForecastNetwork",
    "orca:forecast-member": "orca.events._forecast.network:_Member",
    "orca:lightning": "orca._training.lightning.operator:LightningOperator",
    "orca:mapped": "orca._model.mapped_weights:parameter",
    "orca:script": "orca._runtime.cluster.torch_pickles:loaded_script",
    "orca:script-parameter": "orca._runtime.cluster.torch_pickles:_parameter",
    "orca:cross-entropy": "orca._model.defaults:DefaultCrossEntropyLoss",
    "orca:squared-error": "orca._model.defaults:DefaultMSELoss",
    "orca:hidden": "orca._runtime.redaction:Hidden",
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
    # It comes first, as an upgrade may have left the old folders behind.
    sys.meta_path.insert(0, _MovedModules())
