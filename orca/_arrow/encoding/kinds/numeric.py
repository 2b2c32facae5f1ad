"""Columns of numbers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import values
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for


@dataclass(frozen=True)
class Numeric(Kind):
    """Encodes a column as one scaled number.

    Each value is centred on the median, divided by the interquartile range, or by half the range if
    that is 0, and smoothly clipped to between -3 and 3. Null, NaN and infinity become 0, and set a
    flag.

    The quartiles are exact for up to 16,384 distinct values. Beyond that they come from a histogram
    with so many buckets.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Numeric, TableEncoder
        >>> rows = pd.DataFrame({"age": ["20", "30", "40"]})
        >>> TableEncoder({"age": Numeric()}).fit(rows).describe()["median"].tolist()
        [30.0]
    """


@codec_for(Numeric)
class _NumericCodec(Codec[Numeric]):
    takes = ("numbers", "booleans", "text", "durations", "times of day")
    reads_text_as = "numbers"
    gives_number = True

    def numbers(self, name: str, array: pa.Array) -> np.ndarray:
        return values.numbers(name, array)

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        return Encoded(number=values.floats(column.name, array))
