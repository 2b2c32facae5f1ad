"""Pickles as cloudpickle does, with a function that decides how some objects are reduced."""

import collections
import io
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import IO, Any

import cloudpickle

# Takes an object, and returns a reduce tuple, or NotImplemented to have it pickled as usual.
Reducer = Callable[[Any], Any]
# The same, but it also takes cloudpickle's own reducer, to call for the objects that it leaves.
Override = Callable[[Any, Reducer], Any]
# How to pickle the instances of some types, as in a pickler's dispatch table.
Reducers = Mapping[type, Reducer]
_PROTOCOL = 5


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: IO[bytes], protocol: int, override: Override, reducers: Reducers | None = None
    ) -> None:
        if reducers:  # The base class reads the table when it is constructed.
            table = cloudpickle.Pickler.dispatch_table
            self.dispatch_table = collections.ChainMap(table, dict(reducers))
        super().__init__(file, protocol)
        self._override = override

    def reducer_override(self, value: Any) -> Any:
        return self._override(value, super().reducer_override)


def dump(value: object, file: IO[bytes], override: Override) -> None:
    """Write a pickle to a file. ``override`` sees all but plain numbers, text and containers."""
    _Pickler(file, _PROTOCOL, override).dump(value)


def dumps(value: object, override: Override, reducers: Reducers | None = None) -> bytes:
    """Return the pickle that ``dump`` writes. ``reducers`` adds types that cloudpickle lacks."""
    buffer = io.BytesIO()
    _Pickler(buffer, _PROTOCOL, override, reducers).dump(value)
    return buffer.getvalue()


def as_module(override: Override) -> Any:
    """Return a ``pickle_module`` for ``torch.save``.

    It holds a class, which keeps ``override`` alive until the garbage collector runs.
    """

    class Pickler(_Pickler):
        def __init__(self, file: IO[bytes], protocol: int) -> None:
            super().__init__(file, protocol, override)

    return SimpleNamespace(__name__="pickle", Pickler=Pickler)
