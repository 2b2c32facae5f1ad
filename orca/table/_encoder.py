"""The public TableEncoder, a thin wrapper around ``orca._arrow.encoding``."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from orca._arrow.encoding import counts, fitting
from orca._arrow.encoding.counts import Limits
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.histogram import Spread
from orca._arrow.encoding.kinds import Kind
from orca._arrow.selection import Selection, parse_columns
from orca._runtime.arguments import check_count, suggest
from orca.table._text_model import TextModel

if TYPE_CHECKING:
    import pandas


class TableEncoder:
    """Turns a table's raw columns into tensors for a model.

    Numbers and times are scaled into one float matrix, ``numbers``. Categories become ids in one
    integer matrix, ``categories``. Lists, vectors and passed-through columns keep their own names.
    An estimator that is given ``encoder=TableEncoder()`` fits a copy of it on the training rows.

    The fitted copy is ``estimator.encoder``. What it learns does not depend on the order of rows.
    Counts are exact, and go to disk if they outgrow ``worker_memory``. A later call may bring
    another type of the same family, such as floats for integers. An estimator's
    ``handle_invalid="skip"`` applies to an encoded column only if a dict names that column.

    The default features leave out a pandas index that a file holds as a column, such as
    ``__index_level_0__`` or ``Unnamed: 0``. Spark does not show which named column was an index, so
    there drop it yourself.

    With ``train_unseen``, each epoch hides the id in about 20 rows of each value, and in at least
    0.5% of a column. The seed fixes which. Validation and prediction get the true ids.

    With ``grow``, new values that reach ``min_count`` get ids after the old ones, up to
    ``max_categories``. No value scores differently until the first step, except times after the old
    range. Under a task's default optimizer the new weights learn 4 times as fast as the rest, which
    fades over 1,000 steps. The model grows only if it still predicts exactly as before, so not if
    its embeddings' width or its outputs follow the number of ids. These add no ids: validation
    rows, a search's trials, a resumed or restarted fit, and a new estimator's first ``fit`` with a
    fitted encoder.

    Args:
        columns: A dict from column name to kind, such as ``{"zip": Categorical()}``. Other
            columns get the default kind for their type.
        min_count: How often a value must occur in the training rows to get its own id.
        max_categories: The most values of one column that get their own id.
        train_unseen: Whether an estimator replaces a few ids in the training rows with the ids
            for unseen and null values, so that the model learns embeddings for those too. It
            also hides the day of some times, so that the model learns to score later dates.
        grow: Whether an estimator's later ``fit`` gives ids to values that have become frequent.
            False keeps the encoder as the first one left it.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import TableEncoder
        >>> rows = pd.DataFrame({"age": [20, 30, 40], "city": ["Oslo", "Rome", "Rome"]})
        >>> encoder = TableEncoder(min_count=1).fit(rows)
        >>> encoder.vocabulary("city")
        {'Rome': 2, 'Oslo': 3}
        >>> sorted(encoder.transform(rows).columns)
        ['categories', 'numbers']
    """

    def __init__(
        self,
        columns: Mapping[str, Kind] | None = None,
        *,
        min_count: int = 5,
        max_categories: int = 100_000,
        train_unseen: bool = True,
        grow: bool = True,
    ) -> None:
        check_count("min_count", min_count)
        check_count("max_categories", max_categories)
        given = {} if columns is None else columns
        if not (isinstance(given, Mapping) and all(isinstance(k, Kind) for k in given.values())):
            raise TypeError(
                f'columns takes kinds by name, as in {{"zip": Categorical()}}, not {columns!r}. '
                "To choose the columns, pass feature_cols to fit."
            )
        named = {str(name): kind for name, kind in given.items()}
        limits = Limits(int(min_count), int(max_categories))
        self._encoding = Encoding(named, limits, train_unseen=bool(train_unseen), grow=bool(grow))

    def fit(self, data: Any, feature_cols: Any = None, label_cols: Any = None) -> Self:
        """Learn the scales and vocabularies from all rows, replacing any earlier fit.

        Args:
            data: A Spark DataFrame, XShards, a pandas frame, an Arrow table or dataset, or a
                ``deltalake.DeltaTable``.
            feature_cols: The columns to encode. The default is all except the labels.
            label_cols: The label columns. A ``TableNet`` that you build yourself takes the
                initial scale of its outputs from them.

        Returns:
            This encoder.
        """
        from orca._driver import standalone_encoder  # A served model needs none of the sources.

        fresh = dataclasses.replace(self._encoding, codes=None, vocabularies={}, labels=())
        named = parse_columns("feature_cols", feature_cols), parse_columns("label_cols", label_cols)
        self._encoding = standalone_encoder.fit(
            fresh, data, fitting.features_for(fresh, Selection(*named))
        )
        return self

    def transform(self, data: Any) -> Any:
        """Encode the feature columns of a table.

        Args:
            data: A Spark DataFrame, a pandas frame or an Arrow table.

        Returns:
            A table of the same type, in which ``numbers``, ``categories``, the lists and the
                vectors replace the feature columns. All other columns are kept.
        """
        from orca._driver import standalone_encoder

        return standalone_encoder.transform(self._encoding, data)

    @property
    def num_numbers(self) -> int:
        """The width of ``numbers``: one value per number or time, then one null flag for each."""
        return 2 * len(self._encoding.numeric)

    @property
    def cardinalities(self) -> list[int]:
        """The number of ids in each column of ``categories``, for sizing an ``nn.Embedding``."""
        return [size for _, size in self._encoding.categories]

    def vocabulary(self, column: str) -> dict[Any, int]:
        """Return the ids of a column's values.

        Args:
            column: The name of a ``Categorical`` or ``CategoryList`` column, or of such a field
                of a ``Sequence``, as in ``"history.shop"``.

        Returns:
            A dict from value to id. Ids start at 2, as 0 is null and 1 is a rare or unseen value.
        """
        encoding = self._encoding
        found = {
            name: encoding.all_vocabularies[code.owner]
            for name, code in encoding.all_columns.items()
            if code.owner
        }
        if (column := str(column)) not in found:
            raise ValueError(f"No column {column!r} has a vocabulary. {suggest(column, found)}")
        known = found[column].values.to_pylist()
        return {value: number for number, value in enumerate(known, counts.FIRST)}

    def describe(self) -> "pandas.DataFrame":
        """Return a pandas frame with each column's kind, null count and fitted statistics."""
        import pandas

        frame = pandas.DataFrame(_described(self._encoding))
        whole = ("distinct", "ids", "length", "places")
        return frame.astype({key: "Int64" for key in whole if key in frame})

    def __repr__(self) -> str:
        encoding = self._encoding
        state = "not fitted" if encoding.codes is None else f"fitted on {encoding.names}"
        return f"<TableEncoder, {state}>"

    def __getstate__(self) -> dict[str, Any]:
        return self._encoding.to_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._encoding = encoding_from_state(state)


