"""Lets a rank start processes without forking, as DataLoaders do on macOS and from Python 3.14.

Such a process gets its work as a plain pickle, and finds the classes by importing the script. A
rank has the user's code by value, and no script, so it has to send that code along.
"""

import io
import multiprocessing.context
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

from orca._runtime.cluster import shipping

_PROCESS_CLASSES = (
    multiprocessing.context.Process,
    multiprocessing.context.SpawnProcess,
    multiprocessing.context.ForkServerProcess,
)
# The new process may have neither orca nor cloudpickle, so a builtin does the unpacking.
_OPEN = "exec(program, scope) or scope['unpack'](content)"


def send_code_along() -> None:
    """Make ``multiprocessing`` pickle each child process with the source code, as jobs are."""
    for kind in _PROCESS_CLASSES:
        ForkingPickler.register(kind, _reduce_process)


def _reduce_process(process: BaseProcess) -> tuple[Any, ...]:
    # These pass queues, locks and shared tensors on to the new process.
    reducers = dict(ForkingPickler(io.BytesIO()).dispatch_table)
    for kind in _PROCESS_CLASSES:
        del reducers[kind]
    content = shipping.pack_onward(process, reducers)
    return eval, (_OPEN, {"program": shipping.BARE, "scope": {}, "content": content})
