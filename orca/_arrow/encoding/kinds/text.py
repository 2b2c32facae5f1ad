"""Columns of free text."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import words
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._arrow.encoding.sizes import require_memory

# A list is made as int64, and then copied as int32.
_BYTES_AN_ID = 12


@dataclass(frozen=True)
class Text(Kind):
    """Encodes free text, in any script, as the ids of its words and of their adjacent pairs.

    Ids come from a hash that is the same in every release. They are below 2**20, each counts once
    a row, and 0 pads the list. Case, punctuation and Unicode form do not count, but emoji, "!" and
    "?" are words.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import TableEncoder, Text
        >>> rows = pd.DataFrame({"review": ["Too small!", "too SMALL", None]})
        >>> encoder = TableEncoder({"review": Text()}).fit(rows)
        >>> [int((ids > 0).sum()) for ids in encoder.transform(rows)["review"]]
        [5, 3, 0]
    """


@codec_for(Text)
class _TextCodec(Codec[Text]):
    takes = ("text",)
    gives_id_list = True
    counts_words = True

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        assert column.words is not None
        length = column.words.length
        require_memory(
            len(array) * length * _BYTES_AN_ID,
            f"{len(array):,} rows of column {column.name!r} as {length:,} ids each",
            "Encode fewer rows at a time.",
        )
        lists = np.zeros((len(array), length), np.int64)
        cut_rows = 0
        for bags in words.bags(array):
            is_known = column.words.rows_by_id[bags.ids] > 0
            # What does not fit is dropped: first what training never saw, and then pairs.
            order = np.argsort(2 * bags.rows + ~is_known, kind="stable")
            sizes = bags.sizes
            places = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            fits = places < length
            lists[bags.span][bags.rows[fits], places[fits]] = bags.ids[order[fits]]
            cut_rows += np.count_nonzero(np.bincount(bags.rows[is_known]) > 2 * length)
        return Encoded(id_list=lists, cut_rows=int(cut_rows))
