"""Computes each kind of loss with its denominator, from this rank alone.

Only ``settle``, on a first batch, compares what the ranks have found.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from orca._model import loss_inputs, loss_probe
from orca._model.loss_inputs import LabelRange
from orca._model.loss_probe import LossForm
from orca._runtime.log import warn
from orca.learn import _broadcasts, _heads, _losses
from orca.learn._heads import Heads

# What a loss's mean divides by. It stays a tensor on a GPU, and is None for a sum.
LossDenominator = float | torch.Tensor | None
# Given what this rank has found, returns what all ranks have found.
Gather = Callable[[Any], list[Any]]
_IGNORED = -100


class BatchContext(NamedTuple):
    """What a loss needs to know of its batch, beside the output and the labels."""

    # This rank's number of real rows (0 for a borrowed batch), and their values in weight_col.
    rows: int = 0
    weights: torch.Tensor | None = None
    label_range: LabelRange | None = None
    label_names: tuple[str, ...] = ()
    # Whether rows may differ in their number of labels, in which case the mean is over labels.
    ragged: bool = False
    training: bool = False
    # Whether the model may give no loss, as in evaluation by metrics alone.
    optional: bool = False


class LossTerm(NamedTuple):
    """A loss value, with the denominator of its mean."""

    value: torch.Tensor
    denominator: LossDenominator

    def on_host(self) -> "LossTerm":
        """Return the term with a CPU denominator as a number. It never waits for a GPU."""
        if isinstance(self.denominator, torch.Tensor) and self.denominator.is_cpu:
            return LossTerm(self.value, self.denominator.item())
        return self

    def detached(self) -> "LossTerm":
        """Return the term without its autograd graph."""
        return LossTerm(self.value.detach(), self.denominator)


class Loss(NamedTuple):
    """The loss of one batch."""

    value: torch.Tensor
    # These add up to the value. A plain mean over rows has none.
    terms: tuple[LossTerm, ...]
    # Values that are only reported, such as the loss of each head.
    parts: dict[str, LossTerm]

    def detached(self) -> "Loss":
        """Return the loss without its autograd graph."""
        terms = tuple(each.detached() for each in self.terms)
        parts = {name: each.detached() for name, each in self.parts.items()}
        return Loss(self.value.detach(), terms, parts)


class LossKind:
    """The base class of the adapters that call each kind of loss."""

    def settle(self, output: Any, target: Any, context: BatchContext, gather: Gather) -> None:
        """Learn from a first batch what cannot be known of the loss beforehand."""

    def state_dict(self) -> dict[str, Any]:
        """Return what ``settle`` has learnt, as plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what ``state_dict`` returned, in place of ``settle``."""

    def __call__(self, output: Any, target: Any, context: BatchContext) -> Loss | None:
        """Return the scalar loss of a batch."""
        raise NotImplementedError


def kind_of(loss: Any, splits_batches: bool) -> LossKind:
    """Return the adapter for a loss.

    ``splits_batches`` says whether one update covers several batches, through several ranks or
    gradient accumulation.
    """
    if loss is None:
        return ModelsOwnLoss()
    if isinstance(loss, Heads):
        return HeadLosses(
            {name: kind_of(each, splits_batches) for name, each in loss.losses.items()}
        )
    if _losses.is_torch_loss(loss):
        return TorchLoss(loss)
    return CustomLoss(loss, splits_batches)


class TorchLoss(LossKind):
    """One of ``torch.nn``'s losses, whose denominators are known."""

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._names = loss_inputs.names_of(loss)
        self._label_kind = _losses.label_kind(loss)
        self._unreduced = view_of(loss, {"reduction": property(lambda view: "none")})
        self._summed = view_of(loss, {"reduction": property(lambda view: "sum")})

    def __call__(self, output: Any, target: Any, context: BatchContext) -> Loss:
        """Fit the output and the labels to the loss, and call it."""
        scores = _losses.scores_of(output)
        arguments = loss_inputs.in_order(self._loss, self._names, scores, target)
        loss = self._of_arguments(arguments, context)
        if not loss.value.ndim:
            return loss
        mean = loss.value.mean()
        return Loss(mean, tuple(LossTerm(mean, each.denominator) for each in loss.terms), {})

    def as_criterion(self, context: BatchContext, *arguments: Any, **keywords: Any) -> Loss:
        """Call the loss with its own arguments, as a user's training step does."""
        if keywords or len(arguments) != len(self._names):
            arguments = inspect.signature(self._loss.forward).bind(*arguments, **keywords).args
        return self._of_arguments(list(arguments), context._replace(ragged=False))

    def _of_arguments(self, arguments: list[Any], context: BatchContext) -> Loss:
        loss = self._loss
        arguments = loss_inputs.fitted(loss, arguments, context.label_range)
        label_weights = self._label_weights(arguments[1])
        if context.weights is not None:
            losses = self._unreduced.forward(*arguments)
            if isinstance(loss, nn.CTCLoss) and loss.reduction == "mean":
                losses = losses / torch.as_tensor(arguments[3], device=losses.device).clamp_min(1)
            sums_rows = loss.reduction == "batchmean"
            return _weighted_by_row(losses, context.weights, label_weights, sums_rows)
        if label_weights is not None and loss.reduction == "mean":
            return _mean(self._summed.forward(*arguments), label_weights.sum())

        value = loss.forward(*arguments)
        if loss.reduction == "sum":
            return _with_denominator(value, None)
        if context.ragged and self._label_kind:
            if loss.reduction == "batchmean":
                return _with_denominator(value, len(arguments[0]))
            return _with_denominator(value, arguments[1].numel())
        return Loss(value, (), {})

    def _label_weights(self, target: torch.Tensor) -> torch.Tensor | None:
        """Return what each label adds to the denominator, where that need not be 1."""
        if self._label_kind != "index" or target.is_floating_point():
            return None
        ignored = _losses.ignored_class(self._loss)
        if ignored is None:
            return None
        counts = target != ignored
        class_weights: Any = self._loss.weight
        if class_weights is None:
            return counts
        return class_weights[target * counts] * counts


