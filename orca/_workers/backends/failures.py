"""Turns a job's exception into the user's error: the cause first, then the user's own lines."""

import contextlib
import logging
import pickle
import re
import sys
import traceback

import cloudpickle

from orca._training.protocol import Failed
from orca.errors import CheckpointError, ClusterError, DataError, OrcaError, WorkerError

_PEER_LOST = re.compile(
    r"PeerLostError|Another worker on this host|Connection (closed|reset) by peer|Broken pipe"
    r"|DistNetworkError|DistStoreError|ncclRemoteError|gloo/transport"
)
_NOT_USERS = {"orca", "torch", *sys.stdlib_module_names}
_MORE = 'The whole traceback is in this error\'s .details, and log_level="DEBUG" shows it here.'


def wants_all(log_level: int | str) -> bool:
    """Whether the log level is DEBUG or lower, at which messages hold the whole traceback."""
    return int(logging.getLevelNamesMapping().get(str(log_level), log_level)) <= logging.DEBUG


def _users_lines(error: BaseException) -> list[str]:
    """Return the lines of an error's traceback that are not in orca, torch or Python itself."""
    frames = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _NOT_USERS:
            frames.append((frame, line))
    return traceback.StackSummary.extract(iter(frames)).format()


def describe(error: BaseException) -> Failed:
    """Return an exception as a Failed event, which reaches the driver even if pickling fails."""
    if "finished reduction in the prior iteration" in str(error):
        error.add_note(
            "Call self.model(...) itself in each step, and not the module inside it. If the model "
            'skips a branch, pass ddp_options={"find_unused_parameters": True} to the estimator.'
        )
    if "got mixed torch.Tensor and DTensor" in str(error):
        error.add_note(
            'With sharding="full", a weight is whole only during the forward of the model, and '
            "that of a large layer only while the layer is called. Call the model itself, and "
            "in it call a large nn.Linear or member of a list, in place of reading its weight."
        )
    if "CUDA out of memory" in str(error):
        error.add_note(
            "Lower batch_size. In fit, accumulate_steps then keeps the rows of an update, and "
            'precision="bf16" saves more.'
        )
    summary = f"{type(error).__name__}: {error}"
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    secondary = isinstance(error, RuntimeError) and bool(_PEER_LOST.search(summary))
    whole = "".join(traceback.format_exception(error))
    return Failed(summary, _brief(error, set()), whole, pickled, secondary)


def _brief(error: BaseException, seen: set[int]) -> str:
    """Return an error's notes and the user's frames, followed by those of its causes."""
    text = "".join(f"{note}\n" for note in getattr(error, "__notes__", ()))
    if lines := _users_lines(error):
        text += "In your code, with the latest call last:\n" + "".join(lines)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None and id(earlier) not in seen:
        rest = _brief(earlier, seen | {id(error)})
        text += f"Before that came {type(earlier).__name__}: {earlier}\n{rest}"
    return text


def as_error(
    rank: int, failure: Failed, whole: bool, cause: BaseException | None = None
) -> OrcaError:
    """Return a worker's failure as the error to raise on the driver."""
    if cause is None and failure.pickled is not None:
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            cause = pickle.loads(failure.pickled)
    for kind in (DataError, CheckpointError, ClusterError):
        if isinstance(cause, kind):
            return kind(str(cause))
    rest = f"\n{failure.traceback}" if whole else failure.brief + _MORE
    error = WorkerError(f"The worker of rank {rank} failed: {failure.summary}\n{rest}", rank)
    error.details = failure.traceback
    error.__cause__ = cause or RuntimeError(failure.summary)
    return error
