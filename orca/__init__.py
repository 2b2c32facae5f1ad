"""Train PyTorch models on Spark data with Ray workers."""

from typing import TYPE_CHECKING

from orca import _lazy

if TYPE_CHECKING:
    from orca.context import OrcaContext, init_orca_context, stop_orca_context

__version__ = "0.1.0"
__all__ = ["OrcaContext", "init_orca_context", "stop_orca_context"]
__getattr__, __dir__ = _lazy.exports(__name__, dict.fromkeys(__all__, ".context"))
