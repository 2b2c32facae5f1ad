"""One epoch of training on one rank: the default step, and exact weighting for any step."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow.nested import plain
from orca._batches.calling import count_rows
from orca._batches.feeds.feed import Feed, FeedBatch
from orca._model.objective import LossDenominator
from orca._runtime.log import warn
from orca._training.checks import Checks, takes_closure
from orca._training.hooks import Hooks
from orca._training.passes import BasePass, Counts
from orca._training.protocol import FitPlan
from orca._training.replica import TrainingReplica
from orca._training.statistics import PassMeters, RankStats
from orca._training.window import BorrowedBatch, Window
from orca.learn.pytorch._meters import NUM_SAMPLES, discarding

_NOTHING = contextlib.nullcontext()


class TrainingPass(BasePass[FeedBatch]):
    """All ranks take the same steps, and each one's gradient counts by its share of the rows."""

    loss_key = "train_loss"

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        hooks: Hooks,
        plan: FitPlan,
        checks: Checks,
        after_step: Callable[["TrainingPass", bool], bool],
    ) -> None:
        """``after_step(self, updated)`` runs after each batch, and returns whether to stop."""
        super().__init__(replica, feed, hooks, plan, "train")
        self._after_step = after_step
        # The checks, until the first step of the epoch has passed them.
        self._checks: Checks | None = checks
        # The default step's arguments, and what its loss is multiplied by to be exact.
        self._given: tuple[Any, ...] = ()
        self._factor: float | torch.Tensor = 1.0
        # The denominators, over all ranks, of the parts of its loss.
        self._wholes: list[LossDenominator] = []
        self._takes_closure: dict[type, bool] = {}
        self.has_hooks = bool(self._before or self._after)
        self.step = FeedBatch(None, None, 0, 0, False)
        self._window = Window(replica.settings.accumulate_steps)
        self._borrowed: BorrowedBatch | None = None
        self._borrowed_rows = self._start = 0
        self._resumed: PassMeters | None = None
        # When the default step began, or None if a custom one runs.
        self._began: float | None = None
        self._unchecked: list[tuple[int, torch.Tensor]] = []

    def state(self) -> dict[str, Any]:
        """Return this rank's place in the epoch."""
        return {"counts": plain(vars(self.counts)), "meters": (self.meters or PassMeters()).state()}

    def resume(self, state: dict[str, Any]) -> None:
        """Go on from what ``state`` returned."""
        self.counts = Counts(**state["counts"])
        self._start, self._resumed = self.counts.batches, PassMeters()
        self._resumed.restore(state["meters"])

    def open_meters(self) -> PassMeters:
        """Start the meters of this epoch."""
        self.meters, self._resumed = self._resumed or PassMeters(), None
        return self.meters

    def _length(self) -> int | None:
        return self._feed.length

    def _source(self) -> Iterator[FeedBatch]:
        start, self._start = self._start, 0
        return self._feed.steps(self._replica.epoch, start)

    def _begin(self, item: FeedBatch) -> Any:
        replica, self.step, self._began = self._replica, item, None
        self._window.begin(item)
        # While accumulating, each batch's loss is scaled instead, as the sum comes only once.
        replica.exchange.weight = item.rows / item.total if self._window.length == 1 else 1.0
        self._borrowed = None if item.rows else BorrowedBatch(replica)
        if self._borrowed:
            self._borrowed_rows += count_rows(item.batch)
        batch = self._present(item.batch, item.extras, item.rows)
        self.counts.rate = replica.rate()
        return batch

    def _end(self) -> bool:
        replica, step, window = self._replica, self.step, self._window
        if window.length > 1 and self._began is None:
            raise ValueError(
                "accumulate_steps needs the default train_batch, as a custom one steps the "
                "optimizer itself. Override forward_batch instead, or accumulate in your step."
            )
        if step.extras is not None:
            self._require_weights_used()
        if self._checks and window.closes:
            self._checks.check_gradients()
            self._checks = None
        window.end()
        replica.global_step += window.closes
        if self._borrowed:
            self._borrowed.undo()
        if self._after:
            self._after()
        if self._borrowed:
            discarding.set(False)
        self.counts.batches += 1
        self.counts.rows += step.rows
        self.counts.all_rows += step.total
        return self._after_step(self, window.closes)

    def weigh(self, loss: torch.Tensor, denominator: LossDenominator) -> None:
        """Correct the gradient of a loss whose denominator is not the number of rows."""
        self._denominators.append(denominator)
        if not loss.requires_grad or not self._open:
            return
        rows, total = self.step.rows, self.step.total
        share: float | torch.Tensor = 1.0
        self._window.batch_denominator = None
        if denominator is not None:
            whole = self._replica.collective.sum_value(denominator if rows else denominator * 0)
            self._window.batch_denominator, share = whole, denominator / (whole + (whole == 0))
        self._wholes.append(self._window.batch_denominator)
        self._factor = factor = share * total / rows if rows else 1.0
        if torch.is_tensor(factor) or abs(factor - 1) > 1e-12:
            loss.register_hook(lambda gradient: gradient * factor)

    def computing(self, *given: Any) -> contextlib.AbstractContextManager[object]:
        """Begin the default step. Within a window, no gradients are exchanged."""
        replica, self._given, self._factor = self._replica, given, 1.0
        if len(replica.optimizers) != 1 and self._checks:
            self._checks.check_optimizers()
        if not self._window.batches:
            _clear_gradients(replica.optimizers)
        self._wholes = []
        self._began = self._clock()
        if self._window.closes:
            return _NOTHING
        stack = contextlib.ExitStack()
        for model in replica.models:
            if isinstance(model, DistributedDataParallel):
                stack.enter_context(model.no_sync())
        return stack

    def follow_up(self, output: Any, target: Any, loss: Any) -> dict[str, Any]:
        """End the default step: the backward pass and, at the end of a window, the update."""
        replica, window = self._replica, self._window
        if self._checks and window.closes:
            self._checks.check_graph(loss)
        start, framework = self._clock("fwd", self._began or 0.0), replica.framework
        if window.length > 1 and replica.objective.heads:
            self._require_one_denominator()
        scaled = loss if window.length == 1 else loss * window.share(self.step)
        scaled = scaled if replica.scaler is None else replica.scaler.scale(scaled)
        if framework:
            framework.before_backward(loss, not window.batches)
        if window.closes:
            replica.exchange.backward(scaled, replica.optimizers)
        else:
            scaled.backward()
        if framework:
            framework.after_backward()
        start = self._clock("grad", start)
        if window.closes:
            self._update(replica.optimizers, loss)
            self._clock("apply", start)
        return self._batch_stats(output, target, loss)

    def _clock(self, name: str = "", start: float = 0.0) -> float:
        if not self._plan.profile:
            return 0.0
        if self._replica.on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if name:
            self._replica.timers.add(name, now - start)
        return now

    def _require_one_denominator(self) -> None:
        if len({None if each is None else float(each) for each in self._wholes}) > 1:
            self._window.batch_denominator = self.step.total
            warn(
                "The heads' losses are means over different things, such as weighted classes. With "
                "accumulate_steps each is then a mean within its batch, and the batches count by "
                "their rows, which is not quite what one large batch would give."
            )

    def _update(self, optimizers: list[torch.optim.Optimizer], loss: torch.Tensor) -> None:
        replica, scaler, kind = self._replica, self._replica.scaler, type(optimizers[0])
        if kind not in self._takes_closure:
            self._takes_closure[kind] = takes_closure(optimizers[0])
        if self._takes_closure[kind]:
            self._search(optimizers[0], loss)
            return
        seen = replica.settings.max_grad_norm is not None or replica.framework is not None
        for optimizer in optimizers:
            if self._window.length > 1:
                self._window.rescale(optimizer)
            if scaler is not None and seen:
                scaler.unscale_(optimizer)
            if replica.framework:
                replica.framework.before_update(optimizer)
        if len(optimizers) > 1:  # By their common norm. Each one's own is then within the limit.
            replica.clip_together(optimizers)
        for optimizer in optimizers:
            optimizer.step() if scaler is None else scaler.step(optimizer)
        if scaler is not None:
            scaler.update()

    def _search(self, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        """Step an optimizer such as LBFGS, which asks for the loss of all ranks again and again."""
        replica, step, known = self._replica, self.step, [loss]
        if self._window.length > 1 or replica.scaler is not None:
            raise ValueError(
                f"{type(optimizer).__name__} computes the loss of one batch several times, so it "
                'works neither with accumulate_steps nor with precision="16".'
            )

        if len(self._wholes) > 1 and replica.world_size > 1:
            raise ValueError(
                f"{type(optimizer).__name__} on several workers needs one loss, not one a head."
            )

        def closure() -> Any:
            if not known:
                _clear_gradients([optimizer])
                self._denominators = []
                known.append(replica.operator.forward_batch(*self._given)[2])
                replica.exchange.backward(known[0], [optimizer])
                replica.clip(optimizer)
            own = float(known.pop().detach() * self._factor) * step.rows / step.total
            (whole,) = replica.collective.sum_numbers([own if step.rows else 0.0])
            return torch.tensor(whole, dtype=torch.float64)

        optimizer.step(closure)

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their frequency, and an update was made."""
        if self._replica.framework and (self._window.closes or frequency == "epoch"):
            self._replica.framework.step_schedulers(frequency, self.step.last)
        wanted = frequency == self._replica.settings.scheduler_step_freq
        if wanted and (self._window.closes or frequency == "epoch"):
            for scheduler in self._replica.schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()

    def record(self, stats: Mapping[str, Any]) -> None:
        """Count the statistics of the current batch, and watch its loss."""
        super().record(stats)
        loss = stats.get(self.loss_key)
        if self._rows and loss is not None:
            if isinstance(loss, torch.Tensor) and not loss.is_cpu:
                self._unchecked.append((self._replica.global_step, loss.detach().reshape(())))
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
        if stats.values.get(NUM_SAMPLES) == self.counts.rows + self._borrowed_rows:
            stats.values[NUM_SAMPLES] = self.counts.rows
        return stats


def _clear_gradients(optimizers: list[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        if type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
            optimizer.zero_grad()
            continue
        for group in optimizer.param_groups:  # What zero_grad does, without its profiler scope.
            for parameter in group["params"]:
                parameter.grad = None
