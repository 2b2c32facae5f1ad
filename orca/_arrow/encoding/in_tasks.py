"""Fits and applies a standalone encoder inside Spark's tasks, so that the rows stay in Spark.

Fitting is one job with a shuffle: ``summarised`` maps, ``reduced`` reduces, and ``findings`` merges
the results. An estimator's workers merge the same summaries through their collective instead, as
they hold the rows already.
"""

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
    """Yield a partition's summaries and counts, keyed so that a value's counts meet in one task."""
    for name, found in summarise(request, convert(rows), MEMORY):
        first = zlib.crc32(name.encode()) * _PARTS
        parts = [(0, found)] if isinstance(found, Summary) else counts.split(found, _PARTS)
        yield from (_piece(first + part, (name, each)) for part, each in parts)


def reduced(request: EncoderFitRequest, rows: Batches) -> Iterator[pa.RecordBatch]:
    """Merge the pieces that the shuffle brought to this task, and yield the results."""
    cells = (cell.as_py() for batch in rows for cell in batch.column(1))
    found = Findings(request).add_all(map(pickle.loads, cells))
    return (_piece(0, each) for each in (*found.summaries.items(), *found.all_value_stats.items()))


def findings(request: EncoderFitRequest, pieces: Iterable[bytes]) -> Findings:
    """Merge the results of all tasks."""
    found = Findings(request)
    for piece in pieces:
        found.add(*pickle.loads(piece))
    return found


def encoded(encoding: Encoding, batch: pa.RecordBatch, unseen: Unseen | None = None) -> pa.Array:
    """Encode a batch, and return the results as one struct column."""
    made = encoding.apply(batch, unseen or Unseen())
    return pa.StructArray.from_arrays(list(map(arrays.from_numpy, made.values())), list(made))
