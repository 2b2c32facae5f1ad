"""The values that a search may give a key of its space."""

from collections.abc import Callable, Iterable
from typing import Any

from orca.automl import _domains
from orca.automl._domains import Domain as _Domain

__all__ = [
    "choice",
    "choice_n",
    "grid_search",
    "loguniform",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]


def uniform(lower: float, upper: float) -> _Domain:
    """A float between two bounds."""
    return _domains.Range(lower, upper)


def quniform(lower: float, upper: float, q: float) -> _Domain:
    """A multiple of ``q`` between two bounds, which are included."""
    return _domains.Range(lower, upper, q)


def loguniform(lower: float, upper: float, base: float = 10) -> _Domain:
    """A float whose logarithm is uniform. The bounds are the values, and no ``base`` changes it."""
    return _domains.Range(lower, upper, base=base)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> _Domain:
    """The same, rounded to a multiple of ``q`` between the bounds."""
    return _domains.Range(lower, upper, q, base)


def randn(mean: float = 0.0, std: float = 1.0) -> _Domain:
    """A float from a normal distribution."""
    return _domains.Normal(mean, std)


def qrandn(mean: float, std: float, q: float) -> _Domain:
    """The same, rounded to a multiple of ``q``."""
    return _domains.Normal(mean, std, q)


def randint(lower: int, upper: int) -> _Domain:
    """A whole number from ``lower`` up to, but without, ``upper``."""
    _domains.require_whole(lower=lower, upper=upper)
    if upper <= lower:
        raise ValueError(f"randint leaves out upper, so {upper} must be above {lower}.")
    return _domains.Range(lower, upper - 1, 1)


def qrandint(lower: int, upper: int, q: int = 1) -> _Domain:
    """A whole multiple of ``q`` between two bounds, which are included."""
    _domains.require_whole(lower=lower, upper=upper, q=q)
    return _domains.Range(lower, upper, q)


def choice(categories: Iterable[Any]) -> _Domain:
    """One of some values of any kind."""
    return _domains.Choice(categories)


def choice_n(categories: Iterable[Any], min_items: int, max_items: int) -> _Domain:
    """A list of so many different values, in the order of ``categories``."""
    return _domains.Subset(categories, min_items, max_items)


def sample_from(func: Callable[..., Any]) -> _Domain:
    """What ``func(spec)`` gives. ``spec.config`` has the other values, also as attributes."""
    return _domains.Computed(func)


def grid_search(values: Iterable[Any]) -> _Domain:
    """Each of some values in turn. Each point of a space's grid is run ``n_sampling`` times."""
    return _domains.Grid(values)
