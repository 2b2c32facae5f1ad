"""The training loop, which every back end and front end uses."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow.nested import plain
from orca._batches.calling import split_batch
from orca._batches.feeds.feed import Feed
from orca._batches.schema import Schema, Side
from orca._model import label_scale, tuning
from orca._model.defaults import Schedule
from orca._model.instances import warn_of_training_step
from orca._model.replica_state import Entry, Stateful
from orca._runtime import randomness
from orca._runtime.arguments import concerning
from orca._runtime.log import warn
from orca._serving.predictor import tidy
from orca._training import planning, statistics
from orca._training.checks import Checks
from orca._training.clock import Clock
from orca._training.epoch import Epoch
from orca._training.hooks import Hooks
from orca._training.member_search import member_search
from orca._training.passes import BatchIterator
from orca._training.protocol import Emit, FitPlan, Progress, Stats
from orca._training.replica import TrainingReplica
from orca._training.snapshots import Snapshots
from orca._training.step import Step
from orca._training.validation import Validation
from orca.learn._metric_base import are_particular
from orca.learn.pytorch._meters import BATCH_COUNT, discarding
from orca.learn.pytorch._operator import TrainingOperator

# About this often the ranks report progress and agree on whether a snapshot is due.
_CHECK_SECONDS = 0.5


class Loop:
    """Runs one ``fit`` call on one rank.

    If ``resumed`` is given, it is a snapshot of that same ``fit``, and training continues from it.
    """

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        validation: Feed | None,
        plan: FitPlan,
        clock: Clock,
        emit: Emit,
        resumed: dict[str, Any] | None,
        is_told_to_stop: Callable[[], bool],
    ) -> None:
        self._clock = clock
        self._is_told_to_stop = is_told_to_stop
        self._replica = replica
        self._feed = feed
        self._validation = validation
        self._plan = plan
        self._emit = emit
        self._resumed = resumed
        if replica.framework:
            replica.framework.expect(plan.info, validation is not None)
        label_scale.settle(replica, feed.labels)
        span = planning.plan(replica, feed, plan.ends, resumed)
        self._hooks = Hooks(replica, plan.callbacks, emit, plan.ends.epoch)
        self._runner = self._hooks.runner
        self._search = member_search(replica, feed, self._steps_an_epoch(), plan.stops_itself)
        parts: list[Stateful] = [Entry("member_search", self._search)]
        self._snapshots = Snapshots(replica, feed, self._hooks, plan, emit, span, parts)
        self._stopped = False
        # Whether the time limit is reached. Unlike a stopped run, such a one can be resumed.
        self._is_late = False
        self._has_stepped = False
        self._has_updated = False
        self._steps_to_check = 1
        self._steps_between_checks = 1
        self._checked = time.monotonic()
        self._check_setup()

    def _check_setup(self) -> None:
        replica = self._replica
        has_custom_step = self._replica.overrides.step
        if not replica.overrides.anything:
            for module in replica.modules:
                warn_of_training_step(module)
        if not (replica.optimizers or has_custom_step or replica.framework):
            raise ValueError("fit needs an optimizer. Pass optimizer= to the estimator.")
        if self._plateau_schedulers() and self._validation is None:
            raise ValueError(
                "ReduceLROnPlateau steps on val_loss. Pass validation_data to fit, or "
                'scheduler_step_freq="manual".'
            )
        if has_custom_step and replica.scaler is not None:
            warn(
                'With precision="16" only the default train_batch scales the loss. A step that '
                'calls backward itself should use its own GradScaler, or precision="bf16".'
            )

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        if self._replica.settings.scheduler_step_freq == "manual":
            return []
        return [each for each in self._replica.schedulers if isinstance(each, ReduceLROnPlateau)]

    def run(self) -> None:
        """Train until the plan's last epoch or step, or until a callback stops the run."""
        replica = self._replica
        with randomness.seeded(randomness.derive(replica.seed, randomness.STEPS, replica.rank)):
            self._begin()
            while not self._is_over():
                epoch = self._begin_epoch()
                with self._training(epoch):
                    if replica.overrides.epoch:
                        result = self._run_users_epoch(epoch)
                    else:
                        result = self._run_epoch(epoch)
                self._end_epoch(epoch, result)
            if self._hooks.listeners:
                self._snapshots.note_before_end(None)
                self._hooks.fire("after_run")
                self._checks.check_components()
                self._snapshots.take()

    def _run_epoch(self, epoch: Epoch) -> Stats:
        train_batch: Callable[[Any, Stats], Stats] = epoch.run_batch
        if self._replica.overrides.step:
            train_batch = self._replica.operator.train_batch
        meters = epoch.open_meters()
        for item in epoch.items():
            batch = epoch.begin_batch(self._search.weighted(item) if self._search else item)
            stats = train_batch(batch, epoch.batch_info(self._plan.info))
            epoch.record(stats)
            epoch.step_schedulers("batch")
            if self._end_batch(epoch):
                break
        epoch.step_schedulers("epoch")
        return meters.summary()

    def _run_users_epoch(self, epoch: Epoch) -> Any:
        """Run a custom ``train_epoch``. It owns the loop, so its iterator calls the batch hooks."""
        iterator = BatchIterator(epoch, functools.partial(self._end_batch, epoch))
        result = self._replica.operator.train_epoch(iterator, dict(self._plan.info))
        iterator.finish()
        return result

    def _end_batch(self, epoch: Epoch) -> bool:
        """Call the hooks, take a snapshot if one is due, and return whether the fit is over."""
        has_updated = epoch.end_batch()
        if not self._has_stepped:
            self._has_stepped = True
            self._settle_schema(epoch)
        if not has_updated:
            return False
        self._after_update()
        if epoch.has_hooks:
            self._agree_to_stop()

        self._steps_to_check -= 1
        is_due = self._steps_to_check <= 0 and self._report_progress(epoch)
        is_over = self._is_over()
        # Skip a timed snapshot just before the end-of-epoch one, but never a callback's.
        if self._hooks.backend.held_posts or (is_due and not (is_over or epoch.item.last)):
            epoch.check_losses()
            self._checks.check_components()
            self._snapshots.take(epoch)
        if is_over and not (epoch.item.last or epoch.counts.batches == self._feed.length):
            self._snapshots.note_before_end(epoch)
        return is_over

    def _after_update(self) -> None:
        replica = self._replica
        if not self._has_updated:
            self._has_updated = True
            for optimizer in replica.optimizers:
                tuning.on_huge_pages(optimizer)
        if replica.schedulers:
            self._checks.note_rate()
        for schedule in self._schedules:
            schedule.move_to(replica.global_step)

    def _begin(self) -> None:
        replica = self._replica
        replica.set_training(True)
        self._schedules = [each for each in replica.schedulers if isinstance(each, Schedule)]
        for schedule in self._schedules:  # When resuming, the snapshot overrides this below.
            schedule.begin(replica.epoch, replica.global_step, replica.weights.pretrained())
        optimizers = list(replica.optimizers)
        self._snapshots.before_hooks("run", self._resumed)
        self._hooks.fire("before_run")
        self._snapshots.begin(self._resumed)
        self._plan_schedule()
        self._checks = Checks(replica, optimizers)
        self._step = _kind_of_step(replica)(replica, self._checks, self._plan.profile)
        if self._resumed is not None:
            self._set_stopped(self._resumed["resume"]["stopped"])
        if self._plan.stopped:
            self._set_stopped(True)
        self._try_metrics()

    def _set_stopped(self, stopped: bool) -> None:
        self._stopped = stopped
        self._runner.stop = stopped

    def _try_metrics(self) -> None:
        """Try metrics that need a head or a ranking on one batch, so they fail before training."""
        replica = self._replica
        feed = self._validation
        has_custom_validate = (
            type(replica.operator).validate is not TrainingOperator.validate
            and not replica.framework
        )
        if feed is not None and are_particular(replica.recipe.metrics) and not has_custom_validate:
            hooks = Hooks(replica, [], self._emit)
            hooks.listeners.clear()
            with concerning("validation_data"):
                Validation(replica, feed, hooks, self._plan).try_one_batch()

    def _steps_an_epoch(self) -> float:
        batches = self._feed.length
        return math.ceil(batches / self._replica.settings.accumulate_steps) if batches else math.inf

    def _plan_schedule(self) -> None:
        for schedule in self._schedules:
            schedule.end_at(*self._plan.ends, self._steps_an_epoch())
            schedule.move_to(self._replica.global_step)

    def _is_over(self) -> bool:
        replica = self._replica
        has_ended = self._plan.ends.reached(replica.epoch, replica.global_step)
        return self._stopped or self._is_late or has_ended

    def _begin_epoch(self) -> Epoch:
        replica = self._replica
        resumed = self._resumed
        self._resumed = None
        randomness.seed_all(
            randomness.derive(replica.seed, randomness.STEPS, replica.epoch, replica.rank)
        )
        replica.set_training(True)
        replica.timers.drain()
        self._clock.begin_epoch()
        if self._search:
            self._search.begin_epoch()
        if self._hooks.listeners:
            self._snapshots.before_hooks("epoch", resumed)
            self._hooks.fire("before_train_epoch")
            replica.untracked_state.note()
        epoch = Epoch(replica, self._feed, self._hooks, self._plan, self._checks, self._step)
        if resumed is not None:
            self._snapshots.resume(resumed, epoch)
        self._checks.begin_epoch()
        for schedule in self._schedules:  # A hook may have unfrozen pretrained weights.
            schedule.move_to(replica.global_step)
        if epoch.counts.rate is None:  # An operator may run an epoch without taking a batch.
            epoch.counts.rate = replica.rate()
        return epoch

    @contextlib.contextmanager
    def _training(self, epoch: Epoch) -> Iterator[None]:
        replica = self._replica
        is_eager_on_cpu = not (replica.on_gpu or replica.settings.compile)
        try:
            with (
                replica.running(epoch),
                replica.timers.record("train_epoch"),
                tuning.channels_last(replica.modules if is_eager_on_cpu else []),
            ):
                yield
        finally:
            replica.strategy.set_weight(1 / replica.world_size)
            discarding.set(False)

    def _end_epoch(self, epoch: Epoch, result: Any) -> None:
        replica = self._replica
        plan = self._plan
        self._clock.begin_closing()
        epoch.check_losses()
        self._checks.end_epoch()
        replica.share_buffers()
        own = epoch.rank_stats(result, "train_epoch")
        stats, by_rank = replica.collective.combine(own, self._merge)
        counts = {"epoch": replica.epoch + 1, "num_samples": 0, BATCH_COUNT: epoch.counts.batches}

        def completed(values: Stats) -> Stats:
            entry = counts | values
            if epoch.counts.rate is not None:
                entry.setdefault("lr", float(epoch.counts.rate))
            return epoch.with_total(entry)

        stats = completed(stats)
        by_rank = [completed(each) for each in by_rank]
        if self._search:
            self._search.end_epoch(self._epochs_left(), epoch.item.last)
            if self._search.is_done and plan.stops_itself:
                self._set_stopped(True)
        if self._validation is not None:
            self._validate(self._validation, stats, by_rank)
        if replica.framework:
            added = replica.framework.close_epoch(stats)
            stats = stats | added
            by_rank = [each | added for each in by_rank]
        if plan.profile:
            add_profile(replica, self._feed.moving_seconds, stats, by_rank)
        replica.count_epoch()
        self._runner.epoch_stats = stats
        self._hooks.fire("after_train_epoch")
        self._checks.check_components()
        self._agree_to_stop()
        stats = plain(stats)
        self._snapshots.take(entry=stats if plan.reduce_results else by_rank, stats=stats)
        if plan.asks_driver:
            self._runner.stop |= replica.rank == 0 and self._is_told_to_stop()
            self._agree_to_stop()
        self._clock.end_closing()

    def _epochs_left(self) -> int:
        """Return how many whole epochs the limits allow after the one that is ending."""
        replica = self._replica
        ends = self._plan.ends
        left = min(ends.epoch - replica.epoch - 1, self._clock.epochs_left(replica.collective))
        if ends.step is not None:
            left = min(left, (ends.step - replica.global_step) / self._steps_an_epoch())
        return 0 if self._stopped or self._is_late else int(left)

    def _settle_schema(self, epoch: Epoch) -> None:
        """Record the schema on the replica, completed from the first step's batch and output."""
        replica = self._replica
        features, target = split_batch(epoch.item.batch)
        schema = self._feed.schema or replica.schema
        outputs = None
        if schema.features is None or schema.features.basis is None:
            schema = Schema(Side.seen(features), None if target is None else Side.seen(target))
        if not replica.overrides.output:
            with contextlib.suppress(TypeError, ValueError):  # The output is no prediction.
                outputs = Side.seen(tidy(self._runner.output, epoch.item.rows))
        probabilities = replica.gives_probabilities
        loss = replica.objective.state_dict()
        replica.settle(Schema(schema.features, schema.labels, outputs, probabilities, loss))

    def _merge(self, ranks: list[statistics.RankStats]) -> tuple[Stats, list[Stats]]:
        by_rank = [] if self._plan.reduce_results else [each.own() for each in ranks]
        return statistics.combine(ranks), by_rank

    def _validate(self, feed: Feed, stats: Stats, by_rank: list[Stats]) -> None:
        with concerning("validation_data"):
            combined, each = Validation(self._replica, feed, self._hooks, self._plan).run()
        for entry, values in zip([stats, *by_rank], [combined, *each], strict=True):
            entry.update(statistics.as_validation(values))
        for scheduler in self._plateau_schedulers():
            scheduler.step(stats["val_loss"])

    def _agree_to_stop(self) -> None:
        """Stop all ranks if a callback on any rank has asked to stop."""
        if self._hooks.listeners:
            (votes,) = self._replica.collective.sum_numbers([bool(self._runner.stop)])
            self._set_stopped(votes > 0)

    def _report_progress(self, epoch: Epoch) -> bool:
        """Report progress, stop if the time is up, and return whether a snapshot is due.

        Rank 0's clock decides.
        """
        randomness.RNG_LOCK.give_way()
        replica = self._replica
        now = time.monotonic()
        epoch.check_losses()
        sums = epoch.meters.totals(epoch.loss_key) if epoch.meters else [0.0, 0.0]
        decision = [0.0, 0.0, 0.0]
        if replica.rank == 0:
            seconds_left = self._clock.seconds_left
            growth = min(_CHECK_SECONDS, seconds_left) / max(now - self._checked, 1e-6)
            wanted_steps = max(int(self._steps_between_checks * min(growth, 2)), 1)
            decision = [self._snapshots.is_due(), seconds_left <= 0, wanted_steps]
        totals = replica.collective.sum_numbers([*decision, *sums])
        is_due, is_late, steps, loss, denominator = totals

        self._is_late = bool(is_late)
        self._steps_between_checks = int(steps)
        self._steps_to_check = int(steps)
        self._checked = now
        if replica.rank == 0:
            mean = float(loss / denominator) if denominator else None
            self._emit(Progress(replica.epoch + 1, epoch.counts.all_rows, self._feed.rows, mean))
        return bool(is_due)


def _kind_of_step(replica: TrainingReplica) -> type[Step]:
    if not replica.settings.compile:
        return Step
    from orca._training.compiled_step import CompiledStep  # It imports torch's compiler.

    return CompiledStep if CompiledStep.suits(replica) else Step


def add_profile(
    replica: TrainingReplica, moving: float, stats: Stats, by_rank: list[Stats]
) -> None:
    """Add the mean timings to ``stats``, and each rank's own timings to ``by_rank``."""
    stats["profile"], timings = replica.collective.combine(
        {**replica.timers.drain(), "data_move_s": moving},
        lambda ranks: (statistics.mean_timings(ranks), ranks if by_rank else []),
    )
    for entry, timing in zip(by_rank, timings, strict=False):
        entry["profile"] = timing
