"""Validates a search space, enumerates its grid, and draws each trial's config from it."""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from orca._arrow import nested
from orca._runtime import randomness
from orca._runtime.arguments import check_count, suggest
from orca._workers.jobs.reads import Path, sequence_like
from orca.automl._domains import Choice, Computed, Domain, Grid

BATCH_SIZE = "batch_size"


def dotted(path: Sequence[object]) -> str:
    """Return the name of a nested key."""
    return ".".join(map(str, path))


def holds(tree: nested.Tree, kind: type = Domain) -> bool:
    """Whether any leaf of a tree is an instance of ``kind``."""
    return any(isinstance(leaf, kind) for leaf in nested.leaves(tree))


def _require_drawable(tree: nested.Tree, describe: Callable[[str], str]) -> None:
    """Raise for a value that is meant to be sampled, but would reach the config unchanged."""
    for path, leaf in nested.paths(tree):
        where = describe(dotted(path))
        is_foreign = type(leaf).__module__.startswith(("ray.tune", "optuna", "hyperopt"))
        is_uncalled = getattr(leaf, "__module__", None) == "orca.automl.hp"
        if is_foreign or is_uncalled or "grid_search" in path[1:]:
            raise TypeError(f"{where} must be a call of one of orca.automl.hp's.")
        if holds(_contents(leaf)):
            raise TypeError(
                f"{where} is a {type(leaf).__name__} that holds one of hp's. Only those in dicts, "
                "lists and tuples are drawn, so give it a key of its own."
            )


def _contents(value: Any) -> nested.Tree:
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.args, value.keywords]
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return None


@dataclass(frozen=True)
class Drawn:
    """A trial's config, what each ``sample_from`` gave for it, and the keys that these read."""

    config: dict[str, Any]
    computed: dict[str, Any]
    read: set[Path]


class Space:
    """A validated search space of nested dicts, lists and tuples.

    A leaf that does not come from ``hp`` is a constant, the same in all trials.
    """

    def __init__(self, given: Any) -> None:
        if given is None:
            given = {}
        if not isinstance(given, Mapping):
            raise TypeError(f"search_space must be a dict, not a {type(given).__name__}.")
        self.tree = dict(given)
        _require_drawable(self.tree, lambda name: f"search_space[{name!r}]")
        self.domains: dict[str, Domain] = {}
        # For each domain, the key that holds it or the list that it is in.
        self.keys: dict[str, Path] = {}
        for path, leaf in nested.paths(self.tree):
            if isinstance(leaf, Domain):
                name = dotted(path)
                if name in self.domains:
                    raise ValueError(f"Two keys of search_space are called {name!r}. Rename one.")
                self.domains[name] = leaf
                self.keys[name] = self._last_key(tuple(path))
        size = self.tree.get(BATCH_SIZE)
        if isinstance(size, list | tuple | dict):
            raise TypeError(f"batch_size must be one number, or hp.choice of them, not {size!r}.")
        self._grids = {n: each.labels for n, each in self.domains.items() if isinstance(each, Grid)}
        self.points = math.prod(map(len, self._grids.values()))

    def _last_key(self, path: Path) -> Path:
        node: nested.Tree = self.tree
        found: Path = ()
        for depth, step in enumerate(path, 1):
            if isinstance(node, Mapping):
                found = path[:depth]
            node = node[step]
        return found

    def _domain_of(self, parameter: str) -> str:
        """Return the name of the domain that has asked Optuna for a parameter."""
        if parameter in self.domains:
            return parameter
        return next(name for name in self.domains if parameter.startswith(f"{name}["))

    def key_of(self, parameter: str) -> Path:
        """Return the key that one of Optuna's parameters is drawn for."""
        return self.keys[self._domain_of(parameter)]

    def is_computed(self, parameter: str) -> bool:
        """Whether a parameter belongs to a domain that a ``sample_from`` has returned."""
        return isinstance(self.domains[self._domain_of(parameter)], Computed)

    def __contains__(self, key: str) -> bool:
        return key in self.tree

    def choices(self) -> list[Any]:
        """Return the space's leaves, with each choice replaced by the list of its values."""
        leaves = nested.leaves(self.tree)
        return [each.values if isinstance(each, Choice) else each for each in leaves]

    def fixed(self, slot: int) -> dict[str, Any]:
        """Return the grid point, as labels by name, for the trial at this position."""
        point = {}
        for name, labels in reversed(self._grids.items()):  # The last key changes fastest.
            slot, index = divmod(slot, len(labels))
            point[name] = labels[index]
        return point

    def config(self, trial: Any, seed: int) -> dict[str, Any]:
        """Return a trial's values. ``sample_from`` draws its random numbers from the seed."""
        return self.draw(trial, seed).config

    def draw(self, trial: Any, seed: int) -> Drawn:
        """Return a trial's config, with what each ``sample_from`` returned and read."""
        drawing = _Drawing(self, trial)
        with randomness.RNG_LOCK.take(), randomness.seeded(seed):
            config = {key: drawing.value((key,), node) for key, node in self.tree.items()}
        size = config.get(BATCH_SIZE)
        if isinstance(size, float) and size.is_integer():
            config[BATCH_SIZE] = int(size)
        check_count(BATCH_SIZE, config.get(BATCH_SIZE), optional=True)
        return Drawn(config, drawing.computed, drawing.read)


