"""Runs jobs on a back end's workers, monitors them, and finds the rank that caused a failure."""

import contextlib
import dataclasses
import itertools
import math
import secrets
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, cast

from orca._runtime.placement import Meeting
from orca._training.protocol import Done, Emit, Failed, Received, Report
from orca._workers.backends.base import Backend, WorkerLost
from orca._workers.backends.failures import as_error, wants_all
from orca._workers.jobs.base import CheckPorts, Job, Join, Listen, RankArgument, Result

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# How long to wait for the root cause after an error that follows from another rank's.
_CAUSE_SECONDS = 5.0


class Group:
    """A set of workers that run each job together. It also tracks the datasets that they hold."""

    def __init__(
        self, backend: Backend, session: "SparkSession | None" = None, on_event: Emit | None = None
    ) -> None:
        self.backend = backend
        self.on_event: Emit = on_event or (lambda event: None)
        self.places = backend.launch(session, lambda event: self.on_event(event))
        self.size = len(self.places)
        # How many workers were wanted. With min_workers, the group may have fewer.
        self.full_size = backend.full.workers if backend.full else self.size
        # Numbers the datasets.
        self.numbers = itertools.count()
        # Whether the workers hold a search's rows, which should outlast a trial's error.
        self.has_cached_rows = False
        # The ranks that have not ended the last job.
        self.running: set[int] = set()
        self._timeout = backend.settings.timeout
        # Large groups poll less often, so that the driver's load stays the same.
        self._brief = min(max(0.1, self.size / 500), self._timeout / 4)
        # A poll returns at any event. Idle ones are rare, as each takes the core from a rank.
        self._idle = min(max(1.0, self._brief), self._timeout / 4)
        # When each pending poll is due. A rank's silence is measured from then.
        self._due: dict[int, float] = {}
        self._serving: Future[Any] | None = None

    def join(self) -> None:
        """Connect the ranks into a process group: at the start, and again after a failed job."""
        backend = self.backend
        first = self.places[0]
        meeting: Meeting | None = backend.new_meeting()
        if not backend.on_loopback:
            self._require_reach()
            meeting = first.address, self.run(Listen(), self.for_first(first.address))[0]
        secret = secrets.token_bytes(32)
        places = [
            dataclasses.replace(place, meeting=meeting, secret=secret) for place in self.places
        ]
        self.run(Join(backend.recipe.only_hook(), backend.settings), places)

    def _require_reach(self) -> None:
        """Raise unless the first rank of each host can connect to those of the other hosts."""
        firsts = [place.local_rank == 0 for place in self.places]
        if sum(firsts) > 1:
            addresses = [place.address if place.local_rank == 0 else None for place in self.places]
            ports = zip(addresses, self.run(Listen(), addresses), strict=True)
            self.run(CheckPorts([(address, port) for address, port in ports if address]), firsts)

    def for_first(self, argument: RankArgument) -> list[RankArgument | None]:
        """Return one argument for each rank: this one for rank 0, and None for the others."""
        return [argument, *[None] * (self.size - 1)]

    def run(
        self,
        job: Job[RankArgument, Result],
        rank_arguments: Sequence[RankArgument] | None = None,
        until: Future[Any] | None = None,
    ) -> list[Result]:
        """Run a job on all ranks, forward their events, and return their results in rank order.

        ``until`` is the future of a Spark job. The workers are told when it completes.
        """
        self._serving = until
        if until is not None:
            until.add_done_callback(self._finish)
        self.backend.send(job, rank_arguments or cast(list[RankArgument], [None] * self.size))
        self.running = set(range(self.size))
        results: dict[int, Result] = {}
        blame = _Blame(self.size, self._timeout)
        # While Spark's job runs, polls are short so as not to delay the news of its end.
        seconds = self._idle if until is None else self._brief
        while self.running:
            for rank, report in self._poll(self.running, seconds).items():
                blame.hear(rank, report, rank in self.running)
                results.update((rank, e.result) for e in report.events if isinstance(e, Done))
            if blame.cause is not None:
                self._hear_out()
                error = as_error(*blame.cause, wants_all(self.backend.settings.log_level))
                if self.backend.caveat:
                    error.add_note(self.backend.caveat)
                raise error
            blame.check(bool(self.running))
        return [results[rank] for rank in range(self.size)]

    def _finish(self, future: Future[Any]) -> None:
        if future is self._serving and not self.backend.ended:
            self.backend.finish()

    def _poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Pass on the events of the ranks that report, and raise if one has been silent."""
        for rank in ranks:
            self._due.setdefault(rank, time.monotonic() + seconds)
        reports = self.backend.poll(ranks, seconds)
        now = time.monotonic()
        for rank, report in reports.items():
            del self._due[rank]
            for event in report.events:
                if isinstance(event, Done | Failed):
                    self.running.discard(rank)
                else:
                    self.on_event(event)
        for rank, due in self._due.items():
            if now - due > self._timeout:
                raise WorkerLost(rank, f"has been silent for {self._timeout:g} s")
        return reports

    def _hear_out(self) -> None:
        """After a failure, collect rank 0's last events, such as a finished epoch's snapshot.

        If the group has cached rows, all ranks get time to abandon the job.
        """
        deadline = time.monotonic() + self._idle + _CAUSE_SECONDS
        heard = 0
        waits_for_all = self.has_cached_rows
        with contextlib.suppress(WorkerLost):
            while self.running and (waits_for_all or (0 in self.running and heard < 2)):
                heard += 0 in self._poll(self.running, self._brief if waits_for_all else 0)
                if time.monotonic() > deadline:
                    break

    def watch(self, future: Future[Any], seconds: float = math.inf) -> None:
        """Wait up to ``seconds`` for a future, and raise WorkerLost if a worker dies meanwhile."""
        deadline = time.monotonic() + seconds
        while wait([future], max(0.2, self._brief)).not_done:
            self._heartbeat()
            if time.monotonic() > deadline:
                return
        if future.exception() is not None:  # A lost worker may be the reason.
            time.sleep(0.2)
            self._heartbeat()

    def _heartbeat(self) -> None:
        """Poll every rank once, and emit the total number of rows that they have received."""
        reports: dict[int, Report] = {}
        while len(reports) < self.size:
            reports |= self._poll(set(range(self.size)) - set(reports), 0)
        self.on_event(Received(sum(report.received for report in reports.values())))


class _Blame:
    """Decides when a job has failed, and whose failure is the cause."""

    def __init__(self, size: int, timeout: float) -> None:
        self._timeout = timeout
        self._moved = time.monotonic()
        # What each rank that still runs is waiting for, if anything.
        self._waits: dict[int, int | None] = dict.fromkeys(range(size))
        self.cause: tuple[int, Failed] | None = None
        # The first failure, and until when another may turn out to be its cause.
        self.follower: tuple[int, Failed, float] | None = None

    def hear(self, rank: int, report: Report, running: bool) -> None:
        """Record one rank's report: what it waits for, and any failure."""
        if report.waiting_on is None or report.waiting_on != self._waits[rank]:
            self._moved = time.monotonic()
        self._waits[rank] = report.waiting_on
        if not running:
            del self._waits[rank]
        for failure in (event for event in report.events if isinstance(event, Failed)):
            if not failure.secondary:
                self.cause = self.cause or (rank, failure)
            self.follower = self.follower or (rank, failure, time.monotonic() + _CAUSE_SECONDS)

    def check(self, running: bool) -> None:
        """Raise WorkerLost if a failure's cause never arrived, or if all ranks are deadlocked."""
        now = time.monotonic()
        if self.follower is not None and (now > self.follower[2] or not running):
            rank, failure, _ = self.follower
            raise WorkerLost(rank, f"lost its link to the others ({failure.summary})")
        # Wait longer than the heartbeat's timeout, so that a silent rank is named rather than one
        # that waits for it.
        if running and None not in self._waits.values() and now - self._moved > self._timeout + 3:
            raise WorkerLost(
                min(self._waits),
                f"and all others have waited for each other for {self._timeout:g} s: a link "
                "between them is cut, or they do not run the same backward passes",
            )
