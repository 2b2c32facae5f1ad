"""Carries a model's state over to a larger vocabulary, and shows that it predicts as before."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.growth import Growth, rows_with_ids
from orca._arrow.selection import Selection
from orca._batches.schema import Schema
from orca._model import catching_up, new_rows
from orca._model.ensemble import Ensemble
from orca._model.instances import is_instance
from orca._model.new_rows import CannotGrowError, Expansion, Lookups, Section
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._runtime import randomness
from orca._runtime.log import warnings_to
from orca._runtime.tensors import has_values
from orca._serving.predictor import Predictor

# Predictions are compared for this many old ids of each vocabulary, and as many new ones.
_CHECKED_IDS = 64


def grown_snapshot(
    recipe: Recipe, settings: Settings, snapshot: Snapshot, growth: Growth, sample: pa.RecordBatch
) -> Snapshot:
    """Return the snapshot for ``growth.grown``, or raise CannotGrowError.

    ``sample`` has a few raw rows that the model can predict.
    """
    if is_instance(recipe.model, nn.Module):
        raise CannotGrowError("it was given as a module, which orca cannot build larger")
    try:
        with randomness.RNG_LOCK.take(), randomness.seeded(0), warnings_to(lambda _: None):
            return _Trial(recipe, settings, growth, sample).carry_over(snapshot)
    except CannotGrowError:
        raise
    except Exception as error:  # The user's code may fail in any way on ids that it has no row for.
        raise CannotGrowError(f"with the new ids it fails with {error!r:.200}") from error


class _Trial:
    """Builds the model for the old and for the grown vocabularies, on this process's CPU."""

    def __init__(
        self, recipe: Recipe, settings: Settings, growth: Growth, sample: pa.RecordBatch
    ) -> None:
        policy = settings.handle_invalid
        if isinstance(policy, Mapping):  # The rows that are tried have nulls in these columns.
            with_ids = {column.name for column in growth.kept.fitted if column.owner}
            policy = {name: each for name, each in policy.items() if name not in with_ids}
        self._settings = dataclasses.replace(
            settings, precision="32", compile=False, handle_invalid=policy
        )
        self._recipe = recipe
        self._growth = growth
        self._sample = sample
        # The old and the new number of ids of each vocabulary that grows.
        old = growth.kept.all_vocabularies
        new = growth.grown.all_vocabularies
        self._sizes = {name: (old[name].size, new[name].size) for name in growth.added}

    def carry_over(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with a row for each new id, which is a copy of the unseen row."""
        state = snapshot.open()
        old = self._build(self._growth.kept, state)
        new = self._build(self._growth.grown, state)
        _require_no_unsaved_tables(state, old, new)
        sections = self._sections(new)
        expansions: dict[int, Expansion] = {}
        for saved, before, after in zip(state["models"], _tensors(old), _tensors(new), strict=True):
            for name in [name for name in saved if name in after]:
                tensor = after[name]
                if _is_derived(saved[name], before[name], tensor):
                    saved[name] = tensor.detach().clone()
                elif has_values(tensor) and saved[name].shape != tensor.shape:
                    found = sections[id(tensor)]
                    sizes = list(self._sizes.values())
                    expansion = Expansion.of(name, saved[name].shape, tensor.shape, found, sizes)
                    expansions[id(tensor)] = expansion
                    saved[name] = expansion(saved[name])
        old.load_state(snapshot.open())
        _expand_optimizers(state, old, new, expansions)
        state[catching_up.KEY] = catching_up.entry(state["global_step"], _added(new, expansions))
        grown = Snapshot.of(state)
        new.load_state(state)
        self._require_same_predictions(old, new)
        return grown

    def _build(self, encoding: Encoding, state: dict[str, Any]) -> Replica:
        recipe = dataclasses.replace(self._recipe, encoding=encoding)
        replica = build_alone(recipe, self._settings, CPU, True, state)
        replica.settle(Schema.from_state(state["schema"]))
        return replica

    def _predict(self, replica: Replica, encoding: Encoding, rows: pa.RecordBatch) -> str:
        """Return the predictions for rows that ``encoding`` encodes, as text: NaN equals NaN."""
        replica.encode_with(encoding)
        replica.set_training(False)
        with randomness.seeded(0):
            predictor = Predictor(replica, Selection(list(encoding.names)), 2 * _CHECKED_IDS)
            return repr(predictor.predict(rows).to_pylist())

    def _sections(self, new: Replica) -> dict[int, list[Section]]:
        """Return where the grown model looks the new ids up, by the ``id`` of each tensor."""
        growth = self._growth
        first = {name: np.array([old]) for name, (old, _) in self._sizes.items()}
        last = {name: np.array([size - 1]) for name, (_, size) in self._sizes.items()}
        watched = [tensor for module in _tensors(new) for tensor in module.values()]
        recordings = []
        # To the old encoding, a new value is an unseen one.
        for encoding, ids in ((growth.kept, first), (growth.grown, first), (growth.grown, last)):
            rows = rows_with_ids(self._sample, growth.grown, ids, 2)
            with Lookups(watched) as lookups:
                self._predict(new, encoding, rows)
            recordings.append(lookups)
        found = {
            id(tensor): new_rows.sections(*(lookups.of(tensor) for lookups in recordings))
            for tensor in watched
        }
        # Only an ensemble's kept members predict. Those that train have the same tables.
        for model in new.modules:
            if isinstance(model, Ensemble):
                pairs = zip(model.members.parameters(), model.kept.parameters(), strict=True)
                found |= {id(own): found[id(kept)] for own, kept in pairs}
        return found

    def _require_same_predictions(self, old: Replica, new: Replica) -> None:
        """Raise unless null, known, new and unseen values all score exactly as they did."""
        growth = self._growth
        ids = {}
        for name, vocabulary in growth.grown.all_vocabularies.items():
            known = growth.kept.all_vocabularies[name].size
            spread = [*_spread(counts.FIRST, known), *_spread(known, vocabulary.size)]
            ids[name] = np.array([counts.NULL, *spread])
        rows = rows_with_ids(self._sample, growth.grown, ids, max(map(len, ids.values())))
        expected = self._predict(old, growth.kept, rows)
        if self._predict(new, growth.kept, rows) != expected:
            raise CannotGrowError("built for more ids, it scores known values differently")
        if self._predict(new, growth.grown, rows) != expected:
            raise CannotGrowError("it has no row of its own for each new id")


def _spread(start: int, stop: int) -> list[int]:
    """Return some ids of a range, with its first and its last."""
    count = min(stop - start, _CHECKED_IDS)
    return list(np.linspace(start, stop - 1, count).round().astype(int))


def _tensors(replica: Replica) -> list[dict[str, torch.Tensor]]:
    """Return each module's parameters and persistent buffers, by their names in a state dict."""
    states = [nn.Module.state_dict(module, keep_vars=True) for module in replica.modules]
    return [{k: each for k, each in state.items() if torch.is_tensor(each)} for state in states]


def _is_derived(saved: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a tensor holds whole numbers that follow from the encoder, as offsets do."""
    if not (has_values(before) and has_values(after)) or after.is_floating_point():
        return False
    return torch.equal(saved, before) and not torch.equal(before, after)


def _require_no_unsaved_tables(state: dict[str, Any], old: Replica, new: Replica) -> None:
    """Raise if training changes a tensor that has to grow, but that no state dict holds."""
    for key in (state["drift"] or {}).get("tensors", ()):
        path, name = key.rsplit(":", 1)
        before, after = (getattr(each.parts().layers.get(path), name, None) for each in (old, new))
        if has_values(before) and has_values(after) and before.shape != after.shape:
            raise CannotGrowError(f"training changes {path}.{name}, which no state dict holds")


def _added(new: Replica, expansions: dict[int, Expansion]) -> list[tuple[str, int, torch.Tensor]]:
    """Return the name, the axis and the new rows of each parameter that has grown."""
    added = []
    for name, parameter in new.parts().parameters.items():
        if expansion := expansions.get(id(parameter)):
            added += [(name, axis, expansion.new_rows(axis)) for axis in expansion.sources]
    return added


def _expand_optimizers(
    state: dict[str, Any], old: Replica, new: Replica, expansions: dict[int, Expansion]
) -> None:
    """Expand the optimizers' saved moments as their parameters were expanded."""
    parameters = new.parts().parameters
    for place, saved in enumerate(state["optimizers"]):
        layout = saved.get("layout") or old.parts().layout(old.optimizers[place])
        for names, group in zip(layout, saved["param_groups"], strict=True):
            for name, index in zip(names, group["params"], strict=True):
                expansion = expansions.get(id(parameters.get(name or "")))
                moments = saved["state"].get(index)
                if expansion is not None and moments:
                    saved["state"][index] = {key: expansion(each) for key, each in moments.items()}
