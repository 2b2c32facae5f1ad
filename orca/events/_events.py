"""The public ``Events``: checks the arguments, and hands the work to Spark or to Arrow."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pandas.api.types import is_list_like

from orca._arrow import shards
from orca._batches.feeds import overlap, times
from orca._runtime.arguments import check_count
from orca._runtime.log import warn
from orca.errors import DataError
from orca.events import _columns, _local, _ticks
from orca.events._chunks import SortedEvents
from orca.events._local_chunks import LocalChunks

_AGGREGATES = ("sum", "mean", "min", "max")
_FEW_CUTOFFS = 3


class Events:
    """A long table with a row for each event: whose it is, when it happened, and any other columns.

    Spark does the work for a DataFrame, and the results are DataFrames. For a local table they are
    pandas frames. The rows need not be sorted. Events of one entity at one time are ordered by
    their other columns, from left to right and with nulls first.

    Spark Connect works too. Local tables may hold their times as ISO text. Timestamps with and
    without a zone do not mix, and a time cannot be a pandas ``Period`` or a month as text: give its
    last moment, ``.dt.end_time``. Ids are compared exactly. A history adds the field ``age``, so
    its events may have no such column.

    A pandas category of numbers becomes plain numbers, with a warning. To encode them as a
    category, give the history the kind ``Sequence(columns={"shop": Categorical()})``.

    Args:
        data: A Spark DataFrame, XShards, a pandas frame, an Arrow table, a dict of arrays or a
            list of dicts.
        entity: The column, or the columns, that say whose event it is.
        time: The column of dates, timestamps or numbers that says when it happened.

    Raises:
        DataError: If a column is unknown, or an entity or a time is null. Spark reads those
            columns once to find out.

    Examples:
        >>> import pandas as pd
        >>> from orca.events import Events
        >>> visits = pd.DataFrame({"user": ["a", "a", "b"], "day": [1, 4, 2], "spend": [5, 7, 9]})
        >>> events = Events(visits, "user", "day")
        >>> rows = pd.DataFrame({"user": ["a", "b"], "today": [5, 2]})
        >>> events.join_history(rows, "today")["history"].tolist()
        [[{'spend': 5, 'age': 4.0}, {'spend': 7, 'age': 1.0}], []]
    """

    def __init__(self, data: Any, entity: str | Sequence[str], time: str) -> None:
        if isinstance(entity, str) or not isinstance(entity, Sequence):
            entity = [entity]
        entity = list(entity)
        check_names("entity", *entity)
        check_names("time", time)
        if not entity or len({*entity, time}) <= len(entity):
            raise ValueError(
                f"entity and time must name different columns, at least one each, not {entity} "
                f"and {time!r}."
            )
        data = _as_table("data", data)
        layout = _columns.Layout.of(_names(data), entity, time)
        self._table: Any
        if shards.is_dataframe(data):
            from orca.events._spark import SparkEvents

            self._table = SparkEvents.checked(data, layout)
        else:
            self._table = _local.LocalEvents.checked(data, layout)

    @property
    def data(self) -> Any:
        """The events, as a Spark DataFrame or a pandas frame."""
        return self._table.data

    @property
    def entity(self) -> list[str]:
        """The names of the entity's columns."""
        return list(self._table.layout.entity_names)

    @property
    def time(self) -> str:
        """The name of the time column."""
        return str(self._table.layout.time_name)

    def __repr__(self) -> str:
        return f"Events(entity={self.entity}, time={self.time!r})"

    def join_history(
        self, rows: Any, as_of: str, *, length: int = 256, name: str = "history"
    ) -> Any:
        """Add to each row its entity's last events that are strictly before the row's time.

        The work is a sort of the events, plus ``length`` events for each row. Spark joins a row
        with at most ``2 * length`` events. One task sorts each entity, and spills to disk if it
        must.

        An ``age`` in days counts days of 24 hours. In pandas the new column has an Arrow dtype, and
        each cell reads as a list of dicts. After ``to_parquet``, read it with
        ``read_parquet(path, dtype_backend="pyarrow")``.

        Args:
            rows: A table with the entity's columns. It is in Spark if the events are, else local.
            as_of: The column of ``rows`` with each row's time. A date stands for its midnight.
                An event with a date shows only once that day has ended.
            length: The most events that a row gets.
            name: The name of the new column.

        Returns:
            ``rows`` with one more column: an array of structs, oldest first. Each has the event's
            columns but the entity and the time, and its ``age`` at ``as_of``, in days or in a
            numeric time's units. A pandas frame keeps its order and its index.

        Examples:
            >>> from orca.events import Events
            >>> events = Events({"user": [7, 7, 7], "day": [1, 2, 3]}, "user", "day")
            >>> rows = events.join_history({"user": [7], "today": [3]}, "today", length=1)
            >>> rows["history"].tolist()
            [[{'age': 1.0}]]
        """
        check_names("as_of", as_of)
        check_names("name", name)
        self._check_history(length)
        rows = _as_table("rows", rows)
        _check_in_one_place(self.data, rows, "rows")
        names = _names(rows)
        ids = [_columns.place_of(each, names, "rows") for each in self.entity]
        moment = _columns.place_of(as_of, names, "rows")
        _columns.check_free(name, names, "rows", "Drop it, or pass another name.")
        return self._table.join_history(rows, ids, moment, int(length), name)

    def examples(
        self,
        every: Any,
        horizon: Any,
        *,
        label: str | tuple[str, str] = "any",
        active: Any = None,
        length: int = 256,
    ) -> Any:
        """Make training rows from the events alone, for each entity at regular cut-offs.

        An entity has a row at each cut-off after its first event. A cut-off is left out if its
        horizon ends after the table's last event.

        For that, a date or an integer counts as a whole period. New events never move the cut-offs,
        and floats count as written, so three steps of ``0.1`` are ``0.3``. A ``horizon`` or
        ``active`` of whole days follows the clock changes of the column's zone, which in Spark is
        the session's.

        Args:
            every: The time between cut-offs: a timedelta, text such as ``"7D"``, or a number for a
                numeric time. Cut-offs are its multiples from 0, or from Monday, 5 January 1970.
                With whole days they are midnights in the column's zone.
            horizon: The label comes from the events in ``[cutoff, cutoff + horizon)``. If it is
                longer than ``every``, a cut in time needs it as its ``gap``.
            label: ``"any"`` gives 1 if there is such an event and else 0, and ``"count"`` their
                number. A pair such as ``("sum", "spend")`` gives the ``"sum"``, ``"mean"``,
                ``"min"`` or ``"max"`` of a column as a float. Without a value, the sum is 0 and
                the others are null.
            active: Keep only the entities with an event in ``[cutoff - active, cutoff)``.
            length: The most events in a history.

        Returns:
            The entity's columns, ``cutoff``, ``history`` as from ``join_history``, and ``label``.

        Examples:
            >>> from orca.events import Events
            >>> events = Events({"user": [7, 7, 7], "day": [3, 12, 35]}, "user", "day")
            >>> events.examples(every=10, horizon=10)[["user", "cutoff", "label"]]
               user  cutoff  label
            0     7      10      1
            1     7      20      0
        """
        self._check_history(length)
        for added in (_columns.CUTOFF, _columns.HISTORY, _columns.LABEL):
            _columns.check_free(added, self.entity, "events", "Rename that column.")
        how, column = self._label(label)
        span = self._table.span()
        if span is None:
            raise DataError("There are no events to make examples from. Pass a table with rows.")
        schedule = _ticks.Schedule.of(self._table.axis, every, horizon, active)
        first, nearly_last, last = span
        grid = schedule.grid(first, last)
        if (grid.cutoffs > nearly_last).sum() > max(len(grid.cutoffs) / 2, _FEW_CUTOFFS):
            warn(
                "Most cut-offs lie after 99% of the events, so nearly all their labels say that "
                f"nothing happened. Look for stray late times in {self.time!r}, and drop those."
            )
        examples = self._table.examples(schedule, grid, how, column, int(length))
        if schedule.horizon <= schedule.every:
            return examples
        return overlap.noted(examples, _columns.CUTOFF, times.as_length("horizon", horizon))

    def split(self, at: Any = None) -> tuple["Events", "Events"]:
        """Return the earlier and the later events.

        Args:
            at: The time from which events are later: a date, a time, ISO text or a number. Without
                a zone, it is read in the column's. By default each entity's last event is the
                later one, even if that is its only event.

        Examples:
            >>> from orca.events import Events
            >>> events = Events({"user": [7, 7, 8], "day": [1, 5, 2]}, "user", "day")
            >>> earlier, later = events.split()
            >>> later.data["day"].tolist()
            [5, 2]
        """
        if at is None:
            return self._parts(self._table.split_last())
        return split_at_tick(self, _ticks.first_tick_from(self._table.axis, at))

    def _parts(self, tables: tuple[Any, Any]) -> tuple["Events", "Events"]:
        earlier = copy.copy(self)
        later = copy.copy(self)
        earlier._table, later._table = tables  # noqa: SLF001
        return earlier, later

    def _check_history(self, length: int) -> None:
        check_count("length", length)
        held = self._table.layout.value_names
        _columns.check_free(_columns.AGE, held, "events", "Rename that column, or drop it.")

    def _label(self, label: Any) -> tuple[str, int | None]:
        """Return how the label is computed, and the position of its column if it has one."""
        if isinstance(label, str) and label in ("any", "count"):
            return label, None
        if isinstance(label, tuple | list) and len(label) == 2 and label[0] in _AGGREGATES:
            check_names("label", label[1])
            return label[0], _columns.place_of(label[1], self._table.layout.names, "events")
        raise ValueError(
            f'label must be "any", "count", or a pair such as ("sum", "spend") that begins with '
            f"one of {', '.join(map(repr, _AGGREGATES))}, not {label!r}."
        )


