"""Finds out which keys of a config the user's code reads on a worker."""

import copy
import dataclasses
import gc
import mmap
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from orca._arrow import nested
from orca._model.settings import Recipe, Settings
from orca._training.replica import TrainingReplica
from orca._workers.jobs.base import Job
from orca._workers.worker import Worker

# The keys and indices that lead to a value in a nested config.
Path = tuple[Hashable, ...]


class ReadLog:
    """Records which paths of a config are looked up. A pickled copy starts empty."""

    def __init__(self, watched: Sequence[Path] = ()) -> None:
        self.watched = list(watched)
        self.configs: list[weakref.ref[WatchedConfig]] = []
        self._read: set[Path] = set()
        # Shared memory, so that reads in the processes that a DataLoader forks count too.
        self._flags = mmap.mmap(-1, len(self.watched) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadLog, (self.watched,)

    def note(self, path: Path) -> None:
        """Record that a path was looked up."""
        self._read.add(path)
        if path in self.watched:
            self._flags[self.watched.index(path)] = 1

    def read(self) -> set[Path]:
        """Return every path that was looked up, whether or not the config contains it."""
        flagged = {path for index, path in enumerate(self.watched) if self._flags[index]}
        return self._read | flagged


class WatchedConfig(dict[Any, Any]):
    """A dict that records each read of a value in a ReadLog. Its copies use the same log."""

    _log = ReadLog()
    _path: Path = ()

    @classmethod
    def of(cls, items: Iterable[tuple[Any, Any]], log: ReadLog, path: Path) -> "WatchedConfig":
        """Create the watched dict for the given path within the whole config."""
        config = cls(items)
        config._log = log
        config._path = path
        log.configs.append(weakref.ref(config))
        return config

    def _note(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._log.note((*self._path, key))

    def __getitem__(self, key: Any) -> Any:
        self._note([key])
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        # Without a method of its own here, dict(config) and **config bypass __getitem__.
        return super().__iter__()

    def get(self, key: Any, default: Any = None) -> Any:
        """Act like ``dict.get``, and record the key as read."""
        self._note([key])
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        """Act like ``dict.pop``, and record the key as read."""
        self._note([key])
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """Act like ``dict.setdefault``, and record the key as read."""
        self._note([key])
        return super().setdefault(key, default)

    def popitem(self) -> tuple[Any, Any]:
        """Act like ``dict.popitem``, and record the key as read."""
        key, value = super().popitem()
        self._note([key])
        return key, value

    def items(self) -> Any:
        """Act like ``dict.items``, and record all keys as read."""
        self._note(self)
        return super().items()

    def values(self) -> Any:
        """Act like ``dict.values``, and record all keys as read."""
        self._note(self)
        return super().values()

    def __eq__(self, other: object) -> bool:
        self._note(self)
        return super().__eq__(other)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Reads of an unpickled copy cannot be tracked, so pickling counts as reading all keys.
        return dict, (list(self.items()),)

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Act like ``dict.update``. Merging in a copy of this dict does not count as a read."""
        if isinstance(other, WatchedConfig) and other._path == self._path:  # noqa: SLF001
            other = dict.items(other)
        super().update(other, **named)

    def copy(self) -> "WatchedConfig":
        """Return a shallow copy that records to the same log."""
        return WatchedConfig.of(super().items(), self._log, self._path)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedConfig":
        twin = WatchedConfig.of((), self._log, self._path)
        memo[id(self)] = twin
        for key, value in super().items():
            twin[key] = copy.deepcopy(value, memo)
        return twin

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged


def _watched(value: Any, path: Path, log: ReadLog) -> Any:
    """Return ``value`` with each dict on the way to a watched path replaced by a WatchedConfig."""
    depth = len(path)
    if not any(len(each) > depth and each[:depth] == path for each in log.watched):
        return value
    if isinstance(value, dict):
        items = [(key, _watched(each, (*path, key), log)) for key, each in value.items()]
        return WatchedConfig.of(items, log, path)
    parts = [_watched(each, (*path, index), log) for index, each in enumerate(value)]
    return sequence_like(value, parts)


def sequence_like(sequence: nested.Tree, parts: list[Any]) -> nested.Tree:
    """Return a list, tuple or named tuple of the same type, with other parts."""
    if hasattr(sequence, "_fields"):
        return type(sequence)(*parts)
    return type(sequence)(parts)


@dataclass(frozen=True)
class WatchedRecipe(Recipe):
    """A recipe that passes a WatchedConfig to the user's code."""

    log: ReadLog = field(default_factory=ReadLog)

    @classmethod
    def of(cls, recipe: Recipe, paths: Sequence[Path]) -> "WatchedRecipe":
        """Return a recipe that watches these paths of its config."""
        parts = {each.name: getattr(recipe, each.name) for each in dataclasses.fields(Recipe)}
        return cls(**parts, log=ReadLog(paths))

    def creators_config(self) -> dict[str, Any]:
        """Return the config, wrapped so that reads are recorded."""
        config: dict[str, Any] = _watched(super().creators_config(), (), self.log)
        return config


@dataclass(frozen=True)
class Rehearsal:
    """The result of ``Rehearse``: which paths of the config were read while building a replica."""

    read: set[Path]
    # Whether the model or another part has kept the config, and so may read more in training.
    is_kept: bool
    # Checksums of what the creators made, as recorded in a run's identity.
    structure: dict[str, str]


@dataclass(frozen=True)
class Rehearse(Job[None, Rehearsal]):
    """Runs the creators and the operator's setup as a dry run, and discards the replica."""

    recipe: WatchedRecipe
    settings: Settings

    def run(self, worker: Worker, argument: None) -> Rehearsal:
        """Return what this rank read of the config, and what it built."""
        log = self.recipe.log
        replica = TrainingReplica(self.recipe, self.settings, worker.device, worker.collective)
        worker.replica = replica.build()
        parts = [replica.modules, replica.objective.loss, replica.optimizers, replica.schedulers]
        structure = replica.structure
        del replica
        worker.drop_replica()
        gc.collect()  # After this, a config survives only if one of the parts refers to it.
        is_kept = any(config() is not None for config in log.configs)
        del parts
        return Rehearsal(log.read(), is_kept, structure)


class ReportReads(Job[None, set[Path]]):
    """Reports which paths of the config a fit with a WatchedRecipe has read."""

    def run(self, worker: Worker, argument: None) -> set[Path]:
        """Return the paths that this rank has read."""
        recipe = worker.replica.recipe
        assert isinstance(recipe, WatchedRecipe)
        return recipe.log.read()
