"""Carries rows and predictions as Parquet files, for when tasks cannot reach the workers.

Each call has one shared folder, with a subfolder for each rank. Nothing is renamed or appended to,
because mounts of object stores allow neither. Instead, an empty marker file shows that a Parquet
file is complete.
"""

import contextlib
import io
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from orca._arrow import batches
from orca._arrow.transport.routes import PredictRequest, UnreachableError
from orca._arrow.transport.store import Origin, RowStore
from orca._runtime import files, leftovers
from orca.errors import ClusterError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_OPEN = "open"


@contextlib.contextmanager
def staging_folder(parent: str, workers: int) -> Iterator[str]:
    """Create one call's folder and remove it afterwards, as well as any left by killed drivers."""
    files.remove_leftovers(*files.locate(parent))
    folder = files.join(parent, leftovers.new_name())
    filesystem, path = files.locate(folder)
    try:
        try:
            if files.is_local(filesystem):
                os.makedirs(path, mode=0o700)
                for rank in range(workers):
                    os.mkdir(f"{path}/{rank}")
            filesystem.pipe_file(f"{path}/{_OPEN}", b"")
        except OSError as error:
            raise ClusterError(
                f"Cannot write to staging_dir {parent!r}: {error}. Choose a folder or URL that "
                "the driver, Spark's tasks and the workers can all write to."
            ) from error
        yield folder
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(f"{path}/{_OPEN}")
        files.remove_folder(folder)


def _require_open(folder: str, who: str) -> None:
    filesystem, path = files.locate(folder)
    if not filesystem.exists(f"{path}/{_OPEN}"):
        raise UnreachableError(
            f"{who} cannot see {folder}. staging_dir must be a folder or URL that the driver, "
            "Spark's tasks and the workers all reach, and as the same user."
        )


def _post(filesystem: "AbstractFileSystem", stem: str, batch: pa.RecordBatch) -> None:
    content = io.BytesIO()
    pq.write_table(pa.Table.from_batches([batch]), content, use_dictionary=False)
    filesystem.pipe_file(f"{stem}.parquet", content.getvalue())
    filesystem.pipe_file(f"{stem}.ready", b"")


def _fetch(filesystem: "AbstractFileSystem", stem: str) -> pa.RecordBatch:
    table = pq.ParquetFile(pa.BufferReader(filesystem.cat_file(f"{stem}.parquet"))).read()
    filesystem.rm_file(f"{stem}.ready")
    filesystem.rm_file(f"{stem}.parquet")
    return batches.concatenate(table.to_batches())


class _ParquetStream:
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        self._file = file
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=False)

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)

    def close(self) -> None:
        with self._file:
            self._writer.close()


@dataclass(frozen=True)
class StagedRoute:
    """A Route through Parquet files in one call's staging folder."""

    folder: str
    workers: int

    def check(self, rank: int) -> None:
        """Raise UnreachableError unless the folder can be seen and the call is running."""
        _require_open(self.folder, "A Spark task")

    def stream(self, rank: int, origin: Origin, number: int, schema: pa.Schema) -> _ParquetStream:
        """Open a file that the worker will read if Spark accepts this attempt."""
        self.check(rank)
        filesystem, path = files.locate(self.folder)
        name = f"{path}/{rank}/rows-{origin[0]}-{origin[1]}-{number:06}.parquet"
        return _ParquetStream(filesystem.open(name, "wb"), schema)

    def ask(self, rank: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Write a batch for a worker to predict, and wait for its answer."""
        self.check(rank)
        filesystem, path = files.locate(self.folder)
        name = uuid.uuid4().hex
        answer = f"{path}/{rank}/answer-{name}"
        try:
            _post(filesystem, f"{path}/{rank}/question-{name}", batch)
            pause = 0.005
            while not filesystem.exists(f"{answer}.ready"):
                self.check(rank)
                time.sleep(pause)
                pause = min(pause * 1.5, 0.5)
            return _fetch(filesystem, answer)
        except FileNotFoundError:
            self.check(rank)
            raise


class StagedInbox:
    """An Inbox that reads from one rank's subfolder of the staging folder."""

    def __init__(self, folder: str, rank: int, store: RowStore) -> None:
        _require_open(folder, f"The worker of rank {rank}")
        self.store = store
        self._filesystem, self._path = files.locate(files.join(folder, str(rank)))

    def _names(self) -> list[str]:
        self._filesystem.invalidate_cache()
        try:
            found = self._filesystem.ls(self._path, detail=False)
        except FileNotFoundError:  # An object store has no empty folders.
            return []
        return sorted(name.rpartition("/")[2] for name in found)

    def collect(self, winners: list[Origin]) -> None:
        """Read the files of the attempts that Spark accepted into the store."""
        prefixes = {f"rows-{origin[0]}-{origin[1]}": origin for origin in winners}
        for name in self._names():
            if origin := prefixes.get(name.rpartition("-")[0]):
                with self._filesystem.open(f"{self._path}/{name}", "rb") as file:
                    parquet = pq.ParquetFile(file)
                    for group in range(parquet.num_row_groups):
                        for batch in parquet.read_row_group(group).to_batches():
                            self.store.add(origin, batch)

    def next_request(self, wait: float) -> PredictRequest | None:
        """Return a pending prediction request, or else sleep ``wait`` seconds and return None."""
        for name in self._names():
            if name.startswith("question-") and name.endswith(".ready"):
                key = name.removeprefix("question-").removesuffix(".ready")
                return self._request(key)
        time.sleep(wait)
        return None

    def _request(self, key: str) -> PredictRequest:
        batch = _fetch(self._filesystem, f"{self._path}/question-{key}")
        return PredictRequest(
            batch, lambda a: _post(self._filesystem, f"{self._path}/answer-{key}", a)
        )

    def close(self) -> None:
        """Nothing to do: the driver removes the folder."""
