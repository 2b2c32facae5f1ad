"""Finds out whether a column of text that was given no kind holds numbers, times or free text."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import characters, text, values
from orca._arrow.encoding.counts import ValueStats
from orca._arrow.encoding.histogram import Histogram
from orca.errors import DataError

# With this few distinct values, treating them as categories loses little, whatever they mean.
_FEW_VALUES = 20
_MOST = 0.8
_REPEATS = 5
# A text is judged by this many of its first characters.
_JUDGED_CHARACTERS = 200
# No date or code has so many words.
_SENTENCE_WORDS = 5
# In a script without spaces, about this many letters make a word.
_LETTERS_A_WORD = 2
_WITH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_BELOW_A_THOUSAND = re.compile(r"-?\d{1,3}")
_NO_IP_ADDRESS = r"(?!\d{1,3}(?:\.\d{1,3}){3}$)"

_DIGITS = r"(?:(?:\d{1,3}(?:[,.'\s]\d{2,3})*[,.'\s]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?",
        r"\d\d?[-/.]\d\d?[-/.]\d{4}",
        r"\d\d?/\d\d?/\d\d",
        rf"\d\d?[- ]{_MONTH}[- ]\d+",
        rf"{_MONTH} \d\d?,? \d{{4}}",
    ]
)
# What a person would take for a date or a number, however it is written.
_LOOKS = {
    "dates": re.compile(rf"(?i)(?:{_DAYS})(?:,?[T ].*)?"),
    "numbers": re.compile(rf"{_NO_IP_ADDRESS}[-+(\N{{MINUS SIGN}}$€£\s]*{_DIGITS}[-)%$€£\s]*"),
}


@dataclass(frozen=True)
class TextStats:
    """Records whether a text column parses as numbers or times. Merging is independent of order."""

    # The values as numbers, and as seconds. Each is None if any text cannot be read so.
    numbers: Histogram | None
    times: Histogram | None
    only_dates: bool
    # Whether any text is digits that are no number, such as 007.
    has_codes: bool

    @classmethod
    def of(cls, name: str, texts: pa.Array, zone: str) -> "TextStats":
        """Examine one piece of a column. Times are measured as local times in ``zone``."""
        clean = text.cleaned(texts.unique())
        has_codes = text.has_codes(clean)
        numbers = None
        if not has_codes and text.are_numbers(clean):
            numbers = Histogram.of_present(values.numbers(name, texts))
        times = None
        if text.are_times(clean):
            times = _times(name, texts, zone)
        return cls(numbers, times, text.are_dates(clean), has_codes)

    @property
    def may_be_codes(self) -> bool:
        """Whether its numbers are whole, long and all of one length, as postcodes are."""
        if self.numbers is None or not self.numbers.total:
            return False
        least = self.numbers.low[0]
        greatest = self.numbers.high[-1]
        are_whole = (self.numbers.low == np.trunc(self.numbers.low)).all()
        return bool(are_whole and least >= 10_000 and len(f"{least:.0f}") == len(f"{greatest:.0f}"))

    def merged(self, other: "TextStats") -> "TextStats":
        """Return the statistics of both sets of rows together."""
        return TextStats(
            _merged(self.numbers, other.numbers),
            _merged(self.times, other.times),
            self.only_dates and other.only_dates,
            self.has_codes or other.has_codes,
        )


def _times(name: str, texts: pa.Array, zone: str) -> Histogram | None:
    try:
        return Histogram.of_present(values.seconds(name, texts, zone))
    except DataError:  # It has only the form of a date, as 0000-00-00 does.
        return None


def _merged(first: Histogram | None, second: Histogram | None) -> Histogram | None:
    if first is None or second is None:
        return None
    return first.merged(second)


def is_quantity(name: str, value_stats: ValueStats) -> bool:
    """Whether numeric text is a quantity and not a category. Raise if that is ambiguous.

    Whole numbers that repeat may be ids. Even if they are a quantity, encoding them as categories
    loses little.
    """
    clean = text.cleaned(value_stats.sample.column(0)).drop_null().unique()
    _refuse_dots_for_thousands(name, clean.to_pylist())
    numbers = text.to_numbers(name, clean).to_numpy(zero_copy_only=False)
    are_whole = not any("." in each for each in clean.to_pylist())
    spelling_matters = len(np.unique(numbers)) < len(numbers)  # As for the versions 3.1 and 3.10.
    counts = value_stats.vocabulary.counts
    repeated = counts[counts >= _REPEATS].sum() / value_stats.total
    if not (are_whole or spelling_matters) or repeated < 1 - _MOST:
        return True
    if repeated > _MOST:
        return False
    raise DataError(
        f"Column {name!r} is text such as {clean[0].as_py()!r}, which may be a quantity or an id. "
        f"Pass columns={{{name!r}: Numeric()}} or columns={{{name!r}: Categorical()}}."
    )


def is_free_text(value_stats: ValueStats, texts: int) -> bool:
    """Whether a column's values mostly differ, and mostly have several words.

    ``texts`` is the number of its rows that are not blank.
    """
    if value_stats.distinct <= max(texts / 2, _FEW_VALUES):
        return False
    sample = value_stats.sample.column(0).to_pylist()
    return sum(map(_has_several_words, sample)) > len(sample) / 2


def _has_several_words(value: str) -> bool:
    """Whether a value is words, unlike an id, a path or a date."""
    value = value[:_JUDGED_CHARACTERS]
    parts = value.split()
    with_digits = [part for part in parts if any(map(str.isdigit, part))]
    words = sum(any(map(str.isalpha, part)) for part in parts if part not in with_digits)
    letters = sum(map(characters.is_written_without_spaces, value))
    words = max(words, letters // _LETTERS_A_WORD)
    numbers = max(len(with_digits), len(re.findall(r"\d+", value)))
    return words >= _SENTENCE_WORDS or words > max(numbers, 1)


def _refuse_dots_for_thousands(name: str, texts: list[str]) -> None:
    dotted = list(filter(_WITH_THOUSANDS.fullmatch, texts))
    small = list(filter(_BELOW_A_THOUSAND.fullmatch, texts))
    if len(dotted) > 1 and len(small) > 1 and len(dotted) + len(small) == len(texts):
        raise DataError(
            f"Column {name!r} has {dotted[0]!r} beside {small[0]!r}, so its dots may group "
            f"thousands. Convert it to numbers, or pass columns={{{name!r}: Numeric()}} to the "
            "encoder if they are decimal points."
        )


def doubt(name: str, stats: TextStats, value_stats: ValueStats) -> str | None:
    """Check text that is encoded as categories but mostly looks like numbers or dates.

    If parsing failed and there are many distinct values, this raises. With few values, categories
    may well be intended, so it returns a warning. It returns None if nothing looks wrong.
    """
    if stats.numbers is not None and stats.numbers.total:
        return (
            "is text of numbers that repeat, and is encoded as categories. If they are a quantity, "
            f"pass columns={{{name!r}: Numeric()}}. If not, Categorical() says so."
        )
    clean = text.cleaned(value_stats.sample.column(0))
    present = clean.is_valid()
    texts = clean.filter(present).to_pylist()
    counts = value_stats.sample.column(1).filter(present).to_numpy()
    for what, pattern in _LOOKS.items():
        alike = np.array([pattern.fullmatch(each) is not None for each in texts], bool)
        if alike.sum() <= _MOST * len(alike) and counts[alike].sum() <= _MOST * counts.sum():
            continue
        if what == "numbers" and stats.has_codes:
            return None
        found = f"is text that reads as {what}, such as {texts[alike.argmax()]!r}"
        if not alike.all():
            found += f", beside {texts[alike.argmin()]!r}"
        remedy = (
            f"Convert it to {what}, with null for what is missing, or pass "
            f"columns={{{name!r}: Categorical()}} to the encoder."
        )
        if value_stats.distinct > _FEW_VALUES and alike.sum() > _FEW_VALUES / 2:
            raise DataError(
                f"Column {name!r} {found}, but not every row is written as plainly as 1234.5 or "
                f"2026-03-01 14:30:00, so its meaning is in doubt. {remedy}"
            )
        return f"{found}, and is encoded as categories. {remedy}"
    return None
