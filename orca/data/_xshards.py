"""XShards, built on a few operations on partitions, and SparkXShards, which Spark holds."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from orca._arrow import nested
from orca._arrow.shards import is_dataframe, is_on_spark
from orca._runtime.arguments import check_choice, check_count, suggest
from orca._runtime.cluster import spark_jobs, spark_session
from orca._runtime.files import Location
from orca.data import _frames, _matrices, _rows, _saved
from orca.data._pandas_methods import TableMethods
from orca.data._partitions import Decoder, PartitionFunction, SparkPartitions, default_partitions
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from pyspark import RDD
    from pyspark.sql import DataFrame


class XShards(TableMethods):
    """A collection of Python objects, called shards, that are grouped into partitions.

    A shard can be any object. For training it is a pandas frame, or a dict ``{"x": ..., "y": ...}``
    of arrays with the same number of rows. Create XShards with ``partition``,
    ``SparkXShards.from_spark_df`` or a reader of ``orca.data.pandas``.

    ``len(shards)`` counts the rows of all shards, and ``shards[key]`` indexes each shard.

    ``merge``, ``group_by``, ``sort_values`` and ``deduplicates`` give new partitions and no index,
    name their columns with text, and count NaN as null. A result without rows has no shards, and so
    no columns.

    Values that go through Spark, in those methods or in ``to_spark_df``, come back in Spark's
    types. Timestamps lose their nanoseconds, and zoned ones take the session's zone. Categories
    become plain values, periods and the bins of ``pd.cut`` become text, and a column of dicts gets
    all keys in each row.

    Examples:
        >>> import pandas as pd
        >>> from orca.data import XShards
        >>> shards = XShards.partition(pd.DataFrame({"a": [1, 2, 3]}), 2)
        >>> len(shards)
        3
    """

    profile: dict[str, float] | None = None
    """The timings of the ``predict(profile=True)`` that made these shards."""

    # Whether the shards are pieces of one frame, whose index may repeat a label.
    _of_one_frame = False

    @staticmethod
    def partition(data: Any, num_shards: int | None = None) -> XShards:
        """Split data on the driver by rows, into one shard for each Spark partition.

        Args:
            data: A pandas frame, or NumPy arrays nested in lists, tuples and dicts.
            num_shards: The number of shards. By default, one for each task that Spark runs at once,
                but no more than there are rows.

        Returns:
            SparkXShards. Each shard has the structure of ``data``.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> XShards.partition({"x": np.arange(4)}, 2).collect()
            [{'x': array([0, 1])}, {'x': array([2, 3])}]
        """
        check_count("num_shards", num_shards, optional=True)
        if any(map(is_on_spark, nested.leaves(data))):
            raise DataError(
                "This frame is in Spark already. Use SparkXShards.from_spark_df(frame.to_spark())."
            )
        if not _rows.has_rows(data):
            raise DataError(
                "partition takes a pandas frame, or NumPy arrays nested in lists, tuples and "
                f"dicts, not {data!r:.60}."
            )
        rows = _rows.count(data)
        if num_shards is None:
            num_shards = max(min(default_partitions(), rows), 1)
        ends = _rows.bounds(rows, num_shards)
        pieces = [[_rows.cut(data, *span)] for span in itertools.pairwise(ends)]
        shards = SparkXShards(SparkPartitions.of(pieces))
        shards._of_one_frame = True  # noqa: SLF001
        return shards

    def _with_index_of(self, source: XShards) -> Self:
        """Record that these shards have the same rows and index as ``source``."""
        self._of_one_frame = source._of_one_frame
        return self

    @staticmethod
    def load_pickle(path: Location) -> XShards:
        """Read the shards that ``save_pickle`` wrote.

        Load only files that you trust, because a pickle can run any code.

        Args:
            path: The folder or URL that was given to ``save_pickle``.

        Returns:
            SparkXShards with the saved partitions. Spark's tasks read the files.
        """
        return SparkXShards(_saved.load(path))

    @staticmethod
    def _in_spark(df: DataFrame) -> SparkXShards:
        return SparkXShards.from_spark_df(df)

    def collect(self) -> list[Any]:
        """Return all shards as a list on the driver."""
        return self._partitions.take()

    def take(self, n: int) -> list[Any]:
        """Return the first shards as a list on the driver.

        Args:
            n: The number of shards, not of rows.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> XShards.partition(np.arange(4), 2).take(1)
            [array([0, 1])]
        """
        return self._partitions.take(n)

    def num_partitions(self) -> int:
        """Return the number of partitions. Spark Connect may omit empty ones at the end."""
        return self._partitions.size()

    def cache(self) -> Self:
        """Keep the shards once they are computed, and return ``self``."""
        return self

    def uncache(self) -> Self:
        """Free what ``cache`` keeps, and return ``self``."""
        return self

    def is_cached(self) -> bool:
        """Return whether the shards are kept once they are computed."""
        return True

    def compute(self) -> Self:
        """Compute and cache the shards now, and return ``self``."""
        return self

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """Apply a function to each shard.

        Args:
            func: Called as ``func(shard, *args)``. In Spark it runs when the result is used.
            *args: Further arguments for ``func``.

        Returns:
            XShards of the function's results.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> shards = XShards.partition(np.arange(4), 2)
            >>> shards.transform_shard(lambda shard, factor: shard * factor, 10).collect()
            [array([ 0, 10]), array([20, 30])]
        """
        return self._on(self._partitions.map(lambda _, shards: (func(s, *args) for s in shards)))

    def first(self) -> Any:
        """Return the first shard."""
        for shard in self.take(1):
            return shard
        raise DataError("There are no shards.")

    def __len__(self) -> int:
        return self._starts(_rows.count)[1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.collect())

    def __getitem__(self, key: Any) -> Self:
        def pick(shard: Any) -> Any:
            try:
                return shard[key]
            except KeyError:
                raise DataError(
                    f"A shard has no {key!r}. {suggest(str(key), shard.keys())}"
                ) from None

        return self.transform_shard(pick)

    def __getattr__(self, name: str) -> Any:
        message = f"XShards have no attribute {name!r}."
        if not name.startswith("_"):
            message += " For a DataFrame's methods, call to_spark_df() first."
        raise AttributeError(message)

    def _starts(self, weigh: Callable[[Any], int]) -> tuple[dict[int, int], int]:
        """Return each partition's offset and the total, where a shard counts ``weigh(shard)``."""
        counts = dict(self._partitions.map(lambda i, shards: [(i, sum(map(weigh, shards)))]).take())
        starts = [0, *itertools.accumulate(counts.values())]
        return dict(zip(counts, starts, strict=False)), starts[-1]

    def repartition(self, num_partitions: int) -> Self:
        """Redistribute the rows evenly over partitions, keeping their order.

        Shards that are neither frames nor arrays are moved whole.

        Args:
            num_partitions: The new number of partitions.

        Returns:
            XShards in which the rows of each partition form one shard.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> XShards.partition(np.arange(4), 2).repartition(1).collect()
            [array([0, 1, 2, 3])]
        """
        check_count("num_partitions", num_partitions)

        def weigh(shard: Any) -> int:
            return _rows.count(shard) if _rows.has_rows(shard) else 1

        starts, total = self._starts(weigh)
        ends = _rows.bounds(total, num_partitions)

        def route(index: int, shards: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            at = starts.get(index, 0)
            for shard in shards:
                begin = at
                end = at + weigh(shard)
                while at < end:
                    # A random transformation may give more rows now than were counted.
                    target = min(bisect.bisect_right(ends, at), num_partitions) - 1
                    stop = min(ends[target + 1], end) if at < total else end
                    if _rows.has_rows(shard):
                        yield target, _rows.cut(shard, at - begin, stop - begin)
                    else:
                        yield target, shard
                    at = stop

        return self._on(self._partitions.regroup(route, num_partitions).map(_joined))

    def partition_by(self, cols: str | list[str], num_partitions: int | None = None) -> Self:
        """Redistribute pandas shards so that rows with equal keys are in the same shard.

        Args:
            cols: The key column, or a list of key columns.
            num_partitions: The new number of partitions. By default it stays the same.

        Returns:
            XShards with one shard for each partition that gets rows.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> shards = XShards.partition(pd.DataFrame({"user": [7, 7, 7]}), 2)
            >>> [len(shard) for shard in shards.partition_by("user")]
            [3]
        """
        check_count("num_partitions", num_partitions, optional=True)
        partitions = num_partitions or max(self.num_partitions(), 1)

        def route(_: int, shards: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            import pandas as pd

            for shard in shards:
                keys = _rows.columns(shard, cols, "partition_by")
                # Hashed by value, as one shard may hold as integers what another holds as floats.
                texts = keys.astype(object).apply(lambda column: column.map(_key_text))
                hashes = pd.util.hash_pandas_object(texts, index=False).to_numpy()
                targets = hashes % np.uint64(partitions)
                for target in np.unique(targets):
                    yield int(target), shard[targets == target]

        return self._on(self._partitions.regroup(route, partitions).map(_joined))

    def split(self) -> list[Self]:
        """Split shards that are tuples or lists of k items into k XShards.

        It caches these shards, so that all k results come from the same computation.

        Call ``uncache`` on these shards to free them. If Spark has to compute them again and they
        differ, that is an error.

        Returns:
            One XShards for each item, or ``[self]`` if the shards are not tuples or lists.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> x, y = XShards.partition((np.arange(2), np.ones(2)), 1).split()
            >>> y.collect()
            [array([1., 1.])]
        """
        cached = self.is_cached()
        self.cache()
        pinned = self._partitions.pinned()
        found = set(pinned.map(lambda _, shards: set(map(_tuple_size, shards))).take())
        if len(found) > 1 or found <= {0}:
            if not cached:
                self.uncache()
            if len(found) <= 1:
                return [self]
            raise DataError(f"split needs tuples of one size, but they have {sorted(found)} items.")
        return [
            self._on(pinned).transform_shard(operator.itemgetter(item))
            for item in range(found.pop())
        ]

    def zip(self, other: XShards) -> Self:
        """Pair each shard with the shard at the same position in other XShards.

        Args:
            other: XShards of the same class, with the same number of shards.

        Returns:
            XShards of ``(shard, other_shard)`` tuples.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> x = XShards.partition(np.arange(2), 1)
            >>> x.zip(XShards.partition(np.ones(2), 1)).collect()
            [(array([0, 1]), array([1., 1.]))]
        """
        if type(other) is not type(self):
            raise TypeError(
                f"zip takes {type(self).__name__} like these, not {type(other).__name__}."
            )
        mine, count = self._starts(lambda _: 1)
        theirs, other_count = other._starts(lambda _: 1)
        if count != other_count:
            raise DataError(f"zip needs equally many shards, not {count} and {other_count}.")
        homes = list(mine)
        firsts = list(mine.values())

        def numbered(starts: dict[int, int], side: int) -> PartitionFunction:
            return lambda index, shards: (
                (number, side, shard) for number, shard in enumerate(shards, starts.get(index, 0))
            )

        def route(_: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            """Send each shard to the partition that holds the shard of its number in ``self``."""
            for number, side, shard in items:
                home = homes[bisect.bisect_right(firsts, number) - 1]
                yield home, (number, side, shard)

        def pair(_: int, items: Iterator[Any]) -> Iterable[tuple[Any, Any]]:
            ordered = [item[2] for item in sorted(items, key=lambda item: item[:2])]
            return zip(ordered[::2], ordered[1::2], strict=True)

        left = self._partitions.map(numbered(mine, 0))
        right = other._partitions.map(numbered(theirs, 1))
        return self._on(left.regroup(route, max(self.num_partitions(), 1), right).map(pair))

    def unique(self) -> np.ndarray | pd.api.extensions.ExtensionArray:
        """Return the distinct values of shards that are pandas Series, in order of appearance.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [3, 1, 3]}), 2)["a"].unique()
            array([3, 1])
        """
        import pandas as pd

        def distinct(shard: Any) -> Any:
            if not isinstance(shard, pd.Series):
                raise DataError('unique needs Series shards. Pick a column first: shards["name"].')
            return shard.drop_duplicates()

        found = self.transform_shard(distinct).collect()
        return _rows.join(found).unique() if found else np.array([])

    def select(self, cols: str | list[str]) -> Self:
        """Return pandas shards with only some of the columns.

        Args:
            cols: The column to keep, or a list of columns.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [1], "b": [2]})).select("b").first()
               b
            0  2
        """
        return self.transform_shard(_rows.columns, cols, "select")

    def sample(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: int | None = None,
    ) -> Self:
        """Draw a random fraction of the rows of each pandas shard.

        Args:
            frac: The fraction, from 0 to 1. It may be larger with ``replace=True``.
            replace: Whether a row may be drawn more than once.
            weights: As for ``DataFrame.sample``, such as a column name. Weights are compared only
                within a shard.
            random_state: The seed. By default a random one is chosen.

        Returns:
            XShards that give the same rows on every use, as long as these shards do.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> len(XShards.partition(pd.DataFrame({"a": range(8)}), 2).sample(0.5))
            4
        """
        if frac < 0 or (frac > 1 and not replace):
            raise ValueError(f"frac must be from 0 to 1, or above with replace=True, not {frac}.")
        seed = secrets.randbits(64) if random_state is None else random_state

        def draw(index: int, shards: Iterator[Any]) -> Iterator[Any]:
            generator = np.random.default_rng([seed, index])
            for shard in shards:
                # Rounded at random, or small shards would always give nothing.
                rows = int(len(_rows.as_frame(shard, "sample")) * frac + generator.random())
                yield shard.sample(rows, None, replace, weights if rows else None, generator)

        return self._on(self._partitions.map(draw))

    def sample_to_pdf(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: int | None = None,
        axis: int = 0,
    ) -> pd.DataFrame:
        """Draw rows as ``sample`` does, and return them as one pandas frame on the driver.

        Args:
            frac: The fraction of each shard's rows.
            replace: Whether a row may be drawn more than once.
            weights: As for ``sample``.
            random_state: The seed.
            axis: As for ``concat_to_pdf``.
        """
        return self.sample(frac, replace, weights, random_state).concat_to_pdf(axis)

    def stack_feature_labels(self) -> Self:
        """Stack shards that are single ``(feature, label)`` pairs into arrays.

        Returns:
            XShards with one dict ``{"x": ..., "y": ...}`` of float32 arrays for each partition.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> rows = XShards.partition(np.array([[1, 2, 0]]))
            >>> pairs = rows.transform_shard(lambda shard: (shard[0, :2], shard[0, 2]))
            >>> pairs.stack_feature_labels().first()["x"]
            array([[1., 2.]], dtype=float32)
        """
        return self._on(self._partitions.map(_matrices.stacked))

    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first rows of pandas shards as one frame on the driver.

        Args:
            n: The number of rows.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [5, 6, 7]}), 2).head(1)
               a
            0  5
        """
        check_count("n", n, 0)

        def heads(_: int, shards: Iterator[Any]) -> Iterator[pd.DataFrame]:
            return (_rows.as_frame(shard, "head").head(n) for shard in shards)

        filled = self._partitions.map(lambda index, shards: filter(len, heads(index, shards)))
        found = filled.take(1)
        if not found or len(found[0]) != n:
            found = filled.take(n)
        if not found:  # An empty shard still has the columns.
            found = [self._on(self._partitions.map(heads)).first()]
        return _rows.join(found).head(n)

    def concat_to_pdf(self, axis: int = 0) -> pd.DataFrame:
        """Return all pandas shards as one frame on the driver.

        The index is kept, unless each shard numbers its own rows, as shards read from several files
        do. The rows are then renumbered.

        Args:
            axis: 0 appends the shards' rows. 1 puts the shards side by side, aligned by index.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [5, 6]}), 2).concat_to_pdf()
               a
            0  5
            1  6
        """
        import pandas as pd

        check_choice("axis", axis, (0, 1))
        frames = [_rows.as_frame(shard, "concat_to_pdf") for shard in self.collect()]
        if axis and frames:
            return pd.concat(frames, axis=1)
        whole = _rows.join(frames) if frames else pd.DataFrame()
        if self._of_one_frame or any(whole.index.names) or sum(len(f) > 0 for f in frames) < 2:
            return whole
        if pd.api.types.is_integer_dtype(whole.index) and not whole.index.is_unique:
            return whole.reset_index(drop=True)
        return whole

    def get_schema(self) -> dict[str, Any]:
        """Return a dict with the ``"columns"`` and the ``"dtypes"`` of pandas shards."""
        frame = self.head(1)
        return {"columns": frame.columns, "dtypes": frame.dtypes}

    def save_pickle(self, path: Location) -> Self:
        """Write the shards as pickles, which ``XShards.load_pickle`` reads.

        Args:
            path: A new or empty folder, or its URL. The driver and Spark's tasks must reach it.

        Returns:
            These shards.

        Examples:
            >>> import numpy as np
            >>> from orca.data import XShards
            >>> _ = XShards.partition(np.arange(2), 1).save_pickle("saved")
            >>> XShards.load_pickle("saved").collect()
            [array([0, 1])]
        """
        _saved.save(self._partitions, path)
        return self


class SparkXShards(XShards):
    """XShards that Spark holds. Like a DataFrame, they are computed when they are used.

    On Spark Connect everything works except this constructor, ``rdd`` and ``SharedValue``.

    Args:
        rdd: An RDD. Each of its elements becomes a shard.

    Examples:
        >>> from orca import OrcaContext
        >>> from orca.data import SparkXShards
        >>> rdd = OrcaContext.get_spark_context().parallelize([[1, 2], [3]], 2)
        >>> SparkXShards(rdd).transform_shard(sum).collect()
        [3, 3]
    """

    _partitions: SparkPartitions
    _cached: DataFrame | None = None

    def __init__(self, rdd: RDD | SparkPartitions) -> None:
        if not isinstance(rdd, SparkPartitions) and not hasattr(type(rdd), "mapPartitions"):
            raise TypeError(
                f"SparkXShards takes an RDD, not a {type(rdd).__name__}. See "
                "SparkXShards.from_spark_df and XShards.partition."
            )
        self._partitions = rdd if isinstance(rdd, SparkPartitions) else SparkPartitions.of_rdd(rdd)

    def __orca_plan__(self) -> tuple[DataFrame, Decoder]:
        return self._partitions.frame, self._partitions.decode

    @classmethod
    def from_spark_df(cls, df: DataFrame) -> Self:
        """Convert a Spark DataFrame to pandas shards.

        Args:
            df: The Spark DataFrame.

        Returns:
            SparkXShards with one pandas frame for each partition that has rows.

        Examples:
            >>> from orca import OrcaContext
            >>> from orca.data import SparkXShards
            >>> df = OrcaContext.get_spark_session().range(4, numPartitions=2)
            >>> [shard["id"].tolist() for shard in SparkXShards.from_spark_df(df)]
            [[0, 1], [2, 3]]
        """
        if not is_dataframe(df):
            raise TypeError(f"from_spark_df takes a Spark DataFrame, not a {type(df).__name__}.")
        decode = functools.partial(_frames.to_pandas, df.columns)
        return cls._on(SparkPartitions(spark_jobs.by_position(df), decode, df=df))

    @property
    def rdd(self) -> RDD:
        """The shards as an RDD. It is not available on Spark Connect."""
        session = self._partitions.frame.sparkSession
        spark_session.require_context(session, "rdd")
        unpickle = spark_jobs.shipped(session, lambda rows: (pickle.loads(row[0]) for row in rows))
        return self._partitions.pickled().rdd.mapPartitions(unpickle)

    def cache(self) -> Self:
        """Have Spark keep the shards once they are computed, and return ``self``."""
        if self._cached is None:
            self._cached = self._partitions.cache()
        return self

    def _cache_if_possible(self) -> None:
        session = self._partitions.frame.sparkSession
        if spark_session.can_cache(session):
            with spark_session.coalescing_caches(session):
                self.cache()

    def uncache(self) -> Self:
        """Free the cache and return ``self``. The next use computes the shards again."""
        if self._cached is not None:
            self._cached.unpersist()
            self._cached = None
        return self

    def is_cached(self) -> bool:
        """Return whether the shards are kept once they are computed."""
        return self._cached is not None

    def compute(self) -> Self:
        """Compute and cache the shards now, and return ``self``."""
        with spark_jobs.readable_errors():
            self.cache()
            assert self._cached is not None
            self._cached.count()
        return self


def _joined(_: int, pieces: Iterator[Any]) -> list[Any]:
    found = list(pieces)
    if found and all(map(_rows.has_rows, found)):
        return [_rows.join(found)]
    return found


def _key_text(value: Any) -> str:
    import pandas as pd

    if pd.isna(value) is True:
        return ""
    if isinstance(value, int | float | np.number):
        return repr(float(value) + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    return str(value)


def _tuple_size(shard: Any) -> int:
    return len(shard) if isinstance(shard, list | tuple) else 0
