"""The connection between the driver and a rank on the same machine.

A pickle marks its own end, so messages need no framing. ``multiprocessing.connection`` has no
timeout within a message, so a frozen rank would hang the driver, and it copies large buffers.
"""

import pickle
from typing import Any

import cloudpickle

from orca._runtime.cluster.connections import Connection

# A buffer this large is sent outside the pickle, and read into NumPy's memory, which has huge
# pages.
_APART_BYTES = 1 << 20


class Link(Connection):
    """One end of a private socket, which carries pickled messages without signing them."""

    def send(self, *message: object) -> None:
        """Send some values. Any thread may call this."""
        large_buffers: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= _APART_BYTES and not buffer.raw().readonly:
                large_buffers.append(buffer.raw())
            return not large

        content = cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL, is_small)
        with self._sending:
            pickle.dump((content, [each.nbytes for each in large_buffers]), self._writer)
            self._writer.writelines(large_buffers)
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

        if self._reader.readinto((buffer := np.empty(size, np.uint8)).data) < size:
            raise EOFError
        return buffer
