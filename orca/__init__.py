"""Train PyTorch models on Spark data with Ray workers."""

import sys
from typing import TYPE_CHECKING

if sys.version_info < (3, 11):  # noqa: UP036
    raise ImportError("orca needs Python 3.11 or later. Run it with a newer Python.")

from orca._runtime import lazy
from orca._runtime.migrations.paths import find_old_modules

if TYPE_CHECKING:
    from orca._driver.check_cluster import check_cluster
    from orca._driver.trained_model import TrainedModel, load_model
    from orca._report.report import Report
    from orca.context import OrcaContext, init_orca_context, stop_orca_context

__version__ = "0.3.0"
__all__ = [
    "OrcaContext",
    "Report",
    "TrainedModel",
    "check_cluster",
    "init_orca_context",
    "load_model",
    "stop_orca_context",
]
_HOMES = {
    "OrcaContext": "orca.context",
    "Report": "orca._report.report",
    "TrainedModel": "orca._driver.trained_model",
    "check_cluster": "orca._driver.check_cluster",
    "init_orca_context": "orca.context",
    "load_model": "orca._driver.trained_model",
    "stop_orca_context": "orca.context",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
find_old_modules()
