"""Each kind of ``data`` argument, and how it gets to the workers. Spark's are in spark_sources."""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orca._backends.group import Group
from orca._cluster import shipping, spark_jobs
from orca._columnar import batches, predictions, shards
from orca._columnar.selection import Selection, arrow_fields, resolve, select
from orca._driver.supervisor import Supervisor
from orca._protocol import Intake, RunPlan
from orca.data._local import LocalXShards
from orca.data._spark import SparkXShards
from orca.data._xshards import XShards
from orca.errors import DataError

Timings = list[dict[str, float]]


@dataclass
class Source:
    """One call's data, checked as far as the driver can."""

    data: Any
    selection: Selection
    supervisor: Supervisor
    # The SparkSession that it lives in, and whether the config's DataLoader keys apply.
    session = None
    is_shards = False

    def warm_up(self) -> None:
        """Do what is best done before, or while, the workers start."""

    def deliver(self, group: Group, intake: Intake) -> None:
        """Give every worker its rows."""
        raise NotImplementedError

    def predict(self, group: Group, intake: Intake, plan: RunPlan) -> tuple[XShards, Timings]:
        """Return the data with its predictions."""
        raise NotImplementedError


def source_for(data: Any, selection: Selection, supervisor: Supervisor, labelled: bool) -> Source:
    """Return the source for a ``data`` argument."""
    if spark_jobs.is_dataframe(data) or isinstance(data, SparkXShards):
        from orca._sources.spark import delivery as spark_sources

        if isinstance(data, XShards):
            return spark_sources.ShardSource(data, selection, supervisor)
        return spark_sources.FrameSource(data, _needing_features(selection), supervisor)
    if isinstance(data, XShards):
        return HeldSource(data.collect(), selection, supervisor, labelled)
    if isinstance(data, Mapping) or shards.is_frame(data):
        return HeldSource([data], selection, supervisor, labelled)
    if isinstance(data, pa.Table):
        return HeldSource(data.to_batches(), selection, supervisor, labelled)
    if isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())):
        return FileSource(data, _needing_features(selection), supervisor)
    if isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        return RaySource(data, _needing_features(selection), supervisor)
    if data is None or (callable(data) and not isinstance(data, type)):
        return CreatorSource(data, selection, supervisor)
    wrap = " Wrap it: lambda config, batch_size: data." * ("torch" in str(type(data).__mro__))
    raise TypeError(
        "data must be a Spark DataFrame, XShards, a pandas frame, a dict of arrays, a pyarrow or "
        f"Ray Dataset, or a function that returns a DataLoader, not a {type(data).__name__}.{wrap}"
    )


def _needing_features(selection: Selection) -> Selection:
    if selection.features is None:
        raise DataError(
            "This data has named columns, so say which the model takes: pass feature_cols=[...], "
            "and label_cols=[...] for the labels."
        )
    return selection


def _read_bytes(pieces: list[Any]) -> Iterator[pa.RecordBatch]:
    return map(batches.from_bytes, pieces)


