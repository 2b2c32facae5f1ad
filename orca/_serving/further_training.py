"""What an export keeps, and gives back, so that an estimator can train on from it."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.selection import Selection
from orca._batches.feeds.holdout import Split
from orca._batches.feeds.identity import RowSample
from orca._model import defaults, mapped_weights
from orca._model.instances import as_list
from orca._model.member_optimizer import member_optimizer
from orca._model.settings import Recipe
from orca._serving import freezing
from orca.table._encoder import encoding_of
from orca.table._input import resize_inputs


def record(recipe: Recipe, selection: Selection, split: Split) -> dict[str, Any]:
    """Return how a model was trained, as an export stores it.

    The user's own loss and optimizer are only noted. Their code may hold rows or secrets, and need
    packages that serving lacks.
    """
    rule = split.to_state()
    del rule["trained"]  # Whoever guesses a row could confirm it by these hashes.
    if split.trained.last is not None:
        rule["trained"] = RowSample(last=split.trained.last).to_state()
    loss = recipe.loss
    is_default = loss is None or isinstance(loss, defaults.DefaultLoss)
    is_torchs = (loss if isinstance(loss, type) else type(loss)).__module__ == nn.MSELoss.__module__
    return {
        "label_cols": selection.labels,
        "group_col": selection.group,
        "slots": selection.slots,
        "split": rule,
        "loss": loss if is_torchs else None,
        "own_loss": not (is_default or is_torchs),
        "own_optimizer": recipe.optimizer not in (None, defaults.adamw, member_optimizer),
    }


@dataclass(frozen=True)
class ExportedModules:
    """A model creator that unpickles an export's modules, and sizes each ``TableInput`` anew."""

    pickled: bytes
    # For a sharded export, the location or the content of each file of weights.
    weights: dict[str, str | bytes]
    # The encoding that the modules were built for.
    encoding: Encoding | None
    # For each module, the layers that stay in evaluation mode while it trains.
    held: list[list[str]]

    def __call__(self, config: dict[str, Any]) -> Any:
        """Return new modules, in training mode. A snapshot has the weights of a resized table."""
        model = freezing.loads(self.pickled, self.weights)["model"]
        for module in as_list(model):
            module.train()
            mapped_weights.forget_files(module)
            if self.encoding is not None:
                resize_inputs(module, self.encoding, encoding_of(config["encoder"]))
        for module, names in zip(as_list(model), self.held, strict=False):
            for name in names:
                module.get_submodule(name).eval()
        return model
