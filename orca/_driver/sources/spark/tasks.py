"""The code that runs in Spark's tasks.

It imports neither torch nor Ray, unless a task has to run the model itself.
"""

import collections
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orca._arrow import batches, predictions, shards
from orca._arrow.selection import Selection
from orca._arrow.table_stats import TableStats
from orca._arrow.transport import routes
from orca._arrow.transport.routes import Route, UnreachableError
from orca._runtime.cluster.spark_jobs import task_origin
from orca._runtime.log import logger
from orca._runtime.placement import Placement
from orca.errors import DataError

if TYPE_CHECKING:
    from pyspark import Accumulator, Broadcast
    from pyspark.sql import SparkSession

    from orca._arrow.transport.output_files import Output, OutputFile
    from orca._model.replica import Replica
    from orca._serving.predictor import Predictor

Batches = Iterable[pa.RecordBatch]
RECEIPT = "partition long, attempt long, rows long"
_MODELS_KEPT = 2
# The models that this Python worker has loaded, by their keys.
_models: collections.OrderedDict[str, "Replica"] = collections.OrderedDict()


def renamed(names: list[str], rows: Batches) -> Iterator[pa.RecordBatch]:
    """Give batches their real column names, in place of the positional ones that Spark saw."""
    return (pa.RecordBatch.from_arrays(batch.columns, names) for batch in rows)


def shards_to_batches(
    decode: Callable[[Batches], Iterable[Any]], selection: Selection, rows: Batches
) -> Batches:
    """Convert a partition of shards to batches of the selected columns, for the workers."""
    return (shards.to_batch(shard, selection, labelled=True) for shard in decode(rows))


def shards_to_whole_batches(
    decode: Callable[[Batches], Iterable[Any]], columns: list[str] | None, rows: Batches
) -> Batches:
    """Convert a partition of shards to batches for a cache worker."""
    return (shards.to_whole_batch(shard, columns) for shard in decode(rows))


def feed(route: Route, convert: Callable[[Batches], Batches], rows: Batches) -> Batches:
    """Divide a partition's rows among the workers, and yield a receipt.

    The receipt names the task attempt, so that the driver learns which attempt succeeded.
    """
    return _send(route, routes.ranks_for(task_origin()[0], route.workers), convert, rows)


def feed_merged(route: Route, convert: Callable[[Batches], Batches], rows: Batches) -> Batches:
    """Send merged partitions to the workers, each as its own task would have.

    The last column identifies each row's original partition.
    """
    for partition, pieces in itertools.groupby(_by_partition(rows), lambda each: each[0]):
        ranks = routes.ranks_for(partition, route.workers)
        yield from _send(route, ranks, convert, (each for _, each in pieces), partition)


def _by_partition(rows: Batches) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in rows:
        *own, last = batch.columns
        partitions = last.to_numpy()
        starts = np.flatnonzero(np.diff(partitions, prepend=-1))
        whole = pa.RecordBatch.from_arrays(own, batch.schema.names[:-1])
        for start, end in itertools.pairwise([*starts, len(batch)]):
            yield int(partitions[start]), whole[start:end]


def feed_one(route: Route, convert: Callable[[Batches], Batches], rows: Batches) -> Batches:
    """Send a whole partition to one cache worker."""
    return _send(route, [task_origin()[0] % route.workers], convert, rows)


def _send(
    route: Route,
    ranks: list[int],
    convert: Callable[[Batches], Batches],
    rows: Batches,
    partition: int | None = None,
) -> Batches:
    origin = task_origin() if partition is None else (partition, task_origin()[1])
    sent = routes.send(route, ranks, origin, convert(rows))
    yield pa.RecordBatch.from_pylist([{"partition": origin[0], "attempt": origin[1], "rows": sent}])


def warm_up(rows: Batches) -> Batches:
    """Import the modules that ``feed`` needs, so that later tasks start faster."""
    import orca._arrow.transport.flight  # noqa: F401

    return rows


def check_route(route: Route, rows: Batches) -> Batches:
    """Raise if a worker is unreachable. The first task checks all, and the others their own."""
    partition = task_origin()[0]
    for rank in routes.ranks_for(partition, route.workers) if partition else range(route.workers):
        route.check(rank)
    return rows


def counter(session: "SparkSession") -> "Accumulator[int]":
    """Return a Spark accumulator that starts at 0."""
    return session.sparkContext.accumulator(0)


def first_usable(
    names: list[str], table_stats: TableStats, count: int, rows: Batches
) -> Iterator[pa.RecordBatch]:
    """Yield the first rows that ``handle_invalid`` keeps, serialised in a single cell."""
    for batch in renamed(names, rows):
        kept, _ = table_stats.admit(batch)
        table_stats.check(complete=False)
        if kept.num_rows:
            yield pa.RecordBatch.from_pydict(
                {"sample": [batches.to_bytes(kept[:count]).to_pybytes()]}
            )
            return


