"""The errors that orca raises. A wrong argument is a plain ValueError or TypeError."""

__all__ = ["CheckpointError", "ClusterError", "DataError", "OrcaError", "WorkerError"]


class OrcaError(Exception):
    """The base of orca's errors."""


class DataError(OrcaError, ValueError):
    """The data, a column or a data file cannot be used as it is."""


class CheckpointError(OrcaError, RuntimeError):
    """A checkpoint cannot be written, found or read, or does not suit the model."""


class ClusterError(OrcaError):
    """Spark or Ray cannot start, or lacks what the job needs."""


class WorkerError(OrcaError):
    """A worker failed. The text holds the cause and your own frames, and ``__cause__`` the error.

    ``details`` is the worker's whole traceback.
    """

    details = ""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