def encoding_from_state(state: dict[str, Any]) -> Encoding:
    """Rebuild an encoding from the result of its ``to_state``."""
    return Encoding.from_state(state, TextModel)


def as_encoder(encoding: Encoding) -> TableEncoder:
    """Wrap an encoding in a new TableEncoder."""
    encoder = TableEncoder()
    encoder._encoding = encoding  # noqa: SLF001
    return encoder


def encoding_of(encoder: TableEncoder) -> Encoding:
    """Return the encoding inside a TableEncoder: its settings and its fitted state."""
    if not isinstance(encoder, TableEncoder):
        raise TypeError(f"encoder must be an instance, as in TableEncoder(), not {encoder!r:.80}.")
    return encoder._encoding  # noqa: SLF001


def _described(encoding: Encoding) -> Iterator[dict[str, object]]:
    for code in encoding.fitted:
        kind = code.kind
        spread = code.spread
        row = {"column": code.name, "kind": type(kind).__name__, "type": str(code.type)}
        found: dict[str, object] = {"rows": code.rows, "nulls": code.nulls}
        if code.codec.zone is not None:
            found["zone"] = code.codec.zone
        elif spread is not None and code.nulls < code.rows:
            least, _, median, _, greatest = spread.quartiles
            found |= {"min": least, "median": median, "max": greatest, "scale": spread.scale}
        elif code.places is not None:
            found |= _described_places(code.places.spreads)
        if code.owner is not None:
            known = encoding.vocabularies[code.owner]
            found |= {"distinct": known.distinct, "ids": known.size, "rare": known.rare_share}
        if code.words is not None:
            seen = np.count_nonzero(code.words.rows_by_id)
            size = encoding.list_sizes[code.name]
            found |= {"distinct": seen, "ids": size, "length": code.words.length}
        if code.embedder is not None:
            found |= {"model": code.codec.model, "length": code.embedder.width}
        if code.events is not None:
            found["length"] = code.events.length
        yield row | found
        if code.events is not None:
            yield from _described(encoding.sequences[code.name])


def _described_places(spreads: list[Spread]) -> dict[str, object]:
    """Return the range of all places, and the median of their medians and of their scales."""
    return {
        "min": min(each.quartiles[0] for each in spreads),
        "median": statistics.median(each.quartiles[2] for each in spreads),
        "max": max(each.quartiles[-1] for each in spreads),
        "scale": statistics.median(each.scale for each in spreads),
        "places": len(spreads),
    }
