"""Extends a fitted encoding by what the training rows of a later ``fit`` show."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, fitting
from orca._arrow.encoding.counts import Limits, Vocabulary
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds import Sequence, sequence
from orca._arrow.encoding.kinds.base import Codec, FittedColumn, Kind
from orca._arrow.encoding.summary import EncoderFitRequest, Findings
from orca._runtime.log import warn

# New values without an id are reported from this share of a column on.
_NOTABLE_SHARE = 0.02


@dataclass(frozen=True)
class Growth:
    """The two encodings that a later fit may go on with."""

    # For a model that cannot grow: the old ids alone.
    kept: Encoding
    grown: Encoding
    # The vocabularies that a fresh fit of the later rows would give.
    later: dict[str, Vocabulary]

    @property
    def added(self) -> dict[str, int]:
        """The number of new ids in each vocabulary that has any."""
        old = self.kept.all_vocabularies
        new = self.grown.all_vocabularies
        added = {name: new[name].size - old[name].size for name in new}
        return {name: count for name, count in added.items() if count}

    def warn_of_values_without_ids(self, chosen: Encoding, remedy: str) -> None:
        """Warn of frequent values that will train the id for unseen values."""
        for name, later in self.later.items():
            vocabulary = chosen.all_vocabularies[name]
            lacks_id = vocabulary.lenient_ids(name, later.values) == counts.UNSEEN
            share = later.counts[lacks_id].sum() / later.total
            # Values that max_categories left out from the start have always trained that id.
            is_full = len(vocabulary.values) >= _most_values(chosen, name)
            usual_share = vocabulary.rare_share if is_full else 0.0
            if share >= usual_share + _NOTABLE_SHARE:
                example = later.values[int(lacks_id.argmax())].as_py()
                warn(
                    f"In column {name!r}, {share:.0%} of the values are new and frequent, such as "
                    f"{example!r:.60}, but get no id. They train the id for unseen values, so any "
                    f"value that no fit saw will score like them. {remedy}"
                )


def watched_columns(encoding: Encoding) -> list[FittedColumn]:
    """Return the columns that a later fit can learn from.

    A column that had no values at first stays ignored, as the model knows nothing of its type.
    """
    return [each for each in encoding.fitted if each.nulls < each.rows and _can_grow(each)]


def _can_grow(column: FittedColumn) -> bool:
    if column.events is not None:
        return bool(_watched_fields(column))
    return column.owner is not None or type(column.codec).grown is not Codec.grown


def _watched_fields(column: FittedColumn) -> list[FittedColumn]:
    assert column.events is not None
    return [each for each in column.events.fields if each.owner and each.nulls < each.rows]


def checked(column: FittedColumn, array: pa.Array) -> pa.Array:
    """Return a watched column's later values in its fitted type, or its events' watched fields."""
    array = column.checked(array)
    if column.events is None:
        return array
    sizes, events = sequence.fitted_fields(column, array)
    fields = _watched_fields(column)
    values = [each.checked(events.column(each.name)) for each in fields]
    return _histories(column, fields, values, sizes)


def _histories(
    column: FittedColumn, fields: list[FittedColumn], values: list[pa.Array], sizes: np.ndarray
) -> pa.Array:
    names = [sequence.own_name(column.name, each.name) for each in fields]
    events = pa.StructArray.from_arrays(values, names)
    return arrays.lists_of(events, sizes)


class _LaterRequest(EncoderFitRequest):
    def limits(self, name: str) -> Limits:
        """Return wider limits, as some of the commonest values are other spellings of one."""
        usual = super().limits(name)
        return Limits(usual.min_count, 2 * usual.max_categories)


def _most_values(encoding: Encoding, name: str) -> int:
    return encoding.all_columns[name].codec.limits(encoding.limits).max_categories


def request_for(encoding: Encoding) -> EncoderFitRequest:
    """Return the request to summarise later rows, with each column's kind as it was fitted."""
    given = {column.name: _fitted_kind(column) for column in encoding.fitted}
    return _LaterRequest(Encoding(given, encoding.limits), [])


def _fitted_kind(column: FittedColumn) -> Kind:
    if column.events is None:
        return column.kind
    fields = {sequence.own_name(column.name, each.name): each.kind for each in column.events.fields}
    return Sequence(column.events.length, fields)


def grown(encoding: Encoding, findings: Findings) -> Growth:
    """Return what becomes of an encoding, given the findings for ``request_for``."""
    later = {name: each.vocabulary for name, each in findings.all_value_stats.items()}
    later = {name: each for name, each in later.items() if len(each.values)}
    if not encoding.grow:
        return Growth(encoding, encoding, later)
    rows = max(each.rows for each in findings.summaries.values())
    columns = tuple(_grown_column(column, findings, rows) for column in encoding.fitted)
    kept = dataclasses.replace(encoding, codes=columns)
    vocabularies = dict(encoding.all_vocabularies)
    events = {
        name: field.rows
        for summary in findings.summaries.values()
        for name, field in summary.fields.items()
    }
    for name, vocabulary in later.items():
        # Masking takes fewer rows of a value the more it has. Unscaled, the counts of a small
        # table would make new values look rare, and they would take over the id for unseen values.
        scale = max(encoding.all_columns[name].rows / events.get(name, rows), 1.0)
        most = _most_values(encoding, name)
        vocabularies[name] = vocabularies[name].extended(name, vocabulary, most, scale)
    return Growth(kept, kept.with_vocabularies(vocabularies), later)


def _grown_column(old: FittedColumn, findings: Findings, rows: int) -> FittedColumn:
    summary = findings.summaries.get(old.name)
    if summary is None or summary.nulls == summary.rows or old.events is not None:
        return old
    new = fitting.fitted_column(findings.request, old.name, summary, None, rows)
    return old.codec.grown(old, dataclasses.replace(new, only_dates=old.only_dates))


def rows_with_ids(
    sample: pa.RecordBatch, encoding: Encoding, ids: dict[str, np.ndarray], rows: int
) -> pa.RecordBatch:
    """Return raw rows like the sample, whose values have these ids in the named vocabularies.

    The sample and the ids repeat to fill the rows. No id may be ``UNSEEN``, which has no value.
    A history gets one event, whose other fields are null.
    """
    batch = sample.take(np.arange(rows) % sample.num_rows)
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    ones = np.ones(rows, np.int64)
    for place, column in enumerate(encoding.fitted):
        if column.events is not None and ids.keys() & column.events.vocabularies:
            fields = list(column.events.fields)
            values = [_values(encoding, each, ids, rows, place) for each in fields]
            columns[column.name] = _histories(column, fields, values, ones)
        elif column.owner in ids:
            own = _values(encoding, column, ids, rows, place)
            columns[column.name] = arrays.lists_of(own, ones) if column.codec.gives_id_list else own
    return pa.record_batch(list(columns.values()), list(columns))


def _values(
    encoding: Encoding, column: FittedColumn, ids: dict[str, np.ndarray], rows: int, place: int
) -> pa.Array:
    """Return the values that have the ids of a column's vocabulary, or nulls without any."""
    if column.owner is None or column.owner not in ids:
        return pa.nulls(rows, column.type)
    # Columns that share a vocabulary get different values in a row.
    own = np.roll(np.resize(ids[column.owner], rows), place)
    indices = pa.array(own - counts.FIRST, mask=own == counts.NULL)
    return encoding.all_vocabularies[column.owner].values.take(indices)
