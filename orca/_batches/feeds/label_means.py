"""Averages the labels of the rows before a cut. That is all that a constant guess learns."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, nested
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.table_stats import POLICIES, policy_for
from orca._batches.binding import Rules
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.timeline import Window
from orca._batches.schema import Column, Side
from orca._parallel.collective import Collective


@dataclass(frozen=True)
class LabelMeans:
    """The number of rows, and the weighted mean of their labels."""

    rows: int
    # The share of each class up to the last that occurs, or else the mean of each of a row's
    # numbers. None if the labels are neither.
    means: np.ndarray | None
    are_shares: bool


def of_window(
    dataset: Dataset,
    window: Window,
    preparation: Preparation,
    labels: Side | None,
    rules: Rules,
    group: Collective,
) -> LabelMeans:
    """Average the rows that a ``fit`` on a window would not skip. All ranks call this together."""
    columns, are_classes = _label_columns(labels, rules)
    weight = preparation.selection.weight
    rows = 0
    sums = np.zeros(0)
    totals = np.zeros(0)
    for batch, taken in _used_rows(dataset, window, preparation):
        rows += int(taken.sum())
        if not columns:
            continue
        weights = np.ones(int(taken.sum()))
        if weight is not None:
            weights = np.nan_to_num(_numbers(batch, taken, weight, (), rules)[:, 0])
        if are_classes:
            ids, known = _class_ids(batch, taken, columns[0], rules)
            sums = _added([sums, np.bincount(ids, weights[known])])
        else:
            each = [_numbers(batch, taken, c.name, c.shape or (), rules) for c in columns]
            numbers = np.hstack(each)
            # No matrix product: NumPy would start threads on the other workers' cores.
            counted = weights[:, None] * ~np.isnan(numbers)
            sums = _added([sums, (counted * np.nan_to_num(numbers)).sum(0)])
            totals = _added([totals, counted.sum(0)])
    rows = group.combine(rows, sum)
    sums = group.combine(sums, _added)
    totals = group.combine(totals, _added)
    if not columns:
        return LabelMeans(rows, None, are_classes)
    return LabelMeans(rows, sums / (sums.sum() if are_classes else totals), are_classes)


def _label_columns(labels: Side | None, rules: Rules) -> tuple[list[Column], bool]:
    """Return the columns that the loss gets as they are, if any, and whether they are classes."""
    if labels is None or labels.basis is None or labels.basis.preprocessed or labels.basis.keywords:
        return [], False
    fields = nested.leaves(labels.tree)
    columns = [column for field in fields for column in field.columns]
    are_whole = all(field.dtype == "int64" for field in fields)
    classifies = rules.task is not None and rules.task.classifies
    if not (classifies or (rules.label_kind == "index" and are_whole)):
        return columns, False
    is_one_class_a_row = len(columns) == 1 and columns[0].shape in ((), (1,))
    return columns if is_one_class_a_row else [], True


def _used_rows(
    dataset: Dataset, window: Window, preparation: Preparation
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield batches, each with a mask of its rows that are in the window and not skipped."""
    table_stats = preparation.table_stats()
    for batch in filter(len, dataset.read()):
        taken = window.takes(batch)
        if taken.any() and (kept := table_stats.screen(batch)[1]) is not None:
            taken &= kept
        if taken.any():
            yield preparation.filled(batch), taken


def _numbers(
    batch: pa.RecordBatch, taken: np.ndarray, name: str, shape: arrays.Shape, rules: Rules
) -> np.ndarray:
    """Return a column's values in some rows as a matrix, with its fill value for nulls."""
    column = batch.column(name).filter(pa.array(taken))
    numbers = arrays.to_dense(column, shape).astype(np.float64).reshape(len(column), -1)
    fill = policy_for(rules.handle_invalid, name)
    return numbers if fill in POLICIES else np.where(np.isnan(numbers), fill, numbers)


def _class_ids(
    batch: pa.RecordBatch, taken: np.ndarray, column: Column, rules: Rules
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class of each taken row that has a known one, and which rows those are."""
    task = rules.task
    if task is None or not task.classifies:
        ids = _numbers(batch, taken, column.name, column.shape or (), rules)[:, 0]
        known = (ids >= 0) & (ids != rules.ignored_class)
        return ids[known].astype(np.int64), known
    labels = batch.column(column.name).filter(pa.array(taken))
    known = ~task.are_new(column.name, labels)
    if not known.any():
        return np.zeros(0, np.int64), known
    return task.indices(column.name, labels.filter(pa.array(known))).to_numpy(), known


def _added(parts: list[np.ndarray]) -> np.ndarray:
    """Add arrays of any lengths, as if the shorter ones ended in zeros."""
    total = np.zeros(max(map(len, parts)))
    for part in parts:
        total[: len(part)] += part
    return total
