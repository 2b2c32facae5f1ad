"""Parses text as numbers or times. A row's result never depends on the other rows."""

import pyarrow as pa
import pyarrow.compute as pc

from orca.errors import DataError

# What files put for a number or a time that is missing, in lower case.
_MISSING = ("", "-", "?", "\\n", "#n/a", "<na>", "n/a", "na", "nan", "nat", "none", "null")
_NUMBER = r"(?i)^[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity)$"
# Digits that a number would not keep: leading zeros, a telephone's plus, or too many for a float.
_CODE = r"^(?:[-+]?0\d|\+\d{8,}$|-?\d{16,}$)"
_DAY = r"^(\d{4})[-/.](\d\d)[-/.](\d\d)"
_OFFSET = r"(?:Z|[-+]\d\d(?::?\d\d)?)"
_TIME = rf"{_DAY}(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d+)?)?)?{_OFFSET}?)?$"
_FIRST_ROWS = 32
_A_NUMBER = "a number such as 1234.5"
_A_TIME = "a time such as 2026-03-01 or 2026-03-01 14:30:00"


def cleaned(texts: pa.Array) -> pa.Array:
    """Return texts without spaces around them, and with null for those that mean missing."""
    trimmed = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    missing = pc.is_in(pc.ascii_lower(trimmed), pa.array(_MISSING))
    return pc.if_else(missing, None, trimmed)


def _all_match(clean: pa.Array, pattern: str) -> bool:
    # Ordinary text fails in its first rows, which spares the others.
    for part in (clean[:_FIRST_ROWS], clean[_FIRST_ROWS:]):
        if not pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py():
            return False
    return True


def are_numbers(clean: pa.Array) -> bool:
    """Whether all cleaned texts are plain numbers."""
    return _all_match(clean, _NUMBER)


def has_codes(clean: pa.Array) -> bool:
    """Whether any cleaned text is digits that would not all survive as a number."""
    codes = pc.filter(clean, pc.match_substring_regex(clean, _CODE))
    return bool(pc.any(pc.match_substring_regex(codes, _NUMBER), min_count=0).as_py())


def are_times(clean: pa.Array) -> bool:
    """Whether all cleaned texts have the form of a date or a time that begins with its year."""
    return _all_match(clean, _TIME)


def are_dates(clean: pa.Array) -> bool:
    """Whether all cleaned texts are dates without a time of day."""
    return _all_match(clean, f"{_DAY}$")


def to_numbers(name: str, texts: pa.Array) -> pa.Array:
    """Return texts as float64, or raise."""
    return _cast(name, cleaned(texts), pa.float64(), _A_NUMBER)


def to_times(name: str, texts: pa.Array, unit: str = "s") -> tuple[pa.Array, pa.Array]:
    """Return the times of the rows without an offset, and of those with one, or raise.

    Each of the two columns has null in the rows of the other. ``unit`` is "s" or "us".
    """
    iso = pc.replace_substring_regex(cleaned(texts), _DAY, r"\1-\2-\3")
    finer = r"(:\d\d)\.\d+" if unit == "s" else r"(:\d\d\.\d{6})\d+"
    iso = pc.replace_substring_regex(iso, finer, r"\1")
    has_offset = pc.match_substring_regex(iso, rf"[T ].*{_OFFSET}$")
    local = _cast(name, pc.if_else(has_offset, None, iso), pa.timestamp(unit), _A_TIME)
    instants = _cast(name, pc.if_else(has_offset, iso, None), pa.timestamp(unit, "UTC"), _A_TIME)
    return local, instants


def _cast(name: str, texts: pa.Array, kind: pa.DataType, form: str) -> pa.Array:
    try:
        return texts.cast(kind)
    except pa.ArrowInvalid as error:
        reason = str(error).partition(" as a scalar")[0]
        raise DataError(
            f"Column {name!r} holds text that is not {form} ({reason}). Convert the column first, "
            "with null for what is missing."
        ) from None
