"""Compares a job with a saved search of format 1, which has ``facts`` in place of an identity.

This is not among the migrations, because facts cannot be converted: the job must be described anew.
"""

import numbers
import re
from typing import Any

from torch import nn

from orca._arrow import nested
from orca.automl._domains import Domain
from orca.automl._identity import SearchJob
from orca.automl._space import BATCH_SIZE, dotted


def differences(job: SearchJob, saved: dict[str, Any]) -> list[str]:
    """Return the names of the job's arguments that differ from the saved facts."""
    facts = {
        "metric": job.goal.key,
        "metric_mode": "max" if job.goal.higher else "min",
        "epochs": int(job.fit["epochs"]),
        "search_space": _as_fact(job.space.tree),
        "group_col": job.fit.get("group_col"),
    }
    for key in ("feature_cols", "label_cols", "weight_col", BATCH_SIZE):
        facts[key] = _as_fact(job.fit.get(key))
    for key in ("config", "loss", "task"):
        facts[key] = _as_fact(job.keywords.get(key))
    if job.settings.seed is not None:
        facts["seed"] = job.settings.seed
    return [name for name, each in facts.items() if saved.get(name) != each]


def _as_fact(value: object) -> str:
    def text(leaf: object) -> str:
        if isinstance(leaf, Domain | nn.Module | str | numbers.Number | None):
            return re.sub(r" at 0x\w+", "", repr(leaf))
        return str(getattr(leaf, "__name__", type(leaf).__name__))

    named = sorted((dotted(path), text(leaf)) for path, leaf in nested.paths(value))
    return ", ".join(f"{name}={each}" if name else each for name, each in named)
