"""The base class of the back ends whose ranks each have a socket connection to the driver."""

import contextlib
import selectors
from collections.abc import Collection, Iterator, Sequence

from orca._model.settings import Recipe, Settings
from orca._runtime.cluster import shipping
from orca._runtime.cluster.connections import Connection
from orca._training.protocol import Report
from orca._workers.backends.base import Backend, WorkerLost
from orca._workers.jobs.base import Job, RankArgument, Result


class Linked(Backend):
    """Sends jobs and polls over a connection to each rank. Subclasses launch and end the ranks."""

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        super().__init__(recipe, settings)
        self._links: list[Connection] = []
        # The ranks whose polls have not been answered.
        self._asked: set[int] = set()

    def _fate(self, rank: int) -> str:
        """Describe, for an error message, what happened to a rank whose connection closed."""
        raise NotImplementedError

    def _is_running(self, rank: int) -> bool:
        return True

    @contextlib.contextmanager
    def _reaching(self, rank: int) -> Iterator[None]:
        """Turn a timeout or a socket error in the block into WorkerLost for this rank."""
        try:
            yield
        except TimeoutError:
            raise WorkerLost(rank, f"has been silent for {self.settings.timeout:g} s") from None
        except OSError:
            raise WorkerLost(rank, self._fate(rank)) from None

    def send(self, job: Job[RankArgument, Result], rank_arguments: Sequence[RankArgument]) -> None:
        """Start a job."""
        packed = shipping.pack(job)
        for rank, (link, argument) in enumerate(zip(self._links, rank_arguments, strict=True)):
            with self._reaching(rank):
                link.send("run", packed, argument)

    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Wait briefly, and return the reports that have arrived."""
        reports = {}
        with selectors.PollSelector() as waiting:
            for rank in ranks:
                with self._reaching(rank):
                    if self.ended or not self._is_running(rank):
                        raise ConnectionResetError
                    if rank not in self._asked:
                        self._links[rank].send("poll", seconds)
                        self._asked.add(rank)
                waiting.register(self._links[rank], selectors.EVENT_READ, rank)
            for key, _ in waiting.select(0.2):
                with self._reaching(key.data):
                    (reports[key.data],) = self._links[key.data].receive()
                self._asked.discard(key.data)
        return reports

    def finish(self) -> None:
        """Tell the workers that Spark's tasks are done. A lost worker shows at the next poll."""
        for link in self._links:
            with contextlib.suppress(OSError, ValueError):
                link.send("finish")

    def answer(self, stop: bool) -> None:
        """Tell rank 0 whether to stop."""
        with self._reaching(0):
            self._links[0].send("answer", stop)
