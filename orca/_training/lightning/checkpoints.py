"""Reads the checkpoint files that Lightning's Trainer writes. Reading runs no code from them."""

import collections
import io
from typing import Any

import torch

from orca._model import checkpoint_file
from orca._runtime import files

_VERSION_KEY = "pytorch-lightning_version"


def read_checkpoint(location: files.Location) -> dict[str, Any]:
    """Read a Lightning checkpoint, or any file that ``checkpoint_file.read`` takes."""
    saved = checkpoint_file.read_as_saved(location, _placeholders)
    if isinstance(saved, dict) and _VERSION_KEY in saved:
        saved = _converted(saved)
    return checkpoint_file.normalise(saved, str(location))


class _Unopened:
    """A placeholder for an object in a Lightning checkpoint, such as a hyperparameter."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _placeholders(content: bytes) -> list[Any]:
    """Return a harmless class for each class that a Lightning checkpoint names."""
    if _VERSION_KEY.encode() not in content[: 1 << 16]:
        return []
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    # With weights_only, torch fills only the mapping types that it knows.
    return [
        (
            collections.OrderedDict
            if name.endswith("AttributeDict")
            else type(name, (_Unopened,), {}),
            name,
        )
        for name in names
    ]


def _converted(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a Lightning checkpoint to orca's layout.

    The epoch comes from the loop's progress, because the file's ``epoch`` is one behind when
    Lightning writes it at the end of an epoch.
    """
    progress = saved.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
    return {
        "models": [saved["state_dict"]],
        "optimizers": saved.get("optimizer_states"),
        "schedulers": saved.get("lr_schedulers"),
        "epoch": progress.get("total", {}).get("processed", saved.get("epoch")),
        "global_step": saved.get("global_step"),
        "foreign": saved,
    }
