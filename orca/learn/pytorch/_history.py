"""The History that ``fit`` returns, and its plot."""

import math
import re
from typing import TYPE_CHECKING, Any

from orca._runtime import figures

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class History(list[Any]):
    """A list with one dict of statistics per epoch.

    With ``reduce_results=False``, each entry is a list with one dict per worker.

    ``lr`` is the first optimizer's rate in the epoch's last step. A weighted loss is averaged by
    its weights. A mean over nothing, as when every label is ignored, is NaN.

    Attributes:
        best_epoch: The ``epoch`` that was best by EarlyStopping's monitor, or else by
            ``val_loss``. None if there is neither.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     history = est.fit(data, epochs=2)
        >>> history.to_pandas()[["epoch", "num_samples"]]
           epoch  num_samples
        0      1            4
        1      2            4
    """

    best_epoch: int | None = None

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a pandas frame with one row per epoch, or per epoch and ``rank``."""
        import pandas as pd

        rows = []
        for entry in self:
            if isinstance(entry, list):
                rows += [{"rank": rank, **stats} for rank, stats in enumerate(entry)]
            else:
                rows.append(entry)
        return pd.json_normalize(rows)

    def plot(self) -> "Figure":
        """Draw the losses in one panel and each other statistic in its own; return the figure."""
        if not self:
            raise ValueError("The history is empty, so there is nothing to plot.")
        return draw(self, figures.new_figure())


def draw(history: History, figure: "Figure") -> "Figure":
    """Fill an empty figure with the curves, and return it."""
    from matplotlib import ticker

    frame = history.to_pandas().select_dtypes("number").groupby("epoch").mean()
    panels: dict[str, list[str]] = {}
    for key in frame:
        counts = key in ("rank", "cutoff") or key.endswith(("num_samples", "batch_count"))
        if not counts and not key.startswith(("last_", "profile.")):
            panels.setdefault(re.sub(r"^(train|val)[_/]", "", key), []).append(key)
    if "lr" in panels:
        panels["lr"] = panels.pop("lr")  # It comes last.
    columns = max(min(len(panels), 3), 1)
    rows = max(math.ceil(len(panels) / columns), 1)
    figure.set_size_inches(4.2 * columns, 3.2 * rows)
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for key in keys:
            colour = "C1" if key.startswith(("val_", "val/")) else "C0"
            axes.plot(frame.index, frame[key], marker=".", color=colour, label=key)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
