"""Recognises the columns in which a file or an Arrow table holds a pandas index."""

import itertools
import re

import pyarrow as pa

# Parquet's and Arrow's name for a level without one. CSV leaves the header blank, which pandas
# reads as "Unnamed: 0", and as "Unnamed: 0.1" if that was written out again.
_MADE_UP = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*|")


def by_name(names: list[str]) -> set[str]:
    """Return the columns whose names show that they are an index."""
    found = {name for name in names if _MADE_UP.fullmatch(name)}
    for level in itertools.count():
        if f"Unnamed: {level}" not in names:
            break
        found.add(f"Unnamed: {level}")
    # Spark calls a blank header _c0. A file without a header has _c1 too, or else one feature.
    if names[:1] == ["_c0"] and len(names) > 2:
        if not any(re.fullmatch(r"_c\d+", name) for name in names[1:]):
            found.add("_c0")
    return found


def by_metadata(schema: pa.Schema) -> set[str]:
    """Return the columns that pandas noted as its index when it made a table."""
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    return {level for level in levels if isinstance(level, str)}  # A range is only described.