@dataclass(frozen=True)
class Shipment:
    """A pickled Servable for Spark's tasks, held inline, in a broadcast or in a file."""

    key: str
    inline: bytes = b""
    broadcast: "Broadcast[bytes] | None" = None
    file: str | None = None

    def _content(self) -> bytes:
        if self.file is not None:
            from pyspark import SparkFiles

            with open(SparkFiles.get(self.file), "rb") as file:
                return file.read()
        return bytes(self.broadcast.value) if self.broadcast else self.inline

    def build(self) -> "Replica":
        """Return a new copy of the model."""
        from pyspark import TaskContext

        model = pickle.loads(self._content())
        model.recipe.initialise(Placement())
        context = TaskContext.get()
        gpus = context.resources().get("gpu") if context else None
        return model.build(int(gpus.addresses[0]) if gpus else None)

    def replica(self) -> "Replica":
        """Return the model, which each Python worker builds once."""
        if self.key not in _models:
            _models[self.key] = self.build()
            while len(_models) > _MODELS_KEPT:
                _models.popitem(last=False)
        _models.move_to_end(self.key)
        return _models[self.key]


@dataclass
class Scorer:
    """Predicts batches in a Spark task.

    It sends them to a worker while ``route`` is reachable. Otherwise it runs the model itself, with
    the weights that the call had.
    """

    selection: Selection
    batch_size: int
    model: Shipment
    route: Route | None = None
    # The call's plan, if it has callbacks: pickled, or else the reason why that failed.
    plan: bytes | str | None = None
    # Counts the tasks that could not reach their worker.
    alone: "Accumulator[int] | None" = None
    _predictor: "Predictor | None" = None

    def __call__(self, batch: pa.RecordBatch) -> pa.Array:
        """Return one prediction for each row."""
        return predictions.join([self._score(p) for p in batches.split(batch, self.batch_size)])

    def _score(self, batch: pa.RecordBatch) -> pa.Array:
        if self.route is not None:
            try:
                return self.route.ask(task_origin()[0] % self.route.workers, batch).column(0)
            except UnreachableError as error:  # As when Spark recomputes a partition later.
                logger.warning("This task predicts by itself. %s", error)
                self.route = None
                if self.alone is not None:
                    self.alone.add(1)
        self._predictor = self._predictor or self._own_predictor()
        return self._predictor.predict(batch)

    def _own_predictor(self) -> "Predictor":
        from orca._serving.predictor import Predictor

        if self.plan is None:
            return Predictor(self.model.replica(), self.selection, self.batch_size)
        if isinstance(self.plan, str):
            raise DataError(
                f"Spark has lost some predictions, and cannot compute them again: {self.plan} "
                "Call predict once more."
            )
        from orca._training.prediction import Prediction

        # The callbacks may change the output, and the model too, so this one is not shared.
        given = self.selection, self.batch_size, pickle.loads(self.plan)
        return Prediction(self.model.build(), *given, lambda event: None).begin()


@dataclass
class ColumnScorer:
    """Applies a scorer to a DataFrame's feature columns, and casts to the declared type."""

    scorer: Callable[[pa.RecordBatch], pa.Array]
    names: list[str]
    kind: pa.DataType

    def __call__(self, columns: Iterable[pa.Array]) -> pa.Array:
        """Return the prediction column."""
        column = self.scorer(pa.RecordBatch.from_arrays(list(columns), self.names))
        try:
            return predictions.cast(column, self.kind)
        except pa.ArrowException as error:
            raise DataError(
                f"The model's output is of type {column.type}, which does not fit the column's "
                f"type {self.kind} ({error}). Pass output_type to transform."
            ) from None

    def append(self, rows: Batches) -> Iterator[pa.RecordBatch]:
        """Replace the features, which are the last columns, by the prediction."""
        for batch in rows:
            kept = batch.num_columns - len(self.names)
            columns = [*batch.columns[:kept], self(batch.columns[kept:])]
            yield pa.RecordBatch.from_arrays(columns, [f"c{i}" for i in range(kept + 1)])


def score_shard(shard: Any, scorer: Scorer) -> Any:
    """Return a shard with its predictions."""
    batch = shards.to_batch(shard, scorer.selection, labelled=False)
    return predictions.attach(shard, scorer(batch))


def with_receipt(write: Callable[[Batches], list["OutputFile"]], rows: Batches) -> Batches:
    """Write a partition, and return a receipt that lists its files.

    Spark returns the receipt of only one attempt of each task.
    """
    receipt = {"partition": task_origin()[0], "parts": pickle.dumps(write(rows))}
    return iter([pa.RecordBatch.from_pylist([receipt])])


def write_rows(
    output: "Output", score: ColumnScorer, names: list[str], note: dict[bytes, str], rows: Batches
) -> list["OutputFile"]:
    """Write the first columns under ``names``, with predictions from the remaining ones."""
    scored = (
        output.joined(dict(zip(names, b.columns, strict=False)), score(b.columns[len(names) :]))
        for b in rows
    )
    return output.write(batch.replace_schema_metadata(note) for batch in scored)


def write_shards(
    output: "Output", decode: Callable[[Batches], Iterable[Any]], scorer: Scorer, rows: Batches
) -> list["OutputFile"]:
    """Write a partition of shards with their predictions."""
    from orca.data import _written

    def column(shard: Any) -> pa.Array:
        return scorer(shards.to_batch(shard, scorer.selection, labelled=False))

    return _written.write(output, ((shard, column(shard)) for shard in decode(rows)))


def read_files(locations: list[str], schema: pa.Schema, places: Batches) -> Batches:
    """Yield the rows of the files whose indices are in ``places``, with positional names."""
    from orca._arrow.transport import output_files

    names = [f"c{index}" for index in range(len(schema))]
    for place in (each for batch in places for each in batch.column(0).to_pylist()):
        yield from renamed(
            names, output_files.read(locations[place]).cast(schema).to_batches(10_000)
        )
