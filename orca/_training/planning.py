"""Builds the schedulers and optimizers that may depend on a ``fit``'s length, as it begins."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow import nested
from orca._batches.calling import Signature
from orca._batches.feeds.feed import Feed
from orca._model import optimizer_settings, tuning
from orca._model.defaults import Schedule
from orca._model.framework_hooks import FitExtent
from orca._model.replica import Replica
from orca._training.protocol import Ends
from orca._training.snapshots import why_epoch_restarts
from orca.errors import CheckpointError


def plan(
    replica: Replica, feed: Feed, ends: Ends, resumed: dict[str, Any] | None
) -> FitExtent | None:
    """Build whatever depends on the length of this ``fit``, and return its ``FitExtent``.

    The result is None if nothing can depend on the length. The scheduler and optimizer states in
    ``resumed`` are changed in place to match the new length.
    """
    by_default = any(isinstance(each, Schedule) for each in replica.schedulers)
    if not (replica.framework or replica.recipe.schedules_by_steps or by_default):
        return None
    earlier = resumed["resume"]["span"] if resumed else None
    if ends.reached(replica.epoch, replica.global_step):
        return FitExtent(*earlier) if earlier else None
    epoch, step = earlier[:2] if earlier else (replica.epoch, replica.global_step)
    batches = feed.length
    steps = None if batches is None else math.ceil(batches / replica.settings.accumulate_steps)
    max_steps = None if ends.step is None else ends.step - step
    span = FitExtent(epoch, step, ends.epoch - epoch, max_steps, batches, steps)
    skipped = _steps_to_skip(replica, feed, span, resumed["resume"]) if resumed and earlier else 0
    span = span._replace(first_step=step - skipped)
    if max_steps:
        span = span._replace(max_steps=max_steps + skipped)
    if by_default:
        if resumed and skipped:
            for saved in resumed["schedulers"]:
                Schedule.skip(saved, skipped)
        return span
    uses_span = _build(replica, span, resumed is not None)
    if uses_span and resumed and tuple(earlier or ()) != span:
        _catch_up(replica, resumed, span, skipped)
    return span


def _build(replica: Replica, span: FitExtent, resuming: bool) -> bool:
    """Build the schedulers for a fit, and return whether they depend on its length."""
    if replica.framework is not None:
        return _replace_all(replica, span, resuming)
    _schedule(replica, span)
    return True


def _steps_to_skip(replica: Replica, feed: Feed, span: FitExtent, resume: dict[str, Any]) -> int:
    """Return how many steps a resumed schedule must skip in order to end with the fit.

    A negative result is a number of steps to repeat. The steps taken so far no longer give the
    position in the schedule if the steps per epoch have changed, or if an epoch restarts.
    """
    place = resume["ranks"][0].get("place")
    restarts = place is not None and why_epoch_restarts(replica, feed, resume)
    if not span.epoch_steps:
        return 0
    if FitExtent(*resume["span"]).epoch_steps == span.epoch_steps and not restarts:
        return 0
    batches = 0 if restarts or place is None else place["counts"]["batches"]
    reached = (replica.epoch - span.first_epoch) * span.epoch_steps
    reached += batches // replica.settings.accumulate_steps
    done = replica.global_step - span.first_step
    left = span.epochs * span.epoch_steps - reached
    if span.max_steps and span.max_steps <= min(done + left, reached + left):
        return 0  # max_steps ends the fit, and it still counts the steps that were taken.
    return reached - done


def _schedule(replica: Replica, span: FitExtent) -> None:
    """Reset the optimizers to their initial rates, and call the scheduler creator."""
    for optimizer, built in zip(replica.optimizers, replica.first_groups, strict=False):
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = group.pop("initial_lr", group["lr"])
            group.update(copy.deepcopy(built[index]) if index < len(built) else {})
    if replica.settings.scheduler_step_freq != "epoch":
        total = span.steps("scheduler_creator")
    elif span.epoch_steps:
        total = math.ceil(span.steps("scheduler_creator") / span.epoch_steps)
    else:
        total = span.epochs
    signature = Signature.of(replica.recipe.scheduler)
    if len(signature.positional) > 2:
        replica.schedule(total)
    else:
        replica.schedule(**{signature.required[2]: total})


def _replace_all(replica: Replica, span: FitExtent, resuming: bool) -> bool:
    """Have the framework build new optimizers and schedulers, and load the old state into them.

    The learning rates and schedules carry over too, unless they depend on the length of the fit.
    Return whether they do.
    """
    assert replica.framework is not None
    optimization = replica.optimization
    before = optimization.state_dict()
    anew = replica.framework.plan(span)
    for kind in ("optimizers", "schedulers"):
        saved = len(before[kind])
        own = len(getattr(replica, kind))
        if saved not in (0, own) and not (anew and kind == "schedulers"):
            raise CheckpointError(f"The checkpoint holds {saved} {kind}, and the model has {own}.")
    with _as_checkpoint_error():
        optimizer_settings.require_same_kinds(optimization.built_with, replica.optimizers)
        if not (anew or resuming):
            before = optimizer_settings.adapt(before, replica.optimizers, replica.schedulers)
    if not (resuming and optimization.built_with):
        optimization.record_settings()
    for optimizer, saved in zip(replica.optimizers, before["optimizers"], strict=False):
        parts = replica.parts()
        layout = saved.get("layout", [])
        built = len(optimizer.param_groups)
        if set(nested.leaves(parts.layout(optimizer))) <= set(nested.leaves(layout)):
            parts.regroup(optimizer, layout)
        groups = optimizer.state_dict()["param_groups"][:built] if anew else []
        with _as_checkpoint_error():
            tuning.check_optimizer(optimizer, saved)
            groups += saved["param_groups"][len(groups) :]
            tuning.load_optimizer(optimizer, {**saved, "param_groups": groups})
    for scheduler, saved in zip(replica.schedulers, before["schedulers"], strict=False):
        if not anew or isinstance(scheduler, ReduceLROnPlateau):
            scheduler.load_state_dict(saved)
    return anew


@contextlib.contextmanager
def _as_checkpoint_error() -> Iterator[None]:
    """Report a ValueError as a saved optimizer that does not match the model's."""
    try:
        yield
    except ValueError as error:
        raise CheckpointError(
            f"The saved optimizer does not suit the one that the model makes: {error}. To "
            "start from the weights alone, save get_model().state_dict() and load that."
        ) from None


