"""Columns that hold an array of categories in each row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._arrow.encoding.sizes import require_memory
from orca._runtime.arguments import check_count

# Beyond this, one batch of lists takes tens of gigabytes.
_MOST_IDS_A_ROW = 1 << 20
# Making a list's ids takes a few arrays of int64 at once.
_BYTES_AN_ID = 32


@dataclass(frozen=True)
class CategoryList(Kind):
    """Encodes an array as the ids of its last ``length`` values, padded at the end with 0.

    It is the default for arrays of strings, with the length of the longest row, up to 32. A
    ``length`` that you give may be up to 2**20. An embedding of your own needs two more rows than
    the column's vocabulary has entries.

    Args:
        length: The number of ids in each encoded row.
        share: Another column to share a vocabulary with. It is built from the values of both.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import CategoryList, TableEncoder
        >>> rows = pd.DataFrame({"tags": [["new", "sale"], ["new"]]})
        >>> encoder = TableEncoder({"tags": CategoryList(3)}, min_count=1).fit(rows)
        >>> [ids.tolist() for ids in encoder.transform(rows)["tags"]]
        [[2, 3, 0], [2, 0, 0]]
    """

    length: int
    share: str | None = None

    def __post_init__(self) -> None:
        check_count("length", self.length)
        if self.length > _MOST_IDS_A_ROW:
            raise ValueError(
                f"CategoryList takes a length of at most {_MOST_IDS_A_ROW:,}, not {self.length:,}, "
                "as every row is filled up to it in memory. Pass the length of the longest row."
            )


@codec_for(CategoryList)
class _CategoryListCodec(Codec[CategoryList]):
    takes = tuple(f"arrays of {each}" for each in values.SCALARS)
    gives_id_list = True

    def vocabulary_owner(self, name: str) -> str:
        return self.kind.share or name

    def counted_values(self, array: pa.Array) -> pa.Array:
        return array.flatten()

    def sized_for(self, shapes: list[arrays.Shape]) -> CategoryList:
        longest = max((shape[0] for shape in shapes), default=1)
        return CategoryList(max(min(longest, self.kind.length), 1))

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        assert vocabulary is not None
        length = self.kind.length
        require_memory(
            len(array) * length * _BYTES_AN_ID,
            f"{len(array):,} rows of column {column.name!r} as CategoryList({length})",
            "Give it a smaller length.",
        )
        if not arrays.is_list(array.type):  # All its rows are null.
            return Encoded(id_list=np.zeros((len(array), length), np.int64))

        ids = vocabulary.lenient_ids(column.name, array.flatten())
        sizes = arrays.lengths(array)
        kept = np.minimum(sizes, length)[:, None]
        places = np.arange(length)
        # Positions past the end of a row get index -1, where the padding id is appended.
        sources = np.where(places < kept, np.cumsum(sizes)[:, None] - kept + places, -1)
        return Encoded(id_list=np.append(ids, counts.NULL)[sources])
