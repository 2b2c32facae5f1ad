"""Columns of free text."""

import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import words
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Embedder, Encoded, FittedColumn, Kind, codec_for
from orca._arrow.encoding.sizes import require_memory
from orca._arrow.encoding.word_counts import FittedWords

# A list is made as int64, and then copied as int32.
_BYTES_AN_ID = 12


@dataclass(frozen=True)
class Text(Kind):
    """Encodes free text, in any script, as the ids of its words and of their adjacent pairs.

    Ids come from a hash that is the same in every release. They are below 2**20, each counts once
    a row, and 0 pads the list. Case, punctuation and Unicode form do not count, but emoji, "!" and
    "?" are words. So are other symbols, and each character of Chinese, Japanese, Thai and other
    scripts without spaces.

    For orca's own models, it is the default for a column with over 20 distinct values, if those are
    over half as many as the rows that are not blank, and mostly have several words.

    Only a text's first 64 KiB are read. The list has room for 99% of the training texts, but for at
    most four times the mean, and for 32 to 2,048 ids of 4 bytes each. A text that does not fit
    loses first the ids that training never saw, and then pairs. orca warns if over a quarter of the
    texts lose most of their known ids.

    With ``model``, a text is cut at that model's limit, and no prefix such as E5's ``query:`` is
    added. Blank texts give zeros, and 16 fixed texts set the centre and the scale. A call embeds
    each row once, on the CPU. The driver reads the model when the encoder is fitted, and never runs
    code that comes with it. From then on checkpoints and exports hold its files, so a change on the
    hub changes no prediction. An ONNX file takes the ids or the embedding as an input.

    Args:
        model: The name or the folder of a Hugging Face model, which needs the extra ``text``. The
            column then gives that frozen model's embedding instead of ids: the mean over the
            text's tokens, centred and scaled, or zeros for null. A fitted encoder holds the model.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import TableEncoder, Text
        >>> rows = pd.DataFrame({"review": ["Too small!", "too SMALL", None]})
        >>> encoder = TableEncoder({"review": Text()}).fit(rows)
        >>> [int((ids > 0).sum()) for ids in encoder.transform(rows)["review"]]
        [5, 3, 0]
    """

    model: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, os.PathLike):
            object.__setattr__(self, "model", os.fspath(self.model))
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise TypeError(
                f"model must be a Hugging Face model's name or folder, not {self.model!r:.80}."
            )


@codec_for(Text)
class _TextCodec(Codec[Text]):
    takes = ("text",)

    def __init__(self, kind: Text) -> None:
        super().__init__(kind)
        self.gives_id_list = kind.model is None
        self.counts_words = kind.model is None

    @property
    def model(self) -> str | None:
        return self.kind.model

    def vector_width(self, column: FittedColumn) -> int:
        return 0 if column.embedder is None else column.embedder.width

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        if column.embedder is not None:
            return Encoded(vector=_embedded(column.embedder, array))
        assert column.words is not None
        return _hashed(column.name, column.words, array)


def _hashed(name: str, fitted: FittedWords, texts: pa.Array) -> Encoded:
    length = fitted.length
    require_memory(
        len(texts) * length * _BYTES_AN_ID,
        f"{len(texts):,} rows of column {name!r} as {length:,} ids each",
        "Encode fewer rows at a time.",
    )
    lists = np.zeros((len(texts), length), np.int64)
    cut_rows = 0
    for bags in words.bags(texts):
        is_known = fitted.rows_by_id[bags.ids] > 0
        # What does not fit is dropped: first what training never saw, and then pairs.
        order = np.argsort(2 * bags.rows + ~is_known, kind="stable")
        sizes = bags.sizes
        places = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        fits = places < length
        lists[bags.span][bags.rows[fits], places[fits]] = bags.ids[order[fits]]
        cut_rows += int(np.count_nonzero(np.bincount(bags.rows[is_known]) > 2 * length))
    return Encoded(id_list=lists, cut_rows=cut_rows)


def _embedded(embedder: Embedder, texts: pa.Array) -> np.ndarray:
    """Return each row's embedding, or zeros for a blank. Equal texts are computed once."""
    coded = words.beginnings(texts).dictionary_encode()
    distinct = [each.decode(errors="replace") for each in coded.dictionary.to_pylist()]
    present = [place for place, each in enumerate(distinct) if each.strip()]
    vectors = np.zeros((len(distinct), embedder.width), np.float32)
    if present:
        vectors[present] = embedder.embed([distinct[place] for place in present])
    return vectors[coded.indices.to_numpy()]
