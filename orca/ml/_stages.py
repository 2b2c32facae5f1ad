"""The Spark ML stages: TorchEstimator, and the TorchModel that it fits."""

from collections.abc import Callable
from typing import Any, Self

import torch
from pyspark import ml
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasValidationIndicatorCol,
    HasWeightCol,
)
from pyspark.sql import Column, DataFrame, functions
from torch import nn

from orca._arrow.column_order import places_of
from orca._arrow.selection import Finder
from orca._driver.sources.spark.columns import reordered, slot_names
from orca._driver.sources.spark.scoring import require_new_column
from orca._model.creators import make_loss
from orca._runtime.arguments import check_choice
from orca.errors import DataError
from orca.learn import _losses
from orca.learn.pytorch import Estimator
from orca.ml._persistence import Persistent

_SCORES = "struct<rawPrediction:array<double>,probability:array<double>,prediction:double>"
_ORDERED = "orca_features_in_the_order_of_training"


def _param(name: str, meaning: str, converter: Callable | None = None) -> Param:
    owner = Params()
    owner.uid = "undefined"  # Spark's mark for a param that each stage copies for itself.
    return Param(owner, name, meaning, converter)


def _named(name: str) -> Column:
    return functions.col("`{}`".format(name.replace("`", "``")))


def _column_finder(dataset: DataFrame) -> Finder:
    return Finder([(name, None) for name in dataset.columns])


def _slots(dataset: DataFrame, name: str) -> list[str] | None:
    """Return the feature names in a vector's metadata, if it is a top-level column with names."""
    path = _column_finder(dataset).follow([name.strip("`")], name)
    return slot_names(dataset.schema[path[0]]) if path else None


def _task(value: str) -> str:
    check_choice("task", value, ("regression", "classification"))
    return value


class _Columns(HasFeaturesCol, HasLabelCol, HasPredictionCol):
    task = _param("task", "regression or classification", _task)

    def setParams(self, **params: Any) -> Self:
        """Set params, and return the stage.

        Args:
            **params: The new values by name, such as ``predictionCol="score"``.
        """
        return self._set(**params)


class TorchEstimator(ml.Estimator, _Columns, HasWeightCol, HasValidationIndicatorCol, Persistent):
    """A Spark ML estimator that trains a PyTorch module, and gives a ``TorchModel``.

    It trains on Ray workers, and releases them after each fit.

    A classifier gives one score a class, or one for two classes. Scores are read as logits unless
    the loss is one of torch's that takes probabilities. The fitted stage remembers the names that a
    ``VectorAssembler`` gave the features, and matches a later vector's values by them.

    The secrets of ``config``, such as passwords, are not saved. If a loaded stage's creators need
    them, call ``setParams(config=...)`` again.

    Args:
        model: A module, or a function ``f(config)`` that returns one.
        optimizer: A function ``f(model, config)`` that returns the optimizer. By default, Adam.
        loss: As for ``Estimator.from_torch``. By default, mean squared error for regression and
            cross-entropy for classification.
        config: A dict that is passed to those functions.
        featuresCol: The column of features.
        labelCol: The column of labels.
        predictionCol: The column that the fitted model adds.
        task: ``"regression"`` or ``"classification"``.
        epochs: The number of passes over the data.
        batchSize: The number of rows that each worker takes in one step.
        numWorkers: The number of workers that train.
        seed: The seed for the initial weights and the shuffling.
        weightCol: A column that weights each row's loss.
        validationIndicatorCol: A boolean column. Rows where it is true are evaluated after each
            epoch, and are not trained on.
        callbacks: As for an estimator's ``fit``, such as ``EarlyStopping``.
        metrics: As for ``Estimator.from_torch``. They need ``validationIndicatorCol``.

    Examples:
        >>> from torch import nn
        >>> from orca import OrcaContext
        >>> from orca.ml import TorchEstimator
        >>> spark = OrcaContext.get_spark_session()
        >>> df = spark.range(8).selectExpr("array(sin(id), cos(id)) features", "id / 8 label")
        >>> model = TorchEstimator(model=nn.Linear(2, 1)).fit(df)
        >>> model.transform(df).columns
        ['features', 'label', 'prediction']
    """

    model = _param("model", "a module, or f(config) that gives one")
    optimizer = _param("optimizer", "f(model, config); None is Adam")
    loss = _param("loss", "as for Estimator.from_torch; None is MSE or cross-entropy, by task")
    config = _param("config", "a dict for the creators")
    epochs = _param("epochs", "passes over the data", TypeConverters.toInt)
    batchSize = _param("batchSize", "rows that each worker takes in one step", TypeConverters.toInt)
    numWorkers = _param("numWorkers", "how many workers train", TypeConverters.toInt)
    seed = _param("seed", "fixes the weights and the shuffling")
    callbacks = _param("callbacks", "as for fit, such as EarlyStopping")
    metrics = _param("metrics", "as for Estimator.from_torch, on the validation rows")
    _code_params = ("model", "optimizer", "loss", "config", "callbacks", "metrics")

    def __init__(
        self,
        *,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        config: dict[str, Any] | None = None,
        featuresCol: str = "features",
        labelCol: str = "label",
        predictionCol: str = "prediction",
        task: str = "regression",
        epochs: int = 1,
        batchSize: int = 32,
        numWorkers: int = 1,
        seed: int | None = None,
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        callbacks: Any = None,
        metrics: Any = None,
    ) -> None:
        super().__init__()
        self._set(model=model, optimizer=optimizer, loss=loss, config=config, seed=seed)
        self._set(featuresCol=featuresCol, labelCol=labelCol, predictionCol=predictionCol)
        self._set(task=task, epochs=epochs, batchSize=batchSize, numWorkers=numWorkers)
        self._set(callbacks=callbacks, metrics=metrics)
        self._set(weightCol=weightCol, validationIndicatorCol=validationIndicatorCol)

    def _split(self, dataset: DataFrame) -> tuple[DataFrame, DataFrame | None]:
        """Return the rows for training, and those for validation."""
        name = self.getValidationIndicatorCol()
        if not name:
            if self.getOrDefault("metrics") is not None:
                raise ValueError("metrics have no effect without a validationIndicatorCol.")
            return dataset, None
        find = _column_finder(dataset)
        field = dataset.schema[find(name)[0]]
        if field.dataType.typeName() != "boolean":
            raise DataError(
                f"validationIndicatorCol {name!r} is of type {field.dataType.simpleString()}. "
                "Make it a boolean that is true in the rows for validation."
            )
        marked = _named(field.name).eqNullSafe(True)
        return dataset.where(~marked), dataset.where(marked)

    def _fit(self, dataset: DataFrame) -> "TorchModel":
        get = self.getOrDefault
        usual = nn.CrossEntropyLoss if get("task") == "classification" else nn.MSELoss
        loss = get("loss") or usual
        config = get("config") or {}
        train, validation = self._split(dataset)
        with Estimator.from_torch(
            model=get("model"),
            optimizer=get("optimizer") or (lambda model, _: torch.optim.Adam(model.parameters())),
            loss=loss,
            config=config,
            metrics=get("metrics"),
            num_workers=get("numWorkers"),
            seed=get("seed"),
        ) as estimator:
            estimator.fit(
                train,
                epochs=get("epochs"),
                batch_size=get("batchSize"),
                feature_cols=get("featuresCol"),
                label_cols=get("labelCol"),
                weight_col=get("weightCol") or None,
                validation_data=validation,
                callbacks=get("callbacks"),
            )
        criterion = _losses.as_module(make_loss(loss, config))
        from_logits = _losses.takes_logits(criterion) is not False  # Also if it is not known.
        fitted = TorchModel(estimator.get_model(), from_logits)
        fitted._slots = _slots(dataset, get("featuresCol"))  # noqa: SLF001
        fitted._config = config  # noqa: SLF001
        return self._copyValues(fitted)


