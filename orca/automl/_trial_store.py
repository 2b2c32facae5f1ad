"""Keeps a search's trials: the Optuna study, their results, and the record for ``resume``."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState

from orca._model import structure
from orca._runtime import randomness, redaction
from orca._runtime.log import logger
from orca.automl._choices import Goal
from orca.automl._folder import SavedSearch, SearchFile, stored_name
from orca.automl._space import Drawn, Space
from orca.errors import CheckpointError

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_STORED = ("slot", "number", "state", "curve", "score", "seconds", "error", "structure")
# These repeat a config when they are asked for more than they have.
_EXHAUSTIVE = (optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler)


@dataclass
class Trial:
    """One trial of a search.

    ``slot`` is its position in the search, and has nothing to do with a ``TrialSlot``. If the trial
    is interrupted, another trial takes that position on resuming.
    """

    slot: int
    number: int
    drawn: Drawn
    # "running", "complete", "pruned", "failed" or "interrupted".
    state: str = "running"
    curve: list[float] = field(default_factory=list)
    score: float | None = None
    seconds: float = 0.0
    error: str | None = None
    # A description of what its creators built, if it has a score and the search has a file.
    structure: dict[str, str] | None = None

    @property
    def config(self) -> dict[str, Any]:
        """Its value for every key of the space."""
        return self.drawn.config


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class _StoppableStudy(optuna.Study):
    """A study whose ``stop`` only sets a flag.

    A sampler that has no config left calls ``stop``, which Optuna allows only within ``optimize``.
    """

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


class _Replay:
    """Stands in for an Optuna trial, and returns the parameter values of a saved trial."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored
        self.params: dict[str, Any] = {}
        self.distributions: dict[str, distributions.BaseDistribution] = {}

    def _suggest(self, name: str, distribution: distributions.BaseDistribution) -> Any:
        self.params[name] = distribution.to_external_repr(self._stored[stored_name(name)])
        self.distributions[name] = distribution
        return self.params[name]

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        return self._suggest(name, distributions.CategoricalDistribution(choices))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1) -> Any:
        return self._suggest(name, distributions.IntDistribution(low, high, step=step))

    def suggest_float(
        self, name: str, low: float, high: float, step: float | None = None, log: bool = False
    ) -> Any:
        return self._suggest(name, distributions.FloatDistribution(low, high, log, step))


def _replay(space: Space, seed: int, row: dict[str, Any]) -> tuple[_Replay, Drawn]:
    replay = _Replay(row["params"])
    return replay, space.draw(replay, randomness.derive(seed, row["slot"]))


def _computed(drawn: Drawn) -> str:
    return structure.digest(redaction.Secrets(drawn.config).shown(drawn.computed))


def example(space: Space) -> dict[str, Any]:
    """Draw a throwaway config, so that errors in a space show before any data is moved."""
    with _quietly():
        spare = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        return space.config(spare.ask(), 0)


def configs_in(space: Space, saved: SavedSearch) -> list[dict[str, Any]] | None:
    """Return the configs of a file's trials, or None if ``sample_from`` now gives other values."""
    configs = []
    for row in saved.record["trials"]:
        try:
            _, drawn = _replay(space, saved.record["seed"], row)
        except LookupError:
            return None
        if row["computed"] not in (None, _computed(drawn)):
            return None
        configs.append(drawn.config)
    return configs


