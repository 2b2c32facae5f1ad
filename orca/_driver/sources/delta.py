"""The source for a ``deltalake.DeltaTable``."""

import functools
from collections.abc import Iterable, Iterator

import pyarrow as pa

from orca._arrow.selection import select
from orca._driver.sources.sources import SPLITS_PER_WORKER, Reader, Splits, TableSource
from orca._workers.backends.group import Group
from orca.data import _delta, _pieces
from orca.data._pieces import Piece


class DeltaSource(TableSource):
    """Reads the version that the table object has loaded when the call begins."""

    schema: pa.Schema

    def _check(self) -> None:
        table, files = _delta.loaded(self.data)
        self.schema = table.schema
        self.data_versions = ((table.location, table.version),)
        self._find_columns(self.schema)
        self._files = [Piece.of_delta(table.location_of(file), table, file) for file in files]

    def _reader(self, others: list[str] | None) -> Reader:
        fields = [self.schema[place] for place in self._columns_to_read(self.schema, others)]
        return functools.partial(_pieces.read_batches, pa.schema(fields))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        read = self._reader(None)
        return (batch for file in self._files for batch in read(file))

    def selected(self) -> Iterable[pa.RecordBatch]:
        """Read only the selected columns in this process, batch by batch."""
        read = self._reader([])
        return (select(batch, self.selection) for file in self._files for batch in read(file))

    def splits(self, group: Group, others: list[str] | None) -> Splits:
        """Return the files as splits, or their row groups if there are few files."""
        pieces = self._files
        if group.size > 1 and len(pieces) < SPLITS_PER_WORKER * group.size:
            pieces = [piece for file in pieces for piece in _pieces.row_groups(file)]
        return pieces, self._reader(others)
