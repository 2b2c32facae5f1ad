"""Replaces a few training ids by those for unseen and null, so that embeddings learn them.

It also hides the day of some rows' times, as the encoder does outside the trained range.

Whether an id is replaced follows from a hash of the seed, the pass, the row and the column. So it
is the same whichever batch or process takes the row, and after a restart.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS, Encoding
from orca._arrow.encoding.kinds import sequence
from orca._arrow.encoding.kinds.base import FittedColumn
from orca._arrow.encoding.kinds.calendar import learnt_ids
from orca._arrow.encoding.preparation import encoded_name
from orca._batches.tensors import HeldTensor

# About this many rows of each value are masked in a pass, so a new value scores like a rare one.
_ROWS_A_VALUE = 20
# A column with few values still has this many rows masked, within the two shares below.
_ROWS_A_COLUMN = 100
_LEAST_SHARE = 0.005
_GREATEST_SHARE = 0.05
# The share of the rows in which a time's day is hidden.
_HIDDEN_DAYS = 0.25
# Probabilities and random numbers are scaled to integers, on which this stands for 1.
_CERTAIN = 1 << 24

# Takes a tensor, its rows' global numbers and the pass's seed, and returns the masked tensor.
Mask = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]


@dataclass(frozen=True)
class Draw:
    """The seed of one pass, and the rows' global numbers, which are ``first + stride * index``."""

    seed: int
    first: int
    stride: int


@dataclass(frozen=True)
class _Place:
    """How one column of ids is masked."""

    # The probability of masking each id. The last entry applies to all greater ids too.
    chances: np.ndarray
    # A masked id becomes either of these, with equal odds.
    stand_ins: tuple[int, int]


class IdMask:
    """Masks a tensor of ids, with one ``_Place`` for each column or a single one for all."""

    def __init__(self, name: str, places: list[_Place]) -> None:
        self._salt = zlib.crc32(name.encode())
        sizes = torch.tensor([len(place.chances) for place in places])
        chances = np.concatenate([place.chances for place in places])
        self._chances = torch.from_numpy((chances * _CERTAIN).astype(np.int32))
        self._offsets = sizes.cumsum(0) - sizes
        self._last_ids = sizes - 1
        self._stand_ins = torch.tensor([place.stand_ins for place in places])

    def __call__(self, ids: torch.Tensor, rows: torch.Tensor, seed: int) -> torch.Tensor:
        """Return the ``ids`` of the rows with these numbers, with some replaced."""
        self._move_to(ids.device)
        width = ids.shape[1]
        cells = rows[:, None] * width + torch.arange(width, device=ids.device)
        random = _scrambled(cells + (seed >> 2 ^ self._salt << 28))
        chances = self._chances[torch.minimum(ids.long(), self._last_ids) + self._offsets]
        # The lower half of a chance gives the first stand-in, and the upper half the second.
        first, second = self._stand_ins.unbind(1)
        stand_ins = torch.where(random < chances >> 1, first, second)
        return torch.where(random < chances, stand_ins.to(ids.dtype), ids)

    def _move_to(self, device: torch.device) -> None:
        self._chances = self._chances.to(device)
        self._offsets = self._offsets.to(device)
        self._last_ids = self._last_ids.to(device)
        self._stand_ins = self._stand_ins.to(device)


def _hides_day(rows: torch.Tensor, seed: int, salt: int) -> torch.Tensor:
    """Return in which rows the day is hidden, for the column of times with this salt.

    In half of the rows all such columns are hidden together or not at all, as later rows are often
    new in all of them. In the other half each column draws for itself.
    """
    shared = _scrambled(rows + (seed >> 2))
    own = _scrambled(rows + (seed >> 2 ^ salt << 28))
    return torch.where(shared % 2 == 0, shared, own) < int(_HIDDEN_DAYS * _CERTAIN)


class _PartsMask:
    """Where a time's day is hidden, replaces the ids of its unlearnt parts by null."""

    def __init__(self, column: FittedColumn, first_place: int) -> None:
        self._salt = zlib.crc32(column.name.encode())
        learnt = learnt_ids(column)
        sizes = torch.tensor([len(each) for each in learnt])
        self._learnt = torch.from_numpy(np.concatenate(learnt))
        self._offsets = sizes.cumsum(0) - sizes
        self._places = slice(first_place, first_place + len(learnt))

    def __call__(self, ids: torch.Tensor, rows: torch.Tensor, seed: int) -> torch.Tensor:
        self._learnt = self._learnt.to(ids.device)
        self._offsets = self._offsets.to(ids.device)
        parts = ids[:, self._places]
        hidden = _hides_day(rows, seed, self._salt)[:, None]
        parts.masked_fill_(hidden & ~self._learnt[parts + self._offsets], counts.NULL)
        return ids


