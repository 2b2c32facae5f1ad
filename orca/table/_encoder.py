"""The encoder as users know it. The work is that of ``orca._arrow.encoding``."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from orca._arrow.encoding import counts, fitting
from orca._arrow.encoding.counts import Limits
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds import Kind
from orca._arrow.selection import Selection, parse_columns
from orca._runtime.arguments import check_count, suggest

if TYPE_CHECKING:
    import pandas


class TableEncoder:
    """Turns raw columns into ``numbers``, ``categories`` and further inputs by name.

    Args:
        columns: The kind of a column by name, instead of the one that its type gives it.
        min_count: Values that are rarer in the training rows get no id of their own.
        max_categories: How many values of a column get one at most.
        train_unseen: Whether an estimator gives a few training rows the ids for unseen and null
            in the place of their own, so that any embedding learns what to do with those.
    """

    def __init__(
        self,
        columns: Mapping[str, Kind] | None = None,
        *,
        min_count: int = 5,
        max_categories: int = 100_000,
        train_unseen: bool = True,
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
        self._encoding = Encoding(named, limits, train_unseen=bool(train_unseen))

    def fit(self, data: Any, feature_cols: Any = None, label_cols: Any = None) -> Self:
        """Learn from all rows, in the place of what it has learnt before, and return itself.

        Args:
            data: A Spark DataFrame, XShards, a pandas frame, or an Arrow table or dataset.
            feature_cols: The columns to encode. By default they are all but the labels.
            label_cols: The labels. A ``TableNet`` that you build yourself starts from their scale.
        """
        from orca._driver import standalone_encoder  # A served model needs none of the sources.

        fresh = dataclasses.replace(self._encoding, codes=None, vocabularies={}, labels=())
        named = parse_columns("feature_cols", feature_cols), parse_columns("label_cols", label_cols)
        self._encoding = standalone_encoder.fit(
            fresh, data, fitting.features_for(fresh, Selection(*named))
        )
        return self

    def transform(self, data: Any) -> Any:
        """Return a Spark DataFrame, a pandas frame or an Arrow table with its features encoded.

        ``numbers``, ``categories`` and the lists take their place. All other columns stay.
        """
        from orca._driver import standalone_encoder

        return standalone_encoder.transform(self._encoding, data)

    @property
    def num_numbers(self) -> int:
        """The width of ``numbers``: a value for each number and time, and then a flag for each."""
        return 2 * len(self._encoding.numeric)

    @property
    def cardinalities(self) -> list[int]:
        """How many ids each place of ``categories`` has, as ``nn.Embedding`` wants to know."""
        return [size for _, size in self._encoding.categories]

    def vocabulary(self, column: str) -> dict[Any, int]:
        """Return the id of each value of a column that has its own. They begin at 2."""
        owners = {code.name: code.owner for code in self._encoding.fitted if code.owner}
        if (column := str(column)) not in owners:
            raise ValueError(f"No column {column!r} has a vocabulary. {suggest(column, owners)}")
        known = self._encoding.vocabularies[owners[column]].values.to_pylist()
        return {value: number for number, value in enumerate(known, counts.FIRST)}

    def describe(self) -> "pandas.DataFrame":
        """Return a row for each column: its kind, its nulls and what was learnt of it."""
        import pandas

        frame = pandas.DataFrame(_described(self._encoding))
        return frame.astype({key: "Int64" for key in ("distinct", "ids") if key in frame})

    def __repr__(self) -> str:
        encoding = self._encoding
        state = "not fitted" if encoding.codes is None else f"fitted on {encoding.names}"
        return f"<TableEncoder, {state}>"

    def __getstate__(self) -> dict[str, Any]:
        return self._encoding.to_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._encoding = Encoding.from_state(state)


def as_encoder(encoding: Encoding) -> TableEncoder:
    """Return a new encoder around an encoding."""
    vars(encoder := TableEncoder()).update(_encoding=encoding)
    return encoder


def encoding_of(encoder: TableEncoder) -> Encoding:
    """Return an encoder's settings and what it has learnt."""
    if not isinstance(encoder, TableEncoder):
        raise TypeError(f"encoder must be an instance, as in TableEncoder(), not {encoder!r:.80}.")
    encoding: Encoding = vars(encoder)["_encoding"]
    return encoding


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
        if code.owner is not None:
            known = encoding.vocabularies[code.owner]
            found |= {"distinct": known.distinct, "ids": known.size, "rare": known.rare_share}
        yield row | found
