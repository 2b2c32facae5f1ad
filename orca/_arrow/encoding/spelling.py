"""Finds the texts that differ only in case, in spaces or in their Unicode form."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Removes one kind of difference from a column of text.
Fold = Callable[[pa.Array], pa.Array]
_BIN = r"^([(\[]-?(?:inf|[\d.]+?))(?:\.0)?(, -?(?:inf|[\d.]+?))(?:\.0)?([)\]])$"


def _fold_form(texts: pa.Array) -> pa.Array:
    normal = pc.utf8_normalize(texts, "NFKD")
    # pandas writes the bin (0, 30] as (0.0, 30.0] once its column has a NaN.
    return pc.replace_substring_regex(normal, _BIN, r"\1\2\3")


def _fold_case(texts: pa.Array) -> pa.Array:
    lower = pc.utf8_lower(texts)
    # The two common letters that do not come back from their capitals.
    lower = pc.replace_substring(lower, "\N{LATIN SMALL LETTER SHARP S}", "ss")
    return pc.replace_substring(
        lower, "\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}"
    )


def _fold_spaces(texts: pa.Array) -> pa.Array:
    visible = pc.replace_substring(texts, "\N{ZERO WIDTH SPACE}", "")
    visible = pc.replace_substring(visible, "\N{ZERO WIDTH NO-BREAK SPACE}", "")
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(visible))
    return pc.binary_join(words, " ")


_FOLDS = (_fold_form, _fold_case, _fold_spaces)


def folded(texts: pa.Array, folds: Sequence[Fold]) -> pa.Array:
    """Return texts without the differences that the folds remove."""
    for fold in folds:
        texts = fold(texts)
    return texts


def harmless_folds(known: pa.Array) -> list[Fold]:
    """Return the folds that can be applied without merging any of the ``known`` texts."""
    groups = _count_folded(known, _FOLDS)
    if groups == len(known):
        return list(_FOLDS)
    harmless: list[Fold] = []
    for fold in _FOLDS:
        others = [each for each in _FOLDS if each is not fold]
        is_needed = _count_folded(known, others) > groups
        # Folds overlap, as on a no-break space, so one that is not needed may still join texts.
        if not is_needed and _count_folded(known, [*harmless, fold]) == len(known):
            harmless.append(fold)
    return harmless


def addable(known: pa.Array, new: pa.Array) -> np.ndarray:
    """Return the places of the new texts that can join the known ones, with the same folds.

    Two spellings of one new text would make case count in the whole column, and "PRO" would no
    longer find "pro". So only the first of them is taken.
    """
    folds = harmless_folds(known)
    both = pa.concat_arrays([known, new])

    def distinct_under(folds: Sequence[Fold]) -> np.ndarray:
        places = firsts(folded(both, folds)) - len(known)
        return places[places >= 0]

    places = distinct_under(folds)
    if harmless_folds(pa.concat_arrays([known, new.take(places)])) == folds:
        return places
    return distinct_under(_FOLDS)


def firsts(values: pa.Array) -> np.ndarray:
    """Return the place at which each distinct value first occurs, in ascending order."""
    _, places = np.unique(values.dictionary_encode().indices.to_numpy(), return_index=True)
    return places


def _count_folded(texts: pa.Array, folds: Sequence[Fold]) -> int:
    return len(folded(texts, folds).unique())
