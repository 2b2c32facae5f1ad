"""``predict`` on the driver: getting each kind of rows to a worker, and the answers back."""

import itertools
from typing import TYPE_CHECKING

import pyarrow as pa

from orca._backends.group import Group
from orca._cluster import culprits, shipping
from orca._columnar import batches, predictions
from orca._driver.state import State
from orca._jobs.calls import PredictBatches, PredictCreated, Probe, Serve, Timings
from orca._protocol import RunPlan
from orca._sources.sources import CreatorSource, HeldSource, Source, TableSource
from orca.data._local import LocalXShards
from orca.data._xshards import XShards

if TYPE_CHECKING:
    from orca._sources.spark.delivery import SparkSource


def predict(
    data: Source, group: Group, state: State, plan: RunPlan, size: int
) -> tuple[XShards, list[Timings]]:
    """Return the data with its predictions, and each rank's timings."""
    if isinstance(data, CreatorSource):
        return _of_batches(data, group, plan, size)
    if isinstance(data, TableSource):  # The driver is to hold every column of the result anyway.
        data = data.held(labelled=False)
    if isinstance(data, HeldSource):
        return _of_shards(data, group, plan, size)
    return _in_tasks(data, group, state, plan, size)  # type: ignore[arg-type]


def _of_batches(
    data: CreatorSource, group: Group, plan: RunPlan, size: int
) -> tuple[XShards, list[Timings]]:
    """Return a shard a batch, in the loader's order, or else rank after rank."""
    answers = group.run(PredictCreated(plan, data.selection, size, data.deliver(group)))
    by_rank = [answer.values.shards for answer in answers]
    in_turn = answers[0].values.in_turn
    ordered = itertools.chain(*(itertools.zip_longest(*by_rank) if in_turn else by_rank))
    return LocalXShards(list(filter(None, ordered))), [answer.timings for answer in answers]


def _of_shards(
    data: HeldSource, group: Group, plan: RunPlan, size: int
) -> tuple[XShards, list[Timings]]:
    """Give each worker a run of whole batches, and put the answers back in order."""
    survey = data.recipe.preparation(data.selection, data.settings).survey()
    for batch in data.batches:  # Only here are all rows at hand, to be counted.
        survey.admit(batch)
    survey.check_nulls()
    share = -(-sum(batch.num_rows for batch in data.batches) // (group.size * size)) * size
    hands: list[list[pa.Buffer]] = [[] for _ in range(group.size)]
    owners, dealt = [], 0
    for index, batch in enumerate(data.batches):
        for start in range(0, batch.num_rows, share or 1):
            for piece in batches.split(batch[start : start + share], size):
                hands[min(dealt // share, group.size - 1)].append(batches.to_bytes(piece))
                owners.append(index)
                dealt += piece.num_rows
    answers = group.run(PredictBatches(plan, data.selection, size), hands)
    columns: list[list[pa.Array]] = [[] for _ in data.batches]
    for owner, column in zip(owners, (c for each in answers for c in each.values), strict=True):
        columns[owner].append(column)
    like = next((c.drop_null() for each in columns for c in each if c.null_count < len(c)), None)
    pairs = zip(data.data, map(predictions.join, columns), strict=True)
    shards = [predictions.attach(shard, column, like) for shard, column in pairs]
    return LocalXShards(shards), [answer.timings for answer in answers]


def _for_tasks(plan: RunPlan) -> bytes | str | None:
    if not plan.callbacks:
        return None
    try:
        culprits.require_picklable({"callbacks": plan.callbacks})
    except TypeError as error:  # A worker in this process needs no pickle.
        return str(error)
    return shipping.dumps(plan)


def _in_tasks(
    data: "SparkSource", group: Group, state: State, plan: RunPlan, size: int
) -> tuple[XShards, list[Timings]]:
    """Stream each partition through a worker and back, and cache the result."""
    from orca._sources.spark import scoring, tasks

    def probe(sample: pa.RecordBatch | None) -> pa.DataType | None:
        return group.run(Probe(data.selection), group.for_first(sample))[0]

    model = scoring.ship(data.session, state.bundle())
    with data.route(group) as route:
        scorer = tasks.Scorer(data.selection, size, model, route, _for_tasks(plan))
        result = data.scored(group, scorer, probe)
        try:
            with data.job(result.compute) as future:
                answers = group.run(Serve(plan, data.selection, size), until=future)
                future.result()
        except BaseException:
            result.uncache()
            raise
    return result, [answer.timings for answer in answers]
