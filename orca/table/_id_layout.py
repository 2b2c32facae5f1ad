"""Where an encoder's ids lie in a table of embeddings, and the buffers that hold such facts."""

import dataclasses

import numpy as np
import torch
from torch import nn

from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds.base import FittedColumn
from orca._arrow.encoding.sizes import require_memory

# Building a table takes an id's 8 float32 weights twice, and a few numbers more.
_BYTES_AN_ID = 3 * 8 * 4


def add_buffers(module: nn.Module, **arrays: np.ndarray) -> None:
    """Register buffers that checkpoints leave out, as the encoder determines their values."""
    for name, values in arrays.items():
        dtype = torch.get_default_dtype() if values.dtype.kind == "f" else None
        module.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)


@dataclasses.dataclass(frozen=True)
class IdLayout:
    """Where the ids of all columns lie in one table of embeddings."""

    # What is added to the ids of each position in ``categories``, and then of each list.
    offsets: np.ndarray
    # For each of those sums, the table's row. And for each row, its number of training rows.
    homes: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding, lists: list[str]) -> "IdLayout":
        """Lay out the ids of an encoding's ``categories``, and of these lists."""
        places = [*encoding.categories, *((encoding.by_name[name], 0) for name in lists)]
        _require_room(places)
        # The table has a section for each vocabulary, and for each id column without one.
        # ``starts`` has each section's offset, and ``rows`` the training rows of each of its ids.
        starts: dict[object, int] = {}
        rows: list[np.ndarray] = []
        homes = []
        offsets = []
        for place, (column, size) in enumerate(places):
            if (key := column.owner or place) not in starts:
                start = starts[key] = sum(map(len, rows))
                rows.append(encoding.rows_by_id(column, size))
                homes.append(np.arange(len(rows[-1])) + start)
                if column.owner and not rows[-1][counts.NULL]:  # No nulls: treat as unseen.
                    homes[-1][counts.NULL] = start + counts.UNSEEN
            offsets.append(starts[key])
        return cls(np.array(offsets), np.concatenate(homes), np.concatenate(rows))


def _require_room(places: list[tuple[FittedColumn, int]]) -> None:
    sizes = {column.owner or place: size for place, (column, size) in enumerate(places) if size}
    largest, size = max(places, key=lambda place: place[1])
    require_memory(
        sum(sizes.values()) * _BYTES_AN_ID,
        f"The embeddings, of which column {largest.name!r} has {size:,} as {largest.kind},",
        "Give it fewer buckets, or lower max_categories.",
    )
