"""One tensor of a batch: the columns that make it up, and their conversion."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._columnar import arrays, vectors
from orca._columnar.survey import Facts, Policy
from orca.errors import DataError


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the NumPy dtype that holds a torch dtype's values."""
    return np.dtype(np.float32 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Return torch's dtype for NumPy's. It can do little with the wide unsigned ones."""
    wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1
    return torch.int64 if wide_unsigned else getattr(torch, dtype.name)


@dataclass
class Part:
    """A column, or a run of the scalar columns that are packed into one."""

    column: str
    names: list[str]
    facts: Facts
    # Where the run begins, if the column is packed.
    start: int | None
    # A policy or a fill value, and the dtype that the user asked for.
    invalid: Policy
    asked: torch.dtype | None

    @property
    def shape(self) -> arrays.Shape:
        """The shape of one row's values."""
        if self.start is not None:
            return (len(self.names),) * (len(self.names) > 1)
        return next(iter(self.facts.shapes), ())

    @property
    def width(self) -> int:
        """How many values a row has."""
        return int(np.prod(self.shape))

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values as they arrive."""
        return np.dtype(np.float32) if self.facts.dtype is None else self.facts.dtype

    def read(self, batch: pa.RecordBatch, dtype: torch.dtype) -> np.ndarray:
        """Return the values as ``(rows, width)``, filled in and known to survive the cast."""
        values = arrays.to_dense(batch.column(self.column), next(iter(self.facts.shapes), ()))
        if self.start is not None:
            values = values[:, self.start : self.start + len(self.names)]
        values = self.filled(values.reshape(batch.num_rows, self.width))
        if not dtype.is_floating_point:
            self._check_whole(values, dtype)
        elif self.dtype.kind in "iu" and self.asked is None and values.size:
            self._check_exact(values, dtype)
        return values

    def read_sparse(self, batch: pa.RecordBatch, dtype: np.dtype) -> vectors.SparseRows:
        """Return a column of ML vectors in compressed form."""
        rows = vectors.to_sparse(batch.column(self.column), self.shape)
        rows.values = self.filled(rows.values).astype(dtype)
        return rows

    def filled(self, values: np.ndarray) -> np.ndarray:
        """Return values with the fill value, if there is one, in the place of NaN."""
        if isinstance(self.invalid, numbers.Real) and values.dtype.kind == "f":
            return np.where(np.isnan(values), float(self.invalid), values)
        return values

    def _culprit(self, values: np.ndarray, wrong: np.ndarray) -> str:
        row, place = np.argwhere(wrong)[0]
        name = self.names[place if self.start is not None else 0]
        return f"Column {name!r} holds {values[row, place].item()!r}"

    def _check_whole(self, values: np.ndarray, dtype: torch.dtype) -> None:
        if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
            raise DataError(
                f"{self._culprit(values, missing)}, which an integer tensor cannot. "
                f'Pass handle_invalid="skip", or a fill value: {{{self.names[0]!r}: 0}}.'
            )
        if self.asked is None and values.dtype.kind in "fu":
            with np.errstate(invalid="ignore"):
                wrong = values.astype(numpy_dtype(dtype)) != values
            if wrong.any():
                raise DataError(
                    f"{self._culprit(values, wrong)}, where a whole number that fits {dtype} is "
                    "needed. Correct it, or for labels that are not classes choose a loss such as "
                    "nn.MSELoss."
                )

    def _check_exact(self, values: np.ndarray, dtype: torch.dtype) -> None:
        limit = 2 / torch.finfo(dtype).eps
        if not (np.fmax.reduce(values, None) > limit or np.fmin.reduce(values, None) < -limit):
            return
        rounded = torch.from_numpy(values.astype(np.float64)).to(dtype).double().numpy()
        with np.errstate(invalid="ignore"):
            wrong = (rounded.astype(values.dtype) != values) & ~np.isnan(values)
        if wrong.any():
            raise DataError(
                f"{self._culprit(values, wrong)}, which {dtype} would round. Pass "
                f"dtypes={{name: torch.int64}} to keep it whole, or dtypes={{name: {dtype}}} to "
                "accept the rounding."
            )


@dataclass
class TensorPlan:
    """Parts side by side, as one tensor."""

    parts: list[Part]
    dtype: torch.dtype
    shape: arrays.Shape

    @property
    def width(self) -> int:
        """How many values a row has."""
        return int(np.prod(self.shape))

    @property
    def storage(self) -> np.dtype:
        """The dtype to hold rows in. Narrow values, such as pixels, stay so until they are cut."""
        final = numpy_dtype(self.dtype)
        source = np.result_type(*(part.dtype for part in self.parts))
        complete = all(part.invalid in ("error", "skip") for part in self.parts)
        narrow = complete and source.itemsize < final.itemsize
        return source if narrow and source.name not in ("uint16", "uint32") else final


class HeldTensor:
    """The rows of one tensor, ready to be cut by index."""

    def __init__(self, plan: TensorPlan, rows: int, surveyed_rows: int) -> None:
        self.plan = plan
        self._storage = plan.storage
        self._compressed = [
            part.facts.stored is not None
            and plan.dtype.is_floating_point
            and part.facts.stored * 4 < part.width * surveyed_rows
            for part in plan.parts
        ]
        self._pieces: dict[int, list[vectors.SparseRows]] = {}
        pairs = zip(plan.parts, self._compressed, strict=True)
        self.dense = np.empty((rows, sum(p.width for p, c in pairs if not c)), self._storage)
        self._filled = 0

    def append(self, batch: pa.RecordBatch) -> None:
        """Convert the next rows."""
        rows = self.dense[self._filled : self._filled + batch.num_rows]
        self._filled += batch.num_rows
        at = 0
        for index, part in enumerate(self.plan.parts):
            if self._compressed[index]:
                self._pieces.setdefault(index, []).append(part.read_sparse(batch, self._storage))
            else:
                with np.errstate(over="ignore"):
                    rows[:, at : at + part.width] = part.read(batch, self.plan.dtype)
                at += part.width

    def take(self, rows: np.ndarray) -> torch.Tensor:
        """Return a copy of some rows, which a model may therefore edit in place."""
        values = self.dense.take(rows, axis=0)
        if self._pieces:
            values = self._with_sparse(values, rows)
        return torch.from_numpy(values.reshape(len(rows), *self.plan.shape)).to(self.plan.dtype)

    def _with_sparse(self, dense: np.ndarray, rows: np.ndarray) -> np.ndarray:
        blocks, at = [], 0
        for index, part in enumerate(self.plan.parts):
            if pieces := self._pieces.get(index):
                if len(pieces) > 1:
                    pieces[:] = [vectors.SparseRows.concatenate(pieces)]
                blocks.append(pieces[0].take(rows).reshape(len(rows), -1))
            else:
                blocks.append(dense[:, at : at + part.width])
                at += part.width
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


class HeldColumns:
    """Columns that stay Arrow until a batch of them goes to ``preprocess``."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._batches: list[pa.RecordBatch] = []
        self._starts = [0]
        self._bounds = np.zeros(0)

    def append(self, batch: pa.RecordBatch) -> None:
        """Keep the next rows."""
        self._batches.append(batch.select([part.column for part in self._parts]))
        self._starts.append(self._starts[-1] + batch.num_rows)

    def take(self, rows: np.ndarray) -> dict[str, Any]:
        """Return some rows by column: an array for numeric scalars, and a list for all else."""
        if len(self._bounds) != len(self._starts):
            self._bounds = np.array(self._starts)
        homes = np.searchsorted(self._bounds, rows, side="right") - 1
        pieces = [
            self._batches[home].take(rows[homes == home] - self._starts[home])
            for home in np.unique(homes)
        ]
        back = np.argsort(np.argsort(homes, kind="stable"))
        return {
            part.column: _present(part, [piece.column(index) for piece in pieces], back)
            for index, part in enumerate(self._parts)
        }


def _present(part: Part, pieces: list[pa.Array], order: np.ndarray) -> Any:
    facts = part.facts
    fill = None if part.invalid in ("error", "skip", "keep") else part.invalid
    scalar = facts.dtype is not None and facts.shapes <= {()} and not facts.foreign
    if scalar and (part.dtype.kind == "f" or not any(piece.null_count for piece in pieces)):
        values = np.concatenate([arrays.to_dense(piece, ()) for piece in pieces])
        return part.filled(values.astype(part.dtype))[order]
    cells = [cell for piece in pieces for cell in arrays.to_objects(piece)]
    cells = [cells[index] for index in order]
    if fill is not None:
        cells = [_fill(cell, fill) for cell in cells]
    if scalar:
        return arrays.object_array(cells) if fill is None else np.array(cells)
    return cells


def _fill(cell: Any, value: Policy) -> Any:
    if isinstance(cell, list):
        return [_fill(each, value) for each in cell]
    if isinstance(cell, np.ndarray):
        return np.where(np.isnan(cell), value, cell)
    return value if cell is None or cell != cell else cell
