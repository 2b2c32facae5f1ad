"""Detects the layout of a JSON file from a sample, and parses text in that layout."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from orca.data.pandas import _listing, _numbers
from orca.errors import DataError

_VALUE_START = re.compile(r"[^\s,]")
# A string, or in group 1 an integer that a float may not hold.
_LONG_INTEGER = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<![\w.+-])(-?\d{16,}+)(?![\w.])')
# JSON has no such numbers, so Spark writes them in quotes.
_NOT_FINITE = {"NaN", "Infinity", "-Infinity"}


@dataclass
class JsonForm:
    """The detected layout of one JSON file, and the parser for it."""

    options: dict[str, Any]
    # Known only if the sample is the whole file, or Spark's: any record may bring a new key.
    columns: list[str] | None = None
    splittable: bool = False
    # Whether objects follow each other without being one on each line.
    loose: bool = False
    # Spark leaves out a key whose value is null, so one of its files may lack a column.
    omits_nulls: bool = False

    def parse(self, name: str, text: str, first: bool) -> pd.DataFrame:
        """Parse a file, or a run of its lines."""
        options = dict(self.options)
        dtypes: Mapping[Any, Any] = {}
        if isinstance(options["dtype"], Mapping):  # pandas would guess for the other columns.
            dtypes = options["dtype"]
            options["dtype"] = False
        try:
            if self.loose:
                text = "\n".join(map(json.dumps, _values(text)))
            frame = pd.read_json(io.StringIO(text), **options)
            if options["dtype"] is False and isinstance(frame, pd.DataFrame):
                _settle_mixed(frame)
            _restore_whole(frame, text, options)
        except (ValueError, TypeError, AttributeError) as error:
            fault = _fault(text.split("\n") if self.options["lines"] else [text])
            raise DataError(
                f"Cannot read {name}: {fault or error}. It must hold one JSON "
                "object a line, or one array of objects; for other layouts pass orient."
            ) from None
        if not options["convert_axes"] and options.get("orient") not in ("split", "table"):
            _restore_row_numbers(frame)
        frame = frame.rename(columns=lambda key: key.strip() if isinstance(key, str) else key)
        for key, dtype in dtypes.items():
            if key in frame:
                frame[key] = _as_type(name, frame[key], dtype)
        return frame


def _as_type(name: str, column: pd.Series, dtype: Any) -> pd.Series:
    try:
        converted = column.astype(dtype)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"In {name}, column {column.name!r} cannot become {dtype}: {error}. Pass another dtype."
        ) from None
    # str would make the word "None" of a null.
    return converted.where(column.notna()) if converted.dtype == object else converted


def _settle_mixed(frame: pd.DataFrame) -> None:
    """Give one type to each column that has both text and numbers. As in Spark, that is text."""
    for key, column in frame.select_dtypes(object).items():
        if not pd.api.types.infer_dtype(column).startswith("mixed"):
            continue
        values = column.dropna()
        kinds = set(map(type, values))
        if str not in kinds or not kinds <= {str, int, float, bool}:
            continue
        if bool not in kinds and {each for each in values if type(each) is str} <= _NOT_FINITE:
            frame[key] = column.astype(float)
        else:
            frame[key] = column.map(_as_text, na_action="ignore")


def _as_text(value: str | float) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _restore_row_numbers(frame: pd.DataFrame) -> None:
    """Turn the index back into integers, as pandas writes row numbers as quoted JSON keys."""
    if frame.index.dtype == object and len(frame):
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in frame.index):
            frame.index = frame.index.astype("int64")


def _restore_whole(frame: pd.DataFrame, text: str, options: dict[str, Any]) -> None:
    """Read again, as text, the large integers that pandas rounded to floats because of a null."""
    large = _numbers.maybe_rounded(frame)
    if not large or not isinstance(options["dtype"], bool):
        return
    quoted = _LONG_INTEGER.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], text)
    again = pd.read_json(io.StringIO(quoted), **{**options, "dtype": False})
    for key in large:
        cells = [None if pd.isna(cell) else cell for cell in again[key]]
        if not any(isinstance(cell, float) for cell in cells):
            frame[key] = pd.array([None if cell is None else int(cell) for cell in cells])


def _fault(parts: list[str]) -> str | None:
    """Describe the first JSON syntax error in these lines, or return None if there is none."""
    for number, part in enumerate(parts):
        if not part.strip():
            continue
        try:
            json.loads(part)
        except json.JSONDecodeError as error:
            near = part[max(error.pos - 20, 0) : error.pos + 20]
            return f"{error.msg} in line {number + error.lineno}, near {near!r}"
    return None


def _values(text: str) -> Iterator[Any]:
    """Yield the JSON values that follow each other in a text."""
    decoder = json.JSONDecoder()
    end = 0
    while start := _VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _no_guessing(given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that keep pandas from taking types from names and from quoted text."""
    asks_for_dates = given.get("convert_dates") is True or given.get("keep_default_dates", False)
    dates_by_name = asks_for_dates or ("date_unit" in given and "convert_dates" not in given)
    return {
        "dtype": False,
        "convert_axes": False,
        "convert_dates": dates_by_name,
        "keep_default_dates": dates_by_name,
    }


def sniff(name: str, text: str, whole: bool, given: dict[str, Any]) -> JsonForm:
    """Detect a file's layout from ``text``. The keywords in ``given`` override the detection."""
    values = []
    whole_value = False
    with contextlib.suppress(json.JSONDecodeError):  # The sample ends in it, or parsing says why.
        for value in itertools.islice(_values(text), 2):
            values.append(value)
        whole_value = True
    first = values[0] if values else None
    # One object of nothing but objects or arrays is a whole table, as pandas writes it.
    table = isinstance(first, dict) and all(isinstance(v, dict | list) for v in first.values())
    several = len(values) > 1 or (bool(values) and not whole_value and isinstance(first, dict))
    record = isinstance(first, dict) and not table and given.get("orient", "records") == "records"
    by_spark = _listing.is_spark_part(name)
    options = {"lines": several or record or by_spark, "precise_float": True}
    form = JsonForm({**options, **_no_guessing(given), **given}, omits_nulls=by_spark)
    if form.options["lines"]:
        form.loose = bool(values) and _fault(text.lstrip().split("\n", 1)[:1]) is not None
        form.splittable = not form.loose and "nrows" not in given
    if whole or (by_spark and text.endswith("\n")):
        frame = form.parse(name, text, True)
        form.columns = list(frame.columns) if len(frame.columns) else None
    return form
