"""The back end that runs one worker on the caller's own thread, where a debugger works."""

import bdb
import contextlib
from collections.abc import Collection, Mapping, Sequence

import torch

from orca._parallel.single_rank import as_only_rank
from orca._runtime.placement import Placement
from orca._training.protocol import Done, Emit, Event, Report
from orca._workers.backends.base import Backend
from orca._workers.backends.failures import as_error, describe, wants_all
from orca._workers.jobs.base import Job, RankArgument, Result
from orca._workers.worker import Worker
from orca.errors import OrcaError


class InProcess(Backend):
    """Runs a single worker in the driver's process. ``send`` runs each job to its end."""

    def require_sendable(self, named: Mapping[str, object]) -> None:
        """Accept anything, as nothing is pickled."""

    def launch(self, session: object, emit: Emit) -> list[Placement]:
        """Make the worker."""
        self._worker = Worker(emit)
        self._events: list[Event] = []
        gpu = torch.cuda.is_available() and self.settings.device != "cpu"
        self.warn_of_idle(torch.cuda.device_count() if gpu else 0, 1)
        return [Placement(gpu=torch.cuda.current_device() if gpu else None)]

    def send(self, job: Job[RankArgument, Result], rank_arguments: Sequence[RankArgument]) -> None:
        """Run a job now. If it fails, the error that is raised keeps the original frames."""
        try:
            alone = as_only_rank() if job.runs_users_code else contextlib.nullcontext()
            with self._worker.at_work(), alone:
                self._events.append(Done(job.start(self._worker, rank_arguments[0])()))
        except BaseException as error:
            self._worker.give_up()  # There is no other rank to wait for.
            if isinstance(error, OrcaError | bdb.BdbQuit) or not isinstance(error, Exception):
                raise
            whole = wants_all(self.settings.log_level)
            raise as_error(0, describe(error), whole, error) from error

    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Return the last job's result."""
        events = self._events
        self._events = []
        return {0: Report(events, None, self._worker.received)}

    def finish(self) -> None:
        """Tell the worker that Spark's tasks are done."""
        self._worker.finished.set()

    def answer(self, stop: bool) -> None:
        """Tell the worker whether to stop."""
        self._worker.answers.put(stop)

    def end(self, force: bool = False) -> None:
        """Drop the worker."""
        self.ended = True
        self._worker.close()
