"""Cutting, joining and serialising Arrow record batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca.errors import DataError

MAX_ROW_BYTES = 1 << 30
_PIECE_BYTES = 4 << 20
# Each column of a piece has a fixed cost, so a wide table gets larger pieces.
_COLUMN_BYTES = 16 << 10


def to_bytes(batch: pa.RecordBatch) -> pa.Buffer:
    """Return a batch, with its schema, as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    write(batch, sink)
    return sink.getvalue()


def write(batch: pa.RecordBatch, sink: pa.NativeFile) -> None:
    """Write a batch, with its schema, as an Arrow IPC stream."""
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)


def from_bytes(content: object) -> pa.RecordBatch:
    """Read what ``to_bytes`` wrote, without copying."""
    return pa.ipc.open_stream(content).read_next_batch()


def collected(frame: Any) -> pa.Table | None:
    """Return a DataFrame's ``toArrow()``, or None before Spark 4 and for rows that it refuses."""
    if not hasattr(type(frame), "toArrow"):
        return None
    try:
        return frame.toArrow()
    except pa.ArrowInvalid:  # As for a null ML vector, whose field "type" may not be null.
        return None


def concatenate(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Join batches of one schema."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.columns for batch in batches), strict=True)
    joined = [pa.concat_arrays(list(pieces)) for pieces in columns]
    return pa.RecordBatch.from_arrays(joined, schema=batches[0].schema)


def _piece_bytes(batch: pa.RecordBatch) -> int:
    return max(_PIECE_BYTES, _COLUMN_BYTES * batch.num_columns)


def split(batch: pa.RecordBatch, multiple: int = 1) -> Iterator[pa.RecordBatch]:
    """Cut a large batch into pieces of a few megabytes, at a ``multiple`` of rows."""
    size = batch.nbytes
    if size > MAX_ROW_BYTES * max(batch.num_rows, 1):
        raise DataError(
            f"A row takes {size // batch.num_rows:,} bytes, and the limit is {MAX_ROW_BYTES:,}. "
            "Keep such values in files, and load them by path in preprocess."
        )
    rows = max(1, batch.num_rows * _piece_bytes(batch) // max(size, 1) // multiple) * multiple
    for start in range(0, batch.num_rows, rows):
        yield batch.slice(start, rows)


def even_out(
    batches: Iterable[pa.RecordBatch], rest: list[pa.RecordBatch] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the same rows with large batches split and runs of small ones joined.

    If ``rest`` is given, the last small batches are appended to it and not yielded, so that the
    caller can join them with later rows.
    """
    run: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        for piece in split(batch):
            if run and not piece.schema.equals(run[0].schema, check_metadata=True):
                yield concatenate(run)
                run = []
                size = 0
            run.append(piece)
            size += piece.nbytes
            if size >= _piece_bytes(piece) // 8:
                yield concatenate(run)
                run = []
                size = 0
    if rest is not None:
        rest += run
    elif run:
        yield concatenate(run)


def deal(batch: pa.RecordBatch, parts: int, first: int = 0) -> list[pa.RecordBatch]:
    """Split rows round-robin into ``parts`` batches. Row 0 goes to batch ``first``."""
    if parts == 1:
        return [batch]
    starts = [(index - first) % parts for index in range(parts)]
    columns = [_deal_column(column, starts) for column in batch.columns]
    return [
        pa.RecordBatch.from_arrays(list(share), schema=batch.schema)
        for share in zip(*columns, strict=True)
    ]


def _deal_column(column: pa.Array, starts: list[int]) -> list[pa.Array]:
    kind = column.type
    step = len(starts)
    levels = [column]
    while arrays.is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    plain = pa.types.is_floating(levels[-1].type) or pa.types.is_integer(levels[-1].type)
    if plain and not any(level.null_count for level in levels):
        if len(shapes := arrays.shapes(column)) == 1:
            # Arrow's take goes value by value. NumPy copies whole rows, many times faster.
            rows = arrays.to_dense(column, shapes.pop())
            shares = (arrays.from_numpy(rows[start::step]) for start in starts)
            return [_retyped(share, kind) for share in shares]
    return [column.take(np.arange(start, len(column), step)) for start in starts]


def _retyped(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_list(kind) and pa.types.is_list(array.type):
        values = _retyped(array.values, kind.value_type)
        return pa.ListArray.from_arrays(array.offsets, values, type=kind)
    return array if array.type == kind else array.cast(kind)


def gathered(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Join batches to about ``size`` bytes each, for work that has a fixed cost per column."""
    run: list[pa.RecordBatch] = []
    held = 0
    for batch in batches:
        if run and (held >= size or not batch.schema.equals(run[0].schema, check_metadata=True)):
            yield concatenate(run)
            run = []
            held = 0
        run.append(batch)
        held += batch.nbytes
    if run:
        yield concatenate(run)
