"""The main loop of a rank that has its own process and a socket connection to the driver."""

import contextlib
import os
import queue
import threading
import time
import traceback

from orca._runtime.cluster.connections import Connection
from orca._workers.backends.worker_process import WorkerProcess

# A rank that has been released gets this long to close the user's files.
_GRACE_SECONDS = 5.0
Jobs = queue.SimpleQueue[tuple[bytes, object] | None]


def serve(link: Connection) -> None:
    """Run jobs on this thread until the driver disconnects. The process should then exit."""
    process = WorkerProcess()
    jobs = Jobs()
    threading.Thread(target=_answer, args=(link, process, jobs), daemon=True).start()
    while job := jobs.get():
        process.run(*job)
        del job
    process.clear()


def _answer(link: Connection, host: WorkerProcess, jobs: Jobs) -> None:
    """Handle the driver's messages until it disconnects, and then make the process exit."""
    try:
        with contextlib.suppress(OSError):
            while True:
                match link.receive():
                    case ("run", packed, argument):
                        jobs.put((packed, argument))
                        del packed, argument
                    case ("poll", seconds):
                        link.send(host.poll(seconds))
                    case (method, *arguments):
                        getattr(host, method)(*arguments)
        host.interrupt()
        jobs.put(None)
        time.sleep(_GRACE_SECONDS)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