class TrialStore:
    """Hands out trials and records their results. Any thread may ask, report and finish."""

    def __init__(
        self,
        name: str,
        sampler: optuna.samplers.BaseSampler,
        pruner: optuna.pruners.BasePruner,
        space: Space,
        goal: Goal,
        total: int,
        seed: int,
    ) -> None:
        self.space = space
        self.goal = goal
        self.total = total
        self.trials: list[Trial] = []
        self.best: Trial | None = None
        # The content of a checkpoint of the best trial's best epoch.
        self.checkpoint: dict[str, Any] | None = None
        self._seed = seed
        self._next_slot = 0
        self._resumed_slots: set[int] = set()
        self._running: dict[int, optuna.Trial] = {}
        self._file: SearchFile | None = None
        self._heading: Callable[[], dict[str, Any]] = dict
        # The number of trials in the file, and ``total`` if the search ended early on purpose.
        self._saved = (0, 0)
        self._lock = threading.RLock()
        storage = optuna.storages.InMemoryStorage()
        with _quietly():
            self.study = optuna.create_study(
                storage=storage,
                sampler=sampler,
                pruner=pruner,
                study_name=name,
                direction="maximize" if goal.higher else "minimize",
            )
        # The same study, for the search's own use.
        self._study = _StoppableStudy(name, storage, sampler, pruner)

    def keep_in(self, file: SearchFile, heading: Callable[[], dict[str, Any]]) -> None:
        """Save finished trials to ``file`` from now on. ``heading`` gives the search's identity."""
        self._file = file
        self._heading = heading

    @property
    def has_file(self) -> bool:
        """Whether the trials are saved to a file."""
        return self._file is not None

    def resume(self, saved: SavedSearch) -> None:
        """Load the trials of a saved search, in order to resume it."""
        for row in saved.record["trials"]:
            replay, drawn = _replay(self.space, self._seed, row)
            stored = {key: row[key] for key in _STORED}
            trial = Trial(**{**stored, "number": len(self.trials), "drawn": drawn})
            state = _STATES.get(trial.state, TrialState.FAIL)
            told = optuna.trial.create_trial(
                state=state,
                value=None if state == TrialState.FAIL else trial.score,
                params=replay.params,
                distributions=replay.distributions,
                intermediate_values=dict(enumerate(trial.curve, 1)),
                system_attrs=row["rungs"],
            )
            self._study.add_trial(told)
            self.trials.append(trial)
            self._resumed_slots.add(trial.slot)
            if row["number"] == saved.record["best"]:
                self.checkpoint = saved.checkpoint()
                self.best = trial
        self._saved = (len(self.trials), saved.record["ended_at"])
        if self.trials:
            self._study.sampler.reseed_rng()  # Or it would draw its first values again.

    @property
    def finished(self) -> list[Trial]:
        """The trials that need not run again."""
        return [each for each in self.trials if each.state in (*_STATES, "failed")]

    def ask(self) -> Trial | None:
        """Return the next trial, if any is left."""
        with self._lock, _quietly():
            while not self._study.is_stopped:
                while self._next_slot in self._resumed_slots:
                    self._next_slot += 1
                slot = self._next_slot
                if slot >= self.total:
                    return None
                point = self.space.fixed(slot)
                if point:
                    self._study.enqueue_trial(point)
                asked = self._study.ask()
                drawn = self.space.draw(asked, randomness.derive(self._seed, slot))
                is_repeat = self._is_repeat(asked)
                if point or not is_repeat:
                    self._next_slot += 1
                if is_repeat:
                    self._study.tell(asked, state=TrialState.FAIL)
                    continue
                trial = Trial(slot, asked.number, drawn)
                self.trials.append(trial)
                self._running[asked.number] = asked
                return trial
            return None

    def _is_repeat(self, asked: optuna.Trial) -> bool:
        """Whether an exhaustive sampler has returned a config that was already tried."""
        if not isinstance(self._study.sampler, _EXHAUSTIVE):
            return False
        earlier = self._study.get_trials(deepcopy=False)[: asked.number]
        params = asked.params
        return any(each.params == params for each in earlier)

    def report(self, trial: Trial, score: float) -> bool:
        """Note an epoch's score, and return whether it is the trial's best so far."""
        with self._lock:
            trial.curve.append(score)
            self._running[trial.number].report(score, len(trial.curve))
            if not math.isfinite(score) or not self._beats(score, trial):
                return False
            trial.score = score
            return True

    def _beats(self, score: float, other: Trial | None) -> bool:
        if other is None or other.score is None:
            return True
        return self.goal.sign(score) > self.goal.sign(other.score)

    def should_prune(self, trial: Trial) -> bool:
        """Whether a trial is not worth another epoch."""
        with self._lock:
            return bool(self._running[trial.number].should_prune())

    def finish(
        self, trial: Trial, state: str, checkpoint: Callable[[], dict[str, Any]] | None = None
    ) -> None:
        """Record how a trial ended. Its checkpoint is made only if it is the best."""
        with self._lock, _quietly():
            asked = self._running.pop(trial.number, None)
            if asked is None:
                return
            trial.state = state
            value = trial.score if state == "complete" else None
            self._study.tell(asked, value, _STATES.get(state, TrialState.FAIL))
            if state in _STATES and checkpoint is not None and trial.score is not None:
                if self._beats(trial.score, self.best):
                    self.checkpoint = checkpoint()
                    self.best = trial
            try:
                self.save()
            except (OSError, CheckpointError) as error:
                logger.warning("logs_dir cannot be written, and is tried again later: %s", error)

    def save(self, has_ended: bool = False) -> None:
        """Write the finished trials, if there is a file and it is out of date."""
        with self._lock:
            finished = self.finished
            ended_at = self.total if has_ended and len(finished) < self.total else 0
            if self._file is None or (len(finished), ended_at) == self._saved:
                return
            told = self._study.get_trials(deepcopy=False)
            record = {
                **self._heading(),
                "ended_at": ended_at,
                "seed": self._seed,
                "best": self.best.number if self.best else None,
                "trials": [_row(trial, told[trial.number]) for trial in finished],
            }
            self._file.write(record, self.best.slot if self.best else None, self.checkpoint)
            self._saved = (len(finished), ended_at)


def _row(trial: Trial, told: optuna.trial.FrozenTrial) -> dict[str, Any]:
    """Return a trial for the file. A choice is stored as its index, as it may hold a secret."""
    params = {}
    for name, value in told.params.items():
        distribution = told.distributions[name]
        if isinstance(distribution, distributions.CategoricalDistribution):
            value = distribution.to_internal_repr(value)
        params[stored_name(name)] = value
    row = {key: getattr(trial, key) for key in _STORED}
    rungs = {key: each for key, each in told.system_attrs.items() if "rung" in key}
    return {**row, "params": params, "computed": _computed(trial.drawn), "rungs": rungs}
