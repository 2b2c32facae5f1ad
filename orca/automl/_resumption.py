"""Finds the saved search in ``logs_dir`` that ``resume=True`` continues."""

import math
from collections.abc import Callable
from typing import Any

from orca._driver import fit_data, identity
from orca._driver.display import Display
from orca._driver.identity import Parts
from orca._runtime.arguments import DefaultInt
from orca._runtime.log import logger
from orca._training.protocol import RunPlan, Stats
from orca.automl import _facts, _identity
from orca.automl._folder import SavedSearch, saved_searches
from orca.automl._identity import SearchJob
from orca.automl._setup import Setup, driver_of
from orca.automl._space import BATCH_SIZE
from orca.automl._trial_store import configs_in
from orca.errors import CheckpointError, DataError, WorkerError
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks._base import Callback

# Another device or number of threads gives a slightly different score.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-7
_USUAL_BATCH = DefaultInt(32)


def users_callbacks(callbacks: list[Callback]) -> list[Callback]:
    """Return the callbacks whose classes are not orca's own."""
    return [each for each in callbacks if not type(each).__module__.startswith("orca.")]


class Resumption:
    """Compares a job with the saved searches in a folder, newest first, on one trial slot."""

    def __init__(self, job: SearchJob, setup: Setup, set_up: Callable[[int, bool], Setup]) -> None:
        """``set_up(seed, has_old_split)`` builds the setup for another seed or split."""
        self.setup = setup
        self._job = job
        self._set_up = set_up
        self._arguments = job.arguments()
        self._fingerprints: Parts = {}
        self._display = Display()

    def find(self, folder: str) -> SavedSearch | None:
        """Return the newest saved search of the same job, or None.

        Afterwards ``setup`` has the seed and split for that search, or else those for a new one.
        """
        reasons = []
        for saved in saved_searches(folder):
            if saved.record["best"] is None:  # It has nothing that is worth keeping.
                continue
            if differing := self._differences(saved):
                names = ", ".join(differing)
                reasons.append(f"{saved.location} is from another job, as these differ: {names}")
                continue
            if reason := self._reason_to_distrust(saved):
                reasons.insert(0, f"{saved.location} has finished, and {reason}")
                break
            logger.info("Resuming from %s.", saved.location)
            return saved
        if reasons:
            logger.warning("%s. A new search begins beside it.", reasons[0])
        self._use(self.setup.seed, has_old_split=False)
        return None

    def _use(self, seed: int, has_old_split: bool) -> None:
        has_old_split = has_old_split and self.setup.search_data.holds_out
        if (seed, has_old_split) != (self.setup.seed, self.setup.has_old_split):
            self.setup.close()
            self.setup = self._set_up(seed, has_old_split)

    def _differences(self, saved: SavedSearch) -> list[str]:
        """Return what differs. The checks that cost least come first."""
        record = saved.record
        if differing := self._other_arguments(record):
            return differing
        rows = record["rows"] or {}
        for name, fingerprint in self._fingerprints.items():
            if rows.get(name, fingerprint) != fingerprint:
                return [name]
        configs = configs_in(self._job.space, saved)
        if configs is None:
            return ["what sample_from gives"]

        self._use(record["seed"], record["has_old_split"])
        self.setup.search_data.warm_up()
        self.setup.trial_slots[0].get_ready(self._display)
        self._fingerprints = self.setup.search_data.fingerprints
        if rows:
            if differing := identity.differences(_identity.of_rows(self.setup.search_data), rows):
                return differing
        if differing := self._other_structure(record["trials"], configs):
            return differing
        return self._other_score(saved, configs)

    def _other_arguments(self, record: dict[str, Any]) -> list[str]:
        """Return the names of the arguments that differ from those of the saved search."""
        if record["job"] is not None:
            return identity.differences(self._arguments, record["job"])
        return _facts.differences(self._job, record["facts"])

    def _other_structure(
        self, trials: list[dict[str, Any]], configs: list[dict[str, Any]]
    ) -> list[str]:
        """Rebuild each scored trial's model, and return what differs from the saved structure.

        One trial is not enough, since a config may choose among several models.
        """
        for row, config in zip(trials, configs, strict=True):
            if row["structure"] is None:
                continue
            built = self.setup.rehearse(self.setup.trial_slots[0], self._display, config, [])
            if built is None:
                return ["the creators, which now raise"]
            if differing := identity.differences(built.structure, row["structure"]):
                return differing
        return []

    def _other_score(self, saved: SavedSearch, configs: list[dict[str, Any]]) -> list[str]:
        """Evaluate the best weights again, and return a reason if their score has changed.

        This detects changed code, which no checksum does.
        """
        job = self._job
        has_own_steps = job.recipe.operator is not TrainingOperator
        may_differ = has_own_steps or bool(users_callbacks(job.fit["callbacks"]))
        if may_differ and self._knows_rows(saved):
            return []
        trials = saved.record["trials"]
        place = [row["number"] for row in trials].index(saved.record["best"])
        checkpoint = saved.checkpoint()
        try:
            stats = self._evaluate(configs[place], checkpoint, saved.location)
        except (CheckpointError, DataError, WorkerError):
            return ["the model, the optimizer or the data, which the best trial no longer suits"]
        score = job.goal.score_in(stats)
        if score is None:  # Such as train_loss.
            return []
        earlier = trials[place]["score"]
        if math.isclose(score, earlier, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE):
            return []
        return [f"the data or the code, since the best trial scored {earlier:g} and now {score:g}"]

    def _evaluate(self, config: dict[str, Any], checkpoint: dict[str, Any], name: str) -> Stats:
        fit = self._job.fit
        trial_slot = self.setup.trial_slots[0]
        driver = driver_of(self.setup.estimator(config, apart=True))
        plan = RunPlan([], dict(fit.get("info") or {}))
        batch_size = config.get(BATCH_SIZE) or fit.get(BATCH_SIZE) or _USUAL_BATCH

        def evaluate() -> Any:
            driver.load(checkpoint, name)
            return driver.evaluate(self.setup.search_data.held_out, plan, batch_size)

        trial_slot.get_ready(self._display)
        stats: Stats = trial_slot.run(driver, evaluate)
        return stats

    def _knows_rows(self, saved: SavedSearch) -> bool:
        rows = saved.record["rows"]
        return rows is not None and fit_data.UNKNOWN not in rows.values()

    def _reason_to_distrust(self, saved: SavedSearch) -> str:
        """Return why a finished search cannot be trusted as this job's result, or "" if it can."""
        record = saved.record
        is_finished = max(len(record["trials"]), record["ended_at"]) >= self._job.total
        if not is_finished or self._knows_rows(saved):
            return ""
        if record["rows"] is not None:
            return "a data creator does not show whether its rows are the same"
        if self.setup.search_data.holds_out and self._job.goal.key.startswith("val_"):
            return ""  # A share of these very rows has given the same score.
        return "does not record which data it was trained on"