def as_events(events: Any, found: Mapping[str, Any] | None) -> Events:
    """Return ``Events`` as they are, and a table with the entity and the time that a fit found."""
    if isinstance(events, Events):
        return events
    if found is None:
        raise TypeError(
            "Only fit learns the entity and the time, so pass Events(data, entity, time)."
        )
    return Events(events, found["entity"], found["time"])


def sort_events(
    events: Events, names: list[str], later: Events | None = None, in_later: Sequence[str] = ()
) -> SortedEvents:
    """Return the events with the named columns, to be read in chunks.

    Each entity's events are followed by its ``later`` ones, which need the columns ``in_later``.
    """
    table = _table_with(events, names, "events")
    other = None
    if later is not None:
        other = _table_with(later, in_later, "later rows")
        if later.entity != events.entity:
            raise DataError(
                f"The entity is {events.entity} in the events, but {later.entity} in the later "
                "rows. Give both the same."
            )
        _check_in_one_place(events.data, later.data, "the later rows")
    if shards.is_dataframe(events.data):
        from orca.events._spark_chunks import SparkChunks

        return SparkChunks(table, names, other)
    return LocalChunks(table, names, other)


def split_at_tick(events: Events, tick: _ticks.Tick) -> tuple[Events, Events]:
    """Return the events before a tick, and the others."""
    return events._parts(events._table.split_at(tick))  # noqa: SLF001


