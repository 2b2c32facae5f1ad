"""Resolves a search's arguments into its metric, sampler, pruner, optimizer and loss."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optuna
import torch

from orca._model.instances import is_instance
from orca._runtime.arguments import check_choice, suggest
from orca.automl._space import Space
from orca.learn import _metric_base, metrics
from orca.learn._metric_base import Metric

_LOSSES = ("val_loss", "train_loss")
_ALIASES = {"loss": "val_loss", "f1": "f1score", "acc": "accuracy"}
# BigDL passes Ray Tune's names for what Optuna calls otherwise.
_OF_TUNE = {"grace_period": "min_resource", "max_t": "max_resource"}


@dataclass(frozen=True)
class Goal:
    """The statistic that a search improves, and the metrics that each trial needs for it."""

    key: str
    higher: bool
    metrics: dict[str, Metric]

    def sign(self, score: float) -> float:
        """Return the score, negated if necessary so that higher is better."""
        return score if self.higher else -score

    def score_in(self, stats: Mapping[str, Any]) -> float | None:
        """Return the score in an epoch's statistics, if they have it."""
        for name in (self.key, f"val_{self.key.lower()}"):
            if name in stats:
                return float(stats[name])
        return None

    @classmethod
    def of(cls, metric: Any, mode: str | None, given: Any, loss: Any, open_ended: bool) -> "Goal":
        """Build the goal from a search's ``metric``, its mode, and the other metrics ``given``.

        If ``open_ended``, the user's own code may report statistics under other names.
        """
        check_choice("metric_mode", mode, (None, "min", "max"))
        named = _metric_base.by_name(given)
        losses = _loss_keys(loss)
        if isinstance(metric, str) and metric in losses:
            key = metric
        elif isinstance(metric, str) and f"val_{metric}" in losses:
            key = f"val_{metric}"
        elif metric is None or isinstance(metric, str):
            key, metric = _by_name(metric or "val_loss", named, open_ended and mode is not None)
        else:
            name, metric = _as_named_metric(metric)
            named = {n: each for n, each in named.items() if n.lower() != name.lower()}
            named[name] = metric
            key = _key_of(name)
        if mode is not None:
            return cls(key, mode == "max", named)
        if key in losses:
            return cls(key, False, named)
        if metric is None or metric.higher_is_better is None:
            raise ValueError(f"Pass metric_mode='min' or 'max', to say which way {key!r} improves.")
        return cls(key, bool(metric.higher_is_better), named)


def _loss_keys(loss: Any) -> list[str]:
    """Return the statistics that are losses. A dict of losses has some for each head."""
    keys = list(_LOSSES)
    if isinstance(loss, Mapping):
        for head in loss:
            keys += [f"val_{head}_loss", f"train_{head}_loss"]
    return keys


def _key_of(name: str) -> str:
    """Return the statistic under which ``fit`` reports the metric of this name."""
    return name if name.startswith("val_") else f"val_{name.lower()}"


def _as_named_metric(metric: Any) -> tuple[str, Metric]:
    """Return the name and the Metric for a metric, or for a function ``f(y_true, y_pred)``."""
    if callable(metric) and not hasattr(metric, "update") and not isinstance(metric, type):
        metric = metrics.OnAllRows(metric)
    (item,) = _metric_base.by_name(metric).items()
    return item


def _by_name(name: str, named: dict[str, Metric], any_name: bool) -> tuple[str, Metric | None]:
    """Return the key and the metric for a name. One of orca's own is added to ``named``."""
    folded = _ALIASES.get(name.lower(), name.lower())
    if folded in _LOSSES:
        return folded, None
    short = folded.removeprefix("val_").replace("_", "")
    for own, metric in named.items():
        if own.lower().removeprefix("val_").replace("_", "") == short:
            return _key_of(own), metric
    built_in = {each.lower(): each for each in metrics.__all__ if each != "OnAllRows"}
    if short in built_in:
        named[built_in[short]] = getattr(metrics, built_in[short])()
        return f"val_{short}", named[built_in[short]]
    if any_name:
        return name, None
    known = [*_LOSSES, *map(str.lower, named), *built_in]
    raise ValueError(
        f"There is no metric {name!r}. {suggest(name, known)} A metric, or a function "
        "f(y_true, y_pred), may be given too."
    )