class _Drawing:
    """Draws one trial's values. Each ``sample_from`` runs once, when its value is first needed."""

    def __init__(self, space: Space, trial: Any) -> None:
        self._space = space
        self._trial = trial
        self._drawn = {
            name: domain.draw(trial, name)
            for name, domain in space.domains.items()
            if not isinstance(domain, Computed)
        }
        self.computed: dict[str, Any] = {}
        self.read: set[Path] = set()
        self._begun: set[str] = set()

    def value(self, path: Path, node: nested.Tree) -> Any:
        """Return a part of the space as the config has it."""
        if isinstance(node, Computed):
            return self._compute(dotted(path), node)
        if isinstance(node, Domain):
            return self._drawn[dotted(path)]
        if not holds(node):
            return node
        if isinstance(node, Mapping):
            return {key: self.value((*path, key), each) for key, each in node.items()}
        parts = [self.value((*path, index), each) for index, each in enumerate(node)]
        return sequence_like(node, parts)

    def view(self, path: Path, node: nested.Tree) -> Any:
        """Return a part of the space as ``sample_from`` sees it."""
        self.read.add(path)
        if isinstance(node, Domain):
            node = self.value(path, node)
        if type(node) is dict or (isinstance(node, Mapping) and holds(node)):
            return _DictView(self, path, node)
        if not nested.is_sequence(node):
            return node
        if holds(node, Computed):  # One of them may be asking for its neighbour.
            return _ListView(self, path, node)
        parts = [self.view((*path, index), each) for index, each in enumerate(node)]
        return sequence_like(node, parts)

    def is_computing(self, path: Path) -> bool:
        """Whether the ``sample_from`` at a path has been called, and has not returned."""
        name = dotted(path)
        return name in self._begun and name not in self.computed

    def _compute(self, name: str, domain: Computed) -> Any:
        if name not in self.computed:
            if name in self._begun:
                raise ValueError(f"The sample_from of {name!r} depends on itself.")
            self._begun.add(name)
            self.computed[name] = self._result(name, (), domain)
        return self.computed[name]

    def _result(self, name: str, path: Path, node: Any) -> Any:
        """Convert a ``sample_from`` result to plain values, drawing any domains that it holds."""
        if isinstance(node, Computed):
            spec = SimpleNamespace(config=_DictView(self, (), self._space.tree))
            result = self._result(name, path, node.compute(spec))
            _require_drawable(result, lambda _: f"What the sample_from of {name!r} returns")
            return result
        if isinstance(node, Grid):
            raise TypeError(
                f"The sample_from of {name!r} returns a grid_search, but the grid is fixed before "
                "the first trial. Return hp.choice instead."
            )
        if isinstance(node, Domain):
            return node.draw(self._trial, f"{name}[{dotted([*path, node.variant()])}]")
        if type(node) in (dict, _DictView) or (isinstance(node, Mapping) and holds(node)):
            return {key: self._result(name, (*path, key), node[key]) for key in node}
        if isinstance(node, _ListView):
            node = node.whole()
        if not nested.is_sequence(node):
            return node
        parts = [self._result(name, (*path, index), each) for index, each in enumerate(node)]
        return sequence_like(node, parts)


class _DictView(dict[Any, Any]):
    """A lazy view of ``spec.config``, or of a dict in it. Its keys are also attributes."""

    def __init__(self, drawing: _Drawing, path: Path, nodes: Mapping[Any, Any]) -> None:
        super().__init__(nodes)
        self._drawing = drawing
        self._path = path

    def __getitem__(self, key: Any) -> Any:
        return self._drawing.view((*self._path, key), super().__getitem__(key))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            where = dotted([*self._path, name])
            raise AttributeError(f"The search space has no {where!r}. {suggest(name, self)}")
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        """Yield the keys, except those whose ``sample_from`` is still running."""
        for key in super().__iter__():
            if not self._drawing.is_computing((*self._path, key)):
                yield key

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def __eq__(self, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return dict(self) != other

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ListView(Sequence[Any]):
    """A list or tuple in ``spec.config`` that holds a ``sample_from``."""

    def __init__(self, drawing: _Drawing, path: Path, nodes: Sequence[Any]) -> None:
        self._drawing = drawing
        self._path = path
        self._nodes = nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        return self._drawing.view((*self._path, places), self._nodes[places])

    def whole(self) -> nested.Tree:
        return sequence_like(self._nodes, list(self))
