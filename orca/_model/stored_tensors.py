"""Writes tensors in pieces with ``torch.distributed.checkpoint``, and reads any of their rows.

In a state, a ``StoredTensor`` takes the place of such a tensor. So snapshots stay small, and any
number of ranks can load one.
"""

import copy
import dataclasses
import hashlib
import io
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from orca._arrow import nested
from orca._parallel.collective import Collective
from orca._parallel.strategies import Rows
from orca._runtime import files
from orca._runtime.tensors import as_bytes
from orca.errors import CheckpointError

# A process that writes or reads a tensor holds a few pieces of this size beside its own rows.
_PIECE_BYTES = 16 << 20
# The name of a folder that ``TensorWriter`` makes.
FOLDER_NAME = re.compile("[0-9a-f]{16}")


class Piece(NamedTuple):
    """Some rows of a tensor, with their checksum and their place in a file."""

    start: int
    stop: int
    digest: str
    file: str = ""
    offset: int = 0
    length: int = 0


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a folder that ``TensorWriter`` wrote."""

    folder: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def digest(self) -> str:
        """A checksum of the values, which also depends on how they were cut into pieces."""
        described = (self.shape, self.dtype, [each[:3] for each in self.pieces])
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def moved_to(self, parent: str) -> "StoredTensor":
        """Return the tensor in the folder of the same name in ``parent``."""
        return dataclasses.replace(self, folder=files.join(parent, self.folder.rpartition("/")[2]))

    def read_piece(self, piece: Piece) -> torch.Tensor:
        """Return one of the pieces. Reading runs no code from the file."""
        location = files.join(self.folder, piece.file)
        try:
            filesystem, path = files.locate(location)
            content = filesystem.cat_file(path, piece.offset, piece.offset + piece.length)
            rows: torch.Tensor = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            if _digest(rows) != piece.digest:
                raise ValueError("a checksum is wrong")
        except FileNotFoundError:
            raise CheckpointError(
                f"The weights in {location} are missing. With sharding, model_dir must be a folder "
                "that the driver and all workers share."
            ) from None
        except Exception as error:
            raise CheckpointError(
                f"The weights in {location} are damaged ({error}). Use an earlier checkpoint."
            ) from error
        return rows

    @torch.no_grad()
    def read_into(self, target: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Fill a tensor with the rows from ``start`` on, and return it."""
        stop = start + len(target)
        for piece in self.pieces:
            first = max(piece.start, start)
            last = min(piece.stop, stop)
            if first < last:
                rows = self.read_piece(piece)[first - piece.start : last - piece.start]
                target[first - start : last - start] = rows
        return target

    def read(self) -> torch.Tensor:
        """Return the whole tensor."""
        return self.read_into(torch.empty(self.shape, dtype=self.dtype))


