"""The base classes of the column kinds.

A kind is a frozen dataclass with the user's settings, and a ``Codec`` that does its work. To add
one, write both in one file, and put ``@codec_for(TheKind)`` on the codec.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca._arrow.encoding.counts import Limits, Vocabulary
from orca._arrow.encoding.histogram import Spread
from orca._arrow.encoding.places import Places
from orca._arrow.encoding.seen_times import SeenTimes
from orca._arrow.encoding.word_counts import FittedWords
from orca.errors import DataError


@dataclass(frozen=True)
class Kind:
    """The settings of one way to encode a column."""


K = TypeVar("K", bound=Kind)


class Encoded(NamedTuple):
    """The encoded form of some rows of a column. ``TableInput`` has a module for each field."""

    # Raw numbers, with NaN for null. The encoder scales them, and puts them into ``numbers``.
    number: np.ndarray | None = None
    # One array of ids for each column that it adds to ``categories``.
    ids: tuple[np.ndarray, ...] = ()
    # A matrix of ids, which the model gets by the column's name.
    id_list: np.ndarray | None = None
    # How many rows lost most of their ids, as the list is too short for them.
    cut_rows: int = 0
    # A matrix of finite float32 values, which the model gets by the column's name.
    vector: np.ndarray | None = None


class Embedder(Protocol):
    """A pretrained model that embeds texts. It needs torch, so a higher layer supplies it."""

    @property
    def width(self) -> int:
        """The size of an embedding."""

    def embed(self, texts: list[str]) -> np.ndarray:
        """Return a row of float32 for each of one or more texts."""

    def to_state(self) -> dict[str, Any]:
        """Return the model as plain data."""


class Codec(Generic[K]):
    """Implements one kind: says which statistics to collect for a column, and encodes it."""

    # The families of types that it takes, as ``values.family`` names them. None is any.
    takes: tuple[str, ...] | None = None
    # The type family that text is parsed into, or None if text is not parsed.
    reads_text_as: str | None = None
    # Whether it gives a number or a list of ids, or else leaves the column as it is.
    gives_number = False
    gives_id_list = False
    passes_through = False
    # Whether ids come from a hash, so that unseen values need no special id.
    hashes_values = False
    # Whether ``fit`` counts the words of its texts.
    counts_words = False
    # Whether it needs the distribution of each place of an array.
    scales_places = False

    def __init__(self, kind: K) -> None:
        self.kind = kind

    @property
    def zone(self) -> str | None:
        """The time zone that times are read in, or None if this kind reads no times."""
        return None

    @property
    def model(self) -> str | None:
        """The name of the pretrained model that it needs, if any."""
        return None

    def accepts(self, family: str) -> bool:
        """Whether it takes a column of this family of types."""
        return self.takes is None or family in self.takes

    def in_zone(self, zone: str) -> Kind:
        """Return the kind with this time zone filled in, if it needs one and has none."""
        return self.kind

    def vocabulary_owner(self, name: str) -> str | None:
        """Return the column whose vocabulary a column uses, if it uses any."""
        return None

    def limits(self, usual: Limits) -> Limits:
        """Return the limits on the vocabulary. ``usual`` has the encoder's defaults."""
        return usual

    def counted_values(self, array: pa.Array) -> pa.Array:
        """Return the values that are counted for the vocabulary."""
        return array

    def numbers(self, name: str, array: pa.Array) -> np.ndarray:
        """Return the numbers whose distribution sets the scale, if it ``gives_number``."""
        raise NotImplementedError

    def sized_for(self, shapes: list[arrays.Shape]) -> Kind:
        """Return a default kind, resized to fit rows of these shapes."""
        return self.kind

    def grown(self, old: "FittedColumn", new: "FittedColumn") -> "FittedColumn":
        """Return a column's statistics after a later ``fit``.

        ``new`` is what a fresh fit of the later rows gives, with the same kind. The result must
        keep the scale and the ``id_counts`` of ``old``, on which the trained weights depend.
        """
        return old

    def id_counts(self, column: "FittedColumn", vocabulary: Vocabulary | None) -> list[int]:
        """Return the number of ids in each column that this one adds to ``categories``."""
        return []

    def vector_width(self, column: "FittedColumn") -> int:
        """Return the width of the vector that a column gives, or 0 if it gives none."""
        return 0

    def encode(
        self, column: "FittedColumn", array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        """Encode some rows of a column."""
        return Encoded()


CODECS: dict[type[Kind], type[Codec[Any]]] = {}
C = TypeVar("C", bound=type[Codec[Any]])


def codec_for(kind: type[Kind]) -> Callable[[C], C]:
    """Return a decorator that registers a kind's codec."""

    def register(codec: C) -> C:
        CODECS[kind] = codec
        return codec

    return register


def codec_of(kind: Kind) -> Codec[Any]:
    """Return the codec that implements a kind."""
    registered = next(each for each in type(kind).__mro__ if each in CODECS)
    return CODECS[registered](kind)


@dataclass(frozen=True)
class FittedEvents:
    """The fields of an array of structs, fitted as the columns of a table of events."""

    # The number of events that a row keeps, and is filled up to.
    length: int
    fields: tuple["FittedColumn", ...]
    vocabularies: dict[str, Vocabulary]


@dataclass(frozen=True)
class FittedColumn:
    """A feature column's kind, and the statistics that ``fit`` collected for it."""

    name: str
    kind: Kind
    type: pa.DataType
    rows: int
    nulls: int
    spread: Spread | None = None
    # The shape of one row of a scaled or passed-through array, if all rows have the same shape.
    shape: arrays.Shape | None = None
    # Whether it is text that was found to hold dates without a time of day.
    only_dates: bool = False
    # The times that training saw. Without them, every time is encoded as if it had been seen.
    seen: SeenTimes | None = None
    # Set for hashed text.
    words: FittedWords | None = None
    # The spread of each place of a scaled array.
    places: Places | None = None
    # The greatest absolute value of an array that is passed through by default, if it is known.
    magnitude: float = 0.0
    # Set, by ``Encoding.with_embedders``, for text that a pretrained model embeds.
    embedder: Embedder | None = None
    # Set for a sequence that had events in training.
    events: FittedEvents | None = None

    @property
    def codec(self) -> Codec[Any]:
        """The codec that implements this column's kind."""
        return codec_of(self.kind)

    @property
    def owner(self) -> str | None:
        """The column whose vocabulary it uses, if it uses any."""
        return self.codec.vocabulary_owner(self.name)

    def check_type(self, now: pa.DataType) -> None:
        """Raise unless this type is compatible with the one that ``fit`` saw."""
        fitted = values.family(self.type)
        found = values.family(now)
        if fitted == "text" and found == self.codec.reads_text_as:  # It has been converted since.
            return
        if self.events is not None and self.codec.accepts(found):  # Each field has its own check.
            return
        if fitted != found and self.nulls < self.rows and "null" not in found:
            raise DataError(
                f"Column {self.name!r} held {fitted} ({self.type}) when the encoder was "
                f"fitted, and now holds {found} ({now}). Cast it back, or fit a new encoder."
            )

    def checked(self, array: pa.Array) -> pa.Array:
        """Check a column's type and shape against what ``fit`` saw, and return it.

        If it has no values, or had none in ``fit``, it becomes all nulls unless passed through.
        """
        if array.type == self.type and self.nulls < self.rows and self.shape is None:
            return array
        passes_through = self.codec.passes_through
        if passes_through or pa.types.is_nested(array.type):
            self._check_shape(array)
        if not passes_through and (self.nulls == self.rows or values.is_empty(array)):
            return pa.nulls(len(array))
        if not values.is_empty(array):
            self.check_type(array.type)
        return array

    def _check_shape(self, array: pa.Array) -> None:
        if self.shape is not None and (others := arrays.shapes(array) - {self.shape}):
            raise DataError(
                f"Column {self.name!r} had rows of shape {self.shape} when the encoder was "
                f"fitted, and now has one of {others.pop()}. Give them the same shape."
            )
