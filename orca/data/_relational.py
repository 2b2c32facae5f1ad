"""The XShards methods that Spark computes: joins, groups, sorts and summaries of DataFrames.

Columns are renamed by position (c0, c1...), so Spark never parses a user's name or folds its case.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from orca._arrow.selection import is_name
from orca._runtime.arguments import suggest
from orca._runtime.cluster.spark_jobs import by_position, readable_errors
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import Column, DataFrame

Names = str | Sequence[str]
Aggregates = Names | Mapping[str, Names]
_SPELLINGS = {
    "average": "avg",
    "sumDistinct": "sum_distinct",
    # As pandas has them.
    "var": "var_samp",
    "nunique": "count_distinct",
}
_INTEGERS = ("tinyint", "smallint", "int", "bigint")


def listed(names: Any) -> list[Any]:
    """Return one name, several or None as a list."""
    if isinstance(names, set | frozenset):
        raise TypeError(f"A set has no order, so pass a list in place of {names}.")
    if names is None:
        return []
    return [names] if is_name(names) else list(names)


def _places(df: DataFrame, names: Names | None) -> list[str]:
    """Return the positional names, such as c0, of the named columns."""
    known = df.columns
    wanted = list(map(str, listed(names)))
    for name in wanted:
        if name not in known:
            raise DataError(f"There is no column {name!r}. {suggest(name, known)}")
    return [f"c{known.index(name)}" for name in wanted]


def _table(df: DataFrame) -> DataFrame:
    """Rename the columns by position, and turn NaN into null, as pandas treats both alike."""
    from pyspark.sql import functions as sf

    frame = by_position(df)
    floats = [place for place, kind in frame.dtypes if kind in ("float", "double")]
    without = {place: sf.when(~sf.isnan(place), sf.col(place)) for place in floats}
    return frame.withColumns(without) if without else frame


def _with_names(text: str, names: list[str]) -> str:
    return re.sub(r"\bc(\d+)\b", lambda found: names[int(found[1])], text)


@contextlib.contextmanager
def explained(df: DataFrame, method: str) -> Iterator[None]:
    """Turn Spark's AnalysisException into a DataError with the user's names and no plan."""
    from pyspark.errors import AnalysisException

    try:
        with readable_errors():
            yield
    except AnalysisException as error:
        reason = _with_names(re.split(r";?\n| SQLSTATE", str(error))[0], df.columns)
        raise DataError(
            f"Spark refuses this {method}: {reason} Cast or drop the column in transform_shard."
        ) from None


def _named(df: DataFrame, names: list[str], method: str) -> DataFrame:
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(
            f"{method} would give the columns {twice} twice. Rename or drop them on one side."
        )
    return df.toDF(*names)


def join(left: DataFrame, right: DataFrame, how: str, on: Names | None) -> DataFrame:
    """Return Spark's join of two frames on the columns named."""
    keys = _places(left, on)
    theirs = _places(right, on)
    shared = [name for name in left.columns if name in right.columns]
    if shared and not keys:
        raise DataError(
            f"Both sides have the columns {shared}, and without on= every row meets every row. "
            "Name the keys with on=."
        )
    for name, mine, other in zip(listed(on), keys, theirs, strict=True):
        _check_key(name, [by_position(left).select(mine), by_position(right).select(other)])
    paired = dict(zip(theirs, keys, strict=True))
    places = [paired.get(f"c{index}", f"r{index}") for index in range(len(right.columns))]
    ours = _table(left)
    names = dict(zip([*places, *ours.columns], [*right.columns, *left.columns], strict=True))
    joined = ours.join(_table(right).toDF(*places), keys or None, how)
    return _named(joined, [names[place] for place in joined.columns], "merge")


def _check_key(name: str, sides: list[DataFrame]) -> None:
    """Raise where Spark would convert one side's keys, and so match or change the wrong ones."""
    kinds = [side.dtypes[0][1] for side in sides]
    exact = [kind in _INTEGERS or kind.startswith("decimal") for kind in kinds]
    if kinds[0] == kinds[1] or "void" in kinds or all(exact):
        return
    if "double" in kinds and set(kinds) & set(_INTEGERS):  # Integers with a null, in pandas.
        whole = sides[exact.index(True)]
        if whole.where(~whole[0].between(1 - 2**53, 2**53 - 1)).isEmpty():
            return
    raise DataError(
        f"The key {name!r} is {kinds[0]} on the left and {kinds[1]} on the right. Cast one side in "
        'transform_shard; "Int64" holds large integers beside nulls.'
    )


def _functions(given: Any) -> list[Any]:
    return [given] if callable(given) else listed(given)


def _aggregate(function: str, place: str) -> Column:
    from pyspark.sql import functions as sf

    if not isinstance(function, str):
        raise TypeError(f'agg takes the names of functions, such as "sum", not {function!r:.60}.')
    name = _SPELLINGS.get(function, function)
    if not callable(getattr(sf, name, None)):
        known = filter(str.islower, dir(sf))
        raise ValueError(f"Spark has no function {function!r}. {suggest(function, known)}")
    return getattr(sf, name)(sf.lit(1) if place == "*" else place)


def group(df: DataFrame, columns: Names | None, agg: Aggregates, join: bool) -> DataFrame:
    """Return each group's aggregates under Spark's names. ``join`` adds them to the rows."""
    frame = _table(df)
    keys = _places(df, columns)
    names = df.columns
    if isinstance(agg, Mapping):
        asked = []
        for name, functions in agg.items():
            is_all_rows = name == "*" and name not in names
            for function in _functions(functions):
                place = "*" if is_all_rows else _places(df, name)[0]
                asked.append((function, place))
    else:
        others = [place for place in frame.columns if place not in keys] or ["*"]
        asked = [(function, place) for function in _functions(agg) for place in others]
    if not asked:
        raise ValueError('agg is empty. Name a function, such as "count".')
    grouped = frame.groupBy(*keys).agg(*(_aggregate(*each) for each in asked))
    titles = [_with_names(title, names) for title in grouped.columns]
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
    frame = _table(df)
    keys = _places(df, columns) or frame.columns
    given = np.asarray(ascending)
    if given.dtype.kind not in "bi":
        raise TypeError(f"ascending is True, False or a list of those, not {ascending!r}.")
    ways = list(map(bool, given)) if given.ndim else [bool(given)] * len(keys)
    if len(ways) != len(keys):
        raise ValueError(f"ascending has {len(ways)} entries for {len(keys)} columns.")
    return frame.sort(keys, ascending=ways).toDF(*df.columns)


def distinct(df: DataFrame) -> DataFrame:
    """Return the distinct rows."""
    return _table(df).distinct().toDF(*df.columns)


def describe(df: DataFrame, columns: Names | None) -> pd.DataFrame:
    """Return Spark's summary of the columns named, or of all that hold numbers or text."""
    import pandas as pd

    summary = _table(df).describe(*_places(df, columns))
    names = [df.columns[int(place[1:])] for place in summary.columns[1:]]
    if others := [name for name in map(str, listed(columns)) if name not in names]:
        raise DataError(
            f"describe takes numbers and text, which {others} are not. Cast them first."
        )
    rows = summary.collect()
    return pd.DataFrame(map(tuple, rows), columns=["summary", *names])
