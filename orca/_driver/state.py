"""All that an estimator knows on the driver. Workers hold nothing that this lacks."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from orca._arrow.encoding.encoding import Encoding, NotFittedError
from orca._arrow.encoding.task import Task
from orca._arrow.selection import Selection
from orca._batches.feeds.holdout import Split
from orca._batches.schema import Schema
from orca._driver import checkpoints
from orca._driver.history_state import HistoryState
from orca._driver.identity import Run
from orca._model import checkpoint_file
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Pieces, Snapshot
from orca._runtime.arguments import DefaultStr
from orca._runtime.log import warn
from orca._serving.bundle import Bundle
from orca._training.protocol import Saved


@dataclass
class State:
    """Only its own methods change it."""

    recipe: Recipe
    settings: Settings
    # None until the creators have run, anywhere.
    snapshot: Snapshot | None = None
    # The columns of the last fit, and the statistics of all.
    selection: Selection = field(default_factory=Selection)
    history_state: HistoryState = field(default_factory=HistoryState)
    split: Split = field(default_factory=Split)
    run: Run = field(default_factory=Run)
    # Bare weights and their file's name, which wait for the classes or the encoder.
    waiting: tuple[dict[str, Any], str] | None = None

    def __post_init__(self) -> None:
        # The settings as the user gave them, without those that a checkpoint has brought.
        self.given = self.settings
        # Likewise the recipe, before any fit or checkpoint has replaced its encoder.
        self.given_recipe = self.recipe
        self._pieces: Pieces = {}

    @property
    def progress(self) -> tuple[int, int]:
        """How many epochs and steps are done."""
        return (self.snapshot.epoch, self.snapshot.global_step) if self.snapshot else (0, 0)

    def receive(self, snapshot: Snapshot) -> Snapshot:
        """Return a worker's snapshot with the frozen weights that it did not send again."""
        whole = snapshot.completed((self.snapshot.pieces if self.snapshot else {}) | self._pieces)
        self._pieces = whole.pieces
        return whole

    def take(self, snapshot: Snapshot | None) -> None:
        """Take the workers' state, if they gave it."""
        self.snapshot = self.receive(snapshot) if snapshot else self.snapshot

    def record(self, saved: Saved, selection: Selection, history_state: HistoryState) -> None:
        """Take what a ``fit`` has achieved so far."""
        if (encoding := self.recipe.encoding) is not None:
            selection = Selection(
                list(encoding.names), selection.labels, group=selection.group, slots=selection.slots
            )
        self.selection = selection
        self.history_state = history_state
        self.snapshot = saved.snapshot if saved.exact else self.snapshot

    def draw_split_seed(self) -> None:
        """Give the split a seed, unless it has one."""
        if self.split.seed is not None:
            return
        seed = self.settings.seed
        if seed is None:
            with torch.random.fork_rng([]):
                seed = int(torch.randint(2**62, ()))
        self.split = dataclasses.replace(self.split, seed=int(seed))

    def copy(self) -> "State":
        """Return what ``restore`` goes back to."""
        return copy.copy(self)

    def restore(self, earlier: "State") -> None:
        """Undo all changes since a copy was made."""
        vars(self).update(vars(earlier))

    def settle(self, task: Task | None, encoding: Encoding | None) -> None:
        """Take the classes and the encoding that the workers have found, if any."""
        if encoding and self.snapshot:  # A user's buffers may follow from the earlier encoding.
            self.snapshot = Snapshot.of({**self.snapshot.open(), "drift": None})
        if task or encoding:
            task = task or self.recipe.task
            encoding = encoding or self.recipe.encoding
            self.recipe = dataclasses.replace(self.recipe, task=task, encoding=encoding)
        if self.waiting is not None:
            self.load(*self.waiting)

    @contextlib.contextmanager
    def first_fit(self) -> Iterator[None]:
        """Forget the classes and the encoding of a fit that fails before it has trained."""
        before = self.copy()
        try:
            yield
        except BaseException:
            if self.recipe is not before.recipe and self.progress == (0, 0):
                self.restore(before)
            raise

    def require_fitted(self, call: str) -> None:
        """Raise unless the classes and the encoding are known."""
        if not self.recipe.is_fitted:
            needs = "the classes" if self.recipe.classifies else "a fitted encoder"
            raise NotFittedError(f"{call} needs {needs}. Call fit first, or load a checkpoint.")

    def load(self, saved: dict[str, Any], name: str, resume: bool = False) -> None:
        """Take over a checkpoint's content, or change nothing."""
        own = self.given
        columns = saved["columns"]
        checkpoints.require_functions(saved, self.recipe, name)
        seed = None if own.seed is not None and not resume else saved["seed"]
        recipe = self.recipe
        bare = "format_version" not in saved
        if not bare:
            recipe = checkpoints.with_fitted_parts(saved, recipe, name)
        elif recipe.encoding is not None and recipe.encoding.codes is None:
            warn(
                f"{name} holds weights alone, and the encoder is not fitted. fit will give the "
                "values new ids and scales, which the weights may not suit. Pass the encoder that "
                "they were trained with, or load a whole checkpoint."
            )
        elif recipe.classifies:  # Only the schema knows how the scores are read.
            saved = {**saved, "schema": self.schema().to_state()}
        try:
            spare = self._build(state=saved, recipe=recipe)
        except NotFittedError:
            self.waiting = saved, name
            return
        # Unless the run is resumed, this estimator's own optimizer settings take effect.
        saved = {**saved, "seed": seed, "adapt": not resume}
        self.snapshot = checkpoints.to_snapshot(saved, spare, name)
        self.recipe = recipe
        self.waiting = None
        self.split = self._split_after_loading(saved)
        self.history_state = HistoryState.from_checkpoint(saved)
        self._pieces = {}
        if columns:
            self.selection = Selection(
                columns["feature_cols"],
                columns["label_cols"],
                group=columns.get("group_col"),
                slots=columns.get("slots", {}),
                ordinals=Schema.from_state(saved["schema"]).integer_features,
            )
            unsaid = isinstance(own.handle_invalid, DefaultStr)
            policy = columns["handle_invalid"] if unsaid else own.handle_invalid
            dtypes = {**columns["dtypes"], **own.dtypes}
            self.settings = dataclasses.replace(own, dtypes=dtypes, handle_invalid=policy)

    def _split_after_loading(self, saved: dict[str, Any]) -> Split:
        split = Split.from_state(saved["split"] or {})
        if split.seed is None:
            return dataclasses.replace(split, seed=self.split.seed, hash=self.split.hash)
        return split

    def _build(
        self,
        trainable: bool = True,
        state: dict[str, Any] | None = None,
        recipe: Recipe | None = None,
    ) -> Replica:
        """Return a new replica on the driver's CPU, as the creators make it."""
        plain = dataclasses.replace(self.settings, precision="32", compile=False)
        return build_alone(recipe or self.recipe, plain, CPU, trainable, state)

    def _current(self) -> Snapshot:
        """Return the snapshot. Before any call, the creators run here to make the first."""
        self.snapshot = self.snapshot or Snapshot.of(self._build().state())
        return self.snapshot

    def schema(self) -> Schema:
        """Return the schema, which is empty until ``fit`` has settled one."""
        return Schema.from_state(self.snapshot.open()["schema"] if self.snapshot else None)

    def bundle(self) -> Bundle:
        """Return the model as it is now."""
        return Bundle.of(self.recipe, self.settings, self._current())

    def get_model(self) -> Any:
        """Return a copy of the module, or of all the modules."""
        replica = self._build(False, saved := self._current().open())
        replica.load_state(saved)
        modules = replica.modules
        for module in modules:
            module.eval()
        return modules[0] if replica.container is None else replica.container(modules)

    def contents(
        self, snapshot: Snapshot | None = None, packed: checkpoint_file.PackedHistory | None = None
    ) -> dict[str, Any]:
        """Return all that a checkpoint would hold, perhaps with its earlier epochs packed."""
        policy = self.settings.handle_invalid
        storable = checkpoints.storable_entry
        columns = {
            "feature_cols": self.selection.features,
            "label_cols": self.selection.labels,
            "group_col": self.selection.group,
            "slots": self.selection.slots,
            "dtypes": self.settings.dtypes,
            "handle_invalid": str(policy) if isinstance(policy, str) else policy,
            "preprocess": self.recipe.preprocess is not None,
            "preprocess_labels": self.recipe.preprocess_labels is not None,
        }
        if packed is None:
            history = {"history": list(map(storable, self.history_state.entries))}
        else:
            history = packed.entries(self.history_state.entries, storable)
        return {
            **(snapshot or self._current()).open(),
            "columns": columns,
            "task": self.recipe.task and self.recipe.task.to_state(),
            "encoder": self.recipe.encoding and self.recipe.encoding.to_state(),
            "split": self.split.to_state(),
            "run": dataclasses.asdict(self.run),
            **history,
            "chronicle": self.history_state.to_state(storable),
            "format_version": checkpoint_file.FORMAT_VERSION,
        }
