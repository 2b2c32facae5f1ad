"""Writes pickles that load without the user's source files, and in later releases of orca.

The user's own code is pickled by value, and installed packages by name. orca's own classes and
functions are pickled by a public name or an alias that stays valid across releases.
"""

import contextlib
import dis
import functools
import importlib
import inspect
import io
import pickle
import pkgutil
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch

from orca._arrow import shards
from orca._model import mapped_weights
from orca._runtime import pickling
from orca._runtime.cluster import shipping, torch_pickles, unpicklable
from orca._runtime.log import warn
from orca._runtime.migrations.paths import EXPORT_ALIASES
from orca._runtime.redaction import Secrets

_PUBLIC = ("orca.table", "orca.learn.pytorch", "orca.learn.metrics", "orca.errors")
_CLUSTERS = ("pyspark", "py4j", "ray")
_DATA = (*_CLUSTERS, "pandas", "pyarrow", "numpy", "scipy", "torch.utils.data", "orca.data")
_CACHED: Any = type(functools.cache(int))
# cloudpickle's list of modules that go by value belongs to the whole process.
_registry = threading.Lock()


class _RefusedError(TypeError):
    """Raised for a value that would pickle, but not load or run where the model is served."""


@dataclass
class Needs:
    """Records what a set of pickles requires of the process that loads them."""

    packages: set[str] = field(default_factory=set)
    # Whether they hold bytecode, which only one minor version of Python runs.
    bytecode: bool = False
    # The names and keys by which the functions in them, constructors aside, could reach a value.
    names: set[str] = field(default_factory=set)
    # A description of each pandas or Arrow table in them, by its ``id``, for a warning.
    tables: dict[int, str] = field(default_factory=dict)
    # The location of each file that a parameter is mapped from, by its checksum.
    weights: dict[str, str] = field(default_factory=dict)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes(inner)


def names_used(function: FunctionType) -> set[str]:
    """Return every name by which a function could reach an attribute or a global."""
    words = (each for code in _codes(function.__code__) for each in code.co_names + code.co_consts)
    return {each for each in words if isinstance(each, str)}


def _imports(function: FunctionType) -> Iterator[str]:
    """Yield the top-level package of each import statement inside a function."""
    for code in _codes(function.__code__):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield (function.__module__ if level.argval else step.argval).partition(".")[0]


def _is_data(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_data, value.values() if isinstance(value, dict) else value))
    homes = (str(kind.__module__) for kind in type(value).__mro__)
    return not callable(value) and (
        torch.is_tensor(value) or any(home.startswith(_DATA) for home in homes)
    )


def _without_data(cell: CellType) -> CellType:
    with contextlib.suppress(ValueError):  # It is empty.
        return CellType(None) if _is_data(cell.cell_contents) else cell
    return cell


def _lasting_name(value: Any) -> str:
    """Return the alias or public name of one of orca's classes or functions, or raise."""
    place = f"{value.__module__}:{value.__qualname__}"
    for alias, home in EXPORT_ALIASES.items():
        if home == place:
            return alias
    for module in map(importlib.import_module, _PUBLIC):
        if value.__name__ in module.__all__ and getattr(module, value.__name__) is value:
            return f"{module.__name__}:{value.__name__}"
    raise _RefusedError(
        f"The model's code uses orca's {value.__name__}, perhaps through a variable that holds the "
        "estimator. An exported model cannot keep that. Give the code the values that it needs."
    )


def _names(table: Any) -> list[Any]:
    return list(table.columns if shards.is_frame(table) else table.column_names)


def _cached(function: FunctionType, options: dict[str, Any]) -> tuple[Any, ...]:
    return functools.partial(functools.lru_cache(**options)), (function,)


