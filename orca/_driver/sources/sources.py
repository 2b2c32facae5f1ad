"""The Source base class, and the sources for data that is not in Spark."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orca._arrow import batches, shards
from orca._arrow.selection import Selection, finder_for, select
from orca._batches.feeds.times import Time
from orca._driver.sources import restoring
from orca._model.settings import Recipe, Settings
from orca._workers.backends.group import Group
from orca._workers.backends.in_process import InProcess
from orca._workers.jobs.base import RankArgument
from orca._workers.jobs.rows import Created, FeedSpec, Read, Rows
from orca.data._table_formats import check_dataset

if TYPE_CHECKING:
    import pyarrow.dataset
    import ray
    from pyspark.sql import SparkSession

# The driver sends its own rows in rounds of this size, to avoid holding a second full copy.
_ROUND_BYTES = 32 << 20
# With fewer files than this for each worker, the workers share out their row groups instead.
SPLITS_PER_WORKER = 4
Reader = Callable[[Any], Iterable[pa.RecordBatch]]
Splits = tuple[list[Any], Reader]


class Source:
    """Wraps one call's data: checks it on the driver, and delivers it to the workers."""

    # The data's SparkSession, and whether the config's DataLoader keys apply.
    session: "SparkSession | None" = None
    is_shards = False
    # Whether the classes and the encoding were fitted on it already.
    is_encoder_fitted = False
    # Whether Spark reorders the values of an ML vector. Cached rows would lack that order.
    reorders = False
    # The time from which its rows begin, if they were held out by ``Latest``.
    cutoff: Time | None = None
    # The location and the version of each Delta table that its rows come from.
    data_versions: tuple[tuple[str, int], ...] = ()

    def __init__(self, data: Any, selection: Selection, recipe: Recipe, settings: Settings) -> None:
        self.data = data
        self.selection = selection
        self.recipe = recipe
        self.settings = settings
        # The user's code that is sent to the workers with the data, by name.
        self.code: dict[str, object] = {}
        self._check()

    def _check(self) -> None:
        """Raise for any problem with the data that shows without reading it."""

    def warm_up(self, cold: bool) -> None:
        """Do the work that is best done before or while the workers start.

        ``cold`` means that no worker is running yet.
        """

    def deliver(self, group: Group, share: float = 1.0) -> FeedSpec:
        """Give every worker its rows. They may use the fraction ``share`` of its memory budget."""
        raise NotImplementedError

    def _have_read(
        self,
        group: Group,
        share: float,
        read: Callable[[RankArgument], Iterable[pa.RecordBatch]],
        rank_arguments: list[RankArgument],
    ) -> Rows:
        """Have each rank call ``read`` on its own argument, and keep the rows."""
        number = next(group.numbers)
        group.run(Read(number, self.settings.worker_memory, share, read), rank_arguments)
        return Rows(number, self.selection)


def _read_bytes(pieces: list[pa.Buffer]) -> Iterator[pa.RecordBatch]:
    return map(batches.from_bytes, pieces)


class HeldSource(Source):
    """Shards that are in the driver's memory."""

    is_shards = True

    def converted(self, labelled: bool) -> "HeldSource":
        """Convert the shards to Arrow batches, with labels if ``labelled``, and return self."""
        if self.data and labelled:
            slots = shards.slots_of(self.data[0]) | self.selection.slots
            self.selection = dataclasses.replace(self.selection, slots=slots)
        self.batches = [shards.to_batch(s, self.selection, labelled=labelled) for s in self.data]
        return self

    def selected(self) -> Iterable[pa.RecordBatch]:
        """Return batches of the selected columns."""
        return self.batches

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        """Divide the rows among the ranks, so that unshuffled steps match a single process's."""
        rank_arguments: list[list[pa.Buffer]] = [[] for _ in range(group.size)]
        job = Read(next(group.numbers), self.settings.worker_memory, share, _read_bytes)
        rows_so_far = 0
        size = 0
        for batch in batches.even_out(self.batches):
            if size > _ROUND_BYTES:
                group.run(dataclasses.replace(job, last=False), rank_arguments)
                rank_arguments = [[] for _ in rank_arguments]
                size = 0
            pieces = batches.deal(batch, group.size, rows_so_far)
            for argument, piece in zip(rank_arguments, pieces, strict=True):
                argument.append(batches.to_bytes(piece))
            rows_so_far = rows_so_far + batch.num_rows
            size = size + batch.nbytes
        group.run(job, rank_arguments)
        return Rows(job.number, self.selection)


