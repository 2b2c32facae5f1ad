"""Summarises rows for fitting an encoder, in the process that holds them.

Summaries merge to the same result however the rows were partitioned.
"""

import collections
import functools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches, hashing
from orca._arrow.encoding import counts, kinds, places, values
from orca._arrow.encoding.counts import Counts, Limits, ValueStats
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.histogram import Histogram
from orca._arrow.encoding.kinds import Categorical, Kind, Sequence, sequence
from orca._arrow.encoding.kinds.base import codec_of
from orca._arrow.encoding.places import PlaceStats
from orca._arrow.encoding.task import CLASS_LIMITS
from orca._arrow.encoding.text_stats import TextStats
from orca._arrow.encoding.word_counts import WordCounts
from orca._arrow.shards import CATEGORIES_KEY

# Keeping this many of the smallest hashes estimates the distinct count to within a few percent.
_HASHES = 4096
_NO_NUMBERS = Histogram.of(np.zeros(0))
_Stats = TypeVar("_Stats", TextStats, WordCounts, PlaceStats)


@dataclass(frozen=True)
class EncoderFitRequest:
    """Describes what to summarise to fit an encoder. Every column but the labels is a feature."""

    encoding: Encoding
    labels: list[str]
    # The Spark session's time zone, if there is a session.
    zone: str | None = None
    # Whether the loss gets the labels as they are, so that their scale is of use.
    raw_labels: bool = True

    @functools.cached_property
    def for_fields(self) -> "EncoderFitRequest":
        """The request for the fields of all sequences, which are fitted as columns are."""
        given = {
            sequence.field_name(column, name): each
            for column, kind in self.encoding.given.items()
            if isinstance(kind, Sequence)
            for name, each in (kind.columns or {}).items()
        }
        encoding = replace(self.encoding, given=given, for_builtin_model=False)
        return EncoderFitRequest(encoding, [], self.zone)

    def limits(self, name: str) -> Limits:
        """Return the limits that decide which of a column's values get an id."""
        if name in self.labels:
            return CLASS_LIMITS
        kind = self.encoding.given.get(name) or self.for_fields.encoding.given.get(name)
        if kind is None:
            return self.encoding.limits
        return codec_of(kind).limits(self.encoding.limits)

    def kind(self, name: str, held: pa.DataType, marked: bool) -> Kind:
        """Return a feature column's kind. ``marked`` says that pandas held it as a category."""
        given = self.encoding.given.get(name, Categorical() if marked else None)
        kind = kinds.kind_for(name, held, given, self.encoding.for_builtin_model)
        return codec_of(kind).in_zone(self.zone_for(held))

    def zone_for(self, held: pa.DataType) -> str:
        """Return the zone of a column of times for which the user has named none."""
        return self.zone or arrays.zone_of(held) or "UTC"

    def is_named(self, name: str) -> bool:
        """Whether the user gave a column a kind, or made another share its vocabulary."""
        given = self.encoding.given
        return name in given or any(kinds.owner(*each) == name for each in given.items())


