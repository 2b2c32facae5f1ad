"""An encoder by itself in Spark's tasks: one job with a shuffle fits it, and its rows stay."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.summary import EncoderFitRequest, Findings, Summary, summarise
from orca._arrow.encoding.unseen import Unseen

Batches = Iterable[pa.RecordBatch]
PIECES = "key long, piece binary"
MEMORY = 32 << 20
_PARTS = 16


def _piece(key: int, value: object) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict({"key": [key], "piece": [pickle.dumps(value)]})


def summarised(
    request: EncoderFitRequest, convert: Callable[[Batches], Batches], rows: Batches
) -> Batches:
    """Yield the pieces of a partition, keyed so that all counts of a value meet in one task."""
    for name, found in summarise(request, convert(rows), MEMORY):
        first = zlib.crc32(name.encode()) * _PARTS
        parts = [(0, found)] if isinstance(found, Summary) else counts.split(found, _PARTS)
        yield from (_piece(first + part, (name, each)) for part, each in parts)


def reduced(request: EncoderFitRequest, rows: Batches) -> Iterator[pa.RecordBatch]:
    """Yield what some keys' pieces come to."""
    cells = (cell.as_py() for batch in rows for cell in batch.column(1))
    found = Findings(request).add_all(map(pickle.loads, cells))
    return (_piece(0, each) for each in (*found.summaries.items(), *found.censuses.items()))


def findings(request: EncoderFitRequest, pieces: Iterable[bytes]) -> Findings:
    """Return what all tasks have found together."""
    found = Findings(request)
    for piece in pieces:
        found.add(*pickle.loads(piece))
    return found


def encoded(encoding: Encoding, batch: pa.RecordBatch, unseen: Unseen | None = None) -> pa.Array:
    """Return all that an encoding makes of some rows, as one struct."""
    made = encoding.apply(batch, unseen or Unseen())
    return pa.StructArray.from_arrays(list(map(arrays.from_numpy, made.values())), list(made))
