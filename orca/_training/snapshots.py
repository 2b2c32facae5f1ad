"""Takes snapshots during ``fit``, and resumes from them."""

import copy
import math
import time
from typing import Any

import torch

from orca._arrow import nested
from orca._batches.feeds.feed import Feed
from orca._model.framework_hooks import FitExtent
from orca._model.parts import Parts
from orca._model.replica import Replica
from orca._model.replica_state import Stateful, on_cpu
from orca._model.snapshot import Snapshot
from orca._model.stored_tensors import stored_in
from orca._model.untracked_state import checksum
from orca._runtime import randomness
from orca._runtime.log import warn
from orca._runtime.tensors import has_values, local_part
from orca._training.callback_state import CallbackState
from orca._training.epoch import Epoch
from orca._training.hooks import Hooks
from orca._training.protocol import Emit, FitPlan, Saved, Stats
from orca._training.replica import TrainingReplica

# Timed snapshots wait at least this many times as long as the last one took.
_WORK_PER_SNAPSHOT = 100


class Snapshots:
    """Takes and restores the snapshots of one ``fit`` on one rank.

    Only a snapshot within an epoch holds the random state. Between epochs, that follows from the
    seed.
    """

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        hooks: Hooks,
        plan: FitPlan,
        emit: Emit,
        span: FitExtent | None,
        parts: list[Stateful],
    ) -> None:
        """``parts`` hold the loop's own state, which is the same on all ranks."""
        self._parts = parts
        self._span = None if span is None else tuple(span)
        self._replica = replica
        self._hooks = hooks
        self._plan = plan
        self._emit = emit
        self._callbacks = CallbackState(replica, plan.callbacks)
        self._feed = feed
        self._can_seek = _can_seek(replica, feed)
        self._due = time.monotonic() + plan.snapshot_seconds
        # Masks and constraints may be infinite on purpose.
        self._infinite = self._inspect()[1]
        # The optimizers' parameter groups just before the "run" hooks and the "epoch" hooks.
        self._groups: dict[str, list[list[dict[str, Any]]]] = {}
        # The state that a longer run would have continued from, if it is not the final state.
        # Checkpoints store it under the key "onward".
        self._before_end: dict[str, Any] | None = None

    def is_due(self) -> bool:
        """Whether the timer has run out on this rank."""
        return time.monotonic() >= self._due

    def before_hooks(self, moment: str, resumed: dict[str, Any] | None) -> None:
        """Record the optimizers' parameter groups before the "run" or the "epoch" hooks.

        When resuming, first restore the recorded groups, so that the hooks find them as they did
        the first time.
        """
        parts = self._replica.parts()
        earlier = resumed["resume"]["groups"].get(moment, ()) if resumed else ()
        for optimizer, groups in zip(parts.optimizers, earlier, strict=False):
            parts.regroup(optimizer, [group["params"] for group in groups])
            for own, group in zip(optimizer.param_groups, groups, strict=False):
                if moment == "run":  # begin() loads the snapshot's own values right after.
                    own.update({k: v for k, v in group.items() if k not in ("params", "fused")})
        self._groups[moment] = [_groups_of(each, parts) for each in parts.optimizers]

    def begin(self, resumed: dict[str, Any] | None) -> None:
        """Record the state after ``before_run``, and load the snapshot if this is a resumed fit."""
        self._callbacks.note_start()
        self._replica.untracked_state.note()
        if resumed is not None:
            self._replica.load_state(resumed)
            ranks = resumed["resume"]["ranks"]
            self._before_end = resumed["resume"]["onward"]
            for part in self._parts:
                part.load_state_dict(resumed["resume"])
            self._callbacks.load_state_dict(ranks[self._replica.rank % len(ranks)]["callbacks"])

    def _state(self, within: Epoch | None) -> dict[str, Any] | None:
        """Return the state of all ranks on rank 0. All ranks call this together."""
        replica = self._replica
        parts = self._replica.parts()
        own: dict[str, Any] = {"callbacks": self._callbacks.state_dict(), "operator": None}
        gradients = self._gradients()
        if replica.rank:
            own |= {
                "operator": replica.operator.state_dict(),
                "values": replica.untracked_state.note(),
            }
        if gradients is not None:  # They differ while a step accumulates under no_sync().
            sums = [checksum(each) for each in gradients if has_values(each)]
            if replica.from_first(sums) != sums:
                own["gradients"] = gradients
        if within is not None:
            own |= {"place": within.state_dict(), "random": randomness.capture()}
            own["buffers"] = list(parts.buffers.values()) if replica.rank else []
            own["modes"] = {name: layer.training for name, layer in parts.layers.items()}
        total, infinite = self._inspect()
        # Rank 0 does not send to itself: its callbacks may hold a copy of the whole model.
        sent = on_cpu(own) if replica.rank else None
        ranks = replica.collective.gather((sent, total, infinite - self._infinite))
        if ranks:
            states, totals, infinite_names = zip(*ranks, strict=True)
            self._check(list(totals), list(set().union(*infinite_names)))
        state = replica.state_on_first()
        if state is None:
            return None
        resume = {
            "ranks": [on_cpu(own), *states[1:]],
            "data": self._feed.fingerprint,
            "can_seek": self._can_seek,
            "stopped": bool(self._hooks.runner.stop),
            "gradients": gradients,
            "span": self._span,
            "ends": list(self._plan.ends),
            "groups": {k: v for k, v in self._groups.items() if k == "run" or within is not None},
        }
        for part in self._parts:
            resume |= part.state_dict()
        return {**state, "resume": resume}

    def take(
        self,
        within: Epoch | None = None,
        entry: Stats | list[Stats] | None = None,
        stats: Stats | None = None,
    ) -> None:
        """Send the driver a snapshot. All ranks call this together."""
        start = time.monotonic()
        seconds = self._plan.snapshot_seconds
        state = self._state(within)
        posts = self._hooks.backend.held_posts
        self._hooks.backend.held_posts = []
        if state is not None:
            state["resume"]["onward"] = self._before_end_if_changed(state)
            snapshot = self._replica.frozen_weights.snapshot(state)
            self._emit(Saved(snapshot, within is None or self._can_seek, posts, entry, stats))
        now = time.monotonic()
        if seconds:
            seconds = max(seconds, _WORK_PER_SNAPSHOT * (now - start))
        self._due = now + seconds

    def note_before_end(self, within: Epoch | None) -> None:
        """Save the state from just before the run ends, so that a longer run can resume there.

        Ending the run changes the state: an epoch that was cut short is closed, and hooks may act.
        Only the first call counts. All ranks call this together.
        """
        if self._before_end is not None:
            return
        state = self._state(within)
        if state is None:  # Only rank 0 keeps it.
            self._before_end = {}
            return
        groups = [each["param_groups"] for each in state.pop("optimizers")]
        kept = {"models": state["models"], "resume": state["resume"]}
        rest = Snapshot.of({**state, "groups": groups, **dict.fromkeys(kept)}).open()
        copied = self._replica.frozen_weights.copy(kept, models=bool(self._hooks.listeners))
        self._before_end = rest | copied

    def _before_end_if_changed(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """Return what ``note_before_end`` saved, if ``state`` has other weights or a new epoch."""
        earlier = self._before_end
        if not earlier:
            return None
        models = earlier["models"]
        if models is not None and _checksums(models) != _checksums(state["models"]):
            return earlier
        if earlier["epoch"] < state["epoch"]:
            return {**earlier, "models": None}
        return None

    def _inspect(self) -> tuple[float, set[str]]:
        """Return a sum over the weights, and the names of the tensors that are not finite."""
        parts = self._replica.parts()
        total = 0.0
        infinite = set()
        named = {n: local_part(t) for n, t in (parts.parameters | parts.buffers).items()}
        named = {n: t.detach() for n, t in named.items() if has_values(t) and t.is_floating_point()}
        sums = [_size(each).cpu() for each in named.values()]
        for (name, tensor), value in zip(named.items(), map(float, sums), strict=True):
            if math.isfinite(value):
                if name in parts.parameters and not self._replica.rows_of(parts.parameters[name]):
                    total += value
            elif not tensor.isfinite().all():
                infinite.add(name)
        return total, infinite

    def _check(self, totals: list[float], infinite: list[str]) -> None:
        replica = self._replica
        if infinite:
            raise FloatingPointError(
                f"The weights became NaN or infinite by step {replica.global_step}, among them "
                f"{min(infinite)}. The estimator keeps its last good snapshot. Lower the learning "
                "rate, pass max_grad_norm, or scale the features."
            )
        if max(totals) - min(totals) > 1e-5 * max(totals) and replica.kept_equal:
            warn(
                "The workers' weights differ. Custom code must call the models that the "
                "operator holds or that register returns, and update them alike on every rank."
            )

    def _gradients(self) -> list[torch.Tensor | None] | None:
        """Return the gradients if there is a custom step, which may be accumulating them."""
        if not self._replica.overrides.step:
            return None
        parameters = self._replica.parts().parameters.values()
        return [None if each.grad is None else each.grad.cpu() for each in parameters]

    def resume(self, state: dict[str, Any], within: Epoch) -> None:
        """Move this rank to the snapshot's position, or else to the start of that epoch."""
        replica = self._replica
        resume = state["resume"]
        self._before_end = None
        same_world_size = len(resume["ranks"]) == replica.world_size
        own = resume["ranks"][replica.rank] if same_world_size else {}
        why = why_epoch_restarts(replica, self._feed, resume)
        if why:
            warn(f"{why}, so epoch {replica.epoch + 1} starts from its beginning.")
        elif "place" in own:
            replica.load_state(state)  # Again, as the hooks before the epoch have run once more.
            self._enter(own, within)
        gradients = own.get("gradients") or resume["gradients"] or ()
        for each, saved in zip(replica.parts().parameters.values(), gradients, strict=False):
            each.grad = None if saved is None else saved.to(each.device)

    def _enter(self, own: dict[str, Any], within: Epoch) -> None:
        parts = self._replica.parts()
        self._callbacks.load_state_dict(own["callbacks"])
        for buffer, saved in zip(parts.buffers.values(), own["buffers"], strict=False):
            if buffer.shape == saved.shape:
                buffer.data.copy_(saved)
        for name, layer in parts.layers.items():
            layer.training = own["modes"].get(name, layer.training)
        within.load_state_dict(own["place"])
        randomness.restore(own["random"])


def _groups_of(optimizer: torch.optim.Optimizer, parts: Parts) -> list[dict[str, Any]]:
    """Return a copy of an optimizer's parameter groups, with names in place of the parameters."""
    groups = []
    for group, names in zip(optimizer.param_groups, parts.layout(optimizer), strict=True):
        settings = {key: each for key, each in group.items() if key != "params"}
        groups.append({**copy.deepcopy(settings), "params": names})
    return groups


def _can_seek(replica: Replica, feed: Feed) -> bool:
    """Whether an epoch can be resumed in the middle.

    A custom ``train_epoch`` keeps its position in local variables, which no snapshot holds.
    """
    return feed.fingerprint is not None and not replica.overrides.epoch


def why_epoch_restarts(replica: Replica, feed: Feed, resume: dict[str, Any]) -> str:
    """Return why a resumed epoch must start from its beginning, or "" if it can continue."""
    if len(resume["ranks"]) != replica.world_size:
        return "The number of workers has changed"
    if feed.fingerprint is not None and resume["data"] != feed.fingerprint:
        return "The data, the batch size or worker_memory has changed"
    if not (_can_seek(replica, feed) and resume["can_seek"]):
        return "This data or operator cannot seek"
    return ""


def _checksums(state: Any) -> list[object]:
    held = [checksum(leaf) for leaf in nested.leaves(state) if has_values(leaf)]
    return [*held, *(each.digest for each in stored_in(state))]


def _size(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of the absolute values, in pieces that stay in the processor's cache."""
    pieces = tensor.reshape(-1).split(1 << 16) if tensor.is_cpu else [tensor]
    total = tensor.new_zeros((), dtype=torch.float32)
    for each in pieces:  # A list of the sums would keep glibc from reusing each piece's memory.
        total += each.abs().sum(dtype=torch.float32)
    return total
