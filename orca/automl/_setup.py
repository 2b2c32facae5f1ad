"""What all trials of a search share: the seed, the data, and the trial slots that hold it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orca._driver.driver import Driver
from orca._driver.estimator import PyTorchRayEstimator
from orca._driver.trial_slots import SearchData, TrialSlot
from orca._training.protocol import Emit
from orca._workers.jobs.reads import Path, Rehearsal, Rehearse, WatchedRecipe
from orca.errors import OrcaError


def driver_of(estimator: PyTorchRayEstimator) -> Driver:
    """Return an estimator's ``Driver``."""
    return estimator._driver  # noqa: SLF001


@dataclass(frozen=True)
class Setup:
    """The shared resources of a search. No worker starts until a slot's ``get_ready``."""

    seed: int
    # Whether rows are held out by the "exact" hash, because the resumed search did so.
    has_old_split: bool
    # Makes an estimator of a trial's config; if ``apart``, one that may build on the driver.
    estimator: Callable[..., PyTorchRayEstimator]
    search_data: SearchData
    trial_slots: list[TrialSlot]

    def rehearse(
        self, trial_slot: TrialSlot, on_event: Emit, config: dict[str, Any], paths: list[Path]
    ) -> Rehearsal | None:
        """Build a config's model on a slot, and note which of ``paths`` its creators read.

        Return None if the model cannot be built.
        """
        trial_slot.get_ready(on_event)
        try:
            state = driver_of(self.estimator(config)).state
            trial_slot.equip(state)
            job = Rehearse(WatchedRecipe.of(state.recipe, paths), state.settings)
            ranks = trial_slot.ask(job, on_event)
        except (OrcaError, ValueError, TypeError):  # A trial with such a config will say why.
            return None
        read = {path for rank in ranks for path in rank.read}
        return Rehearsal(read, any(rank.is_kept for rank in ranks), ranks[0].structure)

    def close(self) -> None:
        """Release the workers of all trial slots."""
        for trial_slot in self.trial_slots:
            trial_slot.close()
