"""Finds the checkpoint in ``model_dir`` that ``resume=True`` continues from."""

from collections.abc import Callable
from typing import Any

from orca._driver import checkpoints, fit_data, identity
from orca._driver.identity import Parts, Run
from orca._driver.run_files import ModelDir, run_in
from orca._driver.state import State
from orca._model import checkpoint_file
from orca._runtime.log import logger, warn
from orca._training.protocol import Ends
from orca.errors import CheckpointError


def resume(
    state: State, folder: ModelDir, ends: Ends, build: Callable[[], Parts]
) -> dict[str, Any] | None:
    """Load the newest checkpoint of the job in ``state.run``, and return its content.

    If there is none, start a new run and return None. ``build`` has the workers build the state's
    model, and returns its structure.
    """
    own = state.run
    # Why the newest files were skipped, and the structures that need not be tried again.
    reasons: list[str] = []
    other_structures: list[Parts] = []
    for location in folder.newest_first():
        header = checkpoint_file.read_header(location)
        earlier = run_in(header) or Run()
        if differing := _differences(own, earlier, header or {}):
            reasons.append(f"{location} is from another job, as these differ: {differing}")
            continue
        # A file that does not record its job is used only if no other job wrote a newer one.
        if (reasons and not earlier.job) or earlier.structure in other_structures:
            continue
        saved = checkpoint_file.read_if_whole(location)
        if saved is None:
            continue
        saved = checkpoints.continued(saved, ends)
        if checkpoints.is_finished(saved, ends) and (doubt := _doubt(own, earlier)):
            reasons.insert(0, f"{location} has finished, and {doubt}")
            break
        if differing := _load_if_built_alike(state, saved, location, earlier, build):
            reasons.append(f"{location} is from another job, as these differ: {differing}")
            other_structures.append(earlier.structure)
            continue
        folder.take_over(earlier)
        state.continue_run(earlier)
        logger.info("Resuming from %s.", location)
        _tell_if_stopped(saved, ends)
        return saved

    _require_work(state, ends, reasons)
    if reasons:
        logger.warning("%s. A new run begins beside it.", reasons[0])
    state.branch_run()
    return None


def _differences(own: Run, earlier: Run, header: dict[str, Any]) -> str:
    """Return the parts in which an earlier run's job differs, as text. Empty means none."""
    if not earlier.job:
        return ""
    names = identity.differences(own.job, earlier.job)
    has_same_origin = own.origin == earlier.origin or earlier.id in (own.id, own.parent)
    # After a crash, a program may leave out the load or the fits that came before.
    if not has_same_origin and not (own.origin is None and _was_interrupted(header)):
        names.append("the weights that it began with")
    return ", ".join(names)


def _was_interrupted(header: dict[str, Any]) -> bool:
    resume = header.get("resume")
    if not resume or resume["stopped"]:
        return False
    return not Ends(*resume["ends"]).reached(header["epoch"], header["global_step"])


def _doubt(own: Run, earlier: Run) -> str:
    """Return why a finished run cannot stand in for this fit, or "" if it can."""
    if not earlier.job:
        return "does not record which data it was trained on"
    if fit_data.UNKNOWN in (own.job["data"], own.job["validation_data"]):
        return "a data creator does not show whether its rows are the same"
    if names := identity.differences(own.pace, earlier.pace):
        return f"these differ: {', '.join(names)}"
    return ""


def _load_if_built_alike(
    state: State, saved: dict[str, Any], location: str, earlier: Run, build: Callable[[], Parts]
) -> str:
    """Load a checkpoint, and return "" if the creators still build the structure it recorded.

    Otherwise undo the load, and return what differs.
    """
    before = state.copy()
    try:
        state.load(saved, location, resume=True)
    except CheckpointError:
        if not earlier.structure:
            raise
        return "the model or the optimizer"
    differing = []
    try:
        if earlier.structure:
            differing = identity.differences(build(), earlier.structure)
    except BaseException:
        state.restore(before)
        raise
    if differing:
        state.restore(before)
    return ", ".join(differing)


def _tell_if_stopped(saved: dict[str, Any], ends: Ends) -> None:
    search = (saved["resume"] or {}).get("member_search")
    if search and search["stage"] == "done":  # An ensemble has stopped by itself.
        return
    if checkpoints.is_finished(saved, ends) and not ends.reached(
        saved["epoch"], saved["global_step"]
    ):
        warn(
            f"A callback stopped this run in epoch {saved['epoch']}, so resume=True trains no "
            "further. To go on, ask for more epochs than it had, or load the checkpoint and call "
            "fit without resume."
        )


def _require_work(state: State, ends: Ends, reasons: list[str]) -> None:
    """Raise if a new run would train nothing, and so present an earlier model as its result."""
    epoch, step = state.progress
    if ends.reached(epoch, step):
        why = reasons[0] if reasons else "model_dir holds no checkpoint"
        raise ValueError(
            f"There is nothing to resume: {why}. With resume=True, epochs and max_steps include "
            f"the {epoch} epochs and {step} steps that this estimator has behind it, so it would "
            "train nothing on this data. Ask for more, or leave out resume."
        )
