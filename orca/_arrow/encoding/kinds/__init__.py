"""The ways in which a column can be encoded, and which of them a column gets by default."""

import dataclasses
from typing import Any

import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca._arrow.encoding.kinds.base import CODECS, Kind, codec_of
from orca._arrow.encoding.kinds.calendar import Calendar
from orca._arrow.encoding.kinds.categorical import Categorical
from orca._arrow.encoding.kinds.category_list import CategoryList
from orca._arrow.encoding.kinds.hashed import Hashed
from orca._arrow.encoding.kinds.numeric import Numeric
from orca._arrow.encoding.kinds.passthrough import Passthrough
from orca._arrow.encoding.kinds.sequence import Sequence, holds_events
from orca._arrow.encoding.kinds.text import Text
from orca._arrow.encoding.kinds.vector import Vector
from orca.errors import CheckpointError, DataError

__all__ = [
    "Calendar",
    "Categorical",
    "CategoryList",
    "Hashed",
    "Kind",
    "Numeric",
    "Passthrough",
    "Sequence",
    "Text",
    "Vector",
]
# Unless the user sets a length, an array of strings keeps at most this many values.
_LONGEST_LIST = 32
_DEFAULTS: dict[str, Kind] = {
    "numbers": Numeric(),
    "durations": Numeric(),
    "times of day": Numeric(),
    "times": Calendar(),
    "text": Categorical(),
    "booleans": Categorical(),
    "null": Categorical(),
    "arrays of text": CategoryList(_LONGEST_LIST),
    "arrays of null": CategoryList(_LONGEST_LIST),
}


def kind_for(name: str, held: pa.DataType, given: Kind | None, for_builtin_model: bool) -> Kind:
    """Return the user's kind for a column, or its type's default. Raise if neither fits.

    ``for_builtin_model`` allows the defaults that would change what a user's model is given.
    """
    family = values.family(held)
    if given is not None:
        codec = codec_of(given)
        if not (codec.accepts(family) or family.endswith("null")):
            takes = " or ".join(codec.takes or ())
            raise DataError(
                f"Column {name!r} is of type {held}, but {given} takes {takes}. "
                "Cast it, or give it another kind."
            )
        return given
    if family in _DEFAULTS:
        return _DEFAULTS[family]
    if holds_events(family):
        return Sequence()
    if family.startswith("arrays") and arrays.number_dtype(held) is not None:
        return Vector() if for_builtin_model else Passthrough()
    fields = ""
    if family.startswith("struct"):
        fields = f' name its fields, as in "{name}.{held[0].name}",'
    raise DataError(
        f"Column {name!r} is of type {held}, which the encoder has no kind for. Leave it out of "
        f"feature_cols,{fields} cast it, or hand it to preprocess with "
        f"columns={{{name!r}: Passthrough()}}."
    )


def owner(name: str, kind: Kind) -> str | None:
    """Return the column whose vocabulary a column uses, if it uses any."""
    return codec_of(kind).vocabulary_owner(name)


def to_state(kind: Kind) -> dict[str, Any]:
    """Return a kind as plain data."""
    state = {"kind": type(kind).__name__, **dataclasses.asdict(kind)}
    if isinstance(kind, Sequence) and kind.columns:
        state["columns"] = {name: to_state(each) for name, each in kind.columns.items()}
    return state


def from_state(state: dict[str, Any]) -> Kind:
    """Rebuild a kind from the result of ``to_state``."""
    by_name = {each.__name__: each for each in CODECS}
    if state["kind"] not in by_name:
        raise CheckpointError(
            f"The stored encoder has a column of kind {state['kind']}, which this process does "
            "not know. Upgrade orca, or first import the module that defines that kind."
        )
    # Skip the constructor's checks: an older release with wider limits may have stored this.
    kind = object.__new__(by_name[state["kind"]])
    vars(kind).update({key: each for key, each in state.items() if key != "kind"})
    if isinstance(kind, Sequence) and kind.columns:
        vars(kind)["columns"] = {name: from_state(each) for name, each in state["columns"].items()}
    return kind
