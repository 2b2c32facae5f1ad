"""Shows a call's progress, as a bar or as one log line per epoch, and the workers' prints."""

import logging
import sys
import time
import warnings
from typing import TYPE_CHECKING

from orca._driver.curves import Curves, in_notebook
from orca._runtime.log import logger, warn_here
from orca._training.protocol import (
    Event,
    Notice,
    Printed,
    Progress,
    Received,
    Stage,
    Stats,
    Waiting,
)

if TYPE_CHECKING:
    from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"
_OPEN_FORMAT = "{desc}: {n:,} rows [{elapsed}, {rate_noinv_fmt}{postfix}]"
_STAGE_FORMAT = "{desc} [{elapsed}]"


def _is_watched() -> bool:
    return in_notebook() or bool(getattr(sys.stderr, "isatty", bool)())


def _headline(stats: Stats, *others: str) -> str:
    """Format an epoch's statistics as one line, leaving out the keys in ``others``."""
    others = (*others, "cutoff")
    shown = {
        key: value
        for key, value in stats.items()
        if isinstance(value, float) and not key.startswith("last_") and key not in others
    }
    return ", ".join(f"{key} {value:.4g}" for key, value in shown.items())


class Display:
    """Shows the workers' progress, prints and warnings to the user."""

    def __init__(
        self,
        use_tqdm: bool | None = False,
        first_epoch: int = 0,
        last_epoch: int = 0,
        may_end_early: bool = False,
    ) -> None:
        self._may_end_early = may_end_early
        self._first = first_epoch
        self._last = last_epoch
        self._bar: tqdm | None = None
        self._training = False
        self._epoch_rows: int | None = None
        self._validation = ""
        self._said: set[str] = set()
        self._since = time.monotonic()
        self._unit = " rows"
        # The bar's formats with and without a known total.
        self._formats: tuple[str | None, str | None] = _FORMAT, _OPEN_FORMAT
        self._wanted = _is_watched() if use_tqdm is None else use_tqdm
        self._curves = Curves() if self._wanted and last_epoch > first_epoch + 1 else None
        self._stage = ""

    def _show(self, description: str, done: int, total: int | None, note: str = "") -> None:
        if not self._wanted:
            return
        layout = self._formats[not total]
        if description == self._stage and not done:
            layout = _STAGE_FORMAT
        if self._bar is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Without ipywidgets it falls back on text.
                from tqdm import auto
            self._bar = auto.tqdm(
                desc=description,
                total=total,
                unit=self._unit,
                unit_scale=self._unit == " rows",
                dynamic_ncols=True,
                miniters=0,
                bar_format=layout,
            )
            logger.addFilter(self._before_record)
        bar = self._bar
        bar.bar_format = layout
        if bar.total != total:
            bar.reset(total)
            bar.total = total
        bar.set_description_str(description, refresh=False)
        bar.set_postfix_str(note, refresh=False)
        bar.update(done - bar.n)

    def _show_stage(self, doing: str) -> None:
        self._stage = doing
        self._show(doing, 0, None)
        if self._bar is not None:
            self._bar.refresh()

    def resume_at(self, epoch: int) -> None:
        """Make the bar start from the epoch of a resumed checkpoint."""
        self._first = epoch

    def begin_training(self) -> None:
        """Start the clock of the first epoch."""
        self._since = time.monotonic()
        if self._bar is not None and not self._training:
            self._bar.reset()
        self._training = True
        self._show_stage("preparing the first batch")

    def __call__(self, event: Event) -> None:
        """Show an event."""
        if isinstance(event, Received) and not self._training:
            self._show("moving data", event.rows, None)
        elif isinstance(event, Stage):
            self._show_stage(event.doing)
        elif isinstance(event, Progress):
            self._epoch_rows = event.epoch_rows or self._epoch_rows
            loss = "" if event.loss is None else f"loss {event.loss:.4g}"
            self._show_epoch(event.epoch, event.rows, loss + self._validation)
        elif isinstance(event, Printed):
            self._clear()
            stream = sys.stderr if event.stderr else sys.stdout
            print(f"[rank {event.rank}] {event.text}", file=stream, flush=True)
        elif isinstance(event, Waiting) and event.awaited not in self._said:
            self._said.add(event.awaited)
            logger.info("Waiting for %s.", event.awaited)
            if self._stage:
                self._show_stage(f"waiting for {event.awaited}")
        elif isinstance(event, Notice) and event.text not in self._said:
            self._said.add(event.text)
            self._clear()
            warn_here(event.text)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _before_record(self, _: logging.LogRecord) -> bool:
        """Clear the bar before a log record, so that any handler prints it on its own line."""
        self._clear()
        return True

    def _show_epoch(self, epoch: int, rows: int, note: str) -> None:
        per_epoch = self._epoch_rows or 0
        done = per_epoch * (epoch - 1 - self._first) + min(rows, per_epoch or rows)
        total = per_epoch * (self._last - self._first) or None
        if self._may_end_early:
            total = None
        self._show(f"epoch {self._position(epoch)}", done, total, note)

    def _position(self, epoch: int) -> str:
        return str(epoch) if self._may_end_early else f"{epoch}/{self._last}"

    def end_epoch(self, epoch: int, stats: Stats) -> None:
        """Report a finished epoch."""
        rows = stats["num_samples"]
        now = time.monotonic()
        seconds = now - self._since
        self._since = now
        if not self._wanted:
            rate = f"{rows / max(seconds, 1e-6):,.0f} rows/s"
            logger.info("Epoch %s: %s (%s)", self._position(epoch), _headline(stats), rate)
            return
        self._epoch_rows = self._epoch_rows or rows
        ordered = dict(sorted(stats.items(), key=lambda item: not item[0].startswith("val")))
        line = _headline(ordered, "train_loss", "lr")
        self._validation = f", {line}" if line else ""
        if self._curves is not None:
            self._curves.add(stats)
        loss = f"loss {stats['train_loss']:.4g}" if "train_loss" in stats else ""
        self._show_epoch(epoch, rows, loss + self._validation)

    def close(self) -> None:
        """Draw the final curves and close the bar, which stays visible only after training."""
        if self._curves is not None:
            self._curves.draw()
        if self._bar is not None:
            logger.removeFilter(self._before_record)
            self._bar.leave = self._training
            self._bar.close()