def _table_with(events: Events, names: Sequence[str], called: str) -> Any:
    if not isinstance(events, Events):
        raise TypeError(
            f"The {called} must be Events(data, entity, time), not a {type(events).__name__}."
        )
    table = events._table  # noqa: SLF001
    for name in names:
        _columns.place_of(name, table.layout.names, called)
    return table


def _check_in_one_place(events: Any, other: Any, called: str) -> None:
    if shards.is_dataframe(other) != shards.is_dataframe(events):
        local = "the events" if shards.is_dataframe(other) else called
        raise TypeError(
            f"{called} and the events must both be in Spark, or both be local. Pass "
            f"{local} through spark.createDataFrame(), or the other through toPandas()."
        )


def check_names(argument: str, *names: object) -> None:
    """Raise unless an argument's values are names of columns."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes the name of a column, not {name!r}.")


def _names(table: Any) -> list[str]:
    return list(map(str, table.columns))


def _as_table(argument: str, data: Any) -> Any:
    """Return the user's data as a Spark DataFrame or a pandas frame."""
    if shards.is_dataframe(data):
        return data
    if shards.is_on_spark(data) and data.ndim == 2:
        return data.to_spark()
    if isinstance(data, list | tuple) and not data:
        raise DataError(
            f"{argument} is an empty list. To ask for an entity without events, give it one event "
            "whose item or target is None."
        )
    if isinstance(data, Mapping) and data and not any(map(is_list_like, data.values())):
        data = [data]  # One event, as a request may have it.
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    if shards.is_frame(data) or isinstance(data, Mapping | pa.Table | pa.RecordBatch):
        return _local.to_frame(data)

    # A serving host has returned by now. It lacks what these modules import.
    from orca.data._cache import WorkerCache
    from orca.data._local import LocalXShards
    from orca.data._xshards import XShards

    if isinstance(data, WorkerCache):
        return _as_table(argument, data.data)
    if isinstance(data, LocalXShards):
        return data.concat_to_pdf()
    if isinstance(data, XShards):
        return data.to_spark_df()
    raise TypeError(
        f"{argument} must be a Spark DataFrame, XShards, a pandas frame, an Arrow table, a dict "
        f"of arrays or a list of one or more dicts, not a {type(data).__name__}. Read it with "
        "Spark, or into one of the others."
    )