class TableSource(Source):
    """Arrow data in splits, such as files or blocks, that the workers can read themselves."""

    # The columns, if they are known without reading any rows.
    schema: pa.Schema | None = None

    def _batches(self) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def splits(self, group: Group, others: list[str] | None) -> Splits | None:
        """Return the splits in order and a function that reads one, or None.

        None means that the workers cannot read them. The function gives at least the selected
        columns and ``others``, or all columns if ``others`` is None.
        """
        raise NotImplementedError

    def _find_columns(self, schema: pa.Schema) -> None:
        """Complete the selection from a table's schema, and raise for a column that it lacks."""
        find = finder_for(schema)
        self.selection = self.selection.completed(find)
        for name in self.selection.names:
            find(name)

    def _columns_to_read(self, schema: pa.Schema, others: list[str] | None) -> list[int]:
        """Return the places of the columns that ``splits`` must give."""
        if others is None:
            return list(range(len(schema)))
        paths = map(finder_for(schema), self.selection.names + others)
        return sorted({path[0] for path in paths})

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        """Divide the splits among the ranks. Without splits, send the rows from the driver."""
        if (readable := self.splits(group, [])) is None:
            return self.held(labelled=True).deliver(group, share)
        splits, read_split = readable
        rank_arguments = [splits[rank :: group.size] for rank in range(group.size)]
        read = functools.partial(_read_selected, read_split, self.selection)
        return self._have_read(group, share, read, rank_arguments)

    def selected(self) -> Iterable[pa.RecordBatch]:
        """Read the selected columns in this process, batch by batch."""
        return (select(batch, self.selection) for batch in self._batches())

    def held(self, labelled: bool) -> HeldSource:
        """Read all the data into the driver's memory."""
        whole = HeldSource(list(self._batches()), self.selection, self.recipe, self.settings)
        return whole.converted(labelled)


def _read_selected(
    read: Reader, selection: Selection, argument: list[Any]
) -> Iterator[pa.RecordBatch]:
    return (select(batch, selection) for split in argument for batch in read(split))


def _read_fragment(
    schema: pa.Schema,
    tops: list[int],
    condition: "pyarrow.dataset.Expression | None",
    fragment: "pyarrow.dataset.Fragment",
) -> Iterator[pa.RecordBatch]:
    import pyarrow.dataset

    if restoring.has_times(schema):
        fragment = restoring.in_microseconds(fragment)
    columns = {schema[top].name: pyarrow.dataset.field(schema[top].name) for top in tops}
    options = {"batch_size": 16_384, "batch_readahead": 1, "use_threads": False}
    for batch in fragment.to_batches(schema=schema, columns=columns, filter=condition, **options):
        if batch.num_rows:
            yield restoring.as_written(restoring.in_todays_calendar(batch, fragment), schema)


