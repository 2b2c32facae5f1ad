"""Runs ``fit``, ``evaluate`` and ``predict`` for the estimator and the front ends."""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from orca._arrow import nested
from orca._arrow.transport.output_files import Output
from orca._batches.feeds.feed import BatchOptions
from orca._batches.feeds.identity import RowSample
from orca._batches.feeds.times import Time
from orca._driver import (
    checkpoints,
    description,
    encoder_fitting,
    encoder_growth,
    ensemble_fit,
    identity,
    prediction,
    resumption,
    run_files,
    sharded_model,
)
from orca._driver.display import Display
from orca._driver.fit_data import FitData, ValidationData, for_retry
from orca._driver.history_state import BestEpochRule
from orca._driver.identity import Parts
from orca._driver.output import OutputFolder
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._driver.supervisor import Call, Supervisor
from orca._model import checkpoint_file, structure
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._runtime import files, redaction
from orca._runtime.arguments import DefaultInt
from orca._runtime.cluster import spark_jobs
from orca._runtime.log import logger
from orca._training import statistics
from orca._training.protocol import Ends, Event, FitPlan, Post, RunPlan, Saved, Stats
from orca._training.replica import TrainingReplica
from orca._workers.backends.group import Group
from orca._workers.jobs.base import Apply, Job, Result, TakeSnapshot
from orca._workers.jobs.calls import Evaluate, Fit
from orca._workers.jobs.identity import DescribeReplica
from orca._workers.jobs.rows import Rows
from orca.data._xshards import XShards
from orca.errors import CheckpointError
from orca.learn.pytorch._history import History
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks._base import Callback, DriverHandler, SaveRequest, open_handler
from orca.learn.pytorch.callbacks._on_driver import DriverCallback

# How often a long epoch is snapshotted.
SNAPSHOT_SECONDS = 60.0
_RETRY_SECONDS = (1, 5, 20)
# The epochs of a fit that stops by itself. It takes at most this many.
UNTIL_STOPPED = DefaultInt(200)
LOADER_KEYS = ("drop_last", "collate_fn", "sampler", "batch_sampler", "num_workers", "pin_memory")


