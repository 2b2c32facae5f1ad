"""Probes a user's loss on one batch, to learn its label shape and what its mean divides by.

The probe runs in a forked process, so it changes neither the random streams nor the loss's state.
"""

import contextlib
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from orca._arrow import nested
from orca._batches.forks import end_child
from orca.learn import _broadcasts, _losses

_SECONDS = 20.0
# The labels that losses commonly leave out: torch's own, and two for padding.
_IGNORED_LABELS = (-100, -1, 0)


class LossForm(NamedTuple):
    """How a loss takes its labels, and what it averages over, as found by probing it."""

    # Whether it wants the labels in the shape of the "output", as "given", or "flat".
    labels: str = "output"
    # What the mean divides by: "rows", "labels" (except the ignored one), "nothing" for a sum, or
    # "unknown".
    mean_over: str = "rows"
    ignored: int | None = None

    def arguments(self, output: Any, target: Any) -> tuple[Any, ...]:
        """Return the arguments with which to call the loss."""
        if isinstance(output, torch.Tensor):
            return output, self._shaped(output, _losses.side_by_side(target))
        if nested.is_sequence(output) and nested.is_sequence(target):
            if len(target) == len(output):
                return (*output, *map(self._shaped, output, target))
            return (*output, *target)
        return output, target

    def _shaped(self, output: Any, target: Any) -> Any:
        if self.labels == "output":
            return _losses.aligned(output, target)
        if self.labels == "flat" and isinstance(target, torch.Tensor):
            return target.reshape(len(target), *_losses.without_unit_axes(target.shape[1:]))
        return target


def form_of(loss: Callable[..., Any], output: Any, target: Any, rows: int) -> LossForm:
    """Probe a loss on one batch and return its form, or the default form if the probe fails."""
    if not rows:
        return LossForm()
    output, target = nested.apply(_on_cpu, (output, target))
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, contextlib.suppress(OSError, EOFError):
        # Ignore the warning about forking with threads, which a DataLoader risks too.
        with writer, warnings.catch_warnings(action="ignore"):
            child = os.fork()
            if child == 0:
                try:
                    writer.send(_Trial(loss, output, target, rows).run())
                finally:
                    os._exit(0)
        try:
            if reader.poll(_SECONDS):
                form: LossForm = reader.recv()
                return form
        finally:
            end_child(child)
    return LossForm()


def _on_cpu(leaf: Any) -> Any:
    return leaf.detach().cpu() if torch.is_tensor(leaf) else leaf


class _Trial:
    def __init__(self, loss: Callable[..., Any], output: Any, target: Any, rows: int) -> None:
        self._loss = loss
        self._batch = (output, target)
        self._rows = rows
        if rows == 1:  # A sum and a broadcast show only over two rows.
            self._batch = self._with_rows(self._batch, lambda tensor: torch.cat([tensor, tensor]))
            self._rows = 2

    def _is_by_row(self, leaf: Any) -> bool:
        return torch.is_tensor(leaf) and leaf.shape[:1] == (self._rows,)

    def _with_rows(self, values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return nested.apply(lambda leaf: change(leaf) if self._is_by_row(leaf) else leaf, values)

    def _part(self, arguments: Any, start: int, stop: int) -> Any:
        return self._with_rows(arguments, lambda tensor: tensor[start:stop].clone())

    def _value(self, arguments: Any) -> float:
        result = self._loss(*arguments)
        return float((result["loss"] if isinstance(result, Mapping) else result).mean())

    @torch.no_grad()
    def run(self) -> LossForm:
        torch.set_num_threads(1)
        dist.GroupMember.WORLD = None  # A loss that calls a collective would wait forever.
        for labels in ("output", "given", "flat"):
            form = LossForm(labels)
            arguments = form.arguments(*self._batch)
            if self._compares_row_by_row(arguments):
                return self._with_padding(self._with_denominator(form, arguments), arguments)
        return self._with_denominator(LossForm(), LossForm().arguments(*self._batch))

    def _compares_row_by_row(self, arguments: Any) -> bool:
        try:
            copies = self._part(arguments, 0, self._rows)
            return not _broadcasts.happens_in(self._loss, copies, self._rows)
        except Exception:
            return False

    def _with_padding(self, form: LossForm, arguments: Any) -> LossForm:
        """Try padded labels on a loss of tokens, as only a later batch may have any."""
        labels = arguments[-1]
        is_tokens = self._is_by_row(labels) and labels.dtype == torch.int64 and labels.ndim > 1
        if form.mean_over != "rows" or not is_tokens or labels[0].numel() < 2:
            return form
        padded = labels.clone(memory_format=torch.contiguous_format)
        padded.view(len(padded), -1)[0, 1:] = _IGNORED_LABELS[0]
        with contextlib.suppress(Exception):  # Most losses refuse such a label.
            found = self._with_denominator(form, (*arguments[:-1], padded))
            if (found.mean_over, found.ignored) == ("labels", _IGNORED_LABELS[0]):
                return found
        return form

    def _with_denominator(self, form: LossForm, arguments: Any) -> LossForm:
        """Find the denominator by comparing the batch's loss with those of a few two-way splits."""
        rows = self._rows
        tensors = list(filter(self._is_by_row, nested.leaves(arguments)))
        whole = self._value(self._part(arguments, 0, rows))
        # A loss that draws random numbers, or counts its calls, gives a different value each time.
        is_repeatable = self._value(self._part(arguments, 0, rows)) == whole
        if not (tensors and math.isfinite(whole) and is_repeatable):
            return form

        precisions = [torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point()]
        tolerance = max(1e-4, 4 * max(precisions, default=0))
        splits = []
        for cut in {rows // 2, max(rows // 3, 1), rows - max(rows // 3, 1)}:
            with contextlib.suppress(Exception):
                parts = [self._part(arguments, 0, cut), self._part(arguments, cut, rows)]
                splits.append([(self._value(each), each) for each in parts])

        for candidate in self._candidates(form, arguments[-1]):
            if all(_adds_up(candidate, split, whole, tolerance) for split in splits):
                return candidate
        return form._replace(mean_over="unknown")

    def _candidates(self, form: LossForm, labels: Any) -> list[LossForm]:
        candidates = [form, form._replace(mean_over="nothing")]
        if self._is_by_row(labels) and not labels.is_floating_point():
            for ignored in _IGNORED_LABELS:
                if (labels == ignored).any():
                    # Equally padded rows fit a mean over rows too, and only -100 is surely padding.
                    place = 0 if ignored == -100 else len(candidates)
                    candidates.insert(place, form._replace(mean_over="labels", ignored=ignored))
        return candidates


def _adds_up(
    form: LossForm, split: list[tuple[float, Any]], whole: float, tolerance: float
) -> bool:
    """Whether the losses of a batch's parts combine to ``whole``, assuming this form."""
    total = 0.0
    counted = 0
    for value, arguments in split:
        count = _count(form, arguments)
        total += value * count if count else 0.0
        counted += count
    if form.mean_over != "nothing":
        total /= max(counted, 1)
    size = sum(abs(value) for value, _ in split if math.isfinite(value))
    return abs(total - whole) <= tolerance * size + 1e-6


def _count(form: LossForm, arguments: Any) -> int:
    if form.mean_over == "nothing":
        return 1
    if form.mean_over == "labels":
        return int((arguments[-1] != form.ignored).sum())
    return min(len(each) for each in nested.leaves(arguments) if getattr(each, "ndim", 0))
