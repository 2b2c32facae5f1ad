"""Detects the format of a CSV file from a sample, and parses text in that format."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from orca._arrow import nested
from orca._runtime.log import logger
from orca.data.pandas import _csv_quotes, _csv_rows, _listing, _numbers
from orca.data.pandas._csv_rows import Row
from orca.errors import DataError

# In order of preference where two fit equally: a comma is the likeliest to be part of a value.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 2000
_TITLE_ROWS = 30
# Digits with a leading zero that are no part of a word, a fraction, a date or a time.
_MAYBE_CODE = re.compile(r"0(?<![\w.:/-]0)\d\d+(?![\w.:/-])")
# These keywords depend on a row's position in the file, so the file cannot be split.
_BY_POSITION = {"header", "names", "skiprows", "skipfooter", "nrows", "comment", "lineterminator"}


@dataclass
class CsvForm:
    """The detected format of one CSV file, and the parser for it."""

    # The keywords for pandas: the detected ones, overridden by the user's.
    options: dict[str, Any]
    # The number of lines to skip, and the header to put in their place.
    preamble: int = 0
    header: str = ""
    columns: list[str] | None = None
    # Columns without a name or values, as a separator at the end of each line makes.
    padding: list[str] = field(default_factory=list)
    splittable: bool = False
    # The header as the file has it. Files that were put end to end have it again further down.
    repeated_header: str = ""
    # Whether quotes are escaped as Spark escapes them.
    backslashes: bool = False
    # The columns of digits that stay text, such as 007.
    codes: set[Any] = field(default_factory=set)

    def parse(self, name: str, text: str, first: bool) -> pd.DataFrame:
        """Parse a file's text. ``first`` is False for a piece that does not begin the file."""
        text = self._table(text, first)
        label = self._total_label(text)
        frame = self._frame(name, text)
        if label is None:
            return frame
        above = self._frame(name, text[: _csv_rows.last_line_start(text)])
        if len(above) and _csv_rows.is_total(name, above, frame.iloc[-1], label):
            logger.info("%s: passing over the row of totals at its end.", name)
            return above
        return frame

    def unescaped(self, text: str) -> str:
        """Return text whose quotes are doubled, as pandas expects."""
        return _csv_quotes.doubled(text, self.options["sep"]) if self.backslashes else text

    def may_end_in_total(self, tail: str) -> bool:
        """Whether the last line of a file is labelled like a row of totals."""
        return self._total_label("\n" + self._table(tail, False)) is not None

    def learn_codes(self, sample: str) -> None:
        """Find the columns with leading zeros, such as 007, in a sample from the file's start."""
        # The sample may end inside a quoted value. If the file is at fault, parsing says why.
        with contextlib.suppress(ValueError, TypeError):
            self.codes = self._codes_in(self._table(sample, True))

    def _table(self, text: str, first: bool) -> str:
        """Return the header and the rows, without titles, fences, repeated headers or blanks."""
        options = self.options
        if first:
            text = _without_opening_fence(text, options)
            text = "".join(text.split("\n", self.preamble)[self.preamble :])
        if not options.get("skipfooter"):
            text = _csv_rows.without_closing_fence(text)
        if self.repeated_header:
            text = re.sub(f"\n{re.escape(self.repeated_header)}(?=\n)", "", f"\n{text}")[1:]
        text = self.unescaped(text)
        if options.get("skip_blank_lines", True) and not {"skiprows", "skipfooter"} & set(options):
            text = _without_blank_rows(text, options)
        return self.header + text

    def _total_label(self, table: str) -> str | None:
        start = _csv_rows.last_line_start(table)
        if not start or len(self.options["sep"]) > 1 or {"skipfooter", "nrows"} & set(self.options):
            return None
        line = table[start:]
        if line.count(self.options.get("quotechar", '"')) % 2:  # It ends a value of many lines.
            return None
        rows = _split(line, self.options["sep"], self.options)
        return _csv_rows.total_label(rows[0][0]) if rows else None

    def _is_typed(self, key: Any) -> bool:
        """Whether a keyword decides a column's type, by its name or by its place."""
        dtype = self.options.get("dtype", {})
        if not isinstance(dtype, Mapping) or isinstance(dtype, defaultdict):
            return True
        typed = {*dtype, *self.options.get("converters", ())}
        dates = self.options.get("parse_dates")
        if isinstance(dates, list):
            typed.update(nested.leaves(dates))
        by_place = [name for place, name in enumerate(self.columns or ()) if place in typed]
        return key in typed or key in by_place

    def _codes_in(self, table: str, explained: int = 0) -> set[Any]:
        """Return the columns of codes, unless the table has no more codes than ``explained``."""
        separator = re.escape(self.options["sep"])
        if len(self.options["sep"]) == 1:  # In quotes, even 07 is a code.
            table = re.sub(rf'"(?<![^\n{separator}]")0\d"(?![^\n{separator}])', "000", table)
        if len(_MAYBE_CODE.findall(table)) <= explained:
            return set()
        typing = ("dtype", "converters", "index_col", "parse_dates")
        options = {key: value for key, value in self.options.items() if key not in typing}
        cells = pd.read_csv(io.StringIO(table), dtype=str, **options)
        found = {key for key, column in cells.items() if _numbers.are_codes(column)}
        return {key for key in found if not self._is_typed(key)}

    def _codes_read_as_numbers(self, table: str, frame: pd.DataFrame) -> set[Any]:
        explained = 0  # Counting the codes that are text already mostly saves a second parse.
        for key in self.codes & set(frame.select_dtypes(object)):
            explained += sum(1 for cell in frame[key] if _numbers.CODE.fullmatch(str(cell)))
        return self._codes_in(table, explained) & set(frame.select_dtypes("number"))

    def _frame(self, name: str, table: str) -> pd.DataFrame:
        options = self.options
        if codes := [key for key in self.codes if not self._is_typed(key)]:
            options = {
                **options,
                "dtype": {**dict.fromkeys(codes, str), **options.get("dtype", {})},
            }
        try:
            frame = pd.read_csv(io.StringIO(table), **options)
            _restore_whole(frame, table, options)
            late = self._codes_read_as_numbers(table, frame)
        except (ValueError, TypeError, OverflowError) as error:
            moved = self.preamble - bool(self.header)
            where = ""
            if moved > 0 and "line" in str(error):
                where = f" (counting from line {moved + 1})"
            raise DataError(
                f"Cannot read {name}: {str(error).strip()}{where}. Correct the file, or say how it "
                "is written with keywords such as sep, decimal, skiprows and dtype."
            ) from None
        if late:
            key = late.pop()
            raise DataError(
                f"In {name}, column {key!r} begins with numbers, but has codes with leading zeros "
                f"further down. Pass dtype={{{key!r}: str}} to keep them, or float for numbers."
            )
        return frame.drop(columns=[c for c in self.padding if c in frame and frame[c].isna().all()])


