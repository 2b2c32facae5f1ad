"""Taking snapshots during ``fit``, and going on from one."""

import time
from typing import Any

import torch

from orca._distributed.replica import TrainingReplica
from orca._feeds.feed import Feed
from orca._model import randomness
from orca._model.replica import on_cpu
from orca._model.snapshot import Snapshot
from orca._protocol import Emit, Notice, Saved, Stats
from orca._training.hooks import Hooks
from orca._training.training import TrainingPass

# Timed snapshots wait at least this many times as long as the last one took.
_WORK_PER_SNAPSHOT = 100


class Snapshots:
    """Between epochs the random streams follow from the seed; within one they are saved."""

    def __init__(
        self, replica: TrainingReplica, feed: Feed, hooks: Hooks, emit: Emit, seconds: float
    ) -> None:
        self._replica, self._hooks, self._emit, self._seconds = replica, hooks, emit, seconds
        self._data = feed.fingerprint
        # A custom train_epoch keeps its place in local variables, which no snapshot holds.
        self._can_seek = self._data is not None and not replica.overrides.epoch
        self._due = time.monotonic() + seconds
        self._warned = False

    def is_due(self) -> bool:
        """Whether the timer has run out on this rank."""
        return time.monotonic() >= self._due

    def take(
        self,
        within: TrainingPass | None = None,
        entry: Stats | list[Stats] | None = None,
        stats: Stats | None = None,
    ) -> None:
        """Send the driver a snapshot. All ranks call this together."""
        replica, hooks, start = self._replica, self._hooks, time.monotonic()
        own: dict[str, Any] = {"callbacks": hooks.state(), "operator": None}
        if replica.rank:
            own["operator"] = replica.operator.state_dict()
        if within is not None:
            own |= {"place": within.state(), "random": randomness.capture()}
            own["buffers"] = replica.buffers() if replica.rank else []
        ranks = replica.collective.gather((on_cpu(own), self._checksum()))
        posts, hooks.held_posts = hooks.held_posts, []
        if ranks:
            self._check([checksum for _, checksum in ranks])
            resume = {
                "ranks": [state for state, _ in ranks],
                "data": self._data,
                "can_seek": self._can_seek,
                "stopped": bool(hooks.runner.stop),
                "gradients": self._gradients(),
            }
            snapshot = Snapshot.of({**replica.state(), "resume": resume})
            self._emit(Saved(snapshot, within is None or self._can_seek, posts, entry, stats))
        now = time.monotonic()
        self._due = now + max(
            self._seconds, _WORK_PER_SNAPSHOT * (now - start) * bool(self._seconds)
        )

    def _checksum(self) -> float:
        with torch.no_grad():
            sums = [each.abs().sum().float() for each in self._replica.parameters()]
        return float(torch.stack(sums).sum()) if sums else 0.0

    def _check(self, checksums: list[float]) -> None:
        replica = self._replica
        if any(each != each for each in checksums):
            raise FloatingPointError(
                f"The weights became NaN by step {replica.global_step}. The estimator keeps its "
                "last good snapshot. Lower the learning rate, or pass max_grad_norm."
            )
        apart = max(checksums) - min(checksums) > 1e-5 * max(checksums)
        if apart and replica.kept_equal and not self._warned:
            self._warned = True
            self._emit(
                Notice(
                    "The workers' weights differ. Custom code must call the models that the "
                    "operator holds or that register returns, and update them alike on every rank."
                )
            )

    def _gradients(self) -> list[torch.Tensor | None] | None:
        """A custom step may be accumulating by itself."""
        if not self._replica.overrides.step:
            return None
        return [None if p.grad is None else p.grad.cpu() for p in self._replica.parameters()]

    def resume(self, state: dict[str, Any], within: TrainingPass) -> None:
        """Put this rank where a snapshot was taken, or else at the start of that epoch."""
        replica, resume = self._replica, state["resume"]
        if len(resume["ranks"]) != replica.world_size:
            why = "The number of workers has changed"
        elif self._data is not None and resume["data"] != self._data:
            why = "The data, the batch size or worker_memory has changed"
        elif not (self._can_seek and resume["can_seek"]):
            why = "This data or operator cannot seek"
        else:
            why = ""
        if why and replica.rank == 0:
            self._emit(Notice(f"{why}, so epoch {replica.epoch + 1} starts from its beginning."))
        for parameter, gradient in zip(
            replica.parameters(), resume["gradients"] or (), strict=False
        ):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        if why or "place" not in resume["ranks"][0]:
            return
        own = resume["ranks"][replica.rank]
        replica.load_state(state)  # Again, as the hooks before the epoch have run a second time.
        self._hooks.restore(own["callbacks"])
        with torch.no_grad():
            for buffer, saved in zip(replica.buffers(), own["buffers"], strict=False):
                buffer.copy_(saved)
        within.resume(own["place"])
        randomness.restore(own["random"])
