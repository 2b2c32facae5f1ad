"""Worker groups that run a search's trials in parallel, on rows that were encoded once."""

import collections
import contextlib
import secrets
import threading
from collections.abc import Callable
from typing import TypeVar

from orca._batches.feeds.feed import BatchOptions
from orca._batches.feeds.identity import RowSample
from orca._driver.driver import Driver
from orca._driver.fit_data import FitData, ValidationData
from orca._driver.identity import Parts
from orca._driver.sources.sources import CreatorSource, Source
from orca._driver.state import State
from orca._driver.supervisor import Call, Supervisor
from orca._model.settings import Settings
from orca._runtime.arguments import concerning
from orca._training.protocol import Emit
from orca._training.replica import TrainingReplica
from orca._workers.backends.group import Group
from orca._workers.jobs.base import Job
from orca._workers.jobs.cached_rows import FindCached, MakeCached, Refresh
from orca._workers.jobs.rows import CachedRows, FeedSpec, Rows

# The batch size that rows are cached for. Only a size under three would divide the rows among the
# ranks differently, and then only if there are that few rows.
_USUAL_BATCH = 32
_PLACEMENT = ("threads", "first_gpu", "cpus_per_worker", "device", "workers_per_node")
Result = TypeVar("Result")


class SearchData:
    """The training and validation data that all trials of a search share.

    Its ``state`` has the fitted classes and encoding once the first TrialSlot is ready.
    """

    def __init__(
        self, state: State, data: Source, validation: ValidationData, identifies: bool
    ) -> None:
        """If ``identifies``, the rows are read once more for their fingerprints."""
        self.state = state
        self.holds_out = not isinstance(validation, Source)
        self.fingerprints: Parts = {}
        # A sample of the rows that are trained on.
        self.sample = RowSample()
        self._data = data
        self._validation = validation
        self._identifies = identifies
        self._key = secrets.token_hex(16)
        self._is_encoder_fitted = False
        self._is_warm = False
        self._first = threading.Lock()
        self._hosts: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        given = {"train": data, "validation": validation}
        self._roles = [role for role, each in given.items() if not isinstance(each, CreatorSource)]
        self.train: Source = _CachedSource(self, "train", data)
        if isinstance(data, CreatorSource):
            self.train = data
        self.held_out: Source = _CachedSource(self, "validation", data)
        if isinstance(validation, CreatorSource):
            self.held_out = validation

    def warm_up(self) -> None:
        """Warm up the sources once, before any worker starts."""
        if self._is_warm:
            return
        self._is_warm = True
        for each in (self._data, self._validation):
            if isinstance(each, Source):
                each.warm_up(cold=True)

    def feed_spec(self, group: Group, role: str) -> CachedRows:
        """Return the cached rows for ``role``, after caching them on the group if needed."""
        if not group.has_cached_rows:
            with self._first:  # One group fits the encoder, and one per host caches the rows.
                if not self._is_encoder_fitted:
                    self._prepare(group)
                lock = self._hosts[group.places[0].hosts[0]]
            with lock:
                if not all(group.run(FindCached([f"{self._key} {each}" for each in self._roles]))):
                    self._prepare(group)
            group.has_cached_rows = True
        return CachedRows(f"{self._key} {role}")

    def _prepare(self, group: Group) -> None:
        """Deliver the rows to a group, fit the encoder if needed, and cache the encoded rows."""
        data = self._data
        state = self.state
        # Another SearchData may have used the same source.
        data.is_encoder_fitted = self._is_encoder_fitted
        delivered = FitData.deliver(group, data, self._validation)
        if self._identifies and not self.fingerprints:
            self.fingerprints = delivered.fingerprints(group)
        prepared = delivered.prepare(group, state)
        self.sample = prepared.sample
        self.held_out.cutoff = prepared.cutoff
        self._is_encoder_fitted = True
        for role, rows in (("train", prepared.rows), ("validation", prepared.validation)):
            if isinstance(rows, Rows):
                preparation = state.recipe.preparation(rows.selection, state.settings)
                job = MakeCached(
                    f"{self._key} {role}",
                    rows.number,
                    preparation,
                    BatchOptions(role, _USUAL_BATCH),
                )
                with concerning("validation_data") if role != "train" else contextlib.nullcontext():
                    group.run(job)


class _CachedSource(Source):
    """The source that gives a trial the cached rows of a SearchData."""

    is_encoder_fitted = True

    def __init__(self, search_data: SearchData, role: str, data: Source) -> None:
        super().__init__(None, data.selection, data.recipe, data.settings)
        self._search_data = search_data
        self._role = role
        self.session = data.session
        self.is_shards = data.is_shards
        self.data_versions = data.data_versions

    def deliver(self, group: Group, share: float = 1.0) -> FeedSpec:
        return self._search_data.feed_spec(group, self._role)


class TrialSlot:
    """Owns one group of workers, and lends it to one trial after another."""

    def __init__(self, search_data: SearchData, settings: Settings) -> None:
        self._search_data = search_data
        self.settings = settings
        self._own = self._current = Supervisor(
            State(search_data.state.recipe, settings), TrainingReplica
        )

    def get_ready(self, on_event: Emit) -> None:
        """Make sure that the workers run, hold the rows, and have no state from an earlier fit."""
        train = self._search_data.train
        call = Call(on_event, train.session, self.settings.max_retries)
        while True:
            with self._own.attempt(call, built=False) as group:
                group.backend.pinned = True
                self._search_data.feed_spec(group, "train")
                group.run(Refresh())
                return

    def equip(self, state: State) -> None:
        """Give a new estimator's state the classes, encoding, split and this slot's placement."""
        fitted = self._search_data.state
        state.settle(fitted.recipe.task, fitted.recipe.encoding)
        state.use_split(fitted.split)
        state.record_trained(self._search_data.sample)
        placed = {name: getattr(self.settings, name) for name in _PLACEMENT}
        state.change_settings(**placed)

    def ask(self, job: Job[None, Result], on_event: Emit) -> list[Result]:
        """Run one job on the workers without building a model, and retry if a worker is lost."""
        call = Call(on_event, self._search_data.train.session, self.settings.max_retries)
        while True:
            with self._own.attempt(call, built=False) as group:
                return group.run(job)

    def run(self, driver: Driver, call: Callable[[], Result]) -> Result:
        """Lend the workers to a new estimator's driver, for one call."""
        self.equip(driver.state)
        driver.supervisor.take_over(self._own)
        self._current = driver.supervisor
        try:
            return call()
        finally:
            self._own.take_over(driver.supervisor)
            self._current = self._own

    def close(self, force: bool = False) -> None:
        """Release the workers. Any thread may call this."""
        self._current.release(force)
