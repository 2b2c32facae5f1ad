"""Runs a search. Each trial slot has a thread that takes trials, fits them and records them."""

import copy
import dataclasses
import functools
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from orca._driver.history_state import HistoryState
from orca._driver.trial_slots import TrialSlot
from orca._model.snapshot import Snapshot
from orca._runtime import files, redaction
from orca._runtime.arguments import suggest
from orca._runtime.log import logger
from orca._workers.jobs.identity import DescribeReplica
from orca._workers.jobs.reads import Path, ReportReads, WatchedRecipe
from orca.automl._choices import Goal
from orca.automl._display import Progress, TrialDisplay
from orca.automl._setup import Setup, driver_of
from orca.automl._space import BATCH_SIZE
from orca.automl._trial_store import Trial, TrialStore
from orca.automl._unread import UnreadKeys
from orca.errors import ClusterError
from orca.learn.pytorch.callbacks import DriverCallback, MLflowCallback, TensorBoardCallback
from orca.learn.pytorch.callbacks._base import open_handler

# If this many trials have ended and all of them raised, their configs are not the cause.
_FIRST_TRIALS = 3
_JOIN_SECONDS = 10.0


class _HaltedError(BaseException):
    """Aborts a trial slot's current call once the search has halted."""


@dataclass(frozen=True)
class SearchPlan:
    """The settings that all trials share, and the conditions that end the search early."""

    # What all trials have in their config, and the keywords of their ``fit``.
    config: dict[str, Any]
    fit: dict[str, Any]
    unread: UnreadKeys
    threshold: float | None
    time_limit: float | None

    def secrets(self, trial: Trial) -> redaction.Secrets:
        """Return the redactor for the secrets in a trial's full config."""
        return redaction.Secrets({**self.config, **trial.config})