class _Classifies(nn.Module):
    """Wraps a binary or multiclass model to give the three columns of Spark's classifiers."""

    def __init__(self, model: nn.Module, from_logits: bool) -> None:
        super().__init__()
        self.model = model
        self.from_logits = from_logits

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        raw = _losses.scores_of(self.model(features)).double().reshape(len(features), -1)
        if raw.shape[1] == 1:
            chance = raw.sigmoid() if self.from_logits else raw
            probability = torch.cat([1 - chance, chance], 1)
            raw = torch.cat([-raw, raw], 1) if self.from_logits else probability
        else:
            probability = raw.softmax(1) if self.from_logits else raw
            if self.from_logits:  # Centred, as Spark's binary evaluator ranks by raw[1] alone.
                raw = raw - raw.mean(1, keepdim=True)
        best = probability.argmax(1).double()
        return {"rawPrediction": raw, "probability": probability, "prediction": best}


class TorchModel(ml.Model, _Columns, Persistent):
    """A Spark ML model that predicts with a PyTorch module, inside Spark's tasks and without Ray.

    ``TorchEstimator.fit`` returns one. ``transform`` adds ``predictionCol``, and for classification
    also ``rawPrediction`` and ``probability``.

    Args:
        module: The trained module. It is kept as the attribute ``module``.
        from_logits: For classification, whether the module gives logits rather than probabilities.

    Examples:
        >>> from torch import nn
        >>> from orca import OrcaContext
        >>> from orca.ml import TorchModel
        >>> df = OrcaContext.get_spark_session().sql("select array(0.5D, 2.0D) features")
        >>> TorchModel(nn.Linear(2, 1)).setParams(predictionCol="score").transform(df).columns
        ['features', 'score']
    """

    _code_attributes = ("module", "_from_logits", "_slots")

    def __init__(self, module: nn.Module | None = None, from_logits: bool = True) -> None:
        super().__init__()
        self.module = module
        self._from_logits = from_logits
        # The names of the feature vector's values in training, if Spark knew them.
        self._slots: list[str] | None = None
        self._setDefault(task="regression")

    def _transform(self, dataset: DataFrame) -> DataFrame:
        name = self.getFeaturesCol()
        places = places_of(name, _slots(dataset, name), self._slots)
        if places is None:
            return self._scored(dataset, name)
        ordered = reordered(_named(name.strip("`")), places)
        return self._scored(dataset.withColumn(_ORDERED, ordered), _ORDERED).drop(_ORDERED)

    def _scored(self, dataset: DataFrame, features: str) -> DataFrame:
        assert self.module is not None
        name = self.getPredictionCol()
        classifies = self.getOrDefault("task") == "classification"
        module = self.module
        if classifies:
            require_new_column(dataset, "rawPrediction")
            require_new_column(dataset, "probability")
            module = _Classifies(module, self._from_logits)
        scored = Estimator.from_torch(model=module).transform(
            dataset,
            features,
            output_col=name,
            output_type=_SCORES if classifies else None,
        )
        column = _named(name)
        if not classifies:
            scalar = scored.schema[name].dataType.typeName() == "float"
            return scored.withColumn(name, column.cast("double")) if scalar else scored
        vectors = {key: array_to_vector(column[key]) for key in ("rawPrediction", "probability")}
        return scored.withColumns(vectors).withColumn(name, column["prediction"])
