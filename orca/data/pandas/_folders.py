"""Turns Hive-style partition folders, named ``key=value``, into columns."""

import contextlib
import re
import urllib.parse
from collections.abc import Mapping

import pyarrow as pa

from orca.data.pandas import _numbers

Texts = dict[str, str | None]
_NULL = "__HIVE_DEFAULT_PARTITION__"
# The types that Spark finds in folders' names, in the order that it tries them.
_TYPES = [
    (r"-?\d+", pa.int32()),
    (r"-?\d+", pa.int64()),
    (r"-?\d{1,15}|-?\d+\.\d+(E-?\d+)?", pa.float64()),
    (r"\d{4}-\d\d-\d\d", pa.date32()),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?", pa.timestamp("us")),
]


def texts_of(path: str) -> Texts:
    """Return the keys and values in the folders of a file's relative path."""
    texts: Texts = {}
    for folder in path.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if key and equals:
            name = urllib.parse.unquote(key)
            texts[name] = None if value == _NULL else urllib.parse.unquote(value)
    return texts


def columns(by_file: list[Texts], types: Mapping[str, pa.DataType]) -> dict[str, pa.Array]:
    """Return a column for each key, with one value for each file.

    A key gets its type from ``types`` if its values fit that, and otherwise the type is inferred.
    """
    keys = dict.fromkeys(key for texts in by_file for key in texts)
    return {key: _typed([texts.get(key) for texts in by_file], types.get(key)) for key in keys}


def _typed(texts: list[str | None], wanted: pa.DataType | None) -> pa.Array:
    column = pa.array(texts, pa.string())
    distinct = {text for text in texts if text is not None}
    candidates = [] if wanted is None else [wanted]
    if distinct and not any(map(_numbers.CODE.fullmatch, distinct)):
        for pattern, kind in _TYPES:
            if all(re.fullmatch(pattern, text) for text in distinct):
                candidates.append(kind)
    for kind in candidates:
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            typed = column.cast(kind)
            if len(typed.drop_null().unique()) == len(distinct):  # 1.1 and 1.10 are two versions.
                return typed
    return column