def _build(argument: str, kind: Any, usual: dict[str, Any], given: Mapping[str, Any] | None) -> Any:
    """Build a sampler or a pruner. The ``given`` keywords override the ``usual`` ones."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Optuna marks some as experimental.
            return kind(**{**usual, **(given or {})})
    except TypeError as error:
        raise TypeError(f"{argument} goes to Optuna's {kind.__name__}: {error}") from None


def sampler_for(name: Any, given: Mapping[str, Any] | None, seed: int) -> Any:
    """Return the Optuna sampler for ``search_alg`` and ``search_alg_params``."""
    if isinstance(name, optuna.samplers.BaseSampler):
        if given:
            raise ValueError("search_alg is a sampler already, so search_alg_params has no effect.")
        return name
    check_choice("search_alg, unless it is an Optuna sampler,", name or "tpe", ("tpe", "random"))
    if name == "random":
        return _build("search_alg_params", optuna.samplers.RandomSampler, {"seed": seed}, given)
    usual = {"seed": seed, "constant_liar": True}  # So that concurrent trials differ.
    return _build("search_alg_params", optuna.samplers.TPESampler, usual, given)


def pruner_for(name: Any, given: Mapping[str, Any] | None, epochs: int) -> Any:
    """Return the Optuna pruner for ``scheduler`` and ``scheduler_params``."""
    pruners = optuna.pruners
    if name is None or isinstance(name, pruners.BasePruner):
        if given:
            raise ValueError("scheduler_params has an effect only with a scheduler's name.")
        return name or pruners.NopPruner()
    halving: tuple[Any, dict[str, int]] = (
        pruners.SuccessiveHalvingPruner,
        {"min_resource": 1, "reduction_factor": 3},
    )
    kinds = {
        "asha": halving,
        "async_hyperband": halving,
        "hyperband": (pruners.HyperbandPruner, {"max_resource": epochs}),
        "median": (pruners.MedianPruner, {}),
    }
    check_choice("scheduler, unless it is an Optuna pruner,", name, kinds)
    own = {_OF_TUNE.get(key, key): each for key, each in (given or {}).items()}
    if name == "median" and "min_resource" in own:
        own["n_warmup_steps"] = own.pop("min_resource")
    if name != "hyperband" and own.pop("max_resource", epochs) < epochs:
        raise ValueError("max_t would end each trial before its epochs do. Lower epochs instead.")
    return _build("scheduler_params", *kinds[name], own)


def _of_torch(argument: str, name: str, module: Any, base: type) -> type:
    """Return the optimizer class or the loss class that has this name in torch."""
    kinds = {}
    for key, value in vars(module).items():
        is_subclass = isinstance(value, type) and issubclass(value, base) and value is not base
        if is_subclass and (argument != "loss" or "Loss" in key):
            kinds[key] = value
    if name not in kinds:
        raise ValueError(f"torch has no {argument} {name!r}. {suggest(name, kinds)}")
    return kinds[name]


def _optimizer(kind: type, model: Any, config: dict[str, Any]) -> Any:
    return kind(model.parameters(), lr=config.get("lr", 1e-3))


def check_rate(space: Space, optimizer: Any) -> None:
    """Raise if ``lr`` is searched but the optimizer is an instance, whose rate is fixed."""
    if "lr" in space.domains and is_instance(optimizer, torch.optim.Optimizer):
        raise ValueError(
            "search_space has 'lr', but optimizer is an instance, which keeps its own rate. Pass "
            "its name, or a function f(model, config)."
        )


def with_classes(optimizer: Any, loss: Any) -> dict[str, Any]:
    """Return the ``optimizer`` and ``loss`` keywords, resolving the names of torch's classes."""
    if isinstance(optimizer, str):
        kind = _of_torch("optimizer", optimizer, torch.optim, torch.optim.Optimizer)
        optimizer = functools.partial(_optimizer, kind)
    if isinstance(loss, str):
        loss = _of_torch("loss", loss, torch.nn, torch.nn.Module)()
    return {"optimizer": optimizer, "loss": loss}
