"""Describes the values that a search may try for each key of its ``search_space``.

Each function returns a domain, from which every trial draws its own value.

Examples:
    >>> from orca.automl import hp
    >>> search_space = {
    ...     "lr": hp.loguniform(1e-4, 1e-1),
    ...     "dropout": hp.quniform(0.0, 0.5, 0.1),
    ...     "depth": hp.randint(1, 5),
    ...     "batch_size": hp.choice([64, 256]),
    ...     "optimizer": hp.grid_search(["sgd", "adam"]),
    ...     "width": hp.sample_from(lambda spec: 32 * spec.config.depth),
    ... }
"""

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
    """Draw a float uniformly between two bounds.

    Args:
        lower: The lower bound.
        upper: The upper bound.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"dropout": hp.uniform(0.0, 0.5)}
    """
    return _domains.Range(lower, upper)


def quniform(lower: float, upper: float, q: float) -> _Domain:
    """Draw a multiple of ``q`` uniformly between two bounds.

    Args:
        lower: The lower bound, inclusive.
        upper: The upper bound, inclusive.
        q: The step between values.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"dropout": hp.quniform(0.0, 0.3, 0.1)}  # 0.0, 0.1, 0.2 or 0.3
    """
    return _domains.Range(lower, upper, q)


def loguniform(lower: float, upper: float, base: float = 10) -> _Domain:
    """Draw a float whose logarithm is uniform, as suits a learning rate.

    Args:
        lower: The lower bound, above 0. It is a value such as ``1e-4``, not an exponent.
        upper: The upper bound.
        base: The base of the logarithm. It does not change the distribution.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"lr": hp.loguniform(1e-4, 1e-1)}
    """
    return _domains.Range(lower, upper, base=base)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> _Domain:
    """Draw a float like ``loguniform``, and round it to a multiple of ``q`` within the bounds.

    Args:
        lower: The lower bound, above 0. It is a value, not an exponent.
        upper: The upper bound.
        q: The step between values.
        base: The base of the logarithm. It does not change the distribution.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"width": hp.qloguniform(16, 1024, 16)}
    """
    return _domains.Range(lower, upper, q, base)


def randn(mean: float = 0.0, std: float = 1.0) -> _Domain:
    """Draw a float from a normal distribution.

    Args:
        mean: The mean.
        std: The standard deviation.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"bias": hp.randn(0.0, 0.1)}
    """
    return _domains.Normal(mean, std)


def qrandn(mean: float, std: float, q: float) -> _Domain:
    """Draw from a normal distribution, and round to a multiple of ``q``.

    Args:
        mean: The mean.
        std: The standard deviation.
        q: The step between values.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"margin": hp.qrandn(1.0, 0.2, 0.1)}
    """
    return _domains.Normal(mean, std, q)


def randint(lower: int, upper: int) -> _Domain:
    """Draw an integer uniformly from ``range(lower, upper)``.

    Args:
        lower: The lower bound, inclusive.
        upper: The upper bound, exclusive.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"depth": hp.randint(1, 4)}  # 1, 2 or 3
    """
    _domains.require_whole(lower=lower, upper=upper)
    if upper <= lower:
        raise ValueError(f"randint leaves out upper, so {upper} must be above {lower}.")
    return _domains.Range(lower, upper - 1, 1)


def qrandint(lower: int, upper: int, q: int = 1) -> _Domain:
    """Draw an integer multiple of ``q`` uniformly between two bounds.

    Args:
        lower: The lower bound, inclusive.
        upper: The upper bound. Unlike in ``randint``, it is inclusive.
        q: The step between values.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"width": hp.qrandint(32, 96, 32)}  # 32, 64 or 96
    """
    _domains.require_whole(lower=lower, upper=upper, q=q)
    return _domains.Range(lower, upper, q)


def choice(categories: Iterable[Any]) -> _Domain:
    """Draw one value from a list.

    Args:
        categories: The values to choose from, which may be of any type.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"activation": hp.choice(["relu", "tanh"])}
    """
    return _domains.Choice(categories)


def choice_n(categories: Iterable[Any], min_items: int, max_items: int) -> _Domain:
    """Draw a list of different values, which keep the order of ``categories``.

    Args:
        categories: The values to choose from.
        min_items: The fewest values to draw.
        max_items: The most values to draw.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"augmentations": hp.choice_n(["flip", "crop", "blur"], 1, 2)}
    """
    return _domains.Subset(categories, min_items, max_items)


def sample_from(func: Callable[..., Any]) -> _Domain:
    """Compute a value from the trial's other values.

    Args:
        func: A function ``f(spec)``. ``spec.config`` holds the other values, by key and as
            attributes. If it returns a domain, the value is drawn from that.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {
        ...     "depth": hp.randint(1, 4),
        ...     "width": hp.sample_from(lambda spec: 32 * spec.config.depth),
        ... }
    """
    return _domains.Computed(func)


def grid_search(values: Iterable[Any]) -> _Domain:
    """Try every value of a list. Each combination of grid values runs ``n_sampling`` times.

    Args:
        values: The values to try.

    Examples:
        >>> from orca.automl import hp
        >>> search_space = {"lr": hp.grid_search([0.01, 0.1])}  # Both are tried.
    """
    return _domains.Grid(values)
