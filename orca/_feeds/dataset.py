"""From rows as they arrived to rows ready for training: checked, counted and evened out."""

import zlib
from collections.abc import Iterator

import pyarrow as pa

from orca._columnar import batches
from orca._columnar.digest import Digest
from orca._columnar.survey import Survey
from orca._distributed.collective import Collective
from orca._distributed.replica import TrainingReplica
from orca._feeds import sharding
from orca._feeds.feed import Feed, no_rows
from orca._feeds.stored import LoadedShards, StoredFeed
from orca._inputs.converter import Converter
from orca._protocol import Emit, Intake, Notice
from orca._transport.store import Chunk, RowStore


def take_in(
    replica: TrainingReplica, store: RowStore, chunks: list[Chunk], intake: Intake, emit: Emit
) -> Feed:
    """Return the feed for this rank's chunks. All ranks raise alike for bad data."""
    collective = replica.collective
    own, digest = Survey(intake.selection, replica.settings.handle_invalid), Digest()
    admitted = []
    for chunk in chunks:
        batch, mask = own.admit(chunk.read())
        if mask is not None:
            chunk.free()
        if batch.num_rows:
            admitted.append(chunk if mask is None else store.keep(batch))
            if intake.role == "train":
                digest.update(batch)
    survey, held, fingerprint = collective.combine((own, digest.value()), _merge)
    survey.check()
    if not survey.rows:
        skipped = f"All {survey.skipped:,} hold a null or NaN and were skipped."
        raise no_rows(skipped) if survey.skipped else no_rows()
    if survey.skipped and collective.rank == 0:
        total = survey.skipped + survey.rows
        emit(Notice(f"Skipped {survey.skipped:,} of {total:,} rows that hold a null or NaN."))
    converter = Converter(replica, intake.selection, survey, intake.batch_size, labelled=True)
    wanted = sharding.shares(survey.rows, collective.size, intake.batch_size)
    _even_out(collective, store, admitted, sharding.transfers(held, wanted))
    spare = None
    if not min(wanted):
        sample = batches.to_bytes(admitted[0].read()[:2]) if collective.rank == 0 else None
        lent = collective.broadcast(sample and sample.to_pybytes())
        spare = batches.from_bytes(lent)
    kind = LoadedShards if set(intake.loader_options) - {"drop_last"} else StoredFeed
    return kind(replica, converter, store, admitted, wanted, spare, intake, fingerprint)


def _merge(parts: list[tuple[Survey, int]]) -> tuple[Survey, list[int], int]:
    held = [survey.rows for survey, _ in parts]
    for survey, _ in parts[1:]:
        parts[0][0].merge(survey)
    return parts[0][0], held, zlib.crc32(repr([digest for _, digest in parts]).encode())


def _even_out(
    collective: Collective, store: RowStore, chunks: list[Chunk], moves: list[tuple[int, int, int]]
) -> None:
    for sender, receiver, rows in moves:
        if sender == collective.rank:
            for batch in _take_tail(store, chunks, rows):
                collective.send(batches.to_bytes(batch), receiver)
        elif receiver == collective.rank:
            while rows:
                chunks.append(store.keep(batches.from_bytes(collective.receive(sender))))
                rows -= chunks[-1].rows


def _take_tail(store: RowStore, chunks: list[Chunk], rows: int) -> Iterator[pa.RecordBatch]:
    """Remove the last ``rows`` rows from the chunks, and yield them in order."""
    tail: list[Chunk] = []
    while rows > 0:
        tail.append(chunks.pop())
        rows -= tail[-1].rows
    for chunk in reversed(tail):
        batch = chunk.read()
        chunk.free()
        if rows < 0:
            chunks.append(store.keep(batch[:-rows]))
            batch, rows = batch[-rows:], 0
        yield batch