@dataclass
class Summary:
    """Mergeable statistics of one column. The counts of its values are kept separately."""

    place: int
    # Whether pandas held its pieces as a category.
    marked: set[bool]
    rows: int = 0
    nulls: int = 0
    # The types of the pieces that hold values, and those of all pieces.
    types: set[pa.DataType] = field(default_factory=set)
    declared: set[pa.DataType] = field(default_factory=set)
    shapes: set[arrays.Shape] = field(default_factory=set)
    histogram: Histogram = _NO_NUMBERS
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    # Set only for a text column whose kind is not decided yet.
    text: TextStats | None = None
    # Set only for a column that is hashed text, or may turn out to be.
    words: WordCounts | None = None
    # Set only for arrays that are to be scaled, as long as their rows have one shape.
    places: PlaceStats | None = None
    # The greatest absolute value, for arrays of numbers that the user has given no kind.
    magnitude: float = 0.0
    # For a sequence, the summary of each field over the events that count.
    fields: dict[str, "Summary"] = field(default_factory=dict)

    def merge(self, other: "Summary") -> "Summary":
        """Merge the summary of other rows into this one, and return this one."""
        self.place = min(self.place, other.place)
        self.marked = self.marked | other.marked
        self.rows += other.rows
        self.nulls += other.nulls
        self.types = self.types | other.types
        self.declared = self.declared | other.declared
        shapes = sorted(self.shapes | other.shapes)
        self.shapes = set(shapes[:1] + shapes[-1:])
        self.histogram = self.histogram.merged(other.histogram)
        self.hashes = np.union1d(self.hashes, other.hashes)[:_HASHES]
        self.text = _merged(self.text, other.text)
        self.words = _merged(self.words, other.words)
        if len(self.shapes) > 1:
            self.places = None
        else:
            self.places = _merged(self.places, other.places)
        self.magnitude = max(self.magnitude, other.magnitude)
        for name, each in other.fields.items():
            self.fields[name] = self.fields[name].merge(each) if name in self.fields else each
        return self

    @property
    def distinct_integers(self) -> float:
        """About how many distinct values a column of integers has."""
        few = len(self.hashes) < _HASHES
        return len(self.hashes) if few else (_HASHES - 1) * 2.0**64 / float(self.hashes[-1])

    def add_numbers(self, numbers: np.ndarray) -> None:
        """Set the histogram and the null count from one batch's numbers. NaN means missing."""
        self.histogram = Histogram.of_present(numbers)
        self.nulls = len(numbers) - self.histogram.total

    def add_places(self, array: pa.Array) -> None:
        """Set the places' histograms from one batch's arrays. A row without a value is null."""
        shape, *others = self.shapes
        if others or math.prod(shape) > places.MOST_PLACES:
            return
        self.nulls = len(array)
        if math.prod(shape):
            self.places = PlaceStats.of(array, shape)
            self.nulls -= self.places.present


def _merged(first: _Stats | None, second: _Stats | None) -> _Stats | None:
    """Merge two statistics, either of which may not have been collected."""
    if first is None or second is None:
        return first or second
    return first.merged(second)


def _look(request: EncoderFitRequest, name: str, array: pa.Array, summary: Summary) -> Kind | None:
    """Fill in a new summary, and return the kind of a feature that has values."""
    held = values.plain_type(array.type)
    summary.rows = len(array)
    summary.nulls = len(array)
    summary.declared = {held}
    if values.is_empty(array):
        if arrays.is_list(held) and name not in request.labels:  # Its rows still have lengths.
            summary.shapes = arrays.shapes(array)
        return None
    summary.types = {held}
    summary.shapes = arrays.shapes(array)
    summary.nulls = array.null_count
    if name in request.labels:
        if arrays.number_dtype(held) is not None and len(summary.shapes) == 1:
            flat = arrays.to_dense(array, *summary.shapes).ravel()
            summary.add_numbers(values.numbers(name, arrays.from_numpy(flat)))
        return None
    kind = request.kind(name, held, True in summary.marked)
    codec = codec_of(kind)
    if codec.gives_number:
        summary.add_numbers(codec.numbers(name, array))
        if arrays.holds_whole(held):
            summary.hashes = np.sort(hashing.of_values(array.drop_null().unique()))[:_HASHES]
    elif codec.scales_places:
        summary.add_places(array)
    else:
        summary.nulls = values.plain(array).null_count
        if pa.types.is_string(held) and True not in summary.marked and not request.is_named(name):
            summary.text = TextStats.of(name, values.plain(array), request.zone_for(held))
        if codec.counts_words or (summary.text is not None and request.encoding.for_builtin_model):
            summary.words = WordCounts.of(values.plain(array))
    may_pass_through = codec.passes_through or (codec.scales_places and summary.places is None)
    if may_pass_through and name not in request.encoding.given:
        summary.magnitude = places.magnitude(array)
    return kind