class Shard(NamedTuple):
    """The rows of a tensor that one rank holds."""

    values: torch.Tensor
    rows: Rows

    def pieces(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the first row and the values of each piece."""
        row_bytes = math.prod(self.rows.shape[1:]) * self.values.itemsize
        size = max(_PIECE_BYTES // max(row_bytes, 1), 1)
        for start in range(0, len(self.values) if row_bytes else 0, size):
            yield self.rows.start + start, self.values.detach()[start : start + size]


def replaced(state: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return a state with each value of a kind replaced. State dicts keep their attributes."""
    if isinstance(state, kind):
        return replace(state)
    if isinstance(state, dict):
        changed = copy.copy(state)
        for key, value in state.items():
            changed[key] = replaced(value, kind, replace)
        return changed
    if type(state) in (list, tuple):
        return type(state)(replaced(each, kind, replace) for each in state)
    return state


def stored_in(state: Any) -> list[StoredTensor]:
    """Return the stored tensors of a state."""
    return [each for each in nested.leaves(state) if isinstance(each, StoredTensor)]


def copied(state: Any, parent: str) -> Any:
    """Return a state whose stored tensors lie under ``parent``. Files are linked, if possible."""
    for folder in {each.folder for each in stored_in(state)}:
        files.copy_folder(folder, files.join(parent, folder.rpartition("/")[2]))
    return replaced(state, StoredTensor, lambda each: each.moved_to(parent))


def _digest(rows: torch.Tensor) -> str:
    return hashlib.sha256(as_bytes(rows.cpu().contiguous()).numpy().data).hexdigest()[:16]


class TensorWriter:
    """Writes the ranks' shards to new folders, except for tensors that have not changed."""

    def __init__(self, parent: str, collective: Collective) -> None:
        self._parent = parent
        self._collective = collective
        self._known: dict[str, StoredTensor] = {}

    def remember(self, state: Any) -> None:
        """Reuse a state's stored tensors from now on, and no others, whose folders may go."""
        self._known = {each.digest: each for each in stored_in(state)}

    def write(self, shards: Mapping[str, Shard]) -> dict[str, StoredTensor]:
        """Store tensors under these keys. All ranks call this together, and get the same result."""
        own = {
            key: [Piece(start, start + len(rows), _digest(rows)) for start, rows in each.pieces()]
            for key, each in shards.items()
        }
        ranks = self._collective.combine(own, list)
        folder = files.join(self._parent, self._collective.broadcast(uuid.uuid4().hex[:16]))
        found = {}
        for key, shard in shards.items():
            pieces = tuple(piece for rank in ranks for piece in rank[key])
            found[key] = StoredTensor(folder, shard.rows.shape, shard.values.dtype, pieces)
        changed = {key: shards[key] for key in found if found[key].digest not in self._known}
        places = _save(folder, changed, self._collective) if changed else {}
        for key in changed:
            pieces = tuple(Piece(*each[:3], *places[key, each.start]) for each in found[key].pieces)
            self._known[found[key].digest] = dataclasses.replace(found[key], pieces=pieces)
        return {key: self._known[each.digest] for key, each in found.items()}


class _Planner:
    """Gives torch's writer each piece. It is all that the writer asks of a ``SavePlanner``."""

    def __init__(self, pieces: dict[tuple[str, int], torch.Tensor]) -> None:
        self._pieces = pieces

    def resolve_data(self, item: Any) -> torch.Tensor:
        rows = self._pieces[item.index.fqn, item.index.offset[0]].contiguous()
        if not rows.is_cpu:
            return rows
        # With a storage of its own, the writer does not copy a piece, and keep all those copies.
        return torch.from_numpy(as_bytes(rows).numpy()).view(rows.dtype).view(rows.shape)


def _save(
    folder: str, shards: Mapping[str, Shard], collective: Collective
) -> dict[tuple[str, int], tuple[str, int, int]]:
    """Write a distributed checkpoint, and return where each piece lies, by key and first row.

    It takes the steps of ``torch.distributed.checkpoint.save``, which would write a rank's rows as
    one piece, and exchange unsigned pickles.
    """
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import _fsspec_filesystem, default_planner, metadata, planner

    pieces = {}
    items = []
    for key, shard in shards.items():
        for start, rows in shard.pieces():
            pieces[key, start] = rows
            offsets = torch.Size([start] + [0] * (rows.ndim - 1))
            data = planner.TensorWriteData(
                checkpoint.ChunkStorageMetadata(offsets, rows.shape),
                metadata.TensorProperties(rows.dtype),
                torch.Size(shard.rows.shape),
            )
            index = metadata.MetadataIndex(key, offsets)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))

    filesystem, path = files.locate(folder)
    writer: Any
    if files.is_local(filesystem):
        writer = checkpoint.FileSystemWriter(path)
    else:
        writer = _fsspec_filesystem.FsspecWriter(folder, sync_files=False)
    try:
        plan = writer.prepare_local_plan(checkpoint.SavePlan(items))
        plan = writer.prepare_global_plan([plan] * collective.size)[collective.rank]
        results = writer.write_data(plan, _Planner(pieces)).wait()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot write the weights to {folder}: {error}") from error

    def finish(ranks: list[tuple[Any, list[Any]]]) -> list[Any]:
        plans, written = zip(*ranks, strict=True)
        writer.finish(default_planner.create_default_global_save_plan(list(plans))[1], written)
        return [each for rank in written for each in rank]

    places = {}
    for each in collective.combine((plan, results), finish):
        place = each.storage_data
        places[each.index.fqn, each.index.offset[0]] = (
            place.relative_path,
            place.offset,
            place.length,
        )
    return places
