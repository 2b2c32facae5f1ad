"""Saves and loads a stage: Spark's usual metadata, and a pickle of the user's code and weights.

Spark writes both, so a stage can be saved wherever the rest of its pipeline can.

The metadata has two more keys: ``orcaFormatVersion``, and ``orcaSha256``, a checksum of the pickle
and the plain params. The pickle is a dict of ``params`` and ``attributes``. It lies in the Parquet
folder ``data``, cut into rows of ``start`` and ``content``.
"""

import hashlib
import json
import pickle
from collections.abc import Callable
from typing import Any, Self

import pyspark
from pyspark.ml.param import Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from orca._runtime import files, redaction
from orca._runtime.migrations.manifests import upgrade_stage
from orca.errors import CheckpointError

FORMAT_VERSION = 2
_PIECE_BYTES = 8 << 20
# Spark 4 takes the session where Spark 3 takes the context.
_HANDLE = "sc" if pyspark.__version__.startswith("3.") else "sparkSession"


class Persistent(Params, MLReadable, MLWritable):
    """A stage whose named params and attributes are pickled. Load only what you trust."""

    _code_params: tuple[str, ...] = ()
    _code_attributes: tuple[str, ...] = ()
    # The config that the module was built from. It is not saved, but names the secrets to hide.
    _config: dict[str, Any] | None = None

    def write(self) -> MLWriter:
        """Return a writer for this stage."""
        return _Writer(self._save)

    @classmethod
    def read(cls) -> MLReader:
        """Return a reader for this class."""
        return _Reader(cls._load)

    def _save(self, writer: MLWriter, path: str) -> None:
        params = {param.name: value for param, value in self.extractParamMap().items()}
        code = {name: params.pop(name) for name in self._code_params}
        # Spark's reader refuses None for a column's name, and a new stage has None there anyway.
        params = {name: value for name, value in params.items() if value is not None}
        attributes = {name: getattr(self, name) for name in self._code_attributes}
        content = redaction.dumps(
            {"params": code, "attributes": attributes}, code.get("config", self._config)
        )
        starts = range(0, len(content), _PIECE_BYTES)
        pieces = [(start, content[start : start + _PIECE_BYTES]) for start in starts]
        about = {"orcaFormatVersion": FORMAT_VERSION, "orcaSha256": _digest(content, params)}
        DefaultParamsWriter.saveMetadata(self, path, getattr(writer, _HANDLE), about, params)
        frame = writer.sparkSession.createDataFrame(pieces, "start long, content binary")
        frame.coalesce(1).write.parquet(files.join(path, "data"))

    @classmethod
    def _load(cls, reader: MLReader, path: str) -> Self:
        metadata = DefaultParamsReader.loadMetadata(path, getattr(reader, _HANDLE))
        if metadata["class"] != f"orca.ml.{cls.__name__}":
            raise CheckpointError(f"{path} holds a {metadata['class']}, not a {cls.__name__}.")
        if metadata["orcaFormatVersion"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {metadata['orcaFormatVersion']}, and this orca reads "
                f"up to {FORMAT_VERSION}. Upgrade orca."
            )
        pieces = sorted(reader.sparkSession.read.parquet(files.join(path, "data")).collect())
        content = b"".join(piece.content for piece in pieces)
        checksum = _digest(content, metadata["paramMap"])
        metadata = upgrade_stage(metadata, checksum)
        if metadata.get("orcaSha256") != checksum:
            raise CheckpointError(
                f"{path} is damaged: its checksum does not match. Restore it, or save the "
                "stage again."
            )
        saved = pickle.loads(content)
        stage = cls()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        vars(stage).update(saved["attributes"])
        return stage._set(**saved["params"])


def _digest(content: bytes, params: dict[str, Any]) -> str:
    digest = hashlib.sha256(content)
    digest.update(json.dumps(params, sort_keys=True).encode())
    return digest.hexdigest()


class _Writer(MLWriter):
    def __init__(self, save: Callable[[MLWriter, str], None]) -> None:
        super().__init__()
        self._save = save

    def saveImpl(self, path: str) -> None:
        self._save(self, path)


class _Reader(MLReader):
    def __init__(self, load: Callable[[MLReader, str], Persistent]) -> None:
        super().__init__()
        self._load = load

    def load(self, path: str) -> Persistent:
        return self._load(self, path)
