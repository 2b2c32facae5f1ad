"""Matches each output, or head, of a model with several outputs to its label and its loss."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from orca._arrow import nested
from orca._runtime.arguments import suggest
from orca.errors import DataError

# A key of a model's output, or a place in its tuple.
Head = str | int


class Heads(nn.Module):
    """Holds a loss for each key of the output. It is a module, to expose their parameters."""

    def __init__(self, losses: Mapping[str, Any]) -> None:
        super().__init__()
        self.losses = dict(losses)
        self.parts = nn.ModuleList(each for each in losses.values() if isinstance(each, nn.Module))

    def of(self, head: Head | None) -> Any:
        """Return a head's loss, if it has one."""
        return self.losses.get(head) if isinstance(head, str) else None


def pick(
    asker: str, head: Head, output: Any, target: Any, labels: tuple[str, ...], named: bool = False
) -> tuple[Any, Any]:
    """Return the output and the label of one head. ``asker`` names the caller in errors.

    A single label serves any head. With ``named``, a label that has a key must have the head's.
    """
    outputs = _keyed(output)
    if head not in outputs:
        found = suggest(str(head), outputs) if outputs else "Have forward return a dict by name."
        raise DataError(f"{asker} asks for the output {head!r}, which the model lacks. {found}")
    targets = _keyed(target)
    if isinstance(head, str) and not isinstance(target, Mapping) and labels:
        parts = list(targets.values()) or [target]
        if len(parts) == len(labels):
            targets = dict(zip(labels, parts, strict=True))
    if head in targets:
        return outputs[head], targets[head]
    if len(targets) <= 1 and target is not None and not (named and targets):
        return outputs[head], next(iter(targets.values()), target)
    names = [each for each in targets if isinstance(each, str)]
    found = suggest(str(head), names) if names else "Pass label_cols, or give the labels as a dict."
    raise DataError(f"{asker} needs a label called {head!r}, as that output is. {found}")


def _keyed(parts: Any) -> dict[Any, Any]:
    if isinstance(parts, Mapping):
        return dict(parts)
    if hasattr(parts, "_asdict") and nested.is_sequence(parts):
        return dict(parts._asdict())
    return dict(enumerate(parts)) if nested.is_sequence(parts) else {}
