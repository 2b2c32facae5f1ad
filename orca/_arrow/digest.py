"""Computes a checksum of rows that does not depend on how they are split into batches."""

import zlib

import numpy as np
import pyarrow as pa

from orca._arrow import arrays


class Digest:
    """Keeps a running checksum for each buffer of each column."""

    def __init__(self) -> None:
        self._sums: dict[str, int] = {}

    def update(self, batch: pa.RecordBatch) -> None:
        """Add the next batch of rows to the checksum."""
        for index, array in enumerate(batch.columns):
            self._walk(str(index), array)

    def value(self) -> int:
        """Return the fingerprint so far."""
        return zlib.crc32(repr(sorted(self._sums.items())).encode())

    def _add(self, path: str, content: bytes | memoryview | np.ndarray) -> None:
        self._sums[path] = zlib.crc32(content, self._sums.get(path, 0))  # type: ignore[arg-type]

    def _walk(self, path: str, array: pa.Array) -> None:
        # The bytes under a null are undefined, so only its position is hashed.
        if array.null_count:
            self._add(path + "?", array.is_null().to_numpy(zero_copy_only=False))
            array = array.drop_null()
        else:
            self._add(path + "?", bytes(len(array)))
        kind = array.type
        if not len(array):
            return
        if pa.types.is_map(kind):
            array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        if arrays.is_list(array.type):
            self._add(path + "#", arrays.lengths(array).astype(np.int64))
            self._walk(path + "[", array.flatten())
        elif pa.types.is_struct(kind):
            for index, child in enumerate(array.flatten()):
                self._walk(f"{path}.{index}", child)
        elif arrays.number_dtype(kind) is not None:
            self._add(path, np.ascontiguousarray(arrays.to_dense(array, ())))
        else:
            array = array if "binary" in str(kind) else array.cast(pa.large_string())
            array = array.cast(pa.large_binary())
            _, ends, content = array.buffers()
            offsets = np.frombuffer(ends, np.int64)[array.offset : array.offset + len(array) + 1]
            self._add(path + "#", np.diff(offsets))
            self._add(path, memoryview(content or b"")[offsets[0] : offsets[-1]])
