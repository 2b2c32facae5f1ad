"""A model as it was at one moment, which can predict wherever it is unpickled."""

import dataclasses
from dataclasses import dataclass

import torch

from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot


@dataclass(frozen=True)
class Bundle:
    """The code, and a snapshot with the Schema and the weights."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, snapshot: Snapshot) -> "Bundle":
        """Keep only what prediction needs."""
        recipe = dataclasses.replace(recipe, metrics={}, preprocess_labels=None)
        if not recipe.overrides.anything:  # Another operator's setup may use any of these.
            recipe = dataclasses.replace(recipe, optimizer=None, scheduler=None, loss=None)
        return cls(recipe.hollow(), settings, snapshot.for_inference())

    def build(self, gpu: int | None = None) -> Replica:
        """Build the model, in evaluation mode, on a GPU if one is given and wanted."""
        wanted = gpu is not None and self.settings.device != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda", gpu or 0) if wanted else CPU
        state = self.snapshot.open()
        replica = build_alone(self.recipe, self.settings, device, False, state)
        replica.load_state(state)
        replica.set_training(False)
        return replica
