"""A model as it was at one moment, which can predict wherever it is unpickled."""

import dataclasses
from dataclasses import dataclass

import torch

from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca.learn.pytorch._operator import TrainingOperator


@dataclass(frozen=True)
class FrozenModel:
    """The code and the weights."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, snapshot: Snapshot) -> "FrozenModel":
        """Keep only what prediction needs."""
        recipe = dataclasses.replace(recipe, metrics={}, preprocess_labels=None)
        if recipe.operator is TrainingOperator:  # Another's setup may use any of these.
            recipe = dataclasses.replace(recipe, optimizer=None, scheduler=None, loss=None)
        return cls(recipe, settings, snapshot.for_inference())

    def thaw(self, gpu: int | None = None) -> Replica:
        """Build the model, in evaluation mode, on a GPU if one is given and wanted."""
        wanted = gpu is not None and self.settings.device != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda", gpu or 0) if wanted else CPU
        replica = build_alone(self.recipe, self.settings, device, trainable=False)
        replica.load_state(self.snapshot.open())
        for model in replica.models:
            model.eval()
        return replica
