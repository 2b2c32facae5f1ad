"""Finds the parts of a custom operator that ``predict_batch`` uses, which an export must keep."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from torch import nn

from orca._arrow import nested
from orca._model.untracked_state import checksum
from orca._runtime.cluster import shipping
from orca._runtime.tensors import has_values
from orca._serving.freezing import names_used
from orca.learn.pytorch._operator import TrainingOperator

_SMALL = (type(None), bool, int, float, str, nn.Module)
# The operator's constructor sets these anew wherever the model is loaded.
_GIVEN = names_used(TrainingOperator.__init__)  # type: ignore[arg-type]


@dataclass(frozen=True)
class OperatorUsage:
    """The attribute and method names that an operator's ``predict_batch`` may use.

    An export stores their values and does not run ``setup`` again, as that may read data.
    """

    operator: TrainingOperator
    names: set[str]

    @classmethod
    def of(cls, operator: TrainingOperator) -> "OperatorUsage | None":
        """Collect the names that ``predict_batch`` can reach. None if it is the default."""
        if _has_default_step(operator):
            return None
        scopes = [vars(operator), *map(vars, _own_classes(operator))]
        names = {"predict_batch"}
        seen = set[FunctionType]()
        while new := _functions_named(names, scopes) - seen:
            for function in new:
                names |= names_used(function)
                closure = inspect.getclosurevars(function).nonlocals
                names |= set(closure)
                if shipping.is_users_module(str(function.__module__).partition(".")[0]):
                    scopes += [function.__globals__, closure]
            seen |= new
        return cls(operator, names)

    def unused(self) -> dict[type, list[str]]:
        """Return the methods that prediction never calls, for each of the operator's classes."""
        return {
            kind: [
                name
                for name, member in vars(kind).items()
                if any(_functions(member)) and name not in self.names
                if name == "__init__" or not name.startswith("__")
            ]
            for kind in _own_classes(self.operator)
        }

    def attributes(self) -> dict[str, Any]:
        """Return the attributes to store: those that prediction uses, scalars and modules.

        This leaves out values that only training needs, such as data loaders.
        """
        return {
            name: value
            for name, value in vars(self.operator).items()
            if name not in _GIVEN and (name in self.names or isinstance(value, _SMALL))
        }


def predicts_by_forward(operator: TrainingOperator) -> bool:
    """Whether an operator's prediction is the output of its model's ``forward``."""
    return _has_default_step(operator) or getattr(operator, "predicts_by_forward", False)


def _has_default_step(operator: TrainingOperator) -> bool:
    method = operator.predict_batch
    return getattr(method, "__func__", method) is TrainingOperator.predict_batch


def unsaved_state(operator: TrainingOperator, saved: set[int]) -> dict[str, object]:
    """Return a fingerprint of each attribute that ``predict_batch`` uses and snapshots omit."""
    own = type(operator).state_dict is not TrainingOperator.state_dict
    usage = None if own else OperatorUsage.of(operator)
    if usage is None:
        return {}

    def mark(leaf: Any) -> object:
        if isinstance(leaf, nn.Module):
            return [mark(each) for each in (*leaf.parameters(), *leaf.buffers())]
        if has_values(leaf):
            return None if id(leaf) in saved else checksum(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return hash(leaf.tobytes())
        return repr(leaf) if isinstance(leaf, _SMALL) else None

    used = {name: each for name, each in usage.attributes().items() if name in usage.names}
    return {name: list(map(mark, nested.leaves(each))) for name, each in used.items()}


def _own_classes(operator: TrainingOperator) -> list[type]:
    return [each for each in type(operator).__mro__ if each not in TrainingOperator.__mro__]


def _functions_named(names: set[str], scopes: list[Any]) -> set[FunctionType]:
    """Return the functions that these names refer to in any of the scopes."""
    functions: set[FunctionType] = set()
    for scope in scopes:
        for name in names & set(scope):
            functions.update(_functions(scope[name]))
    return functions


def _functions(member: Any) -> Iterator[FunctionType]:
    """Yield a function, or those behind a property, a bound method or a decorator."""
    if isinstance(member, FunctionType):
        yield member
    if callable(member) or inspect.ismethoddescriptor(member) or isinstance(member, property):
        for name in ("__wrapped__", "__func__", "fget", "func"):
            inner = inspect.getattr_static(member, name, None)
            if inner is not None and not isinstance(member, type):
                yield from _functions(getattr(member, name, inner))
