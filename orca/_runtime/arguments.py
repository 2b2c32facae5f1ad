"""Checks of plain arguments, with messages that name the argument."""

import contextlib
import difflib
import numbers
import re
from collections.abc import Iterable, Iterator

from orca.errors import DataError


class DefaultInt(int):
    """An int that marks a default, to tell it apart from the same number passed by the caller."""


class DefaultStr(str):
    """A str that marks a default, to tell it apart from the same text passed by the caller."""


@contextlib.contextmanager
def concerning(argument: str, *kinds: type[Exception]) -> Iterator[None]:
    """Add ``argument`` to the message of a DataError, or an error of ``kinds``, from the block."""
    caught: tuple[type[Exception], ...] = (DataError, *kinds)
    try:
        yield
    except caught as error:
        text, named = re.subn(r"^(data|The data|This data)(?= )", argument, str(error))
        error.args = (text if named else f"In {argument}: {text}",)
        raise


def check_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    """Raise unless ``value`` is a whole number of at least ``minimum``."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")


def check_positive(name: str, value: object, *, optional: bool = False) -> None:
    """Raise unless ``value`` is a number above zero."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}.")


def check_dropout(value: object) -> None:
    """Raise unless ``value`` can be a config's dropout."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1):
        raise ValueError(f'config["dropout"] must be a number from 0 to below 1, not {value!r}.')


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    allowed = list(choices)
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def parse_bytes(name: str, value: object) -> int:
    """Turn a size such as ``"4g"``, ``"512MB"`` or a number of bytes into bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", str(value).strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size <= 0:
        raise ValueError(f'{name} must be a size such as "512m" or "4g", not {value!r}.')
    return size


def suggest(name: str, known: Iterable[object]) -> str:
    """Return a sentence with the nearest of the ``known`` names, or else a list of them."""
    spelled = {str(each).lower(): str(each) for each in known}
    near = difflib.get_close_matches(name.lower(), spelled, n=1)
    if near:
        return f"Did you mean {spelled[near[0]]!r}?"
    shown = [repr(each) for each in spelled.values()]
    more = f" and {len(shown) - 20} more" if len(shown) > 20 else ""
    return f"There are: {', '.join(shown[:20]) or 'none'}{more}."
