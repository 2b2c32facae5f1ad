"""Upgrades the parts of a stored model: its encoder, its task, TableNet's scale, and exports."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

State = dict[str, Any]

# The name of an export's part in format 1, which ends with its checksum.
OLD_EXPORT_PART = r"(about|module)-[0-9a-f]{32}\.pt"
# The key of a label scale from 0.2.0, which did not record the labels that it was for.
UNRECORDED_SCALE = -2


def upgrade_encoder(state: State) -> State:
    """Return the state of an encoder of version 1 or later in today's layout."""
    if state["columns"] is not None:
        added = {"seen": None, "words": None, "places": None, "magnitude": 0.0}
        state = {**state, "columns": [added | each for each in state["columns"]]}
    settings = {"train_unseen": True, "grow": True, "for_builtin_model": False}
    return {**settings, "embedders": {}, **state}


def upgrade_task(state: State) -> State:
    """Return the state of a task in today's layout."""
    decisions = {"calibration": None, "threshold": None, "threshold_is_calibrated": False}
    # A model that 0.2.0 trained may end in a softmax unnoticed, and must go on predicting.
    return {"allows_softmax": True, **decisions, **state}


def upgrade_export(about: State) -> State:
    """Return the metadata of an export of format 1 or later in today's layout."""
    return {"group_by_length": None, "training": None, "served_by": None, **about}


def upgrade_pickled_scale(layer: "nn.Module") -> None:
    """Give TableNet's last layer, if 0.2.0 pickled it, the buffers that it has today."""
    buffers = dict(layer.named_buffers(remove_duplicate=False))
    if "scale_key" in buffers:
        return
    mean = buffers["mean"]
    layer.register_buffer("positive", mean.new_tensor(0).long())
    layer.register_buffer("scale_key", mean.new_tensor(UNRECORDED_SCALE).long())
    # Registering these again makes them part of the state dict.
    layer.register_buffer("mean", mean)
    layer.register_buffer("deviation", buffers["deviation"])


def upgrade_saved_scale(state_dict: State, prefix: str, layer: "nn.Module") -> None:
    """Add the entries of TableNet's last layer to a state dict from 0.2.0."""
    key = f"{prefix}scale_key"
    if key in state_dict:
        return
    # Only the encoder had the scale, and the layer was built from that.
    state_dict.update(layer.state_dict(prefix=prefix))
    state_dict[key] = state_dict[key].new_tensor(UNRECORDED_SCALE)
