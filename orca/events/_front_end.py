"""What the Recommender and the Forecaster share: an estimator, and a fit that stops by itself."""

import dataclasses
import functools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow.encoding.encoding import NotFittedError
from orca._driver import construction
from orca._driver.driver import UNTIL_STOPPED
from orca._driver.estimator import Estimator, PyTorchRayEstimator
from orca._model.replica import Replica
from orca._model.settings import FOUND
from orca._runtime import files
from orca._runtime.arguments import check_count, check_dropout, check_positive, suggest
from orca._runtime.placement import Placement
from orca.events._model import LABELS, Model
from orca.learn.pytorch._history import History
from orca.learn.pytorch.callbacks._base import check_callbacks
from orca.learn.pytorch.callbacks._best import EarlyStopping
from orca.table._encoder import TableEncoder

# A fit stops once about this many steps, within these numbers of epochs, have brought no gain.
_PATIENCE_STEPS = 400
_PATIENCE_EPOCHS = (2, 8)
_LEAST_GAIN = 1e-4
# The learning rate falls by this factor after half of that patience.
_RATE_FACTOR = 0.3
_FIT_KEYWORDS = ("batch_size", "callbacks", "max_steps", "profile", "resume")
# The estimator's arguments that a front end sets itself, or that its rows leave without effect.
_TAKEN = (
    *("model", "optimizer", "loss", "metrics", "scheduler_creator", "scheduler_step_freq"),
    *("training_operator_cls", "preprocess", "preprocess_labels", "preprocess_workers", "task"),
    *("encoder", "dtypes", "handle_invalid", "group_by_length"),
)


@dataclass(frozen=True)
class Training:
    """The rows of a fit, and how many of them all workers together take in a step."""

    rows: Any
    validation: Any
    count: int
    step_rows: int


def plateau_schedule(
    optimizer: torch.optim.Optimizer, config: dict[str, Any], total_steps: int
) -> ReduceLROnPlateau:
    """Return a fit's schedule. Taking ``total_steps`` makes each fit start at the full rate."""
    patience = config[FOUND]["patience"] // 2 - 1
    return ReduceLROnPlateau(
        optimizer,
        factor=_RATE_FACTOR,
        patience=patience,
        threshold=_LEAST_GAIN,
        threshold_mode="abs",
    )


class FrontEnd:
    """The base class of the Recommender and the Forecaster."""

    # The keys that a config may have, with their defaults.
    _CONFIG: ClassVar[dict[str, Any]]

    def __init__(self, time_limit: float | None, keywords: dict[str, Any], **parts: Any) -> None:
        """``keywords`` are the user's arguments for the estimator, and ``parts`` are its own."""
        name = type(self).__name__
        for key in keywords.keys() & _TAKEN:
            raise TypeError(
                f"{name} takes no {key}, as it brings its own rows and model. Leave that out, or "
                "train your own model on Events.join_history with Estimator.from_torch."
            )
        check_positive("time_limit", time_limit, optional=True)
        self._time_limit = time_limit
        self._estimator = Estimator.from_torch(
            scheduler_creator=plateau_schedule, **parts, **keywords
        )
        self._state = self._estimator._driver.state  # noqa: SLF001

    def _checked_config(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the user's config with the defaults."""
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise TypeError(f"config must be a dict, not a {type(given).__name__}.")
        for key, value in given.items():
            argument = f"config[{key!r}]"
            if key not in self._CONFIG:
                raise ValueError(f"{argument} has no effect. {suggest(str(key), self._CONFIG)}")
            if key == "lr":
                check_positive(argument, value)
            elif key == "dropout":
                check_dropout(value)
            else:
                check_count(argument, value)
        return {**self._CONFIG, **given}

    @property
    def estimator(self) -> PyTorchRayEstimator:
        """The estimator that trains the network, for its ``history`` and its checkpoints."""
        return self._estimator

    def export(self, path: files.Location) -> Any:
        """Write the model for ``orca.load_model``, which serves it without Spark or Ray.

        Args:
            path: The folder to write, as a path or an fsspec URL.

        Returns:
            The path or URL that was given.
        """
        self._require_trained("export")
        return self._estimator.export(path)

    def shutdown(self) -> None:
        """Release the workers. The model is kept, and a later ``fit`` starts new workers."""
        self._estimator.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _is_trained(self) -> bool:
        return self._state.recipe.is_fitted and self._state.snapshot is not None

    def _require_trained(self, call: str) -> None:
        if not self._is_trained:
            raise NotFittedError(f"{call} needs a trained model. Call fit, or load a checkpoint.")

    def _model(self, call: str) -> Model:
        """Return the model with the current weights."""
        self._require_trained(call)
        servable = self._state.servable()

        @functools.cache
        def built() -> Replica:
            servable.recipe.initialise(Placement())
            return servable.build()

        return Model(servable, built, servable.recipe.config)

    def _begin_fit(self, epochs: int | None, keywords: dict[str, Any]) -> float:
        """Check a fit's arguments, and return the time at which it began."""
        check_count("epochs", epochs, optional=True)
        for key in keywords.keys() - _FIT_KEYWORDS:
            raise TypeError(f"fit takes no argument {key!r}. {suggest(key, _FIT_KEYWORDS)}")
        check_count("batch_size", keywords.get("batch_size"), optional=True)
        return time.monotonic()

    def _use_encoder(self, encoder: TableEncoder) -> None:
        self._state.use_recipe(construction.with_encoder(self._state.recipe, encoder))

    def _train(
        self,
        training: Training,
        found: dict[str, Any],
        epochs: int | None,
        began: float,
        keywords: dict[str, Any],
    ) -> History:
        """Record in the config what was found of the events, and fit the estimator."""
        keywords = dict(keywords)
        workers = self._estimator.num_workers
        batch_size = keywords.pop("batch_size", None) or math.ceil(training.step_rows / workers)
        steps = math.ceil(training.count / (batch_size * workers))
        least, most = _PATIENCE_EPOCHS
        patience = min(max(_PATIENCE_STEPS // steps, least), most)
        callbacks = check_callbacks(keywords.pop("callbacks", None))
        if epochs is None:
            callbacks = [*callbacks, EarlyStopping(patience=patience, min_delta=_LEAST_GAIN)]

        recipe = self._state.recipe
        config = recipe.config | {FOUND: found | {"patience": patience}}
        if config != recipe.config:
            self._state.use_recipe(dataclasses.replace(recipe, config=config))
        if self._time_limit is not None:
            self._state.limit_time(max(began + self._time_limit - time.monotonic(), 1e-3))
        return self._estimator.fit(
            training.rows,
            epochs or UNTIL_STOPPED,
            batch_size,
            label_cols={LABELS: LABELS},
            validation_data=training.validation,
            callbacks=callbacks,
            **keywords,
        )
