"""Columns whose frequent values each get an id."""

from dataclasses import dataclass

import pyarrow as pa

from orca._arrow.encoding import values
from orca._arrow.encoding.counts import Limits, Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._runtime.arguments import check_count


@dataclass(frozen=True)
class Categorical(Kind):
    """Encodes each value as an id from a vocabulary.

    Null is 0, and a rare or unseen value is 1. The other ids start at 2, most frequent first, with
    ties ordered by value. It is the default for strings, booleans, and pandas' categories and bins.

    A rare or unseen value that differs from a known one only in case, spaces or Unicode form takes
    that one's id, so ``"PRO "`` scores as ``"pro"``. If two known values differ only in case, as
    ``mW`` and ``MW`` do, case counts in that whole column. The same goes for spaces and for the
    form.

    Args:
        min_count: How often a value must occur to get its own id. None uses the encoder's setting.
        max_categories: The most values that get their own id. None uses the encoder's setting.
        share: Another column to share a vocabulary with. It is built from the values of both.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Categorical, TableEncoder
        >>> rows = pd.DataFrame({"zip": [10115, 10115, 80331]})
        >>> TableEncoder({"zip": Categorical(min_count=2)}).fit(rows).vocabulary("zip")
        {10115: 2}
    """

    min_count: int | None = None
    max_categories: int | None = None
    share: str | None = None

    def __post_init__(self) -> None:
        check_count("min_count", self.min_count, optional=True)
        check_count("max_categories", self.max_categories, optional=True)
        if self.share is not None and (self.min_count or self.max_categories):
            raise ValueError(
                f"With share={self.share!r}, min_count and max_categories are those of that "
                "column. Set them there."
            )


@codec_for(Categorical)
class _CategoricalCodec(Codec[Categorical]):
    takes = values.SCALARS

    def vocabulary_owner(self, name: str) -> str:
        return self.kind.share or name

    def limits(self, usual: Limits) -> Limits:
        min_count = self.kind.min_count or usual.min_count
        max_categories = self.kind.max_categories or usual.max_categories
        return Limits(min_count, max_categories)

    def id_counts(self, column: FittedColumn, vocabulary: Vocabulary | None) -> list[int]:
        assert vocabulary is not None
        return [vocabulary.size]

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        assert vocabulary is not None
        return Encoded(ids=(vocabulary.lenient_ids(column.name, array),))
