"""Checks the training series, counts them, and looks for a season where no calendar gives one."""

import math
from dataclasses import dataclass

import numpy as np

from orca.events._chunks import Chunk
from orca.events._forecast.series import Series, SeriesReader

# A season is looked for in the last so many periods of each series, up to this length.
_PERIODS = 512
_LONGEST_SEASON = 170
# It is the highest peak of the changes' autocorrelation, if that exceeds this by more than chance.
_LEAST_CORRELATION = 0.1
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Census:
    """What a fit needs to know of its series."""

    series: int
    values: int
    # The values that follow another one, and so can be learnt from.
    targets: int
    is_nonnegative: bool
    # The last period that has a value.
    last_period: int
    # The series' autocorrelations by lag, summed with their numbers of changes as weights.
    correlations: np.ndarray

    @classmethod
    def of(
        cls, reader: SeriesReader, static: list[str], seeks_season: bool, chunk: Chunk
    ) -> "Census":
        """Check a chunk, and count it."""
        series = Series(reader, chunk)
        for name in static:
            series.require_static(name)
        observed = series.observed
        count = len(np.unique(chunk.owners[observed]))
        correlations = _correlations(series) if seeks_season else np.zeros(_LONGEST_SEASON + 2)
        is_nonnegative = bool((series.values[observed] >= 0).all())
        last = int(series.periods[observed].max(initial=np.iinfo(np.int64).min))
        return cls(count, len(observed), len(observed) - count, is_nonnegative, last, correlations)

    def merged(self, other: "Census") -> "Census":
        """Add the census of other series."""
        return Census(
            self.series + other.series,
            self.values + other.values,
            self.targets + other.targets,
            self.is_nonnegative and other.is_nonnegative,
            max(self.last_period, other.last_period),
            self.correlations + other.correlations,
        )

    @property
    def season(self) -> int:
        """The number of periods after which the series repeat, or 1 if they show none."""
        changes = self.correlations[0]
        if not changes:
            return 1
        by_lag = self.correlations / changes
        inner = by_lag[2:-1]
        peaks = np.where((inner > by_lag[1:-2]) & (inner >= by_lag[3:]), inner, 0)
        chance = _STANDARD_ERRORS / math.sqrt(changes)
        if peaks.max() <= _LEAST_CORRELATION + chance:
            return 1
        # Each multiple of the season has a peak too, which may be the highest by chance.
        return int((peaks >= peaks.max() - chance).argmax()) + 2


def _correlations(series: Series) -> np.ndarray:
    owners = np.arange(series.chunk.entities)[:, None]
    changes = np.diff(series.values_of(series.events_at(owners, np.arange(_PERIODS))))
    is_known = ~np.isnan(changes)
    counts = is_known.sum(1, keepdims=True)
    changes = np.nan_to_num(changes)
    changes = (changes - changes.sum(1, keepdims=True) / np.maximum(counts, 1)) * is_known
    spectra = np.abs(np.fft.rfft(changes, 2 * _PERIODS)) ** 2
    covariances = np.fft.irfft(spectra)[:, : _LONGEST_SEASON + 2]
    varies = covariances[:, 0] > 0
    weighted = counts[varies] * covariances[varies] / covariances[varies, :1]
    return np.asarray(weighted.sum(0))