class HeldSource(Source):
    """Shards that the driver holds."""

    is_shards = True

    def __init__(self, data: Any, selection: Selection, supervisor: Supervisor, labelled: bool):
        super().__init__(data, selection, supervisor)
        self._batches = [shards.to_batch(each, selection, labelled=labelled) for each in data]

    def deliver(self, group: Group, intake: Intake) -> None:
        """Deal the rows out, so that without shuffling the steps are those of one process."""
        hands: list[list[Any]] = [[] for _ in range(group.size)]
        dealt = 0
        for batch in batches.even_out(self._batches):
            for hand, piece in zip(hands, batches.deal(batch, group.size, dealt), strict=True):
                hand.append(batches.to_bytes(piece))
            dealt += batch.num_rows
        group.call("load_pieces", hands, intake=intake, read=_read_bytes)

    def predict(self, group: Group, intake: Intake, plan: RunPlan) -> tuple[XShards, Timings]:
        """Give each worker a run of whole batches, and put the answers back in order."""
        size = intake.batch_size
        share = -(-sum(batch.num_rows for batch in self._batches) // (group.size * size)) * size
        hands: list[list[Any]] = [[] for _ in range(group.size)]
        owners, dealt = [], 0
        for index, batch in enumerate(self._batches):
            for start in range(0, batch.num_rows, share or 1):
                for piece in batches.split(batch[start : start + share], size):
                    hands[min(dealt // share, group.size - 1)].append(batches.to_bytes(piece))
                    owners.append(index)
                    dealt += piece.num_rows
        answers, timings = zip(*group.call("predict", hands, intake=intake, plan=plan), strict=True)
        columns: list[list[pa.Array]] = [[] for _ in self._batches]
        for owner, column in zip(owners, itertools.chain(*answers), strict=True):
            columns[owner].append(column)
        joined = map(predictions.join, columns)
        return LocalXShards(list(map(predictions.attach, self.data, joined))), list(timings)


class _TableSource(Source):
    """Arrow data in pieces that the workers fetch themselves."""

    def _tables(self) -> Iterator[pa.Table]:
        raise NotImplementedError

    def _held(self, labelled: bool) -> HeldSource:
        whole = [batch for table in self._tables() for batch in table.combine_chunks().to_batches()]
        return HeldSource(whole, self.selection, self.supervisor, labelled)

    def predict(self, group: Group, intake: Intake, plan: RunPlan) -> tuple[XShards, Timings]:
        """Predict through the driver, which is to hold every column of the result anyway."""
        return self._held(False).predict(group, intake, plan)


def _read_fragments(schema: pa.Schema, names: list[str], pieces: list[Any]) -> Iterator[Any]:
    import pyarrow.dataset

    fields = arrow_fields(schema)
    tops = sorted({resolve(name, fields, arrow_fields)[0] for name in names})
    columns = {fields[top][0]: pyarrow.dataset.field(fields[top][0]) for top in tops}
    for fragment in pieces:
        options = {"batch_size": 16_384, "batch_readahead": 1, "use_threads": False}
        for batch in fragment.to_batches(schema=schema, columns=columns, **options):
            yield select(batch, names)


class FileSource(_TableSource):
    """A ``pyarrow.dataset.Dataset``."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for name in self.selection.names:
            resolve(name, arrow_fields(self.data.schema), arrow_fields)

    def _tables(self) -> Iterator[pa.Table]:
        return (pa.Table.from_batches([batch]) for batch in self.data.to_batches())

    def deliver(self, group: Group, intake: Intake) -> None:
        """Share out the files, or their row groups if the files are few."""
        try:
            fragments = list(self.data.get_fragments()) if hasattr(self.data, "files") else None
        except ValueError:  # It is filtered, and its files alone would lose the filter.
            fragments = None
        if fragments is None:
            self._held(True).deliver(group, intake)
            return
        if len(fragments) < 4 * group.size:
            split = (
                getattr(each, "split_by_row_group", lambda e=each: [e])() for each in fragments
            )
            fragments = list(itertools.chain(*split))
        hands = [fragments[rank :: group.size] for rank in range(group.size)]
        read = functools.partial(_read_fragments, self.data.schema, self.selection.names)
        group.call("load_pieces", hands, intake=intake, read=read)


def _read_blocks(names: list[str], references: list[Any]) -> Iterator[pa.RecordBatch]:
    import ray

    for reference in references:
        for batch in ray.get(reference).to_batches():
            if batch.num_rows:
                yield select(batch, names)


class RaySource(_TableSource):
    """A Ray Dataset."""

    def warm_up(self) -> None:
        """Compute the blocks first: Ray Data's tasks need CPUs that workers would hold."""
        import ray

        from orca._backends.ray.pool import Pool
        from orca._cluster.runtime import RUNTIME

        pool = Pool.of(RUNTIME.ray())
        if ray.available_resources().get("CPU", 0) < 1:
            pool.release_idle()
        self._blocks = self.data.materialize().to_arrow_refs()

    def _tables(self) -> Iterator[pa.Table]:
        import ray

        return map(ray.get, self._blocks)

    def deliver(self, group: Group, intake: Intake) -> None:
        """Share out the blocks."""
        hands = [self._blocks[rank :: group.size] for rank in range(group.size)]
        read = functools.partial(_read_blocks, self.selection.names)
        group.call("load_pieces", hands, intake=intake, read=read)


class CreatorSource(Source):
    """A data creator, or None for the data that the operator registered."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        recipe, settings, selection = (
            self.supervisor.recipe,
            self.supervisor.settings,
            self.selection,
        )
        given = {
            "feature_cols and label_cols": not selection.inherited
            and (selection.features or selection.labels),
            "weight_col": selection.weight,
            "preprocess": recipe.preprocess or recipe.preprocess_labels,
            "dtypes": settings.dtypes,
            "handle_invalid": settings.handle_invalid != "error",
        }
        if unused := [name for name, value in given.items() if value]:
            raise ValueError(
                f"{', '.join(unused)} would have no effect, as a data creator's batches have no "
                "columns. Leave that out, and do the work in the creator."
            )
        if not settings.in_process:
            shipping.require_picklable({"The data creator": self.data})

    def deliver(self, group: Group, intake: Intake) -> None:
        """Have every worker call the creator."""
        if self.data is not None:
            group.call("load_created", intake=intake, creator=self.data)
        elif not group.call("load_registered", intake=intake)[0]:
            raise ValueError(
                f"There is no {intake.role} data. Pass data, or call "
                f"register_data({intake.role}_loader=...) in the operator's setup."
            )

    def predict(self, group: Group, intake: Intake, plan: RunPlan) -> tuple[XShards, Timings]:
        """Return a shard a batch, in the loader's order, or else rank after rank."""
        self.deliver(group, intake)
        answers = group.call("predict", [None] * group.size, intake=intake, plan=plan)
        by_rank = [found for (_, found), _ in answers]
        in_turn = answers[0][0][0]
        ordered = itertools.chain(*(itertools.zip_longest(*by_rank) if in_turn else by_rank))
        return LocalXShards([s for s in ordered if s is not None]), [each for _, each in answers]
