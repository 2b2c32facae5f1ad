"""Columns that the encoder leaves as they are."""

from dataclasses import dataclass

from orca._arrow.encoding.kinds.base import Codec, Kind, codec_for


@dataclass(frozen=True)
class Passthrough(Kind):
    """Leaves a column unencoded. The model gets it by name, as it would without an encoder.

    Its values are not scaled, and sparse vectors stay sparse. A ``preprocess`` gets it beside the
    encoded columns, so a tokenizer can read a text column in this way.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Passthrough, TableEncoder
        >>> rows = pd.DataFrame({"age": [20, 30], "review": ["Good", "Too small"]})
        >>> TableEncoder({"review": Passthrough()}).fit(rows).transform(rows)["review"].tolist()
        ['Good', 'Too small']
    """


@codec_for(Passthrough)
class _PassthroughCodec(Codec[Passthrough]):
    passes_through = True
