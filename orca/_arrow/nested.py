"""Walks and maps nested lists, tuples and mappings of arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A leaf, or lists, tuples and mappings of leaves, nested as the user nested them.
Tree = Any


def is_sequence(tree: Tree) -> bool:
    """Whether this is a list or tuple of parts. A PackedSequence is a tuple, but one value."""
    return isinstance(tree, list | tuple) and not hasattr(tree, "batch_sizes")


def apply(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Call ``function`` on each leaf, with the same leaf of the ``others``, keeping the shape."""
    if isinstance(tree, Mapping):
        mapped = {key: apply(function, tree[key], *(o[key] for o in others)) for key in tree}
        try:
            return type(tree)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if is_sequence(tree):
        items = [apply(function, *each) for each in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def leaves(tree: Tree) -> Iterator[Any]:
    """Yield the leaves in order."""
    if is_sequence(tree) or isinstance(tree, Mapping):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(child)
    else:
        yield tree


def paths(tree: Tree) -> Iterator[tuple[list[int | str], Any]]:
    """Yield each leaf with the keys and indices that lead to it."""
    if is_sequence(tree) or isinstance(tree, Mapping):
        for step, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from (([step, *path], leaf) for path, leaf in paths(child))
    else:
        yield [], tree


def plain(value: Any, arrays: bool = False) -> Any:
    """Convert NumPy and torch scalars to Python numbers, also inside a dict.

    With ``arrays``, arrays become lists too, or a number if they have one element.
    """
    if isinstance(value, Mapping):
        return {key: plain(each, arrays) for key, each in value.items()}
    if arrays and isinstance(value, list | tuple):
        return [plain(each, arrays) for each in value]
    shape = getattr(value, "shape", None)
    if arrays and shape:
        return value.item() if set(shape) == {1} else value.tolist()
    return value.item() if shape == () else value