class Driver:
    """Runs one call at a time on the workers, and retries it whenever they are replaced."""

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        model_dir: str | None = None,
        replica: type[TrainingReplica] = TrainingReplica,
    ) -> None:
        self.state = State(recipe, settings)
        self.supervisor = Supervisor(self.state, replica)
        self.model_dir = None if model_dir is None else run_files.ModelDir(model_dir)
        # If set, fits report to this display instead of opening their own progress bars.
        self.display: Display | None = None
        # Held while a call runs, and by whatever changes the state between calls.
        self.lock = threading.RLock()
        weakref.finalize(self, self.supervisor.release).atexit = False

    def fit(
        self,
        data: Source,
        validation: ValidationData | None,
        plan: RunPlan,
        *,
        epochs: int,
        batch_size: int,
        max_steps: int | None = None,
        shuffle: bool = True,
        resume: bool = False,
        retries: int | None = None,
    ) -> History:
        """Train the model, and continue from the latest snapshot whenever a worker is lost.

        ``validation`` is a separate source, or says which rows of ``data`` to hold out.
        """
        deadline = time.monotonic() + (self.state.settings.time_limit or math.inf)
        if self.state.recipe.trains_ensemble and isinstance(epochs, DefaultInt):
            epochs = UNTIL_STOPPED
        stops_itself = epochs is UNTIL_STOPPED
        validation_source = validation if isinstance(validation, Source) else None
        config = self.state.recipe.config if data.is_shards else {}
        options = {key: config[key] for key in LOADER_KEYS if config.get(key) not in (None, 0)}
        batching = BatchOptions.of(
            "train", batch_size, shuffle and config.get("shuffle", True), options
        )
        with self.lock, self.state.first_fit():
            epoch, step = (0, 0) if resume else self.state.starting_point
            last_step = None if max_steps is None else int(max_steps + step)
            ends = Ends(int(epochs + epoch), last_step)
            best_epoch_rule = BestEpochRule.of(plan.callbacks, self.state.recipe.metrics)
            run = _Fit(self.state, self.model_dir, data, best_epoch_rule)
            step_settings = identity.of_step_settings(
                self.state.settings, batch_size, batching.shuffle
            )
            step_settings["info"] = structure.digest(redaction.hide(plan.info))
            driver_callbacks = _DriverCallbacks(plan.callbacks, self.supervisor)
            plan = FitPlan(**vars(_for_workers(plan)), ends=ends, snapshot_seconds=SNAPSHOT_SECONDS)
            asks_driver = bool(driver_callbacks.functions)
            plan = dataclasses.replace(plan, asks_driver=asks_driver, stops_itself=stops_itself)
            display = self.display or Display(
                self.state.settings.use_tqdm, self.state.starting_point[0], ends.epoch, stops_itself
            )
            events = _Events(display, run, driver_callbacks)
            with self._call(plan, [data, validation_source], events, retries) as call:
                folders = [handler.folder for handler in events.handlers if handler.folder]
                if self.model_dir is not None:
                    folders.append(self.model_dir.folder)
                if not resume:
                    _require_writable(folders)
                given = {"epochs": epochs, "batch_size": batch_size, "max_steps": max_steps}
                given |= description.parameters(self.state, data.selection)
                for handler in events.handlers:
                    handler.begin(self.state.recipe.config, given)
                while True:
                    # The model may depend on a checkpoint, the classes or the encoder.
                    can_build = not (resume or encoder_fitting.is_due(self.state, data))
                    with self.supervisor.attempt(call, can_build) as group:
                        delivered = FitData.deliver(group, data, validation)
                        if not run.has_begun:
                            self._identify(group, delivered, step_settings, bool(folders))
                        if resume:
                            self._resume(group, run, ends, folders)
                            resume = False
                            display.resume_at(self.state.progress[0])
                            if not ends.reached(*self.state.progress):
                                _require_writable(folders)
                        run.has_begun = True
                        prepared = delivered.prepare(group, self.state)
                        rows, held_out, run.sample, run.cutoff = prepared
                        validation = for_retry(validation, run.cutoff)
                        if run.may_grow:
                            encoder_growth.grow(self.state, group, data, rows)
                            run.may_grow = False
                        steps = batching.shared_by(group.size, group.full_size)
                        if self.state.recipe.trains_ensemble:
                            rows, steps = ensemble_fit.prepare(self.state, group, rows, steps)
                        self.supervisor.build(group)
                        if folders and not self.state.run.structure:
                            self.state.record_structure(self._structure(group))
                        display.begin_training()
                        plan = dataclasses.replace(
                            plan,
                            stopped=driver_callbacks.stopped,
                            seconds_left=deadline - time.monotonic(),
                        )
                        group.run(Fit(plan, rows, steps, held_out, run.resume))
                        run.finish()
                        break
            if driver_callbacks.error is not None:
                raise driver_callbacks.error
            return run.history_state.of_last_fit()

    def _identify(
        self, group: Group, data: FitData, step_settings: Parts, writes_files: bool
    ) -> None:
        """Record the identity of this fit in ``state.run``.

        Fingerprinting reads all rows, so it is done only if the fit writes checkpoints.
        """
        state = self.state
        job: Parts = {}
        if writes_files:
            job = identity.of_arguments(state.given_recipe, state.given, data.source.selection)
            job |= data.fingerprints(group)
            step_settings = step_settings | identity.of_given_weights(state.given_recipe)
        state.begin_fit(job, step_settings)

    def _resume(self, group: Group, run: "_Fit", ends: Ends, folders: list[str]) -> None:
        """Load this job's newest checkpoint from ``model_dir``, if there is one."""
        assert self.model_dir is not None
        structure_of_state = functools.partial(self._structure, group)
        task = self.state.recipe.task
        saved = resumption.resume(self.state, self.model_dir, ends, structure_of_state)
        if saved is not None:
            run.may_grow = False
            self.state.keep_decisions(task)
            run.history_state = self.state.history_state
            run.resume = self.state.snapshot if saved["resume"] else None
            for folder in folders:
                run_files.bring_back(folder, self.state.run)

    def _structure(self, group: Group) -> Parts:
        """Build the replicas, and return checksums of what the creators made."""
        self.supervisor.build(group)
        return group.run(DescribeReplica())[0]

    def evaluate(self, data: Source, plan: RunPlan, batch_size: int) -> Stats | list[Stats]:
        """Evaluate the model on ``data``, and return the loss and the metrics."""
        plan = _for_workers(plan)
        batch_size = ensemble_fit.scoring_rows(self.state, batch_size)
        with self._call(plan, [data]) as call:
            while True:
                with self.supervisor.attempt(call) as group:
                    return group.run(Evaluate(plan, data.deliver(group), batch_size))[0]

    def predict(
        self, data: Source, plan: RunPlan, batch_size: int, output: Output | None = None
    ) -> XShards:
        """Return the data with its predictions. If ``output`` is given, write them there."""
        plan = _for_workers(plan)
        batch_size = ensemble_fit.scoring_rows(self.state, batch_size)
        output = output or prediction.instead_of_a_cache(data)
        folder = None if output is None else OutputFolder(output)
        with (
            folder.opened() if folder else contextlib.nullcontext(),
            self._call(plan, [data]) as call,
        ):
            while True:
                with self.supervisor.attempt(call) as group:
                    state = self.state
                    if folder:
                        result, timings = prediction.write(
                            data, group, state, plan, batch_size, folder
                        )
                    else:
                        result, timings = prediction.predict(data, group, state, plan, batch_size)
                    if plan.profile:
                        result.profile = statistics.mean_timings(timings)
                        logger.info("Profile of predict: %s", result.profile)
                    return result

    def run_on_rows(
        self, data: Source, job: Callable[[Rows], Job[None, Result]], built: bool = True
    ) -> Result:
        """Deliver the data, run ``job(rows)``, and return rank 0's result.

        Unless ``built``, the workers build no replica, as the job brings its own model.
        """
        with self._call(RunPlan(), [data]) as call:
            while True:
                with self.supervisor.attempt(call, built) as group:
                    rows = data.deliver(group)
                    assert isinstance(rows, Rows)
                    return group.run(job(rows))[0]

    def apply(self, function: Callable[[TrainingOperator], Any], keep: bool = True) -> list[Any]:
        """Run ``function(operator)`` on each worker, and return the results.

        If ``keep``, a new snapshot saves what the function changed.
        """
        with self._call(RunPlan(), []) as call:
            while True:
                with self.supervisor.attempt(call) as group:
                    results = group.run(Apply(function))
                    if keep:
                        self.state.take(group.run(TakeSnapshot())[0])
                    return results

    @contextlib.contextmanager
    def lending_workers(self, other: "Driver") -> Iterator[None]:
        """Let another driver run its calls on this one's workers, or start some for both."""
        with self.lock:
            other.supervisor.take_over(self.supervisor)
            try:
                yield
            except BaseException:
                other.supervisor.release()  # They may hold rows that nothing else would free.
                raise
            finally:
                self.supervisor.take_over(other.supervisor)

    def load(self, saved: dict[str, Any], name: str) -> None:
        """Load a checkpoint's content as the start of a new run, once no call is running."""
        with self.lock:
            self.state.load(saved, name)
            source = run_files.run_in(saved)
            weights = structure.digest(saved["models"]) if self.model_dir else None
            self.state.begin_run_from(source, weights)

    @contextlib.contextmanager
    def _call(
        self,
        plan: RunPlan,
        sources: list[Source | None],
        events: "_Events | None" = None,
        retries: int | None = None,
    ) -> Iterator[Call]:
        """Prepare a call's sources and callback handlers, and hold the lock while it runs."""
        settings = self.state.settings
        given = list(filter(None, sources))
        events = events or _Events(Display(bool(given) and settings.use_tqdm))
        parts = {name: part for source in given for name, part in source.code.items()}
        parts |= {"callbacks": plan.callbacks, "info": plan.info}
        for source in given:
            source.warm_up(self.supervisor.group is None)
        self.supervisor.new_backend().require_sendable(parts)
        session = given[0].session if given else None
        succeeded = False
        try:
            with self.lock, spark_jobs.sparing_other_jobs():
                events.handlers.extend(map(open_handler, plan.callbacks))
                yield Call(events, session, settings.max_retries if retries is None else retries)
            succeeded = True
        finally:
            events.display.close()
            for handler in events.handlers:
                handler.close(succeeded)


