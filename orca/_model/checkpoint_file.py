"""Writes and reads checkpoint files. Reading runs no code from the file.

A checkpoint is a ``torch.save`` dict that opens with ``weights_only=True``. It has these keys:

- ``format_version``: 3. Files of versions 1 and 2 load and resume too, and hold out the rows that
  they held out.
- ``epoch``, ``global_step`` and ``seed``: the counts over all calls, and the seed.
- ``models``, ``optimizers`` and ``schedulers``: lists of state dicts.
- ``operator`` and ``scaler``: their state.
- ``columns``: the column settings, which ``load`` uses where the estimator was given none.
- ``schema``: how columns become tensors.
- ``task`` and ``encoder``: the classes, and the encoder with a ``version`` of its own. Values are
  Arrow IPC streams, and a ``Text``'s pretrained model is a zip file, as bytes.
- ``found``: what a recommender or a forecaster has found of its events, such as the season.
- ``split``: how rows are held out, the hashes of a sample of the rows that were trained on, and
  under ``Latest`` their last time.
- ``data_versions``: the Delta tables that were trained on.
- ``run`` and ``score``: the run's id with checksums of its job, and the statistic that
  ``ModelCheckpoint`` monitored.
- ``built_with`` and ``pretrained``: the optimizers' settings before the first step, and which
  weights were pretrained.
- ``new_rows``: the state that lets the weights of new ids learn faster for a while.
- ``creation`` and ``drift``: the creators' random numbers, and what has changed outside the state
  dicts.
- ``history``, ``resume`` and ``cursor``: what exact resumption needs.
- ``earlier_history``: in files written during a ``fit`` of over 100 epochs, all but the last epochs
  of ``history``, packed.
- ``chronicle``: the epochs of earlier fits, and which epoch was the best.

Bytes over 1 MiB are stored as a tensor. A save writes a new file and renames it. On a mount that
cannot rename it copies in one pass, and checksums show a torn copy.
"""

import collections
import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from orca._model.stored_tensors import FOLDER_NAME, Piece, StoredTensor, copied, replaced, stored_in
from orca._runtime import files, leftovers
from orca._runtime.log import logger
from orca._runtime.migrations.checkpoints import upgrade_checkpoint
from orca.errors import CheckpointError

FORMAT_VERSION = 3
NUMBERED = re.compile(r"(?:^|/)checkpoint-(\d+)\.ckpt$")
_ARRAY = "orca.ndarray"
_BYTES = "orca.bytes"
_STORED = "orca.stored"
# Longer bytes are stored as a tensor. In the pickle they would swell, and be read with the header.
_INLINE_BYTES = 1 << 20
_BLOCK_EPOCHS = 100
_SCALARS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.dtype,
    torch.device,
    torch.Size,
)
_MAPPINGS = (collections.OrderedDict, collections.Counter)
_DEFAULTS: dict[str, Any] = {
    "epoch": 0,
    "global_step": 0,
    "seed": None,
    "optimizers": [],
    "schedulers": [],
    "operator": None,
    "scaler": None,
    "columns": None,
    "schema": None,
    "task": None,
    "encoder": None,
    "found": None,
    "split": None,
    "run": None,
    "creation": None,
    "drift": None,
    "history": [],
    "resume": None,
}


class _NotWholeError(CheckpointError):
    """The file was read, and its content is not a checkpoint."""


def _storable(value: Any, where: str = "the checkpoint") -> Any:
    """Return nested state in types that open with ``weights_only=True``, or raise TypeError."""
    if type(value) is bytes and len(value) > _INLINE_BYTES:
        return {_BYTES: torch.frombuffer(bytearray(value), dtype=torch.uint8)}
    if type(value) in _SCALARS or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, StoredTensor):
        name = value.folder.rpartition("/")[2]
        return {_STORED: (name, value.shape, value.dtype, list(map(tuple, value.pieces)))}
    if isinstance(value, np.generic):
        return _storable(value.item(), where)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        content = np.frombuffer(value.tobytes(), np.uint8).copy()
        return {_ARRAY: torch.from_numpy(content), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, Mapping):
        items = {_storable(k, where): _storable(v, f"{where}[{k!r}]") for k, v in value.items()}
        mapping = type(value)(items) if type(value) in _MAPPINGS else items  # type: ignore[call-arg]
        # A state dict keeps its layers' versions in an attribute.
        if type(value) is collections.OrderedDict:
            vars(mapping).update(vars(value))
        return mapping
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(_storable(each, f"{where}[{i}]") for i, each in enumerate(value))
    raise TypeError(f"{where} is a {type(value).__name__}")


def can_hold(value: Any) -> bool:
    """Whether a checkpoint can hold a value."""
    try:
        _storable(value)
    except (TypeError, RecursionError):
        return False
    return True


