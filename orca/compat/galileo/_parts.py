"""What users of the Trainer subclass."""

from typing import Any


class BaseInputs:
    """Gives this process's batches. The Trainer adds its keywords to ``config`` before it asks."""

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self.config = dict(config or {})

    def train_data(self) -> Any:
        """Return the batches to train on."""
        raise self._missing("train_data")

    def evaluate_data(self) -> Any:
        """Return the batches to evaluate."""
        raise self._missing("evaluate_data")

    def predict_data(self) -> Any:
        """Return the batches to predict."""
        raise self._missing("predict_data")

    def _missing(self, method: str) -> ValueError:
        return ValueError(f"{type(self).__name__} has no {method}. Define it, or pass inputs_fn.")


class Module:
    """The steps. ``model(inputs)`` returns a dict: scalars with ``loss``, or the predictions."""

    def train_step(self, inputs: Any, model: Any, optimizer: Any) -> dict[str, Any]:
        """Take one optimizer step, and return the model's outputs."""
        optimizer.zero_grad()
        outputs: dict[str, Any] = model(inputs)
        if not isinstance(outputs, dict) or "loss" not in outputs:
            raise ValueError(
                f"In training the model must return a dict with 'loss': {outputs!r:.80}"
            )
        outputs["loss"].backward()
        optimizer.step()
        return outputs

    def evaluate_step(self, inputs: Any, model: Any) -> dict[str, Any]:
        """Return the model's scalars."""
        return model(inputs)

    def predict_step(self, inputs: Any, model: Any) -> dict[str, Any]:
        """Return ``ids`` and ``embeddings``."""
        return model(inputs)


class BaseHook:
    """Override any method. Hooks run in every process."""

    def on_train_begin(self) -> None:
        """Run before training."""

    def on_train_end(self) -> None:
        """Run after training."""

    def on_evaluate_begin(self) -> None:
        """Run before evaluation."""

    def on_evaluate_end(self) -> None:
        """Run after evaluation."""

    def on_predict_begin(self) -> None:
        """Run before prediction."""

    def on_predict_end(self, outputs: list[dict[str, Any]]) -> None:
        """Run after prediction, with this process's outputs, a dict a batch."""

    def on_epoch_begin(self, epoch: int, steps: int | None) -> None:
        """Run before an epoch, counted from 0. ``steps`` is None if it is not known."""

    def on_epoch_end(self, outputs: dict[str, Any]) -> None:
        """Run after an epoch, with its means over all processes."""

    def on_batch_begin(self, step: int) -> None:
        """Run before a batch, counted from 1."""

    def on_batch_end(self, outputs: dict[str, Any]) -> None:
        """Run after a batch, with what its step returned."""
