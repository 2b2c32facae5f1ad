"""Manages the folder of ``predict(output_dir=...)``.

The folder either gets every row exactly once, or is left as it was.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from orca._arrow import arrays, predictions
from orca._arrow.selection import is_name
from orca._arrow.transport import output_files
from orca._arrow.transport.output_files import DRAFTS, INDEXES, OPEN, Output, OutputFile
from orca._runtime import files
from orca.errors import DataError


def output_for(folder: files.Location | None, keep: Any, classifies: bool) -> Output | None:
    """Validate ``output_dir`` and ``keep_cols``, and return their Output, or None without one."""
    if folder is None:
        if keep is not None:
            raise ValueError("keep_cols says what is written to output_dir, so pass that too.")
        return None
    if keep is not None:
        keep = [keep] if is_name(keep) or not hasattr(keep, "__iter__") else list(keep)
        if not all(map(is_name, keep)):
            raise TypeError(f"keep_cols takes a column's name or a list of them, not {keep!r}.")
        keep = list(dict.fromkeys(map(str, keep)))
    return Output(files.normalise(folder), keep, predictions.names_for(predictions.KEY, classifies))


class OutputFolder:
    """Collects the draft files of all attempts of a ``predict``, and publishes them."""

    def __init__(self, output: Output) -> None:
        self.output = output
        # The draft files of each finished split or partition, by its index.
        self.done: dict[int, list[OutputFile]] = {}
        self._filesystem, self._path = files.locate(output.folder)
        self._published: list[str] = []

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open the folder for draft files. If the block fails, remove all that it wrote."""
        filesystem = self._filesystem
        path = self._path
        existed = filesystem.exists(path)
        # An object store may list the folder's own marker.
        listed = filesystem.ls(path, detail=False) if filesystem.isdir(path) else []
        if any(name != f"{path}/" for name in listed) or filesystem.isfile(path):
            raise FileExistsError(
                f"output_dir {self.output.folder} exists and is not empty. Remove it, or choose "
                "another path."
            )
        try:
            if not filesystem.async_impl:  # An object store has no folders.
                filesystem.makedirs(f"{path}/{DRAFTS}")
            filesystem.pipe_file(f"{path}/{OPEN}", b"")
        except OSError as error:
            raise type(error)(
                f"Cannot write to output_dir {self.output.folder}: {error}"
            ) from error
        try:
            yield
        except BaseException:
            self._drop_drafts()
            files.remove_folder(files.join(self.output.folder, INDEXES))
            for name in self._published:
                with contextlib.suppress(OSError):
                    filesystem.rm_file(f"{path}/{name}")
            if not existed and not filesystem.async_impl:
                with contextlib.suppress(OSError):
                    filesystem.rmdir(path)
            raise

    def _drop_drafts(self) -> None:
        with contextlib.suppress(OSError):
            self._filesystem.rm_file(f"{self._path}/{OPEN}")
        files.remove_folder(files.join(self.output.folder, DRAFTS))

    def publish(self, empty: pa.Schema | None = None) -> list[tuple[str, OutputFile]]:
        """Cast the drafts to one schema, rename them, and return each with its final location.

        If there are no rows, one empty file is written. It has the columns of ``empty``, or else
        only the prediction columns.
        """
        drafts = [part for place in sorted(self.done) for part in self.done[place]]
        if not drafts:
            bare = pa.schema(dict.fromkeys(self.output.added, pa.float32()))
            drafts = [self.output.draft(empty or bare, [], "table")]
        # Keyed by their bytes, as an older pyarrow cannot hash a schema that has metadata.
        forms = {(part.schema.serialize().to_pybytes(), part.blank): part for part in drafts}
        schema = self._common([(part.schema, part.blank) for part in forms.values()])
        drafts = [part if part.schema == schema else self._cast(part, schema) for part in drafts]
        digits = max(5, len(str(len(drafts))))  # So that the names sort in the rows' order.
        self._published = names = [f"part-{n:0{digits}}.parquet" for n in range(len(drafts))]
        with ThreadPoolExecutor(16) as pool:  # On an object store, each is a copy.
            list(pool.map(self._move, drafts, names))
        self._drop_drafts()
        self._filesystem.pipe_file(f"{self._path}/_SUCCESS", b"")
        located = (files.join(self.output.folder, name) for name in names)
        return list(zip(located, drafts, strict=True))

    def _move(self, part: OutputFile, name: str) -> None:
        # On an object store, mv would read brackets in a path as a glob pattern.
        move = self._filesystem.cp_file if self._filesystem.async_impl else self._filesystem.mv
        move(f"{self._path}/{part.name}", f"{self._path}/{name}")

    def _common(self, schemas: list[tuple[pa.Schema, frozenset[str]]]) -> pa.Schema:
        """Return a schema that all drafts can be cast to, or raise if there is none."""
        first = schemas[0][0]
        for schema, _ in schemas:
            if different := set(schema.names) ^ set(first.names):
                raise DataError(
                    f"Only some shards have the columns {sorted(different)}. Add them to all, or "
                    "pass keep_cols without them."
                )
        kinds = {}
        for name in first.names:
            found = [schema.field(name).type for schema, blank in schemas if name not in blank]
            wider = functools.partial(_wider, name)
            kinds[name] = functools.reduce(wider, found or [first.field(name).type])
        if pa.types.is_null(kinds[predictions.KEY]):  # Every row was skipped.
            kinds[predictions.KEY] = pa.float32()
        return pa.schema(kinds, first.metadata)

    def _cast(self, part: OutputFile, schema: pa.Schema) -> OutputFile:
        """Rewrite a draft with the given schema."""
        table = output_files.read(files.join(self.output.folder, part.name))
        columns = []
        for field in schema:
            if field.name in part.blank:
                column = pa.nulls(len(table))
            else:
                column = table[field.name].combine_chunks()
            try:
                columns.append(predictions.cast(column, field.type))
            except pa.ArrowException as error:
                raise _differing(field.name, table[field.name].type, field.type) from error
        whole = self.output.draft(schema, [pa.table(columns, schema=schema)], part.form)
        return dataclasses.replace(part, name=whole.name, schema=schema)


def _wider(name: str, first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return a type that holds both of a column's types, or raise if there is none."""
    if name == predictions.KEY and arrays.leaf_type(first) == arrays.leaf_type(second):
        return first if arrays.is_list(first) else second  # An output of length 1 has no axis.
    try:
        pair = [pa.schema({name: kind}) for kind in (first, second)]
        return pa.unify_schemas(pair, promote_options="permissive").types[0]
    except pa.ArrowException:
        raise _differing(name, first, second) from None


def _differing(name: str, first: pa.DataType, second: pa.DataType) -> DataError:
    return DataError(
        f"Column {name!r} is {first} in some rows and {second} in others, and a folder of Parquet "
        "files has one type for it. Cast it, or pass keep_cols without it."
    )
