"""Validates an estimator's keyword arguments, and turns them into a Recipe and Settings."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from orca._arrow.encoding.task import TASKS, Task
from orca._arrow.selection import is_name
from orca._driver.sharded_model import new_weights_dir
from orca._model import defaults
from orca._model.instances import as_list, copy_together, is_instance, warn_of_training_step
from orca._model.member_optimizer import member_optimizer
from orca._model.settings import Recipe, Settings
from orca._runtime.arguments import check_choice, check_positive, parse_bytes
from orca.learn import _metric_base
from orca.learn.pytorch._operator import Overrides, TrainingOperator
from orca.table._encoder import TableEncoder, as_encoder, encoding_of
from orca.table._ensemble import TableEnsemble, check_config
from orca.table._net import TableNet

# The models for which an encoder has more default kinds. A subclass is the user's own model.
_BUILTIN_MODELS = (TableNet, TableEnsemble)
# The arguments that hold the user's code, and what ``make_recipe`` calls them.
_RECIPE_PARTS = {
    "training_operator_cls": "operator",
    "model_creator": "model",
    "optimizer_creator": "optimizer",
    "loss_creator": "loss",
    "scheduler_creator": "scheduler",
    "metrics": "metrics",
    "config": "config",
    "initialization_hook": "initialization_hook",
    "preprocess": "preprocess",
    "preprocess_labels": "preprocess_labels",
    "task": "task",
}
_REPLACED = {
    "horovod": "the default backend, which trains with PyTorch's own DistributedDataParallel",
    "bigdl": "the default backend, or backend='local' for workers on this machine, without Ray",
}


def recipe_and_settings(arguments: dict[str, Any]) -> tuple[Recipe, Settings]:
    """Check the estimator's arguments, and divide them into the user's code and plain values."""
    rest = dict(arguments)
    recipe = make_recipe(**{part: rest.pop(name) for name, part in _RECIPE_PARTS.items()})
    recipe = with_encoder(recipe, rest.pop("encoder"))
    has_default_scheduler = recipe.scheduler and arguments["scheduler_creator"] is None
    if has_default_scheduler and rest["scheduler_step_freq"] != "batch":
        raise ValueError("scheduler_step_freq has no effect without a scheduler_creator.")
    if not rest.pop("sync_stats"):
        warnings.warn("sync_stats=False has no effect: statistics cover all workers.", stacklevel=4)
    rest["group_by_length"] = _length_column(rest["group_by_length"], recipe)
    model_dir = rest.pop("model_dir")
    settings = _settings(rest)
    if settings.sharding:
        _check_sharding(recipe, settings, model_dir)
        settings = dataclasses.replace(settings, weights_dir=new_weights_dir(model_dir))
    if settings.preprocess_workers and not (recipe.preprocess or recipe.preprocess_labels):
        raise ValueError("preprocess_workers has no effect without a preprocess.")
    return recipe, settings


def _check_sharding(recipe: Recipe, settings: Settings, model_dir: str | None) -> None:
    """Raise for an argument that cannot go with sharding."""
    name = f"sharding={settings.sharding!r}"
    if model_dir is None:
        raise ValueError(
            f"{name} needs a model_dir that the driver and all workers share, as no process can "
            "hold a checkpoint in memory."
        )
    if hasattr(recipe.operator, "_framework_for"):
        raise ValueError(f"from_lightning cannot go with {name}. Train the module with from_torch.")
    if recipe.model is None or is_instance(recipe.model, torch.nn.Module):
        raise ValueError(f"{name} needs a creator as model, such as lambda config: Net().")
    given = {
        "TableEnsemble, which from_table trains,": recipe.trains_ensemble,
        "compile=True": settings.compile,
        "ddp_options": settings.ddp_options,
        'precision="16"': settings.precision == "16",
        "A training_operator_cls with its own train_batch or train_epoch": recipe.overrides.step,
        "A training_operator_cls with its own setup": recipe.overrides.setup,
    }
    for argument, is_given in given.items():
        if is_given:
            raise ValueError(f"{argument} cannot go with {name}. Leave one of them out.")


def _settings(arguments: dict[str, Any]) -> Settings:
    """Return the Settings, whose fields have the names of the arguments."""
    values = dict(arguments)
    values["device"] = str(values["device"])
    values["precision"] = str(values["precision"])
    values["ddp_options"] = dict(values["ddp_options"] or {})
    values["dtypes"] = _by_name(dict(values["dtypes"] or {}))
    values["handle_invalid"] = _by_name(values["handle_invalid"])
    if isinstance(values["log_level"], str):
        values["log_level"] = values["log_level"].upper()
    if values["worker_memory"] is not None:
        values["worker_memory"] = parse_bytes("worker_memory", values["worker_memory"])
    if isinstance(values["workers_per_node"], str):
        per_node = values.pop("workers_per_node")
        check_choice("workers_per_node, unless it is a number,", per_node, ["auto"])
        values["per_gpu"] = values["num_workers"] is None
    values["ray_by_name"] = values["backend"] == "ray"
    values["backend"] = backend_of(values["backend"])
    return Settings(**values)


def _by_name(setting: Any) -> Any:
    if isinstance(setting, Mapping):
        return {str(name): each for name, each in setting.items()}
    return setting


def backend_of(backend: str) -> str:
    """Validate ``backend``, and return its canonical name: "ray", "spark" or "local"."""
    if backend in _REPLACED:
        raise ValueError(f"There is no backend={backend!r}. Use {_REPLACED[backend]}.")
    check_choice("backend", backend, ("torch_distributed", "pytorch", "ray", "spark", "local"))
    if backend == "ray":
        _warn_of_batch_size()
    return backend if backend in ("local", "spark") else "ray"


@functools.cache
def _warn_of_batch_size() -> None:
    warnings.warn(
        'In BigDL\'s backend="ray", batch_size was a total over all workers. Here it is per '
        "worker.",
        stacklevel=7,
    )


def make_recipe(
    *, operator: Any, metrics: Any = None, config: Any = None, task: Any = None, **parts: Any
) -> Recipe:
    """Return a Recipe of the user's code, checked as far as possible without running it."""
    operator = operator or TrainingOperator
    if not (isinstance(operator, type) and issubclass(operator, TrainingOperator)):
        raise TypeError(
            f"training_operator_cls must be a subclass of TrainingOperator, not {operator!r}."
        )
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, not a {type(config).__name__}.")
    model = parts.get("model")
    optimizer = parts.get("optimizer")
    if model is None and not Overrides.of(operator).setup:
        raise TypeError("Pass a model: a module, or a function f(config) that returns one.")
    given = {"model": torch.nn.Module, "optimizer": torch.optim.Optimizer}
    heads = parts["loss"] if isinstance(parts.get("loss"), Mapping) else None
    if heads is not None and not (
        heads and all(isinstance(key, str) and callable(each) for key, each in heads.items())
    ):
        raise TypeError(f"As a dict, loss takes a loss for each name of an output, not {heads!r}.")
    if heads and task == "classification":
        raise ValueError('task="classification" has one label, so leave it out for several heads.')
    for each in () if Overrides.of(operator).anything else as_list(model):
        warn_of_training_step(each)
    for name, part in parts.items():
        if part is heads:
            continue
        if not (part is None or callable(part) or is_instance(part, given.get(name, type(None)))):
            raise TypeError(
                f"{name} must be a function{' or an instance' * (name in given)}, not {part!r}."
            )
    if isinstance(optimizer, type):
        raise TypeError(
            "optimizer is a class. Pass "
            f"lambda model, config: {optimizer.__name__}(model.parameters())."
        )
    if parts.get("scheduler") is not None and optimizer is None and task is None:
        raise ValueError("scheduler_creator needs an optimizer.")
    if is_instance(optimizer, torch.optim.Optimizer):
        _check_owned([model, parts.get("loss")], optimizer)
    if is_instance(model, torch.nn.Module):
        # Copy them, so that training and the user's later changes do not affect each other.
        parts |= copy_together(parts)
        for module in as_list(parts["model"]):
            module.cpu()
    recipe = Recipe(
        operator, metrics=_metric_base.by_name(metrics), config=dict(config or {}), **parts
    )
    if recipe.trains_ensemble:
        recipe = _with_member_optimizer(recipe, task)
    return recipe if task is None else _with_task(recipe, task)


