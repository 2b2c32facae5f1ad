"""The errors that orca raises. A wrong argument is a plain ValueError or TypeError."""

__all__ = ["CheckpointError", "ClusterError", "DataError", "OrcaError", "WorkerError"]


class OrcaError(Exception):
    """The base class of orca's errors.

    Examples:
        >>> from orca.errors import DataError, OrcaError
        >>> issubclass(DataError, OrcaError)
        True
    """


class DataError(OrcaError, ValueError):
    """The data, a column or a data file cannot be used as it is."""


class CheckpointError(OrcaError, RuntimeError):
    """A checkpoint cannot be written, found or read, or does not match the model."""


class ClusterError(OrcaError):
    """Spark or Ray cannot start, or lacks something that the job needs."""


class WorkerError(OrcaError):
    """A worker failed.

    The message gives the cause and the traceback of your own code. ``__cause__`` is the original
    exception.

    Args:
        message: The text of the error.
        rank: The rank of the worker that failed, or None if it is not known.

    Attributes:
        details (str): The worker's full traceback.
    """

    details = ""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
