"""Finds a key's name in the user's code, which may then read it in a branch that has not run."""

import functools
import gc
import re
import sys
import types
from collections.abc import Iterable, Iterator

from torch import nn

from orca._runtime.cluster import shipping

# A placeholder in a format string, such as the braces in "width_{}".
_GAP = re.compile(r"\{[^{}]*\}|%[ds]")
_CONTAINERS = (dict, list, tuple, set, frozenset)
_WRAPPERS = (
    functools.partial,
    types.MethodType,
    types.CellType,
    property,
    staticmethod,
    classmethod,
    nn.Module,
)
# A larger container is data.
_MOST_ITEMS = 1000


class Mentions:
    """The strings in some functions, classes and objects, and in the user's code that they use."""

    def __init__(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        # Code that was passed in is the user's, even if its package is installed.
        self._packages = {_package(each) for each in pending} - {"orca", "torch", "builtins"}
        self._texts: set[str] = set()
        seen: dict[int, object] = {}
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                self._texts.update(filter(None, _GAP.split(value)))
            elif id(value) not in seen:
                seen[id(value)] = value
                pending.extend(self._parts(value))

    def __contains__(self, key: str) -> bool:
        """Whether a key can be put together from these strings and digits."""
        reached = {0}
        for end in range(1, len(key) + 1):
            pieces = [key[start:end] for start in reached]
            if any(piece in self._texts or piece.isdigit() for piece in pieces):
                reached.add(end)
        return len(key) in reached

    def _is_users(self, value: object) -> bool:
        package = _package(value)
        if package in self._packages:
            return True
        return package in sys.modules and shipping.is_users_module(package)

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, _CONTAINERS):
            return gc.get_referents(value) if len(value) <= _MOST_ITEMS else []
        if isinstance(value, _WRAPPERS):
            return gc.get_referents(value)
        if isinstance(value, types.ModuleType) or not self._is_users(value):
            return []
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return [*value.__bases__, *vars(value).values()]
        return gc.get_referents(value)

    def _of_function(self, function: types.FunctionType) -> Iterator[object]:
        yield function.__defaults__
        yield function.__kwdefaults__
        yield function.__closure__
        names: set[str] = set()
        for code in _with_inner(function.__code__):
            names.update(code.co_names)
            # Tuples are left out, as they hold the keywords of calls such as SGD(lr=0.1).
            yield from (each for each in code.co_consts if isinstance(each, str))
        for name in names & function.__globals__.keys():
            value = function.__globals__[name]
            yield value
            if isinstance(value, types.ModuleType) and self._is_users(value):
                yield from map(vars(value).get, names)


def _package(value: object) -> str:
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, type | types.FunctionType):
        module = value.__module__
    else:
        module = type(value).__module__
    return str(module).partition(".")[0]


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
