"""Reads the URLs that only Spark's Hadoop file systems can open."""

import fnmatch
import glob
import io
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import fsspec
import pyarrow as pa

from orca._runtime.cluster import spark_jobs
from orca._runtime.cluster.runtime import RUNTIME
from orca.data import _table_formats
from orca.data._partitions import SparkPartitions
from orca.data._table_formats import Format, Table
from orca.data.pandas import _folders
from orca.errors import DataError

# A Hadoop glob of files that every log of a format has.
_LOG_FILES = {
    Format.DELTA: "*.json",
    Format.HUDI: "hoodie.properties",
    Format.ICEBERG: "*.metadata.json",
}


def is_needed(paths: list[str]) -> bool:
    """Whether these URLs need Spark's file systems, and ``pandas_read_backend`` allows them."""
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


def refuse_tables(paths: list[str], formats: Iterable[Format]) -> None:
    """Raise if Spark would read files of a stream, or of one of ``formats``, without their log."""
    with_files = [each for each in formats if each in _LOG_FILES]
    logs = ",".join(f"{each.value}/{_LOG_FILES[each]}" for each in with_files)
    why = "orca cannot read its log through Spark's file systems."
    folders = []
    for path in paths:
        parts = path.rstrip("/").split("/")
        folders.append("/".join([*parts, "*=*"]))
        folders += ["/".join(parts[:end]) for end in range(len(parts), 2, -1)]
    for folder in dict.fromkeys(folders):
        found = _matches(f"{folder}/{{{logs}}}") if logs else None
        tables = list(_table_formats.tables_among(found or [], with_files).values())
        if tables:
            raise tables[0].refusal(why)
        # Spark follows a stream's log when it is given just that folder.
        is_only_path = [path.rstrip("/") for path in paths] == [folder]
        is_followed = is_only_path and not glob.has_magic(folder)
        if not is_followed and _matches(f"{folder}/{Format.STREAM.value}") is not None:
            raise Table(Format.STREAM, folder).refusal(why)


def _matches(pattern: str) -> list[str] | None:
    """Return the files that match a glob, or None if nothing matches.

    The list is empty for a stream's log, whose files Spark does not list.
    """
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    reader = RUNTIME.session().read.format("binaryFile")
    try:
        # Given one path, Spark looks for a stream's log there, and prints a stack trace.
        found = reader.load([pattern, pattern]).inputFiles()
    except (PySparkException, Py4JJavaError):  # Nothing matches, or access ends below here.
        return None
    return [urllib.parse.unquote(url) for url in found]


def _segments(url: str) -> list[str]:
    """Return the parts of a URL's path. Spark adds the default host to a URL without one."""
    return [part for part in url.split(":", 1)[-1].removeprefix("//").split("/")[1:] if part]


def folder_texts(paths: list[str], url: str) -> _folders.Texts:
    """Return the key=value folders between a file that Spark found and the path that led to it."""
    parts = _segments(urllib.parse.unquote(url))
    for path in paths:
        given = _segments(path)
        if len(given) <= len(parts) and all(map(fnmatch.fnmatchcase, parts, given)):
            return _folders.texts_of("/".join(parts[len(given) :]))
    return {}


def each_file(paths: list[str], use: Callable[[str, IO[bytes]], object]) -> SparkPartitions:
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
    return SparkPartitions(frame, decode)
