"""The readers. The driver detects each file's format once, and Spark's tasks parse the files."""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, TypeGuard

import pandas as pd
import pyarrow as pa

from orca._runtime.arguments import parse_bytes, suggest
from orca._runtime.cluster import spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca.data import _pieces, _rows
from orca.data._partitions import SparkPartitions, default_partitions
from orca.data._table_formats import Format
from orca.data._xshards import SparkXShards
from orca.data.pandas import _csv, _folders, _hadoop, _json, _listing, _numbers, _parquet, _text
from orca.data.pandas._listing import Paths
from orca.errors import DataError

_NOT_TAKEN = {"chunksize", "iterator", "compression", "storage_options", "filepath_or_buffer"}


def read_csv(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Read CSV files into pandas shards.

    Each file's form is detected from its first 256 KiB:

    - The compression is gzip, bzip2, xz or a zip of one file, whatever the file's name.
    - The encoding is that of a byte-order mark, UTF-16 or UTF-8, or else cp1252 with a warning. For
      other code pages, pass ``encoding``.
    - The separator is a tab, a semicolon, a bar, a comma, or that of Excel's ``sep=`` line.
    - The header may lie below a title. Spaces around names, blank rows, repeats of the header and
      empty last columns are dropped. A row of units below the header is an error.
    - A Markdown code fence is dropped, and so is a last row labelled "Total" that holds the sums of
      those above.
    - Numbers may have decimal commas and grouped thousands. If ``1,234`` is all there is to go by,
      pass ``decimal`` or ``thousands``.
    - A column with codes such as ``007`` or a quoted ``"07"`` stays text, unless you pass
      ``dtype``.
    - Spark's escaped quotes are understood. In its ``part-`` files only an empty cell or ``NaN`` is
      null, and a missing header is an error.

    Other values are as pandas reads them, so dates, units and ``(1.5)`` stay text.

    Args:
        file_path: A file, a folder, a glob, a URL or a list of them. Folders named ``key=value``
            become columns.
        **kwargs: Keywords of ``pandas.read_csv``, which override what is detected. ``chunksize``,
            ``iterator``, ``compression`` and ``storage_options`` are not accepted.

    Returns:
        SparkXShards with a pandas frame for each file, or several for a large file.

    Examples:
        >>> from pathlib import Path
        >>> from orca.data.pandas import read_csv
        >>> _ = Path("prices.csv").write_text("item;price\\ntea;1,5\\n")
        >>> read_csv("prices.csv").concat_to_pdf()
          item  price
        0  tea    1.5
    """
    return _read_text(file_path, _csv.sniff, _checked(pd.read_csv, kwargs))


def read_json(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Read JSON files, with one object on each line or one array of objects, into pandas shards.

    Quoted values stay text, and no column becomes dates unless ``convert_dates`` asks for it.

    Indented objects may also follow one another. The compression and the encoding are detected as
    in ``read_csv``.

    Args:
        file_path: A file, a folder, a glob, a URL or a list of them. Folders named ``key=value``
            become columns.
        **kwargs: Keywords of ``pandas.read_json``, except ``chunksize``, ``compression`` and
            ``storage_options``.

    Returns:
        SparkXShards with a pandas frame for each file, or several for a large file.

    Examples:
        >>> from pathlib import Path
        >>> from orca.data.pandas import read_json
        >>> _ = Path("users.json").write_text('[{"zip": "02139", "age": 30}]')
        >>> read_json("users.json").concat_to_pdf()
             zip  age
        0  02139   30
    """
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
    """A text file, with everything that a task needs to parse it."""

    name: str
    encoding: str
    errors: str
    form: _csv.CsvForm | _json.JsonForm
    compressed: bool
    # The columns that its key=value folders stand for.
    constants: dict[str, pa.Scalar] = field(default_factory=dict)
    # The columns that only other files have.
    absent: list[Any] = field(default_factory=list)

    def parse(self, content: _text.Sample, span: tuple[int, int] | None = None) -> pd.DataFrame:
        text = _text.decode(self.name, content, self.encoding, self.errors)
        if span is not None and isinstance(self.form, _csv.CsvForm):
            if self.form.unescaped(text).count(self.form.options.get("quotechar", '"')) % 2:
                raise DataError(
                    f"{self.name} cannot be cut into parts, as a quoted value may span the cut. "
                    'Set OrcaContext.pandas_read_backend = "pandas" to read it whole.'
                )
        frame = self.form.parse(self.name, text, span is None or span[0] == 0)
        for name in self.absent:
            if name not in frame:
                frame[name] = float("nan")
        for name, value in self.constants.items():
            if name not in frame:
                frame[name] = _repeated(value, len(frame))
        return frame


def _repeated(value: pa.Scalar, rows: int) -> Any:
    return pa.repeat(value, rows).to_pandas().array


def _read_text(path: Paths, sniff: Callable, keywords: dict[str, Any]) -> SparkXShards:
    given = dict(keywords)
    encoding = given.pop("encoding", None)
    errors = given.pop("encoding_errors", "strict")

    def examine(name: str, sample: _text.Sample, in_folders: set[str]) -> _Reading | None:
        used = encoding or _text.find_encoding(name, sample)
        text = _text.decode(name, sample, used, errors)
        if sample.whole and not text.strip():
            return None
        form = sniff(name, text, sample.whole, given)
        if isinstance(form, _csv.CsvForm):
            wanted = given.get("usecols")
            if _are_names(wanted):
                only_in_folders = in_folders - set(form.columns or ())
                form.options["usecols"] = [key for key in wanted if key not in only_in_folders]
                if wanted and not form.options["usecols"]:  # pandas would then find no rows.
                    raise DataError(f"usecols names only folders' keys. Add a column of {name}.")
            form.learn_codes(text)
            if sample.whole:  # A small file's faults then show at once.
                form.parse(name, text, True)
        return _Reading(name, used, errors, form, sample.compressed)

    def examine_all(
        names: list[str], samples: list[_text.Sample], folders: list[_folders.Texts]
    ) -> list[_Reading | None]:
        readings = list(map(examine, names, samples, map(set, folders)))
        if not any(readings):
            raise DataError(f"{path} holds no data. Check the path.")
        _add_folder_columns(readings, folders, given)
        _agree([reading for reading in readings if reading])
        return readings

    paths = _listing.locations(path)
    if _hadoop.is_needed(paths):
        _hadoop.refuse_tables(paths, [])
        samples = dict(_hadoop.each_file(paths, _named_sample).take())
        names = sorted(samples)
        folders = [_hadoop.folder_texts(paths, name) for name in names]
        examined = examine_all(names, [samples[name] for name in names], folders)
        readings = dict(zip(names, examined, strict=True))
        order = _column_order(path, examined, given)

        def parse(name: str, stream: IO[bytes]) -> pd.DataFrame | None:
            reading = readings[name]
            if reading is None:
                return None
            return _in_order(reading.parse(_text.read(name, stream)), order)

        frames = _hadoop.each_file(paths, parse)
        return SparkXShards(frames.map(lambda _, shards: (s for s in shards if s is not None)))
    files = _listing.find(paths, [Format.STREAM])
    names = [file.location for file in files]
    examined = examine_all(names, _listing.samples(files), [file.folders for file in files])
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


def _named_sample(name: str, stream: IO[bytes]) -> tuple[str, _text.Sample]:
    return name, _text.read(name, stream, _text.SAMPLE_BYTES)


def _is_wanted(key: str, usecols: Any) -> bool:
    if usecols is None:
        return True
    return bool(usecols(key)) if callable(usecols) else key in usecols


def _are_names(usecols: Any) -> TypeGuard[Collection[str]]:
    return isinstance(usecols, list | tuple | set) and all(isinstance(key, str) for key in usecols)


def _add_folder_columns(
    readings: list[_Reading | None], folders: list[_folders.Texts], given: dict[str, Any]
) -> None:
    """Give each file the columns of its key=value folders, as far as ``usecols`` asks for them."""
    dtype = given.get("dtype")
    wanted = given.get("usecols")
    types = {}
    for key in set().union(*folders):
        asked = dtype.get(key) if isinstance(dtype, Mapping) else dtype
        if asked is not None and not isinstance(asked, bool):
            is_number = pd.api.types.is_numeric_dtype(asked)
            types[key] = pa.array(pd.Series([], dtype=asked)).type if is_number else pa.string()
    for key, values in _folders.columns(folders, types).items():
        if _is_wanted(key, wanted):
            for reading, value in zip(readings, values, strict=True):
                if reading is not None:
                    reading.constants[key] = value


def _agree(readings: list[_Reading]) -> None:
    """Give all files the same columns of codes, and the JSON keys that only some of them have."""
    codes = set()
    keys: dict[Any, None] = {}
    for reading in readings:
        if isinstance(reading.form, _csv.CsvForm):
            codes |= reading.form.codes
        elif reading.form.omits_nulls:
            keys.update(dict.fromkeys(reading.form.columns or ()))
    for reading in readings:
        if isinstance(reading.form, _csv.CsvForm):
            reading.form.codes = codes
        elif reading.form.omits_nulls:
            reading.form.columns = list(keys)
            reading.absent = list(keys)


def _piece_bytes() -> int | None:
    """Return the size above which a file becomes several shards, or None if none does."""
    if RUNTIME.pandas_read_backend != "spark":
        return None
    setting = "spark.sql.files.maxPartitionBytes"
    return parse_bytes(setting, spark_session.setting(RUNTIME.session(), setting, "128m"))


def _spans(file: _listing.File, reading: _Reading) -> list[tuple[int, int] | None]:
    """Return the byte ranges to read a file in, or ``[None]`` if it must be read whole."""
    size = _piece_bytes()
    wide = "\n".encode(reading.encoding).removeprefix(b"\xef\xbb\xbf") != b"\n"
    whole = wide or reading.compressed or not reading.form.splittable
    if whole or size is None or file.size <= size:
        return [None]
    if isinstance(reading.form, _csv.CsvForm):
        tail = _listing.fetch(file.location, (max(file.size - 4096, 0), file.size))
        # Only all rows together show whether the last one is a row of totals.
        text = _text.decode(file.location, tail, reading.encoding, "replace")
        if reading.form.may_end_in_total(text):
            return [None]
    size = max(size, _text.SAMPLE_BYTES)  # The first piece then holds the title and the header.
    return [(start, start + size) for start in range(0, file.size, size)]


def _spread(pieces: list, read: Callable[..., pd.DataFrame]) -> SparkXShards:
    runs = _rows.runs(pieces, max(8 * default_partitions(), 200))
    return SparkXShards(SparkPartitions.of(runs)).transform_shard(read)


def _column_order(path: Paths, readings: list[_Reading | None], given: dict[str, Any]) -> list[Any]:
    wanted = given.get("usecols")
    named = _are_names(wanted)
    by_file = {
        each.name: list(dict.fromkeys([*each.form.columns, *each.constants]))
        for each in readings
        if each and each.form.columns
    }
    by_place = wanted is not None and not named and not callable(wanted)
    if by_place or type(given.get("index_col")) is int:
        if len({tuple(columns) for columns in by_file.values()}) > 1:
            raise DataError(
                f"The files of {path} differ in their columns or their order, so a position means "
                "different columns. Give usecols and index_col as names."
            )
    return _common_columns(by_file, wanted if named else None)


def _common_columns(by_file: dict[str, list[Any]], wanted: Any) -> list[Any]:
    """Return the first file's columns. Raise if the files differ, or lack a ``wanted`` column."""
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
    """Read Parquet files or a Delta table into pandas shards.

    Spark's timestamps come as ``datetime64[us, UTC]``, which holds the years 1 to 9999. Maps come
    as dicts, Spark ML's vectors as vectors, and an index that pandas stored as the index. Files in
    Spark's legacy calendar are read rightly, but their timestamps before 1900 only if they were
    written in UTC.

    A Delta table needs the extra ``delta``, which takes a store's credentials from the environment.
    Deletion vectors and renamed columns are applied, also through a glob or a partition's folder.

    Use ``spark.read`` for Iceberg and Hudi, and for a Delta table that has column mapping by id or
    an unknown reader feature, or whose URL goes through Spark's own file systems.

    Args:
        file_path: A file, a folder, a glob, a URL or a list of them. Folders named ``key=value``
            become columns. Of a Delta table, only the rows of its latest version are read.
        columns: The columns to read. By default all.
        filters: The rows to keep, as pyarrow takes them: ``[("year", ">=", 2020)]``.

    Returns:
        SparkXShards with a pandas frame for each file, or for each row group of a large file.

    Examples:
        >>> import pandas as pd
        >>> from orca.data.pandas import read_parquet
        >>> pd.DataFrame({"year": [2019, 2021]}).to_parquet("years.parquet")
        >>> read_parquet("years.parquet", filters=[("year", ">=", 2020)]).concat_to_pdf()
           year
        0  2021
    """
    paths = _listing.locations(file_path)
    if _hadoop.is_needed(paths):
        if filters is not None:
            raise ValueError(
                "filters cannot be applied to this URL. Filter a Spark DataFrame instead."
            )
        return _read_parquet_in_spark(paths, columns)
    files = _listing.find(paths, Format)
    whole = _parquet.whole_files(files)
    if columns is None:
        _common_columns({piece.location: piece.columns for piece in whole}, None)
    else:
        by_file = {piece.location: [*piece.schema.names, *piece.constants] for piece in whole}
        _common_columns(by_file, columns)
    scan = _parquet.Scan(whole, columns, filters)
    limit = _piece_bytes()
    pieces = []
    for file, piece in itertools.compress(zip(files, whole, strict=True), scan.possible(whole)):
        if limit and file.size > limit:
            pieces += _pieces.row_groups(piece)
        else:
            pieces.append(piece)
    return _spread(pieces or whole[:1], scan.read)


def _read_parquet_in_spark(paths: list[str], columns: list[str] | None) -> SparkXShards:
    _hadoop.refuse_tables(paths, Format)
    reader = RUNTIME.session().read.option("mergeSchema", "true")
    df = reader.parquet(*paths)
    codes: set[str] = set()
    for url in df.inputFiles():
        texts = _hadoop.folder_texts(paths, url)
        codes.update(key for key, text in texts.items() if _numbers.CODE.fullmatch(text or ""))
    if codes:  # Spark would drop their leading zeros.
        from pyspark.sql.types import StringType, StructField, StructType

        fields = [StructField(f.name, StringType()) if f.name in codes else f for f in df.schema]
        df = reader.schema(StructType(fields)).parquet(*paths)
    shards = SparkXShards.from_spark_df(df)
    if columns is not None:
        return shards.select(columns)
    if any(map(_pieces.STORED_INDEX.fullmatch, df.columns)):
        return shards.transform_shard(_parquet.with_stored_index)
    return shards
