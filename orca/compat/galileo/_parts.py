"""The classes that users of the Trainer subclass: inputs, steps and hooks."""

from typing import Any


class BaseInputs:
    """Provides one process's batches. Override the method for each mode that you use.

    Args:
        config: Your own settings, kept as ``config``. The Trainer adds the keywords of the run to
            it before it asks for batches.

    Examples:
        >>> import torch
        >>> from orca.compat.galileo import BaseInputs
        >>> class Inputs(BaseInputs):
        ...     def train_data(self):
        ...         return torch.arange(4).split(self.config["batch_size"])
        >>> Inputs({"batch_size": 2}).train_data()
        (tensor([0, 1]), tensor([2, 3]))
    """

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
    """Defines what is done with one batch. Subclass it for custom steps.

    By default ``model(inputs)`` must return a dict: scalars, including ``loss``, for training and
    evaluation, and ``ids`` and ``embeddings`` for prediction.

    Examples:
        >>> from orca.compat.galileo import Module
        >>> class Embed(Module):
        ...     def predict_step(self, inputs, model):
        ...         return {"ids": inputs, "embeddings": model(inputs)}
    """

    def train_step(self, inputs: Any, model: Any, optimizer: Any) -> dict[str, Any]:
        """Take one optimizer step, and return the model's dict of outputs.

        Args:
            inputs: One batch.
            model: The model to train.
            optimizer: Its optimizer.
        """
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
        """Return the model's dict of scalars for a batch.

        Args:
            inputs: One batch.
            model: The model to evaluate.
        """
        return model(inputs)

    def predict_step(self, inputs: Any, model: Any) -> dict[str, Any]:
        """Return a dict with the ``ids`` and the ``embeddings`` of a batch.

        Args:
            inputs: One batch.
            model: The model to predict with.
        """
        return model(inputs)


class BaseHook:
    """The base class of the Trainer's ``hooks``. Override any method. It runs in every process.

    Examples:
        >>> from orca.compat.galileo import BaseHook
        >>> class PrintLoss(BaseHook):
        ...     def on_epoch_end(self, outputs):
        ...         print(outputs["loss"])
    """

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
        """Run after prediction.

        Args:
            outputs: This process's outputs, with one dict for each batch.
        """

    def on_epoch_begin(self, epoch: int, steps: int | None) -> None:
        """Run before a training epoch.

        Args:
            epoch: The epoch's number, counted from 0.
            steps: The number of batches, or None if it is not known.
        """

    def on_epoch_end(self, outputs: dict[str, Any]) -> None:
        """Run after a training epoch.

        Args:
            outputs: The epoch's scalars, averaged over all processes.
        """

    def on_batch_begin(self, step: int) -> None:
        """Run before a batch.

        Args:
            step: The batch's number within the epoch, counted from 1.
        """

    def on_batch_end(self, outputs: dict[str, Any]) -> None:
        """Run after a batch.

        Args:
            outputs: What the Module's step returned.
        """
