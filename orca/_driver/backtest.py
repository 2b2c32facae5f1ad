"""Runs a backtest: one new model for each cut in time, on rows that move to the workers once."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from orca._arrow.encoding.task import Task
from orca._arrow.selection import is_name
from orca._batches.feeds import times
from orca._batches.feeds.latest import Latest
from orca._batches.feeds.timeline import Cut, Folds, Window
from orca._driver import sharded_model
from orca._driver.display import Display
from orca._driver.driver import Driver
from orca._driver.fit_data import TRAINING_MEMORY, VALIDATION_MEMORY, drop_new_classes
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._driver.supervisor import Call
from orca._model.instances import is_instance
from orca._model.settings import Recipe
from orca._runtime.arguments import check_count
from orca._runtime.cluster import spark_jobs
from orca._serving.further_training import ExportedModules
from orca._training import statistics
from orca._training.protocol import RunPlan, Stats
from orca._workers.backends.group import Group
from orca._workers.jobs.cutting import Part, PlanCuts, TakeParts
from orca._workers.jobs.folds import FoldScores, ScoreFold
from orca._workers.jobs.rows import DropDatasets, Rows
from orca.errors import DataError
from orca.learn import _metric_base
from orca.learn.pytorch import callbacks
from orca.learn.pytorch.callbacks._base import check_callbacks

if TYPE_CHECKING:
    import pandas

_WRITERS = (callbacks.ModelCheckpoint, callbacks.TensorBoardCallback, callbacks.MLflowCallback)
# These arguments of ``fit`` concern only its history and its checkpoints. Here are their defaults.
_UNUSED = {"profile": False, "reduce_results": True, "resume": False}
_SCORING_ROWS = 32


def folds_of(time_col: Any, folds: int, span: Any, gap: Any) -> Folds:
    """Check the arguments that decide the cuts."""
    if not is_name(time_col):
        raise TypeError(f"time_col must be a column's name, not {time_col!r}.")
    check_count("folds", folds)
    if span is not None and not (span := times.as_length("span", span)):
        raise ValueError("span must be longer than 0.")
    gap = None if gap is None else times.as_length("gap", gap)
    return Folds(str(time_col), int(folds), span, gap)


class Backtest:
    """Trains and scores the folds, one after another, on an estimator's own workers."""

    def __init__(self, driver: Driver, folds: Folds, fit_keywords: dict[str, Any]) -> None:
        refuse_outputs(fit_keywords)
        _check_validation(fit_keywords.get("validation_data"), folds)
        self._driver = driver
        self._folds = folds
        self._recipe = _unfitted(driver.state.given_recipe)
        # The arguments of each fold's ``fit``.
        self.keywords = fit_keywords | _columns(driver.state, fit_keywords)

    def new_driver(self) -> Driver:
        """Return the driver of a new estimator with the same arguments, but no ``model_dir``."""
        return Driver(self._recipe, self._driver.state.given)

    def run(self, data: Source, fit: Callable[[Driver, Source], object]) -> "pandas.DataFrame":
        """Return a row for each fold. ``fit`` trains a new driver on a fold's rows."""
        import pandas

        keeps_time = isinstance(self.keywords.get("validation_data"), Latest)
        kept = _KeptRows(data, self._folds)
        results = []
        data.warm_up(self._driver.supervisor.group is None)
        for number in range(self._folds.count):
            fold = self.new_driver()
            with self._driver.lending_workers(fold), kept.naming_fold(number):
                fit(fold, _EarlierRows(kept, number, keeps_time))
                with spark_jobs.sparing_other_jobs():
                    scores = self._score(fold, kept, number)
            sharded_model.remove_unused(fold.state.snapshot, [])
            results.append(_row(kept.cuts[number], scores))
        return pandas.DataFrame(results)

    def _score(self, fold: Driver, kept: "_KeptRows", number: int) -> FoldScores:
        plan = RunPlan(info=dict(self.keywords.get("info") or {}))
        batch_size = self.keywords.get("batch_size", _SCORING_ROWS)
        call = Call(Display(), kept.data.session, fold.state.settings.max_retries)
        cut = kept.cuts[number]
        while True:
            with fold.supervisor.attempt(call) as group:
                later = kept.take(group, cut.later, VALIDATION_MEMORY, keeps_time=False)
                drop_new_classes(group, fold.state, later)
                job = ScoreFold(plan, kept.on(group), cut.earlier, later, batch_size)
                scores = group.run(job)[0]
                if number == self._folds.count - 1:
                    group.run(DropDatasets())
                return scores


