"""The estimator: checks its arguments, and hands the work to the driver."""

import copy
import dataclasses
import inspect
import logging
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from orca._arrow.selection import Selection
from orca._batches.feeds import overlap
from orca._batches.feeds.latest import Latest
from orca._driver import columns, construction, decisions, description, sharded_model
from orca._driver.backtest import Backtest, folds_of
from orca._driver.driver import Driver
from orca._driver.fit_data import ValidationData
from orca._driver.output import output_for
from orca._driver.sources.choice import require_dataframe, source_for
from orca._driver.sources.sources import CreatorSource, Source
from orca._model import checkpoint_file
from orca._runtime import files
from orca._runtime.arguments import (
    DefaultInt,
    DefaultStr,
    check_choice,
    check_count,
    concerning,
)
from orca._training.lightning.checkpoints import read_checkpoint
from orca._training.protocol import RunPlan
from orca.data._xshards import XShards
from orca.errors import CheckpointError
from orca.learn.pytorch._history import History
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks._base import check_callbacks
from orca.table._encoder import TableEncoder, as_encoder
from orca.table._ensemble import TableEnsemble

if TYPE_CHECKING:
    import pandas

    from orca._report.report import Report

__all__ = ["Estimator", "PyTorchRayEstimator"]
_ONE = DefaultInt(1)
_ROWS = DefaultInt(32)
_RAISE = DefaultStr("error")
_CREATOR_NAMES = {name: f"{name}_creator" for name in ("model", "optimizer", "loss")}


