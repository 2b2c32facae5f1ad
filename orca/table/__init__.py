"""From a raw table to a model: an encoder for its columns, and a network that takes them.

## Default kinds

A column's type gives it a kind, unless ``TableEncoder`` names one. ``Text`` and ``Vector`` are
defaults only with ``from_table``, or with the class ``TableNet`` itself as the model and no
``preprocess``. A subclass, a creator such as ``lambda config: TableNet(config)``, and an encoder
that you fit by itself get ``Categorical`` and ``Passthrough`` instead. A fitted encoder keeps its
kinds, whichever model gets it.

## Numbers and dates as text

All training rows decide how a column of strings without a kind is read, and scoring reads it in the
same way.

- Numbers such as ``12``, ``-0.5`` or ``1e6`` are ``Numeric``. If all are whole and have one length
  of five digits or more, orca warns that they may be postcodes.
- Whole numbers that mostly repeat, as ids do, are ``Categorical``, with a warning. If about half of
  them repeat, you must name the kind.
- Times that begin with the year, such as ``2026-03-01`` or ``2026/03/01 14:30:00+01:00``, are
  ``Calendar``.
- Any code such as ``007``, ``+4915112345678`` or one of over 15 digits makes the column
  ``Categorical``.
- Numbers or dates mixed with values like ``1,234``, ``$5``, ``01/02/2026`` or ``refused`` are a
  ``DataError``. With few distinct values they are ``Categorical``, with a warning.

Among numbers and times, these are null, in upper or lower case: empty text, ``NA``, ``N/A``,
``#N/A``, ``<NA>``, ``NaN``, ``NaT``, ``null``, ``None``, ``-``, ``?``, and an ``N`` after a
backslash.

## Warnings

Fitting warns of a column that is all null, that has a different value in nearly every row, or whose
known values differ only in case or spaces. Naming the column's kind silences the last two.

Scoring warns of a column that is mostly unseen, or that is all null though it had values in
training. An estimator's ``transform`` judges that from the first 200 rows. For a stream, the
warning is only in the executors' logs.
"""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._arrow.encoding.kinds import (
        Calendar,
        Categorical,
        CategoryList,
        Hashed,
        Numeric,
        Passthrough,
        Sequence,
        Text,
        Vector,
    )
    from orca.table._encoder import TableEncoder
    from orca.table._ensemble import TableEnsemble
    from orca.table._input import TableInput
    from orca.table._net import TableNet

__all__ = [
    "Calendar",
    "Categorical",
    "CategoryList",
    "Hashed",
    "Numeric",
    "Passthrough",
    "Sequence",
    "TableEncoder",
    "TableEnsemble",
    "TableInput",
    "TableNet",
    "Text",
    "Vector",
]
_HOMES = {
    "TableEncoder": "._encoder",
    "TableEnsemble": "._ensemble",
    "TableInput": "._input",
    "TableNet": "._net",
}
__getattr__, __dir__ = lazy.exports(
    __name__, dict.fromkeys(__all__, "orca._arrow.encoding.kinds") | _HOMES
)
