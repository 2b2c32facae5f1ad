"""Saving a stage: Spark's usual metadata, and beside it a pickle of the user's code and weights.

Spark writes both, so a stage goes wherever the rest of its pipeline can.
"""

import pickle
from typing import Any

import cloudpickle
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from orca import _files
from orca.errors import CheckpointError

FORMAT_VERSION = 1
_PIECE_BYTES = 8 << 20


class Persistent(MLReadable, MLWritable):
    """A stage whose named params and attributes are pickled. Load only what you trust."""

    _code_params: tuple[str, ...] = ()
    _code_attributes: tuple[str, ...] = ()

    def write(self) -> MLWriter:
        """Return a writer for this stage."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        """Return a reader for this class."""
        return _Reader(cls)


def _handle(owner: Any) -> Any:
    """Spark 4 takes the session where Spark 3 takes the context."""
    import pyspark

    return owner.sc if pyspark.__version__.startswith("3.") else owner.sparkSession


class _Writer(MLWriter):
    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        stage = self._stage
        params = {param.name: value for param, value in stage.extractParamMap().items()}
        code = {name: params.pop(name) for name in stage._code_params}
        attributes = {name: getattr(stage, name) for name in stage._code_attributes}
        content = cloudpickle.dumps({"params": code, "attributes": attributes}, protocol=5)
        starts = range(0, len(content), _PIECE_BYTES)
        pieces = [(start, content[start : start + _PIECE_BYTES]) for start in starts]
        version = {"orcaFormatVersion": FORMAT_VERSION}
        DefaultParamsWriter.saveMetadata(stage, path, _handle(self), version, params)
        frame = self.sparkSession.createDataFrame(pieces, "start long, content binary")
        frame.coalesce(1).write.parquet(_files.join(path, "data"))


class _Reader(MLReader):
    def __init__(self, kind: type) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        metadata = DefaultParamsReader.loadMetadata(path, _handle(self))
        if metadata["class"] != f"orca.ml.{self._kind.__name__}":
            raise CheckpointError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}."
            )
        if metadata["orcaFormatVersion"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {metadata['orcaFormatVersion']}, and this orca reads "
                f"up to {FORMAT_VERSION}. Upgrade orca."
            )
        pieces = sorted(self.sparkSession.read.parquet(_files.join(path, "data")).collect())
        saved = pickle.loads(b"".join(piece.content for piece in pieces))
        stage = self._kind()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        vars(stage).update(saved["attributes"])
        return stage._set(**saved["params"])
