"""Works out the form of a JSON file from a sample, and parses text of that form."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from orca._log import logger
from orca.data.pandas import _numbers
from orca.errors import DataError

_BETWEEN = re.compile(r"[\s,]*")


@dataclass
class JsonForm:
    """How one file is written."""

    options: dict[str, Any]
    # Known only if the sample is the whole file: any record may bring a new key.
    columns: list[str] | None = None
    splittable: bool = False
    # Objects follow each other, but not one a line.
    loose: bool = False

    def parse(self, name: str, text: str, first: bool) -> pd.DataFrame:
        """Parse a file, or a run of its lines."""
        try:
            if self.loose:
                text = "\n".join(map(json.dumps, _values(text)))
            frame = pd.read_json(io.StringIO(text), **self.options)
            for key in _numbers.maybe_rounded(frame):
                _restore_whole(name, frame, key, text)
        except (ValueError, TypeError, AttributeError) as error:
            fault = _fault(text.split("\n") if self.options["lines"] else [text])
            raise DataError(
                f"Cannot read {name}: {fault or error}. It must hold one JSON "
                "object a line, or one array of objects; for other layouts pass orient."
            ) from None
        return frame.rename(columns=lambda key: key.strip() if isinstance(key, str) else key)


def _restore_whole(name: str, frame: pd.DataFrame, key: Any, text: str) -> None:
    """pandas has no way to read large integers beside nulls without rounding them."""
    records = [
        each for value in _values(text) for each in (value if isinstance(value, list) else [value])
    ][: len(frame)]
    values = [each.get(key) for each in records if isinstance(each, dict)]
    if len(values) != len(frame):
        logger.warning("%s: %r is rounded to floats. Save it with one object a row.", name, key)
    elif all(each is None or type(each) is int for each in values):
        frame[key] = pd.array(values)


def _fault(parts: list[str]) -> str | None:
    """Say what is wrong with the first of these lines, or this one text, that is not JSON."""
    for number, part in enumerate(parts):
        try:
            json.loads((part.strip() and part) or "0")
        except json.JSONDecodeError as error:
            near = part[max(error.pos - 20, 0) : error.pos + 20]
            return f"{error.msg} in line {number + error.lineno}, near {near!r}"
    return None


def _values(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, at = decoder.raw_decode(text, at)
        yield value


def sniff(name: str, text: str, whole: bool, given: dict[str, Any]) -> JsonForm:
    """Return a file's form. What the user has ``given`` is never guessed."""
    values, whole_value = [], False
    with contextlib.suppress(json.JSONDecodeError):  # The sample ends in it, or parsing says why.
        for value in itertools.islice(_values(text), 2):
            values.append(value)
        whole_value = True
    first = values[0] if values else None
    # One object of nothing but objects or arrays is a whole table, as pandas writes it.
    table = isinstance(first, dict) and all(isinstance(v, dict | list) for v in first.values())
    several = len(values) > 1 or (bool(values) and not whole_value and isinstance(first, dict))
    record = isinstance(first, dict) and not table and given.get("orient", "records") == "records"
    form = JsonForm({"lines": several or record, "precise_float": True, **given})
    if form.options["lines"]:
        form.loose = bool(values) and _fault(text.lstrip().split("\n", 1)[:1]) is not None
        form.splittable = not form.loose and "nrows" not in given
    if whole:
        frame = form.parse(name, text, True)
        form.columns = list(frame.columns) if len(frame.columns) else None
    return form
