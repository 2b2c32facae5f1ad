"""Describes an estimator: the rows of ``describe()``, and the parameters logged for a run."""

from collections.abc import Iterator
from typing import Any

from orca._arrow import shards
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS, Encoding
from orca._arrow.encoding.kinds.sequence import ids_name
from orca._arrow.encoding.preparation import encoded_name
from orca._arrow.selection import Selection
from orca._batches.schema import Schema
from orca._driver.state import State
from orca._model.settings import Recipe


def describe(schema: Schema, recipe: Recipe) -> Iterator[dict[str, Any]]:
    """Yield a row for each input, label and output."""
    rows: list[dict[str, Any]] = list(schema.describe())
    sources = _sources(recipe.encoding) if rows and recipe.encoding else {}
    for row in rows:
        yield row | sources.get(next(iter(row["columns"]), ""), {})
    if rows and recipe.task is not None and recipe.classifies:
        classes = recipe.task.classes
        scores = "probabilities" if schema.probabilities else "logits"
        blank: dict[str, Any] = {**rows[-1], "role": "output", "columns": [], "nulls": None}
        _, probability, label = shards.ADDED
        blank["passed"] = f"from the scores, as {scores}"
        dtype = "float64" if rows[-1]["dtype"] == "float64" else "float32"
        yield blank | {"name": probability, "dtype": dtype, "shape": (len(classes),)}
        yield blank | {"name": label, "dtype": str(classes.type), "shape": ()}


def _sources(encoding: Encoding) -> dict[str, dict[str, object]]:
    """Return the raw columns behind each encoded input, and what their nulls become."""
    made = {
        NUMBERS: (encoding.numeric, "0, with a flag"),
        CATEGORIES: ([column for column, _ in encoding.categories], "the id 0"),
        **{column.name: ([column], "the id 0") for column in encoding.others},
        **{name: ([encoding.by_name[name]], "0") for name in encoding.vectors},
        **{name: ([encoding.by_name[name]], "0, with a flag") for name in encoding.sequences},
        **{ids_name(name): ([encoding.by_name[name]], "the id 0") for name in encoding.sequences},
    }
    return {
        encoded_name(name): {"columns": list({column.name: 0 for column in codes}), "nulls": nulls}
        for name, (codes, nulls) in made.items()
    }


def parameters(state: State, selection: Selection) -> dict[str, Any]:
    """Return the parameters that distinguish one fit from another, apart from the config."""
    recipe = state.recipe
    settings = vars(state.settings)
    parts = {name: getattr(recipe, name) for name in ("model", "optimizer", "loss", "scheduler")}
    found = {
        name: getattr(each, "__name__", type(each).__name__)
        for name, each in parts.items()
        if each is not None
    }
    training = ("seed", "precision", "accumulate_steps", "max_grad_norm", "backend")
    counts = ("num_workers",) if settings["num_workers"] else ("workers_per_node",)
    found |= {name: settings[name] for name in training + counts}
    found |= {"workers_per_node": "auto"} if settings["per_gpu"] else {}
    found |= {"feature_cols": selection.features, "label_cols": selection.labels}
    found |= {
        "weight_col": selection.weight,
        "group_col": selection.group,
        "task": recipe.task and recipe.task.kind,
    }
    return {name: each for name, each in found.items() if each is not None}
