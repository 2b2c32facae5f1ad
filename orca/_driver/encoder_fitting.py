"""Has the workers fit the classes and the encoder, and hold out rows, as a ``fit`` starts."""

import dataclasses

from orca._arrow.encoding import fitting
from orca._arrow.encoding.summary import EncoderFitRequest
from orca._arrow.selection import names_in
from orca._batches.feeds.holdout import Holdout
from orca._driver import columns
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._runtime.cluster import spark_session
from orca._training.protocol import Stage
from orca._workers.backends.group import Group
from orca._workers.jobs.fit_encoder import FitEncoder
from orca._workers.jobs.rows import FeedSpec, Rows
from orca.table import _text_model


def request_for(state: State, data: Source) -> EncoderFitRequest | None:
    """Return the request for fitting the encoder, or None if it has nothing to learn.

    An unfitted encoder learns everything. A fitted one learns only the scale of these labels.
    """
    recipe = state.recipe
    selection = data.selection
    if (encoding := recipe.encoding) is None or data.is_encoder_fitted:
        return None
    labels = [] if recipe.classifies else names_in(selection.labels)
    if encoding.codes is not None:
        if not selection.rest:  # A checkpoint may have loaded it since the call was checked.
            fitting.check_columns(encoding, names_in(selection.features))
        # An untrained model is built for these labels, even if the encoder was fitted on others.
        if not labels or state.progress != (0, 0):
            return None
    zone = spark_session.time_zone(data.session)
    return EncoderFitRequest(encoding, labels, zone, recipe.preprocess_labels is None)


def is_due(state: State, data: Source) -> bool:
    """Whether the classes or the encoder must be fitted before a model can be built."""
    return request_for(state, data) is not None or not state.recipe.is_fitted


def settle(
    state: State, group: Group, data: Source, rows: FeedSpec, holdout: Holdout | None
) -> Rows | None:
    """Fit the classes and the encoder if needed, and return the held-out rows, if any."""
    if holdout is None and not is_due(state, data):
        return None
    request = request_for(state, data)
    assert isinstance(rows, Rows)
    number = next(group.numbers)
    recipe = state.recipe
    split = None if holdout is None else (holdout, number)
    job = FitEncoder(
        rows, recipe.task, recipe.encoding, state.settings.handle_invalid, request, split
    )
    group.on_event(Stage("fitting the encoder" if request else "looking through the rows"))
    embedders = _text_model.fetch_all(request.encoding) if request else {}
    task, fitted = group.run(job)[0]
    state.settle(task, fitted and fitted.with_embedders(embedders))
    if rows.selection.features is None and (encoding := state.recipe.encoding) is not None:
        # Only now are the columns of shards known.
        columns.check_for_fit(
            state, dataclasses.replace(rows.selection, features=[*encoding.names])
        )
    return None if holdout is None else Rows(number, rows.selection)
