"""One epoch of training on one rank: the default step, and exact weighting for any step."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._distributed.replica import TrainingReplica
from orca._feeds.feed import Feed, Step
from orca._inputs.calling import count_rows
from orca._protocol import FitPlan
from orca._training.hooks import Runner
from orca._training.passes import BasePass
from orca._training.statistics import RankStats
from orca.learn.pytorch._meters import NUM_SAMPLES, AverageMeterCollection, discarding, plain


class TrainingPass(BasePass):
    """All ranks take the same steps, and each one's gradient counts by its share of the rows."""

    loss_key = "train_loss"

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        runner: Runner,
        plan: FitPlan,
        after_step: Callable[["TrainingPass", bool], bool],
    ) -> None:
        """``after_step(self, updated)`` runs after each batch, and returns whether to stop."""
        super().__init__(replica, feed, runner, plan, "train")
        self._after_step = after_step
        self._accumulate = replica.settings.accumulate_steps
        self._frequency = replica.settings.scheduler_step_freq
        self.has_hooks = bool(self._before or self._after)
        # All ranks' rows so far, and the rows that this one borrowed.
        self.total_seen = self._borrowed = 0
        self._start = 0
        self._resumed: AverageMeterCollection | None = None
        self._step = Step(None, None, 0, 0, False)
        self._updates = self._default_step = False
        self._buffers: list[torch.Tensor] = []
        # The accumulation window: its batches so far, their denominators, and a scale for both.
        self._micro = 0
        self._window_mass: Any = 0
        self._window_unit = 1
        self._step_mass: Any = 0
        self._unchecked: list[tuple[int, torch.Tensor]] = []

    def state(self) -> dict[str, Any]:
        """Return this rank's place in the epoch."""
        meters = (self.meters or AverageMeterCollection())._state()
        counts = [self.index, self.seen, self.total_seen, plain(self._last_mass)]
        return {"counts": counts, "meters": meters}

    def resume(self, state: dict[str, Any]) -> None:
        """Go on from what ``state`` returned."""
        self.index, self.seen, self.total_seen, self._last_mass = state["counts"]
        self._start, self._resumed = self.index, AverageMeterCollection()
        self._resumed._restore(state["meters"])

    def open_meters(self) -> AverageMeterCollection:
        """Return the meters of this epoch."""
        self.meters, self._resumed = self._resumed or AverageMeterCollection(), None
        return self.meters

    def _length(self) -> int | None:
        return self._feed.length

    def _source(self) -> Iterator[Step]:
        start, self._start = self._start, 0
        return self._feed.steps(self._replica.epoch, start)

    def _begin(self, item: Step) -> Any:
        replica = self._replica
        self._step, self._step_mass, self._default_step = item, item.total, False
        self._updates = item.last or self._micro + 1 == self._accumulate
        # While accumulating, each batch's loss is scaled instead, as the sum comes only once.
        replica.exchange.weight = item.rows / item.total if self._accumulate == 1 else 1.0
        if not item.rows:
            self._borrowed += count_rows(item.batch)
            self._buffers = [buffer.clone() for buffer in replica.buffers()]
            discarding.set(True)
        return self._present(item.batch, item.weights, item.rows)

    def _end(self) -> bool:
        replica, step = self._replica, self._step
        if self._accumulate > 1 and not self._default_step:
            raise ValueError(
                "accumulate_steps needs the default train_batch, as a custom one steps the "
                "optimizer itself. Override forward_batch instead, or accumulate in your step."
            )
        if step.weights is not None:
            self._require_weights_used()
        self._micro = 0 if self._updates else self._micro + 1
        replica.global_step += self._updates
        if not step.rows:
            with torch.no_grad():
                for buffer, kept in zip(replica.buffers(), self._buffers, strict=False):
                    buffer.copy_(kept)
        if self._after:
            self._after()
        if not step.rows:
            discarding.set(False)
        self.index += 1
        self.seen += step.rows
        self.total_seen += step.total
        return self._after_step(self, self._updates)

    @property
    def at_last_step(self) -> bool:
        """Whether the current batch is known to end the epoch."""
        return self._step.last

    def weigh(self, loss: torch.Tensor, mass: Any) -> None:
        """Correct the gradient of a loss whose denominator is not the number of rows."""
        self._masses.append(mass)
        if not loss.requires_grad or not self._open:
            return
        rows, total = self._step.rows, self._step.total
        if mass is None:
            self._step_mass, share = None, 1.0
        else:
            whole = self._replica.collective.sum_value(mass if rows else mass * 0)
            self._step_mass, share = whole, mass / (whole + (whole == 0))
        factor = share * total / rows if rows else 1.0
        if torch.is_tensor(factor) or abs(factor - 1) > 1e-12:
            loss.register_hook(lambda gradient: gradient * factor)

    def forward(self, forward_batch: Callable[..., Any], batch: Any, info: Any) -> dict[str, Any]:
        """The default step: forward, backward and, at the end of a window, the update."""
        replica = self._replica
        if len(replica.optimizers) != 1:
            raise ValueError(
                f"The default TrainingOperator handles one optimizer, and there are "
                f"{len(replica.optimizers)}. Subclass it, override train_batch, and pass "
                "training_operator_cls."
            )
        optimizer = replica.optimizers[0]
        self._default_step = True
        if not self._micro:
            _clear_gradients(optimizer)
        if self._updates:
            output, target, loss = self._propagate(forward_batch, batch, info)
            start = self._clock()
            self._update(optimizer)
            self._clock("apply", start)
        else:
            with contextlib.ExitStack() as stack:
                for model in replica.models:
                    if isinstance(model, DistributedDataParallel):
                        stack.enter_context(model.no_sync())
                output, target, loss = self._propagate(forward_batch, batch, info)
        return self._batch_stats(output, target, loss)

    def _clock(self, name: str = "", start: float = 0.0) -> float:
        if not self._plan.profile:
            return 0.0
        if self._replica.on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if name:
            self._replica.timers._add(name, now - start)
        return now

    def _propagate(self, forward_batch: Callable[..., Any], batch: Any, info: Any) -> Any:
        replica, start = self._replica, self._clock()
        output, target, loss = forward_batch(batch, info)
        start = self._clock("fwd", start)
        scaled = loss if self._accumulate == 1 else loss * self._window_share()
        scaled = scaled if replica.scaler is None else replica.scaler.scale(scaled)
        if self._updates:
            replica.exchange.backward(scaled)
        else:
            scaled.backward()
        self._clock("grad", start)
        return output, target, loss

    def _window_share(self) -> Any:
        """Return a batch's part of its window, but for a last factor that ``_update`` applies."""
        step = self._step
        if not self._micro:
            self._window_mass, self._window_unit = 0, step.total
        share = step.rows / step.total
        if self._step_mass is None:
            self._window_mass = self._window_unit
            return share
        self._window_mass = self._window_mass + self._step_mass
        return share * self._step_mass / self._window_unit

    def _update(self, optimizer: Any) -> None:
        replica = self._replica
        if self._accumulate > 1:
            factor = self._window_unit / (self._window_mass + (self._window_mass == 0))
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.mul_(factor)
        if replica.scaler is None:
            optimizer.step()
            return
        if replica.settings.max_grad_norm is not None:
            replica.scaler.unscale_(optimizer)
        replica.scaler.step(optimizer)
        replica.scaler.update()

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their frequency, and an update was made."""
        if frequency == self._frequency and (self._updates or frequency == "epoch"):
            for scheduler in self._replica.schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()

    def record(self, meters: AverageMeterCollection, stats: Mapping[str, Any]) -> None:
        """Count the statistics of the current batch, and watch its loss."""
        super().record(meters, stats)
        loss = stats.get(self.loss_key)
        if self._rows and loss is not None:
            if isinstance(loss, torch.Tensor) and not loss.is_cpu:
                self._unchecked.append((self._replica.global_step, loss.detach()))
            else:
                value = loss if type(loss) is float else float(torch.as_tensor(loss).detach())
                if not math.isfinite(value):
                    self._diverged(self._replica.global_step, value)

    def check_losses(self) -> None:
        """Look at the losses that were left on a GPU."""
        pending, self._unchecked = self._unchecked, []
        values = torch.stack([loss for _, loss in pending]).tolist() if pending else []
        for (step, _), value in zip(pending, values, strict=True):
            if not math.isfinite(value):
                self._diverged(step, value)

    def _diverged(self, step: int, loss: float) -> None:
        raise FloatingPointError(
            f"The loss became {loss} at step {step + 1} (epoch {self._replica.epoch + 1}). The "
            "estimator keeps its last good snapshot. Lower the learning rate, pass max_grad_norm, "
            "or look for extreme values in the data."
        )

    def rank_stats(self, result: Any, method: str) -> RankStats:
        """Return the epoch's statistics, without borrowed rows that a custom loop counted."""
        stats = super().rank_stats(result, method)
        if self._borrowed and stats.values.get(NUM_SAMPLES) == self.seen + self._borrowed:
            stats.values[NUM_SAMPLES] = self.seen
        return stats


def _clear_gradients(optimizer: Any) -> None:
    if type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # What zero_grad does, without its profiler scope.
        for parameter in group["params"]:
            parameter.grad = None
