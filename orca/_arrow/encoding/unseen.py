"""Tracks unseen and null values during encoding, to warn of columns that carry no information."""

import collections
from collections.abc import Iterable

import numpy as np

from orca._arrow.encoding import counts
from orca._runtime.log import warn

# The fewest values that a column needs before it can be reported as mostly unseen.
_ENOUGH_VALUES = 10
# An all-null column is reported if its probability, at training's null rate, is below this.
_UNLIKELY = 1e-6
# Texts that are cut short are reported from this share on.
_MANY_TEXTS = 0.25


class Unseen:
    """Counts by column the values that have no id, and notes which columns have any value."""

    def __init__(self) -> None:
        self.unseen = collections.Counter[str]()
        self.present = collections.Counter[str]()
        # The rows that lost most of their ids to the length of their list.
        self.cut = collections.Counter[str]()
        self.rows = 0
        self.with_values: set[str] = set()

    def add(self, name: str, ids: np.ndarray) -> None:
        """Count some ids of a column."""
        self.unseen[name] += int(np.count_nonzero(ids == counts.UNSEEN))
        self.present[name] += int(np.count_nonzero(ids))

    def add_ids_of(self, other: "Unseen") -> None:
        """Count the ids that another has counted, but not its rows."""
        self.unseen.update(other.unseen)
        self.present.update(other.present)

    def add_cut(self, name: str, rows: int, cut: int) -> None:
        """Count some texts of a column, of which ``cut`` lost most of their ids."""
        self.present[name] += rows
        self.cut[name] += cut

    def add_rows(self, rows: int, with_values: Iterable[str]) -> None:
        """Count a batch of rows, in which these columns are not wholly null."""
        self.rows += rows
        self.with_values.update(with_values)

    @staticmethod
    def merged(parts: list["Unseen"]) -> "Unseen":
        """Return the sum of several ``Unseen`` counts."""
        whole = Unseen()
        for part in parts:
            whole.unseen.update(part.unseen)
            whole.present.update(part.present)
            whole.cut.update(part.cut)
            whole.add_rows(part.rows, part.with_values)
        return whole

    def warn_if_unseen(self, name: str, usual_share: float) -> None:
        """Warn if values without an id are far more common than they were in training."""
        present = self.present[name]
        if present >= _ENOUGH_VALUES and self.unseen[name] / present > max(0.5, usual_share + 0.25):
            warn(
                f"Most values of column {name!r} are unseen: the encoder has no id "
                "for them, so they all score alike. Spell them as at fit (see "
                "encoder.vocabulary), or fit on newer rows."
            )

    def warn_if_cut(self, name: str, length: int) -> None:
        """Warn if many texts lost most of their ids."""
        if self.cut[name] > _MANY_TEXTS * self.present[name]:
            warn(
                f"Many texts of column {name!r} are too long for its {length:,} ids a row, so the "
                "model gets less than half of their words and pairs. Shorten or split them, or "
                "fit a new encoder if training had only shorter ones."
            )

    def warn_if_null(self, name: str, usual_share: float) -> None:
        """Warn if several rows are all null, which training's share of nulls cannot explain."""
        if self.rows > 1 and name not in self.with_values and usual_share**self.rows < _UNLIKELY:
            warn(
                f"Column {name!r} is null in every row that was looked at, though it had values in "
                "training. The model has to do without it. Check the join or the cast that gives "
                "the column."
            )
