"""The shard methods that are Spark's own: joins, groups, sorts and summaries of DataFrames.

Spark sees columns only by their position, so that it never parses a user's name or folds its case.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orca._arguments import suggest
from orca._cluster.spark_jobs import by_position, readable_errors
from orca._columnar.selection import is_name
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import Column, DataFrame

Names = str | Sequence[str]
Aggregates = Names | Mapping[str, Names]
_SPELLINGS = {"average": "avg", "sumDistinct": "sum_distinct"}


def listed(names: Any) -> list[Any]:
    """Return one name, several or None as a list."""
    return [] if names is None else [names] if is_name(names) else list(names)


def _places(df: DataFrame, names: Names | None) -> list[str]:
    known = df.columns
    wanted = list(map(str, listed(names)))
    for name in wanted:
        if name not in known:
            raise DataError(f"There is no column {name!r}. {suggest(name, known)}")
    return [f"c{known.index(name)}" for name in wanted]


def _named(df: DataFrame, names: list[str], method: str) -> DataFrame:
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(
            f"{method} would give the columns {twice} twice. Rename or drop them on one side."
        )
    return df.toDF(*names)


def join(left: DataFrame, right: DataFrame, how: str, on: Names | None) -> DataFrame:
    """Return Spark's join of two frames on the columns named."""
    keys, theirs = _places(left, on), _places(right, on)
    if not keys and (shared := [name for name in left.columns if name in right.columns]):
        raise DataError(
            f"Both sides have the columns {shared}, and without on= every row meets every row. "
            "Name the keys with on=."
        )
    for name, mine, other in zip(listed(on), keys, theirs, strict=True):
        kinds = left.dtypes[int(mine[1:])][1], right.dtypes[int(other[1:])][1]
        if kinds.count("string") == 1 and "void" not in kinds:
            raise DataError(
                f"The key {name!r} is {kinds[0]} on the left and {kinds[1]} on the right. "
                "Cast one side in transform_shard."
            )
    paired = dict(zip(theirs, keys, strict=True))
    places = [paired.get(f"c{index}", f"r{index}") for index in range(len(right.columns))]
    ours = by_position(left)
    names = dict(zip([*places, *ours.columns], [*right.columns, *left.columns], strict=True))
    joined = ours.join(right.toDF(*places), keys or None, how)
    return _named(joined, [names[place] for place in joined.columns], "merge")


def _aggregate(function: str, place: str) -> Column:
    from pyspark.sql import functions as sf

    name = _SPELLINGS.get(function, function)
    if not callable(getattr(sf, name, None)):
        raise ValueError(f"Spark has no function {function!r}. {suggest(function, dir(sf))}")
    return getattr(sf, name)(sf.lit(1) if place == "*" else place)


def group(df: DataFrame, columns: Names | None, agg: Aggregates, join: bool) -> DataFrame:
    """Return aggregates by group under Spark's names, alone or beside the rows of each group."""
    frame, keys, names = by_position(df), _places(df, columns), df.columns
    if isinstance(agg, Mapping):
        asked = [
            (function, "*" if name == "*" and name not in names else _places(df, name)[0])
            for name, functions in agg.items()
            for function in listed(functions)
        ]
    else:
        others = [place for place in frame.columns if place not in keys] or ["*"]
        asked = [(function, place) for function in listed(agg) for place in others]
    if not asked:
        raise ValueError('agg is empty. Name a function, such as "count".')
    grouped = frame.groupBy(*keys).agg(*(_aggregate(*each) for each in asked))
    titles = [
        re.sub(r"\bc(\d+)\b", lambda found: names[int(found[1])], title)
        for title in grouped.columns
    ]
    if not join:
        return _named(grouped, titles, "group_by")
    grouped = grouped.toDF(*(f"g{index}" for index in range(len(titles))))
    # Rows whose key is null form a group too.
    same = [frame[key].eqNullSafe(grouped[f"g{index}"]) for index, key in enumerate(keys)]
    joined = frame.join(grouped, functools.reduce(operator.and_, same) if same else None)
    kept = joined.drop(*grouped.columns[: len(keys)])
    return _named(kept, [*names, *titles[len(keys) :]], "group_by")


def sort(df: DataFrame, columns: Names | None, ascending: bool | Sequence[bool]) -> DataFrame:
    """Return the rows sorted by the columns named, or by all."""
    frame = by_position(df)
    keys = _places(df, columns) or frame.columns
    ways = list(ascending) if isinstance(ascending, Sequence) else [ascending] * len(keys)
    if len(ways) != len(keys):
        raise ValueError(f"ascending has {len(ways)} entries for {len(keys)} columns.")
    return frame.sort(keys, ascending=ways).toDF(*df.columns)


def distinct(df: DataFrame) -> DataFrame:
    """Return each row once."""
    return by_position(df).distinct().toDF(*df.columns)


def describe(df: DataFrame, columns: Names | None) -> pd.DataFrame:
    """Return Spark's summary of the columns named, or of all that hold numbers or text."""
    import pandas as pd

    with readable_errors():
        summary = by_position(df).describe(*_places(df, columns))
        rows = summary.collect()
    names = [df.columns[int(place[1:])] for place in summary.columns[1:]]
    return pd.DataFrame(map(tuple, rows), columns=["summary", *names])
