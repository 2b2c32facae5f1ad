"""Reorders the columns that a call names to match their order in training."""

from collections.abc import Mapping

from orca._arrow import nested
from orca._arrow.nested import Tree
from orca._arrow.selection import Columns, names_in
from orca.errors import DataError


def as_trained(
    argument: str, given: Columns | None, trained: Columns | None, by_name: bool
) -> Columns | None:
    """Return the columns of a call, matched by name with those of the last fit.

    Args:
        argument: What the error calls the columns, such as ``"feature_cols"``.
        given: What the call names.
        trained: What the last fit named.
        by_name: Whether the user's code looks the columns up by name, so that no place is wrong.
    """
    if given is None or trained is None:
        return given
    if isinstance(given, Mapping):  # The keywords say which input is which.
        return {
            key: _matched(argument, group, _counterpart(key, group, trained), by_name)
            for key, group in given.items()
        }
    columns: Columns = _matched(argument, given, trained, by_name)
    return columns


def places_of(name: str, given: list[str] | None, trained: list[str] | None) -> list[int] | None:
    """Return the current position of each of a column's trained slots, or None if none moved."""
    if given is None or trained is None or len(set(given)) < len(given):
        return None
    order = _matched(f"Column {name!r}", given, trained, by_name=False)
    if order == given:
        return None
    places = {slot: place for place, slot in enumerate(given)}
    return [places[slot] for slot in order]


def _counterpart(key: str, group: Tree, trained: Columns) -> Tree:
    """Return the columns that a keyword's input had in training, or its own if that is unknown."""
    if isinstance(trained, Mapping):
        return trained.get(key, group)
    for earlier in [*trained, names_in(trained)]:
        if len(names_in(earlier)) > 1 and set(names_in(earlier)) == set(names_in(group)):
            return earlier
    return group


def _matched(argument: str, given: Tree, trained: Tree, by_name: bool) -> Tree:
    names = list(nested.leaves(given))
    earlier = list(nested.leaves(trained))
    if len(names) != len(earlier):
        return given
    spellings = _spellings(earlier, names)
    places = [spellings.get(name) for name in earlier]
    if places == names:
        return given
    known = set(places)
    if known == set(names):
        return nested.apply(spellings.__getitem__, trained)
    for name, expected in zip(names, places, strict=True):
        if name in known and name != expected and not by_name:
            raise DataError(
                f"{argument} has {name!r} in another place than the model was trained with, among "
                f"other columns: {given!s:.200}, and not {trained!s:.200}. Put them in the "
                "order of training, or give them the names of training."
            )
    return given


def _spellings(earlier: list[str], names: list[str]) -> dict[str, str]:
    """Return how a call spells each earlier name that it has. Case and backticks may differ."""
    exact = set(names)
    folded = {_folded(name): name for name in exact.difference(earlier)}
    spellings = {}
    for name in earlier:
        if name in exact:
            spellings[name] = name
        elif _folded(name) in folded:
            spellings[name] = folded[_folded(name)]
    return spellings


def _folded(name: str) -> str:
    return name.replace("`", "").lower()
