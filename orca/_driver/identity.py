"""Describes a fit by checksums, to tell whether two fits or two trials are the same job."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from orca._arrow.selection import Selection
from orca._model.instances import as_list
from orca._model.settings import Recipe, Settings
from orca._model.structure import digest
from orca._runtime import redaction

# A checksum or a fingerprint of each part of a job, under the name that users know it by.
Parts = dict[str, str]


@dataclass(frozen=True)
class Run:
    """The identity of a training run, which may span several fits. Checkpoints record it."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    # The id of the run that this one took its weights from.
    parent: str | None = None
    # A checksum of where the weights came from before the latest job: a load, or other jobs.
    origin: str | None = None
    # Checksums of the latest fit's arguments and data, and of what the creators made. Both are
    # empty unless the fit wrote checkpoints.
    job: Parts = field(default_factory=dict)
    structure: Parts = field(default_factory=dict)
    # Settings such as the batch size, which may change while a run is unfinished. Checkpoints
    # store this name.
    pace: Parts = field(default_factory=dict)

    def beginning(self, job: Parts, step_settings: Parts, global_step: int) -> "Run":
        """Return the run updated for a fit that starts after ``global_step`` steps."""
        origin = self.origin
        if self.job and global_step and differences(job, self.job):
            origin = digest([origin, self.job["data"], global_step])
        return Run(self.id, self.parent, origin, job, {}, step_settings)


def of_arguments(recipe: Recipe, settings: Settings, selection: Selection) -> Parts:
    """Return checksums of the parts of a job that need neither its rows nor a built model."""
    encoding = recipe.encoding
    parts: dict[str, object] = {
        # An encoder takes its columns by name, and the data's fingerprint covers their names.
        "feature_cols": selection.features if encoding is None else None,
        "label_cols": selection.labels,
        "weight_col": selection.weight,
        "group_col": selection.group,
        "task": recipe.task and recipe.task.kind,
        "encoder": encoding and encoding.to_state(),
        "training_operator_cls": recipe.operator,
        "preprocess": recipe.preprocess,
        "preprocess_labels": recipe.preprocess_labels,
        "dtypes": settings.dtypes,
        "handle_invalid": settings.handle_invalid,
    }
    for key, value in redaction.hide(recipe.config).items():
        parts[f"config[{key!r}]"] = value
    if settings.seed is not None:
        parts["seed"] = settings.seed
    return {name: digest(value) for name, value in parts.items()}


def of_step_settings(settings: Settings, batch_size: int, shuffle: bool) -> Parts:
    """Return checksums of the settings that shape each step, such as the batch size."""
    parts = {
        "batch_size": int(batch_size),
        "shuffle": bool(shuffle),
        "accumulate_steps": int(settings.accumulate_steps),
        "max_grad_norm": settings.max_grad_norm,
        "precision": settings.precision,
        "scheduler_step_freq": settings.scheduler_step_freq,
    }
    return {name: digest(value) for name, value in parts.items()}


def of_given_weights(recipe: Recipe) -> Parts:
    """Return a checksum of the initial weights of a model that was given as an instance.

    Without a seed, it differs each time the program runs.
    """
    modules = [each for each in as_list(recipe.model) if isinstance(each, nn.Module)]
    return {"the model's first weights": digest([each.state_dict() for each in modules])}


def differences(own: Mapping[str, str], earlier: Mapping[str, str]) -> list[str]:
    """Return the names of the parts that differ. If ``own`` has no seed, any seed matches."""
    names = {**own, **earlier}
    if "seed" not in own:
        names.pop("seed", None)
    return [name for name in names if own.get(name) != earlier.get(name)]
