"""The strategy of ``sharding="embeddings"``: large tables are split by row, and the rest is whole.

A lookup sends each id to the rank that holds its row, and gets the row back. After the backward
pass the rows' gradients go the same way, and become the owner's sparse gradient.
"""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn, optim
from torch.nn import functional

from orca._parallel.collective import Collective
from orca._parallel.sharded import Sharded
from orca._parallel.strategies import Rows
from orca._runtime.log import warn

_LEAST_ROWS = 100_000
_NAME = 'sharding="embeddings"'


def large_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    """Return the tables that are to be split, by name."""
    return {
        name: layer
        for name, layer in model.named_modules(prefix="model")
        if isinstance(layer, nn.Embedding) and layer.num_embeddings >= _LEAST_ROWS
    }


class _WeightInForward:
    """What a model finds as a split table's ``weight`` during its forward pass: no values."""

    def __init__(self, name: str, weight: torch.Tensor, rows: Rows) -> None:
        self._name = name
        self.dtype = weight.dtype
        self.device = weight.device
        self.shape = torch.Size(rows.shape)

    def refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            f"The model reads {self._name}.weight, but with {_NAME} a worker has only some of its "
            'rows. Look the rows up by calling the layer, or use sharding="full".'
        )

    __getattr__ = __getitem__ = __matmul__ = __mul__ = __pow__ = refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> None:
        given = [*args, *(kwargs or {}).values()]
        flat = [y for x in given for y in (x if isinstance(x, list | tuple) else [x])]
        next(each for each in flat if isinstance(each, cls)).refuse()


@dataclass
class _Table:
    """This rank's part of a table."""

    number: int
    name: str
    layer: nn.Embedding
    weight: nn.Parameter
    rows: Rows
    strategy: "SplitTables"


class _SplitEmbedding(nn.Embedding):
    """The class that a table's layer gets, which keeps its place and its names in the model."""

    orca_table: _Table

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.orca_table.strategy.look_up(self.orca_table, input)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self.orca_table.strategy.is_in_forward:
            table = self.orca_table
            return _WeightInForward(table.name, table.weight, table.rows)
        return super().__getattr__(name)


@dataclass
class _Lookup:
    """A lookup whose gradients are still to be sent."""

    table: _Table
    # The distinct rows that this rank got, and how many came from each rank.
    values: torch.Tensor
    asked: list[int]
    # Its own rows that the ranks asked for, and how many each did.
    places: torch.Tensor
    served: list[int]


