"""Columns with too many values for a vocabulary."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import hashing
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._runtime.arguments import check_count

# Beyond this, one embedding table takes tens of gigabytes.
_MOST_BUCKETS = 1 << 30


@dataclass(frozen=True)
class Hashed(Kind):
    """Encodes each value as an id by hashing it, for columns too varied for a vocabulary.

    Ids run from 1 to ``buckets``, and null is 0. The hash is the same on every machine and in every
    release. There can be at most 2**30 buckets.

    Args:
        buckets: The number of ids to spread the values over.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Hashed, TableEncoder
        >>> rows = pd.DataFrame({"url": ["/home", "/cart"]})
        >>> TableEncoder({"url": Hashed(1000)}).fit(rows).cardinalities
        [1001]
    """

    buckets: int

    def __post_init__(self) -> None:
        check_count("buckets", self.buckets)
        if self.buckets > _MOST_BUCKETS:
            raise ValueError(
                f"Hashed takes at most {_MOST_BUCKETS:,} buckets, not {self.buckets:,}, as a "
                "model holds an embedding for each in memory. Pass fewer buckets."
            )


@codec_for(Hashed)
class _HashedCodec(Codec[Hashed]):
    takes = values.SCALARS
    hashes_values = True

    def id_counts(self, column: FittedColumn, vocabulary: Vocabulary | None) -> list[int]:
        return [1 + self.kind.buckets]

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        def ids_of(distinct: pa.Array) -> np.ndarray:
            hashes = hashing.of_values(counts.as_fitted(column.name, distinct, column.type))
            return (hashes % np.uint64(self.kind.buckets)).astype(np.int64) + 1

        return Encoded(ids=(values.by_distinct(array, ids_of),))
