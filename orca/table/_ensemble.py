"""TableEnsemble, the model that ``Estimator.from_table`` trains."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from orca._arrow.encoding.sizes import require_memory
from orca._model.ensemble import Ensemble, MemberSettings
from orca._model.label_scale import UnboundedOutput
from orca._runtime.arguments import check_count, check_dropout
from orca.table._encoder import encoding_of
from orca.table._input import warn_of_unscaled
from orca.table._members import Columns, _TableMembers
from orca.table._net import _Units

# They range from settings for a weak signal in much noise to those for a strong, fine one. The
# first few span that range too, as a large table gets only those.
_SETTINGS = (
    MemberSettings(4e-3, 0, 0.15, 0.04, 0.17, 0.2, 0.2, 0.1),
    MemberSettings(6e-3, 0.017, 0.15, 0.027, 0.07, 0.4, 0, 0),
    MemberSettings(6e-3, 0, 0.15, 0.035, 0.04, 0.15, 0.03, 0),
    MemberSettings(8e-3, 0, 0.7, 0.03, 0.35, 0, 0.1, 0.06),
    MemberSettings(6e-3, 0.03, 0.2, 0.015, 0.1, 0.1, 0.15, 0.03),
    MemberSettings(6e-3, 0.035, 0.15, 0.027, 0.07, 0.2, 0, 0),
    MemberSettings(6e-3, 0, 0.3, 0.015, 0.3, 0.1, 0.35, 0.08),
    MemberSettings(6e-3, 0.017, 0.15, 0.027, 0.07, 0, 0.07, 0),
)
_WIDTH = 128
_DEPTH = 2
# By default all members together have at most this many weights, unless one alone has more. A
# table's weights count less, as a row passes through only a few of them.
_MOST_WEIGHTS = 4_000_000
_TABLE_WEIGHTS_SHARE = 1 / 4
# A weight, its gradient, two moments, its average, the kept copy and one update.
_BYTES_A_WEIGHT = 7 * 4


class TableEnsemble(Ensemble, UnboundedOutput):
    """Several small networks with different settings, which predict as a mixture.

    ``Estimator.from_table`` builds and trains it. For a classification it outputs the logarithm of
    each class's probability, and otherwise each label in the form that the loss expects.

    A ``fit`` chooses the members on 15% of the training rows: up to 30% of a small table, and at
    most about 30,000 rows. Under ``Latest`` those are the latest rows, after a ``gap`` of their
    own, if the times are fine enough. Otherwise they are drawn by a hash, from each class or as
    whole groups of ``group_col``. With few rows the mixture spreads over more members, as the
    choice is then a matter of luck.

    The chosen members are trained afresh on all rows, each for as many epochs as served it best. If
    a limit leaves no room for that, they go on from their weights in a shorter refit.
    ``time_limit`` counts from the call of ``fit``, which always takes one step and scores it, and
    so can overrun a very short limit. ``resume=True`` continues a fit that ran out of time. A later
    ``fit`` searches on from the mixture's members, and refits from their best weights.

    By default, a step of all workers together takes a 32nd of the rows, from 16 to 1,024, and up to
    4,096 beyond a million rows. ``config["lr"]`` scales all members' rates, and 0.005 leaves them
    as they are. The estimator's ``loss`` also chooses the members. To train without any random
    masks, pass ``config={"dropout": 0}`` and ``TableEncoder(train_unseen=False)``.

    The members together have about 4 million weights at most, with those of categories and words
    counting a quarter. A later ``fit`` adds no ids if that would mean fewer members or smaller
    embeddings. The ensemble cannot be part of another model.

    Attributes:
        shares: Each member's share of the mixture.

    Examples:
        >>> import pandas as pd
        >>> from orca.learn.pytorch import Estimator
        >>> rows = pd.DataFrame({"rooms": range(100), "rent": range(0, 5000, 50)})
        >>> with Estimator.from_table("regression", config={"members": 3}, backend="local") as est:
        ...     history = est.fit(rows, epochs=2, label_cols="rent")
        >>> model = est.get_model()
        >>> type(model).__name__, len(model.shares)
        ('TableEnsemble', 3)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Build the members.

        Args:
            config: The estimator's config. You may set ``members`` (default 8, and fewer for a
                very large table), each member's ``width`` (128) and ``depth`` (2), and
                ``dropout``, which replaces their own. With 0 they drop no columns either. The
                estimator adds ``encoder`` and any ``classes``.
        """
        super().__init__()
        if "encoder" not in config:
            raise ValueError("TableEnsemble needs an encoder. Use Estimator.from_table.")
        check_config(config)
        encoding = encoding_of(config["encoder"])
        columns = Columns.of(encoding)
        warn_of_unscaled(encoding)
        self.units = None if "classes" in config else _Units(encoding.labels)
        outputs = len(config["classes"]) if self.units is None else self.units.width
        layer_sizes = [config.get("width", _WIDTH)] * config.get("depth", _DEPTH) + [outputs]
        count = self._member_count(columns, layer_sizes, config.get("members"))
        self.members = _TableMembers(columns, _settings(count, config.get("dropout")), layer_sizes)
        self.kept = copy.deepcopy(self.members).requires_grad_(False)
        self.register_buffer("shares", torch.full((count,), 1 / count))
        self.register_buffer("prior", torch.zeros(outputs))
        self.register_buffer("is_trained", torch.tensor(False))

    def _member_count(self, columns: Columns, layer_sizes: list[int], asked: int | None) -> int:
        sizes = itertools.pairwise([columns.width, *layer_sizes])
        dense = columns.number_weights + sum(map(math.prod, sizes))
        in_tables = columns.table_weights
        fitting = int(_MOST_WEIGHTS / (dense + _TABLE_WEIGHTS_SHARE * in_tables))
        count = asked or min(max(fitting, 1), len(_SETTINGS))
        table = f"{columns.embedded:,} column(s) and {columns.table_rows:,} categories and words"
        require_memory(
            count * (dense + in_tables) * _BYTES_A_WEIGHT,
            f"Training {count} member(s) for {table}",
            'Lower config["members"], or the encoder\'s max_categories.',
        )
        if not asked and count < len(_SETTINGS):
            self.notice = (
                f"To bound its memory for {table}, the ensemble has {count} instead of "
                f'{len(_SETTINGS)} members. Pass config={{"members": ...}} to choose.'
            )
        return count

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor, **others: Any) -> Any:
        """Compute the outputs for one batch.

        Args:
            numbers: The encoder's matrix of scaled numbers and null flags.
            categories: The encoder's matrix of ids.
            **others: The id lists, the vectors and the passed-through columns, by name.

        Returns:
            A tensor of shape ``(rows, outputs)``. In training mode it has one for each member, as
                ``(members, rows, outputs)``.
        """
        if not self.training:
            return self.mix(self.kept(numbers, categories, others), self.shares)
        scores = self.members(numbers, categories, others)
        return scores + self.prior if self.units is None else self.units(scores)

    def mix(self, scores: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Return the mixture of the members' scores: of their probabilities, for classes.

        Args:
            scores: What the members return, as ``(members, rows, outputs)``.
            shares: Each member's share.

        Returns:
            A tensor of shape ``(rows, outputs)``.
        """
        scores = scores.to(shares.dtype)
        shares = shares[:, None, None]
        if self.units is not None:
            return self.units((scores * shares).sum(0))
        probabilities = ((scores + self.prior).softmax(2) * shares).sum(0)
        return probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()


def check_config(config: Mapping[str, Any]) -> None:
    """Raise unless the ensemble's keys of a config have valid values."""
    for key in ("members", "width", "depth"):
        check_count(f'config["{key}"]', config.get(key, 1))
    check_dropout(config.get("dropout", 0))


def _settings(count: int, dropout: float | None) -> list[MemberSettings]:
    settings = list(itertools.islice(itertools.cycle(_SETTINGS), count))
    if dropout is None:
        return settings
    if dropout == 0:
        return [each._replace(dropout=0, column_dropout=0) for each in settings]
    return [each._replace(dropout=dropout) for each in settings]