class FileSource(TableSource):
    """The source for a ``pyarrow.dataset.Dataset``."""

    schema: pa.Schema

    def _check(self) -> None:
        self._find_columns(self.data.schema)
        check_dataset(self.data)
        # Arrow has no public API for a Dataset's filter, or for a filtered Dataset's fragments.
        self._filter = self.data._scan_options.get("filter")  # noqa: SLF001
        self._fragments = list(self.data._get_fragments(self._filter))  # noqa: SLF001
        self.schema = restoring.schema_of(self.data, self._fragments)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if not restoring.has_times(self.schema):  # Then Arrow may read many files at once.
            rows = filter(len, self.data.to_batches())
            return (restoring.as_written(batch, self.schema) for batch in rows)
        read = self._reader(range(len(self.schema)))
        return (batch for fragment in self._fragments for batch in read(fragment))

    def _reader(self, tops: Iterable[int]) -> Reader:
        return functools.partial(_read_fragment, self.schema, list(tops), self._filter)

    def splits(self, group: Group, others: list[str] | None) -> Splits | None:
        """Return the files as splits, or their row groups if there are few files."""
        if not hasattr(self.data, "files") or self._filter is not None:
            return None
        fragments = self._fragments
        if len(fragments) < SPLITS_PER_WORKER * group.size:
            split = (getattr(f, "split_by_row_group", lambda f=f: [f])() for f in fragments)
            fragments = list(itertools.chain(*split))
        return fragments, self._reader(self._columns_to_read(self.schema, others))


def _read_block(notes: dict[bytes, bytes], block: "ray.ObjectRef") -> Iterator[pa.RecordBatch]:
    import ray

    table = ray.get(block)
    table = table.replace_schema_metadata(notes | (table.schema.metadata or {}))
    return filter(len, restoring.batches_of(restoring.with_null_partitions(table)))


class RaySource(TableSource):
    """The source for a Ray Dataset."""

    def _check(self) -> None:
        from orca._driver.sources import ray_files

        notes: dict[bytes, bytes] = {}
        for dataset in ray_files.datasets_behind(self.data):
            check_dataset(dataset)
            notes |= dataset.schema.metadata or {}
        self._read: Reader = functools.partial(_read_block, notes)

    def warm_up(self, cold: bool) -> None:
        """Compute the blocks first: Ray Data's tasks need CPUs that workers would hold."""
        import ray

        from orca._runtime.cluster.runtime import RUNTIME
        from orca._workers.backends.ray.pool import Pool

        pool = Pool.of(RUNTIME.ray())
        if ray.available_resources().get("CPU", 0) < 1:
            pool.release_idle()
        self._blocks = self.data.materialize().to_arrow_refs()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for block in self._blocks for batch in self._read(block))

    def splits(self, group: Group, others: list[str] | None) -> Splits | None:
        """Return the blocks as splits, or None if the workers cannot reach Ray's objects."""
        in_ray = group.backend.kind == "ray" or isinstance(group.backend, InProcess)
        return (self._blocks, self._read) if in_ray else None

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        """Divide the blocks among the ranks. Workers outside Ray get them through the driver."""
        rank_arguments = [self._blocks[rank :: group.size] for rank in range(group.size)]
        read = functools.partial(_read_selected, self._read, self.selection)
        if self.splits(group, []) is not None:
            return self._have_read(group, share, read, rank_arguments)
        fetched = [list(map(batches.to_bytes, read(argument))) for argument in rank_arguments]
        return self._have_read(group, share, _read_bytes, fetched)


class CreatorSource(Source):
    """The source for a data creator, or for the data that the operator registered (None)."""

    def _check(self) -> None:
        selection = self.selection
        given = {
            "feature_cols and label_cols": not selection.inherited
            and (selection.features or selection.labels)
            and not selection.rest,
            "weight_col": selection.weight,
            "group_col": selection.group,
            "preprocess_workers": self.settings.preprocess_workers,
            "group_by_length": self.settings.group_by_length,
            "preprocess": self.recipe.preprocess or self.recipe.preprocess_labels,
            "dtypes": self.settings.dtypes,
            "encoder": self.recipe.encoding,
            'task="classification"': self.recipe.classifies,
            "handle_invalid": self.settings.handle_invalid != "error",
        }
        if unused := [name for name, value in given.items() if value]:
            raise ValueError(
                f"{', '.join(unused)} would have no effect, as a data creator's batches have no "
                "columns. Leave that out, and do the work in the creator."
            )
        self.code["The data creator"] = self.data

    def deliver(self, group: Group, share: float = 1.0) -> FeedSpec:
        """Return a FeedSpec that makes each worker call the creator."""
        return Created(self.data)
