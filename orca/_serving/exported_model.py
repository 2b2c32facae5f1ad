"""An exported model in memory: the built modules, their code, and how to read input rows."""

import dataclasses
import functools
import math
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from orca._arrow import nested, shards
from orca._arrow.encoding import values
from orca._arrow.encoding.task import Task
from orca._arrow.selection import Columns
from orca._batches.schema import Schema
from orca._model.replica import Replica
from orca._model.settings import Recipe, Settings
from orca._runtime.migrations.models import upgrade_export
from orca._runtime.migrations.paths import EXPORT_ALIASES
from orca._serving import freezing
from orca._serving.operators import OperatorUsage
from orca._serving.servable import device_for
from orca.learn.pytorch._operator import TrainingOperator
from orca.table import _text_model
from orca.table._encoder import encoding_from_state

PYTHON = "{}.{}".format(*sys.version_info)
# An array of the config with more values than this counts as data.
_LARGEST_SETTING = 1024


class _Custom(TrainingOperator):
    """A placeholder that marks the model as having a custom operator, until that is loaded."""


@dataclass(frozen=True)
class ExportedModel:
    """The content of an export. Its metadata is unpickled on first use, its modules by ``build``.

    A pickled ``TrainedModel`` holds these fields, so their names and order must stay.
    """

    # Two pickles. The first has plain values and the hook, which runs before the second is opened.
    about: bytes
    module: bytes
    # The packages that they name, and the Python of their bytecode if they have any.
    packages: list[str]
    python: str | None
    # For a sharded model, the files that its large parameters are mapped from, by their checksums.
    weights: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        replica: Replica,
        settings: Settings,
        features: Columns | None,
        output: pa.DataType,
        training: dict[str, Any],
    ) -> "ExportedModel":
        """Serialise a full-precision replica that was built on the CPU. ``output`` may be None."""
        recipe = replica.recipe
        operator = replica.operator
        policy = nested.plain(settings.handle_invalid)
        creation = replica.progress.creation
        about = {
            "schema": replica.schema.to_state(),
            "feature_cols": features,
            "output_type": None if output is None else values.to_state(pa.nulls(0, output)),
            "task": recipe.task and recipe.task.to_state(),
            "encoder": recipe.encoding and recipe.encoding.to_state(),
            "dtypes": settings.dtypes,
            "handle_invalid": str(policy) if isinstance(policy, str) else policy,
            "precision": settings.precision,
            "device": settings.device,
            "group_by_length": settings.group_by_length,
            "preprocess": recipe.preprocess is not None,
            "custom_operator": recipe.overrides.anything,
            "global_step": replica.global_step,
            "initialization_hook": recipe.initialization_hook,
            "served_by": _served_by(replica),
            "training": {
                **training,
                "creation": creation if isinstance(creation, int) else None,
                "held_layers": list(map(replica.untracked_state.held_in, replica.modules)),
            },
        }
        config = recipe.config
        freezer, pickles = _pickled(replica, about, config)
        unread = {
            key: nested.apply(_unless_rows, value)
            for key, value in config.items()
            if key not in freezer.needs.names and any(map(_is_rows, nested.leaves(value)))
        }
        if unread:  # Such as the training rows, for a data creator.
            # The creators were given this very dict, and a module may have kept it.
            operator.config.update({key: unread[key] for key in unread if key in operator.config})
            freezer, pickles = _pickled(replica, about, config | unread)
        for each in pickles:
            freezer.check(each)
        if recipe.encoding is not None and recipe.encoding.embedders:
            freezer.needs.packages.update(_text_model.PACKAGES)
        packages = sorted(freezer.needs.packages - sys.stdlib_module_names - {"orca"})
        python = PYTHON if freezer.needs.bytecode else None
        return cls(*pickles, packages, python, freezer.needs.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        # Leave out the cached metadata, whose classes may change between releases.
        return ExportedModel, (self.about, self.module, self.packages, self.python, self.weights)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        return upgrade_export(freezing.loads(self.about))

    @functools.cached_property
    def recipe(self) -> Recipe:
        """The recipe. Its operator and ``preprocess`` are placeholders, which ``build`` loads."""
        about = self._metadata
        return Recipe(
            _Custom if about["custom_operator"] else TrainingOperator,
            initialization_hook=about["initialization_hook"],
            preprocess=dict if about["preprocess"] else None,
            task=about["task"] and Task.from_state(about["task"]),
            encoding=about["encoder"] and encoding_from_state(about["encoder"]),
        )

    @functools.cached_property
    def settings(self) -> Settings:
        """The settings that the model was exported with."""
        about = self._metadata
        kept = ("dtypes", "handle_invalid", "precision", "device", "group_by_length")
        return Settings(**{key: about[key] for key in kept})

    @functools.cached_property
    def schema(self) -> Schema:
        """How columns map to the model's inputs."""
        return Schema.from_state(self._metadata["schema"])

    @property
    def features(self) -> Columns | None:
        """The feature columns that the model was trained on."""
        features: Columns | None = self._metadata["feature_cols"]
        return features

    @property
    def training(self) -> dict[str, Any] | None:
        """How the model was trained, unless the export is too old to say."""
        training: dict[str, Any] | None = self._metadata["training"]
        return training

    @property
    def served_by(self) -> type | None:
        """The subclass of ``TrainedModel`` that serves the model, if it has one of its own."""
        alias = self._metadata["served_by"]
        return None if alias is None else pkgutil.resolve_name(EXPORT_ALIASES[alias])

    @property
    def link(self) -> str | None:
        """How the loss read a regression's output, as ``link_of`` says, if training noted that."""
        noted: str | None = (self.schema.loss or {}).get("link")
        return noted

    @property
    def data_versions(self) -> tuple[tuple[str, int], ...]:
        """The location and the version of each Delta table that the model was trained on."""
        if self.training is None:
            return ()
        return tuple(self.training["data_versions"])

    @functools.cached_property
    def output_type(self) -> pa.DataType | None:
        """The type of the predictions, if the export found it."""
        state = self._metadata["output_type"]
        return state and values.from_state(state).type

    def build(self, gpu: int | None = None, settings: Settings | None = None) -> Replica:
        """Return a new copy of the model, whose layers are in the modes that they were left in.

        ``settings`` replaces the stored settings.
        """
        settings = settings or self.settings
        parts: dict[str, Any] = freezing.loads(self.module, self.weights)
        own = {key: parts[key] for key in ("preprocess", "config")}
        recipe = dataclasses.replace(self.recipe, **own)
        device = device_for(settings, None if self.weights else gpu)  # It need not fit a GPU.
        replica = Replica.of_exported(recipe, settings, device, parts)
        replica.settle(self.schema)
        replica.set_progress(0, self._metadata["global_step"])
        return replica


def _served_by(replica: Replica) -> str | None:
    """Return the alias that one of orca's networks names. A user's attribute is no such alias."""
    named = getattr(replica.modules[0], "served_by", None)
    return named if isinstance(named, str) and named in EXPORT_ALIASES else None


def _pickled(
    replica: Replica, about: dict[str, Any], config: dict[str, Any]
) -> tuple[freezing.Freezer, tuple[bytes, bytes]]:
    """Return an export's two pickles, and the Freezer that knows what they need."""
    operator = replica.operator
    modules = replica.modules
    parts = {
        "model": modules[0] if replica.container is None else replica.container(modules),
        "preprocess": replica.recipe.preprocess,
        "config": config,
    }
    usage = OperatorUsage.of(operator)
    if usage is None:
        freezer = freezing.Freezer(config, {}, {})
    else:
        freezer = freezing.Freezer(config, usage.unused(), {id(operator): usage.attributes()})
        parts["operator"] = operator
        parts["operator_config"] = operator.config if "config" in usage.names else {}
        parts["loss"] = replica.objective.loss if "criterion" in usage.names else None
    of_the_table = ("schema", "feature_cols", "task", "encoder", "dtypes", "handle_invalid")
    return freezer, (freezer.dumps(about, (*of_the_table, "training")), freezer.dumps(parts))


def _is_rows(value: object) -> bool:
    """Whether a value of the config is data, and not a setting such as the classes' weights."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod(value.shape) > _LARGEST_SETTING
    return shards.is_frame(value) or isinstance(value, pa.Table | Dataset | DataLoader)


def _unless_rows(value: object) -> object:
    return None if _is_rows(value) else value
