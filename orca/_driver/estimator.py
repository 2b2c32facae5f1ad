"""The estimator: checks its arguments, and hands the work to the driver."""

import dataclasses
import logging
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from orca._arrow.selection import Selection
from orca._driver import columns, construction, description
from orca._driver.driver import Driver
from orca._driver.output import output_for
from orca._driver.sources.choice import require_dataframe, source_for
from orca._driver.sources.sources import CreatorSource, Source
from orca._model import checkpoint_file
from orca._model.settings import Settings
from orca._runtime import files
from orca._runtime.arguments import (
    DefaultInt,
    DefaultStr,
    check_choice,
    check_count,
    concerning,
    parse_bytes,
)
from orca._training.protocol import RunPlan
from orca._workers.backends.failures import BriefErrors
from orca.data._xshards import XShards
from orca.errors import CheckpointError
from orca.learn.pytorch._history import History
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks._base import check_callbacks
from orca.table._encoder import TableEncoder, as_encoder

if TYPE_CHECKING:
    import pandas

__all__ = ["Estimator", "PyTorchRayEstimator"]
_ONE = DefaultInt(1)
_ROWS = DefaultInt(32)
_RAISE = DefaultStr("error")
T = TypeVar("T")


class _Shown(Generic[T]):
    """A property that gives way to an attribute of its name, which older programs may set."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get = get
        self.__doc__ = get.__doc__

    def __get__(self, estimator: object, kind: type | None = None) -> T:
        return self if estimator is None else self._get(estimator)  # type: ignore[return-value]


class Estimator:
    """Makes estimators."""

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
    ) -> "PyTorchRayEstimator":
        """Return an estimator for a PyTorch model. Nothing is started.

        Args:
            model: A module, or ``f(config)`` that gives one or a list or tuple of them.
            optimizer: ``f(model, config)`` that gives one or several, or instances over the
                given module. Needed only to train, and only without a task.
            loss: An instance, a loss class, ``f(config)`` or ``f(output, target)``; or a dict with
                one of these for each key of the output, against the label of that name. With None
                the task's is used, or else the model gives its own.
            metrics: One metric, a list, or a dict by name.
            scheduler_creator: ``f(optimizer, config)``, or ``f(optimizer, config, total_steps)``
                for a new scheduler in each ``fit``.
            scheduler_step_freq: ``"batch"``, ``"epoch"`` or ``"manual"``.
            training_operator_cls: A subclass of TrainingOperator, to change the computation.
            initialization_hook: Runs on each worker, without arguments, before any creator.
            config: Passed to the creators. It must not have ``"batch_size"``.
            workers_per_node: Workers on each node, which share its cores as torch threads.
                ``"auto"`` is one for each GPU, and one where there is none.
            num_workers: Workers in all, instead of ``workers_per_node`` for every node.
            backend: The default runs on Ray. ``"spark"`` runs in Spark's own tasks, and
                ``"local"`` on this machine: one worker in this process, or several beside it.
                The default starts no Ray before 2.52, which has no token, and ``"ray"`` does.
            use_tqdm: Show a progress bar. None means in a terminal or notebook.
            seed: Fixes the weights, the shuffling and each rank's random numbers.
            device: ``"auto"`` takes one GPU a worker where there are GPUs; ``"cpu"``; ``"cuda"``.
            precision: ``"32"``, or mixed precision with ``"bf16"`` or ``"16"``.
            accumulate_steps: Batches for each optimizer step.
            max_grad_norm: Clip the gradients to this norm.
            compile: Run the models through ``torch.compile``.
            ddp_options: Keywords for DistributedDataParallel.
            fuse_optimizer: Use torch's fused kernel where the optimizer has one.
            preprocess: Turns a batch's feature columns, by name, into the model's input.
            preprocess_labels: Turns its label columns into the target.
            dtypes: The torch dtype of a column, by name.
            handle_invalid: For null and NaN: ``"error"``, ``"skip"``, ``"keep"``, or a dict with
                one of these or a fill value by column.
            log_level: The level of the workers' logging.
            log_to_driver: Show what the workers print.
            sync_stats: Statistics always cover all workers; False only warns of that.
            model_dir: A folder or URL where ``fit`` keeps checkpoints.
            max_retries: How often a call restarts after losing a worker.
            timeout: Seconds to wait for resources or for a heartbeat.
            worker_memory: How much data a worker keeps in memory, such as ``"4g"``.
            task: ``"classification"`` or ``"regression"``. It brings a loss and an optimizer,
                and with classes takes labels of any type and predicts them.
            encoder: A TableEncoder, which turns raw columns into the model's inputs.
            min_workers: If the cluster cannot give all workers within ``timeout``, go on with as
                few as this. Each step keeps the rows of the full count.
            group_by_length: A column of text or arrays. Each batch then has rows of like length,
                so that ``preprocess`` pads less.
            preprocess_workers: Processes beside each worker that run ``preprocess`` ahead of the
                step. Each batch then has random numbers of its own.
        """
        given = dict(locals())
        creators = {f"{name}_creator": given.pop(name) for name in ("model", "optimizer", "loss")}
        return PyTorchRayEstimator(**creators, **given)

    @staticmethod
    def from_lightning(module: Any, **keywords: Any) -> "PyTorchRayEstimator":
        """Return an estimator that runs a LightningModule's own steps, optimizers and hooks.

        Args:
            module: A LightningModule, or ``f(config)`` that gives one.
            **keywords: Those of ``from_torch``, but for what the module itself says: the loss, the
                optimizer, the scheduler and the operator.
        """
        from orca._training.lightning.operator import keywords_for

        return Estimator.from_torch(**keywords_for(module, keywords))

    @staticmethod
    def latest_checkpoint(directory: files.Location) -> str:
        """Return the newest whole ``.ckpt`` file in a folder or URL, or raise CheckpointError."""
        for location in checkpoint_file.in_folder(directory):
            if checkpoint_file.read_if_whole(location) is not None:
                return location
        raise CheckpointError(f"There is no whole .ckpt file in {directory}.")


class PyTorchRayEstimator(Estimator):
    """Trains, evaluates and predicts data-parallel. Its workers start when a call needs them.

    It takes the keywords of ``Estimator.from_torch``, and spells the first three
    ``model_creator``, ``optimizer_creator`` and ``loss_creator``.
    """

    def __init__(
        self,
        *,
        model_creator: Any = None,
        optimizer_creator: Any = None,
        loss_creator: Any = None,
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
    ) -> None:
        """Takes the arguments of ``Estimator.from_torch``, whose first three end in _creator."""
        recipe = construction.make_recipe(
            operator=training_operator_cls,
            model=model_creator,
            optimizer=optimizer_creator,
            loss=loss_creator,
            scheduler=scheduler_creator,
            metrics=metrics,
            config=config,
            initialization_hook=initialization_hook,
            preprocess=preprocess,
            preprocess_labels=preprocess_labels,
            task=task,
        )
        if scheduler_creator is None and recipe.scheduler and scheduler_step_freq != "batch":
            raise ValueError("scheduler_step_freq has no effect without a scheduler_creator.")
        recipe = construction.with_encoder(recipe, encoder)
        self._check_config(recipe.config)
        if not sync_stats:
            warnings.warn(
                "sync_stats=False has no effect: statistics cover all workers.", stacklevel=3
            )
        memory = None if worker_memory is None else parse_bytes("worker_memory", worker_memory)
        settings = Settings(
            scheduler_step_freq=scheduler_step_freq,
            seed=seed,
            device=str(device),
            precision=str(precision),
            accumulate_steps=accumulate_steps,
            max_grad_norm=max_grad_norm,
            compile=compile,
            ddp_options=dict(ddp_options or {}),
            fuse_optimizer=fuse_optimizer,
            dtypes=_by_name(dict(dtypes or {})),
            handle_invalid=_by_name(handle_invalid),
            use_tqdm=use_tqdm,
            log_level=log_level.upper() if isinstance(log_level, str) else log_level,
            log_to_driver=log_to_driver,
            timeout=timeout,
            max_retries=max_retries,
            worker_memory=memory,
            **construction.counts(workers_per_node, num_workers),
            preprocess_workers=preprocess_workers,
            min_workers=min_workers,
            group_by_length=construction.length_column(group_by_length, recipe),
            backend=construction.backend_of(backend),
            ray_by_name=backend == "ray",
        )
        if preprocess_workers and not (preprocess or preprocess_labels):
            raise ValueError("preprocess_workers has no effect without a preprocess.")
        folder = None if model_dir is None else files.normalise(model_dir)
        self._driver = Driver(recipe, settings, folder)

    def _check_config(self, config: dict[str, Any]) -> None:
        if "batch_size" in config:
            raise ValueError(
                "config must not have a 'batch_size'. Pass it to fit, evaluate or predict: "
                "fit(data, batch_size=...). It counts rows a worker."
            )

    @property
    def num_workers(self) -> int:
        """How many workers a call runs on."""
        supervisor = self._driver.supervisor
        return supervisor.group.size if supervisor.group else supervisor.new_backend().count()

    @_Shown
    def classes(self) -> list[Any] | None:
        """The classes in the order of their indices, once ``fit`` or ``load`` has found them."""
        task = self._driver.state.recipe.task
        return None if task is None or task.found is None else list(task.found.to_pylist())

    @_Shown
    def encoder(self) -> TableEncoder | None:
        """The estimator's own copy of the encoder, which ``fit`` or ``load`` has fitted."""
        encoding = self._driver.state.recipe.encoding
        return None if encoding is None else as_encoder(encoding)

    @_Shown
    def history(self) -> History:
        """A copy of all epochs so far, of all fits, also after Ctrl-C or an error."""
        return self._driver.state.history_state.of_all()

    def fit(
        self,
        data: Any,
        epochs: int = 1,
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
        """Train, and return a list with a dict of statistics an epoch. A second call trains on.

        Args:
            data: A Spark DataFrame, XShards, a pandas frame, an ``{"x", "y"}`` dict, a pyarrow or
                Ray Dataset, or ``f(config, batch_size)`` that gives a DataLoader, a Dataset or
                batches. None stands for the data that the operator registered.
            epochs: Passes over the data.
            batch_size: Rows a worker and step.
            profile: Add timings under ``"profile"``.
            reduce_results: With False each entry is a list, with a dict a worker.
            info: Passed to the operator's methods.
            feature_cols: The model's inputs: a name, a list (where an inner list goes side by
                side), or a dict by keyword. With an encoder it lists raw columns, by default all.
            label_cols: The labels, likewise.
            validation_data: Evaluated after each epoch: data, or the share of ``data`` to hold out.
            callbacks: Instances of Callback.
            max_steps: Stop after this many optimizer steps, if the epochs last that long.
            weight_col: A column that weights each row's loss.
            shuffle: Take the rows in a new order each epoch.
            resume: Go on from this job's newest checkpoint in ``model_dir``, up to ``epochs`` and
                ``max_steps`` in all. With other data, columns, config or model, a new run begins.
            group_col: A column whose equal values make a group, such as a query. Ranking metrics
                go by it, and a share that is held out takes whole groups.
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
        with self._brief_errors():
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
        """Return ``val_loss``, ``num_samples`` and each metric, exact over all rows.

        The arguments are those of ``fit``, and the columns default to its last ones. With
        ``num_steps`` each worker evaluates at most that many batches.
        """
        check_count("batch_size", batch_size)
        check_count("num_steps", num_steps, optional=True)
        listed = check_callbacks(callbacks)
        plan = RunPlan(listed, dict(info or {}), profile, reduce_results, num_steps)
        (state := self._driver.state).require_fitted("evaluate")
        selection = columns.select(state, feature_cols, label_cols, weight_col, group_col)
        columns.require_groups(
            state, selection := columns.with_labels(state, data, selection, False)
        )
        source = self._source(data, selection)
        columns.warn_of_unused_settings(state, data, source.selection)
        with self._brief_errors():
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
        """Return the data as XShards, each with ``"prediction"`` beside what it came with.

        With classes they also have ``"probability"`` and ``"predicted_label"``.
        They are computed before this returns, and stay readable after ``shutdown``. For a
        DataFrame, ``to_spark_df()`` gives its columns and the prediction. With ``profile`` the
        result's ``profile`` holds the timings.

        With ``output_dir``, a new or empty folder or URL, the predictions are written there as
        Parquet beside ``keep_cols``, by default all columns. The shards then read those files.
        """
        check_count("batch_size", batch_size)
        plan = RunPlan(check_callbacks(callbacks), profile=profile)
        (state := self._driver.state).require_fitted("predict")
        output = output_for(output_dir, keep_cols, state.recipe.classifies)
        source = self._source(data, columns.select_features(state, feature_cols), labelled=False)
        columns.warn_of_unused_settings(state, data, source.selection)
        with self._brief_errors():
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
        """Return a lazy DataFrame with predictions from the weights as they are now.

        It runs inside Spark's tasks, without Ray. Unless ``output_type`` gives the new column's
        Spark type, a few rows are predicted at once to learn it. Without rows, as in a stream, it
        is the type that ``fit`` saw.
        """
        check_count("batch_size", batch_size)
        df = require_dataframe(df)
        (state := self._driver.state).require_fitted("transform")
        selection = columns.select_features(state, feature_cols)
        from orca._driver.sources.spark import scoring

        columns.warn_of_unused_settings(state, df, selection)
        if state.settings.device == "cuda" or self._driver.supervisor.had_gpus:
            scoring.warn_without_gpus(df.sparkSession, state.settings)
        return scoring.transform(df, state.bundle(), selection, batch_size, output_col, output_type)

    def _sources(
        self, data: Any, validation: Any, features: Any, labels: Any, weight: Any, group: Any
    ) -> tuple[Source, Source | float | None]:
        state = self._driver.state
        selection = columns.select(state, features, labels, weight, group, features is not None)
        holds_out = isinstance(validation, numbers.Real)
        selection = columns.with_labels(state, data, selection, holds_out)
        if validation is not None:
            columns.require_groups(state, selection)
        source = self._source(data, selection)
        if selection.rest:
            selection = dataclasses.replace(selection, features=source.selection.features)
        columns.check_for_fit(state, selection)
        if isinstance(validation, numbers.Real):
            return source, _share(validation, source)
        with concerning("validation_data", TypeError):
            return source, None if validation is None else self._source(validation, selection)

    def _source(self, data: Any, selection: Selection, labelled: bool = True) -> Source:
        state = self._driver.state
        # What a checkpoint says of columns is no reason to refuse data that has none.
        settings = state.given if data is None or callable(data) else state.settings
        return source_for(data, selection, state.recipe, settings, labelled)

    def _brief_errors(self) -> BriefErrors:
        return BriefErrors(self._driver.state.settings.log_level)

    def describe(self) -> "pandas.DataFrame":
        """Return the schema that ``fit`` settled: a row for each input, label and output.

        A row tells its ``columns``, its ``dtype`` and the ``shape`` of one row's value, what is
        done about ``nulls``, and how it is ``passed``.
        """
        import pandas

        state = self._driver.state
        if not (rows := list(description.describe(state.schema(), state.recipe))):
            raise ValueError("There is no schema yet. Call fit, or load a checkpoint that has one.")
        return pandas.DataFrame(rows)

    def get_model(self) -> Any:
        """Return a copy of the module, or of all the modules, on the CPU and in evaluation mode."""
        return self._driver.state.get_model()

    def get_state_dict(self) -> dict[str, Any]:
        """Return what ``save`` would write."""
        return self._driver.state.contents()

    def save(
        self,
        checkpoint: files.Location | None = None,
        *,
        model_path: files.Location | None = None,
        entire: bool = False,
    ) -> Any:
        """Write a checkpoint to a path or an fsspec URL, and return that.

        BigDL's ``entire=True`` is refused: ``export`` writes a model together with its code.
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
        """Read a checkpoint, also BigDL's or Lightning's, or a state dict; or change nothing."""
        location = _one_location(checkpoint, model_path)
        self._driver.load(checkpoint_file.read(location), str(location))

    def export(self, path: files.Location, format: str = "orca", *, example: Any = None) -> Any:
        """Write all that predicting needs to a path or an fsspec URL, and return that.

        Args:
            path: A folder for ``orca.load_model``, or else the ONNX file. An earlier export there
                is replaced only once the new one is whole.
            format: ``"orca"``, or ``"onnx"`` for the network alone.
            example: A few raw rows to try the export with, in the place of made-up ones. Without a
                ``fit``, their columns are the model's features.
        """
        from orca._serving import export, folder

        check_choice("format", format, ("orca", "onnx"))
        (state := self._driver.state).require_fitted("export")
        given = state.bundle(), state.selection.features, example
        if format == "onnx":
            export.to_onnx(path, *given)
        else:
            folder.write(path, export.freeze(*given))
        return path

    save_checkpoint = save
    load_checkpoint = load

    def shutdown(self, force: bool = False) -> None:
        """Release the workers; with ``force``, by ending their processes. The weights are kept."""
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


def _by_name(setting: Any) -> Any:
    return {str(k): v for k, v in setting.items()} if isinstance(setting, Mapping) else setting


def _one_location(
    checkpoint: files.Location | None, model_path: files.Location | None
) -> files.Location:
    location = model_path if checkpoint is None else checkpoint
    if location is None or None not in (checkpoint, model_path):
        raise TypeError("Give one path or URL, as checkpoint or as model_path.")
    return location