class Counter:
    """Counts the values of several columns, and flushes the counts when they outgrow ``memory``."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._held = 0
        self._pieces: dict[str, list[Counts]] = collections.defaultdict(list)

    def add(self, name: str, array: pa.Array) -> Iterator[tuple[str, Counts]]:
        """Count more values. If memory runs short, yield the counts so far and forget them."""
        if values.is_empty(array):
            return
        self._pieces[name].append(piece := counts.count(array))
        self._held += piece.nbytes
        if self._held > self._memory:
            merged = dict(self.rest())
            if (size := sum(each.nbytes for each in merged.values())) > self._memory // 2:
                yield from merged.items()
            else:
                self._pieces.update({key: [each] for key, each in merged.items()})
                self._held = size

    def rest(self) -> Iterator[tuple[str, Counts]]:
        """Yield and forget all remaining counts."""
        self._held = 0
        for name in list(self._pieces):
            yield name, counts.merge(name, self._pieces.pop(name))


def _look_at_fields(
    request: EncoderFitRequest,
    fields: dict[str, pa.Array],
    summary: Summary,
    counter: Counter,
) -> Iterator[tuple[str, Counts]]:
    """Fill in the summaries of a sequence's fields, and count their values."""
    for name, array in fields.items():
        sequence.require_scalar(name, array.type)
        summary.fields[name] = Summary(0, {False})
        kind = _look(request, name, array, summary.fields[name])
        if kind is not None and kinds.owner(name, kind):
            yield from counter.add(name, array)


def summarise(
    request: EncoderFitRequest, rows: Iterable[pa.RecordBatch], memory: int
) -> Iterator[tuple[str, Summary | Counts]]:
    """Yield each column's summary, and pieces of the counts for each vocabulary, by name."""
    summaries: dict[str, Summary] = {}
    counter = Counter(memory)
    for batch in batches.gathered(rows, memory // 2):
        marked = json.loads((batch.schema.metadata or {}).get(CATEGORIES_KEY, b"[]"))
        for place, (name, array) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
            summary = Summary(place, {name in marked})
            kind = _look(request, name, array, summary)
            if isinstance(kind, Sequence):
                _, fields = sequence.last_events(name, array, kind.length)
                yield from _look_at_fields(request.for_fields, fields, summary, counter)
            summaries[name] = summaries[name].merge(summary) if name in summaries else summary
            if kind is not None and (owner := kinds.owner(name, kind)):
                yield from counter.add(owner, codec_of(kind).counted_values(array))
    yield from counter.rest()
    yield from summaries.items()


class Findings:
    """Accumulates the summary and the value statistics of each column over all rows."""

    def __init__(self, request: EncoderFitRequest) -> None:
        self.request = request
        self.summaries: dict[str, Summary] = {}
        self.all_value_stats: dict[str, ValueStats] = {}

    def add(self, name: str, found: Summary | ValueStats) -> None:
        """Merge in a summary of more rows, or the statistics of another part of the values."""
        if isinstance(found, Summary):
            known = self.summaries.get(name)
            self.summaries[name] = known.merge(found) if known else found
        elif name in self.all_value_stats:
            self.all_value_stats[name] = self.all_value_stats[name].merged(
                found, name, self.request.limits(name)
            )
        else:
            self.all_value_stats[name] = found

    def add_all(self, pieces: Iterable[tuple[str, Summary | Counts]]) -> "Findings":
        """Merge in summaries and counts. All counts of any one value must come in the same call."""
        counted: dict[str, list[Counts]] = collections.defaultdict(list)
        for name, piece in pieces:
            if isinstance(piece, Summary):
                self.add(name, piece)
            else:
                counted[name].append(piece)
        for name in list(counted):
            self.add(
                name,
                ValueStats.of(counts.merge(name, counted.pop(name)), self.request.limits(name)),
            )
        return self
