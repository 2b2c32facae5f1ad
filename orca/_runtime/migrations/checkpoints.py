"""Upgrades checkpoints of formats 1 and 2."""

import math
import sys
from typing import Any

State = dict[str, Any]

# Format 1 stored a rank's position in an epoch as two lists of these values.
_PLACE_OF_FORMAT_1 = {
    "counts": ("batches", "rows", "all_rows", "last_mass"),
    "meters": ("batches", "samples", "meters", "others"),
}


def upgrade_checkpoint(saved: State) -> State:
    """Return the content of a checkpoint of any format in today's layout."""
    saved = dict(saved)
    if "format_version" in saved:  # Without it, another library trained the weights.
        saved.setdefault("pretrained", [])
    saved.setdefault("data_versions", [])
    if "chronicle" not in saved:
        best = _lowest_val_loss(saved["history"])
        saved["chronicle"] = {"best": best, "earlier": [], "earlier_best": None}
    if saved["columns"]:
        saved["columns"] = {"group_col": None, "slots": {}, **saved["columns"]}
    # The version does not tell this part's layout, as load and save carry it over unread.
    if saved["resume"]:
        saved["resume"] = _upgrade_resume(saved["resume"])
    split_seed = saved.pop("split_seed", None)
    if split_seed is not None:  # Format 2 held rows out by a hash of their exact values.
        saved["split"] = {"seed": split_seed, "hash": "exact"}
    return saved


def _lowest_val_loss(history: list[Any]) -> tuple[str, int, float] | None:
    """Return the best epoch of a checkpoint that does not record it."""
    best = None
    lowest = math.inf
    for stats in history:
        if not isinstance(stats, dict) or "epoch" not in stats:
            continue
        loss = stats.get("val_loss")
        if isinstance(loss, int | float) and loss < lowest:
            best = ("val_loss", stats["epoch"], loss)
            lowest = loss
    return best


def _upgrade_resume(resume: State) -> State:
    # Format 1 has no record of the run's limits, so no later fit counts as a longer one.
    defaults: State = {"ends": [sys.maxsize, None], "span": None, "groups": {}, "onward": None}
    upgraded = {**defaults, **resume}
    upgraded["ranks"] = [_upgrade_rank(rank) for rank in resume["ranks"]]
    if onward := upgraded["onward"]:
        upgraded["onward"] = {**onward, "resume": _upgrade_resume(onward["resume"])}
    return upgraded


def _upgrade_rank(rank: State) -> State:
    callbacks = [(name, _upgrade_callback(attributes)) for name, attributes in rank["callbacks"]]
    rank = {**rank, "callbacks": callbacks}
    if "place" not in rank:
        return rank
    rank.setdefault("modes", {})
    if not isinstance(rank["place"]["counts"], dict):
        rank["place"] = {
            part: dict(zip(names, rank["place"][part], strict=True))
            for part, names in _PLACE_OF_FORMAT_1.items()
        }
    return rank


def _upgrade_callback(attributes: State) -> State:
    """Complete the copy of the best weights that an EarlyStopping, or a subclass, holds."""
    weights = attributes.get("_weights")
    if not isinstance(weights, dict) or "models" not in weights:
        return attributes
    return {**attributes, "_weights": {"others": {}, "spares": {}, **weights}}
