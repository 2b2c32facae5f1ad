"""The driver's side of ``report``, ``calibrate`` and ``threshold``."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from orca._arrow.encoding.task import Task
from orca._arrow.selection import Selection, is_name
from orca._driver import columns
from orca._driver.driver import Driver
from orca._driver.sources.choice import source_for
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._runtime.log import logger, warn
from orca._serving.exported_model import ExportedModel
from orca._workers.jobs.decisions import Calibrate, Summarise

if TYPE_CHECKING:
    from orca._report.report import Report


def report(driver: Driver, data: Any, by: Any) -> "Report":
    """Return the report of an estimator's model on labelled rows."""
    from orca._report.report import Report

    with driver.lock:
        task = _require_task(driver.state)
        source = _report_source(driver.state, data, by)
        summaries = driver.run_on_rows(source, Summarise)
    assert summaries is not None
    return Report(summaries, task, source.selection.segment)


def report_exported(exported: ExportedModel, data: Any, by: Any) -> "Report":
    """Return the report of an exported model, from a worker of its own if Spark holds the rows.

    That worker unpickles the export, and so needs none of the code that training on would.
    """
    from orca._report.report import Report

    state = columns.state_of(exported)
    task = _require_task(state)
    if not task.classifies:
        _check_units(exported)
    source = _report_source(state, data, by)
    settings = dataclasses.replace(exported.settings, backend="local", device="cpu")
    if source.session is not None:
        device = "cpu" if exported.settings.device == "cpu" else "auto"
        settings = dataclasses.replace(exported.settings, device=device)
    driver = Driver(exported.recipe, settings)
    try:
        job = functools.partial(Summarise, exported=exported)
        summaries = driver.run_on_rows(source, job, built=False)
    finally:
        driver.supervisor.release()
    assert summaries is not None
    return Report(summaries, task, source.selection.segment)


def _check_units(exported: ExportedModel) -> None:
    """Raise or warn if a regression's export does not say how its output relates to its labels."""
    labels = exported.schema.labels
    if labels and labels.basis and labels.basis.preprocessed:
        raise ValueError(
            "The model was trained with preprocess_labels, which an export does not keep. Call "
            "Estimator.from_trained(model, preprocess_labels=...).report(data)."
        )
    if exported.link is not None:
        return
    if exported.training is None:
        warn(
            "This export is from an earlier release, and does not say which loss it was trained "
            "with. If that took logarithms or logits, this report is wrong: call "
            "Estimator.from_trained(model, loss=...).report(data)."
        )
    elif exported.training["own_loss"]:
        raise ValueError(
            "The export does not keep the model's own loss, nor say whether that took "
            "logarithms or logits. Call Estimator.from_trained(model, loss=...).report(data)."
        )


def _require_task(state: State) -> Task:
    task = state.recipe.task
    if task is None:
        raise ValueError(
            'report needs a model with a task: pass task="classification" or task="regression" to '
            "the estimator. For other models, evaluate gives the loss and the metrics."
        )
    state.require_fitted("report")
    return task


def _report_source(state: State, data: Any, by: Any) -> Source:
    if by is not None and not is_name(by):
        raise TypeError(f"by must be one column's name, not {by!r}.")
    selection = columns.select(state, None, None, None)
    selection = columns.with_labels(state, data, selection, holds_out=False)
    columns.require_groups(state, selection)
    selection = dataclasses.replace(selection, segment=None if by is None else str(by))
    return _source(state, "report", data, selection)


def calibrate(driver: Driver, data: Any) -> None:
    """Fit a calibration to the model's raw scores, and put it in the place of any earlier one."""
    state = driver.state
    with driver.lock:
        task = _classification(state, "calibrate")
        source = _source(state, "calibrate", data, columns.select(state, None, None, None))
        calibration = driver.run_on_rows(source, Calibrate)
        state.use_task(dataclasses.replace(task, calibration=calibration))
    if task.threshold is not None:
        logger.info("The threshold of %g now applies to the new probabilities.", task.threshold)


def set_threshold(driver: Driver, threshold: float | None) -> None:
    """Set the probability from which a row gets the second class. None removes it."""
    state = driver.state
    with driver.lock:
        task = state.recipe.task
        if threshold is None and (task is None or task.threshold is None):
            return
        state.use_task(_classification(state, "threshold").with_threshold(threshold))


def _classification(state: State, call: str) -> Task:
    task = state.recipe.task
    if task is None or not task.classifies:
        raise ValueError(
            f'{call} works on probabilities, so it needs an estimator with task="classification".'
        )
    state.require_fitted(call)
    return task


def _source(state: State, call: str, data: Any, selection: Selection) -> Source:
    if data is None or callable(data):
        raise TypeError(
            f"{call} needs rows with columns, such as a DataFrame or shards, and not {data!r:.60}."
        )
    return source_for(data, selection, state.recipe, state.settings, labelled=True)
