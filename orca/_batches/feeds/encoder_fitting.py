"""Fits the classes and the encoding to the rows of a ``fit``, before the model is built.

All ranks call these functions together. Only rank 0 gets the result, unless a function says
otherwise.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from orca._arrow import batches
from orca._arrow.encoding import counts, fitting, growth
from orca._arrow.encoding.counts import Counts, Limits
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.labels import LabelSample
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.summary import Counter, EncoderFitRequest, Findings, Summary, summarise
from orca._arrow.encoding.task import Task, require_scalar
from orca._arrow.transport.store import Chunk, RowStore
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective


def classes(
    dataset: Dataset, preparation: Preparation, label: str, group: Collective
) -> Task | None:
    """Return the classification task whose classes are the values of a label column."""

    def pieces() -> Iterator[tuple[str, Counts]]:
        counter = Counter(dataset.working_memory)
        for batch in dataset.read():
            require_scalar(label, (column := preparation.filled(batch).column(label)).type)
            yield from counter.add(label, column)
        yield from counter.rest()

    request = EncoderFitRequest(Encoding({}, Limits(1, 1)), [label])
    findings = _combined(request, pieces(), dataset.working_memory, group)
    return None if group.rank else Task.counted(label, findings.all_value_stats[label])


def encoding(
    dataset: Dataset,
    preparation: Preparation,
    request: EncoderFitRequest,
    names: list[str],
    group: Collective,
) -> Encoding | None:
    """Return the encoding fitted to the columns ``names``."""
    wanted = set(names)
    memory = dataset.working_memory

    def rows() -> Iterator[pa.RecordBatch]:
        for batch in map(preparation.filled, dataset.read()):
            yield batch.select([i for i, name in enumerate(batch.schema.names) if name in wanted])

    findings = _combined(request, summarise(request, rows(), memory), memory, group)
    return None if group.rank else fitting.fitted(findings)


def later_encoding(
    dataset: Dataset, preparation: Preparation, fitted: Encoding, group: Collective
) -> growth.Growth | None:
    """Return what the rows of a later fit add to a fitted encoding."""
    request = growth.request_for(fitted)
    columns = growth.watched_columns(fitted)
    memory = dataset.working_memory

    def rows() -> Iterator[pa.RecordBatch]:
        for batch in map(preparation.filled, dataset.read()):
            checked = [growth.checked(column, batch.column(column.name)) for column in columns]
            yield pa.record_batch(checked, [column.name for column in columns])

    findings = _combined(request, summarise(request, rows(), memory), memory, group)
    return None if group.rank else growth.grown(fitted, findings)


def labels(dataset: Dataset, names: list[str], group: Collective) -> tuple[LabelSample, ...]:
    """Return, on all ranks, the scale and some values of these label columns."""
    request = EncoderFitRequest(Encoding({}, Limits(1, 1)), names)
    memory = dataset.working_memory
    rows = (batch.select(list(dict.fromkeys(names))) for batch in dataset.read())
    findings = _combined(request, summarise(request, rows, memory), memory, group)
    return group.broadcast(() if group.rank else fitting.label_samples(findings))


def _combined(
    request: EncoderFitRequest,
    pieces: Iterable[tuple[str, Summary | Counts]],
    memory: int,
    group: Collective,
) -> Findings:
    """Merge all ranks' summaries and counts on rank 0, in parts that fit within ``memory``."""
    findings = Findings(request)
    summaries = {}
    counted: dict[str, list[Chunk]] = collections.defaultdict(list)
    with contextlib.closing(RowStore(memory)) as store:
        for name, piece in pieces:
            if isinstance(piece, Summary):
                summaries[name] = piece
            else:
                counted[name].append(store.keep(piece))
        sizes = collections.Counter(dict.fromkeys(summaries, 1))
        sizes.update({name: sum(each.size for each in own) for name, own in counted.items()})
        for name, size in group.combine(
            sizes, lambda all_: sum(all_, collections.Counter())
        ).items():
            findings.add_all(
                (name, each) for each in group.gather(summaries.pop(name, None)) if each
            )
            for part in _in_parts(counted.pop(name, []), -(-size // memory), store):
                own = [counts.merge(name, [each.read() for each in part])] if part else []
                sent = group.gather([batches.to_bytes(each).to_pybytes() for each in own])
                findings.add_all((name, batches.from_bytes(each)) for rank in sent for each in rank)
                for each in part:
                    each.free()
    return findings


def _in_parts(chunks: list[Chunk], count: int, store: RowStore) -> list[list[Chunk]]:
    if count == 1:
        return [chunks]
    parts: list[list[Chunk]] = [[] for _ in range(count)]
    for chunk in chunks:
        for number, part in counts.split(chunk.read(), count):
            parts[number].append(store.keep(part))
        chunk.free()
    return parts
