"""Runs ``preprocess`` ahead of the step, in forked processes that share the worker's rows.

torch's DataLoader would not do. It rebuilds an exception from its text, passes tensors through
/dev/shm, and waits five seconds for each busy process when a pass ends early. Its processes are
daemons, so ``preprocess`` could not use ``multiprocessing``.
"""

import contextlib
import os
import pickle
import signal
import socket
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn, TypeVar

import numpy as np
import torch

from orca._runtime import pickling
from orca._runtime.log import warn, warnings_to

T = TypeVar("T")
_BUFFER_BYTES = 4 << 20


def _reduce(value: Any, usual: pickling.Reducer) -> Any:
    """Pickle tensors as NumPy arrays, which is many times faster than torch's own way."""
    if type(value) is torch.Tensor and value.layout == torch.strided:
        with contextlib.suppress(TypeError, RuntimeError):
            return _as_tensor, (value.numpy(),)
    return usual(value)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def in_forks(make: Callable[[int], T], count: int, processes: int) -> Iterator[T]:
    """Yield ``make(0)`` to ``make(count - 1)`` in order, computed ahead by forked processes.

    The processes take the indices in turn.
    """
    with contextlib.ExitStack() as stack:
        readers: list[IO[bytes]] = []
        for first in range(min(processes, count)):
            near, far = socket.socketpair()
            with near, far:
                far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                readers.append(stack.enter_context(near.makefile("rb")))
                # Ignore the warning about forking with threads, which a DataLoader risks too.
                with warnings.catch_warnings(action="ignore"):
                    child = os.fork()
                if child == 0:
                    _live(make, range(first, count, processes), far, readers)
                stack.callback(end_child, child)
        for index in range(count):
            try:
                made, said, error = pickle.load(readers[index % processes])
            except (EOFError, pickle.UnpicklingError):
                raise RuntimeError(
                    "A process that runs preprocess has died, perhaps for lack of memory. Lower "
                    "preprocess_workers, or leave it out to see the error."
                ) from None
            for text in said:
                warn(text)
            if error is not None:
                raise error
            yield made


def _live(
    make: Callable[[int], Any], turns: range, end: socket.socket, readers: list[IO[bytes]]
) -> NoReturn:
    try:
        # Close the read ends, so that writing fails once the worker has gone for any reason.
        for each in readers:
            os.close(each.fileno())
        torch.set_num_threads(1)
        with end.makefile("wb") as writer:
            for index in turns:
                said: list[str] = []
                try:
                    with warnings_to(said.append):
                        message = _dumps((make(index), said, None))
                except (Exception, SystemExit) as error:
                    message = _failure(error)
                writer.write(message)
                writer.flush()
    finally:
        os._exit(0)


def _dumps(value: object) -> bytes:
    return pickling.dumps(value, _reduce)


def _failure(error: BaseException) -> bytes:
    frames = "".join(traceback.format_tb(error.__traceback__, -3)).rstrip()
    error.add_note(f"In one of the preprocess_workers:\n{frames}")
    try:
        pickle.loads(message := _dumps((None, [], error)))
    except Exception:  # Not every exception survives pickling.
        return _dumps((None, [], RuntimeError("".join(traceback.format_exception(error)))))
    return message


def end_child(child: int) -> None:
    """End a fork of this process, and reap it."""
    with contextlib.suppress(OSError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
