"""Gives ids to the values that have become frequent, as a later ``fit`` starts."""

from orca._arrow import batches
from orca._arrow.encoding import growth
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._model.new_rows import CannotGrowError
from orca._runtime.log import logger
from orca._serving.further_training import ExportedModules
from orca._serving.grown_model import grown_snapshot
from orca._training.protocol import Stage
from orca._workers.backends.group import Group
from orca._workers.jobs.grow_encoder import GrowEncoder
from orca._workers.jobs.rows import FeedSpec, Rows


def grow(state: State, group: Group, data: Source, rows: FeedSpec) -> None:
    """Extend the encoder by a fit's training rows, and the model with it if it can grow."""
    recipe = state.recipe
    old = recipe.encoding
    snapshot = state.snapshot
    if old is None or snapshot is None or data.is_encoder_fitted or not isinstance(rows, Rows):
        return
    if not growth.watched_columns(old):
        return
    group.on_event(Stage("looking for new values"))
    results = group.run(GrowEncoder(rows, recipe.task, old, state.settings.handle_invalid))
    found = results[0][0]
    assert found is not None
    encoding = found.grown
    remedy = "Train a new model with a greater max_categories."
    if not old.grow:
        remedy = "This model keeps its ids (grow=False). Leave those rows out, or train a new one."
    if found.added:
        sample = batches.from_bytes(next(sample for _, sample in results if sample))
        added = ", ".join(f"{count:,} in {name!r}" for name, count in found.added.items())
        try:
            if state.settings.sharding:
                raise CannotGrowError("it is sharded")
            snapshot = grown_snapshot(recipe, state.settings, snapshot, found, sample)
            logger.info("New values get ids: %s.", added)
        except CannotGrowError as reason:
            encoding = found.kept
            remedy = 'Pass as model a creator that sizes its embeddings from config["encoder"].'
            if isinstance(recipe.model, ExportedModules):
                remedy = "Pass the module's creator to from_trained as model=."
            if state.settings.sharding:
                remedy = "A sharded model keeps its vocabulary, so train a new one."
            logger.info(
                "The model cannot grow, so new values get no ids (%s): %s. %s",
                added,
                reason,
                remedy,
            )
    found.warn_of_values_without_ids(encoding, remedy)
    # With the same recipe, the workers keep their replicas.
    if snapshot is not state.snapshot or encoding.to_state() != old.to_state():
        state.grow(encoding, snapshot)
