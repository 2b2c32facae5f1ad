"""Running averages and timers."""

import contextlib
import numbers
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from orca._arrow.nested import plain

NUM_SAMPLES = "num_samples"
BATCH_COUNT = "batch_count"
# True while a rank runs a borrowed batch to keep step, which no meter may count. It is ambient
# because users make meters of their own inside train_epoch.
discarding: ContextVar[bool] = ContextVar("discarding", default=False)


def is_number(value: Any) -> bool:
    """Whether a value is a number, or a tensor or array that holds just one."""
    return isinstance(value, float | int | numbers.Real) or getattr(value, "shape", None) == ()


class AverageMeter:
    """Keeps the last value (``val``), and the ``sum``, ``count`` and ``avg`` of all."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.val: Any = 0
        self.sum: Any = 0
        self.count: Any = 0

    def update(self, val: Any, n: Any = 1) -> None:
        """Add a value that stands for ``n`` samples."""
        if discarding.get():
            return
        if hasattr(val, "detach"):  # Left on its device, so that no step waits for the GPU.
            val = val.detach().double()
        self.val = val
        self.sum = self.sum + val * n
        self.count = self.count + n

    @property
    def avg(self) -> Any:
        """The mean of the values, weighted by their ``n``."""
        return self.sum / self.count if self.count else 0


class AverageMeterCollection:
    """An AverageMeter for each key of the dicts that it is given."""

    def __init__(self) -> None:
        self._batches = 0
        self._samples = 0
        self._meters: dict[str, AverageMeter] = defaultdict(AverageMeter)
        self._others: dict[str, Any] = {}

    def update(self, metrics: Mapping[str, Any], n: Any = 1) -> None:
        """Add one batch's values, which stand for ``n`` samples."""
        self._update(metrics, n, {})

    def _update(self, metrics: Mapping[str, Any], n: Any, denominators: Mapping[str, Any]) -> None:
        if discarding.get():
            return
        self._batches += 1
        self._samples += n
        for key, value in metrics.items():
            if key == NUM_SAMPLES:
                continue
            if is_number(value):
                self._meters[key].update(value, denominators.get(key, n))
            else:
                self._others[key] = value

    def summary(self) -> dict[str, Any]:
        """Return ``batch_count``, ``num_samples``, and ``k`` and ``last_k`` for each key."""
        summary = {BATCH_COUNT: self._batches, NUM_SAMPLES: plain(self._samples)}
        for key, meter in self._meters.items():
            summary[key] = plain(meter.avg)
            summary[f"last_{key}"] = plain(meter.val)
        return {**summary, **self._others}


class Timers:
    """Named stopwatches, whose means appear under ``profile``."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = {}

    @contextlib.contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Time a ``with`` block. It is reported as ``mean_<name>_s``."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - start)

    def add(self, name: str, seconds: float) -> None:
        """Count a time that was measured elsewhere."""
        entry = self._seconds.setdefault(name, [0.0, 0])
        entry[0] += seconds
        entry[1] += 1

    def drain(self) -> dict[str, float]:
        """Return the means, and start afresh."""
        timed = self._seconds
        self._seconds = {}
        return {f"mean_{name}_s": total / count for name, (total, count) in timed.items()}
