"""The keywords of ``train``, ``evaluate`` and ``predict``."""

from typing import Any

import torch

from orca._runtime.arguments import check_choice, check_count

DEFAULTS: dict[str, Any] = {
    "model_dir": "./",
    "inputs_fn": None,
    "num_epochs": 1,
    "start_epoch": 0,
    "optimizer": "adam",
    "learning_rate": 0.001,
    "momentum": 0.9,
    "weight_decay": 0,
    "log_steps": 10,
    "log_max_times_per_epoch": 100,
    "save_checkpoint_epochs": 1,
    "save_best_model": False,
    "resume": None,
    "hooks": None,
    "gpu_status": False,
    "save_predict_fn": None,
    "batch_size": None,
    "max_id": None,
    "batch_num": None,
}


def checked(mode: str, keywords: dict[str, Any], has_inputs: bool) -> dict[str, Any]:
    """Validate the keywords and fill in the defaults. Unknown ones are kept, for the inputs."""
    options = {**DEFAULTS, **keywords, "mode": mode}
    check_choice("mode", mode, ("train", "evaluate", "predict"))
    check_choice("optimizer", options["optimizer"], ("adam", "sgd", "momentum"))
    for name in ("num_epochs", "log_steps", "log_max_times_per_epoch", "save_checkpoint_epochs"):
        check_count(name, options[name])
    for name in ("batch_size", "max_id", "batch_num"):
        check_count(name, options[name], optional=True)
    check_count("start_epoch", options["start_epoch"], 0)
    if not has_inputs and options["inputs_fn"] is None:
        raise ValueError("There are no inputs. Pass inputs to the Trainer, or inputs_fn.")
    return options


def make_optimizer(model: torch.nn.Module, options: dict[str, Any]) -> torch.optim.Optimizer:
    """Return the optimizer that the keywords name."""
    common = {"lr": options["learning_rate"], "weight_decay": options["weight_decay"]}
    if options["optimizer"] == "adam":
        return torch.optim.Adam(model.parameters(), **common)
    if options["optimizer"] == "momentum":
        common |= {"momentum": options["momentum"], "nesterov": True}
    return torch.optim.SGD(model.parameters(), **common)
