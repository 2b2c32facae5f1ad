"""A search's trials: Optuna's study, what each came to, and the files that ``resume`` reads."""

import contextlib
import json
import math
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import TrialState

from orca import _files
from orca._log import logger
from orca._model import checkpoint_file, randomness
from orca.automl._choices import Goal
from orca.automl._space import Space
from orca.errors import CheckpointError

FORMAT_VERSION = 1
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_FILE = re.compile(r"search-(\d+)\.json")


@dataclass
class Trial:
    """One trial. Its slot is its place in the search, which another takes if it is interrupted."""

    slot: int
    number: int
    config: dict[str, Any]
    # "running", "complete", "pruned", "failed" or "interrupted".
    state: str = "running"
    curve: list[float] = field(default_factory=list)
    score: float | None = None
    seconds: float = 0.0
    error: str | None = None


class Folder:
    """The files of one search under ``logs_dir``. A new search leaves earlier ones as they are."""

    def __init__(self, location: str, resume: bool) -> None:
        filesystem, path = _files.locate(location)
        names = filesystem.ls(path, detail=False) if filesystem.exists(path) else []
        found = [int(m[1]) for each in names if (m := _FILE.fullmatch(each.rpartition("/")[2]))]
        self._stem = _files.join(
            location, f"search-{max(found, default=0) + (not resume or not found)}"
        )
        self.earlier = self._read() if resume and found else None
        _files.require_writable(location)

    def _read(self) -> dict[str, Any]:
        filesystem, path = _files.locate(location := f"{self._stem}.json")
        try:
            saved = dict(json.loads(filesystem.cat_file(path)))
            version = int(saved["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"{location} is damaged ({error!r}). Search without resume."
            ) from None
        if version > FORMAT_VERSION:
            raise CheckpointError(f"{location} has format version {version}. Upgrade orca.")
        return saved

    def best_of(self, number: int) -> str:
        """Return where a trial's checkpoint lies while it is the best."""
        return f"{self._stem}-trial-{number}.ckpt"

    def write(self, saved: dict[str, Any]) -> None:
        """Replace the list of trials."""
        _files.write_whole(f"{self._stem}.json", json.dumps(saved, indent=1).encode())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class Ledger:
    """Any thread may ask for a trial, report on it and finish it."""

    def __init__(
        self,
        study: dict[str, Any],
        space: Space,
        goal: Goal,
        total: int,
        facts: dict[str, Any],
        folder: Folder | None,
    ) -> None:
        """``study`` has Optuna's keywords, and ``facts`` what a resumed search must have too."""
        self.space, self.goal, self.total, self._facts, self._folder = (
            space,
            goal,
            total,
            facts,
            folder,
        )
        self.trials: list[Trial] = []
        self.best: Trial | None = None
        # The content of its checkpoint, and which trial's lies in the folder.
        self._checkpoint: dict[str, Any] | None = None
        self._written: int | None = None
        self._running: dict[int, optuna.Trial] = {}
        self._lock = threading.RLock()
        with _quietly():
            self.study = optuna.create_study(
                direction="maximize" if goal.higher else "minimize", **study
            )
        if folder is not None and folder.earlier is not None:
            self._take_up(folder.earlier)
        self._slots = iter(sorted(set(range(total)) - {each.slot for each in self.trials}))

    def _config(self, trial: Any, slot: int) -> dict[str, Any]:
        return self.space.config(trial, randomness.derive(self._facts["seed"], slot))

    def example(self) -> dict[str, Any]:
        """Return a config that is no trial's, to show a space's faults before any row moves."""
        with _quietly():
            spare = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
            return self._config(spare.ask(), 0)

    def _take_up(self, earlier: dict[str, Any]) -> None:
        for key, value in self._facts.items():
            if earlier["facts"].get(key) != value:
                raise ValueError(
                    f"The search in logs_dir had another {key}: {earlier['facts'].get(key)}. Pass "
                    "the same, or leave out resume."
                )
        for each in earlier["trials"]:
            params, kinds = each.pop("params"), each.pop("distributions")
            number, config = (
                len(self.trials),
                self._config(optuna.trial.FixedTrial(params), each["slot"]),
            )
            is_best = each["number"] == earlier["best"]
            self.trials.append(trial := Trial(**{**each, "number": number, "config": config}))
            state = _STATES.get(trial.state, TrialState.FAIL)
            told = optuna.trial.create_trial(
                state=state,
                value=None if state == TrialState.FAIL else trial.score,
                params=params,
                distributions={
                    n: optuna.distributions.json_to_distribution(k) for n, k in kinds.items()
                },
                intermediate_values=dict(enumerate(trial.curve, 1)),
                system_attrs=earlier["rungs"].get(str(each["number"]), {}),
            )
            self.study.add_trial(told)
            if is_best and self._folder is not None:
                self.best, self._written = trial, earlier["best_file"]
                self._checkpoint = checkpoint_file.read(self._folder.best_of(earlier["best_file"]))

    @property
    def finished(self) -> list[Trial]:
        """The trials that need not run again."""
        return [each for each in self.trials if each.state in (*_STATES, "failed")]

    @property
    def checkpoint(self) -> dict[str, Any] | None:
        """The content of a checkpoint of the best trial's best epoch."""
        return self._checkpoint

    def ask(self) -> Trial | None:
        """Return the next trial, if any is left."""
        with self._lock, _quietly():
            if (slot := next(self._slots, None)) is None:
                return None
            if fixed := self.space.fixed(slot):
                self.study.enqueue_trial(fixed)
            asked = self.study.ask()
            self.trials.append(trial := Trial(slot, asked.number, self._config(asked, slot)))
            self._running[asked.number] = asked
            return trial

    def report(self, trial: Trial, score: float) -> bool:
        """Note an epoch's score, and return whether it is the trial's best so far."""
        with self._lock:
            trial.curve.append(score)
            self._running[trial.number].report(score, len(trial.curve))
            better = math.isfinite(score) and (
                trial.score is None or self.goal.sign(score) > self.goal.sign(trial.score)
            )
            trial.score = score if better else trial.score
            return better

    def should_prune(self, trial: Trial) -> bool:
        """Whether a trial is not worth another epoch."""
        with self._lock:
            return bool(self._running[trial.number].should_prune())

    def finish(
        self, trial: Trial, state: str, checkpoint: Callable[[], dict[str, Any]] | None = None
    ) -> None:
        """Record how a trial ended. Its checkpoint is made only if it is the best."""
        with self._lock, _quietly():
            if (asked := self._running.pop(trial.number, None)) is None:
                return
            trial.state, sign = state, self.goal.sign
            self.study.tell(
                asked,
                trial.score if state == "complete" else None,
                _STATES.get(state, TrialState.FAIL),
            )
            if state in _STATES and checkpoint is not None and trial.score is not None:
                if self.best is None or sign(trial.score) > sign(self.best.score or 0.0):
                    self.best, self._checkpoint = trial, checkpoint()
            try:
                self.save()
            except (OSError, CheckpointError) as error:
                logger.warning("logs_dir cannot be written, and is tried again later: %s", error)

    def save(self) -> None:
        """Write the finished trials, after the checkpoint of the best."""
        if (folder := self._folder) is None:
            return
        with self._lock:
            stale, frozen = self._written, self.study.get_trials(deepcopy=False)
            if self.best and self._checkpoint and self.best.slot != self._written:
                checkpoint_file.write(folder.best_of(self.best.slot), self._checkpoint)
            rows, as_json = [], optuna.distributions.distribution_to_json
            for trial in self.finished:
                row = {k: v for k, v in vars(trial).items() if k != "config"}
                kinds = {n: as_json(k) for n, k in frozen[trial.number].distributions.items()}
                rows.append(row | {"params": frozen[trial.number].params, "distributions": kinds})
            rungs = {
                each.number: {k: v for k, v in each.system_attrs.items() if "rung" in k}
                for each in frozen
            }
            best = {
                "best": self.best and self.best.number,
                "best_file": self.best and self.best.slot,
            }
            folder.write(
                {
                    "format_version": FORMAT_VERSION,
                    "facts": self._facts,
                    **best,
                    "trials": rows,
                    "rungs": rungs,
                }
            )
            self._written = self.best.slot if self.best else None
            if stale not in (None, self._written):
                filesystem, path = _files.locate(folder.best_of(stale or 0))
                with contextlib.suppress(OSError):
                    filesystem.rm_file(path)
