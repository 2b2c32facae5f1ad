"""Finds the Parquet files behind a Ray Dataset.

They are needed because Ray drops the files' metadata, and ignores a table's transaction log.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow.dataset
import pyarrow.fs

if TYPE_CHECKING:
    import ray.data


def datasets_behind(data: "ray.data.Dataset") -> Iterator[pyarrow.dataset.Dataset]:
    """Yield a pyarrow Dataset for each Parquet read that the Ray Dataset still records."""
    # Ray lists these without their file system, so only local ones can be opened.
    local = [str(path) for path in data.input_files() if os.path.isabs(path)]
    readings = [(pyarrow.fs.LocalFileSystem(), local)]
    # Its newer reader leaves input_files empty, and has no public API for the paths.
    for step in data._logical_plan.dag.post_order_iter():  # noqa: SLF001
        if step.name == "ListFiles":
            readings.append((step.filesystem.unwrap(), step.paths))
    for filesystem, paths in readings:
        if files := list(_parquet_files(filesystem, paths)):
            yield pyarrow.dataset.dataset(files, filesystem=filesystem, format="parquet")


def _parquet_files(filesystem: pyarrow.fs.FileSystem, paths: list[str]) -> Iterator[str]:
    for given in filesystem.get_file_info(paths):
        found = [given]
        if given.type == pyarrow.fs.FileType.Directory:
            found = filesystem.get_file_info(pyarrow.fs.FileSelector(given.path, recursive=True))
        for file in found:
            inside = file.path.removeprefix(given.path)
            is_hidden = "/_" in inside or "/." in inside
            if file.is_file and file.path.endswith(".parquet") and not is_hidden:
                yield file.path
