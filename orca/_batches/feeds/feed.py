"""The ``Feed`` interface, through which the loop reads any data in steps that ranks share."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from orca._arrow.encoding.labels import LabelSample
from orca._batches.calling import count_rows
from orca._batches.converter import BatchExtras
from orca._batches.device import Uploads
from orca._batches.schema import Schema
from orca._parallel.collective import Collective
from orca._runtime.arguments import DefaultInt
from orca.errors import DataError

# A batch, its extras, and its number of rows.
Counted = tuple[Any, BatchExtras | None, int]


@dataclass(frozen=True)
class BatchOptions:
    """The options with which one call's rows are batched."""

    # "train" or "validation".
    role: str
    batch_size: int
    shuffle: bool = False
    # DataLoader keywords from the config, for training on shards.
    loader_options: dict[str, Any] = field(default_factory=dict)
    # Whether the caller passed the batch size.
    size_given: bool = False
    # The rows of all ranks in one step. It is set when fewer workers stand in for a full group.
    step_rows: int | None = None

    @classmethod
    def of(cls, role: str, batch_size: int, *others: Any) -> "BatchOptions":
        """Return the options for a ``batch_size`` argument, noting whether it is the default."""
        made = cls(role, int(batch_size), *others)
        return replace(made, size_given=not isinstance(batch_size, DefaultInt))

    def shared_by(self, workers: int, full: int) -> "BatchOptions":
        """Return options with which ``workers`` take as many rows a step as ``full`` would."""
        rows = self.batch_size * full
        fewer = replace(self, batch_size=-(-rows // workers), step_rows=rows)
        return self if workers == full else fewer


@dataclass(frozen=True)
class Rank:
    """All that a feed needs to know of the worker that it feeds."""

    collective: Collective
    seed: int
    # Whether the loop must know that a step is the last before it runs. That may need read-ahead.
    needs_last: bool
    # The uploader for its GPU, if it has one, and how many processes run preprocess.
    upload: Uploads | None = None
    preprocess_workers: int = 0

    @property
    def number(self) -> int:
        """This rank's number."""
        return self.collective.rank


class FeedBatch(NamedTuple):
    """One rank's batch for one step. With ``rows == 0`` it is borrowed, and has weight 0."""

    batch: Any
    extras: BatchExtras | None
    rows: int
    # The rows of all ranks in this step.
    total: int
    last: bool


class Feed:
    """The base class of the batch sources. A feed serves one call's data on one rank."""

    # Identifies this data. It is None if an epoch cannot be resumed halfway.
    fingerprint: int | None = None
    # An epoch's steps, and all ranks' rows, where known.
    length: int | None = None
    rows: int | None = None
    label_range: tuple[str, int, int] | None = None
    # The scale and some values of the labels, for encoded training rows.
    labels: tuple[LabelSample, ...] = ()
    # The schema of the batches, if they come from columns.
    schema: Schema | None = None
    moving_seconds = 0.0

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield the steps of pass number ``round_``, which sets their order, from ``start`` on."""
        raise NotImplementedError

    def batches(self) -> Iterator[Counted]:
        """Yield this rank's own batches, without regard to the others."""
        raise NotImplementedError

    def count_batches(self) -> int | None:
        """Return how many ``batches`` yields, if known."""
        return None

    def close(self) -> None:
        """Free the data."""


class NoData(Feed):
    """The feed for an operator that runs its own epoch, and was given no data."""

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Raise, because the operator asked for batches and there are none."""
        raise no_rows("Pass data, or call register_data in the operator's setup.")


def no_rows(detail: str = "Check its source and its filters.") -> DataError:
    """Return the error for data without rows."""
    return DataError(f"The data has no rows. {detail}")


def counted(batches: Iterable[Any]) -> Iterator[Counted]:
    """Add the row counts to a user's batches, and leave out the empty ones."""
    return ((batch, None, rows) for batch in batches if (rows := count_rows(batch)))


def in_step(rank: Rank, batches: Iterable[Counted]) -> Iterator[FeedBatch]:
    """Yield steps in lockstep with the other ranks, for batches of unknown number and size.

    A rank that has run out repeats its last batch, or borrows one, with ``rows == 0``.
    """
    collective = rank.collective
    look_ahead = rank.needs_last
    source = iter(batches)
    ahead = next(source, None) if look_ahead else None
    spare: Counted | None = None
    for index in itertools.count():
        current = next(source, None)
        if look_ahead:
            current, ahead = ahead, current
        spare = current or spare
        rows = current[2] if current else 0
        total, more, needy = collective.sum_numbers([rows, ahead is not None, spare is None])
        if not total:
            if index == 0:
                raise no_rows("Its iterable gave no batch on any worker.")
            return
        if needy:
            lender = collective.combine(bool(rows), lambda have: have.index(True))
            lent = collective.broadcast(current if collective.rank == lender else None, lender)
            spare = spare or lent
        assert spare is not None
        yield FeedBatch(spare[0], spare[1], rows, int(total), look_ahead and not more)
