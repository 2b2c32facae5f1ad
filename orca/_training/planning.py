"""Builds the schedulers and optimizers that may depend on a ``fit``'s length, as it begins."""

import contextlib
import copy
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
    earlier = (resumed["resume"]["span"] if resumed else None) or ()
    epoch, step = earlier[:2] or (replica.epoch, replica.global_step)
    batches = feed.length
    steps = batches and -(-batches // replica.settings.accumulate_steps)
    span = FitExtent(
        epoch, step, ends.epoch - epoch, ends.step and ends.step - step, batches, steps
    )
    if ends.reached(replica.epoch, replica.global_step):
        return FitExtent(*earlier) if earlier else None
    lead = _lead(replica, feed, span, resumed["resume"]) if resumed and earlier else 0
    span = span._replace(first_step=step - lead, max_steps=span.max_steps and span.max_steps + lead)
    if by_default:
        for saved in resumed["schedulers"] if resumed and lead else ():
            Schedule.skip(saved, lead)
        return span
    if replica.framework is None:
        _schedule(replica, span)
    elif not _replace_all(replica, span, resumed is not None):
        return span
    if resumed and tuple(earlier) != span:
        _catch_up(replica, resumed, lead)
    return span


def _lead(replica: Replica, feed: Feed, span: FitExtent, resume: dict[str, Any]) -> int:
    """Return how many steps a resumed schedule must skip in order to end with the fit.

    A negative result is a number of steps to repeat. The steps taken so far no longer give the
    position in the schedule if the steps per epoch have changed, or if an epoch restarts.
    """
    place = resume["ranks"][0].get("place")
    restarts = place is not None and why_epoch_restarts(replica, feed, resume)
    if not span.epoch_steps or (
        FitExtent(*resume["span"]).epoch_steps == span.epoch_steps and not restarts
    ):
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
        total = -(-span.steps("scheduler_creator") // span.epoch_steps)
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
    before: dict[str, Any] = replica.optimization_state()
    anew = replica.framework.plan(span)
    for kind in ("optimizers", "schedulers"):
        saved = len(before[kind])
        own = len(getattr(replica, kind))
        if saved not in (0, own) and not (anew and kind == "schedulers"):
            raise CheckpointError(f"The checkpoint holds {saved} {kind}, and the model has {own}.")
    before["built_with"] = replica.built_with
    with _suiting():
        optimizer_settings.require_same_kinds(replica.built_with, replica.optimizers)
        if not (anew or resuming):
            before = optimizer_settings.adapt(before, replica.optimizers, replica.schedulers)
    if not (resuming and replica.built_with):
        replica.record_optimizer_settings()
    for optimizer, saved in zip(replica.optimizers, before["optimizers"], strict=False):
        parts = replica.parts()
        layout = saved.get("layout", [])
        built = len(optimizer.param_groups)
        if set(nested.leaves(parts.layout(optimizer))) <= set(nested.leaves(layout)):
            parts.regroup(optimizer, layout)
        groups = optimizer.state_dict()["param_groups"][: built * anew]
        with _suiting():
            tuning.check_optimizer(optimizer, saved)
            groups += saved["param_groups"][len(groups) :]
            tuning.load_optimizer(optimizer, {**saved, "param_groups": groups})
    for scheduler, saved in zip(replica.schedulers, before["schedulers"], strict=False):
        if not anew or isinstance(scheduler, ReduceLROnPlateau):
            scheduler.load_state_dict(saved)
    return anew


@contextlib.contextmanager
def _suiting() -> Iterator[None]:
    """Report a ValueError as a saved optimizer that does not match the model's."""
    try:
        yield
    except ValueError as error:
        raise CheckpointError(
            f"The saved optimizer does not suit the one that the model makes: {error}. To "
            "start from the weights alone, save get_model().state_dict() and load that."
        ) from None


def _catch_up(replica: Replica, resumed: dict[str, Any], lead: int) -> None:
    """Advance the new schedulers to the saved step, after the run's length has changed."""
    for scheduler, saved in zip(replica.schedulers, resumed["schedulers"], strict=False):
        done = saved
        if "last_epoch" not in saved:  # A chain of schedulers: ask its first member.
            done = next(iter(saved.get("_schedulers") or ()), saved)
        if isinstance(scheduler, ReduceLROnPlateau) or "last_epoch" not in done:
            return
        if replica.framework:
            pace = replica.framework.scheduler_interval(scheduler)
        else:
            pace = None if replica.settings.scheduler_step_freq == "epoch" else 1
        with warnings.catch_warnings(action="ignore"):  # torch warns of no optimizer step.
            for _ in range(done["last_epoch"] + (lead // pace if pace else 0)):
                scheduler.step()
    now = copy.deepcopy({"schedulers": [each.state_dict() for each in replica.schedulers]})
    pairs = zip(resumed["optimizers"], replica.optimizers, strict=True)
    optimizers = [{**s, "param_groups": own.state_dict()["param_groups"]} for s, own in pairs]
    resumed.update(now, optimizers=optimizers)
