"""Writes shards to files for ``predict(output_dir=...)``, and reads the files back as shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orca._arrow import arrays, predictions, shards, vectors
from orca._arrow.selection import Finder
from orca._arrow.transport import output_files
from orca._arrow.transport.output_files import Output, OutputFile
from orca.data import _frames
from orca.data._index import KeptIndex
from orca.errors import DataError


def write(output: Output, scored: Iterable[tuple[Any, pa.Array]]) -> list[OutputFile]:
    """Write shards with their predictions. Each gets its own file, but Arrow batches share one."""
    written: list[OutputFile] = []
    run: list[pa.RecordBatch] = []
    for shard, column in scored:
        if isinstance(shard, pa.RecordBatch):
            run.append(output.beside(shard, column))
        elif len(column):
            rows = output.beside(_kept(output, shard, len(column)), column)
            if shards.is_frame(shard):
                written += _with_index(output, output.write([rows], "frame"), shard)
            else:
                written += output.write([rows], "dict")
    return written + output.write(run)


def _with_index(output: Output, written: list[OutputFile], frame: Any) -> Iterator[OutputFile]:
    """Yield the files that were written for a frame, each with its slice of the index."""
    levels = tuple(map(str, _named_levels(frame))) if output.keep is None else ()
    start = 0
    for part in written:
        index = frame.index[start : start + part.rows]
        yield dataclasses.replace(part, index=KeptIndex.of(index, levels, output.folder))
        start += part.rows


def _named_levels(frame: Any) -> list[Any]:
    return [name for name in frame.index.names if name is not None and name not in frame]


def _kept(output: Output, shard: Any, rows: int) -> pa.RecordBatch:
    """Convert only the kept columns of a shard to Arrow, as the rest may have no Arrow type."""
    if shards.is_frame(shard):
        levels = _named_levels(shard)
        shard = shard.reset_index(levels) if levels else shard
    items = [(str(key), values) for key, values in shard.items()]
    tops = {path[0] for path in output.kept(Finder(items, shards.keys_of)).values()}
    columns = {items[top][0]: _frames.to_column(*items[top]) for top in sorted(tops)}
    for name, column in columns.items():
        if len(column) != rows:
            raise DataError(
                f"A shard has {rows} rows, but its {name!r} has {len(column)}. Pass keep_cols "
                "without it."
            )
    return pa.RecordBatch.from_pydict(columns)


@dataclass(frozen=True)
class File:
    """An output file as a partition with one shard. The file is read on each use."""

    location: str
    form: str
    added: int
    index: KeptIndex | None = None

    def __iter__(self) -> Iterator[Any]:
        table = output_files.read(self.location)
        if not table.num_rows:
            return
        first = table.num_columns - self.added
        kept = table.select(range(first))
        added = list(map(arrays.whole, table.columns[first:]))
        if self.form == "frame":
            shard = self._as_frame(kept, table.num_rows)
        else:
            shard = self._as_dict(kept)
        output = added[0]
        if len(added) > 1:
            output = pa.StructArray.from_arrays(added, predictions.SEVERAL)
        yield predictions.attach(shard, output)

    def _as_frame(self, kept: pa.Table, rows: int) -> Any:
        import pandas

        if kept.num_columns:
            frame = next(_frames.to_pandas(kept.column_names, kept.to_batches()))
        else:
            frame = pandas.DataFrame(index=range(rows))
        return frame if self.index is None else self.index.restore(frame)

    def _as_dict(self, kept: pa.Table) -> dict[str, Any]:
        shard = predictions.batch_to_dict(kept)
        if self.form == "dict":  # Its nested arrays were written as structs.
            for field in kept.schema:
                if pa.types.is_struct(field.type) and not vectors.is_ml(field.type):
                    shard[field.name] = predictions.from_column(arrays.whole(kept[field.name]))
        return shard
