"""What all XShards can do, in terms of a few operations on partitions."""

import bisect
import itertools
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from orca._arguments import check_count, suggest
from orca.data import _rows
from orca.errors import DataError

# Each is given a partition's number and its shards.
PartitionFunction = Callable[[int, Iterator[Any]], Any]


class XShards:
    """A collection of shards. A shard is any Python object: for training, a pandas frame or a
    dict ``{"x": ..., "y": ...}`` of arrays with equal first axes.
    """

    _in_spark = False
    profile: dict[str, float] | None = None
    """The timings of the ``predict(profile=True)`` that made these shards."""

    @staticmethod
    def partition(data: Any, num_shards: int | None = None) -> "XShards":
        """Split a frame, or nested arrays, by rows into so many shards and Spark partitions."""
        from orca.data._spark import SparkXShards, default_partitions

        check_count("num_shards", num_shards, optional=True)
        if not _rows.has_rows(data):
            raise DataError(
                "partition takes a pandas frame, or NumPy arrays nested in lists, tuples and "
                f"dicts, not {data!r:.60}."
            )
        rows = _rows.count(data)
        ends = _rows.bounds(rows, num_shards or max(min(default_partitions(), rows), 1))
        return SparkXShards._of([[_rows.cut(data, *span)] for span in itertools.pairwise(ends)])

    @staticmethod
    def load_pickle(path: Any) -> "XShards":
        """Read what ``save_pickle`` wrote. Only for trusted files: a pickle can run any code."""
        from orca.data import _saved

        return _saved.load(path)

    def _map(self, function: PartitionFunction) -> Self:
        """Return shards whose partitions are what ``function`` yields."""
        raise NotImplementedError

    def _regroup(self, deal: PartitionFunction, partitions: int, *others: Any) -> Self:
        """Return the pieces that ``deal`` yields as ``(partition, piece)``, in their order."""
        raise NotImplementedError

    def collect(self) -> list[Any]:
        """Return all shards, on the driver."""
        raise NotImplementedError

    def take(self, n: int) -> list[Any]:
        """Return the first ``n`` shards."""
        raise NotImplementedError

    def num_partitions(self) -> int:
        """Return how many partitions there are."""
        raise NotImplementedError

    def to_spark_df(self) -> Any:
        """Return pandas or dict shards as a Spark DataFrame."""
        raise NotImplementedError

    def cache(self) -> Self:
        """Keep the shards once they are computed."""
        return self

    def uncache(self) -> Self:
        """Free what ``cache`` keeps."""
        return self

    def is_cached(self) -> bool:
        """Whether the shards are kept once computed."""
        return True

    def compute(self) -> Self:
        """Compute and cache the shards now."""
        return self

    def _gather(self, function: Callable[[Iterator[Any]], Any]) -> dict[int, Any]:
        """Return ``function`` of each partition's shards, by partition."""
        return dict(self._map(lambda index, shards: [(index, function(shards))]).collect())

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """Return ``func(shard, *args)`` of each shard."""
        return self._map(lambda _, shards: (func(shard, *args) for shard in shards))

    def first(self) -> Any:
        """Return the first shard."""
        for shard in self.take(1):
            return shard
        raise DataError("There are no shards.")

    def __len__(self) -> int:
        return sum(self._gather(lambda shards: sum(map(_rows.count, shards))).values())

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
        hint = " For a DataFrame's methods, call to_spark_df() first." * (name[0] != "_")
        raise AttributeError(f"XShards have no attribute {name!r}.{hint}")

    def _starts(self, weigh: Callable[[Any], int]) -> tuple[dict[int, int], int]:
        """Return where each partition begins in a count through all of them, and the total."""
        counts = self._gather(lambda shards: sum(map(weigh, shards)))
        starts = [0, *itertools.accumulate(counts.values())]
        return dict(zip(counts, starts, strict=False)), starts[-1]

    def repartition(self, num_partitions: int) -> Self:
        """Regroup the rows evenly, in order, into one shard a partition.

        Shards that are neither frames nor arrays are spread whole.
        """
        check_count("num_partitions", num_partitions)

        def weigh(shard: Any) -> int:
            return _rows.count(shard) if _rows.has_rows(shard) else 1

        starts, total = self._starts(weigh)
        ends = _rows.bounds(total, num_partitions)

        def deal(index: int, shards: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            at = starts.get(index, 0)
            for shard in shards:
                begin, end = at, at + weigh(shard)
                while at < end:
                    target = bisect.bisect_right(ends, at) - 1
                    stop = min(ends[target + 1], end)
                    whole = not _rows.has_rows(shard)
                    yield target, shard if whole else _rows.cut(shard, at - begin, stop - begin)
                    at = stop

        return self._regroup(deal, num_partitions)._map(_joined)

    def partition_by(self, cols: str | list[str], num_partitions: int | None = None) -> Self:
        """Regroup pandas shards so that rows with equal values in ``cols`` share a shard."""
        check_count("num_partitions", num_partitions, optional=True)
        partitions = num_partitions or max(self.num_partitions(), 1)

        def deal(_: int, shards: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            import pandas as pd

            for shard in shards:
                keys = _columns(shard, cols, "partition_by")
                # Hashed by value, as one shard may hold as integers what another holds as floats.
                texts = keys.astype(object).map(_key_text)
                hashes = pd.util.hash_pandas_object(texts, index=False).to_numpy()
                for target in np.unique(hashes % np.uint64(partitions)):
                    yield int(target), shard[hashes % np.uint64(partitions) == target]

        return self._regroup(deal, partitions)._map(_joined)

    def split(self) -> list[Self]:
        """Turn shards that are tuples or lists of k items into k XShards."""
        sizes = self._gather(lambda shards: {_tuple_size(shard) for shard in shards})
        found = set().union(*sizes.values())
        if len(found) > 1:
            raise DataError(f"split needs tuples of one size, but they have {sorted(found)} items.")
        if found <= {0}:
            return [self]
        return [self.transform_shard(operator.itemgetter(item)) for item in range(found.pop())]

    def zip(self, other: "XShards") -> Self:
        """Return pairs of these shards and the other's, in order."""
        if type(other) is not type(self):
            raise TypeError(
                f"zip takes {type(self).__name__} like these, not {type(other).__name__}."
            )
        (mine, count), (theirs, other_count) = self._starts(lambda _: 1), other._starts(lambda _: 1)
        if count != other_count:
            raise DataError(f"zip needs equally many shards, not {count} and {other_count}.")
        homes, firsts = list(mine), list(mine.values())

        def numbered(starts: dict[int, int], side: int) -> PartitionFunction:
            return lambda index, shards: (
                (number, side, shard) for number, shard in enumerate(shards, starts.get(index, 0))
            )

        def deal(_: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            return ((homes[bisect.bisect_right(firsts, item[0]) - 1], item) for item in items)

        def pair(_: int, items: Iterator[Any]) -> Iterable[tuple[Any, Any]]:
            ordered = [item[2] for item in sorted(items, key=lambda item: item[:2])]
            return zip(ordered[::2], ordered[1::2], strict=True)

        left, right = self._map(numbered(mine, 0)), other._map(numbered(theirs, 1))
        return left._regroup(deal, max(self.num_partitions(), 1), right)._map(pair)

    def unique(self) -> Any:
        """Return the distinct values of shards that are pandas Series, in order of appearance."""
        import pandas as pd

        def distinct(shard: Any) -> Any:
            if not isinstance(shard, pd.Series):
                raise DataError('unique needs Series shards. Pick a column first: shards["name"].')
            return shard.drop_duplicates()

        found = self.transform_shard(distinct).collect()
        return _rows.join(found).unique() if found else np.array([])

    def select(self, cols: str | list[str]) -> Self:
        """Return pandas shards with only these columns."""
        return self.transform_shard(_columns, cols, "select")

    def sample(
        self,
        frac: float,
        replace: bool = False,
        weights: Any = None,
        random_state: int | None = None,
    ) -> Self:
        """Return a fraction of the rows of pandas shards. Every use of it sees the same rows."""
        if frac < 0 or (frac > 1 and not replace):
            raise ValueError(f"frac must be from 0 to 1, or above with replace=True, not {frac}.")
        seed = secrets.randbits(64) if random_state is None else random_state

        def draw(index: int, shards: Iterator[Any]) -> Iterator[Any]:
            generator = np.random.default_rng([seed, index])
            for shard in shards:
                # Rounded at random, or small shards would always give nothing.
                rows = int(len(_rows.as_frame(shard, "sample")) * frac + generator.random())
                yield shard.sample(rows, None, replace, weights if rows else None, generator)

        return self._map(draw)

    def head(self, n: int = 5) -> Any:
        """Return the first ``n`` rows of pandas shards as one frame."""
        check_count("n", n, 0)
        heads = self.transform_shard(lambda shard: _rows.as_frame(shard, "head").head(n))
        filled = heads._map(lambda _, shards: filter(len, shards))
        found = filled.take(1)
        found = found if found and len(found[0]) == n else filled.take(n)
        return _rows.join(found or [heads.first()]).head(n)

    def concat_to_pdf(self) -> Any:
        """Return pandas shards as one frame on the driver, renumbered unless its index is named."""
        import pandas as pd

        frames = [_rows.as_frame(shard, "concat_to_pdf") for shard in self.collect()]
        whole = _rows.join(frames) if frames else pd.DataFrame()
        return whole if any(whole.index.names) else whole.reset_index(drop=True)

    def get_schema(self) -> dict[str, Any]:
        """Return the ``"columns"`` and ``"dtypes"`` of pandas shards."""
        frame = self.head(1)
        return {"columns": frame.columns, "dtypes": frame.dtypes}

    def save_pickle(self, path: Any) -> Self:
        """Write the shards to a new folder or URL, for ``XShards.load_pickle``."""
        from orca.data import _saved

        _saved.save(self, path)
        return self


def _joined(_: int, pieces: Iterator[Any]) -> list[Any]:
    found = list(pieces)
    return [_rows.join(found)] if found and all(map(_rows.has_rows, found)) else found


def _columns(shard: Any, cols: str | list[str], method: str) -> Any:
    frame, names = _rows.as_frame(shard, method), [cols] if isinstance(cols, str) else list(cols)
    for name in names:
        if name not in frame:
            raise DataError(f"There is no column {name!r}. {suggest(str(name), frame.columns)}")
    return frame[names]


def _key_text(value: Any) -> str:
    import pandas as pd

    if pd.isna(value) is True:
        return ""
    return repr(float(value) + 0.0) if isinstance(value, int | float | np.number) else str(value)


def _tuple_size(shard: Any) -> int:
    return len(shard) if isinstance(shard, list | tuple) else 0
