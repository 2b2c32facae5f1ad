"""Sums an embedding table's gradient by exchanging only the rows that a step looked up.

All other rows of the gradient are zero.
"""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from orca._parallel.collective import Collective
from orca._runtime.tensors import has_tensor_hooks

# If more than this fraction of a table's rows was looked up, summing all of it is as fast.
_SHARE = 1 / 4
_MOST_NODES = 200


class Lookups:
    """Sums the gradients of one model's large embedding tables row by row.

    The results are bit for bit the same as those of summing the whole tables.
    """

    def __init__(self, collective: Collective, tables: list[nn.Parameter]) -> None:
        self._collective = collective
        self._tables = tables
        self._dtypes = {id(each): each.dtype for each in tables}
        self._rows: dict[int, list[torch.Tensor]] = {}

    def look(self, loss: torch.Tensor) -> None:
        """Before the backward pass, record the rows of tables that only lookups give gradients."""
        self._rows = {
            id(each): []
            for each in self._tables
            if each.grad is None
            and each.dtype == self._dtypes[id(each)]
            and not has_tensor_hooks(each)
        }
        seen: set[Any] = {None}
        nodes: list[Any] = [loss.grad_fn]
        while nodes and self._rows:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                for earlier, _ in node.next_functions:
                    nodes.append(earlier)
                    if (key := id(getattr(earlier, "variable", None))) not in self._rows:
                        continue
                    if node.name() == "EmbeddingBackward0" and _are_at_hand(node):
                        self._rows[key].append(node._saved_indices.flatten().long())  # noqa: SLF001
                    else:
                        del self._rows[key]
            # In a graph this large, the tables matter little. And a function in Python, such as
            # a reentrant checkpoint, may run a backward pass that this graph does not show.
            if len(seen) > _MOST_NODES or isinstance(node, BackwardCFunction):
                self._rows = {}

    def run(self, weight: float) -> set[int]:
        """Sum the gradients of the tables in which few rows were used, and return their ids."""
        group = self._collective
        found = [self._rows.get(id(each)) for each in self._tables]
        self._rows = {}
        own = [torch.cat(each) if each else None for each in found]
        counts = [0.0] * (len(own) * group.size)
        for place, rows in enumerate(own):
            counts[place * group.size + group.rank] = torch.inf if rows is None else len(rows)
        counts = group.sum_numbers(counts)
        summed = set()
        for place, (table, rows) in enumerate(zip(self._tables, own, strict=True)):
            sizes = counts[place * group.size : (place + 1) * group.size]
            if rows is not None and table.grad is not None and sum(sizes) <= _SHARE * len(table):
                self._sum(table.grad, rows, weight, list(map(int, sizes)))
                summed.add(id(table))
        return summed

    def _sum(
        self, whole: torch.Tensor, rows: torch.Tensor, weight: float, sizes: list[int]
    ) -> None:
        values = whole.index_select(0, rows)
        values = values.mul_(weight) if weight else values.zero_()
        whole.index_fill_(0, rows, 0)
        width = whole.shape[1]
        gather = self._collective.gather_on_host
        all_rows = gather(rows, sizes)
        all_values = gather(values.view(-1), [n * width for n in sizes])
        for index, part in zip(all_rows, all_values, strict=True):
            # A row that was looked up twice is given the same sum twice.
            whole.index_copy_(0, index, whole.index_select(0, index).add_(part.view(-1, width)))


def _are_at_hand(lookup: Any) -> bool:
    """Whether a lookup's saved indices can be read without recomputing anything.

    Under activation checkpointing, reading them would run the block again.
    """
    return getattr(lookup._raw_saved_indices, "unpack_hook", True) is None  # noqa: SLF001
