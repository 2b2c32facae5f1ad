"""The driver's side of ``predict``: sends each kind of data to the workers, and gets results."""

import contextlib
import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pyarrow as pa

from orca._arrow import batches, predictions
from orca._arrow.selection import Selection
from orca._arrow.transport.output_files import Output, OutputFile
from orca._driver.output import OutputFolder, output_for
from orca._driver.sources.sources import (
    CreatorSource,
    HeldSource,
    Source,
    Splits,
    TableSource,
)
from orca._driver.state import State
from orca._runtime import files
from orca._runtime.cluster import shipping, spark_session, unpicklable
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.log import warn
from orca._training.protocol import Event, RunPlan, Written
from orca._workers.backends.group import Group
from orca._workers.jobs import calls
from orca._workers.jobs.calls import Predict, PredictCreated, Probe, Timings
from orca.data import _written
from orca.data._local import LocalXShards, of_files
from orca.data._xshards import XShards
from orca.errors import ClusterError

if TYPE_CHECKING:
    from orca._driver.sources.spark.delivery import SparkSource
    from orca._driver.sources.spark.tasks import Scorer

T = TypeVar("T")


def predict(
    data: Source, group: Group, state: State, plan: RunPlan, size: int
) -> tuple[XShards, list[Timings]]:
    """Return the data with its predictions, and each rank's timings."""
    if isinstance(data, CreatorSource):
        shards, timings = _of_batches(data, group, plan, size)
        return LocalXShards(shards), timings
    if isinstance(data, TableSource):  # The driver will hold every column of the result anyway.
        data = data.held(labelled=False)
    if isinstance(data, HeldSource):
        columns, timings = _of_shards(data, group, plan, size)
        like = next((c.drop_null() for c in columns if c.null_count < len(c)), None)
        pairs = zip(data.data, columns, strict=True)
        return LocalXShards([predictions.attach(*pair, like) for pair in pairs]), timings
    with _Tasks.of(data, group, state, plan, size) as tasks:
        result = tasks.data.scored(group, tasks.scorer, tasks.probe)
        try:
            timings = tasks.serve(result.compute, lambda _: tasks.data.count(result))[1]
            return _indexed_like(data, result), timings
        except BaseException:
            result.uncache()
            raise


def instead_of_a_cache(data: Source) -> Output | None:
    """Return a temporary Output for the predictions if Spark cannot cache, or else None.

    Its folder is under ``staging_dir``, and is removed when the context stops.
    """
    if data.session is None or spark_session.can_cache(data.session):
        return None
    staging = RUNTIME.options.staging_dir
    if staging is None:
        raise ClusterError(
            "This Spark refuses to cache, as serverless compute does, so predict has nowhere to "
            "keep its result. Pass output_dir, give init_orca_context a staging_dir, or use "
            "transform."
        )
    folder = files.join(staging, f"orca-predictions-{uuid.uuid4().hex}")
    RUNTIME.on_stop(lambda: files.remove_folder(folder))
    return output_for(folder, None, data.recipe.classifies)


def write(
    data: Source, group: Group, state: State, plan: RunPlan, size: int, folder: OutputFolder
) -> tuple[XShards, list[Timings]]:
    """Write the data with its predictions. Return shards that read them, and the timings."""
    output = folder.output
    schema = None
    read = of_files
    splits = data.splits(group, output.keep) if isinstance(data, TableSource) else None
    if splits is not None:
        timings = _of_splits(splits, data.selection, group, plan, size, folder)
    elif isinstance(data, CreatorSource):
        shards, timings = _of_batches(data, group, plan, size)
        scored = [(each, predictions.to_column(each.pop(predictions.KEY))) for each in shards]
        folder.done = {0: _written.write(output, scored)}
    elif isinstance(data, HeldSource | TableSource):
        held = data.held(labelled=False) if isinstance(data, TableSource) else data
        columns, timings = _of_shards(held, group, plan, size)
        folder.done = {0: _written.write(output, zip(held.data, columns, strict=True))}
    else:
        with _Tasks.of(data, group, state, plan, size) as tasks:
            job = tasks.data.written(group, tasks.scorer, tasks.probe, output)
            folder.done, timings = tasks.serve(job.run, _rows_in)
        schema = job.schema
        read = job.read  # type: ignore[assignment]
    if isinstance(data, TableSource) and data.schema is not None and not any(folder.done.values()):
        kind = group.run(Probe(data.selection))[0] or pa.float32()
        empty = pa.RecordBatch.from_pylist([], data.schema)
        schema = output.beside(empty, pa.nulls(0, kind)).schema
    written = [
        _written.File(location, part.form, len(output.added), part.index)
        for location, part in folder.publish(schema)
    ]
    return _indexed_like(data, read(written)), timings


def _indexed_like(data: Source, result: XShards) -> XShards:
    if isinstance(data.data, XShards):
        return result._with_index_of(data.data)  # noqa: SLF001
    return result


def _rows_in(done: dict[int, list[OutputFile]]) -> int:
    return sum(part.rows for parts in done.values() for part in parts)


