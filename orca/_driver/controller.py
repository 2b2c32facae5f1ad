"""Carries out ``fit``, ``evaluate`` and ``predict``. The estimator and the front ends use it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from orca._backends.group import Group
from orca._cluster import shipping
from orca._columnar.selection import Selection
from orca._driver import checkpoints
from orca._driver.display import Display
from orca._driver.supervisor import Supervisor
from orca._log import logger
from orca._model import checkpoint_file
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._protocol import FitPlan, Intake, Post, RunPlan, Saved
from orca._serving.bundle import FrozenModel
from orca._sources.sources import Source
from orca._training import statistics
from orca.data._xshards import XShards
from orca.learn.pytorch._history import History

# How often a long epoch is snapshotted.
SNAPSHOT_SECONDS = 60.0
_LOADER_KEYS = ("drop_last", "collate_fn", "sampler", "batch_sampler", "num_workers", "pin_memory")


class Controller:
    """An estimator's state on the driver."""

    def __init__(self, recipe: Recipe, settings: Settings, model_dir: str | None = None) -> None:
        self.supervisor = Supervisor(recipe, settings)
        self.model_dir = model_dir
        # The columns and the statistics of the last fit.
        self.selection = Selection()
        self.history = History()
        weakref.finalize(self, self.supervisor.release).atexit = False

    def fit(
        self,
        data: Source,
        validation: Source | None,
        plan: RunPlan,
        *,
        epochs: int,
        batch_size: int,
        max_steps: int | None = None,
        shuffle: bool = True,
        resume: bool = False,
        retries: int | None = None,
    ) -> History:
        """Train, going on from the latest snapshot whenever the workers are replaced."""
        supervisor = self.supervisor
        folder = None if self.model_dir is None else checkpoints.ModelDir(self.model_dir)
        run = _Fit(self, folder, data.selection)
        if resume and folder is not None and (found := folder.newest()) is not None:
            self.load(found[1], found[0], resume=True)
            run.history = History(found[1]["history"])
            run.resume = supervisor.snapshot if found[1]["resume"] else None
            logger.info("Resuming from %s.", found[0])
        now = supervisor.snapshot
        epoch, step = (now.epoch, now.global_step) if now else (0, 0)
        fit_plan = FitPlan(
            **vars(plan),
            last_epoch=epochs + (0 if resume else epoch),
            last_step=max_steps and max_steps + (0 if resume else step),
            snapshot_seconds=SNAPSHOT_SECONDS,
        )
        config = supervisor.recipe.config if data.is_shards else {}
        intakes = [
            Intake(
                "train",
                data.selection,
                batch_size,
                shuffle and config.get("shuffle", True),
                1.0 if validation is None else 0.75,
                {key: config[key] for key in _LOADER_KEYS if config.get(key) not in (None, 0)},
            )
        ]
        sources = [data]
        if validation is not None:
            sources.append(validation)
            intakes.append(Intake("validation", validation.selection, batch_size, False, 0.25))

        def work(group: Group) -> None:
            for source, intake in zip(sources, intakes, strict=True):
                source.deliver(group, intake)
            events.display.begin_training()
            group.call("fit", plan=fit_plan, resume=run.resume)

        with self._events(plan, sources, epoch, fit_plan.last_epoch, run) as events:
            supervisor.run(work, events, data.session, retries)
        return History(run.history)

    def evaluate(self, data: Source, plan: RunPlan, batch_size: int) -> Any:
        """Return the loss and the metrics."""

        def work(group: Group) -> Any:
            data.deliver(group, Intake("validation", data.selection, batch_size))
            return group.call("evaluate", plan=plan)[0]

        with self._events(plan, [data]) as events:
            return self.supervisor.run(work, events, data.session)

    def predict(self, data: Source, plan: RunPlan, batch_size: int) -> XShards:
        """Return the data with its predictions."""
        intake = Intake("validation", data.selection, batch_size)
        work = functools.partial(data.predict, intake=intake, plan=plan)
        with self._events(plan, [data]) as events:
            result, timings = self.supervisor.run(work, events, data.session)
        if plan.profile:
            result.profile = statistics.mean_timings(timings)
            logger.info("Profile of predict: %s", result.profile)
        return result

    def apply(self, function: Any, changes_state: bool = True) -> list[Any]:
        """Return ``function(operator)`` of each worker."""

        def work(group: Group) -> list[Any]:
            results = group.call("apply", function=function)
            if changes_state:
                self.supervisor.snapshot = group.call("snapshot")[0]
            return results

        return self.supervisor.run(work, Display())

    @contextlib.contextmanager
    def _events(
        self, plan: RunPlan, sources: list[Source], first: int = 0, last: int = 0, run: Any = None
    ) -> Iterator["_Events"]:
        settings = self.supervisor.settings
        if not settings.in_process:
            shipping.require_picklable({"callbacks": plan.callbacks, "info": plan.info})
        for source in sources:
            source.warm_up()
        events = _Events(Display(settings.use_tqdm, first, last), run)
        succeeded = False
        try:
            for callback in plan.callbacks:
                events.desks.append(callback._open_desk())
            yield events
            succeeded = True
        finally:
            events.display.close()
            for desk in filter(None, events.desks):
                desk.close(succeeded)

    def frozen(self) -> FrozenModel:
        """Return the model as it is now."""
        supervisor = self.supervisor
        return FrozenModel.of(supervisor.recipe, supervisor.settings, supervisor.current_snapshot())

    def get_model(self) -> Any:
        """Return a copy of the module, or of all the modules."""
        state = self.supervisor.current_snapshot().open()
        replica = self.supervisor.build_here(trainable=False)
        replica.load_state(state)
        modules = replica.modules
        return modules[0] if replica.container is None else replica.container(modules)

    def contents(self, snapshot: Snapshot | None = None) -> dict[str, Any]:
        """Return what a checkpoint would hold."""
        snapshot = snapshot or self.supervisor.current_snapshot()
        return checkpoints.contents(snapshot, self.supervisor, self.selection, self.history)

    def load(self, state: dict[str, Any], name: str, resume: bool = False) -> None:
        """Take over a checkpoint's content, or change nothing."""
        supervisor, columns = self.supervisor, state["columns"]
        snapshot = checkpoints.to_snapshot(state, supervisor, name, resume)
        if columns:
            old = supervisor.settings
            own_policy = old.handle_invalid != "error"
            supervisor.settings = dataclasses.replace(
                old,
                dtypes={**columns["dtypes"], **old.dtypes},
                handle_invalid=old.handle_invalid if own_policy else columns["handle_invalid"],
            )
            self.selection = Selection(columns["feature_cols"], columns["label_cols"])
            if supervisor.settings != old:
                supervisor.release()
        if not state["optimizers"] or not state["schedulers"]:
            supervisor.release()  # Workers would keep the state of parts that the file lacks.
        self.history = History(state["history"])
        supervisor.replace_snapshot(snapshot)


