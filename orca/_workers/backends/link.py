"""Messages between the driver and one of its ranks."""

import pickle
from typing import Any

import cloudpickle

from orca._runtime.cluster.connections import Connection

# A buffer this large is sent as it is, and read into NumPy's memory, which has huge pages.
_APART_BYTES = 1 << 20


class Link(Connection):
    """One end of a private socket."""

    def send(self, *message: object) -> None:
        """Send some values. Any thread may call this."""
        apart: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= _APART_BYTES and not buffer.raw().readonly:
                apart.append(buffer.raw())
            return not large

        content = cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL, is_small)
        with self._sending:
            pickle.dump((content, [each.nbytes for each in apart]), self._writer)
            self._writer.writelines(apart)
            self._writer.flush()

    def receive(self) -> tuple[Any, ...]:
        """Return the values of the next message, or raise OSError."""
        try:
            content, sizes = pickle.load(self._reader)
            return pickle.loads(content, buffers=list(map(self._read_large, sizes)))
        except (EOFError, pickle.UnpicklingError) as error:
            raise ConnectionResetError from error

    def _read_large(self, size: int) -> Any:
        import numpy as np

        if self._reader.readinto((room := np.empty(size, np.uint8)).data) < size:
            raise EOFError
        return room
