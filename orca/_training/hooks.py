"""The ``runner`` that callbacks are given, and calling their hooks."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from orca._distributed.replica import TrainingReplica
from orca._model import checkpoint_file
from orca._model.replica import on_cpu
from orca._protocol import Emit, Post


class Runner:
    """The state of one call on one rank. ``model`` and ``models`` are without DDP."""

    def __init__(
        self, replica: TrainingReplica, callbacks: list[Any], emit: Emit, num_epochs: int = 0
    ) -> None:
        self._replica, self._callbacks, self._emit = replica, callbacks, emit
        self._held_posts: list[Post] = []
        self._initial: list[dict[str, Any]] = []
        self.config = replica.operator.config
        self.rank, self.size = replica.rank, replica.world_size
        # The epoch that this fit ends with; 0 in evaluate and predict.
        self.num_epochs = num_epochs
        self.batch: Any = None
        self.batch_idx = 0
        self.output: Any = None
        self.target: Any = None
        self.loss: Any = None
        self.epoch_stats: dict[str, Any] = {}
        self.stop = False

    def __getattr__(self, name: str) -> Any:
        if name in ("model", "models"):
            return self._replica.modules if name == "models" else self._replica.modules[0]
        if name in ("optimizer", "optimizers", "scheduler", "schedulers", "criterion"):
            return getattr(self._replica.operator, name)
        raise AttributeError(f"The runner has no attribute {name!r}.")

    @property
    def epochs(self) -> int:
        """How many epochs are finished, over all calls."""
        return self._replica.epoch

    @property
    def global_step(self) -> int:
        """How many optimizer steps were taken, over all calls."""
        return self._replica.global_step

    def _hook(self, name: str) -> Callable[[], None] | None:
        """Return what calls a hook that runs each batch, or None if no callback has it."""
        methods = [getattr(each, name) for each in self._callbacks if each._listens_to(name)]

        def call() -> None:
            for method in methods:
                method(self)

        return call if methods else None

    def _fire(self, name: str) -> None:
        for callback in self._callbacks:
            getattr(callback, name)(self)

    def _post(self, callback: Any, message: Any, with_snapshot: bool = False) -> None:
        """Send a message to a callback's desk: now, or with a snapshot that all ranks then take."""
        post = Post(next(i for i, each in enumerate(self._callbacks) if each is callback), message)
        if with_snapshot:
            self._held_posts.append(post)
        elif self.rank == 0:
            self._emit(post)

    def _higher_is_better(self, key: str) -> bool | None:
        metrics = self._replica.recipe.metrics
        known = {f"val_{name.lower()}": each.higher_is_better for name, each in metrics.items()}
        if known.get(key) is not None:
            return bool(known[key])
        return False if key.endswith("loss") else None

    def _copy_weights(self) -> Any:
        if self.rank:
            return None
        return copy.deepcopy(on_cpu({"models": [each.state_dict() for each in self.models]}))

    def _restore_weights(self, weights: Any) -> None:
        weights = self._replica.collective.broadcast(weights)
        for module, saved in zip(self.models, weights["models"], strict=True):
            module.load_state_dict(saved)

    def _note_initial_state(self) -> None:
        self._initial = [copy.deepcopy(_plain_attributes(each)) for each in self._callbacks]

    def _callback_state(self) -> list[tuple[str, dict[str, Any]]]:
        """Return what changed in each callback, so that resuming keeps new constructor values."""
        state = []
        for callback, initial in zip(self._callbacks, self._initial, strict=True):
            now = _plain_attributes(callback)
            changed = {k: v for k, v in now.items() if k not in initial or _differ(v, initial[k])}
            state.append((type(callback).__name__, on_cpu({"values": changed})["values"]))
        return state

    def _restore_callbacks(self, state: list[tuple[str, dict[str, Any]]]) -> None:
        saved = list(state)
        for callback in self._callbacks:
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                vars(callback).update(saved.pop(names.index(type(callback).__name__))[1])


def _plain_attributes(callback: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(callback).items() if checkpoint_file.is_plain(value)}


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor | np.ndarray):
        return True
    try:
        return bool(first != second)
    except (RuntimeError, ValueError):  # It holds tensors or arrays.
        return True