def _of_splits(
    readable: Splits,
    selection: Selection,
    group: Group,
    plan: RunPlan,
    size: int,
    folder: OutputFolder,
) -> list[Timings]:
    """Have the workers predict and write the splits that no earlier attempt has finished."""
    splits, read = readable
    left = [(place, split) for place, split in enumerate(splits) if place not in folder.done]
    rank_arguments = [dict(left[rank :: group.size]) for rank in range(group.size)]
    on_other_event = group.on_event

    def on_event(event: Event) -> None:
        if isinstance(event, Written):
            folder.done[event.place] = event.parts
        else:
            on_other_event(event)

    group.on_event = on_event
    score = functools.partial(calls.write_splits, read, folder.output)
    answers = group.run(Predict(plan, selection, size, score), rank_arguments)
    return [answer.timings for answer in answers]


def _of_batches(
    data: CreatorSource, group: Group, plan: RunPlan, size: int
) -> tuple[list[dict[str, Any]], list[Timings]]:
    """Predict a data creator's batches, and return one shard per batch, and the timings.

    The shards are in the loader's order if the ranks took its batches in turn, and otherwise rank
    after rank.
    """
    answers = group.run(PredictCreated(plan, data.selection, size, data.deliver(group)))
    by_rank = [answer.values.shards for answer in answers]
    in_turn = answers[0].values.in_turn
    rounds = itertools.zip_longest(*by_rank) if in_turn else by_rank
    ordered = itertools.chain.from_iterable(rounds)
    return list(filter(None, ordered)), [answer.timings for answer in answers]


def _of_shards(
    data: HeldSource, group: Group, plan: RunPlan, size: int
) -> tuple[list[pa.Array], list[Timings]]:
    """Predict shards that the driver holds, and return a column for each, and the timings.

    Each worker gets a contiguous range of whole batches.
    """
    table_stats = data.recipe.preparation(data.selection, data.settings).table_stats()
    for batch in data.batches:  # Only the driver sees all rows, so it counts the nulls.
        table_stats.admit(batch)
    table_stats.check_nulls()
    total = sum(batch.num_rows for batch in data.batches)
    share = math.ceil(total / (group.size * size)) * size
    rank_arguments: list[list[pa.Buffer]] = [[] for _ in range(group.size)]
    owners = []
    assigned = 0
    for index, batch in enumerate(data.batches):
        for start in range(0, batch.num_rows, share or 1):
            for rows in batches.split(batch[start : start + share], size):
                rank = min(assigned // share, group.size - 1)
                rank_arguments[rank].append(batches.to_bytes(rows))
                owners.append(index)
                assigned += rows.num_rows
    answers = group.run(Predict(plan, data.selection, size, calls.predict_batches), rank_arguments)
    columns: list[list[pa.Array]] = [[] for _ in data.batches]
    for owner, column in zip(owners, (c for each in answers for c in each.values), strict=True):
        columns[owner].append(column)
    return list(map(predictions.join, columns)), [answer.timings for answer in answers]


def _for_tasks(plan: RunPlan) -> bytes | str | None:
    """Return the pickled plan, the reason why it cannot be pickled, or None without callbacks."""
    if not plan.callbacks:
        return None
    try:
        unpicklable.require_picklable({"callbacks": plan.callbacks})
    except TypeError as error:  # A worker in this process needs no pickle.
        return str(error)
    return shipping.dumps(plan)


@dataclass(frozen=True)
class _Tasks:
    """A prediction in which Spark's tasks stream each partition through a worker and back."""

    data: "SparkSource"
    group: Group
    plan: RunPlan
    scorer: "Scorer"

    @classmethod
    @contextlib.contextmanager
    def of(cls, data: Any, group: Group, state: State, plan: RunPlan, size: int) -> Iterator[Self]:
        from orca._driver.sources.spark import scoring, tasks

        model = scoring.ship(data.session, state.servable())
        with data.route(group) as route:
            alone = None if spark_session.is_connect(data.session) else tasks.counter(data.session)
            scorer = tasks.Scorer(data.selection, size, model, route, _for_tasks(plan), alone)
            yield cls(data, group, plan, scorer)

    def probe(self, sample: pa.RecordBatch | None) -> pa.DataType | None:
        """Have a worker predict a sample, and return the type of the predictions."""
        return self.group.run(Probe(self.data.selection), self.group.for_first(sample))[0]

    def serve(self, action: Callable[[], T], count: Callable[[T], int]) -> tuple[T, list[Timings]]:
        """Run a Spark action while the workers answer its tasks. Return its result and timings.

        ``count`` returns the number of rows in the action's result.
        """
        with self.data.job(action) as future:
            job = Predict(self.plan, self.data.selection, self.scorer.batch_size, calls.serve)
            answers = self.group.run(job, until=future)
            result = future.result()
        if self.scorer.alone is not None:
            fell_back = self.scorer.alone.value > 0
        else:  # Spark Connect has no accumulators.
            fell_back = sum(answer.values for answer in answers) < count(result)
        if fell_back:
            warn(
                "Some of Spark's tasks lost their worker, and predicted alone on the executor. "
                "orca.check_cluster() shows who can reach whom."
            )
        return result, [answer.timings for answer in answers]
