"""Describes a search so that ``resume`` can recognise it: a fit's identity, space and goal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orca._arrow import nested
from orca._arrow.selection import Selection
from orca._driver import identity
from orca._driver.identity import Parts
from orca._driver.trial_slots import SearchData
from orca._model.settings import Recipe, Settings
from orca._model.structure import digest
from orca._runtime import redaction
from orca.automl._choices import Goal
from orca.automl._domains import Choice, Grid
from orca.automl._space import BATCH_SIZE, Space
from orca.learn._metric_base import Metric


@dataclass(frozen=True)
class SearchJob:
    """The arguments of a search, as the user gave them."""

    # The recipe's config and the settings' seed are the user's own, without a trial's.
    recipe: Recipe
    settings: Settings
    selection: Selection
    space: Space
    goal: Goal
    # The keywords of ``from_torch``, and those of each trial's ``fit``.
    keywords: Mapping[str, Any]
    fit: Mapping[str, Any]
    total: int

    def arguments(self) -> Parts:
        """Return the parts of the identity that need neither the rows nor a built model."""
        fit = self.fit
        metrics = {f"val_{name.lower()}": each for name, each in self.goal.metrics.items()}
        metric = metrics.get(self.goal.key)
        grid = [name for name, each in self.space.domains.items() if isinstance(each, Grid)]
        own = {
            "metric": [self.goal.key, metric and _metric_settings(metric)],
            "metric_mode": self.goal.higher,
            "epochs": int(fit["epochs"]),
            "max_steps": fit.get("max_steps"),
            "info": redaction.hide(fit.get("info") or {}),
            "workers_per_trial": self.settings.num_workers,
            "the order of the grid": grid,
        }
        described = nested.apply(_described, self.space.tree)
        for key, value in redaction.hide(described).items():
            own[f"search_space[{key!r}]"] = value
        step_settings = identity.of_step_settings(
            self.settings, fit.get(BATCH_SIZE) or 0, fit.get("shuffle", True)
        )
        parts = identity.of_arguments(self.recipe, self.settings, self.selection) | step_settings
        return parts | {name: digest(value) for name, value in own.items()}


def of_rows(search_data: SearchData) -> Parts:
    """Describe the rows that the workers have prepared, and how a share of them was held out."""
    split = search_data.state.split
    rule = [split.hash, split.zone] if search_data.holds_out else None
    return {**search_data.fingerprints, "the rows that are held out": digest(rule)}


def _described(leaf: object) -> object:
    """Expand a choice to its full values, since its ``repr`` shows only short labels."""
    if not isinstance(leaf, Choice):
        return leaf
    counts = {name: each for name, each in vars(leaf).items() if isinstance(each, int)}
    return [type(leaf), leaf.values, counts]


def _metric_settings(metric: Metric) -> list[object]:
    public = {name: each for name, each in vars(metric).items() if not name.startswith("_")}
    return [type(metric), public]