def _with_member_optimizer(recipe: Recipe, task: str | None) -> Recipe:
    """Return an ensemble's recipe with its optimizer. Raise if the user has brought other parts."""
    check_choice("For TableEnsemble, task", task, TASKS)
    check_config(recipe.config)
    check_positive('config["lr"]', recipe.config.get("lr", defaults.LEARNING_RATE))
    given = {
        "optimizer": recipe.optimizer,
        "scheduler_creator": recipe.scheduler,
        "training_operator_cls": recipe.operator is not TrainingOperator,
        "preprocess": recipe.preprocess,
        "dict of losses": isinstance(recipe.loss, Mapping),
    }
    for name, part in given.items():
        if part:
            raise ValueError(
                f"TableEnsemble trains each member in a way of its own, so it takes no {name}. "
                "Leave that out, or train TableNet with from_torch."
            )
    return dataclasses.replace(recipe, optimizer=member_optimizer)


def _with_task(recipe: Recipe, task: str) -> Recipe:
    """Return the recipe with a task, and its default loss and optimizer where none is given."""
    check_choice("task", task, TASKS)
    recipe = dataclasses.replace(recipe, task=Task(task))
    if recipe.classifies:
        _require_free("classes", recipe.config, "task")
        if recipe.preprocess_labels is not None:
            raise ValueError(
                'task="classification" turns the labels into indices itself. Leave out '
                "preprocess_labels, or else the task."
            )
    if recipe.loss is None:
        loss = (
            defaults.DefaultCrossEntropyLoss() if recipe.classifies else defaults.DefaultMSELoss()
        )
        recipe = dataclasses.replace(recipe, loss=loss)
    if (
        recipe.optimizer is not None
        or recipe.model is None
        or hasattr(recipe.operator, "_framework_for")
    ):
        return recipe
    check_positive('config["lr"]', recipe.config.get("lr", defaults.LEARNING_RATE))
    scheduler = recipe.scheduler or defaults.Schedule
    return dataclasses.replace(recipe, optimizer=defaults.adamw, scheduler=scheduler)


