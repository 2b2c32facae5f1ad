"""Preserves a pandas shard's index while its rows are stored in the files of ``output_dir``."""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

from orca._arrow.transport.output_files import INDEXES
from orca._runtime import files
from orca.errors import DataError

# A larger index goes into a file, so that the driver does not hold one entry for each row.
_INLINE_BYTES = 16 << 10


@dataclass(frozen=True)
class KeptIndex:
    """A pickled pandas index, held inline or in a file."""

    # The levels that the files have as columns only because they were in the index.
    levels: tuple[str, ...]
    digest: str
    content: bytes | None = None
    location: str | None = None

    @classmethod
    def of(cls, index: Any, levels: tuple[str, ...], folder: str) -> "KeptIndex":
        """Pickle an index. A large one is written to a file under ``folder``."""
        content = pickle.dumps(index)
        digest = hashlib.sha256(content).hexdigest()
        if len(content) <= _INLINE_BYTES:
            return cls(levels, digest, content=content)
        filesystem, path = files.locate(files.join(folder, INDEXES))
        if not filesystem.async_impl:  # An object store has no folders.
            filesystem.makedirs(path, exist_ok=True)
        filesystem.pipe_file(f"{path}/{digest}", content)
        return cls(levels, digest, location=files.join(files.join(folder, INDEXES), digest))

    def restore(self, frame: Any) -> Any:
        """Return a frame that was read from a file, with this index put back."""
        frame = frame.drop(columns=list(self.levels))
        index = pickle.loads(self.content or self._read())
        # pandas refuses to sort or group by a name that is both a level and a column.
        names = [None if name in frame.columns else name for name in index.names]
        return frame.set_axis(index.set_names(names))

    def _read(self) -> bytes:
        assert self.location is not None
        filesystem, path = files.locate(self.location)
        content: bytes = filesystem.cat_file(path) if filesystem.exists(path) else b""
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise DataError(
                f"{self.location} is gone or has changed. These shards need the files that "
                "predict wrote."
            )
        return content
