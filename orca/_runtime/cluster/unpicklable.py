"""Finds the variable that keeps one of the user's values from being pickled or copied."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from orca._runtime.cluster import shipping

Attempt = Callable[[Any], object]


def require_picklable(named: Mapping[str, object]) -> None:
    """Raise a TypeError that names the argument, and the variable in it, that cannot be pickled."""
    remedy = "Create that inside the function, or pass plain values through config."
    require(named, shipping.dumps, "sent to the workers", f"which cannot be pickled. {remedy}")


def require(named: Mapping[str, object], attempt: Attempt, done: str, reason: str) -> None:
    """Raise a TypeError for the first of these arguments that an attempt fails on."""
    for argument, value in named.items():
        if (error := _error_of(attempt, value)) is not None:
            trail, culprit = _find(attempt, value, {id(value)})
            through = f" It uses {' -> '.join(map(repr, trail))}," if trail else " It is"
            raise TypeError(
                f"{argument} ({getattr(value, '__name__', type(value).__name__)}) cannot be "
                f"{done}.{through} a {type(culprit).__name__}, {reason}"
            ) from error


def _error_of(attempt: Attempt, value: object) -> Exception | None:
    try:
        attempt(value)
    except Exception as error:
        return error
    return None


def _find(attempt: Attempt, value: Any, seen: set[int]) -> tuple[list[str], Any]:
    """Return the chain of names to the innermost part that the attempt fails on, and that part."""
    for name, part in _parts(value).items():
        if id(part) not in seen and _error_of(attempt, part) is not None:
            trail, culprit = _find(attempt, part, seen | {id(part)})
            return [name, *trail], culprit
    return [], value


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, FunctionType):
        scope = value.__globals__
        parameters = inspect.signature(value, follow_wrapped=False)
        used = {name: scope[name] for name in _globals_in(value.__code__) if name in scope}
        defaults = {name: each.default for name, each in parameters.parameters.items()}
        return {**used, **inspect.getclosurevars(value).nonlocals, **defaults, **vars(value)}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if type(value).__module__.startswith(("pyspark", "py4j", "threading")):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    layers = attributes.pop("_modules", {})  # A module's layers go by their own names.
    return {
        **layers,
        **attributes,
        **({} if isinstance(value, type) else {"its class": type(value)}),
    }


def _globals_in(code: CodeType) -> Iterator[str]:
    """Yield the global names that some code loads.

    Unlike ``co_names``, this leaves out attributes, and looks into inner functions.
    """
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in loads)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_in(inner)
