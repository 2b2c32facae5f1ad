"""Makes an estimator that trains on from an exported model."""

import os
from collections.abc import Mapping
from typing import Any

from orca._driver import sharded_model
from orca._driver.driver import Driver
from orca._driver.trained_model import TrainedModel, export_of, load_model
from orca._model import checkpoint_file
from orca._model.replica import Replica
from orca._runtime import files
from orca._runtime.log import warn
from orca._serving import export
from orca._serving.further_training import ExportedModules
from orca.table._encoder import as_encoder
from orca.table._ensemble import TableEnsemble
from orca.table._net import TableNet

_NAME = "The trained model"


class StartingPoint:
    """Translates an exported model into an estimator's keywords, and a checkpoint to load."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, TrainedModel | str | os.PathLike):
            raise TypeError(
                "from_trained takes an export's path or URI, or a TrainedModel, not a "
                f"{type(model).__name__}. Export an estimator first, and pass a module to "
                "from_torch."
            )
        trained = model if isinstance(model, TrainedModel) else load_model(model)
        self._exported = export_of(trained)
        if self._exported.served_by is not None:
            raise TypeError(
                "A Recommender or a Forecaster trains on from a checkpoint, and not from its "
                "export. Write one with recommender.estimator.save(path). Later call "
                "estimator.load(path) on a new one with the same arguments, and then its fit."
            )
        # A copy of its own, as the user may hold and change the TrainedModel's module.
        self._replica: Replica = self._exported.build()
        # An export of 0.2 has no record of its training.
        self._training = self._exported.training or {}

    @property
    def has_framework(self) -> bool:
        """Whether the module brings its own steps and optimizers."""
        return hasattr(type(self._replica.operator), "_framework_for")

    def keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of ``from_torch``: the user's, and the model's for the rest."""
        for name in ("task", "encoder"):
            if name in given:
                raise TypeError(
                    f"from_trained takes no {name}, as the weights suit only the model's own. To "
                    "change it, train a new model with from_torch."
                )
        given = {name: each for name, each in given.items() if each is not None}
        self._require_code(given)
        exported = self._exported
        recipe = self._replica.recipe
        held_layers = self._training.get("held_layers", [])
        weights = {} if "model" in given else self._own_weights(given)
        carried = {
            "model": ExportedModules(exported.module, weights, recipe.encoding, held_layers),
            "loss": self._training.get("loss"),
            "task": recipe.task and recipe.task.kind,
            "encoder": recipe.encoding and as_encoder(recipe.encoding),
            "preprocess": recipe.preprocess,
            "initialization_hook": recipe.initialization_hook,
            "precision": exported.settings.precision,
            "group_by_length": exported.settings.group_by_length,
        }
        if type(self._replica.modules[0]) is TableEnsemble:
            carried["model"] = TableEnsemble
        keywords = {name: each for name, each in carried.items() if each is not None} | given
        config = given.get("config", {})
        if isinstance(config, Mapping):  # from_torch refuses anything else.
            keywords["config"] = {**recipe.config, **config}
            if keywords["model"] is carried["model"] and carried["model"] is not TableEnsemble:
                self._check_config(config)
        return keywords

    def _check_config(self, config: Mapping[str, Any]) -> None:
        """Raise if a changed setting could have an effect only on a module that is built anew."""
        stored = self._replica.recipe.config
        if self.has_framework:  # Its configure_optimizers uses what its constructor has kept.
            keys = ["lr", "learning_rate", "weight_decay"]
        elif type(self._replica.modules[0]) is TableNet:
            keys = ["width", "depth", "dropout"]
        else:
            keys = []
        for key in keys:
            if key in config and config[key] != stored.get(key):
                raise ValueError(
                    f"config[{key!r}] would have no effect, as the module comes from the export as "
                    "it is. To build it with this config, pass its creator as model=."
                )

    def _own_weights(self, given: dict[str, Any]) -> dict[str, str | bytes]:
        """Take a sharded export's files, as the estimator may replace or outlive that export."""
        weights: dict[str, str | bytes] = {}
        folder = None
        if given.get("sharding") and "model_dir" in given:
            folder = sharded_model.new_weights_dir(files.normalise(given["model_dir"]))
        for digest, location in self._exported.weights.items():
            if folder is None:
                filesystem, path = files.locate(location)
                weights[digest] = filesystem.cat_file(path)
            else:
                copy = files.join(folder, f"{digest}.bin")
                files.copy_file(location, copy)
                weights[digest] = copy
        return weights

    def _require_code(self, given: dict[str, Any]) -> None:
        """Raise if training used code that the export lacks, and that the user has not passed."""
        recipe = self._replica.recipe
        labels = self._exported.schema.labels
        used = {
            "loss": self._training.get("own_loss"),
            "training_operator_cls": recipe.overrides.anything and not self.has_framework,
            "preprocess_labels": labels and labels.basis and labels.basis.preprocessed,
        }
        missing = [name for name, is_used in used.items() if is_used and name not in given]
        if missing:
            arguments = ", ".join(f"{name}=..." for name in missing)
            raise ValueError(
                f"The model was trained with its own {' and '.join(missing)}, which an export "
                f"does not keep. Pass the same again: from_trained(model, {arguments})."
            )
        if recipe.task is None or self.has_framework:
            return
        if not self._training and "loss" not in given:
            warn(
                "This export is from an earlier release, and does not say which loss it was "
                "trained with. The task's default is used. If it had another, pass that as loss."
            )
        if self._training.get("own_optimizer") and "optimizer" not in given:
            warn(
                "The model was trained with an optimizer of its own, which an export does not "
                'keep. The default AdamW is used, at config["lr"] if that is set. Pass optimizer '
                "to choose."
            )

    def load_into(self, driver: Driver) -> None:
        """Give a new estimator's driver the model's weights, columns and split."""
        driver.load(self._checkpoint(), _NAME)
        state = driver.state
        if isinstance(state.recipe.model, ExportedModules):
            return
        if not export.predicts_alike(state.servable(), self._exported):
            warn(
                "With the same weights, the module that model= gives does not predict as the "
                "trained model does. Pass the creator and the config that it was trained with."
            )

    def _checkpoint(self) -> dict[str, Any]:
        """Return the content of a checkpoint with the model's weights, and no optimizer state."""
        exported = self._exported
        recipe = self._replica.recipe
        training = self._training
        saved = {
            "format_version": checkpoint_file.FORMAT_VERSION,
            "models": [module.state_dict() for module in self._replica.modules],
            "global_step": self._replica.global_step,
            "creation": training.get("creation"),
            "schema": exported.schema.to_state(),
            "task": recipe.task and recipe.task.to_state(),
            "encoder": recipe.encoding and recipe.encoding.to_state(),
            "split": training.get("split"),
            "data_versions": list(exported.data_versions),
            "columns": {
                "feature_cols": exported.features,
                "label_cols": training.get("label_cols"),
                "group_col": training.get("group_col"),
                "slots": training.get("slots", {}),
                "dtypes": exported.settings.dtypes,
                "handle_invalid": exported.settings.handle_invalid,
            },
        }
        return checkpoint_file.normalise(saved, _NAME)
