"""The one training loop."""

import dataclasses
import time
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._distributed.replica import TrainingReplica
from orca._feeds.feed import Cycled, Feed
from orca._model import randomness, tuning
from orca._protocol import Emit, FitPlan, Notice, Progress
from orca._training import statistics
from orca._training.hooks import Runner
from orca._training.snapshots import Snapshots
from orca._training.training import TrainingPass
from orca._training.validation import Validation
from orca.learn.pytorch._meters import BATCH_COUNT, discarding, plain
from orca.learn.pytorch._operator import overrides

# About this often the ranks report progress and agree on whether a snapshot is due.
_CHECK_SECONDS = 0.5


class Loop:
    """One ``fit`` on one rank."""

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        validation: Feed | None,
        plan: FitPlan,
        emit: Emit,
    ) -> None:
        self._replica, self._validation, self._plan, self._emit = replica, validation, plan, emit
        self._feed = feed if plan.num_steps is None else Cycled(feed, plan.num_steps, replica)
        self._runner = Runner(replica, plan.callbacks, emit, plan.last_epoch)
        self._snapshots = Snapshots(replica, self._feed, self._runner, emit, plan.snapshot_seconds)
        self._stopped = False
        self._steps_to_check = self._steps_between_checks = 1
        self._checked = time.monotonic()
        self._check_setup()

    def _check_setup(self) -> None:
        replica, operator = self._replica, self._replica.operator
        custom = overrides(operator, "train_batch") or overrides(operator, "train_epoch")
        if not replica.optimizers and not custom:
            raise ValueError("fit needs an optimizer. Pass optimizer= to the estimator.")
        if self._plateau_schedulers() and self._validation is None:
            raise ValueError(
                "ReduceLROnPlateau steps on val_loss. Pass validation_data to fit, or "
                'scheduler_step_freq="manual".'
            )
        if custom and replica.scaler is not None and replica.rank == 0:
            self._emit(
                Notice(
                    'With precision="16" only the default train_batch scales the loss. A step that '
                    'calls backward itself should use its own GradScaler, or precision="bf16".'
                )
            )

    def _plateau_schedulers(self) -> list[Any]:
        if self._replica.settings.scheduler_step_freq == "manual":
            return []
        return [each for each in self._replica.schedulers if isinstance(each, ReduceLROnPlateau)]

    def run(self, resumed: dict[str, Any] | None) -> None:
        """Train to the plan's end, from a snapshot of this same ``fit`` if there is one."""
        replica, runner = self._replica, self._runner
        seed = randomness.derive(replica.seed, randomness.STEPS, replica.rank)
        with randomness.seeded(seed):
            runner._fire("before_run")
            runner._note_initial_state()
            if resumed is not None:
                replica.load_state(resumed)
                ranks = resumed["resume"]["ranks"]
                runner._restore_callbacks(ranks[replica.rank % len(ranks)]["callbacks"])
                runner.stop = self._stopped = resumed["resume"]["stopped"]
            while replica.epoch < self._plan.last_epoch and not self._is_over():
                self._run_epoch(resumed)
                resumed = None
            runner._fire("after_run")
            if self._plan.callbacks:
                self._snapshots.take()

    def _is_over(self) -> bool:
        last = self._plan.last_step
        return self._stopped or (last is not None and self._replica.global_step >= last)

    def _run_epoch(self, resumed: dict[str, Any] | None) -> None:
        replica, runner, plan = self._replica, self._runner, self._plan
        randomness.seed_all(
            randomness.derive(replica.seed, randomness.STEPS, replica.epoch, replica.rank)
        )
        replica.set_training(True)
        replica.timers._drain()
        runner._fire("before_train_epoch")
        current = TrainingPass(replica, self._feed, runner, plan, self._after_step)
        if resumed is not None:
            self._snapshots.resume(resumed, current)
        replica.current = current
        eager_on_cpu = [] if replica.on_gpu or replica.settings.compile else replica.modules
        try:
            with replica.timers.record("train_epoch"), tuning.channels_last(eager_on_cpu):
                result = replica.operator.train_epoch(current, dict(plan.info))
                current.finish()
        finally:
            replica.current, replica.exchange.weight = None, 1 / replica.world_size
            discarding.set(False)
        current.check_losses()
        replica.share_buffers()
        own = current.rank_stats(result, "train_epoch")
        stats, by_rank = replica.collective.combine(own, self._merge)
        counts = {"epoch": replica.epoch + 1, "num_samples": 0, BATCH_COUNT: current.index}
        stats, by_rank = counts | stats, [counts | each for each in by_rank]
        if self._validation is not None:
            self._validate(self._validation, stats, by_rank)
        if plan.profile:
            add_profile(replica, self._feed.moving_seconds, stats, by_rank)
        replica.epoch += 1
        runner.epoch_stats = stats
        runner._fire("after_train_epoch")
        self._agree_to_stop()
        stats = plain(stats)
        self._snapshots.take(entry=stats if plan.reduce_results else by_rank, stats=stats)

    def _merge(self, ranks: list[statistics.RankStats]) -> tuple[Any, list[Any]]:
        by_rank = [] if self._plan.reduce_results else [each.own() for each in ranks]
        return statistics.combine(ranks), by_rank

    def _validate(self, feed: Feed, stats: dict[str, Any], by_rank: list[dict[str, Any]]) -> None:
        plan = dataclasses.replace(self._plan, num_steps=None)
        combined, each = Validation(self._replica, feed, self._runner, plan).run()
        for entry, values in zip([stats, *by_rank], [combined, *each], strict=True):
            entry.update(statistics.as_validation(values))
        for scheduler in self._plateau_schedulers():
            scheduler.step(stats["val_loss"])

    def _agree_to_stop(self) -> None:
        if self._plan.callbacks:
            (votes,) = self._replica.collective.sum_numbers([bool(self._runner.stop)])
            self._runner.stop = self._stopped = votes > 0

    def _after_step(self, current: TrainingPass, updated: bool) -> bool:
        if not updated:
            return False
        if current.has_hooks:
            self._agree_to_stop()
        over = self._is_over()
        self._steps_to_check -= 1
        # Where the epoch's own snapshot is about to follow, only a callback's is taken.
        due = self._steps_to_check <= 0 and self._check(current)
        if self._runner._held_posts or (due and not (over or current.at_last_step)):
            current.check_losses()
            self._snapshots.take(current)
        return over

    def _check(self, current: TrainingPass) -> bool:
        """Report progress, and return whether a snapshot is due. Rank 0's clock decides."""
        replica, now = self._replica, time.monotonic()
        current.check_losses()
        meter = current.meters._meters.get(current.loss_key) if current.meters else None
        sums = [float(meter.sum), float(meter.count)] if meter else [0.0, 0.0]
        pace = _CHECK_SECONDS / max(now - self._checked, 1e-6)
        steps = max(int(self._steps_between_checks * min(pace, 2)), 1)
        decision = [self._snapshots.is_due(), steps] if replica.rank == 0 else [0, 0]
        due, steps, loss, mass = map(float, replica.collective.sum_numbers([*decision, *sums]))  # type: ignore[assignment]
        self._steps_to_check = self._steps_between_checks = int(steps)
        self._checked = now
        if replica.rank == 0:
            mean = loss / mass if mass else None
            self._emit(Progress(replica.epoch + 1, current.total_seen, self._feed.rows, mean))
        return bool(due)


def add_profile(
    replica: TrainingReplica, moving: float, stats: dict[str, Any], by_rank: list[dict[str, Any]]
) -> None:
    """Add the timers' means to the statistics: over all ranks, and for each."""
    stats["profile"], timings = replica.collective.combine(
        {**replica.timers._drain(), "data_move_s": moving},
        lambda ranks: (statistics.mean_timings(ranks), ranks if by_rank else []),
    )
    for entry, timing in zip(by_rank, timings, strict=False):
        entry["profile"] = timing
