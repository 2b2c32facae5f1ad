"""Exports the bare network to ONNX, and keeps the file only if it matches the module's outputs."""

import contextlib
import importlib.util
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._arrow import nested
from orca._batches import calling
from orca._model.replica import Replica
from orca._runtime import files, leftovers
from orca._runtime.log import warn
from orca._serving import named, publishing
from orca._serving.operators import predicts_by_forward
from orca.errors import CheckpointError

# The batch size that the model is traced with, and those that the file is checked with.
TRACED = 3
CHECKED = (1, 7)
_LENGTHS = (2, 40, 600)
# Protobuf holds 2 GB at most. Above this size, the weights go into a file of their own.
_INLINE_BYTES = 1536 << 20
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def require_packages() -> None:
    """Raise unless the packages of the ``onnx`` extra are installed."""
    missing = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        raise ImportError(
            f'format="onnx" needs the extra onnx: pip install {" ".join(missing)}', name=missing[0]
        )


class _Flat(nn.Module):
    """Wraps a model so that it takes and returns flat tuples of tensors, as ONNX requires."""

    def __init__(self, replica: Replica, features: Any) -> None:
        super().__init__()
        self.model = replica.modules[0]
        self._signature = replica.traits.signature
        self._layout = nested.apply(lambda t: ... if torch.is_tensor(t) else t, features)
        self.training = False

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        rest = iter(tensors)
        features = nested.apply(lambda leaf: next(rest) if leaf is ... else leaf, self._layout)
        return named.outputs(calling.bound(self.model, self._signature, features)())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's internal messages, such as those about unused packages."""
    loggers = {each: each.level for each in map(logging.getLogger, ("torch.onnx", *_PACKAGES))}
    try:
        for each in loggers:
            each.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        for each, level in loggers.items():
            each.setLevel(level)


def write(location: files.Location, replica: Replica, traced: Any, checked: list[Any]) -> None:
    """Trace the model with one batch of features, check it with others, and write it."""
    if len(replica.models) != 1:
        raise ValueError(f"ONNX holds one network, and there are {len(replica.models)} models.")
    if not predicts_by_forward(replica.operator):
        warn("The ONNX file holds the network alone, and not what your predict_batch does.")
    task = replica.recipe.task
    if task is not None and (task.calibration is not None or task.threshold is not None):
        warn(
            "The ONNX file gives the network's raw scores, without the calibration and the "
            'threshold. Export with format="orca" to keep those.'
        )
    target = files.normalise(location)
    filesystem, path = files.locate(target)
    if filesystem.isdir(path):
        target = files.join(target, "model.onnx")
    name = target.rpartition("/")[2]
    with tempfile.TemporaryDirectory(prefix="orca-") as folder:
        draft = Path(folder, f"{name}.{leftovers.new_name()}")
        _write_checked(draft, replica, traced, checked)
        content = draft.read_bytes()
        weights = {each.name: each.read_bytes() for each in Path(folder).glob("*.data")}
    kind = re.compile(rf"{re.escape(name)}\.{leftovers.NAME.pattern}\.data")
    try:
        publishing.publish(target, content, weights, kind)
    except Exception as error:
        raise CheckpointError(f"Cannot export to {location}: {error}") from error


def _write_checked(path: Path, replica: Replica, traced: Any, checked: list[Any]) -> None:
    flat = _Flat(replica, traced)
    try:
        with _quietly():
            _save(_exported(replica, flat, traced), path)
            _check_all(path, flat, [named.inputs(replica, each) for each in checked])
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"This model has no faithful ONNX form, so none was written: {reason} "
            'Use format="orca", or keep branches on the data out of forward.'
        ) from error


def _save(model: Any, path: Path) -> None:
    """Write a model of ONNX's IR, with the weights in ``<path>.data`` if they are large."""
    from onnxscript import ir

    for graph in (model.graph, *model.functions.values()):
        for node in ir.traversal.RecursiveGraphIterator(graph):
            node.metadata_props.clear()  # Lines of the user's source, which may hold a secret.
    size = sum(each.const_value.nbytes for each in model.graph.initializers.values())
    external = f"{path.name}.data" if size > _INLINE_BYTES else None
    ir.save(model, path, format="protobuf", external_data=external)


def _exported(replica: Replica, flat: _Flat, features: Any) -> Any:
    given = named.inputs(replica, features)
    tensors = tuple(each.clone() for each in given.values())
    outputs = [f"{name}_out" if name in given else name for name in flat.named(*tensors)]
    # Only columns of one shape fix the other axes. Text, for one, is padded batch by batch.
    basis = replica.schema.features and replica.schema.features.basis
    fixed = basis and not (basis.preprocessed or basis.from_shards)
    free = torch.export.Dim.AUTO
    axes = [
        dict.fromkeys(range(min(each.ndim, 1) if fixed else each.ndim), free) for each in tensors
    ]
    program = torch.onnx.export(
        flat,
        tuple(each.clone() for each in given.values()),
        input_names=list(given),
        output_names=outputs,
        dynamic_shapes=(tuple(axes),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model


def _check_all(path: Path, flat: _Flat, batches: list[dict[str, torch.Tensor]]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    for given in batches:
        _check(session, flat, given)
    # Tracing follows one side of a branch on a length, and the file does not say so.
    free = {
        each.name: [axis for axis, size in enumerate(each.shape) if axis and isinstance(size, str)]
        for each in session.get_inputs()
    }
    if not any(free.values()):
        return
    for length in _LENGTHS:
        given = dict(batches[0])
        for name, axes in free.items():
            for axis in axes:
                places = torch.arange(length) % given[name].shape[axis]
                given[name] = given[name].index_select(axis, places)
        try:
            flat.named(*(each.clone() for each in given.values()))
        except Exception:
            continue  # The module does not take that length either.
        _check(session, flat, given)


def _check(session: Any, flat: _Flat, given: dict[str, torch.Tensor]) -> None:
    found = session.run(None, {name: each.numpy() for name, each in given.items()})
    wanted = flat.named(*(each.clone() for each in given.values()))
    for (name, expected), actual in zip(wanted.items(), found, strict=True):
        right = expected.numpy()
        shape = tuple(next(iter(given.values())).shape)
        scale = float(np.abs(right[np.isfinite(right)].astype(float)).max(initial=0))
        matches = right.shape == actual.shape and np.allclose(
            actual, right, rtol=1e-3, atol=1e-4 * scale + 1e-7, equal_nan=True
        )
        if not matches:
            raise ValueError(
                f"for an input of shape {shape}, its {name!r} differs from the module's."
            )
