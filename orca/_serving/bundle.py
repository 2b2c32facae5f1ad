"""A model as it was at one moment, which can predict wherever it is unpickled."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import torch

from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot


class Servable(Protocol):
    """A Bundle, or an exported model."""

    @property
    def recipe(self) -> Recipe:
        """What says how columns are read. Its hook is to run before ``build``."""

    @property
    def settings(self) -> Settings:
        """The settings."""

    @property
    def output_type(self) -> pa.DataType | None:
        """The type of the predictions, if that was stored."""

    def build(self, gpu: int | None = None) -> Replica:
        """Return a new copy of the model, in evaluation mode."""


def device_for(settings: Settings, gpu: int | None) -> torch.device:
    """Return the GPU that a process was given, if it is wanted, and else the CPU."""
    wanted = gpu is not None and settings.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", gpu or 0) if wanted else CPU


@dataclass(frozen=True)
class Bundle:
    """The code, and a snapshot with the Schema and the weights."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot
    output_type = None

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, snapshot: Snapshot) -> "Bundle":
        """Keep only what prediction needs."""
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
