"""From a raw table to a model: an encoder for its columns, and a network that takes them."""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._arrow.encoding.kinds import (
        Calendar,
        Categorical,
        CategoryList,
        Hashed,
        Numeric,
        Passthrough,
        Sequence,
        Text,
        Vector,
    )
    from orca.table._encoder import TableEncoder
    from orca.table._ensemble import TableEnsemble
    from orca.table._input import TableInput
    from orca.table._net import TableNet

__all__ = [
    "Calendar",
    "Categorical",
    "CategoryList",
    "Hashed",
    "Numeric",
    "Passthrough",
    "Sequence",
    "TableEncoder",
    "TableEnsemble",
    "TableInput",
    "TableNet",
    "Text",
    "Vector",
]
_HOMES = {
    "TableEncoder": "._encoder",
    "TableEnsemble": "._ensemble",
    "TableInput": "._input",
    "TableNet": "._net",
}
__getattr__, __dir__ = lazy.exports(
    __name__, dict.fromkeys(__all__, "orca._arrow.encoding.kinds") | _HOMES
)