class _TimeMask:
    """Where a time's day is hidden, replaces its number by that of the middle of its year."""

    def __init__(self, column: FittedColumn, place: int, flag_place: int) -> None:
        assert column.seen is not None
        assert column.spread is not None
        self._salt = zlib.crc32(column.name.encode())
        borders, middles = column.seen.years
        self._borders = torch.from_numpy(column.spread.scaled(borders)).float()
        self._middles = torch.from_numpy(column.spread.scaled(middles)).float()
        self._place = place
        self._flag_place = flag_place

    def __call__(self, numbers: torch.Tensor, rows: torch.Tensor, seed: int) -> torch.Tensor:
        self._borders = self._borders.to(numbers)
        self._middles = self._middles.to(numbers)
        times = numbers[:, self._place].contiguous()
        middles = self._middles[torch.bucketize(times, self._borders)]
        hidden = _hides_day(rows, seed, self._salt) & (numbers[:, self._flag_place] == 0)
        numbers[:, self._place] = torch.where(hidden, middles, times)
        return numbers


@dataclass(frozen=True)
class _EventMask:
    """Applies a mask for rows to each event of a sequence."""

    mask: Mask

    def __call__(self, events: torch.Tensor, rows: torch.Tensor, seed: int) -> torch.Tensor:
        length = events.shape[1]
        numbers = rows[:, None] * length + torch.arange(length, device=events.device)
        return self.mask(events.flatten(0, 1), numbers.flatten(), seed).view_as(events)


def _scrambled(numbers: torch.Tensor) -> torch.Tensor:
    """Hash each number to one below ``_CERTAIN``, after SplitMix64. Products wrap around."""
    numbers = numbers * -0x61C8864680B583EB
    numbers = (numbers ^ (numbers >> 30)) * -0x40A7B892E31B1A47
    numbers = (numbers ^ (numbers >> 27)) * -0x6B2FB644ECCEEE15
    return (numbers >> 40) & (_CERTAIN - 1)


@dataclass(frozen=True)
class MaskedTensor:
    """Wraps a ``HeldTensor`` that the encoder made, and masks the rows that are taken from it."""

    held: HeldTensor
    masks: list[Mask]
    draw: Draw

    def take(self, rows: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Return a copy of some rows."""
        numbers = self.draw.first + self.draw.stride * torch.as_tensor(rows).long()
        taken = self.held.take(rows)
        for mask in self.masks:
            taken = mask(taken, numbers, self.draw.seed)
        return taken


def masks_for(encoding: Encoding) -> dict[str, list[Mask]]:
    """Return the masks for each encoded column that has any, by that column's name."""
    if not encoding.train_unseen:
        return {}
    places = {}
    if encoding.categories:
        places[CATEGORIES] = [
            _scalar(encoding, column, size) for column, size in encoding.categories
        ]
    for column in encoding.others:
        if column.codec.gives_id_list and column.owner:  # Hashed words have no id for unseen.
            places[column.name] = [_listed(encoding, column)]
    masks: dict[str, list[Mask]] = {name: [IdMask(name, each)] for name, each in places.items()}
    id_columns = [column.name for column, _ in encoding.categories]
    for place, column in enumerate(encoding.numeric):
        if column.seen is not None:
            masks[CATEGORIES].append(_PartsMask(column, id_columns.index(column.name)))
            flag_place = len(encoding.numeric) + place
            masks.setdefault(NUMBERS, []).append(_TimeMask(column, place, flag_place))
    for name, fields in encoding.sequences.items():
        of_fields = masks_for(fields)
        for made, own_name in ((NUMBERS, name), (CATEGORIES, sequence.ids_name(name))):
            if encoded_name(made) in of_fields:
                masks[own_name] = [_EventMask(each) for each in of_fields[encoded_name(made)]]
    return {encoded_name(name): each for name, each in masks.items()}


def _least_chance(column: FittedColumn) -> float:
    return min(max(_ROWS_A_COLUMN / column.rows, _LEAST_SHARE), _GREATEST_SHARE)


def _chances(encoding: Encoding, column: FittedColumn, size: int) -> np.ndarray:
    rows = encoding.rows_by_id(column, size)
    chances = np.maximum(_ROWS_A_VALUE / (_ROWS_A_VALUE + rows), _least_chance(column))
    # Nulls are never masked: a null cannot be a new value, and in a list it is the padding.
    chances[counts.NULL] = 0
    return chances


def _scalar(encoding: Encoding, column: FittedColumn, size: int) -> _Place:
    if column.places is not None:  # A vector's flag must agree with its values.
        return _Place(np.zeros(1), (counts.NULL, counts.NULL))
    # If there are enough real nulls to train their id, artificial ones would only blur its meaning.
    needs_nulls = column.nulls < _ROWS_A_VALUE
    if column.codec.hashes_values:  # A new value has a bucket like any other.
        chance = _least_chance(column) if needs_nulls else 0
        return _Place(np.array([0, chance]), (counts.NULL, counts.NULL))
    chances = _chances(encoding, column, size)
    if column.owner is None:  # The parts of a time have no id for unseen values.
        return _Place(chances, (counts.NULL, counts.NULL))
    return _Place(chances, (counts.UNSEEN, counts.NULL if needs_nulls else counts.UNSEEN))


def _listed(encoding: Encoding, column: FittedColumn) -> _Place:
    return _Place(_chances(encoding, column, 0), (counts.UNSEEN, counts.UNSEEN))
