"""Maps a sharded model's large parameters from files, so that one process can predict with it.

The system then reads only the pages that a prediction touches, and may drop them again.
"""

import copy
import mmap
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from orca._model.hollow import LARGE_BYTES, NO_RESERVE
from orca._model.stored_tensors import StoredTensor
from orca._runtime import files
from orca._runtime.tensors import as_bytes
from orca.errors import CheckpointError

# The attribute under which a mapped parameter has its checksum and its file's location.
_FILE = "orca_file"
# Smaller tables are not worth telling the system that they are read in no order.
_RANDOM_ROWS = 100_000


def file_of(value: object) -> tuple[str, str] | None:
    """Return the checksum and the location of a parameter that is mapped from a file."""
    return vars(value).get(_FILE) if isinstance(value, nn.Parameter) else None


def forget_files(module: nn.Module) -> None:
    """Make a module's mapped parameters ordinary ones, as training will change their values."""
    for each in module.parameters():
        vars(each).pop(_FILE, None)


def joined_folder(folder: str) -> str:
    """Return where the tensors of a folder lie as plain bytes, once they have been mapped."""
    return f"{folder}.joined"


def map_into(module: nn.Module, saved: Mapping[str, Any]) -> Any:
    """Map a module's large stored parameters, and return a state dict that holds them."""
    result: Any = copy.copy(saved)
    mapped: set[int] = set()  # Tied weights come twice.
    for name, own in module.named_parameters(remove_duplicate=False):
        value = saved.get(name)
        if isinstance(value, StoredTensor) and value.nbytes >= LARGE_BYTES:
            if id(own) not in mapped:
                mapped.add(id(own))
                _map(own, value.digest, _joined(value), value.shape, value.dtype)
            result[name] = own.detach()
    return result


def parameter(
    digest: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    requires_grad: bool,
    locations: Mapping[str, str | bytes],
) -> nn.Parameter:
    """Return a mapped parameter of an export, which calls this as it is unpickled.

    ``locations`` has the location of each file, or else its content.
    """
    made = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad)
    source = locations[digest]
    if isinstance(source, bytes):
        made.data = torch.frombuffer(bytearray(source), dtype=dtype).view(shape)
    else:
        _map(made, digest, source, shape, dtype)
    return made


def _map(
    target: nn.Parameter, digest: str, location: str, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    target.data = _mapped(location, shape, dtype)
    setattr(target, _FILE, (digest, location))


def _joined(tensor: StoredTensor) -> str:
    """Return a file with a tensor's plain bytes. The first call writes it, beside the folder."""
    location = files.join(joined_folder(tensor.folder), f"{tensor.digest}.bin")
    filesystem, path = files.locate(location)
    if not filesystem.exists(path):
        pieces = (as_bytes(tensor.read_piece(each)).numpy().data for each in tensor.pieces)
        files.write_whole(location, pieces)
    return location


def _mapped(location: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return the tensor in a file of plain bytes. Writing to it does not change the file."""
    filesystem, path = files.locate(location)
    try:
        with filesystem.open(path, "rb") as source, tempfile.TemporaryFile() as download:
            file = source
            if not files.is_local(filesystem):
                shutil.copyfileobj(source, download)
                download.flush()
                file = download
            memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | NO_RESERVE)
        if shape[0] >= _RANDOM_ROWS:
            memory.madvise(mmap.MADV_RANDOM)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    except FileNotFoundError:
        raise CheckpointError(
            f"The weights in {location} are missing. A sharded model reads them from there, so "
            "keep that folder where each process that predicts can reach it, as Spark's executors."
        ) from None
    except (ValueError, RuntimeError):
        raise CheckpointError(f"{location} is truncated. Export or copy the model again.") from None
