"""Recognises pretrained weights, which the learning rate for new weights would destroy.

Most libraries do not mark a network whose weights they have loaded, but the weights show it: a new
normalisation layer scales all its features alike, and a trained one does not.
"""

from typing import Any, TypeGuard

import torch
from torch import nn

from orca._model.parts import Parts
from orca._runtime.tensors import has_values, is_split

# A network from an unknown library counts as pretrained if it has this many trained normalisation
# layers. The usual rate does no harm to a shallower one.
_DEEP = 8


def find(parts: Parts) -> set[str]:
    """Return the names of the weights in the bodies of the pretrained networks among the models."""
    layers = [layer for model in parts.models for layer in _body_layers(model)]
    weights = [each for layer in layers for each in layer.parameters(recurse=False)]
    # Biases and scales alone take the usual rate, and a new head often trains with the last ones.
    names = [parts.name_of(each) for each in weights if _is_tensor(each) and each.ndim > 1]
    return {name for name in names if name is not None}


def _body_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers of each pretrained network in a module, without those of its head."""
    layers = list(module.modules())
    norms = [layer for layer in layers if _is_norm(layer)]
    trained = [layer for layer in norms if _is_trained_norm(layer)]
    if _is_from_library(module):
        if len(trained) > len(norms) / 2:
            return layers[: layers.index(trained[-1])]
        if norms and _came_from_pretrained(module):
            return layers[: layers.index(norms[-1])]
        if not norms:
            return _body_without_norms(layers)
    inner = [layer for child in module.children() for layer in _body_layers(child)]
    if not inner and len(trained) >= _DEEP:
        return layers[: layers.index(trained[-1])]
    return inner


def _is_from_library(module: nn.Module) -> bool:
    """Whether it is a network of transformers, timm or torchvision."""
    if hasattr(module, "name_or_path") or hasattr(module, "pretrained_cfg"):
        return True
    return any(kind.__module__.startswith("torchvision.models.") for kind in type(module).__mro__)


def _came_from_pretrained(module: nn.Module) -> bool:
    """Whether ``from_pretrained`` made a module.

    ``from_config`` may set a name too, but only ``from_pretrained`` sets evaluation mode.
    """
    return bool(getattr(module, "name_or_path", "")) and not module.training


def _body_without_norms(layers: list[nn.Module]) -> list[nn.Module]:
    """Return the body of a network without normalisation layers, such as VGG, if it is trained.

    The known libraries initialise its biases to a constant, so varying biases show training.
    """
    biased = [layer for layer in layers if _is_tensor(getattr(layer, "bias", None))]
    trained = [layer for layer in biased if _varies(layer.bias)]
    if len(biased) > 1 and len(trained) == len(biased):
        return layers[: layers.index(biased[-1])]
    return []


def _is_norm(layer: nn.Module) -> bool:
    scale = getattr(layer, "weight", None) if "norm" in type(layer).__name__.lower() else None
    return _is_tensor(scale) and scale.ndim == 1


def _is_trained_norm(layer: nn.Module) -> bool:
    """Whether a normalisation layer has been trained.

    A random initialisation either leaves the shift at 0, or draws the scale around 0.
    """
    scale = layer.weight
    shift = getattr(layer, "bias", None)
    if not _varies(scale) or (_is_tensor(shift) and not _varies(shift)):
        return False
    return bool((_whole(scale) > 0).float().mean() > 0.75)


def _varies(values: object) -> bool:
    if not _is_tensor(values):
        return False
    whole = _whole(values)
    return bool((whole != whole.flatten()[:1]).any())


def _is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return has_values(value) or is_split(value)


def _whole(tensor: Any) -> torch.Tensor:
    """Gather a split tensor. All ranks ask for the same ones, as they all see the same values."""
    whole: torch.Tensor = tensor.detach().full_tensor() if is_split(tensor) else tensor
    return whole
