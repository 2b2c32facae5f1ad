"""Runs a search: one thread a lane, which asks for a trial, fits it and tells how it went."""

import copy
import dataclasses
import functools
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from orca import _files, _secrets
from orca._arguments import suggest
from orca._driver.chronicle import Chronicle
from orca._driver.lanes import Lane
from orca._jobs.identity import DescribeReplica
from orca._jobs.reads import Path, ReportReads, WatchedRecipe
from orca._log import logger
from orca._model.snapshot import Snapshot
from orca.automl._choices import Goal
from orca.automl._display import Progress, TrialDisplay
from orca.automl._ledger import Ledger, Trial
from orca.automl._setup import Setup, driver_of
from orca.automl._space import BATCH_SIZE
from orca.automl._unread import UnreadKeys
from orca.errors import ClusterError
from orca.learn.pytorch.callbacks import DriverCallback, MLflowCallback, TensorBoardCallback
from orca.learn.pytorch.callbacks._base import open_desk

# If so many trials have ended, and all by raising, the fault is not in their configs.
_FIRST = 3
_JOIN_SECONDS = 10.0


class _HaltedError(BaseException):
    """Ends a lane's call, which the search no longer needs."""


@dataclass(frozen=True)
class Plan:
    """What each trial is, and when the search ends early."""

    # What all trials have in their config, and the keywords of their ``fit``.
    config: dict[str, Any]
    fit: dict[str, Any]
    unread: UnreadKeys
    threshold: float | None
    time_limit: float | None

    def secrets(self, trial: Trial) -> _secrets.Secrets:
        """Return what hides the secrets in a trial's whole config."""
        return _secrets.Secrets({**self.config, **trial.config})


