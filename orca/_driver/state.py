"""An estimator's state on the driver, from which any worker can be rebuilt."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from orca._arrow.encoding.encoding import Encoding, NotFittedError
from orca._arrow.encoding.task import Task
from orca._arrow.selection import Selection
from orca._batches.feeds.holdout import Split
from orca._batches.feeds.identity import RowSample
from orca._batches.schema import Schema
from orca._driver import checkpoints, sharded_model
from orca._driver.history_state import HistoryState
from orca._driver.identity import Parts, Run
from orca._model import checkpoint_file, hollow
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import FOUND, Recipe, Settings
from orca._model.snapshot import Pieces, Snapshot
from orca._runtime.arguments import DefaultStr
from orca._runtime.log import warn
from orca._serving.servable import SnapshotModel
from orca._training.protocol import Saved


@dataclass
class State:
    """Holds an estimator's recipe, settings, latest snapshot and history."""

    recipe: Recipe
    settings: Settings
    # None until the creators have run, on a worker or on the driver.
    snapshot: Snapshot | None = None
    # The columns of the last fit, and the statistics of all fits.
    selection: Selection = field(default_factory=Selection)
    history_state: HistoryState = field(default_factory=HistoryState)
    split: Split = field(default_factory=Split)
    run: Run = field(default_factory=Run)
    # The location and the version of each Delta table that was trained on, oldest first.
    data_versions: tuple[tuple[str, int], ...] = ()
    # Weights and their file's name, to be loaded once the classes or the encoder are fitted.
    waiting: tuple[dict[str, Any], str] | None = None

    def __post_init__(self) -> None:
        # The settings as the user gave them, without those loaded from a checkpoint.
        self.given = self.settings
        # The recipe as the user gave it, before any fit or checkpoint has replaced its encoder.
        self.given_recipe = self.recipe
        self._pieces: Pieces = {}
        # The folders of stored tensors that a lazy result may read at any time.
        self.lent_folders: set[str] = set()

    @property
    def progress(self) -> tuple[int, int]:
        """The numbers of completed epochs and steps."""
        return (self.snapshot.epoch, self.snapshot.global_step) if self.snapshot else (0, 0)

    @property
    def starting_point(self) -> tuple[int, int]:
        """The progress from which a fit counts, which may be that of a checkpoint that waits."""
        if self.waiting is None:
            return self.progress
        saved, _ = self.waiting
        return saved["epoch"], saved["global_step"]

    def receive(self, snapshot: Snapshot) -> Snapshot:
        """Return a worker's snapshot, completed with the frozen weights that it sent earlier."""
        whole = snapshot.completed((self.snapshot.pieces if self.snapshot else {}) | self._pieces)
        self._pieces = whole.pieces
        return whole

    def take(self, snapshot: Snapshot | None) -> None:
        """Make a worker's snapshot the current one. None changes nothing."""
        if snapshot is not None:
            self.snapshot = self.receive(snapshot)

    def record(self, saved: Saved, selection: Selection, history_state: HistoryState) -> None:
        """Record a running fit's columns and history, and its snapshot if that resumes exactly."""
        encoding = self.recipe.encoding
        if encoding is not None:
            selection = Selection(
                list(encoding.names), selection.labels, group=selection.group, slots=selection.slots
            )
        self.selection = selection
        self.history_state = history_state
        if saved.exact:
            self.snapshot = saved.snapshot

    def begin_fit(self, job: Parts, step_settings: Parts) -> None:
        """Record the identity of a fit that is about to begin."""
        self.run = self.run.beginning(job, step_settings, self.progress[1])

    def record_structure(self, structure: Parts) -> None:
        """Record the checksums of what the creators made for this run."""
        self.run = dataclasses.replace(self.run, structure=structure)

    def continue_run(self, earlier: Run) -> None:
        """Take the identity of the run that this fit resumes, with its own step settings."""
        self.run = dataclasses.replace(earlier, job=earlier.job or self.run.job, pace=self.run.pace)

    def branch_run(self) -> None:
        """Begin a new run of the same job, as a child of the current one."""
        own = self.run
        self.run = Run(parent=own.id, origin=own.origin, job=own.job, pace=own.pace)

    def begin_run_from(self, source: Run | None, weights: str | None) -> None:
        """Begin a new run from loaded weights, given the run that made them and their checksum."""
        self.run = Run(parent=source.id if source else None, origin=weights)

    def use_split(self, split: Split) -> None:
        """Replace the rule by which rows are held out."""
        self.split = split

    def record_trained(self, sample: RowSample) -> None:
        """Record in the split that these rows were trained on."""
        self.split = self.split.having_trained(sample)

    def record_data_versions(self, versions: Iterable[tuple[str, int]]) -> None:
        """Record that these versions of Delta tables were trained on."""
        self.data_versions = tuple(dict.fromkeys([*self.data_versions, *versions]))

    def use_recipe(self, recipe: Recipe) -> None:
        """Replace the recipe from which replicas are built."""
        self.recipe = recipe

    def use_task(self, task: Task) -> None:
        """Replace the task, as when its calibration or its threshold changes."""
        self.recipe = dataclasses.replace(self.recipe, task=task)

    def keep_decisions(self, earlier: Task | None) -> None:
        """Treat the calibration and threshold from before a resumption as any ``fit`` does."""
        loaded = self.recipe.task
        if earlier is None or earlier.found is None or loaded is None:
            return
        has_chosen = earlier.calibration is not None or earlier.threshold is not None
        if has_chosen and earlier.classes.equals(loaded.classes):
            self.use_task(earlier)
            self.drop_calibration()

    def drop_calibration(self) -> None:
        """Drop a calibration that no longer suits the weights, and a threshold set on it."""
        task = self.recipe.task
        if task is None or task.calibration is None:
            return
        self.use_task(task.without_calibration())
        also = f", and so is the threshold of {task.threshold}" * task.threshold_is_calibrated
        warn(f"The weights have changed, so the calibration is dropped{also}. Calibrate again.")

    def change_settings(self, **changes: Any) -> None:
        """Replace some of the settings."""
        self.settings = dataclasses.replace(self.settings, **changes)

    def limit_time(self, seconds: float | None) -> None:
        """Add a time limit for each fit to the settings that the user gave."""
        self.given = dataclasses.replace(self.given, time_limit=seconds)
        self.change_settings(time_limit=seconds)

    def rewind(self, snapshot: Snapshot, history_state: HistoryState) -> None:
        """Go back to an earlier snapshot, and to the history as it was then."""
        self.snapshot = snapshot
        self.history_state = history_state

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
        """Return a shallow copy, for ``restore``."""
        return copy.copy(self)

    def restore(self, earlier: "State") -> None:
        """Undo all changes since ``earlier`` was copied."""
        vars(self).update(vars(earlier))

    def settle(self, task: Task | None, encoding: Encoding | None) -> None:
        """Store the fitted classes and encoding, and load any weights that waited for them."""
        # A user's buffers may depend on the earlier encoding. A hollow build needs its own.
        if encoding and self.snapshot and not self.settings.sharding:
            self.snapshot = Snapshot.of({**self.snapshot.open(), "drift": None})
        if task or encoding:
            task = task or self.recipe.task
            encoding = encoding or self.recipe.encoding
            self.recipe = dataclasses.replace(self.recipe, task=task, encoding=encoding)
        if self.waiting is not None:
            self.load(*self.waiting)

    def grow(self, encoding: Encoding, snapshot: Snapshot) -> None:
        """Take the encoding of a later fit, with the snapshot that suits its vocabularies."""
        self.recipe = dataclasses.replace(self.recipe, encoding=encoding)
        self.snapshot = snapshot
        saved = snapshot.open()
        drift = saved["drift"]
        if drift and drift["sizes"]:  # These describe tensors that were built for the old encoding.
            self.snapshot = Snapshot.of({**saved, "drift": {**drift, "sizes": {}}})

    @contextlib.contextmanager
    def first_fit(self) -> Iterator[None]:
        """Undo changes to the classes and the encoder if the block fails before training."""
        before = self.copy()
        try:
            yield
        except BaseException:
            if self.recipe is not before.recipe and self.progress == before.progress:
                self.restore(before)
            raise

    def require_fitted(self, call: str) -> None:
        """Raise unless the classes and the encoding are known."""
        if not self.recipe.is_fitted:
            needs = "the classes" if self.recipe.classifies else "a fitted encoder"
            raise NotFittedError(f"{call} needs {needs}. Call fit first, or load a checkpoint.")

    def load(self, saved: dict[str, Any], name: str, resume: bool = False) -> None:
        """Load a checkpoint's content. If it does not suit, raise and change nothing."""
        own = self.given
        columns = saved["columns"]
        checkpoints.require_functions(saved, self.recipe, name)
        seed = None if own.seed is not None and not resume else saved["seed"]
        recipe = self.recipe
        has_only_weights = "format_version" not in saved
        if not has_only_weights:
            recipe = checkpoints.with_fitted_parts(saved, recipe, name)
        elif recipe.encoding is not None and recipe.encoding.codes is None:
            warn(
                f"{name} holds weights alone, and the encoder is not fitted. fit will give the "
                "values new ids and scales, which the weights may not suit. Pass the encoder that "
                "they were trained with, or load a whole checkpoint."
            )
        elif recipe.classifies:  # Only the schema knows how the scores are read.
            saved = {**saved, "schema": self.schema().to_state()}
        building = hollow.hollow if own.sharding else contextlib.nullcontext
        try:
            saved = sharded_model.adopted(saved, recipe, self.settings)
            # Unless the run is resumed, this estimator's own optimizer settings take effect.
            saved = {**saved, "seed": seed, "adapt": not resume}
            with building():
                spare = self._build(state=saved, recipe=recipe)
                self.snapshot = checkpoints.to_snapshot(saved, spare, name)
        except NotFittedError:
            self.waiting = saved, name
            return
        self.recipe = recipe
        self.waiting = None
        self.split = self._split_after_loading(saved)
        self.history_state = HistoryState.from_checkpoint(saved)
        self.data_versions = tuple(saved["data_versions"])
        self._pieces = {}
        if has_only_weights:
            self.drop_calibration()
        if columns:
            self.selection = Selection(
                columns["feature_cols"],
                columns["label_cols"],
                group=columns["group_col"],
                slots=columns["slots"],
                ordinals=Schema.from_state(saved["schema"]).integer_features,
            )
            is_default = isinstance(own.handle_invalid, DefaultStr)
            policy = columns["handle_invalid"] if is_default else own.handle_invalid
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
        """Run the creators, and return a new replica on the driver's CPU."""
        plain = dataclasses.replace(self.settings, precision="32", compile=False)
        return build_alone(recipe or self.recipe, plain, CPU, trainable, state)

    def current(self) -> Snapshot:
        """Return the snapshot. If there is none yet, run the creators here to make one."""
        if self.snapshot is None and self.settings.sharding:
            self.snapshot = sharded_model.first_snapshot(self.recipe, self.settings)
        self.snapshot = self.snapshot or Snapshot.of(self._build().state())
        return self.snapshot

    def schema(self) -> Schema:
        """Return the schema, which is empty until ``fit`` has determined it."""
        return Schema.from_state(self.snapshot.open()["schema"] if self.snapshot else None)

    def servable(self, lasting: bool = True) -> SnapshotModel:
        """Return the current model in a picklable form, for prediction and export.

        Unless it is ``lasting``, a later fit may remove the files of a sharded one.
        """
        if lasting:
            self.lent_folders.update(self.current().folders)
        return SnapshotModel.of(self.recipe, self.settings, self.current())

    def get_model(self) -> Any:
        """Return a copy of the module, or of all the modules, in eval mode."""
        saved = checkpoints.weights_only(self.current().open())
        replica = self._build(trainable=False, state=saved)
        replica.load_state(saved)
        modules = replica.modules
        for module in modules:
            module.eval()
        return modules[0] if replica.container is None else replica.container(modules)

    def contents(
        self, snapshot: Snapshot | None = None, packed: checkpoint_file.PackedHistory | None = None
    ) -> dict[str, Any]:
        """Return the content of a checkpoint, for ``snapshot`` or else the current one.

        If ``packed`` is given, it packs the history's earlier epochs.
        """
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
            **(snapshot or self.current()).open(),
            "columns": columns,
            "task": self.recipe.task and self.recipe.task.to_state(),
            "encoder": self.recipe.encoding and self.recipe.encoding.to_state(),
            "found": self.recipe.config.get(FOUND),
            "split": self.split.to_state(),
            "data_versions": list(self.data_versions),
            "run": dataclasses.asdict(self.run),
            **history,
            "chronicle": self.history_state.to_state(storable),
            "format_version": checkpoint_file.FORMAT_VERSION,
        }