def _without_opening_fence(text: str, options: dict[str, Any]) -> str:
    if options.get("header") not in (None, 0, "infer"):  # The user has counted the fence.
        return text
    return _csv_rows.without_opening_fence(text)


def _restore_whole(frame: pd.DataFrame, text: str, options: dict[str, Any]) -> None:
    """Read again the large integers that pandas rounded to floats because of a null."""
    typed = options.get("dtype", {}) or {}
    if not isinstance(typed, Mapping):
        return
    settled = {*typed, *(options.get("converters") or ())}
    large = [key for key in _numbers.maybe_rounded(frame) if key not in settled]
    if not large:
        return
    as_text = {**options, "dtype": {**typed, **dict.fromkeys(large, str)}}
    again = pd.read_csv(io.StringIO(text), **as_text)
    for key in large:
        cells = again[key].str.replace(options.get("thousands") or " ", "", regex=False)
        if cells.dropna().str.fullmatch(r"[+-]?\d+").all():
            whole = [None if pd.isna(cell) else int(cell) for cell in cells]
            known = [each or 0 for each in whole]
            gaps = cells.isna().to_numpy()
            kind = np.int64 if max(known) < 2**63 else np.uint64
            if np.iinfo(kind).min <= min(known) and max(known) <= np.iinfo(kind).max:
                frame[key] = pd.arrays.IntegerArray(np.array(known, kind), gaps)


