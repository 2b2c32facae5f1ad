"""The readers. Each file's form is worked out once, on the driver, and parsed in Spark's tasks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from orca import _files
from orca._arguments import parse_bytes, suggest
from orca._cluster import spark_session
from orca._cluster.runtime import RUNTIME
from orca.data import _rows
from orca.data._partitions import Plan, default_partitions
from orca.data._xshards import SparkXShards
from orca.data.pandas import _csv, _json, _listing, _numbers, _text
from orca.data.pandas._listing import Paths
from orca.errors import DataError

_NOT_TAKEN = {"chunksize", "iterator", "compression", "storage_options", "filepath_or_buffer"}


def read_csv(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Read a CSV file, a folder, a glob, a URL or a list of them into pandas shards.

    The separator, decimal mark, encoding, compression and a title above the header are found
    for each file. Keywords are those of ``pandas.read_csv``, and win over what is found.
    """
    return _read_text(file_path, _csv.sniff, _checked(pd.read_csv, kwargs))


def read_json(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Read JSON, as lines or one array, into pandas shards. It takes pandas' keywords."""
    return _read_text(file_path, _json.sniff, _checked(pd.read_json, kwargs))


def _checked(reader: Callable, keywords: dict[str, Any]) -> dict[str, Any]:
    known = set(inspect.signature(reader).parameters) - _NOT_TAKEN
    for key in keywords:
        if key not in known:
            raise TypeError(
                f"{reader.__name__} does not take {key!r}. {suggest(key, sorted(known))}"
            )
    return {key: value for key, value in keywords.items() if value is not None or key == "header"}


@dataclass
class _Reading:
    """One text file, and all that is known of its form."""

    name: str
    encoding: str
    errors: str
    form: _csv.CsvForm | _json.JsonForm
    compressed: bool

    def parse(self, content: _text.Sample, span: tuple[int, int] | None = None) -> pd.DataFrame:
        text = _text.decode(self.name, content, self.encoding, self.errors)
        if span is not None and isinstance(self.form, _csv.CsvForm):
            if text.count(self.form.options.get("quotechar", '"')) % 2:
                raise DataError(
                    f"{self.name} cannot be cut into parts, as a quoted value may span the cut. "
                    'Set OrcaContext.pandas_read_backend = "pandas" to read it whole.'
                )
        return self.form.parse(self.name, text, span is None or span[0] == 0)


def _read_text(path: Paths, sniff: Callable, keywords: dict[str, Any]) -> SparkXShards:
    given = dict(keywords)
    encoding, errors = given.pop("encoding", None), given.pop("encoding_errors", "strict")

    def examine(name: str, sample: _text.Sample) -> _Reading | None:
        used = encoding or _text.find_encoding(name, sample)
        text = _text.decode(name, sample, used, errors)
        if sample.whole and not text.strip():
            return None
        form = sniff(name, text, sample.whole, given)
        if sample.whole and sniff is _csv.sniff:  # A small file's faults then show at once.
            form.parse(name, text, True)
        return _Reading(name, used, errors, form, sample.compressed)

    paths = _listing.locations(path)
    if _listing.needs_spark(paths):
        start = lambda name, stream: (name, _text.read(name, stream, _text.SAMPLE_BYTES))  # noqa: E731
        found = sorted(_listing.through_spark(paths, start).take(), key=lambda each: each[0])
        readings = {name: examine(name, sample) for name, sample in found}
        order = _column_order(path, list(readings.values()), given)

        def parse(name: str, stream: IO[bytes]) -> pd.DataFrame | None:
            reading = readings[name]
            return reading and _in_order(reading.parse(_text.read(name, stream)), order)

        frames = _listing.through_spark(paths, parse)
        return SparkXShards(frames.map(lambda _, shards: (s for s in shards if s is not None)))
    files = _listing.find(paths)
    examined = list(map(examine, (file.location for file in files), _listing.samples(files)))
    order = _column_order(path, examined, given)
    pieces = [
        (reading, span)
        for file, reading in zip(files, examined, strict=True)
        if reading is not None
        for span in _spans(file, reading)
    ]

    def read(piece: tuple[_Reading, tuple[int, int] | None]) -> pd.DataFrame:
        reading, span = piece
        return _in_order(reading.parse(_listing.fetch(reading.name, span), span), order)

    return _spread(pieces, read)


def _piece_bytes() -> int | None:
    """Return the size above which a file becomes several shards, or None if none does."""
    if RUNTIME.pandas_read_backend != "spark":
        return None
    setting = "spark.sql.files.maxPartitionBytes"
    return parse_bytes(setting, spark_session.setting(RUNTIME.session(), setting, "128m"))


def _spans(file: _listing.File, reading: _Reading) -> list[tuple[int, int] | None]:
    size = _piece_bytes()
    wide = "\n".encode(reading.encoding).removeprefix(b"\xef\xbb\xbf") != b"\n"
    whole = wide or reading.compressed or not reading.form.splittable
    if whole or size is None or file.size <= size:
        return [None]
    size = max(size, _text.SAMPLE_BYTES)  # The first piece then holds the title and the header.
    return [(start, start + size) for start in range(0, file.size, size)]


def _spread(pieces: list, read: Callable[..., pd.DataFrame]) -> SparkXShards:
    runs = _rows.runs(pieces, max(8 * default_partitions(), 200))
    return SparkXShards(Plan.of(runs)).transform_shard(read)


def _column_order(path: Paths, readings: list[_Reading | None], given: dict[str, Any]) -> list[Any]:
    if not any(readings):
        raise DataError(f"{path} holds no data. Check the path.")
    wanted = given.get("usecols")
    named = isinstance(wanted, list | tuple | set) and all(isinstance(each, str) for each in wanted)
    by_file = {each.name: each.form.columns for each in readings if each and each.form.columns}
    by_place = wanted is not None and not named and not callable(wanted)
    if by_place or type(given.get("index_col")) is int:
        if len({tuple(columns) for columns in by_file.values()}) > 1:
            raise DataError(
                f"The files of {path} differ in their columns or their order, so a position means "
                "different columns. Give usecols and index_col as names."
            )
    return _common_columns(by_file, wanted if named else None)


def _common_columns(by_file: dict[str, list[Any]], wanted: Any) -> list[Any]:
    """Return the first file's columns, once it is sure that all files have the same."""
    first, order = next(iter(by_file.items()), ("", []))
    for name, columns in by_file.items():
        for column in wanted or ():
            if column not in columns:
                raise DataError(f"{name} has no column {column!r}. {suggest(column, columns)}")
        if not wanted and set(columns) != set(order):
            raise DataError(
                f"{name} and {first} have different columns: only one has "
                f"{sorted(map(str, set(columns) ^ set(order)))}. Read them separately, or name the "
                "columns that they share."
            )
    return order


def _in_order(frame: pd.DataFrame, order: list[Any]) -> pd.DataFrame:
    known = [name for name in order if name in frame]
    columns = known + [name for name in frame if name not in set(known)]
    return frame if columns == list(frame) else frame[columns]


def read_parquet(
    file_path: Paths, columns: list[str] | None = None, filters: Any = None
) -> SparkXShards:
    """Read Parquet files into pandas shards. Folders named ``key=value`` become columns."""
    import pyarrow.dataset
    import pyarrow.parquet

    paths = _listing.locations(file_path)
    if _listing.needs_spark(paths):
        if filters is not None:
            raise ValueError(
                "filters cannot be applied to this URL. Filter a Spark DataFrame instead."
            )
        df = RUNTIME.session().read.option("mergeSchema", "true").parquet(*paths)
        shards = SparkXShards.from_spark_df(df)
        return shards if columns is None else shards.select(columns)
    files = _listing.find(paths)
    filesystem = _files.locate(files[0].location)[0]
    try:
        dataset = pyarrow.dataset.dataset(
            [file.path for file in files],
            filesystem=None if _files.is_local(filesystem) else filesystem,
            format="parquet",
            partitioning="hive" if files[0].root else None,
            partition_base_dir=files[0].root,
        )
        schemas = {each.path: each.physical_schema for each in dataset.get_fragments()}
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file_path} holds a file that is not whole Parquet: {error}") from None
    inside = next(iter(schemas.values())).names
    from_folders = [name for name in dataset.schema.names if name not in inside]
    _common_columns({name: each.names + from_folders for name, each in schemas.items()}, columns)
    used = [pa.schema(f for f in s if not columns or f.name in columns) for s in schemas.values()]
    try:
        schema = pa.unify_schemas([dataset.schema, *used], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files of {file_path} differ in a column's type: {error}") from None
    condition = pyarrow.parquet.filters_to_expression(filters) if filters is not None else None
    limit = _piece_bytes()
    pieces: list[pyarrow.dataset.Fragment] = []
    for file, fragment in zip(files, dataset.get_fragments(), strict=True):
        pieces += fragment.split_by_row_group() if limit and file.size > limit else [fragment]

    def read(fragment: pyarrow.dataset.Fragment) -> pd.DataFrame:
        table = fragment.to_table(schema=schema, columns=columns, filter=condition)
        frame = table.to_pandas()
        for name in _numbers.maybe_rounded(frame):
            if pa.types.is_integer(table.schema.field(str(name)).type):
                frame[name] = pd.array(table[str(name)].to_pylist())
        return frame

    return _spread(pieces, read)
