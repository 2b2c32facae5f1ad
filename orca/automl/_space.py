"""A search space as a whole: its grid, and a trial's config."""

import itertools
import math
import numbers
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from orca._arguments import check_count
from orca._columnar import nested
from orca._model import randomness
from orca.automl._domains import Computed, Domain, Grid

BATCH_SIZE = "batch_size"


def outline(value: Any) -> str:
    """Return a text for a value that a later process would give too: it holds no address."""

    def text(leaf: Any) -> str:
        if isinstance(leaf, Domain | nn.Module | str | numbers.Number | None):
            return re.sub(r" at 0x\w+", "", repr(leaf))
        return str(getattr(leaf, "__name__", type(leaf).__name__))

    named = ((".".join(map(str, path)), text(leaf)) for path, leaf in nested.paths(value))
    return ", ".join(f"{name}={each}" if name else each for name, each in sorted(named))


class _Known(dict[Any, Any]):
    """A config whose keys are attributes too. What ``sample_from`` gives is made when asked for."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(value := super().__getitem__(key), _Pending):
            return value.get()
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The search space has no {name!r}.")
        return self[name]


class _Pending:
    def __init__(self, name: str, domain: Computed, spec: SimpleNamespace) -> None:
        self._name, self._domain, self._spec = name, domain, spec
        self._begun = False
        self._value: list[Any] = []

    def get(self) -> Any:
        if not self._value:
            if self._begun:
                raise ValueError(f"The sample_from of {self._name!r} depends on itself.")
            self._begun = True
            self._value.append(self._domain.compute(self._spec))
        return self._value[0]


class Space:
    """Dicts, lists and tuples may nest. What is none of ``hp``'s is the same in all trials."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given := {} if given is None else given, Mapping):
            raise TypeError(f"search_space must be a dict, not a {type(given).__name__}.")
        self._tree = dict(given)
        self.domains: dict[str, Domain] = {}
        for path, leaf in nested.paths(self._tree):
            name = ".".join(map(str, path))
            foreign = type(leaf).__module__.startswith(("ray.tune", "optuna", "hyperopt"))
            if (
                foreign
                or "grid_search" in path[1:]
                or getattr(leaf, "__module__", 0) == "orca.automl.hp"
            ):
                raise TypeError(
                    f"search_space[{name!r}] must be a call of one of orca.automl.hp's."
                )
            if isinstance(leaf, Domain):
                if name in self.domains:
                    raise ValueError(f"Two keys of search_space are called {name!r}. Rename one.")
                self.domains[name] = leaf
        if isinstance(size := self._tree.get(BATCH_SIZE), list | tuple | dict):
            raise TypeError(f"batch_size must be one number, or hp.choice of them, not {size!r}.")
        self._grids = {n: each.labels for n, each in self.domains.items() if isinstance(each, Grid)}
        self.points = math.prod(map(len, self._grids.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._tree

    def outline(self) -> str:
        """Return what tells this space from another."""
        return outline(self._tree)

    def fixed(self, slot: int) -> dict[str, Any]:
        """Return the labels of the grid's values for the trial with this place in the search."""
        points = itertools.islice(
            itertools.product(*self._grids.values()), slot % self.points, None
        )
        return dict(zip(self._grids, next(points), strict=True))

    def config(self, trial: Any, seed: int) -> dict[str, Any]:
        """Return a trial's values. ``sample_from`` draws its random numbers from the seed."""
        spec, names = SimpleNamespace(), iter(self.domains)

        def drawn(value: Any) -> Any:
            if isinstance(value, Domain):
                name = next(names)
                computed = isinstance(value, Computed)
                return _Pending(name, value, spec) if computed else value.draw(trial, name)  # type: ignore[arg-type]
            if not any(isinstance(leaf, Domain) for leaf in nested.leaves(value)):
                return value
            if isinstance(value, Mapping):
                return _Known({key: drawn(each) for key, each in value.items()})
            return nested.apply(drawn, value)

        def settled(value: Any) -> Any:
            if isinstance(value, _Known):
                return {key: settled(value[key]) for key in value}
            if isinstance(value, _Pending):
                return value.get()
            if type(value) in (list, tuple):
                return type(value)(map(settled, value))
            return value

        spec.config = _Known({key: drawn(each) for key, each in self._tree.items()})
        with randomness.TURNS.take(), randomness.seeded(seed):
            config: dict[str, Any] = settled(spec.config)
        if isinstance(size := config.get(BATCH_SIZE), float) and size.is_integer():
            config[BATCH_SIZE] = int(size)
        check_count(BATCH_SIZE, config.get(BATCH_SIZE), optional=True)
        return config
