"""What training needs of a model that is many networks side by side, its *members*."""

from typing import Any, NamedTuple

import torch
from torch import nn

from orca._arrow import nested
from orca._model.losses import BatchContext

# Each parameter of the members has this axis, with an entry for each member.
MEMBER_AXIS = 1


class MemberSettings(NamedTuple):
    """How a member is trained. For several members, each field is a tensor."""

    # The learning rate of the layers under Adam. If muon_rate is not 0, Muon trains their matrices.
    rate: Any
    muon_rate: Any
    decay: Any
    embedding_rate: Any
    embedding_decay: Any
    # How fast single values of a number get effects of their own, relative to embedding_rate.
    knot_share: Any
    # The chances that training drops a hidden unit, and a whole column.
    dropout: Any
    column_dropout: Any


class Members(nn.Module):
    """Networks of one shape, whose outputs are stacked as ``(members, rows, outputs)``."""

    # A row of MemberSettings for each member.
    settings_table: torch.Tensor

    @property
    def settings(self) -> MemberSettings:
        """The settings of all members."""
        return MemberSettings(*self.settings_table.unbind(1))

    @property
    def is_trainable(self) -> bool:
        """Whether any weight takes a gradient."""
        return any(each.requires_grad for each in self.parameters())

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        raise NotImplementedError

    def parameters_by_role(self) -> dict[str, list[nn.Parameter]]:
        """Return the parameters under the roles that ``MemberOptimizer`` knows."""
        raise NotImplementedError

    def rate_factors(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """Return a factor on the learning rate of each part of a parameter, if they differ."""
        return None

    @torch.no_grad()
    def take(self, source: "Members", members: torch.Tensor) -> None:
        """Become copies of the members of ``source`` that have these numbers."""
        self.settings_table.copy_(source.settings_table[members])
        for own, other in zip(self.parameters(), source.parameters(), strict=True):
            own.copy_(other.index_select(MEMBER_AXIS, members))


class Ensemble(nn.Module):
    """Gives each member's output in training mode, and otherwise a mixture of the kept members."""

    # The members that train, and those that predict.
    members: Members
    kept: Members
    # Each kept member's share of the mixture.
    shares: torch.Tensor
    # What is added to every member's scores: the logarithms of the classes' shares, or zeros.
    prior: torch.Tensor
    is_trained: torch.Tensor
    # A sentence for the user, if the table's size has lowered the number of members.
    notice = ""

    def mix(self, scores: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Return the model's output for a mixture of what some members return."""
        raise NotImplementedError


def as_rows(
    outputs: torch.Tensor, target: Any, context: BatchContext
) -> tuple[torch.Tensor, Any, BatchContext]:
    """Return the members' outputs as one long batch, whose loss is the mean of their losses."""
    count = len(outputs)

    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor] * count)

    assert context.weights is not None
    context = context._replace(rows=context.rows * count, weights=repeated(context.weights))
    return outputs.flatten(0, 1), nested.apply(repeated, target), context
