"""A picklable copy of a model at one point in training, from which any process can predict."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import torch

from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot


class Servable(Protocol):
    """The interface that prediction needs. A Bundle and an opened export both provide it."""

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
class Bundle:
    """Holds the user's creators, and a snapshot with the Schema and the weights."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot
    output_type = None

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, snapshot: Snapshot) -> "Bundle":
        """Return a bundle that keeps only what prediction needs."""
        recipe = dataclasses.replace(recipe, metrics={}, preprocess_labels=None)
        if not recipe.overrides.anything:  # Another operator's setup may use any of these.
            recipe = dataclasses.replace(recipe, optimizer=None, scheduler=None, loss=None)
        return cls(recipe.hollow(), settings, snapshot.for_inference())

    def build(self, gpu: int | None = None) -> Replica:
        """Build the model, in evaluation mode, on a GPU if one is given and wanted."""
        state = self.snapshot.open()
        device = device_for(self.settings, gpu)
        replica = build_alone(self.recipe, self.settings, device, False, state)
        replica.load_state(state)
        replica.set_training(False)
        return replica