def with_encoder(recipe: Recipe, encoder: TableEncoder | None) -> Recipe:
    """Return the recipe with an encoder's current encoding.

    Fitting the encoder or the estimator later does not change the other.
    """
    if encoder is None:
        return recipe
    _require_free("encoder", recipe.config, "encoder")
    encoding = encoding_of(encoder)
    if encoding.codes is None:
        encoding = dataclasses.replace(encoding, for_builtin_model=_is_builtin(recipe))
    return dataclasses.replace(recipe, encoding=encoding, as_encoder=as_encoder)


def _is_builtin(recipe: Recipe) -> bool:
    """Whether the encoded columns go straight to one of orca's models, past no code of the user's.

    What a creator builds is known only once the encoder is fitted, so it counts as the user's.
    """
    return recipe.preprocess is None and any(recipe.model is each for each in _BUILTIN_MODELS)


def _length_column(name: Any, recipe: Recipe) -> str | None:
    """Validate ``group_by_length``, and return the column's name or None."""
    if name is not None and not is_name(name):
        raise TypeError(f"group_by_length takes a column's name, not {name!r}.")
    if name is not None and recipe.preprocess is None:
        raise ValueError("group_by_length has no effect without a preprocess that pads each batch.")
    return None if name is None else str(name)


def _require_free(key: str, config: dict[str, Any], argument: str) -> None:
    if key in config:
        raise ValueError(f"With {argument}=, orca sets config[{key!r}] itself. Rename your key.")


def _check_owned(owners: list[Any], optimizer: Any) -> None:
    """Raise unless all of an optimizer instance's parameters belong to the given modules."""
    instances = itertools.takewhile(lambda each: is_instance(each, torch.nn.Module), owners)
    modules = [module for each in instances for module in as_list(each)]
    owned = {id(parameter) for module in modules for parameter in module.parameters()}
    groups = (group for each in as_list(optimizer) for group in each.param_groups)
    if not all(id(parameter) in owned for group in groups for parameter in group["params"]):
        raise ValueError(
            "An optimizer instance must be over the parameters of the module given as model. "
            "With a model creator, pass optimizer=lambda model, config: ... instead."
        )
