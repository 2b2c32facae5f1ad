"""Gives flat names to a model's input and output tensors, for both ``encode`` and ONNX."""

from collections.abc import Sequence
from typing import Any

import torch

from orca._arrow import nested
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS
from orca._arrow.predictions import KEY
from orca._model.replica import Replica
from orca._serving import per_row
from orca.errors import DataError


def _name_parts(path: Sequence[Any], positional: Sequence[str], default: str) -> Sequence[Any]:
    """Return a path from its first key on. Without a key, its position or ``default`` names it."""
    for place, step in enumerate(path):
        if isinstance(step, str):
            return path[place:]
    if path and int(path[0]) < len(positional):
        return [positional[int(path[0])], *path[1:]]
    return [default, *path]


def _flat(tree: Any, positional: Sequence[str], default: str) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path, leaf in nested.paths(tree):
        if torch.is_tensor(leaf):
            name = "_".join(map(str, _name_parts(path, positional, default)))
            while name in found:
                name += "_"
            found[name] = leaf
    return found


def inputs(replica: Replica, features: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Return a batch's tensors by name: their keys, or else the encoder's or ``forward``'s."""
    for leaf in nested.leaves(features):
        if not (leaf is None or torch.is_tensor(leaf) or isinstance(leaf, int | float)):
            raise DataError(
                f"The model is given a {type(leaf).__name__}, so its inputs are not arrays. Have "
                "preprocess return tensors alone."
            )
    encoded = replica.recipe.encoding is not None and replica.recipe.preprocess is None
    own = (NUMBERS, CATEGORIES) if encoded else replica.traits.signature.positional
    return _flat(features, own if encoded or len(features) <= len(own) else (), "input")


def outputs(output: Any) -> dict[str, torch.Tensor]:
    """Return a model's output tensors by name: their keys, or else ``"prediction"``."""
    return _flat(per_row.arrays_of(output), (), KEY)