class Search:
    """One ``fit`` of an AutoEstimator."""

    def __init__(self, plan: Plan, ledger: Ledger, setup: Setup, progress: Progress) -> None:
        self._plan = plan
        self._ledger = ledger
        self._setup = setup
        self._provisions = setup.provisions
        self._lanes = setup.lanes[: max(ledger.total - len(ledger.finished), 1)]
        self._progress = progress
        self._deadline = time.monotonic() + (plan.time_limit or math.inf)
        # Once it is enough no trial begins, and once it is halted none goes on.
        self._enough = ledger.best is not None and self._reaches(ledger.best.score)
        self._halted, self._retired = False, 0
        self._busy: set[Lane] = set()
        self._raised: list[Exception] = []
        self._fault: BaseException | None = None
        self._parent: dict[str, Any] | None = None
        self._beginning = threading.Lock()
        self._has_begun = False

    def _reaches(self, score: float | None) -> bool:
        sign, threshold = self._ledger.goal.sign, self._plan.threshold
        return threshold is not None and score is not None and sign(score) >= sign(threshold)

    def run(self) -> None:
        """Run the trials that are left. After Ctrl-C, the ledger has those that finished."""
        loggers = [each for each in self._plan.fit["callbacks"] if isinstance(each, MLflowCallback)]
        desk, succeeded = open_desk(loggers[0]) if loggers else None, False
        threads = [
            threading.Thread(target=self._drive, args=(each,), daemon=True) for each in self._lanes
        ]
        try:
            if desk is not None:
                desk.begin({}, {"metric": self._ledger.goal.key, "trials": self._ledger.total})
                self._parent = _active_run()
            if not self._enough and len(self._ledger.finished) < self._ledger.total:
                self._provisions.warm_up()
                for thread in threads:
                    thread.start()
            while any(thread.is_alive() for thread in threads) and not self._is_over():
                time.sleep(0.05)
                self._progress.flush()
            self._check()
            if desk is not None and (best := self._ledger.best) is not None:
                shown = self._plan.secrets(best).shown(best.config)
                desk.begin({f"best_{key}": each for key, each in shown.items()}, {})
                desk.receive((0, {f"best_{self._ledger.goal.key}": best.score}), lambda *_: None)
            succeeded = True
        finally:
            self._end(threads, force=not succeeded)
            if desk is not None:
                desk.close(succeeded)

    def _is_over(self) -> bool:
        ledger = self._ledger
        self._enough |= time.monotonic() > self._deadline and bool(ledger.trials)
        return self._halted or (
            not self._busy and (self._enough or len(ledger.finished) >= ledger.total)
        )

    def _check(self) -> None:
        if self._fault is not None:
            raise self._fault
        if self._ledger.best is None:
            if self._raised:
                raise self._raised[-1]
            errors = [each.error for each in self._ledger.trials if each.error] or [
                "all were pruned"
            ]
            raise ValueError(f"No trial gave a {self._ledger.goal.key}: {errors[-1]}")
        self._ledger.save(has_ended=True)

    def _end(self, threads: list[threading.Thread], force: bool) -> None:
        self._halted = True
        for trial in list(self._ledger.trials):
            self._ledger.finish(trial, "interrupted")
        deadline = time.monotonic() + _JOIN_SECONDS
        for lane, thread in zip(self._lanes, threads, strict=True):
            if thread.is_alive():  # It ends at its next event.
                thread.join(max(deadline - time.monotonic(), 0))
            lane.close(force)
        self._progress.close()

    def _check_halted(self) -> None:
        if self._halted:
            raise _HaltedError

    def _drive(self, lane: Lane) -> None:
        display = TrialDisplay(self._progress, self._check_halted)
        try:
            lane.get_ready(display)
            self._begin(lane, display)
            while not (self._enough or self._halted):
                lane.get_ready(display)
                self._busy.add(lane)
                if self._enough or self._halted or (trial := self._ledger.ask()) is None:
                    break
                self._try(trial, lane, display)
                self._progress.note(trial)
                self._busy.discard(lane)
        except _HaltedError:
            pass
        except BaseException as error:
            self._lost(lane, error)
        finally:
            self._busy.discard(lane)
            lane.close(force=self._halted)

    def _begin(self, lane: Lane, display: TrialDisplay) -> None:
        """Have the first lane that is ready check the space's keys, while the others wait."""
        with self._beginning:
            self._check_halted()
            if not self._has_begun:
                rehearse = functools.partial(self._setup.rehearse, lane, display)
                self._plan.unread.check_creators(rehearse)
                self._has_begun = True

    def _lost(self, lane: Lane, error: BaseException) -> None:
        """Go on with the other lanes if this one only found no room, and else end the search."""
        self._retired += 1
        if (
            isinstance(error, ClusterError)
            and self._ledger.trials
            and self._retired < len(self._lanes)
        ):
            logger.warning("Fewer trials run at once than planned. %s", error)
        else:
            self._fault, self._halted = self._fault or error, True

    def _try(self, trial: Trial, lane: Lane, display: TrialDisplay) -> None:
        plan, ledger, start = self._plan, self._ledger, time.monotonic()
        best: list[tuple[Snapshot, Chronicle]] = []
        pruned = False
        watched = plan.unread.paths
        read: list[set[Path]] = []

        def judge(stats: dict[str, Any]) -> bool:
            nonlocal pruned
            self._check_halted()
            if ledger.report(trial, _score(stats, ledger.goal)):
                assert state.snapshot is not None
                best[:] = [
                    (
                        state.snapshot,
                        dataclasses.replace(state.chronicle, entries=[*state.chronicle.entries]),
                    )
                ]
            self._enough |= self._reaches(trial.score) or time.monotonic() > self._deadline
            if not self._enough and len(trial.curve) < plan.fit["epochs"]:
                pruned = ledger.should_prune(trial)
            return self._enough or pruned

        def checkpoint() -> dict[str, Any]:
            snapshot, state.chronicle = best[0]
            return {**state.contents(snapshot), "resume": None}

        try:
            sized = {key: each for key, each in trial.config.items() if key == BATCH_SIZE}
            estimator = self._setup.estimator(trial.config)
            driver = driver_of(estimator)
            driver.display = display
            state = driver.state
            if watched:
                state.recipe = WatchedRecipe.of(state.recipe, watched)
            callbacks = [
                *(self._own(each, trial) for each in plan.fit["callbacks"]),
                DriverCallback(judge),
            ]
            given = {
                **plan.fit,
                **sized,
                "callbacks": callbacks,
                "validation_data": self._provisions.held_out,
            }
            lane.run(driver, lambda: estimator.fit(self._provisions.train, **given))
            if ledger.has_file:
                trial.structure = lane.ask(DescribeReplica(), display)[0]
            if watched:
                read = lane.ask(ReportReads(), display)
            ending = "pruned" if pruned else "complete" if best else "failed"
            trial.error = None if best else f"{ledger.goal.key} was not finite in any epoch."
        except Exception as error:
            self._check_halted()
            ending = "failed"
            text = plan.secrets(trial).in_text(str(error) or repr(error))
            trial.error = text.partition("\n")[0]
            if not isinstance(error.__cause__, FloatingPointError):
                self._raised[_FIRST:] = []
                self._raised.append(error)
        if read:
            plan.unread.check_trial(set().union(*read), is_whole=ending == "complete")
        trial.seconds = time.monotonic() - start
        ledger.finish(trial, ending, checkpoint)
        if len(self._raised) == len(ledger.finished) == _FIRST:
            self._fault, self._halted = self._raised[0], True

    def _own(self, callback: Any, trial: Trial) -> Any:
        """Return a logger that keeps this trial apart from the others."""
        if isinstance(callback, TensorBoardCallback):
            callback = copy.copy(callback)
            callback.log_dir = _files.join(callback.log_dir, f"trial-{trial.number}")
        elif isinstance(callback, MLflowCallback):
            callback = copy.copy(callback)
            vars(callback)["_new_run"] = {
                "run_name": f"trial-{trial.number}",
                **(self._parent or {}),
            }
        return callback


def _score(stats: dict[str, Any], goal: Goal) -> float:
    score = goal.score_in(stats)
    if score is None:
        hint = suggest(goal.key, stats)
        raise ValueError(f"The search's metric is {goal.key!r}, which fit lacks. {hint}")
    return score


def _active_run() -> dict[str, Any] | None:
    import mlflow

    run = mlflow.active_run()
    return run and {
        "parent_run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "nested": True,
    }