class Freezer:
    """Pickles the parts of one exported model, and records in ``needs`` what they require."""

    def __init__(
        self,
        config: Mapping[str, Any],
        unused: Mapping[type, Collection[str]],
        bare: Mapping[int, Any],
    ) -> None:
        """Set what the pickles leave out.

        ``config`` has the secrets to hide wherever they occur. ``unused`` lists the members to drop
        from each class. ``bare`` maps an object's ``id`` to the only state that is stored for it.
        """
        self.needs = Needs()
        self._config = config
        self._unused = unused
        self._bare = bare
        self._plain: list[object] = []
        self._own = shipping.users_modules()
        # For each of the user's modules: the names used from it, and its pruned replacement.
        self._wanted: dict[str, set[str]] = {}
        self._parts: dict[str, ModuleType] = {}

    def dumps(self, named: dict[str, Any], plain: Collection[str] = ()) -> bytes:
        """Pickle all these values together, or raise a TypeError that names the one that fails.

        The values whose keys are in ``plain`` describe the table, so no secret is hidden in them.
        """
        self._plain = [named[key] for key in plain]
        with self._by_value():
            try:
                while True:  # Until no function has turned up that uses more of a module.
                    known = sum(map(len, self._wanted.values()))
                    self._parts = {}
                    content = self._dumps(named)
                    if known == sum(map(len, self._wanted.values())):
                        return content
            except _RefusedError as error:
                raise TypeError(str(error)) from None
            except Exception:
                reason = "which cannot be pickled. Leave it out of the code that predicts."
                unpicklable.require(named, self._dumps, "exported", reason)
                raise

    @contextlib.contextmanager
    def _by_value(self) -> Iterator[None]:
        with _registry, contextlib.ExitStack() as stack:
            for name in self._own - set(cloudpickle.list_registry_pickle_by_value()):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            yield

    def _dumps(self, value: Any) -> bytes:
        of_torch = torch_pickles.Reducer()
        secrets = Secrets(self._config)
        for each in self._plain:
            secrets.exempt(each)

        def reduce(each: Any, usual: pickling.Reducer) -> Any:
            reduction = of_torch(each) or self._reduce(each, usual)
            return secrets.reduced(each, reduction)

        buffer = io.BytesIO()
        torch.save(secrets.stored(value), buffer, pickling.as_module(reduce), pickle_protocol=5)
        return buffer.getvalue()

    def _reduce(self, value: Any, usual: Any) -> Any:
        """Return how to pickle one value. ``usual`` is cloudpickle's own ``reducer_override``."""
        kind = type(value)
        if (file := mapped_weights.file_of(value)) is not None:
            digest, self.needs.weights[digest] = file
            return mapped_weights.parameter, (digest, value.shape, value.dtype, value.requires_grad)
        if id(value) in self._bare:
            return object.__new__, (kind,), self._bare[id(value)]
        if issubclass(kind, ModuleType):
            self._need(value.__name__)
            if value.__name__.startswith("orca.") and value.__name__ not in _PUBLIC:
                raise _RefusedError(f"An exported model cannot use the module {value.__name__}.")
        if kind is _CACHED and self._is_own(value.__module__):
            return _cached(value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # It may hold a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        if shards.is_frame(value) or issubclass(kind, pa.Table):
            self.needs.tables[id(value)] = f"{len(value):,} rows of {_names(value)!r:.80}"
        if kind is BuiltinFunctionType or kind is np.ufunc:
            self._need(pickle.whichmodule(value, value.__name__))  # type: ignore[attr-defined]
        if not issubclass(kind, type | FunctionType):
            return NotImplemented
        if str(value.__module__).startswith("orca."):
            return pkgutil.resolve_name, (_lasting_name(value),)
        reduced = usual(value)
        if reduced is NotImplemented or len(reduced) < 3:
            self._need(str(value.__module__))
            return reduced
        rebuild, arguments, (members, slots), *rest = reduced
        if kind is FunctionType:
            for name in ("__file__", "__path__"):  # In cloudpickle's copy: this machine's paths.
                arguments[1].pop(name, None)
            return rebuild, arguments, (members, self._for_serving(value, slots)), *rest
        kept = {
            name: each for name, each in members.items() if name not in self._unused.get(value, ())
        }
        # With its tracking id, loading would redefine the class that this process has.
        return rebuild, (*arguments[:-2], None, arguments[-1]), (kept, slots), *rest

    def _is_own(self, module: str) -> bool:
        return module == "__main__" or module.partition(".")[0] in self._own

    def _need(self, module: str) -> None:
        if not self._is_own(module) and module in sys.modules:
            self.needs.packages.add(module.partition(".")[0])

    def _for_serving(self, function: FunctionType, slots: dict[str, Any]) -> dict[str, Any]:
        """Check a function that is pickled by value, and drop what only building the model used."""
        self.needs.bytecode = True
        names = names_used(function)
        scope = slots["__globals__"]
        if function.__name__ == "__init__":
            scope = {name: each for name, each in scope.items() if not _is_data(each)}
            cells = slots["__closure__"]
            if cells:
                slots = slots | {"__closure__": tuple(map(_without_data, cells))}
        else:
            self._check(function, names)
            self.needs.names |= names
        scope = {name: self._pruned(each, names) for name, each in scope.items()}
        imported = slots["_cloudpickle_submodules"]
        imported = [each for each in imported if not self._is_own(each.__name__)]
        changed = {"__globals__": scope, "__annotations__": {}, "_cloudpickle_submodules": imported}
        return slots | changed

    def _check(self, function: FunctionType, names: set[str]) -> None:
        for module in _imports(function):
            if self._is_own(module) or shipping.is_users_module(module):
                raise _RefusedError(
                    f"{function.__qualname__} imports your module {module!r} when it runs, and "
                    "that will be missing where the model is served. Import it at the top of the "
                    "file."
                )
            self.needs.packages.add(module)
        if "from_pretrained" in names:
            warn(
                f"{function.__qualname__} calls from_pretrained when it runs, so the export "
                "may need those files too. Load them once, outside it, to have them exported."
            )

    def _pruned(self, value: Any, names: set[str]) -> Any:
        """Reduce a user's module to the names that stored functions use. Other values pass."""
        if not (inspect.ismodule(value) and self._is_own(value.__name__)):
            return value
        whole = names & {"getattr", "vars", "__dict__"} or not names & set(vars(value))
        wanted = self._wanted.setdefault(value.__name__, set())
        wanted |= names
        if whole:
            wanted.add("*")
        if "*" in wanted:
            return value
        if value.__name__ not in self._parts:
            part = ModuleType(f"<{value.__name__}>")
            self._parts[value.__name__] = part  # At once, as modules may refer to each other.
            for name in wanted & set(vars(value)):
                setattr(part, name, self._pruned(vars(value)[name], wanted))
        return self._parts[value.__name__]

    def check(self, content: bytes) -> Any:
        """Load a pickle as a process without the user's files would, and return its values.

        It also warns if the pickles need Spark or Ray, or contain a table.
        """
        if self.needs.packages & set(_CLUSTERS):
            found = " and ".join(sorted(self.needs.packages & set(_CLUSTERS)))
            warn(f"The model's code uses {found}, so that must be installed where it is loaded.")
        while self.needs.tables:
            warn(
                f"The export holds a table with {self.needs.tables.popitem()[1]}, which the "
                "model or its code refers to. If predicting does not need it, refer only to the "
                "values that you take from it."
            )
        return loads(content, self.needs.weights, self._own | {"__main__"})


def _resolve(weights: Mapping[str, str | bytes], name: str) -> Any:
    found = pkgutil.resolve_name(EXPORT_ALIASES.get(name, name))
    return (
        functools.partial(found, locations=weights) if found is mapped_weights.parameter else found
    )


def loads(
    content: bytes, weights: Mapping[str, str | bytes] | None = None, missing: Collection[str] = ()
) -> Any:
    """Load what ``Freezer.dumps`` returned onto the CPU. This runs the code in the pickle.

    ``weights`` locates the files of mapped parameters. A reference by name to one of the
    ``missing`` modules raises a TypeError.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.partition(".")[0] in missing:
                raise TypeError(
                    f"The model uses {module}.{name}, which can be stored only by its name, and so "
                    "needs your source files. Make it a plain function, or install its package."
                )
            if (module, name) == ("pkgutil", "resolve_name"):
                return functools.partial(_resolve, weights or {})
            return super().find_class(module, name)

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(io.BytesIO(content), "cpu", module, weights_only=False)
