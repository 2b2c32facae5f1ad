"""Detects how a file writes its numbers: decimal commas, thousands separators, and codes.

A code is a string of digits, such as a postcode, whose leading zeros matter.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from orca.errors import DataError

MISSING = {"", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "#N/A"}
# Digits such as 007 or 02139 are a code. Two of them are more often a month, a day or an hour.
CODE = re.compile(r"0\d{2,}")
_MINUS = "\u2212"
_SPACES = " \u00a0\u202f'\u2019"


def _style(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)"
    return re.compile(
        rf"[+\-{_MINUS}]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    )


# What a number looks like, by its decimal mark.
_STYLES = {".": _style(".", ","), ",": _style(",", ".")}


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either a decimal point or a decimal comma."""
    return any(style.fullmatch(cell.strip()) for style in _STYLES.values())


def find_style(
    name: str, rows: list[list[str]], names: list[str] | None, dtype: Any
) -> dict[str, Any]:
    """Return pandas' keywords for a file's numbers, or raise if they can be read two ways."""
    # Without names, the first row may be a header.
    body = rows[1:] if not names and len(rows) > 1 else rows
    # For each column of numbers: the decimal marks that fit it, its characters and an example.
    columns = {}
    for place in range(max(map(len, rows), default=0)):
        key = names[place] if names and place < len(names) else place
        wanted = dtype.get(key) if isinstance(dtype, Mapping) else dtype
        if wanted is not None and pd.api.types.pandas_dtype(wanted).kind not in "fiu":
            continue
        cells = {row[place].strip() for row in body if place < len(row)} - MISSING
        marks = {mark for mark, style in _STYLES.items() if all(map(style.fullmatch, cells))}
        if marks and cells:
            columns[key] = (marks, "".join(cells), max(cells, key=len))
    certain = {next(iter(marks)) for marks, _, _ in columns.values() if len(marks) == 1}
    usual = next(iter(certain)) if len(certain) == 1 else "."
    converters = {}
    for key, (marks, text, example) in columns.items():
        if len(marks) == 2 and "," in text and len(certain) != 1:
            raise DataError(
                f"In {name}, column {key!r} holds {example!r}, where the comma could be a decimal "
                'mark or group thousands. Pass decimal="," or thousands=",".'
            )
        mark = usual if len(marks) == 2 else next(iter(marks))
        # pandas' own thousands keyword would also turn dates such as 01.02.2024 into numbers.
        unreadable = set(_SPACES + _MINUS + ".,") - {mark}
        if mark != usual or unreadable & set(text):
            converters[key] = functools.partial(_convert, mark)
    if converters:
        return {"decimal": usual, "converters": converters}
    return {"decimal": usual}


def _convert(mark: str, cell: str) -> float:
    cell = cell.strip().replace(_MINUS, "-")
    if cell in MISSING:
        return float("nan")
    if not _STYLES[mark].fullmatch(cell):
        raise ValueError(f"{cell!r} is not a number like the others in its column")
    digits = re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, ".")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)


def are_codes(cells: pd.Series) -> bool:
    """Whether a column of text would lose leading zeros that matter, if it became numbers."""
    values = [cell.strip() for cell in cells.dropna().unique()]
    has_fractions = any("." in value or "," in value for value in values)
    return any(map(CODE.fullmatch, values)) and not has_fractions


def maybe_rounded(frame: pd.DataFrame) -> list[Any]:
    """Return the columns in which a null may have made pandas round large integers to floats."""
    floats = frame.select_dtypes("float64").items()
    return [name for name, each in floats if each.hasnans and 2**53 <= each.abs().max() <= 2**64]
