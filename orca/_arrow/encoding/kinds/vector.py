"""Columns that hold an array of numbers, of one length, in each row."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._arrow.encoding.kinds.passthrough import Passthrough
from orca._arrow.encoding.places import MOST_PLACES
from orca._arrow.encoding.sizes import require_memory
from orca.errors import DataError

# A sparse row is made dense as float64, and scaled into float32.
_BYTES_A_VALUE = 12


@dataclass(frozen=True)
class Vector(Kind):
    """Encodes an array of numbers, or a Spark ML vector, by scaling each place as ``Numeric`` does.

    The model gets one flat float vector a row, by the column's name. All rows must have one shape,
    of at most 4,096 values, and longer arrays default to ``Passthrough``. The vector is held dense,
    at 4 bytes a place. Integers are quantities, so use a ``CategoryList`` for ids. Beyond 64 places
    the quartiles are coarser, as all places share 2**20 buckets.

    Null, NaN and infinity become 0. Where training had such gaps, ``categories`` has flags for
    them, with 0 for missing and 1 for present. There is one for null rows, and one for each of the
    up to 64 places with the most gaps of their own.

    The encoder's ``describe`` gives the number of ``places``, their range, and the median of their
    medians and scales.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import TableEncoder, Vector
        >>> rows = pd.DataFrame({"sales": [[100, 5], [200, 5], [300, 5]]})
        >>> encoded = TableEncoder({"sales": Vector()}).fit(rows).transform(rows)
        >>> [[round(value, 2) for value in row.tolist()] for row in encoded["sales"]]
        [[-0.95, 0.0], [0.0, 0.0], [0.95, 0.0]]
    """


@codec_for(Vector)
class _VectorCodec(Codec[Vector]):
    takes = ("arrays of numbers", "arrays of booleans")
    scales_places = True

    def accepts(self, family: str) -> bool:
        return bool(re.fullmatch("(arrays of )+(numbers|booleans)", family))

    def sized_for(self, shapes: list[arrays.Shape]) -> Kind:
        if len(shapes) == 1 and math.prod(shapes[0]) > MOST_PLACES:
            return Passthrough()
        return self.kind

    def vector_width(self, column: FittedColumn) -> int:
        return 0 if column.places is None else len(column.places.spreads)

    def id_counts(self, column: FittedColumn, vocabulary: Vocabulary | None) -> list[int]:
        if column.places is None:
            return []
        return [2] * (bool(column.nulls) + len(column.places.flagged))

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        places = column.places
        if places is None or column.shape is None:  # It had no value in training.
            return Encoded()
        width = len(places.spreads)
        require_memory(
            len(array) * width * _BYTES_A_VALUE,
            f"{len(array):,} rows of column {column.name!r} as a Vector() of {width:,} places",
            "Encode fewer rows at a time, or make it a Passthrough().",
        )
        dense = arrays.to_dense(array, column.shape).reshape(len(array), width)
        flags = list(np.isfinite(dense[:, places.flagged]).T)
        if column.nulls:
            flags.insert(0, np.isfinite(dense).any(1))
        ids = tuple(each.astype(np.int64) for each in flags)
        return Encoded(ids=ids, vector=places.scaled(dense))


def shape_of(name: str, held: pa.DataType, shapes: list[arrays.Shape]) -> arrays.Shape:
    """Return the one shape of a ``Vector`` column's rows. Raise if they have none that suits."""
    if len(shapes) > 1:
        first, last = ("x".join(map(str, shape)) for shape in shapes)
        remedy = "Fill them up to one length with nulls, and give None for a row without values."
        if arrays.holds_whole(held) and not arrays.is_list(held.value_type):
            remedy = (
                f"If they hold ids, pass columns={{{name!r}: CategoryList({shapes[-1][0]})}} to "
                "the encoder. If they hold quantities, fill them up to one length with nulls."
            )
        raise DataError(
            f"Column {name!r} has arrays of different lengths, {first} and {last}, so it cannot be "
            f"a Vector(). {remedy}"
        )
    width = math.prod(shapes[0])
    if width > MOST_PLACES:
        raise DataError(
            f"Column {name!r} has {width:,} values a row, and Vector() takes at most "
            f"{MOST_PLACES:,}. Scale them yourself, and make it a Passthrough()."
        )
    return shapes[0]
