"""Gives a replica's layers and tensors names that are the same each time that it is built."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orca._runtime.tensors import has_values


class Parts:
    """An index by name of the current layers and parameters of the models, loss and optimizers."""

    def __init__(
        self, models: list[nn.Module], loss: Any, optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self.models = models
        self.optimizers = optimizers
        roots = {f"model{index or ''}": model for index, model in enumerate(models)}
        roots |= {"loss": loss} if isinstance(loss, nn.Module) else {}
        seen: set[nn.Module] = set()
        self.layers: dict[str, nn.Module] = {}
        for name, root in roots.items():
            self.layers.update(root.named_modules(seen, name))
        names: dict[int, tuple[str, torch.Tensor]] = {}
        for path, layer in self.layers.items():
            for name, parameter in layer.named_parameters(path, recurse=False):
                names.setdefault(id(parameter), (name, parameter))
        loose = [each for each in self.stepped() if id(each) not in names]
        for index, each in enumerate(loose):  # Only an optimizer holds these.
            names.setdefault(id(each), (f"loose.{index}", each))
        self.parameters = dict(names.values())
        self._names = {key: name for key, (name, _) in names.items()}

    def name_of(self, parameter: torch.Tensor) -> str | None:
        """Return a parameter's name, or None if it is not in this index."""
        return self._names.get(id(parameter))

    def stepped(self) -> Iterator[torch.Tensor]:
        """Yield the parameters of all optimizers."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return (parameter for group in groups for parameter in group["params"])

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that hold values, each once."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, layer in self.layers.items():
            for name, buffer in layer.named_buffers(path, recurse=False):
                if has_values(buffer):
                    found.setdefault(id(buffer), (name, buffer))
        return dict(found.values())

    @property
    def sparse_tables(self) -> list[torch.Tensor]:
        """The weights of the embedding layers that have sparse gradients."""
        kinds = nn.Embedding | nn.EmbeddingBag
        return [x.weight for x in self.layers.values() if isinstance(x, kinds) and x.sparse]

    def layout(self, optimizer: torch.optim.Optimizer) -> list[list[str | None]]:
        """Return the names of the parameters in each of an optimizer's groups."""
        return [list(map(self.name_of, group["params"])) for group in optimizer.param_groups]

    def regroup(self, optimizer: torch.optim.Optimizer, layout: list[list[Any]]) -> None:
        """Give an optimizer the groups that ``layout`` returned, if their parameters exist."""
        known = all(name in self.parameters for names in layout for name in names)
        if not known or layout == self.layout(optimizer):
            return
        groups = optimizer.param_groups
        groups[len(layout) :] = [dict(optimizer.defaults) for _ in layout[len(groups) :]]
        for group, names in zip(groups, layout, strict=True):
            group["params"] = [self.parameters[name] for name in names]
        kept = {id(each) for group in groups for each in group["params"]}
        for parameter in [each for each in optimizer.state if id(each) not in kept]:
            del optimizer.state[parameter]
