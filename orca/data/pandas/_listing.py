"""Finding the files behind a path, folder, glob, URL or list, and fetching their bytes."""

import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import fsspec
import pyarrow as pa

from orca import _files
from orca._cluster import spark_jobs
from orca._cluster.runtime import RUNTIME
from orca.data._partitions import Plan
from orca.data.pandas import _text
from orca.errors import DataError

Paths = _files.Location | Iterable[_files.Location]


@dataclass(frozen=True)
class File:
    """A file, its path in its file system, and the folder that the user named, if any."""

    location: str
    path: str
    size: int
    root: str | None = None


def locations(path: Paths) -> list[str]:
    """Return the ``path`` argument as a list."""
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not given:
        raise DataError("The list of paths is empty.")
    return [_files.normalise(each) for each in given]


def needs_spark(paths: list[str]) -> bool:
    """Whether only Spark's own file systems can open these URLs, and may."""
    if RUNTIME.pandas_read_backend != "spark":
        return False
    for scheme in {fsspec.core.split_protocol(path)[0] for path in paths} - {None}:
        try:
            if scheme in ("hdfs", "s3a", "abfss"):  # Their credentials are the cluster's.
                return True
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError):
            return True
    return False


def find(paths: list[str]) -> list[File]:
    """Return the files, each folder's in order of name, without hidden and empty ones."""
    files = []
    for location in paths:
        filesystem, path = _files.locate(location)
        exists = filesystem.exists(path)
        matches = [path] if exists else sorted(filesystem.glob(path)) * glob.has_magic(path)
        found = [file for match in matches for file in _inside(filesystem, match, exists)]
        if not found:
            what = "holds no data" if exists else "matches no file"
            raise DataError(f"{location} {what}. Check the path.")
        files += found
    return files


def _inside(filesystem: fsspec.AbstractFileSystem, match: str, named: bool) -> Iterator[File]:
    """A file that the user named is read even if its name marks it as hidden."""
    entries = filesystem.find(match, detail=True) if filesystem.isdir(match) else {match: {}}
    for name, info in sorted(entries.items()):
        parts = name[len(match if named else os.path.dirname(match)) :].split("/")
        if not any(part.startswith((".", "_", "~$")) and "=" not in part for part in parts):
            size = info["size"] if info and not info.get("islink") else filesystem.size(name)
            url = name if _files.is_local(filesystem) else filesystem.unstrip_protocol(name)
            if size != 0:
                yield File(url, name, size or 0, match if name != match else None)


def samples(files: list[File]) -> list[_text.Sample]:
    """Return the start of each file."""
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda file: fetch(file.location, None, _text.SAMPLE_BYTES), files))


def fetch(location: str, span: tuple[int, int] | None, size: int = -1) -> _text.Sample:
    """Return the lines that begin within a span of a file's bytes, or else up to ``size``."""
    filesystem, path = _files.locate(location)
    with filesystem.open(path, "rb") as stream:
        if span is None:
            return _text.read(location, stream, size)
        start, stop = span
        if start:
            stream.seek(start - 1)
            stream.readline()
        content = stream.read(max(stop - stream.tell(), 0))
        if content and not content.endswith(b"\n"):
            content += stream.readline()
        return _text.Sample(content, True, False)


def through_spark(paths: list[str], use: Callable[[str, IO[bytes]], object]) -> Plan:
    """Return ``use(location, stream)`` of each file, as Spark's binaryFile source fetches it."""

    def decode(batches: Iterable[pa.RecordBatch]) -> Iterator[object]:
        for batch in batches:
            for name, content in zip(*batch.columns, strict=True):
                yield use(name.as_py(), io.BytesIO(content.as_py()))

    from pyspark.errors import AnalysisException

    reader = RUNTIME.session().read.format("binaryFile").option("recursiveFileLookup", "true")
    try:
        with spark_jobs.readable_errors():
            frame = reader.load(paths).where("length > 0").select("path", "content")
    except AnalysisException as error:
        raise DataError(f"Cannot read {paths}: {error}") from None
    return Plan(frame, decode)
