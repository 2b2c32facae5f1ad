"""Recognises the rows of a CSV file that are not data: Markdown code fences, units and totals."""

import math
import re

import pandas as pd

from orca.data.pandas import _numbers
from orca.errors import DataError

# A row's cells, and the number of its last line.
Row = tuple[list[str], int]
_FENCE = re.compile(r" *(`{3,}|~{3,}) *[\w+-]* *")
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum)|gesamt|summe|gesamtergebnis|totale|totaal|total général",
    re.IGNORECASE,
)


def last_line_start(text: str) -> int:
    """Return where the last line that is not blank begins."""
    end = len(text)
    while end and text[end - 1].isspace():
        end -= 1
    return text.rfind("\n", 0, end) + 1


def without_opening_fence(text: str) -> str:
    """Blank out the Markdown fence above a table that was pasted from a chat."""
    return re.sub(rf"\A(\s*){_FENCE.pattern}(?=\n)", r"\1", text, count=1)


def without_closing_fence(text: str) -> str:
    """Drop the Markdown fence below a table."""
    start = last_line_start(text)
    return text[:start] if _FENCE.fullmatch(text[start:].strip()) else text


def refuse_inner_fence(name: str, rows: list[Row]) -> None:
    """Raise if text goes on after a table's fence."""
    for cells, line in rows:
        if len(cells) == 1 and _FENCE.fullmatch(cells[0]):
            raise DataError(
                f"{name} has a Markdown code fence in line {line}, and more text after it. "
                "Keep only the table in the file."
            )


def _numeric_places(rows: list[Row]) -> list[int]:
    """Return the places of the columns that hold numbers and nothing else."""
    places = []
    for place in range(max((len(cells) for cells, _ in rows), default=0)):
        values = {cells[place].strip() for cells, _ in rows if place < len(cells)}
        values -= _numbers.MISSING
        if values and all(map(_numbers.is_number, values)):
            places.append(place)
    return places


def refuse_units(name: str, header_line: int, rows: list[Row]) -> None:
    """Raise if the first row below the header has words above columns of numbers."""
    if len(rows) < 3:
        return
    cells = [cell.strip() for cell in rows[0][0]]
    if any(map(_numbers.is_number, cells)):
        return
    above_numbers = [cells[place] for place in _numeric_places(rows[1:]) if place < len(cells)]
    words = [cell for cell in above_numbers if cell not in _numbers.MISSING]
    words = [word for word in words if not re.fullmatch(r"\?|-+|[+-]?inf(inity)?", word, re.I)]
    # One word alone may stand for a missing number.
    if len(words) > 1 or (words and ("" in cells or words[0][0] in "([")):
        line = rows[0][1]
        skipped = [*range(header_line - 1), line - 1]
        raise DataError(
            f"Line {line} of {name} has {words[:4]} above numbers, like a row of units. Pass "
            f"skiprows={skipped} to drop it, or header=0 if it is data."
        )


def refuse_missing_header(name: str, rows: list[Row]) -> None:
    """Raise if the first row of a file that Spark wrote looks like those below it."""
    first = rows[0][0]
    places = _numeric_places(rows[1:]) if len(rows) > 1 else _numeric_places(rows)
    tops = [first[place] for place in places if place < len(first) and first[place]]
    if tops and all(map(_numbers.is_number, tops)):
        raise DataError(
            f"{name} begins with {first[:4]}, and Spark writes no header unless asked to. Pass "
            "names=[...] or header=None, or header=0 if those are the columns' names."
        )


def total_label(cells: list[str]) -> str | None:
    """Return a row's first value, if it is a word such as "Total"."""
    first = next((cell.strip() for cell in cells if cell.strip()), "")
    return first if _TOTAL.fullmatch(first.strip(" :*")) else None


def is_total(name: str, above: pd.DataFrame, last: pd.Series, label: str) -> bool:
    """Whether a last row that is labelled like a total is one. Raise if that cannot be told."""
    sums = above.select_dtypes("number").sum()
    found = pd.to_numeric(last[sums.index], errors="coerce").dropna()
    matches = [key for key in found.index if math.isclose(found[key], sums[key], rel_tol=1e-3)]
    if len(above) > 1 and any(sums[key] for key in matches):
        return True
    is_category = above.select_dtypes(exclude="number").eq(label).any(axis=None)
    has_odd_gaps = (last.isna() & above.notna().all()).any()
    is_among_numbers = (last[sums.index] == label).any()
    looks_like_total = has_odd_gaps or is_among_numbers or label != label.lower()
    if is_category or found.empty or not looks_like_total:
        return False
    raise DataError(
        f"{name} ends in a row labelled {label!r}, whose numbers are not the sums of those above. "
        "Pass skipfooter=1 to drop it, or skipfooter=0 if it is data."
    )
