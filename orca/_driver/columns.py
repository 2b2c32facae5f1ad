"""Chooses and checks a call's columns, from its arguments, the last fit or the encoder."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from orca._arrow import column_order
from orca._arrow.encoding import fitting
from orca._arrow.encoding.kinds import Passthrough
from orca._arrow.selection import Columns, Selection, is_name, names_in, parse_columns
from orca._arrow.shards import is_dataframe, is_frame
from orca._driver.state import State
from orca._runtime.arguments import suggest
from orca._runtime.log import warn
from orca._serving.exported_model import ExportedModel
from orca.errors import DataError
from orca.learn import _metric_base


def select(
    state: State, features: Any, labels: Any, weight: Any, group: Any = None, new: bool = False
) -> Selection:
    """Return the selection for a call's column arguments.

    Omitted features and labels default to those of the last fit, unless ``new``.
    """
    last = Selection() if new else state.selection
    for argument, name in (("weight_col", weight), ("group_col", group)):
        if name is not None and not is_name(name):
            raise TypeError(f"{argument} must be a column's name, not {name!r}.")
    recipe = state.recipe
    named = parse_columns("feature_cols", features)
    if recipe.encoding is None:  # An encoder keeps its own order.
        by_name = recipe.preprocess is not None
        named = column_order.as_trained("feature_cols", named, state.selection.features, by_name)
    targets = parse_columns("label_cols", labels)
    by_name = recipe.preprocess_labels is not None or isinstance(recipe.loss, Mapping)
    targets = column_order.as_trained("label_cols", targets, state.selection.labels, by_name)
    selection = Selection(
        named or last.features,
        targets or last.labels,
        None if weight is None else str(weight),
        inherited=features is None and labels is None,
        group=None if group is None else str(group),
        ordinals=state.selection.ordinals,
        slots=state.selection.slots,
    )
    if state.recipe.encoding is not None:
        selection = dataclasses.replace(selection, features=named, inherited=False)
        selection = fitting.features_for(state.recipe.encoding, selection)
    if state.recipe.classifies:
        _check_label(selection.labels)
        selection = dataclasses.replace(selection, apart=True)
    return selection


def state_of(exported: ExportedModel) -> State:
    """Return a state that remembers the columns that an exported model was trained on."""
    labels = exported.schema.labels
    basis = labels.basis if labels else None
    selection = Selection(
        exported.features,
        None if basis is None or basis.from_shards else basis.columns,
        ordinals=exported.schema.integer_features,
        slots=(exported.training or {}).get("slots", {}),
    )
    return State(exported.recipe, exported.settings, selection=selection)


def with_labels(state: State, data: Any, selection: Selection, holds_out: bool) -> Selection:
    """Return the selection with default labels and a default group column.

    A dict of losses names the labels. The last fit's group column is reused if a ranking metric or
    a holdout needs one.
    """
    recipe = state.recipe
    has_columns = not (data is None or callable(data))
    if isinstance(recipe.loss, Mapping) and (selection.features or selection.rest):
        selection = dataclasses.replace(selection, labels=selection.labels or list(recipe.loss))
        names = [each for each in selection.labels or () if isinstance(each, str)]
        for head in () if recipe.preprocess_labels else recipe.loss:
            if head not in names:
                raise DataError(
                    f"The loss has the head {head!r}, and label_cols no such column. "
                    f"{suggest(head, names)}"
                )
    wanted = holds_out or _metric_base.grouped(recipe.metrics)
    if selection.group is None and wanted and has_columns:
        return dataclasses.replace(selection, group=state.selection.group)
    if selection.group is not None and has_columns and not (wanted or selection.rest):
        warn("group_col has no effect without a ranking metric, or a random share to hold out.")
    return selection


def require_groups(state: State, selection: Selection) -> None:
    """Raise if a metric needs a group column and the selection has none."""
    for name in _metric_base.grouped(state.recipe.metrics, needed=True):
        if selection.group is None:
            raise DataError(f"The metric {name} ranks the rows of each group. Pass group_col.")


def select_features(state: State, features: Any) -> Selection:
    """Return the selection of a call that needs no labels."""
    chosen = select(state, features, None, None)
    return Selection(
        chosen.features, inherited=chosen.inherited, ordinals=chosen.ordinals, slots=chosen.slots
    )


def _check_label(labels: Columns | None) -> None:
    groups = list(labels.values() if isinstance(labels, Mapping) else labels or ())
    if groups and not (len(groups) == 1 and isinstance(groups[0], str)):
        raise DataError(
            f'task="classification" takes one label column, as in label_cols="churned", not '
            f"{labels}. For several, leave task out and pass a loss."
        )


def check_for_fit(state: State, selection: Selection) -> None:
    """Raise if a fit lacks labels, or if a per-column setting would have no effect."""
    recipe = state.recipe
    if recipe.classifies and (selection.features or selection.rest) and not selection.labels:
        raise DataError("A task needs labels. Pass label_cols.")
    if selection.rest and selection.features is None:  # Only the tasks will see the columns.
        return
    if (name := state.settings.group_by_length) and selection.features:
        if name not in (features := names_in(selection.features)):
            raise DataError(
                f"group_by_length names {name!r}, which is no feature. {suggest(name, features)}"
            )
    for mistake in _unused_settings(state, selection.names, selection):
        raise DataError(mistake)
    if (encoding := recipe.encoding) is None:
        return
    kinds = encoding.given | {code.name: code.kind for code in encoding.codes or ()}
    for name in set(state.given.dtypes).intersection(names_in(selection.features)):
        if kinds.get(name) != Passthrough():
            raise DataError(
                f"dtypes names {name!r}, which is the encoder's to convert. Leave it out, or give "
                f"the encoder columns={{{name!r}: Passthrough()}}."
            )


def _unused_settings(state: State, columns: list[str], selection: Selection) -> Iterator[str]:
    """Yield a message for each key of ``dtypes`` or ``handle_invalid`` that is no column in use."""
    names = dict.fromkeys(columns if selection.features else ["x", "y", *columns])
    for argument in ("dtypes", "handle_invalid"):
        by_column = getattr(state.given, argument)
        for name in by_column if isinstance(by_column, Mapping) else ():
            if name not in names and (selection.features or name.partition("[")[0] not in names):
                yield (
                    f"{argument} names {name!r}, which is not among the columns in use. "
                    f"{suggest(name, names)}"
                )


def warn_of_unused_settings(state: State, data: Any, selection: Selection) -> None:
    """Warn of per-column settings that name no known column.

    This is not an error, as a key may be meant for a label that this call does not use.
    """
    if state.given.dtypes or isinstance(state.given.handle_invalid, Mapping):
        present = data if isinstance(data, Mapping) else getattr(data, "column_names", None)
        present = data.columns if is_dataframe(data) or is_frame(data) else present or ()
        columns = [*selection.names, *state.selection.names, *map(str, present)]
        for mistake in _unused_settings(state, columns, selection):
            warn(mistake)
