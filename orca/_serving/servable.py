"""Picklable models, from which any process can build a replica to predict with.

There are two kinds. A ``SnapshotModel`` runs the user's creators again, so it works for a model
that cannot be pickled, but only beside the user's code. An ``ExportedModel`` holds the built
modules, so it loads without that code and in later releases.
"""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import torch

from orca._model import hollow, mapped_weights
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot


class Servable(Protocol):
    """What prediction needs of a ``SnapshotModel`` or an ``ExportedModel``."""

    @property
    def recipe(self) -> Recipe:
        """The recipe that says how columns are read. Run its hook before calling ``build``."""

    @property
    def settings(self) -> Settings:
        """The settings that the model runs with, such as its device and precision."""

    @property
    def output_type(self) -> pa.DataType | None:
        """The type of the predictions, if that was stored."""

    def build(self, gpu: int | None = None) -> Replica:
        """Return a new copy of the model, in evaluation mode."""


def device_for(settings: Settings, gpu: int | None) -> torch.device:
    """Return the process's GPU if it has one and the settings allow it, and otherwise the CPU."""
    wanted = gpu is not None and settings.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", gpu or 0) if wanted else CPU


@dataclass(frozen=True)
class SnapshotModel:
    """An estimator's model: the user's creators, and a snapshot with the Schema and the weights."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot
    # ``fit`` sees outputs only in training mode, and a model may return others in evaluation mode.
    output_type = None

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, snapshot: Snapshot) -> "SnapshotModel":
        """Return a model that keeps only what prediction needs."""
        recipe = dataclasses.replace(recipe, metrics={}, preprocess_labels=None)
        if not recipe.overrides.anything:  # Another operator's setup may use any of these.
            recipe = dataclasses.replace(recipe, optimizer=None, scheduler=None, loss=None)
        return cls(recipe.hollow(), settings, snapshot.for_inference())

    def build(self, gpu: int | None = None) -> Replica:
        """Build the model, in evaluation mode, on a GPU if one is given and wanted."""
        state = self.snapshot.open()
        if self.settings.sharding:  # It need not fit a GPU, or even memory.
            with hollow.hollow():
                replica = build_alone(self.recipe, self.settings, CPU, False, state)
            state["models"] = list(map(mapped_weights.map_into, replica.modules, state["models"]))
        else:
            device = device_for(self.settings, gpu)
            replica = build_alone(self.recipe, self.settings, device, False, state)
        replica.load_state(state)
        replica.set_training(False)
        return replica