def _without_blank_rows(text: str, options: dict[str, Any]) -> str:
    """Drop rows of nothing but separators, which would turn integer columns into floats."""
    separator = options.get("sep") or ","
    quote = re.escape(options.get("quotechar", '"'))
    if len(separator) > 1 or separator not in text:
        return text
    each = re.escape(separator)
    blank = rf"^(?:{quote * 2})? *(?:{each}(?:{quote * 2})? *)+(?:\n|\Z)"
    if not re.search(blank, text, re.M):
        return text
    quoted = rf"((?<![^\n{each}]){quote}[^{quote}]*(?:{quote * 2}[^{quote}]*)*{quote})"
    return re.sub(f"{blank}|{quoted}", lambda match: match[1] or "", text, flags=re.M)


def _dialect(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("quotechar", "escapechar", "quoting") if key in options}


def _split(text: str, separator: str, given: dict[str, Any]) -> list[Row]:
    """Return the rows that are not blank, each with the number of its last line."""
    lines = io.StringIO(text.replace("\0", ""))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **_dialect(given))
    rows = []
    with contextlib.suppress(csv.Error):  # A huge cell. The rows before it must do.
        for cells in itertools.islice(reader, _SAMPLE_ROWS):
            if any(cell.strip() for cell in cells):
                if not cells[0].startswith(given.get("comment") or "\0"):
                    rows.append((cells, reader.line_num))
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many rows have it."""
    counts = Counter(len(cells) for cells, _ in rows)
    if not counts:
        return 1, 0
    commonest = max(counts, key=lambda width: (counts[width], width))
    return commonest, counts[commonest]


def _find_separator(text: str, given: dict[str, Any]) -> str:
    best = None
    support = 0
    in_header = []
    for separator in _SEPARATORS:
        rows = _split(text, separator, given)
        width, count = _usual_width(rows)
        start = next((i for i, (cells, _) in enumerate(rows) if len(cells) > 1), 0)
        # Under a one-word header, "1,5" is a number and no new header.
        numbers_only = start and all(map(_numbers.is_number, rows[start][0]))
        if width > 1 and count > support and not numbers_only:
            best = separator
            support = count
        if rows and len(rows[0][0]) > 1:
            in_header.append(separator)
    return best or next(iter(in_header), "\x1f")  # One column: nothing separates.


def _filled(cells: list[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if cell.strip()]


def _find_header(rows: list[Row]) -> int:
    """Return the index of the header row. The rows above it are a title."""
    width = _usual_width(rows)[0]
    used = len({place for cells, _ in rows if len(cells) == width for place in _filled(cells)})
    for index, (cells, _) in enumerate(rows[: min(_TITLE_ROWS, len(rows) - 1)]):
        filled = _filled(cells)
        lone = len(filled) == 1 and used > 1 and (filled == [0] or used > 2)
        half_empty = used > 2 and len(filled) * 2 <= used
        short = len(cells) < width - 1
        if lone or half_empty or short:  # It is a part of the title.
            continue
        has_no_number = not any(_numbers.is_number(cell) for cell in cells)
        only_lone_cells_above = all(len(_filled(above)) == 1 for above, _ in rows[:index])
        return index if has_no_number or only_lone_cells_above else 0
    return 0


def sniff(name: str, text: str, whole: bool, given: dict[str, Any]) -> CsvForm:
    """Detect a file's format from ``text``. The keywords in ``given`` override the detection."""
    if re.match(r'\s*\[?\s*\{\s*"[^"]*"\s*:', text) and not {"sep", "names"} & set(given):
        raise DataError(f"{name} holds JSON. Use read_json.")
    given = dict(given)
    if "delimiter" in given:
        given["sep"] = given.pop("delimiter")
    on_top = given.get("header", 0) in (0, "infer") and not {"names", "skiprows"} & set(given)
    # Whether the user has said where the header is.
    pinned = not on_top or given.pop("header", None) == 0
    form = CsvForm({})
    text = _without_opening_fence(text, given)
    if whole and not given.get("skipfooter"):
        text = _csv_rows.without_closing_fence(text)
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's "sep=;" line.
        text = text[hint.end() :]
        form.preamble = 1
        given.setdefault("sep", hint[1])
    skipped = given.get("skiprows")
    body = "".join(text.split("\n", skipped)[skipped:]) if isinstance(skipped, int) else text
    separator = given.get("sep") or _find_separator(body, given)
    form.options = {"sep": separator, **{k: v for k, v in given.items() if k != "sep"}}
    by_spark = _listing.is_spark_part(name)
    _set_value_options(form, body, by_spark)
    body = form.unescaped(body)
    rows = _split(body, separator, given) if len(separator) == 1 else []
    if not whole and len(rows) >= 3:  # The sample may end inside its last row.
        rows = rows[:-1]
    if not rows:
        return form
    names = None
    if not {"header", "names", "skiprows"} & set(given):
        if by_spark and not pinned:
            _csv_rows.refuse_missing_header(name, rows)
        start = 0 if pinned or by_spark else _find_header(rows)
        if start:
            logger.info("%s: passing over a title; the header is %s.", name, rows[start][0][:4])
        header, header_line = rows[start]
        form.preamble += header_line
        rows = rows[start + 1 :]
        names = _set_header(name, form, header, rows)
        if not {"skipfooter", "nrows"} & set(given):
            _csv_rows.refuse_inner_fence(name, rows)
        if not pinned and not by_spark and not {"dtype", "na_values"} & set(given):
            _csv_rows.refuse_units(name, header_line, rows)
    if _has_space_after_separators(body, separator, rows):
        form.options.setdefault("skipinitialspace", True)
    if not {"decimal", "thousands", "converters"} & set(given):
        form.options |= _numbers.find_style(name, [c for c, _ in rows], names, given.get("dtype"))
    one_line_rows = not any("\n" in cell for cells, _ in rows for cell in cells)
    form.splittable = one_line_rows and not _BY_POSITION & set(given)
    # Among words alone, a row may equal the header by chance.
    if form.splittable and any(_numbers.is_number(cell) for cells, _ in rows[:9] for cell in cells):
        form.repeated_header = text.split("\n", header_line)[header_line - 1]
    return form