class SplitTables(Sharded):
    """Splits the large ``nn.Embedding`` tables by row, and sums all other gradients."""

    def __init__(self, collective: Collective, device: torch.device) -> None:
        super().__init__(collective, device)
        self._tables: dict[int, _Table] = {}
        self._lookups: list[_Lookup] = []

    def split(self, model: nn.Module) -> None:
        """Leave each large table only this rank's rows, whose values are yet to be loaded."""
        tables = large_tables(model)
        if not tables:
            warn(f"{_NAME} splits nothing, as no nn.Embedding has {_LEAST_ROWS:,} rows or more.")
        for number, (name, layer) in enumerate(tables.items()):
            _require_plain(name, layer, model)
            whole = layer.weight
            rows = self._own_rows(whole.shape)
            count = min(math.ceil(len(whole) / self._collective.size), len(whole) - rows.start)
            own = torch.empty(count, whole.shape[1], dtype=whole.dtype, device=self._device)
            weight = nn.Parameter(own)
            # No lookup goes through autograd, so such a gradient comes from another use.
            weight.register_hook(_WeightInForward(name, weight, rows).refuse)
            layer.weight = weight.requires_grad_(whole.requires_grad)
            table = _Table(number, name, layer, weight, rows, self)
            self._tables[id(weight)] = table
            self._covered[id(weight)] = weight
            vars(layer)["orca_table"] = table
            own_kinds = [] if type(layer) is nn.Embedding else [type(layer)]
            layer.__class__ = type(type(layer).__name__, (*own_kinds, _SplitEmbedding), {})

    def rows_of(self, parameter: torch.Tensor) -> Rows | None:
        """Return this rank's rows of a split table."""
        table = self._tables.get(id(parameter))
        return None if table is None else table.rows

    def check_optimizer(self, optimizer: optim.Optimizer) -> None:
        """Raise unless an optimizer changes only those rows of its tables that have a gradient."""
        for group in optimizer.param_groups:
            tables = [self._tables[id(p)] for p in group["params"] if id(p) in self._tables]
            trained = [each.name for each in tables if each.weight.requires_grad]
            is_plain = not (group.get("momentum") or group.get("weight_decay"))
            takes_rows = getattr(optimizer, "updates_rows", False) or (
                is_plain and isinstance(optimizer, optim.SGD | optim.Adagrad | optim.SparseAdam)
            )
            if trained and not takes_rows:
                raise ValueError(
                    f"With {_NAME}, a step updates only the rows of {trained[0]} that it looked "
                    f"up, and this {type(optimizer).__name__} cannot. Use a task's default "
                    "optimizer, or give the table SparseAdam, or Adagrad or SGD without momentum "
                    "and weight decay. The creator may return a list of optimizers."
                )

    def look_up(self, table: _Table, ids: torch.Tensor) -> torch.Tensor:
        """Return a table's rows. All ranks look up the same tables in the same order."""
        self._require_vote(table.name)
        group = self._collective
        total = table.rows.shape[0]
        distinct, inverse = ids.long().unique(return_inverse=True)
        if ids.is_floating_point():
            raise TypeError(f"{table.name} takes whole numbers as ids, not {ids.dtype}.")
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < total:
            wrong = int(distinct[0] if distinct[0] < 0 else distinct[-1])
            raise IndexError(f"{table.name} has {total:,} rows, and was given the id {wrong:,}.")
        owners = distinct // math.ceil(total / group.size)
        asked = owners.bincount(minlength=group.size).tolist()
        ones = [1] * group.size
        heads = group.all_to_all(torch.tensor([[each, table.number] for each in asked]), ones, ones)
        served, numbers = heads.T.tolist()
        if set(numbers) != {table.number}:
            raise RuntimeError(
                f"This worker looks up {table.name}, and another one a different table. With "
                f"{_NAME}, each batch must look up the same tables in the same order."
            )
        places = group.all_to_all(distinct, asked, served) - table.rows.start
        values = group.all_to_all(table.weight.detach().index_select(0, places), served, asked)
        if table.weight.requires_grad and torch.is_grad_enabled():
            self._lookups.append(_Lookup(table, values.requires_grad_(), asked, places, served))
        return functional.embedding(inverse, values)

    def accumulate(self, loss: torch.Tensor) -> None:
        """Run a backward pass, and send the rows' gradients to their owners."""
        loss.backward()
        group = self._collective
        lookups = self._lookups
        self._lookups = []
        # A gradient of zero would still make Adam move a row, so only real ones are sent.
        has_gradient = torch.zeros(len(lookups), group.size)
        for place, each in enumerate(lookups):
            has_gradient[place, group.rank] = each.values.grad is not None and not self._is_borrowed
        votes = group.sum_numbers(has_gradient.flatten().tolist()) if lookups else []
        for each, senders in zip(lookups, torch.tensor(votes).view(-1, group.size), strict=True):
            if senders.any():
                self._send_gradient(each, senders.bool())

    def _send_gradient(self, lookup: _Lookup, senders: torch.Tensor) -> None:
        group = self._collective
        gradient = lookup.values.new_zeros(0, lookup.values.shape[1])
        sent = [0] * group.size
        if senders[group.rank]:
            assert lookup.values.grad is not None
            gradient = lookup.values.grad * self._weight
            sent = lookup.asked
        served = torch.tensor(lookup.served)
        values = group.all_to_all(gradient, sent, (served * senders).tolist())
        places = lookup.places[senders.repeat_interleave(served).to(self._device)]
        table = lookup.table
        if table.layer.padding_idx is not None:
            is_trained = places != table.layer.padding_idx - table.rows.start
            places = places[is_trained]
            values = values[is_trained]
        weight = table.weight
        sparse = torch.sparse_coo_tensor(places[None], values, weight.shape, check_invariants=False)
        weight.grad = (sparse if weight.grad is None else weight.grad + sparse).coalesce()


def _require_plain(name: str, layer: nn.Embedding, model: nn.Module) -> None:
    """Raise for a table whose rows are more than looked up."""
    weight = layer.weight
    owners = [each for each in model.modules() if any(p is weight for p in each.parameters(False))]
    faults = {
        "has max_norm": layer.max_norm is not None,
        "has scale_grad_by_freq": layer.scale_grad_by_freq,
        "computes its weight from other parameters": layer not in owners,
        "shares its weight with another layer": len(owners) > 1,
    }
    for fault, is_found in faults.items():
        if is_found:
            raise ValueError(
                f"{name} {fault}, so {_NAME} cannot split it. Build a plain table, or use "
                'sharding="full".'
            )
