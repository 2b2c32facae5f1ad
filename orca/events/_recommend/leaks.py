"""Remembers which events the weights were trained on, to recognise them in ``evaluate``."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, hashing
from orca._driver.identity import Run
from orca._runtime.log import warn
from orca.errors import DataError
from orca.events import _ticks
from orca.events._chunks import Chunk, share_of


def event_hashes(chunk: Chunk, item: str, scale: pa.DataType) -> np.ndarray:
    """Return a hash of each event's entity, time and item."""
    ticks = chunk.ticks
    if pa.types.is_timestamp(scale):
        ticks = ticks // _ticks.ticks_a_microsecond(scale)
    parts = {"time": pa.array(ticks), "item": chunk.columns[item]}
    return hashing.mix(hashing.of_rows(parts, 0) ^ chunk.id_hashes[chunk.owners])


@dataclass(frozen=True)
class Sample:
    """The hashes of some events."""

    has_zone: bool
    exact: np.ndarray
    # With each time both in UTC and on its zone's clock, as a time without a zone may be either.
    loose: np.ndarray

    @classmethod
    def merged(cls, parts: list["Sample"]) -> "Sample":
        """Join the samples of one or more chunks."""
        exact = np.concatenate([each.exact for each in parts])
        loose = np.concatenate([each.loose for each in parts])
        return cls(parts[0].has_zone, exact, loose)

    def overlaps(self, other: "Sample") -> bool:
        """Whether both have one event."""
        if self.has_zone == other.has_zone:
            return bool(np.isin(self.exact, other.exact).any())
        return bool(np.isin(self.loose, other.loose).any())


@dataclass(frozen=True)
class Sampler:
    """Samples the events whose hashes lie below a share of all possible ones."""

    item: str
    scale: pa.DataType
    share: float

    def of_training(self, chunk: Chunk) -> Sample:
        """Sample all events."""
        everything = np.ones(len(chunk.ticks), bool)
        return self._sample(chunk, everything, everything)

    def of_later(self, chunk: Chunk, is_new: np.ndarray) -> Sample:
        """Sample the later events that ``is_new`` marks."""
        # In the wrong zone, an item that comes again could pass for its earlier event.
        pairs = hashing.of_values(chunk.columns[self.item]) + chunk.owners.astype(np.uint64)
        is_seen = np.isin(pairs, pairs[~chunk.is_later])
        return self._sample(chunk, is_new, is_new & ~is_seen)

    def _sample(self, chunk: Chunk, in_exact: np.ndarray, in_loose: np.ndarray) -> Sample:
        hashes = event_hashes(chunk, self.item, self.scale)
        loose = hashes[in_loose]
        has_zone = bool(arrays.zone_of(self.scale))
        if has_zone:
            clock = pc.local_timestamp(pa.array(chunk.ticks).view(self.scale)).view(pa.int64())
            on_clock = dataclasses.replace(chunk, ticks=clock.to_numpy())
            loose = np.append(loose, event_hashes(on_clock, self.item, self.scale)[in_loose])
        exact, loose = (each[share_of(each) <= self.share] for each in (hashes[in_exact], loose))
        return Sample(has_zone, exact, loose)


@dataclass(frozen=True)
class Fit:
    """A fit that began after ``steps`` steps. The events of loaded weights are not known."""

    steps: int
    events: Sample | None


class TrainedEvents:
    """Tracks the fits behind an estimator's weights. Loading a checkpoint begins a new run."""

    def __init__(self) -> None:
        self._by_run: dict[str, list[Fit]] = {}

    def fits_of(self, run: Run, steps: int) -> list[Fit]:
        """Return the fits behind the weights that a run has after so many steps."""
        if run.id not in self._by_run:
            fits = [Fit(0, None)]
            if run.parent in self._by_run:
                fits = [each for each in self._by_run[run.parent] if each.steps < steps]
            self._by_run[run.id] = fits
        return self._by_run[run.id]

    def record(self, run: Run, fits: list[Fit]) -> None:
        """Note the fits behind the weights that a run has now."""
        self._by_run[run.id] = fits

    def refuse(self, run: Run, steps: int, later: Sample) -> None:
        """Raise if the weights were trained on a later event, and warn if that is not known."""
        for fit in self.fits_of(run, steps):
            if fit.events is None:
                warn(
                    "These weights were loaded, so evaluate cannot tell whether they were trained "
                    "on the later events. If they were, the scores are too high."
                )
            elif later.overlaps(fit.events):
                raise DataError(
                    "The model was trained on events of later, so their scores would mean nothing. "
                    "Call earlier, later = events.split(), and fit a new Recommender on earlier."
                )
