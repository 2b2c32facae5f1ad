"""Lists, tuples and mappings of arrays, to any depth."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Call ``function`` on each leaf, with the same leaf of the ``others``, keeping the shape."""
    if isinstance(tree, Mapping):
        mapped = {key: apply(function, tree[key], *(o[key] for o in others)) for key in tree}
        try:
            return type(tree)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if isinstance(tree, list | tuple):
        items = [apply(function, *each) for each in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves in order."""
    if isinstance(tree, Mapping | list | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(child)
    else:
        yield tree
