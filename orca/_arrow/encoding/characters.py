"""Folds the case and the form of characters, and says what part each plays in a word.

Stored models depend on every result here: never change one. The tables of Python and of Arrow
follow Unicode's releases, so this uses Unicode 3.2, which Python keeps frozen, and fixed ranges for
what came later. Any other later character is a letter.
"""

import sys
from unicodedata import ucd_3_2_0 as unicode

import numpy as np

# A space ends a word. A letter joins its neighbours, a sign is a word by itself, and a mark belongs
# to the character before it.
SPACE = 1
LETTER = 2
SIGN = 3
MARK = 4

Ranges = tuple[tuple[int, int], ...]
_WITHOUT_SPACES: Ranges = (
    (0x0E00, 0x0EFF),  # Thai, Lao
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x1950, 0x19FF),  # Tai Le, New Tai Lue
    (0x1A20, 0x1AAF),  # Tai Tham
    (0x2E80, 0xA4CF),  # Chinese, Japanese, Yi
    (0xF900, 0xFAFF),  # Chinese
    (0x20000, 0x3FFFF),  # Chinese
)
_LATER_SYMBOLS: Ranges = ((0x20A0, 0x2BFF), (0x1F000, 0x1FBFF))
# Unicode 14 has all of these, and promises not to change how an assigned character is folded.
_LATER_CAPITALS: Ranges = (
    (0x0237, 0x024F),  # Latin
    (0x04F6, 0x052F),  # Cyrillic
    (0x1C90, 0x1CBA),  # Georgian
    (0x1E9E, 0x1E9E),  # The capital sharp s
    (0x1E900, 0x1E921),  # Adlam
)
_INVISIBLE: Ranges = (
    (0x00AD, 0x00AD),  # The soft hyphen
    (0x061C, 0x061C),  # A direction mark
    (0x0640, 0x0640),  # The stroke that stretches an Arabic word
    (0x2060, 0x206F),  # Joiners and direction marks
    (0xFE00, 0xFE0F),  # Variation selectors, as after an emoji
    (0xE0000, 0xE01EF),  # Tags, and more variation selectors
)
# The role of each code point that this process has met, and 0 for the others.
_roles = np.zeros(sys.maxunicode + 1, np.uint8)


def _is_in(character: str, ranges: Ranges) -> bool:
    return any(first <= ord(character) <= last for first, last in ranges)


class _Folds(dict[int, str]):
    """A table for ``str.translate`` that works each character out when it is first met."""

    def __missing__(self, code: int) -> str:
        self[code] = _fold(chr(code))
        return self[code]


def _fold(character: str) -> str:
    category = unicode.category(character)
    if category == "Cf" or _is_in(character, _INVISIBLE):
        return ""
    if category == "Cn":
        return character.casefold() if _is_in(character, _LATER_CAPITALS) else character
    if character == "\N{LATIN SMALL LETTER DOTLESS I}":  # Its capital is I.
        return "i"
    return unicode.normalize("NFKD", character).casefold()


_FOLDS = _Folds()


def folded(text: str) -> np.ndarray:
    """Return the code points of a text in lower case, with every character decomposed."""
    text = text.translate(_FOLDS)
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")  # From the Turkish capital of i.
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _role(character: str) -> int:
    category = unicode.category(character)
    if category[0] == "M":
        return MARK
    if character in "!?":
        return SIGN
    if category[0] in "PZ" or category in ("Cc", "Sk") or character == "\N{REPLACEMENT CHARACTER}":
        return SPACE
    if category[0] == "S" or _is_in(character, _WITHOUT_SPACES):
        return SIGN
    if category == "Cn" and _is_in(character, _LATER_SYMBOLS):
        return SIGN
    return LETTER


def roles(codes: np.ndarray) -> np.ndarray:
    """Return the role of each code point that ``folded`` gave."""
    found = _roles[codes]
    if found.all():
        return found
    for code in np.unique(codes[found == 0]).tolist():
        _roles[code] = _role(chr(code))
    return _roles[codes]


def is_written_without_spaces(character: str) -> bool:
    """Whether a character is a letter of a script such as Chinese or Thai."""
    return character.isalpha() and _is_in(character, _WITHOUT_SPACES)
