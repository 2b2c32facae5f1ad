"""Measures how much the loss rises when a raw column is shuffled among the rows of a sample."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca._batches.feeds import identity
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective
from orca._report import sampling
from orca._report.scoring import Scorer
from orca._runtime.log import warnings_to
from orca.learn.metrics import MSE, SparseCategoricalCrossEntropy

_MOST_ROWS = 10_000
_FEWEST_ROWS = 100
# The sample is predicted once for each column, and shrinks to keep all that within these limits.
_MOST_PREDICTED_ROWS = 200_000
_MOST_PREDICTED_VALUES = 100_000_000
# The most values in the sample, and in the shuffled copies of it that are encoded together.
_MOST_VALUES = 1 << 22


def measure(
    dataset: Dataset, scorer: Scorer, collective: Collective
) -> tuple[dict[str, float], int]:
    """Return, on rank 0, each feature's increase of the loss, and the size of the sample."""
    names = scorer.feature_names
    used = list(dict.fromkeys([*names, *scorer.label_names]))

    def read() -> Iterator[pa.RecordBatch]:
        for batch in identity.in_large_batches(dataset):
            columns = identity.columns_of(batch, scorer.selection)
            notes = batch.schema.metadata
            yield pa.record_batch([columns[name] for name in used], used, metadata=notes)

    own_values = sum(_count_values(column) for batch in read() for column in batch.columns)
    all_values, all_rows = collective.sum_numbers([own_values, dataset.rows])
    width = max(all_values / all_rows, 1)
    predictions = min(_MOST_PREDICTED_ROWS, _MOST_PREDICTED_VALUES / width)
    affordable = int(min(_MOST_ROWS, predictions / len(names), _MOST_VALUES / width))
    rows = sampling.sample(read, max(affordable, _FEWEST_ROWS), collective)

    # Encoding has a fixed cost for each column, which several copies in one batch share.
    copies = max(int(_MOST_VALUES / width / rows.num_rows), 1)
    groups = [names[start : start + copies] for start in range(0, len(names), copies)]
    own_groups = groups[collective.rank :: collective.size]
    with warnings_to(lambda text: None):  # The pass over all rows has given any warning.
        own = _increases(rows, own_groups, scorer.unpacked())
    scorer.replica.finish_forwards()
    found = {name: each for rank in collective.gather(own) for name, each in rank.items()}
    return {name: found[name] for name in names if name in found}, rows.num_rows


def _count_values(column: pa.Array) -> int:
    """Return a measure of a column's size that does not depend on how it was cut or stored."""
    if arrays.is_list(column.type):
        return _count_values(column.flatten())
    if pa.types.is_struct(column.type):
        return sum(map(_count_values, column.flatten()))
    if values.family(column.type) in ("text", "bytes"):
        lengths = pc.binary_length(column.cast(pa.large_binary())).fill_null(0).to_numpy()
        return int((lengths // 8 + 1).sum())
    return len(column)


def _increases(rows: pa.RecordBatch, groups: list[list[str]], scorer: Scorer) -> dict[str, float]:
    if not groups:
        return {}
    features = scorer.features(rows)
    observed = torch.from_numpy(scorer.observed(rows))

    def loss_of(predicted: np.ndarray) -> float:
        metric = MSE() if scorer.task is None else SparseCategoricalCrossEntropy(from_logits=False)
        metric(torch.from_numpy(predicted), observed)
        return float(metric.compute())

    unshuffled = loss_of(scorer.score(features).predicted)
    increases = {}
    for names in groups:
        predicted = scorer.score(_shuffled_copies(features, names)).predicted
        for name, part in zip(names, np.split(predicted, len(names)), strict=True):
            increases[name] = loss_of(part) - unshuffled
    return increases


def _shuffled_copies(features: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Return a copy of the rows for each of these columns, in which that column is shuffled."""
    in_place = np.tile(np.arange(features.num_rows), (len(names), 1))
    copies = features.take(in_place.ravel())
    columns = dict(zip(copies.schema.names, copies.columns, strict=True))
    for copy, name in enumerate(names):
        indices = in_place.copy()
        # The sample is in a random order, so each row can take its neighbour's value.
        indices[copy] = np.roll(indices[copy], 1)
        columns[name] = features.column(name).take(indices.ravel())
    return pa.record_batch(list(columns.values()), schema=features.schema)