class _Fit:
    """What one ``fit`` has achieved so far."""

    def __init__(
        self, controller: Controller, folder: checkpoints.ModelDir | None, selection: Selection
    ) -> None:
        self._controller, self._folder, self._selection = controller, folder, selection
        self.history = History()
        # The snapshot of this fit that new workers go on from.
        self.resume: Snapshot | None = None

    def take(self, saved: Saved) -> None:
        controller = self._controller
        if saved.entry is not None:
            self.history.append(saved.entry)
        if saved.exact:
            controller.supervisor.snapshot = self.resume = saved.snapshot
        controller.selection, controller.history = self._selection, self.history
        if self._folder is not None:
            self._folder.add(controller.contents(saved.snapshot))

    def write(self, snapshot: Snapshot, location: str, weights_only: bool) -> None:
        state = self._controller.contents(snapshot)
        checkpoint_file.write(location, checkpoints.weights_only(state) if weights_only else state)


class _Events:
    """Sends each of the workers' events where it belongs."""

    def __init__(self, display: Display, run: _Fit | None) -> None:
        self.display, self._run = display, run
        self.desks: list[Any] = []

    def __call__(self, event: Any) -> None:
        if isinstance(event, Saved) and self._run is not None:
            self._run.take(event)
            for post in event.posts:
                save = functools.partial(self._run.write, event.snapshot)
                self.desks[post.callback].receive(post.message, save)
            if event.stats is not None:
                self.display.end_epoch(event.snapshot.epoch, event.stats)
        elif isinstance(event, Post):
            self.desks[event.callback].receive(event.message, None)
        else:
            self.display(event)
