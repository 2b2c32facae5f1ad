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
# True while a rank that is out of rows runs a borrowed batch, which no meter may count. It is a
# context variable because users create their own meters inside train_epoch.
discarding: ContextVar[bool] = ContextVar("discarding", default=False)


def is_number(value: Any) -> bool:
    """Whether a value is a number, or a tensor or array that holds just one."""
    return isinstance(value, float | int | numbers.Real) or getattr(value, "shape", None) == ()


class AverageMeter:
    """Keeps a weighted running average.

    Attributes:
        val: The last value.
        sum: The weighted sum of all values.
        count: The sum of the weights.

    Examples:
        >>> from orca.learn.pytorch import AverageMeter
        >>> meter = AverageMeter()
        >>> meter.update(1.0, n=3)
        >>> meter.update(5.0)
        >>> meter.avg
        2.0
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.val: Any = 0
        self.sum: Any = 0
        self.count: Any = 0

    def update(self, val: Any, n: Any = 1) -> None:
        """Add a value to the average.

        Args:
            val: A number or a tensor, such as a batch's mean loss.
            n: Its weight, usually the number of samples in the batch.
        """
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
    """Keeps a running average for each key of the dicts that it is given.

    Examples:
        >>> from orca.learn.pytorch import AverageMeterCollection
        >>> meters = AverageMeterCollection()
        >>> meters.update({"loss": 1.0}, n=3)
        >>> meters.update({"loss": 5.0})
        >>> meters.summary()
        {'batch_count': 2, 'num_samples': 4, 'loss': 2.0, 'last_loss': 5.0}
    """

    def __init__(self) -> None:
        self._batches = 0
        self._samples = 0
        self._meters: dict[str, AverageMeter] = defaultdict(AverageMeter)
        self._others: dict[str, Any] = {}

    def update(self, metrics: Mapping[str, Any], n: Any = 1) -> None:
        """Add one batch's statistics.

        Args:
            metrics: The values by name. Numbers are averaged, and of others the last is kept.
            n: The number of samples in the batch.
        """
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
        """Return ``batch_count``, ``num_samples``, and each key's mean and ``last_<key>``."""
        summary = {BATCH_COUNT: self._batches, NUM_SAMPLES: plain(self._samples)}
        for key, meter in self._meters.items():
            summary[key] = plain(meter.avg)
            summary[f"last_{key}"] = plain(meter.val)
        return {**summary, **self._others}


class Timers:
    """An operator's named stopwatches. With ``profile=True``, the statistics have their means.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator, TrainingOperator
        >>> class Timed(TrainingOperator):
        ...     def forward_batch(self, batch, batch_info):
        ...         with self.timers.record("mine"):
        ...             return super().forward_batch(batch, batch_info)
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> with Estimator.from_torch(
        ...     model=nn.Linear(2, 1),
        ...     task="regression",
        ...     training_operator_cls=Timed,
        ...     backend="local",
        ... ) as est:
        ...     "mean_mine_s" in est.fit(data, profile=True)[0]["profile"]
        True
    """

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = {}

    @contextlib.contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Time a ``with`` block.

        Args:
            name: The timer's name. Its mean is reported as ``mean_<name>_s``.
        """
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - start)

    def add(self, name: str, seconds: float) -> None:
        """Count a time that was measured elsewhere.

        Args:
            name: The timer's name.
            seconds: The time to count.
        """
        entry = self._seconds.setdefault(name, [0.0, 0])
        entry[0] += seconds
        entry[1] += 1

    def drain(self) -> dict[str, float]:
        """Return the mean of each timer, and reset them all."""
        timed = self._seconds
        self._seconds = {}
        return {f"mean_{name}_s": total / count for name, (total, count) in timed.items()}