def _set_value_options(form: CsvForm, body: str, by_spark: bool) -> None:
    """Have pandas read floats, quotes and nulls as they were written."""
    options = form.options
    separator = options["sep"]
    is_simple = len(separator) == 1 and separator.isascii()
    # Only pandas' C parser takes this. Its default is off in the last digits.
    if is_simple and options.get("engine", "c") == "c" and not options.get("skipfooter"):
        options.setdefault("float_precision", "round_trip")
    if is_simple and not {"quotechar", "escapechar", "quoting", "doublequote"} & set(options):
        form.backslashes = by_spark or _csv_quotes.uses_backslashes(body, separator)
    # Spark writes null as an empty cell, so "NA" and "None" are text.
    if by_spark and not {"na_values", "keep_default_na"} & set(options):
        options.update(keep_default_na=False, na_values=["", "NaN"])


def _has_space_after_separators(body: str, separator: str, rows: list[Row]) -> bool:
    """Whether every separator in the rows is followed by a space, or else by a quoted value."""
    above = rows[0][1] - 1 if rows else 0
    lines = body.split("\n", above)[-1]
    lines = re.sub(r'"[^"]*"', '"', lines)
    spaced = lines.count(separator + " ")
    return spaced > 0 and spaced + lines.count(separator + '"') == lines.count(separator)


def _set_header(name: str, form: CsvForm, cells: list[str], rows: list[Row]) -> list[str]:
    """Put a clean header in the form, and return the names as pandas will give them."""
    options = form.options
    names = [cell.strip() for cell in cells]
    used = {place for each, _ in rows for place in _filled(each)}
    if rows and max(_filled(rows[0][0])) >= len(names) and "index_col" not in options:
        raise DataError(
            f"{name} names {len(names)} columns, but line {rows[0][1]} has {len(rows[0][0])} "
            f"values: {rows[0][0][:8]}. Quote values that hold the separator, or pass sep, names "
            "or index_col."
        )
    if rows and max(_filled(rows[0][0])) < len(names):
        names += [""] * (len(rows[0][0]) - len(names))
    line = io.StringIO()
    dialect = _dialect(options)
    csv.writer(line, delimiter=options["sep"], lineterminator="\n", **dialect).writerow(names)
    form.header = line.getvalue()
    final = list(pd.read_csv(io.StringIO(form.header), sep=options["sep"], nrows=0, **dialect))
    form.padding = [final[p] for p, each in enumerate(names) if not each and p not in used]
    form.columns = [each for each in final if each not in form.padding]
    return final
