"""Manages the checkpoint files that a fit writes. No run replaces or removes another's files."""

import uuid
from typing import Any

from orca._driver.identity import Run
from orca._model import checkpoint_file
from orca._runtime import files
from orca._runtime.log import logger
from orca.learn.pytorch.callbacks._base import SaveRequest

# More than one, so that a partly written last file leaves another to resume from.
_KEPT = 3


def run_in(header: dict[str, Any] | None) -> Run | None:
    """Return the run that wrote a checkpoint, or None if the file does not record it."""
    if header is None or not header.get("run"):
        return None
    return Run(**header["run"])


class ModelDir:
    """Manages the numbered checkpoints in ``model_dir``, which several runs may share."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._run_id: str | None = None
        # That run's files, oldest first: those that this estimator wrote or resumed.
        self._own: list[str] = []

    def newest_first(self) -> list[str]:
        """Return the locations of all numbered checkpoints, newest first."""
        return [self._location(number) for number in reversed(self._numbers())]

    def take_over(self, run: Run) -> None:
        """Adopt the files of a resumed run, so that ``add`` removes them as they get old."""
        self._run_id = run.id
        self._own = []
        for location in self.newest_first():
            writer = run_in(checkpoint_file.read_header(location))
            if writer is not None and writer.id == run.id and writer.job == run.job:
                self._own.insert(0, location)
            if len(self._own) > _KEPT:
                break

    def add(self, state: dict[str, Any]) -> None:
        """Write the next checkpoint, and remove this run's older ones."""
        if state["run"]["id"] != self._run_id:
            self._run_id = state["run"]["id"]
            self._own = []
        number = max(self._numbers(), default=0) + 1
        while not checkpoint_file.write(self._location(number), state, replace=False):
            number += 1  # Another run has just taken it.
        written = self._location(number)
        self._own = [each for each in self._own if each != written] + [written]
        for location in self._own[:-_KEPT]:
            # The folder may have been emptied since, and the name reused by another run.
            writer = run_in(checkpoint_file.read_header(location))
            if writer is not None and writer.id == self._run_id:
                checkpoint_file.remove(location)
        self._own = self._own[-_KEPT:]

    def _numbers(self) -> list[int]:
        matches = map(checkpoint_file.NUMBERED.fullmatch, checkpoint_file.names_in(self.folder))
        return sorted(int(match[1]) for match in matches if match)

    def _location(self, number: int) -> str:
        return files.join(self.folder, f"checkpoint-{number:06}.ckpt")


def save_for_callback(request: SaveRequest, state: dict[str, Any]) -> None:
    """Write the file that a ModelCheckpoint asks for, and remove those that it has dropped."""
    run = Run(**state["run"])
    header = checkpoint_file.read_header(request.location)
    if header is not None:
        writer = run_in(header)
        if writer is not None and _is_better(header, writer, request, run):
            return
        if writer is None or writer.id != run.id:
            _move_aside(request.location, writer)
    checkpoint_file.write(request.location, {**state, "score": request.score})
    for location in request.dropped:
        writer = run_in(checkpoint_file.read_header(location))
        if writer is None or writer.id == run.id:
            checkpoint_file.remove(location)


def _is_better(header: dict[str, Any], writer: Run, request: SaveRequest, run: Run) -> bool:
    """Whether an existing file holds an epoch of this model that is at least as good.

    Scores are compared only if they are of the same statistic on the same rows.
    """
    if request.score is None or not header.get("score") or writer.id not in (run.id, run.parent):
        return False
    monitor, badness = request.score
    earlier_monitor, earlier_badness = header["score"]
    has_validation = run.job["validation_data"] != "none" and monitor.startswith("val_")
    rows = "validation_data" if has_validation else "data"
    if monitor != earlier_monitor or writer.job.get(rows) != run.job[rows]:
        return False
    return bool(earlier_badness <= badness)


def bring_back(folder: str, run: Run) -> None:
    """Move a resumed run's files back from ``earlier-runs``, if another run moved them there."""
    aside = f"{folder}/earlier-runs/{run.id}"
    for name in checkpoint_file.names_in(aside):
        location = f"{folder}/{name}"
        header = checkpoint_file.read_header(location)
        writer = run_in(header)
        if writer is not None and writer.id == run.id:  # It has written a later one since.
            continue
        if header is not None:
            _move_aside(location, writer)
        checkpoint_file.move(f"{aside}/{name}", location)


def _move_aside(location: str, writer: Run | None) -> None:
    folder, _, name = location.rpartition("/")
    aside = f"{folder}/earlier-runs/{writer.id if writer else uuid.uuid4().hex[:12]}"
    checkpoint_file.move(location, f"{aside}/{name}")
    logger.info("%s is another run's. It has moved to %s.", location, aside)