class CustomLoss(LossKind):
    """A user's loss function. The first batch is probed for its label shape and its denominator."""

    def __init__(self, loss: Callable[..., Any], splits_batches: bool) -> None:
        self._loss = loss
        self._splits_batches = splits_batches
        self._form = LossForm()
        self._is_watched = False

    def settle(self, output: Any, target: Any, context: BatchContext, gather: Gather) -> None:
        """Probe the loss. Any rank's finding counts, as another rank's rows may show nothing."""
        found = loss_probe.form_of(self._loss, output, target, context.rows)
        # "rows" and "output" are also what a rank reports whose batch shows nothing.
        self._form = min(
            gather(found), key=lambda form: (form.mean_over == "rows", form.labels == "output")
        )
        if self._form.mean_over == "unknown" and self._splits_batches and context.training:
            warn(
                "The loss is not a mean over rows: that of a batch differs from the mean over "
                "its parts. It sees one batch at a time, so the result depends on the number "
                "of workers and on accumulate_steps. Unless it couples rows on purpose, return "
                "a mean, or pass one of torch's losses, which may be summed or weighted."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the shape of the labels and the denominator."""
        return self._form._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the shape of the labels and the denominator."""
        self._form = LossForm(**state)

    def __call__(self, output: Any, target: Any, context: BatchContext) -> Loss:
        """Call the function."""
        arguments = self._form.arguments(output, target)
        if not self._is_watched and context.rows > 1:
            self._is_watched = True
            result = _broadcasts.watched("The loss", self._loss, arguments, context.rows)
        else:
            result = self._loss(*arguments)
        if isinstance(self._loss, nn.AdaptiveLogSoftmaxWithLoss):
            result = result.loss

        parts = {}
        if isinstance(result, Mapping):
            parts = _parts_of(result, context)
            result = result["loss"]
        loss = _as_mean_over_rows(result, context)
        if context.weights is None and self._form.mean_over == "nothing":
            loss = _with_denominator(loss.value, None)
        if context.weights is None and self._form.mean_over == "labels":
            loss = _with_denominator(loss.value, (arguments[-1] != self._form.ignored).sum())
        return Loss(loss.value, loss.terms, parts)


class ModelsOwnLoss(LossKind):
    """The loss that a model returns, as Hugging Face's do."""

    def __init__(self) -> None:
        # For a mean over labelled tokens: how many tokens at the start of each row do not count.
        self._skipped_tokens: int | None = None

    def settle(self, output: Any, target: Any, context: BatchContext, gather: Gather) -> None:
        """See whether the loss is the cross-entropy of the tokens, or of the next tokens."""
        found = gather(_skipped_tokens(output, _labels_of(target)))
        self._skipped_tokens = max((each for each in found if each is not None), default=None)

    def state_dict(self) -> dict[str, Any]:
        """Return which tokens the mean is over."""
        return {"skipped_tokens": self._skipped_tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take which tokens the mean is over."""
        self._skipped_tokens = state["skipped_tokens"]

    def __call__(self, output: Any, target: Any, context: BatchContext) -> Loss | None:
        """Take the loss from the output."""
        value = _loss_in(output)
        if value is None:
            if context.optional:
                return None
            raise ValueError(
                "The estimator has no loss, so the model must return its own: a scalar, or a "
                "mapping with a 'loss' entry. Otherwise pass loss=, such as nn.MSELoss()."
            )
        if self._skipped_tokens is None or context.weights is not None:
            return _as_mean_over_rows(value, context)
        labels = _labels_of(target)[:, self._skipped_tokens :]
        return _with_denominator(value, (labels != _IGNORED).sum())


class HeadLosses(LossKind):
    """A loss for each output, each with a denominator of its own."""

    def __init__(self, heads: dict[str, LossKind]) -> None:
        self._heads = heads

    def _pick(self, name: str, output: Any, target: Any, context: BatchContext) -> tuple[Any, Any]:
        is_named = len(self._heads) > 1 or bool(context.label_names)
        picked = _heads.pick("The loss", name, output, target, context.label_names, is_named)
        if len(self._heads) > 1 and torch.is_tensor(target):
            raise ValueError("A loss for each head needs the labels as a dict by their names.")
        return picked

    def settle(self, output: Any, target: Any, context: BatchContext, gather: Gather) -> None:
        """Settle each head's loss."""
        for name, head in self._heads.items():
            head.settle(*self._pick(name, output, target, context), context, gather)

    def state_dict(self) -> dict[str, Any]:
        """Return what each head has learnt."""
        return {name: head.state_dict() for name, head in self._heads.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what each head has learnt."""
        for name, head in self._heads.items():
            head.load_state_dict(state[name])

    def __call__(self, output: Any, target: Any, context: BatchContext) -> Loss:
        """Return the sum of the heads' losses."""
        # The range is that of one column of classes, which need not be this head's.
        context = context._replace(label_range=None)
        terms = []
        parts = {}
        for name, head in self._heads.items():
            loss = head(*self._pick(name, output, target, context), context)
            assert loss is not None
            term = loss.terms[0] if loss.terms else LossTerm(loss.value, context.rows)
            terms.append(term)
            parts[f"{name}_loss"] = term
            for key, part in loss.parts.items():
                parts[f"{name}_{key}"] = part
        total = terms[0].value
        for term in terms[1:]:
            total = total + term.value
        return Loss(total, tuple(terms), parts)


def view_of(loss: nn.Module, members: dict[str, Any], bases: tuple[type, ...] = ()) -> Any:
    """Return a view of a loss with some members overridden.

    The view shares the loss's attributes, so a later change to either affects both.
    """
    kind = type(type(loss).__name__, (*bases, type(loss)), members)
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(loss))
    return view


def _with_denominator(value: torch.Tensor, denominator: LossDenominator) -> Loss:
    return Loss(value, (LossTerm(value, denominator),), {})


def _mean(total: torch.Tensor, count: torch.Tensor) -> Loss:
    """Return ``total / count`` as a loss. A count of 0 gives 0 rather than NaN."""
    count = count.detach()
    divisor = (count + (count == 0)).to(torch.promote_types(total.dtype, torch.float32))
    return _with_denominator((total / divisor).to(total.dtype), count)


def _as_mean_over_rows(value: Any, context: BatchContext) -> Loss:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The loss must be a tensor, not a {type(value).__name__}.")
    if context.weights is not None:
        return _weighted_by_row(value, context.weights)
    return Loss(value.mean() if value.ndim else value, (), {})


def _weighted_by_row(
    losses: torch.Tensor,
    weights: torch.Tensor,
    label_weights: torch.Tensor | None = None,
    sums_rows: bool = False,
) -> Loss:
    if losses.shape[:1] != weights.shape:
        raise ValueError(
            "With weight_col or from_table, use one of torch's losses, or a loss that returns one "
            f"value a row. For {len(weights)} rows this one returned shape {tuple(losses.shape)}."
        )
    losses = losses.reshape(len(weights), -1)
    if label_weights is None:
        by_row = losses.sum(1) if sums_rows else losses.mean(1)
        return _mean((by_row * weights).sum(), weights.sum())
    counts = label_weights.reshape(len(weights), -1).sum(1)
    return _mean((losses.sum(1) * weights).sum(), (counts * weights).sum())


def _parts_of(result: Mapping[Any, Any], context: BatchContext) -> dict[str, LossTerm]:
    """Return the entries of a loss's dict that are only reported."""
    if "loss" not in result:
        raise TypeError(
            f"The loss returned a dict of {list(result)}. Add what is to be trained as 'loss'."
        )
    parts = {}
    for key, each in result.items():
        if key == "loss":
            continue
        value = torch.as_tensor(each).detach().double()
        if context.weights is not None and value.shape[:1] == context.weights.shape:
            parts[str(key)] = _weighted_by_row(value, context.weights).terms[0]
        else:
            parts[str(key)] = LossTerm(value.mean(), context.rows)
    return parts


def _loss_in(output: Any) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        return None if output.ndim else output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, torch.Tensor) else None


def _labels_of(target: Any) -> Any:
    return target.get("labels") if isinstance(target, Mapping) else target


@torch.no_grad()
def _skipped_tokens(output: Any, labels: Any) -> int | None:
    """Return 0 if a model's loss predicts each token, 1 if the next token, and otherwise None."""
    loss = _loss_in(output)
    logits = _losses.scores_of(output)
    if loss is None or loss.ndim or not (torch.is_tensor(logits) and torch.is_tensor(labels)):
        return None
    if labels.ndim != 2 or labels.is_floating_point() or logits.shape[:-1] != labels.shape:
        return None
    if logits.shape[-1] <= labels.max() or ((labels < 0) & (labels != _IGNORED)).any():
        return None
    errors = {}
    for skipped in (0, 1):
        scores = logits[:, : logits.shape[1] - skipped].flatten(0, 1).float()
        entropy = functional.cross_entropy(scores, labels[:, skipped:].flatten().long())
        if torch.isclose(entropy, loss.float(), rtol=0.01):  # The margin is for 16-bit floats.
            errors[skipped] = float((entropy - loss).abs())
    return min(errors, key=errors.__getitem__, default=None)