def _catch_up(replica: Replica, resumed: dict[str, Any], span: FitExtent, skipped: int) -> None:
    """Advance the new schedulers to the saved step, after the run's length has changed.

    A scheduler that cannot be replayed, such as ReduceLROnPlateau, keeps its saved state. The
    factor by which it has changed a learning rate is applied to the new schedule.
    """
    positions = [_position(each) for each in resumed["schedulers"]]
    if set(positions) == {None}:
        return
    factors = []
    if None in positions and resumed["resume"]["span"]:
        factors = _factors_beyond_schedule(replica, resumed, positions)
        _build(replica, span, resuming=True)
    _replay(replica, positions, skipped)
    for group, factor in zip(_groups(replica), factors, strict=False):
        group["lr"] = group["lr"] * factor

    schedulers = copy.deepcopy([each.state_dict() for each in replica.schedulers])
    for index, position in enumerate(positions[: len(schedulers)]):
        if position is None:
            schedulers[index] = resumed["schedulers"][index]
    pairs = zip(resumed["optimizers"], replica.optimizers, strict=True)
    optimizers = [{**s, "param_groups": own.state_dict()["param_groups"]} for s, own in pairs]
    resumed.update(schedulers=schedulers, optimizers=optimizers)


def _position(saved: dict[str, Any]) -> int | None:
    """Return how often a saved scheduler has stepped, or None if it cannot be replayed."""
    if "last_epoch" not in saved:  # A chain of schedulers: ask its first member.
        saved = next(iter(saved.get("_schedulers") or ()), saved)
    if "min_lrs" in saved:  # ReduceLROnPlateau, whose steps need the values that it watched.
        return None
    return saved.get("last_epoch")


def _replay(replica: Replica, positions: list[int | None], skipped: int) -> None:
    """Step each new scheduler to its position, and ``skipped`` optimizer steps beyond it."""
    for scheduler, position in zip(replica.schedulers, positions, strict=False):
        if position is None:
            continue
        if replica.framework:
            interval = replica.framework.scheduler_interval(scheduler)
        else:
            interval = None if replica.settings.scheduler_step_freq == "epoch" else 1
        with warnings.catch_warnings(action="ignore"):  # torch warns of no optimizer step.
            for _ in range(position + (skipped // interval if interval else 0)):
                scheduler.step()


def _factors_beyond_schedule(
    replica: Replica, resumed: dict[str, Any], positions: list[int | None]
) -> list[float]:
    """Return each group's saved rate, divided by what the saved run's schedule alone gives.

    This leaves the replica with the schedulers of the saved run.
    """
    _build(replica, FitExtent(*resumed["resume"]["span"]), resuming=True)
    _replay(replica, positions, skipped=0)
    saved_groups = [group for each in resumed["optimizers"] for group in each["param_groups"]]
    factors = []
    for group, saved in zip(_groups(replica), saved_groups, strict=False):
        # A schedule that has ended at 0 shows no factor.
        factors.append(float(saved["lr"] / group["lr"]) if group["lr"] else 1.0)
    return factors


def _groups(replica: Replica) -> list[dict[str, Any]]:
    return [group for each in replica.optimizers for group in each.param_groups]