class _KeptRows:
    """All rows of a backtest. They are delivered again only to workers that replace lost ones."""

    def __init__(self, data: Source, folds: Folds) -> None:
        self.data = data
        self.cuts: list[Cut] = []
        self._folds = folds
        self._delivered: tuple[Group, Rows] | None = None

    def on(self, group: Group) -> Rows:
        """Return the rows on a group of workers. The first delivery decides the cuts."""
        if self._delivered is None or self._delivered[0] is not group:
            rows = self.data.deliver(group)
            assert isinstance(rows, Rows)
            self.cuts = self.cuts or group.run(PlanCuts(rows, self._folds))[0]
            self._delivered = group, rows
        return self._delivered[1]

    @contextlib.contextmanager
    def naming_fold(self, number: int) -> Iterator[None]:
        """Add a fold's cutoff to the message of a DataError, if the cuts were found."""
        try:
            yield
        except DataError as error:
            if self.cuts:
                error.args = (f"In the fold that is cut at {self.cuts[number].cutoff}: {error}",)
            raise

    def take(self, group: Group, window: Window, share: float, keeps_time: bool) -> Rows:
        """Return a copy of the rows in a window, which may use a share of a worker's memory."""
        source = self.on(group)
        time = source.selection.time if keeps_time else None
        rows = Rows(next(group.numbers), dataclasses.replace(source.selection, time=time))
        group.run(TakeParts(source, [Part(rows, window, share)], keep=True))
        return rows


class _EarlierRows(Source):
    """The source that gives a fold the rows before its cut."""

    def __init__(self, kept: _KeptRows, number: int, keeps_time: bool) -> None:
        data = kept.data
        super().__init__(None, data.selection, data.recipe, data.settings)
        self.session = data.session
        self.is_shards = data.is_shards
        self._kept = kept
        self._number = number
        self._keeps_time = keeps_time

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        self._kept.on(group)
        window = self._kept.cuts[self._number].earlier
        return self._kept.take(group, window, TRAINING_MEMORY, self._keeps_time)


def refuse_outputs(keywords: dict[str, Any]) -> None:
    """Raise for the arguments of ``fit`` that would have a fold keep anything but its scores."""
    for name, default in _UNUSED.items():
        if keywords.get(name, default) != default:
            raise ValueError(f"{name} has no effect in a backtest, which keeps only the scores.")
    for callback in check_callbacks(keywords.get("callbacks")):
        if isinstance(callback, _WRITERS):
            raise ValueError(
                f"A backtest takes no {type(callback).__name__}, as its folds would write over "
                "each other. It returns their scores, and keeps nothing else."
            )


def _check_validation(validation: Any, folds: Folds) -> None:
    is_latest_share = (
        isinstance(validation, Latest)
        and validation.column == folds.column
        and validation.since is None
    )
    if not (validation is None or isinstance(validation, numbers.Real) or is_latest_share):
        raise ValueError(
            "In a backtest, validation_data is a share of each fold's own training rows, so that "
            f"no later row has a say. Pass Latest({folds.column!r}, 0.2), or 0.2."
        )


def _unfitted(recipe: Recipe) -> Recipe:
    """Return a recipe without what its encoder and its task have learnt from any rows."""
    if isinstance(recipe.model, ExportedModules):
        raise ValueError(
            "A backtest trains new models, and this estimator has only a trained one, which may "
            "have seen the later rows. Pass its creator: from_trained(trained, model=creator)."
        )
    encoding = recipe.encoding
    if encoding is not None and encoding.codes is not None:
        if is_instance(recipe.model, nn.Module):
            raise ValueError(
                "A backtest fits a new encoder for each fold, and this module was built for a "
                'fitted one. Pass a creator as model, which reads config["encoder"].'
            )
        encoding = dataclasses.replace(encoding, codes=None, vocabularies={}, labels=())
    task = recipe.task and Task(recipe.task.kind)
    return dataclasses.replace(recipe, task=task, encoding=encoding)


def _columns(state: State, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the column arguments. As in ``fit``, the default is the last fit's columns."""
    names = ("feature_cols", "label_cols", "weight_col", "group_col")
    columns = {name: keywords.get(name) for name in names}
    last = state.selection
    if columns["feature_cols"] is None:
        encoding = state.recipe.encoding
        columns["feature_cols"] = encoding.names if encoding and encoding.codes else last.features
        if columns["label_cols"] is None:
            columns["label_cols"] = last.labels
    holds_out = isinstance(keywords.get("validation_data"), numbers.Real)
    if columns["group_col"] is None and (holds_out or _metric_base.grouped(state.recipe.metrics)):
        columns["group_col"] = last.group
    return columns


def _row(cut: Cut, scores: FoldScores) -> dict[str, Any]:
    model = _in_lower_case(scores.model)
    constant = _in_lower_case(scores.constant)
    row = {"cutoff": cut.cutoff, "train_rows": scores.train_rows}
    row["test_rows"] = model.pop("num_samples")
    return row | model | {f"baseline_{name}": constant.get(name, math.nan) for name in model}


def _in_lower_case(stats: Stats) -> Stats:
    return {key.removeprefix("val_"): each for key, each in statistics.as_validation(stats).items()}