class Estimator:
    """Creates estimators. Start with ``from_table``, ``from_torch`` or another ``from_`` method.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> rows = pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 3.0]})
        >>> model = nn.Linear(1, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     history = est.fit(rows, epochs=2, feature_cols="x", label_cols="y")
        >>> [stats["epoch"] for stats in history]
        [1, 2]
    """

    @staticmethod
    def from_torch(
        *,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        scheduler_creator: Callable[..., Any] | None = None,
        scheduler_step_freq: str = "batch",
        training_operator_cls: type[TrainingOperator] = TrainingOperator,
        initialization_hook: Callable[[], Any] | None = None,
        config: Mapping[str, Any] | None = None,
        workers_per_node: int | str = _ONE,
        num_workers: int | None = None,
        backend: str = "torch_distributed",
        use_tqdm: bool | None = None,
        seed: int | None = None,
        device: str = "auto",
        precision: str = "32",
        accumulate_steps: int = 1,
        max_grad_norm: float | None = None,
        compile: bool = False,
        ddp_options: Mapping[str, Any] | None = None,
        fuse_optimizer: bool = True,
        preprocess: Callable[[dict[str, Any]], Any] | None = None,
        preprocess_labels: Callable[[dict[str, Any]], Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        handle_invalid: str | Mapping[str, Any] = _RAISE,
        log_level: int | str = logging.WARNING,
        log_to_driver: bool = True,
        sync_stats: bool = True,
        model_dir: files.Location | None = None,
        max_retries: int = 3,
        timeout: float = 300,
        worker_memory: str | int | None = None,
        task: str | None = None,
        encoder: TableEncoder | None = None,
        min_workers: int | None = None,
        group_by_length: str | None = None,
        preprocess_workers: int = 0,
        sharding: str | None = None,
    ) -> "PyTorchRayEstimator":
        """Create an estimator for a PyTorch model. No worker starts until a call needs one.

        A *creator* is a function that builds a component, such as the model, on each worker.

        Args:
            model: A module, or a creator ``f(config)`` that returns a module, or a list or tuple
                of modules.
            optimizer: A creator ``f(model, config)`` that returns one or more optimizers. If
                ``model`` is a module, it can also be optimizers over that module's parameters.
                It is needed only for training without a ``task``.
            loss: A loss instance, a loss class, a creator ``f(config)`` or a function
                ``f(output, target)``. For a model that returns a dict, pass a dict of these: each
                output is compared with the label of the same name. With None, the task's loss is
                used, and without a task the model must return its own loss.
            metrics: A metric, a list of metrics, or a dict from name to metric.
            scheduler_creator: A creator ``f(optimizer, config)`` of a learning rate scheduler.
                With ``f(optimizer, config, total_steps)``, each ``fit`` gets a new scheduler.
            scheduler_step_freq: When the scheduler steps: ``"batch"``, ``"epoch"`` or ``"manual"``.
            training_operator_cls: A subclass of TrainingOperator, to change the computation.
            initialization_hook: Runs on each worker, without arguments, before any creator.
            config: Passed to the creators. It must not have ``"batch_size"``.
            workers_per_node: The number of workers on each node. They share its cores as torch
                threads. ``"auto"`` starts one worker per GPU, or one on a node without GPUs.
            num_workers: The total number of workers, as an alternative to ``workers_per_node``.
            backend: Where the workers run. The default is Ray. ``"spark"`` uses Spark's own tasks.
                ``"local"`` uses this machine: this process for one worker, or subprocesses for
                several. The default does not start a Ray older than 2.52, as those have no token
                authentication. Pass ``"ray"`` to start one anyway.
            use_tqdm: Show a progress bar. None shows it only in a terminal or notebook.
            seed: Fixes the weights, the shuffling and each rank's random numbers.
            device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for one GPU per worker if there are GPUs.
            precision: ``"32"``, or mixed precision with ``"bf16"`` or ``"16"``.
            accumulate_steps: The number of batches whose gradients make up one optimizer step.
            max_grad_norm: Clip the gradients to this norm.
            compile: Run the models through ``torch.compile``.
            ddp_options: Keyword arguments for DistributedDataParallel.
            fuse_optimizer: Use torch's fused kernel where the optimizer has one.
            preprocess: A function from a dict of a batch's feature columns to the model's input.
            preprocess_labels: A function from a dict of a batch's label columns to the target.
            dtypes: A dict from column name to the torch dtype that the column is converted to.
            handle_invalid: What to do with null and NaN: ``"error"``, ``"skip"`` or ``"keep"``.
                A dict sets one of these, or a fill value, for each column.
            log_level: The level of the workers' logging.
            log_to_driver: Show what the workers print.
            sync_stats: Has no effect, as statistics always cover all workers. False warns.
            model_dir: A folder or URL where ``fit`` keeps checkpoints.
            max_retries: How many times a call restarts after losing a worker.
            timeout: Seconds to wait for resources or for a heartbeat.
            worker_memory: How much data a worker keeps in memory, such as ``"4g"``.
            task: ``"classification"`` or ``"regression"``. It supplies a default loss and
                optimizer. A classification accepts labels of any type, and predicts those labels.
            encoder: A TableEncoder, which turns raw columns into the model's inputs.
            min_workers: If the cluster cannot start all workers within ``timeout``, continue with
                as few as this. Each step still takes as many rows as it would with all workers.
            group_by_length: A column of text or arrays. Each batch then has rows of similar length,
                so that ``preprocess`` pads less.
            preprocess_workers: The number of extra processes per worker that run ``preprocess``
                ahead of the training step. Each batch then gets its own random number stream.
            sharding: Split the model over the workers: ``"embeddings"`` splits each
                ``nn.Embedding`` of 100,000 rows or more, and ``"full"`` every parameter. It needs
                a creator as ``model``, and a ``model_dir`` that the workers can reach too.

        Returns:
            The estimator. Use it in a ``with`` block, or call ``shutdown`` to release its workers.

        Examples:
            >>> import pandas as pd
            >>> import torch
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"x": [0.0, 1.0, 2.0], "y": [1.0, 3.0, 5.0]})
            >>> with Estimator.from_torch(
            ...     model=lambda config: torch.nn.Linear(1, 1),
            ...     optimizer=lambda model, config: torch.optim.SGD(model.parameters(), lr=0.2),
            ...     loss=torch.nn.MSELoss(),
            ...     backend="local",
            ... ) as est:
            ...     history = est.fit(rows, epochs=50, feature_cols="x", label_cols="y")
            >>> round(est.get_model().weight.item(), 1)
            2.0
        """
        given = {_CREATOR_NAMES.get(name, name): each for name, each in locals().items()}
        return PyTorchRayEstimator(**given)

    @staticmethod
    def from_table(
        task: str,
        *,
        encoder: TableEncoder | None = None,
        time_limit: float | None = None,
        **keywords: Any,
    ) -> "PyTorchRayEstimator":
        """Create an estimator that trains a ``TableEnsemble`` on raw columns.

        Its ``fit`` chooses the batch size and stops by itself, unless it is given ``batch_size``
        or ``epochs``. It chooses the members on rows that it holds out of the training data, and
        never on ``validation_data``.

        Args:
            task: ``"classification"`` or ``"regression"``.
            encoder: A TableEncoder, if some column needs another kind than its default.
            time_limit: The seconds that each ``fit`` may take, with moving and encoding the rows.
            **keywords: The arguments of ``from_torch``, except the model, the optimizer, the
                scheduler, the operator and ``preprocess``. A ``loss`` of your own must return one
                value a row. ``TableEnsemble`` lists the keys of ``config``.

        Returns:
            The estimator, with the same methods as one from ``from_torch``.

        Examples:
            >>> import pandas as pd
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"age": list(range(20, 70)) * 2})
            >>> rows["plan"] = ["senior" if age >= 50 else "basic" for age in rows.age]
            >>> with Estimator.from_table("classification", backend="local", seed=0) as est:
            ...     history = est.fit(rows, epochs=20, label_cols="plan")
            ...     scored = est.predict(pd.DataFrame({"age": [25, 65]})).concat_to_pdf()
            >>> scored.predicted_label.tolist()
            ['basic', 'senior']
        """
        if "model" in keywords:
            raise TypeError("from_table trains a TableEnsemble. For another model use from_torch.")
        encoder = TableEncoder() if encoder is None else encoder
        estimator = Estimator.from_torch(
            model=TableEnsemble, task=task, encoder=encoder, **keywords
        )
        estimator._driver.state.limit_time(time_limit)  # noqa: SLF001
        return estimator

    @staticmethod
    def from_lightning(module: Any, **keywords: Any) -> "PyTorchRayEstimator":
        """Create an estimator that runs a LightningModule's own steps, optimizers and hooks.

        Args:
            module: A LightningModule, or a creator ``f(config)`` that returns one.
            **keywords: The arguments of ``from_torch``, except those that the module defines
                itself: the loss, the optimizer, the scheduler and the operator.

        Returns:
            The estimator, with the same methods as one from ``from_torch``.
        """
        from orca._training.lightning.operator import keywords_for

        return Estimator.from_torch(**keywords_for(module, keywords))

    @staticmethod
    def from_trained(model: Any, /, **keywords: Any) -> "PyTorchRayEstimator":
        """Create an estimator that trains on from an exported model, with a new optimizer.

        It has the model's module, config, columns, encoder, task, classes, ``preprocess`` and
        hold-out split, and predicts as the model does. The model itself does not change.

        It also has the calibration, the threshold and a loss of ``torch.nn``. Pass ``metrics`` and
        the secrets in ``config`` again. An export of orca 0.2 has no label columns, split or loss,
        so pass ``label_cols`` to ``fit``, and ``loss`` unless it was the task's default.

        Args:
            model: A ``TrainedModel``, or whatever ``orca.load_model`` takes.
            **keywords: The arguments of ``from_torch``, except ``task`` and ``encoder``. A
                ``config`` is merged into the model's. Pass again a loss, an operator or a
                ``preprocess_labels`` that you wrote. With ``model=``, that creator builds the
                module, so that embeddings of your own can grow. For a ``TableEnsemble`` they are
                the arguments of ``from_table``.

        Returns:
            The estimator, with the same methods as one from ``from_torch``.

        Examples:
            >>> import pandas as pd
            >>> from orca.learn.pytorch import Estimator
            >>> from orca.table import TableEncoder, TableNet
            >>> rows = pd.DataFrame({"item": ["tea", "jam"] * 5, "sold": [3.0, 1.0] * 5})
            >>> with Estimator.from_torch(
            ...     model=TableNet, encoder=TableEncoder(), task="regression", backend="local"
            ... ) as first:
            ...     history = first.fit(rows, label_cols="sold")
            ...     folder = first.export("sales")
            >>> with Estimator.from_trained(folder, backend="local") as later:
            ...     history = later.fit(rows.replace("jam", "oil"))
            >>> later.encoder.vocabulary("item")
            {'jam': 2, 'tea': 3, 'oil': 4}
        """
        from orca._driver import from_trained

        start = from_trained.StartingPoint(model)
        arguments = start.keywords(keywords)
        if start.has_framework:
            estimator = Estimator.from_lightning(arguments.pop("model"), **arguments)
        elif arguments["model"] is TableEnsemble:
            del arguments["model"]
            estimator = Estimator.from_table(**arguments)
        else:
            estimator = Estimator.from_torch(**arguments)
        start.load_into(estimator._driver)  # noqa: SLF001
        return estimator

    @staticmethod
    def latest_checkpoint(directory: files.Location) -> str:
        """Find the newest complete ``.ckpt`` file in a folder.

        Args:
            directory: A folder or an fsspec URL.

        Returns:
            The file's path or URL, which ``load`` accepts.

        Raises:
            CheckpointError: If the folder has no complete checkpoint.
        """
        for location in checkpoint_file.in_folder(directory):
            if checkpoint_file.read_if_whole(location, read_checkpoint) is not None:
                return location
        raise CheckpointError(f"There is no whole .ckpt file in {directory}.")


def _with_creator_names(signature: inspect.Signature) -> inspect.Signature:
    """Return ``from_torch``'s signature with the names that the constructor gives the creators."""
    parameters = [
        each.replace(name=_CREATOR_NAMES.get(name, name))
        for name, each in signature.parameters.items()
    ]
    return inspect.Signature(parameters)


class PyTorchRayEstimator(Estimator):
    """Trains, evaluates and applies a model on data-parallel workers, which start on demand.

    ``Estimator.from_torch`` creates one.

    Args:
        **keywords: The arguments of ``Estimator.from_torch``, whose first three are called
            ``model_creator``, ``optimizer_creator`` and ``loss_creator`` here.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn, optim
        >>> from orca.learn.pytorch import PyTorchRayEstimator
        >>> rows = pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 3.0]})
        >>> with PyTorchRayEstimator(
        ...     model_creator=lambda config: nn.Linear(1, 1),
        ...     optimizer_creator=lambda model, config: optim.SGD(model.parameters(), lr=0.1),
        ...     loss_creator=nn.MSELoss,
        ...     backend="local",
        ... ) as est:
        ...     est.fit(rows, feature_cols="x", label_cols="y")[0]["num_samples"]
        2
    """

    __signature__ = _with_creator_names(inspect.signature(Estimator.from_torch))

    def __init__(self, **keywords: Any) -> None:
        bound = self.__signature__.bind(**keywords)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        if arguments["model_dir"] is not None:
            arguments["model_dir"] = files.normalise(arguments["model_dir"])
        recipe, settings = construction.recipe_and_settings(arguments)
        self._check_config(recipe.config)
        self._driver = Driver(recipe, settings, arguments["model_dir"])

    def _check_config(self, config: dict[str, Any]) -> None:
        if "batch_size" in config:
            raise ValueError(
                "config must not have a 'batch_size'. Pass it to fit, evaluate or predict: "
                "fit(data, batch_size=...). It counts rows a worker."
            )

    @property
    def num_workers(self) -> int:
        """The number of workers that a call runs on."""
        supervisor = self._driver.supervisor
        return supervisor.group.size if supervisor.group else supervisor.new_backend().count()

    @property
    def classes(self) -> list[Any] | None:
        """The class labels in index order, or None until ``fit`` or ``load`` has found them."""
        task = self._driver.state.recipe.task
        return None if task is None or task.found is None else list(task.found.to_pylist())

    @property
    def encoder(self) -> TableEncoder | None:
        """The estimator's copy of the encoder, or None. ``fit`` or ``load`` fits this copy."""
        encoding = self._driver.state.recipe.encoding
        return None if encoding is None else as_encoder(encoding)

    @property
    def threshold(self) -> float | None:
        """The ``probability`` from which ``predicted_label`` is the second of two classes.

        Assign a number from 0 to 1, or None for the likeliest class, which is the default.
        Checkpoints and exports keep it. A later ``fit`` drops one that was set after
        ``calibrate``.
        """
        task = self._driver.state.recipe.task
        return None if task is None else task.threshold

    @threshold.setter
    def threshold(self, threshold: float | None) -> None:
        decisions.set_threshold(self._driver, threshold)

    @property
    def data_versions(self) -> list[dict[str, Any]]:
        """The ``location`` and ``version`` of each DeltaTable that was trained on, oldest first."""
        versions = self._driver.state.data_versions
        return [{"location": location, "version": version} for location, version in versions]

    @property
    def history(self) -> History:
        """A copy of the statistics of every epoch of every ``fit``, even an interrupted one."""
        return self._driver.state.history_state.of_all()

    def fit(
        self,
        data: Any,
        epochs: int = _ONE,
        batch_size: int = _ROWS,
        profile: bool = False,
        reduce_results: bool = True,
        info: Mapping[str, Any] | None = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        validation_data: Any = None,
        callbacks: Any = None,
        max_steps: int | None = None,
        weight_col: str | None = None,
        shuffle: bool = True,
        resume: bool = False,
        group_col: str | None = None,
    ) -> History:
        """Train the model. A second call continues from the weights of the first.

        Args:
            data: A Spark DataFrame, XShards, a pandas frame, an ``{"x", "y"}`` dict, a pyarrow or
                Ray Dataset, a ``deltalake.DeltaTable``, or a creator ``f(config, batch_size)``
                that returns a DataLoader, a Dataset or batches. None uses the data that the
                operator registered.
            epochs: The number of passes over the data. After ``from_table``, the default is to
                stop when the model no longer improves.
            batch_size: The number of rows that each worker takes in one step. After
                ``from_table``, the default follows from the number of rows.
            profile: Add timings to the statistics, under ``"profile"``.
            reduce_results: With False, each epoch's entry is a list with one dict per worker.
            info: A dict that is passed to the operator's methods.
            feature_cols: The columns that are the model's inputs: a name, a list, or a dict from
                ``forward``'s keyword to columns. The columns of an inner list are joined into one
                tensor. With an encoder, this lists the raw columns, and defaults to all of them.
            label_cols: The columns that are the labels, in the same forms as ``feature_cols``.
            validation_data: The data to evaluate after each epoch, or what to hold out of
                ``data`` for that: a fraction, or the latest rows as ``orca.data.Latest``.
            callbacks: Instances of Callback.
            max_steps: Stop after this many optimizer steps, unless the epochs end first.
            weight_col: A column that weights each row's loss.
            shuffle: Take the rows in a new order each epoch.
            resume: Continue from this job's newest checkpoint in ``model_dir``. ``epochs`` and
                ``max_steps`` then count from the start of that run. If the data, columns, config
                or model differ, a new run begins.
            group_col: A column that groups the rows, such as a query id. Ranking metrics rank
                within each group, and a held-out fraction takes whole groups.

        Returns:
            A list with one dict of statistics per epoch. It also has ``to_pandas`` and ``plot``.

        Examples:
            >>> import pandas as pd
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"x": [0.0, 1.0, 2.0], "y": [1.0, 3.0, 5.0]})
            >>> model = nn.Linear(1, 1)
            >>> est = Estimator.from_torch(model=model, task="regression", backend="local")
            >>> history = est.fit(rows, epochs=2, feature_cols="x", label_cols="y")
            >>> [(stats["epoch"], stats["num_samples"]) for stats in history]
            [(1, 3), (2, 3)]
            >>> est.shutdown()
        """
        check_count("epochs", epochs)
        check_count("batch_size", batch_size)
        check_count("max_steps", max_steps, optional=True)
        if resume and self._driver.model_dir is None:
            raise ValueError("resume=True needs the estimator's model_dir.")
        plan = RunPlan(check_callbacks(callbacks), dict(info or {}), profile, reduce_results)
        source, held_out = self._sources(
            data, validation_data, feature_cols, label_cols, weight_col, group_col
        )
        return self._driver.fit(
            source,
            held_out,
            plan,
            epochs=epochs,
            batch_size=batch_size,
            max_steps=max_steps,
            shuffle=shuffle,
            resume=resume,
        )

    def backtest(
        self,
        data: Any,
        time_col: str,
        folds: int = 3,
        *,
        span: Any = None,
        gap: Any = None,
        **fit_keywords: Any,
    ) -> "pandas.DataFrame":
        """Show how the model would have done, had it been trained at several times in the past.

        Each fold trains a new model, with a new encoder, on all rows before its cut, and scores
        the rows of the ``span`` after it. This estimator does not change.

        A module that was passed as an instance starts each fold from the weights that it had then.
        A ``span`` of whole days follows the clock changes of the column's zone. For monthly rows,
        leave it out. Callbacks that write files or logs are refused. The baseline is NaN with
        several heads, ``preprocess_labels``, a Lightning module, a custom validation step, or a
        custom loss without a ``task``.

        Args:
            data: Any data with columns that ``fit`` accepts. It is sent to the workers once.
            time_col: A column of dates, times or numbers, as for ``orca.data.Latest``.
            folds: The number of cuts. The last fold ends with the data.
            span: The time that each fold scores: a timedelta, text such as ``"7D"``, or a number.
                By default the rows are divided into ``folds + 1`` parts of about equal size, and
                each part but the first is scored.
            gap: Do not train on the rows within this time before a cut.
            **fit_keywords: The arguments of each fold's ``fit``. For early stopping, pass a share
                or a ``Latest`` as ``validation_data``: it is held out of the fold's training rows.

        Returns:
            A pandas frame with a row for each fold, oldest first: ``cutoff``, ``train_rows``,
                ``test_rows``, ``loss`` and the metrics in lower case. ``baseline_<name>`` is the
                same score for always guessing the mean label of the fold's training rows.

        Examples:
            >>> import pandas as pd
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"week": range(8), "x": 1.0, "y": [0.0] * 4 + [2.0] * 4})
            >>> model = nn.Linear(1, 1)
            >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
            ...     scores = est.backtest(rows, "week", 2, span=2, feature_cols="x", label_cols="y")
            >>> scores[["cutoff", "train_rows", "test_rows", "baseline_loss"]].round(2)
               cutoff  train_rows  test_rows  baseline_loss
            0       4           4          2           4.00
            1       6           6          2           1.78
        """
        cuts = folds_of(time_col, folds, span, gap)
        overlap.require_gap(data, cuts.column, cuts.gap)
        backtest = Backtest(self._driver, cuts, fit_keywords)
        keywords = backtest.keywords
        source, _ = self._with_driver(backtest.new_driver())._sources(  # noqa: SLF001
            data,
            keywords.get("validation_data"),
            keywords["feature_cols"],
            keywords["label_cols"],
            keywords["weight_col"],
            keywords["group_col"],
            cuts.column,
        )
        return backtest.run(
            source, lambda driver, rows: self._with_driver(driver).fit(rows, **keywords)
        )

    def _with_driver(self, driver: Driver) -> Self:
        other = copy.copy(self)
        other._driver = driver  # noqa: SLF001
        return other

    def evaluate(
        self,
        data: Any,
        batch_size: int = _ROWS,
        num_steps: int | None = None,
        profile: bool = False,
        info: Mapping[str, Any] | None = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        reduce_results: bool = True,
        callbacks: Any = None,
        weight_col: str | None = None,
        group_col: str | None = None,
    ) -> Any:
        """Compute the loss and the metrics, exactly, over all rows of the data.

        Args:
            data: The data, in any form that ``fit`` accepts.
            batch_size: The number of rows that each worker takes in one step.
            num_steps: The most batches that each worker evaluates. None evaluates all.
            profile: Add timings to the result, under ``"profile"``.
            info: A dict that is passed to the operator's methods.
            feature_cols: As in ``fit``. The default is the last ``fit``'s columns.
            label_cols: As in ``fit``. The default is the last ``fit``'s columns.
            reduce_results: With False, return a list with one dict per worker.
            callbacks: Instances of Callback.
            weight_col: A column that weights each row's loss.
            group_col: A column that groups the rows for ranking metrics.

        Returns:
            A dict with ``val_loss``, ``num_samples`` and the value of each metric.

        Examples:
            >>> import pandas as pd
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"x": [1.0, 2.0], "y": [1.0, 4.0]})
            >>> model = nn.Linear(1, 1, bias=False)
            >>> _ = nn.init.ones_(model.weight)
            >>> with Estimator.from_torch(model=model, loss=nn.MSELoss(), backend="local") as est:
            ...     stats = est.evaluate(rows, feature_cols="x", label_cols="y")
            >>> stats["val_loss"], stats["num_samples"]
            (2.0, 2)
        """
        check_count("batch_size", batch_size)
        check_count("num_steps", num_steps, optional=True)
        listed = check_callbacks(callbacks)
        plan = RunPlan(listed, dict(info or {}), profile, reduce_results, num_steps)
        state = self._driver.state
        state.require_fitted("evaluate")
        selection = columns.select(state, feature_cols, label_cols, weight_col, group_col)
        selection = columns.with_labels(state, data, selection, holds_out=False)
        columns.require_groups(state, selection)
        source = self._source(data, selection)
        columns.warn_of_unused_settings(state, data, source.selection)
        return self._driver.evaluate(source, plan, batch_size)

    def predict(
        self,
        data: Any,
        batch_size: int = _ROWS,
        feature_cols: Any = None,
        profile: bool = False,
        *,
        callbacks: Any = None,
        output_dir: files.Location | None = None,
        keep_cols: Any = None,
    ) -> XShards:
        """Predict every row now. The result stays readable after ``shutdown``.

        Args:
            data: The rows to predict, such as a Spark DataFrame, XShards or a pandas frame.
            batch_size: The number of rows that each worker takes in one step.
            feature_cols: As in ``fit``. The default is the last ``fit``'s columns.
            profile: Record timings in the result's ``profile`` attribute.
            callbacks: Instances of Callback.
            output_dir: A new or empty folder or URL to write the predictions to, as Parquet.
                The returned shards then read those files.
            keep_cols: The input columns to write to ``output_dir`` too. The default is all.

        Returns:
            XShards that hold the input and ``"prediction"``. A classification also adds
                ``"probability"`` and ``"predicted_label"``. If the input was a Spark DataFrame,
                ``to_spark_df()`` turns the result into one.

        Examples:
            >>> import numpy as np
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> with Estimator.from_torch(model=nn.Linear(4, 2), backend="local") as est:
            ...     shards = est.predict({"x": np.ones((3, 4), "float32")})
            >>> shards.collect()[0]["prediction"].shape
            (3, 2)
        """
        check_count("batch_size", batch_size)
        plan = RunPlan(check_callbacks(callbacks), profile=profile)
        state = self._driver.state
        state.require_fitted("predict")
        output = output_for(output_dir, keep_cols, state.recipe.classifies)
        source = self._source(data, columns.select_features(state, feature_cols), labelled=False)
        columns.warn_of_unused_settings(state, data, source.selection)
        return self._driver.predict(source, plan, batch_size, output)

    def transform(
        self,
        df: Any,
        feature_cols: Any = None,
        *,
        batch_size: int = 1024,
        output_col: str = "prediction",
        output_type: Any = None,
    ) -> Any:
        """Add predictions to a Spark DataFrame lazily, using the current weights.

        The model runs inside Spark's tasks, without Ray.

        Args:
            df: A Spark DataFrame, which may be a stream.
            feature_cols: As in ``fit``. The default is the last ``fit``'s columns.
            batch_size: The number of rows that the model gets at a time.
            output_col: The name of the new column.
            output_type: The Spark type of the new column. By default a few rows are predicted
                right away to find it. If there are none, as in a stream, it is the type that
                ``fit`` saw.

        Returns:
            A lazy DataFrame with the columns of ``df`` and the predictions.
        """
        check_count("batch_size", batch_size)
        df = require_dataframe(df)
        state = self._driver.state
        state.require_fitted("transform")
        selection = columns.select_features(state, feature_cols)
        from orca._driver.sources.spark import scoring

        columns.warn_of_unused_settings(state, df, selection)
        if state.settings.device == "cuda" or self._driver.supervisor.had_gpus:
            scoring.warn_without_gpus(df.sparkSession, state.settings)
        model = state.servable()
        return scoring.transform(df, model, selection, batch_size, output_col, output_type)

    def report(self, data: Any, *, by: str | None = None) -> "Report":
        """Measure a model that has a task: its metrics, thresholds, calibration and columns.

        The workers predict the rows, and only summaries reach the driver.

        Args:
            data: Rows with the feature and label columns of the last ``fit``, in any form that
                ``fit`` accepts except a data creator.
            by: A column with at most 1,000 values, each of which gets metrics of its own. It need
                not be a feature.

        Returns:
            An ``orca.Report``, which shows itself in a notebook and can be saved as HTML.

        Examples:
            >>> import pandas as pd
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"x": [0.0, 1.0, 2.0], "y": [1, 3, 5], "shop": ["a", "b", "b"]})
            >>> model = nn.Linear(1, 1)
            >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
            ...     history = est.fit(rows, feature_cols="x", label_cols="y")
            ...     report = est.report(rows, by="shop")
            >>> report.metrics["rows"].to_dict()
            {'all': 3, 'a': 1, 'b': 2}
        """
        return decisions.report(self._driver, data, by)

    def calibrate(self, data: Any) -> None:
        """Fit a map that makes a classifier's ``probability`` match how often classes occur.

        The map is strictly increasing: a curve for two classes, and a temperature for more. It is
        fitted to the raw scores, and replaces any earlier one. ``predicted_label`` follows it.
        Checkpoints and exports keep it, and a later ``fit`` drops it.

        Args:
            data: Labelled rows that the model has not trained on, as ``report`` takes them. A few
                hundred are enough.

        Examples:
            >>> import pandas as pd
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> rows = pd.DataFrame({"x": 1.0, "y": ["no", "no", "no", "yes"] * 100})
            >>> model = nn.Linear(1, 2)
            >>> est = Estimator.from_torch(model=model, task="classification", backend="local")
            >>> history = est.fit(rows[:200], feature_cols="x", label_cols="y")
            >>> est.calibrate(rows[200:])
            >>> est.threshold = 0.2
            >>> first = est.predict(rows).concat_to_pdf().iloc[0]
            >>> round(float(first["probability"][1]), 2), first["predicted_label"]
            (0.25, 'yes')
            >>> est.shutdown()
        """
        decisions.calibrate(self._driver, data)

    def _sources(
        self,
        data: Any,
        validation: Any,
        features: Any,
        labels: Any,
        weight: Any,
        group: Any,
        time: str | None = None,
    ) -> tuple[Source, ValidationData | None]:
        state = self._driver.state
        selection = columns.select(state, features, labels, weight, group, features is not None)
        holds_out = isinstance(validation, numbers.Real)
        selection = columns.with_labels(state, data, selection, holds_out)
        if isinstance(validation, Latest):
            time = validation.column
            overlap.require_gap(data, time, validation.gap)
        if validation is not None or time is not None:
            columns.require_groups(state, selection)
        source = self._source(data, dataclasses.replace(selection, time=time))
        if time is not None and isinstance(source, CreatorSource):
            raise ValueError(
                f"A cut by {time!r} needs rows with columns, and a data creator gives batches. "
                "Pass a DataFrame, a pandas frame or another table."
            )
        if selection.rest:
            selection = dataclasses.replace(selection, features=source.selection.features)
        columns.check_for_fit(state, selection)
        if isinstance(validation, numbers.Real):
            return source, _share(validation, source)
        if validation is None or isinstance(validation, Latest):
            return source, validation
        with concerning("validation_data", TypeError):
            return source, self._source(validation, selection)

    def _source(self, data: Any, selection: Selection, labelled: bool = True) -> Source:
        state = self._driver.state
        # Column settings from a checkpoint must not reject data that has no columns.
        settings = state.given if data is None or callable(data) else state.settings
        return source_for(data, selection, state.recipe, settings, labelled)

    def describe(self) -> "pandas.DataFrame":
        """Show how ``fit`` turned the columns into tensors.

        Returns:
            A pandas frame with one row per input, label and output. Each row has the ``columns``,
                the ``dtype``, the ``shape`` of one value, how ``nulls`` are handled, and how the
                tensor is ``passed``.

        Raises:
            ValueError: If neither ``fit`` nor ``load`` has set a schema yet.
        """
        import pandas

        state = self._driver.state
        rows = list(description.describe(state.schema(), state.recipe))
        if not rows:
            raise ValueError("There is no schema yet. Call fit, or load a checkpoint that has one.")
        return pandas.DataFrame(rows)

    def get_model(self) -> Any:
        """Return a copy of the module, or of all the modules, on the CPU and in evaluation mode."""
        return self._driver.state.get_model()

    def get_state_dict(self) -> dict[str, Any]:
        """Return the checkpoint that ``save`` would write, as a dict."""
        return sharded_model.in_memory(self._driver.state.contents())

    def save(
        self,
        checkpoint: files.Location | None = None,
        *,
        model_path: files.Location | None = None,
        entire: bool = False,
    ) -> Any:
        """Write a checkpoint, from which ``load`` restores the training state.

        Args:
            checkpoint: The file to write, as a path or an fsspec URL.
            model_path: Another name for ``checkpoint``. Pass only one of them.
            entire: BigDL's option to save the model's code too. True is refused: use ``export``.

        Returns:
            The path or URL that was given.

        Examples:
            >>> from torch import nn
            >>> from orca.learn.pytorch import Estimator
            >>> with Estimator.from_torch(model=nn.Linear(4, 2), backend="local") as first:
            ...     first.save("model.ckpt")
            'model.ckpt'
            >>> with Estimator.from_torch(model=nn.Linear(4, 2), backend="local") as second:
            ...     second.load("model.ckpt")
            >>> second.get_model().weight.equal(first.get_model().weight)
            True
        """
        if entire:
            raise ValueError(
                "A checkpoint holds no code, so save cannot take entire=True. Call export(path) "
                "for a model that orca.load_model opens without its creator, or "
                "torch.save(estimator.get_model(), path) for the pickled module."
            )
        location = _one_location(checkpoint, model_path)
        checkpoint_file.write(location, self._driver.state.contents())
        return location

    def load(
        self,
        checkpoint: files.Location | None = None,
        *,
        model_path: files.Location | None = None,
    ) -> None:
        """Restore the estimator from a checkpoint. If that fails, the estimator is unchanged.

        Args:
            checkpoint: The path or fsspec URL of a checkpoint from orca, BigDL or Lightning, or
                of a saved state dict.
            model_path: Another name for ``checkpoint``. Pass only one of them.
        """
        location = _one_location(checkpoint, model_path)
        self._driver.load(read_checkpoint(location), str(location))

    def export(self, path: files.Location, format: str = "orca", *, example: Any = None) -> Any:
        """Write the model with everything that prediction needs, including its code.

        See ``orca.load_model`` for an example.

        ONNX weights of more than 1.5 GiB go into a second file, ``<path>.<id>.data``, which must
        stay beside the first under that name.

        Args:
            path: A path or an fsspec URL: a folder for ``orca.load_model``, or the ONNX file.
                An earlier export there is replaced only once the new one is complete.
            format: ``"orca"``, or ``"onnx"`` for the network alone.
            example: A few raw rows to test the export with, instead of generated ones. If there
                has been no ``fit``, their columns become the model's features.

        Returns:
            The path or URL that was given.
        """
        from orca._serving import export, further_training

        check_choice("format", format, ("orca", "onnx"))
        state = self._driver.state
        state.require_fitted("export")
        features = state.selection.features
        if format == "onnx" and state.settings.sharding:
            raise ValueError(
                'format="onnx" holds the whole model in memory, so it cannot go with sharding. '
                "Load a checkpoint into an estimator without sharding, and export from that."
            )
        if format == "onnx":
            export.to_onnx(path, state.servable(), features, example)
        else:
            training = further_training.record(state.recipe, state.selection, state.split)
            training["data_versions"] = list(state.data_versions)
            export.to_folder(path, state.servable(lasting=False), features, example, training)
        return path

    save_checkpoint = save
    load_checkpoint = load

    def shutdown(self, force: bool = False) -> None:
        """Release the workers. The weights are kept, and a later call starts new workers.

        Args:
            force: End the workers' processes at once, rather than let them exit or be reused.
        """
        self._driver.supervisor.release(force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _share(share: numbers.Real, data: Source) -> float:
    if not 0 < float(share) < 1:
        raise ValueError(f"validation_data is data, or a share between 0 and 1, not {share}.")
    if isinstance(data, CreatorSource):
        raise ValueError(
            f"validation_data={share} needs rows to hold out, and a data creator gives batches. "
            "Pass a second creator as validation_data."
        )
    return float(share)


def _one_location(
    checkpoint: files.Location | None, model_path: files.Location | None
) -> files.Location:
    location = model_path if checkpoint is None else checkpoint
    if location is None or None not in (checkpoint, model_path):
        raise TypeError("Give one path or URL, as checkpoint or as model_path.")
    return location
