"""Shows a search's progress, as one bar or one line per trial, and plots its results."""

import contextlib
import math
import queue
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import optuna

from orca._driver.display import Display
from orca._runtime import redaction
from orca._runtime.log import logger
from orca._training.protocol import Event, Notice, Printed, Stats, Waiting
from orca.automl._trial_store import Trial, TrialStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"complete": "C0", "pruned": "0.7"}


class Progress(Display):
    """Shows a search's progress. The slots' threads queue events for the caller's thread."""

    def __init__(self, store: TrialStore, use_tqdm: bool | None) -> None:
        super().__init__(use_tqdm)
        self._store = store
        self._training = True
        self.pending: queue.SimpleQueue[Event | Trial] = queue.SimpleQueue()
        self._unit = " trials"
        self._formats = (None, None)

    def note(self, trial: Trial) -> None:
        """Queue a trial that has ended."""
        self.pending.put(trial)

    def flush(self) -> None:
        """Show the queued events and trials, and update the bar."""
        store = self._store
        best = f"best {store.goal.key} {store.best.score:.4g}" if store.best else ""
        while not self.pending.empty():
            item = self.pending.get()
            if isinstance(item, Event):
                self(item)
            elif item.error or not self._wanted:
                self._log_trial(item, best)
        self._show("search", len(store.finished), store.total, best)

    def _log_trial(self, trial: Trial, best: str) -> None:
        if trial.error:
            outcome = trial.error
        else:
            outcome = f"{self._store.goal.key} {trial.score:.4g} after {len(trial.curve)} epoch(s)"
        if best:
            outcome += f" ({best})"
        logger.info("Trial %d %s: %s", trial.number, trial.state, outcome)

    def close(self) -> None:
        """Show what is still queued, and close the bar."""
        self.flush()
        super().close()


class TrialDisplay(Display):
    """Replaces the display of a trial's ``fit``, and aborts the trial if the search has halted."""

    def __init__(self, progress: Progress, check: Callable[[], None]) -> None:
        super().__init__()
        self._progress = progress
        self._check = check

    def __call__(self, event: Event) -> None:
        """Forward warnings, printed lines and waiting notices to the search's display."""
        self._check()
        if isinstance(event, Notice | Printed | Waiting):
            self._progress.pending.put(event)

    def end_epoch(self, epoch: int, stats: Stats) -> None:
        """Show nothing."""


def plot(store: TrialStore) -> "Figure":
    """Draw the trials' curves, their scores in turn, and how much each key mattered."""
    # Optuna's plots each open a figure of their own, switch the user's whole process to the ggplot
    # style, and would show keys that hold a secret.
    try:
        from matplotlib import pyplot, ticker
    except ImportError:
        raise ImportError("plot() needs the extra plot: pip install matplotlib") from None
    figure, (curves, by_trial, keys) = pyplot.subplots(
        1, 3, figsize=(12.6, 3.4), layout="constrained"
    )
    scored = [each for each in store.finished if each.score is not None and each.state in _COLOURS]
    for trial in sorted(scored, key=lambda each: (each is store.best, each.state == "complete")):
        look = {"color": "C1" if trial is store.best else _COLOURS[trial.state], "marker": "."}
        curves.plot(range(1, len(trial.curve) + 1), trial.curve, linewidth=1, **look)
        by_trial.plot(
            trial.number,
            trial.score,
            label="best" if trial is store.best else trial.state,
            linestyle="",
            **look,
        )
    scores = [abs(value) for trial in scored for value in trial.curve if not math.isnan(value)]
    for axes, title, label in (
        (curves, "each trial's curve", "epoch"),
        (by_trial, "each trial's score", "trial"),
    ):
        axes.set(title=title, xlabel=label, ylabel=store.goal.key)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if not store.goal.higher and 0 < 30 * min(scores, default=0) < max(scores, default=0):
            axes.set_yscale("log")
    handles, labels = by_trial.get_legend_handles_labels()
    by_label = dict(zip(labels, handles, strict=True))  # One entry for each label.
    by_trial.legend(by_label.values(), by_label)
    if shares := _importances(store):
        names = list(map(redaction.Secrets(store.space.tree).in_text, shares))[:12]
        keys.barh(range(len(names)), list(shares.values())[:12], tick_label=names)
        keys.invert_yaxis()
    else:
        keys.text(0.5, 0.5, "too few trials to tell", ha="center", transform=keys.transAxes)
    keys.set(title="what mattered", xlabel="share")
    if "inline" in pyplot.get_backend():  # A notebook would show it twice.
        pyplot.close(figure)
    return figure


def _importances(store: TrialStore) -> dict[str, Any]:
    # Unlike fANOVA, PED-ANOVA needs no scikit-learn.
    with contextlib.suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator()
        shares = optuna.importance.get_param_importances(store.study, evaluator=evaluator)
        if sum(each.state == "complete" for each in store.trials) > 3:
            return shares
    return {}
