"""The code that runs a rank inside a long-running Spark task."""

import contextlib
import os
from dataclasses import dataclass

from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.long_task import Arrival, Role
from orca._workers.backends.rank import serve
from orca._workers.backends.worker_process import import_worker


@dataclass(frozen=True)
class Rank(Role):
    """The role of a task's process that serves as a rank, and runs the driver's jobs."""

    packages = ("torch",)
    # The driver's working folder, if the rank is on the driver's machine.
    folder: str | None

    def play(self, link: SignedLink, arrival: Arrival) -> None:
        """Run the driver's jobs until it disconnects."""
        if self.folder is not None:
            os.chdir(self.folder)
        with contextlib.suppress(Exception):  # Its first job then tells the driver why.
            import_worker()
        serve(link)
