"""Train PyTorch models on Spark data with Ray workers."""

import sys
from typing import TYPE_CHECKING

if sys.version_info < (3, 11):  # noqa: UP036
    raise ImportError("orca needs Python 3.11 or later. Run it with a newer Python.")

from orca import _lazy

if TYPE_CHECKING:
    from orca._check import check_cluster
    from orca._trained import TrainedModel, load_model
    from orca.context import OrcaContext, init_orca_context, stop_orca_context

__version__ = "0.2.0"
__all__ = [
    "OrcaContext",
    "TrainedModel",
    "check_cluster",
    "init_orca_context",
    "load_model",
    "stop_orca_context",
]
_HOMES = dict.fromkeys(["TrainedModel", "load_model"], "._trained") | {"check_cluster": "._check"}
__getattr__, __dir__ = _lazy.exports(__name__, dict.fromkeys(__all__, ".context") | _HOMES)