class Search:
    """Runs the trials of one ``AutoEstimator.fit`` call."""

    def __init__(
        self, plan: SearchPlan, store: TrialStore, setup: Setup, progress: Progress
    ) -> None:
        self._plan = plan
        self._store = store
        self._setup = setup
        self._search_data = setup.search_data
        self._trial_slots = setup.trial_slots[: max(store.total - len(store.finished), 1)]
        self._progress = progress
        self._deadline = time.monotonic() + (plan.time_limit or math.inf)
        # ``_stopping`` keeps new trials from starting, and ends running ones after their epoch.
        # ``_halted`` aborts them.
        self._stopping = store.best is not None and self._reaches(store.best.score)
        self._halted = False
        self._failed_slots = 0
        self._busy: set[TrialSlot] = set()
        self._trial_errors: list[Exception] = []
        self._fatal_error: BaseException | None = None
        self._parent_run: dict[str, Any] | None = None
        self._beginning = threading.Lock()
        self._has_begun = False

    def _reaches(self, score: float | None) -> bool:
        sign = self._store.goal.sign
        threshold = self._plan.threshold
        return threshold is not None and score is not None and sign(score) >= sign(threshold)

    def run(self) -> None:
        """Run the remaining trials. After Ctrl-C, the store keeps those that finished."""
        loggers = [each for each in self._plan.fit["callbacks"] if isinstance(each, MLflowCallback)]
        handler = open_handler(loggers[0]) if loggers else None
        succeeded = False
        threads = [
            threading.Thread(target=self._run_slot, args=(each,), daemon=True)
            for each in self._trial_slots
        ]
        try:
            if handler is not None:
                handler.begin({}, {"metric": self._store.goal.key, "trials": self._store.total})
                self._parent_run = _active_run()
            if not self._stopping and len(self._store.finished) < self._store.total:
                self._search_data.warm_up()
                for thread in threads:
                    thread.start()
            while any(thread.is_alive() for thread in threads) and not self._is_over():
                time.sleep(0.05)
                self._progress.flush()
            self._conclude()
            if handler is not None and (best := self._store.best) is not None:
                shown = self._plan.secrets(best).shown(best.config)
                handler.begin({f"best_{key}": each for key, each in shown.items()}, {})
                handler.receive((0, {f"best_{self._store.goal.key}": best.score}), lambda *_: None)
            succeeded = True
        finally:
            self._end(threads, force=not succeeded)
            if handler is not None:
                handler.close(succeeded)

    def _is_over(self) -> bool:
        store = self._store
        if store.trials and time.monotonic() > self._deadline:
            self._stopping = True
        if self._halted:
            return True
        if self._busy:
            return False
        return self._stopping or len(store.finished) >= store.total

    def _conclude(self) -> None:
        """Raise if the search has failed. Otherwise record that it has ended."""
        if self._fatal_error is not None:
            raise self._fatal_error
        if self._store.best is None:
            if self._trial_errors:
                raise self._trial_errors[-1]
            errors = [each.error for each in self._store.trials if each.error]
            reason = errors[-1] if errors else "all were pruned"
            raise ValueError(f"No trial gave a {self._store.goal.key}: {reason}")
        self._store.save(has_ended=True)

    def _end(self, threads: list[threading.Thread], force: bool) -> None:
        self._halted = True
        for trial in list(self._store.trials):
            self._store.finish(trial, "interrupted")
        deadline = time.monotonic() + _JOIN_SECONDS
        for trial_slot, thread in zip(self._trial_slots, threads, strict=True):
            if thread.is_alive():  # It ends at its next event.
                thread.join(max(deadline - time.monotonic(), 0))
            trial_slot.close(force)
        self._progress.close()

    def _check_halted(self) -> None:
        if self._halted:
            raise _HaltedError

    def _run_slot(self, trial_slot: TrialSlot) -> None:
        """Run trials on one slot until the search is over. This is the body of its thread."""
        display = TrialDisplay(self._progress, self._check_halted)
        try:
            trial_slot.get_ready(display)
            self._begin(trial_slot, display)
            while not (self._stopping or self._halted):
                trial_slot.get_ready(display)
                self._busy.add(trial_slot)
                if self._stopping or self._halted:
                    break
                trial = self._store.ask()
                if trial is None:
                    break
                self._run_trial(trial, trial_slot, display)
                self._progress.note(trial)
                self._busy.discard(trial_slot)
        except _HaltedError:
            pass
        except BaseException as error:
            self._on_slot_failure(trial_slot, error)
        finally:
            self._busy.discard(trial_slot)
            trial_slot.close(force=self._halted)

    def _begin(self, trial_slot: TrialSlot, display: TrialDisplay) -> None:
        """Check for unread keys on the first slot that is ready, while the other slots wait."""
        with self._beginning:
            self._check_halted()
            if not self._has_begun:
                rehearse = functools.partial(self._setup.rehearse, trial_slot, display)
                self._plan.unread.check_creators(rehearse)
                self._has_begun = True

    def _on_slot_failure(self, trial_slot: TrialSlot, error: BaseException) -> None:
        """Handle a slot's failure: continue if the cluster only lacked room, or else halt."""
        self._failed_slots += 1
        if (
            isinstance(error, ClusterError)
            and self._store.trials
            and self._failed_slots < len(self._trial_slots)
        ):
            logger.warning("Fewer trials run at once than planned. %s", error)
        else:
            self._fatal_error = self._fatal_error or error
            self._halted = True

    def _run_trial(self, trial: Trial, trial_slot: TrialSlot, display: TrialDisplay) -> None:
        """Fit one trial, and record its outcome in the store."""
        plan = self._plan
        store = self._store
        start = time.monotonic()
        best: tuple[Snapshot, HistoryState] | None = None
        pruned = False
        watched = plan.unread.paths
        read: list[set[Path]] = []

        def after_epoch(stats: dict[str, Any]) -> bool:
            """Record the epoch's score, and return whether the trial should stop."""
            nonlocal best, pruned
            self._check_halted()
            if store.report(trial, _score(stats, store.goal)):
                assert state.snapshot is not None
                entries = [*state.history_state.entries]
                history = dataclasses.replace(state.history_state, entries=entries)
                best = (state.snapshot, history)
            if self._reaches(trial.score) or time.monotonic() > self._deadline:
                self._stopping = True
            if not self._stopping and len(trial.curve) < plan.fit["epochs"]:
                pruned = store.should_prune(trial)
            return self._stopping or pruned

        def checkpoint() -> dict[str, Any]:
            assert best is not None
            state.rewind(*best)
            return {**state.contents(), "resume": None}

        try:
            estimator = self._setup.estimator(trial.config)
            driver = driver_of(estimator)
            driver.display = display
            state = driver.state
            if watched:
                state.use_recipe(WatchedRecipe.of(state.recipe, watched))
            keywords = self._fit_keywords(trial, DriverCallback(after_epoch))
            trial_slot.run(driver, lambda: estimator.fit(self._search_data.train, **keywords))
            if store.has_file:
                trial.structure = trial_slot.ask(DescribeReplica(), display)[0]
            if watched:
                read = trial_slot.ask(ReportReads(), display)
            if pruned:
                ending = "pruned"
            elif best:
                ending = "complete"
            else:
                ending = "failed"
            trial.error = None if best else f"{store.goal.key} was not finite in any epoch."
        except Exception as error:
            self._check_halted()
            ending = "failed"
            text = plan.secrets(trial).in_text(str(error) or repr(error))
            trial.error = text.partition("\n")[0]
            if not isinstance(error.__cause__, FloatingPointError):
                self._trial_errors[_FIRST_TRIALS:] = []
                self._trial_errors.append(error)
        if read:
            plan.unread.check_trial(set().union(*read), is_whole=ending == "complete")
        trial.seconds = time.monotonic() - start
        store.finish(trial, ending, checkpoint)
        if len(self._trial_errors) == len(store.finished) == _FIRST_TRIALS:
            self._fatal_error = self._trial_errors[0]
            self._halted = True

    def _fit_keywords(self, trial: Trial, after_epoch: DriverCallback) -> dict[str, Any]:
        keywords = dict(self._plan.fit)
        if BATCH_SIZE in trial.config:
            keywords[BATCH_SIZE] = trial.config[BATCH_SIZE]
        callbacks = [self._for_trial(each, trial) for each in keywords["callbacks"]]
        keywords["callbacks"] = [*callbacks, after_epoch]
        keywords["validation_data"] = self._search_data.held_out
        return keywords

    def _for_trial(self, callback: Any, trial: Trial) -> Any:
        """Return the callback for one trial. A logger is copied to log that trial separately."""
        if isinstance(callback, TensorBoardCallback):
            callback = copy.copy(callback)
            callback.log_dir = files.join(callback.log_dir, f"trial-{trial.number}")
        elif isinstance(callback, MLflowCallback):
            callback = copy.copy(callback)
            callback._new_run = {  # noqa: SLF001
                "run_name": f"trial-{trial.number}",
                **(self._parent_run or {}),
            }
        return callback


def _score(stats: dict[str, Any], goal: Goal) -> float:
    score = goal.score_in(stats)
    if score is None:
        hint = suggest(goal.key, stats)
        raise ValueError(f"The search's metric is {goal.key!r}, which fit lacks. {hint}")
    return score


def _active_run() -> dict[str, Any] | None:
    """Return the arguments of ``mlflow.start_run`` for a child of the active run, if any."""
    import mlflow

    run = mlflow.active_run()
    if run is None:
        return None
    return {
        "parent_run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "nested": True,
    }
