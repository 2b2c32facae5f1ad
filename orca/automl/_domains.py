"""The domains that ``hp``'s functions return. Each validates its arguments, and draws values."""

import copy
import inspect
import itertools
import math
import numbers
import statistics
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from orca._arrow import nested
from orca._runtime.arguments import check_count, check_positive

_PLAIN = (type(None), bool, int, float, str)
# A normal distribution is drawn through its quantiles, which must stay short of 0 and 1.
_TAIL = 1e-9
# Optuna keeps a copy of a choice's values with every trial.
_MOST_VALUES = 1_000_000


class Domain:
    """The values that one key may take."""

    def draw(self, trial: Any, name: str) -> Any:
        """Return a trial's value."""
        raise NotImplementedError

    def variant(self) -> str:
        """Return a tag that separates domains which Optuna cannot sample under the same name."""
        return type(self).__name__

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_" and v is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


def require_whole(**named: object) -> None:
    """Raise unless each value is a whole number."""
    for name, value in named.items():
        check_count(name, value, -(2**63))


def _require_finite(**named: Any) -> None:
    for name, value in named.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}.")


def _multiple(count: int, q: Any) -> Any:
    """Return ``count * q`` in decimal arithmetic, so that 3 times 0.1 is exactly 0.3."""
    return count * int(q) if isinstance(q, numbers.Integral) else float(count * Decimal(str(q)))


class Range(Domain):
    """The numbers between two bounds, optionally on a log scale or in multiples of ``q``."""

    def __init__(self, lower: Any, upper: Any, q: Any = None, base: float | None = None) -> None:
        _require_finite(lower=lower, upper=upper)
        check_positive("q", q, optional=True)
        check_positive("base", base, optional=True)
        if lower > upper:
            raise ValueError(f"lower must not be above upper, but {lower} is above {upper}.")
        if base and lower <= 0:
            raise ValueError(f"The bounds are values, not exponents, so {lower} must be above 0.")
        self.lower = lower
        self.upper = upper
        self.q = q
        self.log = True if base else None  # The repr, which saved searches hold, leaves out None.
        if q is not None:
            step = Decimal(str(q))
            # The first and the last multiple of q within the bounds, as counts of q.
            self._first = math.ceil(Decimal(str(lower)) / step)
            self._last = math.floor(Decimal(str(upper)) / step)
            if self._first > self._last:
                raise ValueError(f"No multiple of {q} lies between {lower} and {upper}.")

    def draw(self, trial: Any, name: str) -> Any:
        """Return a trial's value."""
        if self.q is None:
            return trial.suggest_float(name, self.lower, self.upper, log=bool(self.log))
        if self.log:
            return self._rounded(trial.suggest_float(name, self.lower, self.upper, log=True))
        low = _multiple(self._first, self.q)
        high = _multiple(self._last, self.q)
        if isinstance(self.q, int):
            return trial.suggest_int(name, low, high, step=self.q)
        return self._rounded(trial.suggest_float(name, low, high, step=self.q))

    def _rounded(self, value: float) -> Any:
        """Return the nearest multiple of ``q`` within the bounds."""
        count = min(max(round(value / self.q), self._first), self._last)
        return _multiple(count, self.q)

    def variant(self) -> str:
        """Return its scale. The bounds may differ from trial to trial."""
        return f"log={bool(self.log)}, q={self.q}"


class Normal(Domain):
    """A normal distribution."""

    def __init__(self, mean: float, std: float, q: Any = None) -> None:
        _require_finite(mean=mean, std=std)
        check_positive("std", std)
        check_positive("q", q, optional=True)
        self.mean = mean
        self.std = std
        self.q = q

    def draw(self, trial: Any, name: str) -> Any:
        """Return a trial's value."""
        share = trial.suggest_float(name, _TAIL, 1 - _TAIL)
        value = statistics.NormalDist(self.mean, self.std).inv_cdf(share)
        return value if self.q is None else _multiple(round(value / self.q), self.q)


class Choice(Domain):
    """A choice of one value from a list. Optuna sees only a plain label for each value."""

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
            raise TypeError(f"The values to choose from must be a list, not {values!r}.")
        listed = list(itertools.islice(values, _MOST_VALUES + 1))
        if len(listed) > _MOST_VALUES:
            raise ValueError(
                f"There are more than {_MOST_VALUES:,} values to choose from. Use hp.randint or "
                "hp.quniform for a range."
            )
        self._values = [each.item() if isinstance(each, np.generic) else each for each in listed]
        if not self._values:
            raise ValueError("There are no values to choose from.")
        if any(isinstance(leaf, Domain) for leaf in nested.leaves(self._values)):
            raise TypeError(
                "The values to choose from cannot hold hp's. Give each a key of its own."
            )
        plain = all(type(each) in _PLAIN and each == each for each in self._values)
        if plain and len(set(self._values)) == len(self._values):
            self.labels = self._values
        else:
            self.labels = [_label(value, place) for place, value in enumerate(self._values)]

    @property
    def values(self) -> list[Any]:
        """The values, as they were given."""
        return self._values

    def variant(self) -> str:
        """Return its labels, which Optuna needs to be the same in all trials."""
        return repr(self)

    def draw(self, trial: Any, name: str) -> Any:
        """Return a trial's value: its own copy, if that is a list or a dict."""
        value = self._values[self.labels.index(trial.suggest_categorical(name, self.labels))]
        return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _label(value: Any, place: int) -> str:
    """Return a value's label. It holds no memory address, so it is the same in every process."""
    plain = all(type(leaf) in _PLAIN for leaf in nested.leaves(value))
    name = repr(value) if plain else getattr(value, "__name__", type(value).__name__)
    return f"{place}: {name:.60}"


class Grid(Choice):
    """A list of values that the search tries exhaustively."""


class Subset(Choice):
    """A choice of between ``least`` and ``most`` values from a list."""

    def __init__(self, values: Iterable[Any], least: int, most: int) -> None:
        super().__init__(values)
        check_count("min_items", least, 0)
        check_count("max_items", most, least)
        if most > len(self._values):
            raise ValueError(f"max_items is {most}, but there are {len(self._values)} values.")
        self.least = least
        self.most = most

    def draw(self, trial: Any, name: str) -> list[Any]:
        """Draw a count and a weight for each value, and return that many with the top weights."""
        count = trial.suggest_int(name, self.least, self.most)
        weights = [trial.suggest_float(f"{name}[{label}]", 0, 1) for label in self.labels]
        places = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)[:count]
        return [self._values[place] for place in sorted(places)]


class Computed(Domain):
    """A value that a ``sample_from`` function computes, once the other values are drawn."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"sample_from takes a function, not {function!r}.")
        self._function = function

    def compute(self, spec: Any) -> Any:
        """Call the function, with the trial's values if it takes them."""
        try:
            inspect.signature(self._function).bind(spec)
        except TypeError:
            return self._function()
        return self._function(spec)
