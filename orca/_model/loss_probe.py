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
_TORCH_IGNORED = -100
_IGNORED_LABELS = (_TORCH_IGNORED, -1, 0)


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


def _length(leaf: Any) -> int | None:
    return len(leaf) if torch.is_tensor(leaf) and leaf.ndim else None


class _Trial:
    def __init__(self, loss: Callable[..., Any], output: Any, target: Any, rows: int) -> None:
        self._loss = loss
        self._batch = (output, target)
        self._rows = rows
        if torch.is_tensor(target) and target.ndim == 1 and _length(output) == len(target):
            self._rows = len(target)  # Both may be flattened, and then each token is a row.
        # A model may flatten its output to one entry a token, while the labels keep their rows.
        self._tokens_per_row = 1
        if torch.is_tensor(target) and _length(target) == self._rows:
            self._tokens_per_row = target[0].numel()
        if self._rows == 1:  # A sum and a broadcast show only over two rows.
            self._batch = self._with_rows(self._batch, lambda tensor: torch.cat([tensor, tensor]))
            self._rows = 2

    def _is_by_row(self, leaf: Any) -> bool:
        return _length(leaf) == self._rows

    def _with_rows(self, values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Apply ``change`` to each tensor that has rows. It gets them on the first axis."""

        def changed(leaf: Any) -> Any:
            if self._is_by_row(leaf):
                return change(leaf)
            if _length(leaf) == self._rows * self._tokens_per_row:
                return change(leaf.unflatten(0, (self._rows, -1))).flatten(0, 1)
            return leaf

        return nested.apply(changed, values)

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
                return self._with_denominator(form, arguments)
        return self._with_denominator(LossForm(), LossForm().arguments(*self._batch))

    def _compares_row_by_row(self, arguments: Any) -> bool:
        try:
            copies = self._part(arguments, 0, self._rows)
            return not _broadcasts.happens_in(self._loss, copies, self._rows)
        except Exception:
            return False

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
                splits.append(self._split(arguments, cut))

        def fits(candidate: LossForm) -> bool:
            return all(_adds_up(candidate, split, whole, tolerance) for split in splits)

        by_labels = list(filter(fits, self._means_over_labels(form, arguments[-1])))
        if fits(form):
            # So does a mean over labels, if the rows are padded alike or the losses are all alike.
            for candidate in by_labels:
                if self._shows_when_padded(candidate, arguments, tolerance):
                    return candidate
            return form
        summed = form._replace(mean_over="nothing")
        if fits(summed):
            return summed
        return by_labels[0] if by_labels else form._replace(mean_over="unknown")

    def _split(self, arguments: Any, cut: int) -> list[tuple[float, Any]]:
        parts = [self._part(arguments, 0, cut), self._part(arguments, cut, self._rows)]
        return [(self._value(each), each) for each in parts]

    def _means_over_labels(self, form: LossForm, labels: Any) -> list[LossForm]:
        """Return a form for each label that may be left out, first for those in this batch."""
        if not self._is_by_row(labels) or labels.is_floating_point():
            return []
        possible = _IGNORED_LABELS if labels.dtype.is_signed else (0,)
        ordered = sorted(possible, key=lambda ignored: not (labels == ignored).any())
        return [form._replace(mean_over="labels", ignored=ignored) for ignored in ordered]

    def _shows_when_padded(self, candidate: LossForm, arguments: Any, tolerance: float) -> bool:
        """Whether the loss is this mean over labels on a batch whose first half is padded."""
        assert candidate.ignored is not None
        half = self._rows // 2
        outputs = self._with_rows(arguments[:-1], lambda tensor: _scrambled(tensor, half))
        padded = (*outputs, _padded(arguments[-1], half, candidate.ignored))
        try:
            whole = self._value(self._part(padded, 0, self._rows))
        except Exception:  # Most losses refuse a label that they do not ignore.
            return False
        if not math.isfinite(whole):
            return False

        # A loss that takes -100 surely leaves it out, unless it turns out to divide by the rows.
        is_surely_padding = candidate.ignored == _TORCH_IGNORED
        try:
            split = self._split(padded, half)
        except Exception:
            return is_surely_padding
        if _adds_up(candidate._replace(mean_over="rows"), split, whole, tolerance):
            return False
        return is_surely_padding or _adds_up(candidate, split, whole, tolerance)


def _padded(labels: torch.Tensor, rows: int, ignored: int) -> torch.Tensor:
    """Return a copy whose first rows keep only their first label, or none if they have just one."""
    padded = labels.clone(memory_format=torch.contiguous_format)
    by_row = padded.view(len(padded), -1)
    kept = 1 if by_row.shape[1] > 1 else 0
    by_row[:rows, kept:] = ignored
    return padded


def _scrambled(output: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a copy with random first rows, as a new model gives all labels about the same loss."""
    if not (output.is_floating_point() and output.numel()):
        return output
    are_probabilities = output.min() >= 0 and 0 < output.max() <= 1
    highest = 1 if are_probabilities else 8
    scrambled = output.clone()
    scrambled[:rows].uniform_(0, highest, generator=torch.Generator().manual_seed(0))
    return scrambled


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