def _require_writable(folders: list[str]) -> None:
    for folder in folders:
        files.require_writable(folder)


def _for_workers(plan: RunPlan) -> RunPlan:
    """Return the plan with each DriverCallback replaced by a no-op, so indices stay the same."""
    kept = [Callback() if isinstance(each, DriverCallback) else each for each in plan.callbacks]
    return dataclasses.replace(plan, callbacks=kept)


class _DriverCallbacks:
    """Runs a fit's DriverCallbacks after each epoch, and records whether they stopped it."""

    def __init__(self, callbacks: list[Callback], supervisor: Supervisor) -> None:
        self.functions = [each.function for each in callbacks if isinstance(each, DriverCallback)]
        self._supervisor = supervisor
        self.stopped = False
        self.error: Exception | None = None

    def after_epoch(self, stats: Stats) -> None:
        """Call the functions with an epoch's statistics, and tell the workers whether to stop."""
        try:
            for function in self.functions:
                verdict = function(copy.deepcopy(stats))
                self.stopped |= nested.plain(verdict) is True
        except Exception as error:  # Such as Optuna's TrialPruned. The workers stop cleanly.
            self.error = error
            self.stopped = True
        group = self._supervisor.group
        if self.functions and group:
            group.backend.answer(self.stopped)


class _Fit:
    """Tracks the progress of one ``fit``, and writes its checkpoints."""

    def __init__(
        self,
        state: State,
        folder: run_files.ModelDir | None,
        data: Source,
        best_epoch_rule: BestEpochRule,
    ) -> None:
        self._state = state
        self._selection = data.selection
        self._data_versions = data.data_versions
        self._folder = folder
        self.history_state = state.history_state.following()
        self._best_epoch_rule = best_epoch_rule
        self._packed = checkpoint_file.PackedHistory()
        # The snapshot of this fit that replacement workers continue from.
        self.resume: Snapshot | None = None
        self._unwritten: Snapshot | None = None
        self._latest: Snapshot | None = None
        # Whether the fit's identity is recorded, so that a retry need not compute it again.
        self.has_begun = False
        # Whether this fit follows another, and has yet to look for new values in its rows.
        self.may_grow = state.progress != (0, 0)
        self.sample = RowSample()
        self.cutoff: Time | None = None

    def whole(self, saved: Saved) -> Saved:
        """Return the event with the cutoff, and the frozen weights that were not sent again."""
        saved = dataclasses.replace(saved, snapshot=self._state.receive(saved.snapshot))
        if self.cutoff is None or saved.stats is None:
            return saved
        cutoff = {"cutoff": self.cutoff}
        stats = saved.stats | cutoff
        if isinstance(saved.entry, list):
            by_rank = [each | cutoff for each in saved.entry]
            return dataclasses.replace(saved, entry=by_rank, stats=stats)
        return dataclasses.replace(saved, entry=stats, stats=stats)

    def take(self, saved: Saved) -> None:
        """Record a snapshot and its statistics, and write a checkpoint to ``model_dir``."""
        if saved.stats is not None:
            self.history_state.entries.append(saved.entry)
            self.history_state.best = self._best_epoch_rule.better(
                self.history_state.best, saved.stats
            )
        if saved.exact:
            self.resume = saved.snapshot
        has_trained = (saved.snapshot.epoch, saved.snapshot.global_step) != self._state.progress
        earlier = self._state.snapshot
        self._state.record(saved, self._selection, self.history_state)
        if has_trained:
            self._state.drop_calibration()
            self._state.record_data_versions(self._data_versions)
        self._note_trained_rows(saved)
        if self._folder is not None:
            try:
                self._folder.add(self._state.contents(saved.snapshot, self._packed))
                self._unwritten = None
            except CheckpointError as error:
                if self._unwritten is None:
                    logger.warning(
                        "%s\nTraining goes on, and the next is tried in its turn.", error
                    )
                self._unwritten = saved.snapshot
        kept = [self._state.snapshot, saved.snapshot]
        for snapshot in (earlier, self._latest):
            sharded_model.remove_unused(snapshot, kept, self._state.lent_folders)
        self._latest = saved.snapshot

    def _note_trained_rows(self, saved: Saved) -> None:
        """Record in the split which rows were trained on.

        An epoch that ``max_steps`` cut short has trained on only a fraction of the rows.
        """
        rows = sum(self.sample.rows_by_hash.values())
        seen = (saved.stats or {}).get("num_samples") or rows
        if rows:
            trained = self.sample.scaled(min(seen / rows, 1.0))
            self._state.record_trained(trained)
        if saved.stats is not None:
            self.sample = RowSample()

    def finish(self) -> None:
        """Retry the last checkpoint if writing it failed, as during a storage outage."""
        for pause in _RETRY_SECONDS:
            if self._unwritten is None or self._folder is None:
                return
            time.sleep(min(pause, self._state.settings.timeout / 4))
            try:
                return self._folder.add(self._state.contents(self._unwritten, self._packed))
            except CheckpointError as error:
                failure = error
        raise CheckpointError(
            f"{failure}\nTraining is complete and the estimator holds the weights: save them."
        ) from failure

    def write(self, snapshot: Snapshot, request: SaveRequest) -> None:
        """Write the checkpoint that a callback requested."""
        saved = self._state.contents(snapshot, self._packed)
        if request.weights_only:
            saved = checkpoints.weights_only(saved)
        run_files.save_for_callback(request, saved)


class _Events:
    """Routes the workers' events to the fit, the callbacks' handlers and the display."""

    def __init__(
        self,
        display: Display,
        run: _Fit | None = None,
        driver_callbacks: _DriverCallbacks | None = None,
    ) -> None:
        self.display = display
        self._run = run
        self._driver_callbacks = driver_callbacks
        self.handlers: list[DriverHandler] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, Saved) and self._run is not None:
            event = self._run.whole(event)
            self._run.take(event)
            for post in event.posts:
                save = functools.partial(self._run.write, event.snapshot)
                self.handlers[post.callback].receive(post.message, save)
            if event.stats is not None:
                self.display.end_epoch(event.snapshot.epoch, event.stats)
                if self._driver_callbacks is not None:
                    self._driver_callbacks.after_epoch(event.stats)
        elif isinstance(event, Post):
            self.handlers[event.callback].receive(event.message, lambda *_: None)
        else:
            self.display(event)