def _revive(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy().view(value["dtype"]).reshape(value["shape"])
        if _BYTES in value:
            return value[_BYTES].numpy().tobytes()
        if _STORED in value:  # ``read_as_saved`` adds the folder's parent.
            name, shape, dtype, pieces = value[_STORED]
            return StoredTensor(name, shape, dtype, tuple(Piece(*each) for each in pieces))
        for key in value:
            value[key] = _revive(value[key])
    elif type(value) in (list, tuple):
        return type(value)(map(_revive, value))
    return value


def shards_of(location: files.Location) -> str:
    """Return the folder beside a checkpoint that holds its stored tensors, if it has any."""
    return f"{files.normalise(location)}.shards"


def write(location: files.Location, state: dict[str, Any], replace: bool = True) -> bool:
    """Write a checkpoint. If that fails, an earlier file of the same name is unharmed.

    Return False if the name is taken and must not be replaced.
    """
    folders = {each.folder.rpartition("/")[2] for each in stored_in(state)}
    try:
        content = _storable({"format_version": FORMAT_VERSION, **state})
    except TypeError as error:
        raise CheckpointError(
            f"Cannot save {location}: {error}. A checkpoint holds no code, so state_dict may "
            "return only tensors, arrays, numbers, strings, and lists and dicts of them."
        ) from None
    buffer = io.BytesIO()
    torch.save(content, buffer)
    try:
        if folders:  # The file comes last, so that one that exists has its tensors.
            copied(state, shards_of(location))
        files.write_whole(location, buffer.getvalue(), replace)
    except Exception as error:
        filesystem, path = files.locate(location)
        if isinstance(error, FileExistsError) and not replace and filesystem.exists(path):
            return False
        raise CheckpointError(f"Cannot write {location}: {error}") from error
    if folders or replace:
        _remove_shards(location, folders)
    return True


def remove(location: files.Location) -> None:
    """Remove a checkpoint, and then its stored tensors."""
    files.remove_file(location)
    _remove_shards(location)


def _remove_shards(location: files.Location, kept: Collection[str] = ()) -> None:
    """Remove the stored tensors that are not kept, and the drafts of killed processes."""
    parent = shards_of(location)
    names = files.folders_in(parent)
    unused = set(filter(FOLDER_NAME.fullmatch, names)).difference(kept)
    for name in names:
        maker = leftovers.NAME.search(name)
        if maker is not None and leftovers.has_ended(maker):
            unused.add(name)
    for name in unused:
        files.remove_folder(files.join(parent, name))
    if unused and not files.folders_in(parent):
        files.remove_folder(parent)


def move(source: files.Location, target: files.Location) -> None:
    """Move a checkpoint with its stored tensors, within one file system."""
    for name in filter(FOLDER_NAME.fullmatch, files.folders_in(shards_of(source))):
        files.copy_folder(*(files.join(shards_of(each), name) for each in (source, target)))
    files.move_file(source, target)
    _remove_shards(source)


class PackedHistory:
    """Serialises a run's history in blocks of epochs, each block only once.

    This keeps a checkpoint late in a long run as cheap to write as an early one.
    """

    def __init__(self) -> None:
        self._content = bytearray()
        self._sizes = list[int]()

    def entries(self, history: list[Any], storable: Callable[[Any], Any]) -> dict[str, Any]:
        """Return a checkpoint's entries for a history that only grows."""
        while len(history) > (start := len(self._sizes) * _BLOCK_EPOCHS) + _BLOCK_EPOCHS:
            block = _storable(list(map(storable, history[start : start + _BLOCK_EPOCHS])))
            torch.save(block, buffer := io.BytesIO())
            self._content = self._content + buffer.getvalue()
            self._sizes.append(len(buffer.getvalue()))
        entries: dict[str, Any] = {"history": list(map(storable, history[start:]))}
        if self._sizes:
            content = torch.frombuffer(self._content, dtype=torch.uint8)
            entries["earlier_history"] = {"bytes": content, "sizes": self._sizes}
        return entries


def read(location: files.Location) -> dict[str, Any]:
    """Read a checkpoint of orca's, one of BigDL Orca's, or a bare state dict."""
    return normalise(read_as_saved(location), str(location))


class _Skipped(dict[object, object]):
    """A placeholder for a tensor, or for any other object that ``read_header`` leaves out."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        pass


class _HeaderReader(pickle.Unpickler):
    """Reads the plain values of a pickle. It imports nothing, and so runs no code."""

    def find_class(self, module: str, name: str) -> type:
        return _Skipped

    def persistent_load(self, storage: object) -> None:
        return None


def read_header(location: files.Location) -> dict[str, Any] | None:
    """Return a checkpoint's numbers and text without fetching its tensors.

    The result is None if there is no such file, and empty if it is not a whole checkpoint.
    """
    try:
        filesystem, path = files.locate(location)
        with (
            filesystem.open(path, "rb", block_size=1 << 16) as file,
            zipfile.ZipFile(file) as zipped,
        ):
            pickles = [name for name in zipped.namelist() if name.endswith("/data.pkl")]
            return dict(_HeaderReader(zipped.open(pickles[0])).load())
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, pickle.UnpicklingError, IndexError, TypeError, ValueError):
        return {}
    except Exception as error:
        raise CheckpointError(f"Cannot read {location}: {error!r}") from error


def read_as_saved(
    location: files.Location, safe_globals: Callable[[bytes], list[Any]] | None = None
) -> Any:
    """Return a file's content in its saved layout, after checking its checksums and version.

    ``safe_globals`` is given the file's bytes, and returns further classes that torch may build.
    """
    try:
        filesystem, path = files.locate(location)
        content = filesystem.cat_file(path)
    except IsADirectoryError:
        raise CheckpointError(
            f"{location} is a folder. Pass Estimator.latest_checkpoint(folder) instead."
        ) from None
    except Exception as error:
        raise CheckpointError(f"Cannot read {location}: {error!r}") from error
    try:
        # torch.load does not check the archive's checksums.
        if content.startswith(b"PK") and zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise zipfile.BadZipFile("a checksum is wrong")
        allowed = safe_globals(content) if safe_globals else []
        with torch.serialization.safe_globals(allowed):
            saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _NotWholeError(
            f"{location} is not a checkpoint, or holds pickled code, which orca does not run. "
            "For a whole pickled model, save its state_dict() instead."
        ) from error
    except Exception as error:
        raise _NotWholeError(
            f"{location} is truncated, damaged or not a checkpoint ({error}). Use an earlier one."
        ) from error
    version = saved.get("format_version", 0) if isinstance(saved, dict) else 0
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{location} has format version {version}, and this orca reads up to {FORMAT_VERSION}. "
            "Upgrade orca."
        )
    return replaced(_revive(saved), StoredTensor, lambda each: each.moved_to(shards_of(location)))


def normalise(saved: Any, name: str) -> dict[str, Any]:
    """Convert a checkpoint in any accepted layout to the current one."""
    if isinstance(saved, dict) and saved and all(map(torch.is_tensor, saved.values())):
        saved = {"models": [saved]}
    if not isinstance(saved, dict) or not isinstance(saved.get("models"), list | tuple):
        raise CheckpointError(
            f"{name} is neither a checkpoint (a dict with 'models') nor a model's state dict."
        )
    present = {key: value for key, value in saved.items() if value is not None}
    state = {**_DEFAULTS, **present}
    if packed := state.pop("earlier_history", None):
        blocks = (io.BytesIO(b.numpy().tobytes()) for b in packed["bytes"].split(packed["sizes"]))
        earlier = (entry for each in blocks for entry in torch.load(each, weights_only=True))
        state["history"] = [*_revive(list(earlier)), *state["history"]]
    return upgrade_checkpoint(state)


def names_in(folder: files.Location) -> list[str]:
    """Return the names of the ``.ckpt`` files in a folder."""
    filesystem, path = files.locate(folder)
    try:
        entries = filesystem.ls(path, detail=True)
    except FileNotFoundError:
        return []
    except Exception as error:
        raise CheckpointError(f"Cannot list {folder}: {error!r}") from error
    names = [each["name"].rpartition("/")[2] for each in entries if each["type"] == "file"]
    return [name for name in names if name.endswith(".ckpt")]


def in_folder(folder: files.Location) -> list[str]:
    """Return the locations of the ``.ckpt`` files in a folder, newest first."""
    filesystem, path = files.locate(folder)
    times = {}
    for name in names_in(folder):
        with contextlib.suppress(FileNotFoundError):  # A running fit has just removed it.
            times[name] = filesystem.modified(f"{path}/{name}")
    # Numbered checkpoints sort by their numbers, as touching or copying changes a file's time.
    numbered = list(filter(NUMBERED.fullmatch, times))
    times |= dict.fromkeys(numbered, max(map(times.__getitem__, numbered), default=None))

    def age(name: str) -> tuple[object, ...]:
        return times[name], name == "last.ckpt", [int(each) for each in re.findall(r"\d+", name)]

    ordered = sorted(times, key=age, reverse=True)
    return [files.join(folder, name) for name in ordered]


def read_if_whole(
    location: str, reader: Callable[[str], dict[str, Any]] = read
) -> dict[str, Any] | None:
    """Return a checkpoint, or None for a file that is incomplete or has just been removed."""
    try:
        return reader(location)
    except _NotWholeError:  # An outage or a newer format must not restart training.
        logger.warning("Passing over %s, which is not whole.", location)
    except CheckpointError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
    return None
