"""Converts Arrow columns into the tensors of a batch, checking that no value is corrupted."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import arrays, casting, vectors
from orca._arrow.table_stats import ColumnStats, Policy
from orca.errors import DataError


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the NumPy dtype that holds a torch dtype's values."""
    return np.dtype(np.float32 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Return torch's dtype for a NumPy one.

    Unsigned types wider than a byte become int64, because torch can do little with them.
    """
    wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1
    return torch.int64 if wide_unsigned else getattr(torch, dtype.name)


@dataclass
class TensorPart:
    """One source of a tensor's values: a column, or adjacent members of a packed column."""

    column: str
    names: list[str]
    facts: ColumnStats
    # Where the run begins, if the column is packed.
    start: int | None
    # A policy or a fill value, and the dtype that the user asked for.
    invalid: Policy
    asked: torch.dtype | None
    # For preprocess: the time zone of timestamps, and whether integers come as Python objects, so
    # that a null can be None.
    zone: str | None = None
    as_objects: bool = False

    @property
    def shape(self) -> arrays.Shape:
        """The shape of one row's values."""
        if self.start is not None:
            return (len(self.names),) * (len(self.names) > 1)
        return next(iter(self.facts.shapes), ())

    @property
    def width(self) -> int:
        """How many values a row has."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values as they arrive."""
        return np.dtype(np.float32) if self.facts.dtype is None else self.facts.dtype

    @property
    def fill(self) -> float | None:
        """The number that stands for null and NaN, if there is one."""
        return None if isinstance(self.invalid, str | bytes) else self.invalid

    def _own(self, batch: pa.RecordBatch, convert: Callable[..., np.ndarray]) -> np.ndarray:
        try:
            values = convert(batch.column(self.column), next(iter(self.facts.shapes), ()))
        except pa.ArrowInvalid as error:
            raise DataError(
                f"Column {self.names[0]!r} does not fit 64 bits ({error}). Cast it to a string, "
                "and number its values."
            ) from None
        if self.start is not None:
            values = values[:, self.start : self.start + len(self.names)]
        return values.reshape(batch.num_rows, self.width)

    def read(self, batch: pa.RecordBatch, dtype: torch.dtype) -> np.ndarray:
        """Return the values as ``(rows, width)``, filled in and checked to survive the cast."""
        values = self._own(batch, arrays.to_dense)
        # Nulls and decimals arrive as floats, in which large whole numbers are rounded already.
        lossy = values.dtype.kind == "f" and arrays.holds_whole(batch.column(self.column).type)
        if dtype.is_floating_point:
            if self.dtype.kind in "iu" and self.asked is None and values.size:
                self._check_exact(self._own(batch, arrays.to_whole) if lossy else values, dtype)
            return self.filled(values)
        if not lossy or self.fill is None or not float(self.fill).is_integer():
            self._check_whole(self.filled(values), dtype, known_whole=lossy and self.fill is None)
        if not lossy:
            return self.filled(values)
        self._check_whole(whole := self._own(batch, arrays.to_whole), dtype)
        return np.where(np.isnan(values), int(self.fill or 0), whole.astype(np.int64))

    def rounding(self, batch: pa.RecordBatch, dtype: torch.dtype) -> tuple[float, float]:
        """Return the most that a float dtype would change a value by, and the values' spread."""
        values = torch.tensor(self.filled(self._own(batch, arrays.to_dense)).astype(np.float64))
        if not len(values := values[values.isfinite()]):
            return 0.0, 0.0
        return float((values.to(dtype) - values).abs().max()), float(values.std(correction=0))

    def read_sparse(self, batch: pa.RecordBatch, dtype: np.dtype) -> vectors.SparseRows:
        """Return a column of ML vectors in compressed form."""
        rows = vectors.to_sparse(batch.column(self.column), self.shape)
        rows.values = self.filled(rows.values).astype(dtype)
        return rows

    def filled(self, values: np.ndarray) -> np.ndarray:
        """Return values with the fill value, if there is one, in the place of NaN."""
        if self.fill is not None and values.dtype.kind == "f":
            return np.where(np.isnan(values), float(self.fill), values)
        return values

    @contextlib.contextmanager
    def narrowing(self, dtype: torch.dtype) -> Iterator[None]:
        """Raise if a cast in the block overflows to infinity, unless the user chose the dtype.

        NumPy notices that as it copies, where ``casting.misfits`` would read every float again.
        """
        try:
            with np.errstate(over="raise" if self.asked is None else "ignore"):
                yield
        except FloatingPointError:
            names = " or ".join(map(repr, self.names[:5]))
            raise DataError(
                f"Column {names} holds a value that {dtype} would turn into infinity. Scale it, "
                f"use a float64 model, or pass dtypes={{name: {dtype}}} to accept that."
            ) from None

    def _culprit(self, values: np.ndarray, wrong: np.ndarray) -> str:
        row, place = np.argwhere(wrong)[0]
        name = self.names[place if self.start is not None else 0]
        return f"Column {name!r} holds {values[row, place].item()!r}"

    def _check_whole(
        self, values: np.ndarray, dtype: torch.dtype, known_whole: bool = False
    ) -> None:
        if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
            raise DataError(
                f"{self._culprit(values, missing)}, which an integer tensor cannot. "
                f'Pass handle_invalid="skip", or a fill value: {{{self.names[0]!r}: 0}}.'
            )
        if self.asked is None and values.dtype.kind in "fu" and not known_whole:
            wrong = casting.misfits(values, numpy_dtype(dtype))
            if wrong.any():
                raise DataError(
                    f"{self._culprit(values, wrong)}, where a whole number that fits {dtype} is "
                    "needed. Correct it, or for labels that are not classes choose a loss such as "
                    "nn.MSELoss."
                )

    def _check_exact(self, values: np.ndarray, dtype: torch.dtype) -> None:
        limit = 2 / torch.finfo(dtype).eps
        if not (int(values.max()) > limit or int(values.min()) < -limit):
            return  # The usual case, which needs no copy of the values.
        wrong = casting.misfits(values, str(dtype).removeprefix("torch."))
        if wrong.any():
            raise DataError(
                f"{self._culprit(values, wrong)}, which {dtype} would round. Pass "
                f"dtypes={{name: torch.int64}} to keep it whole, or dtypes={{name: {dtype}}} to "
                "accept the rounding."
            )


@dataclass
class TensorPlan:
    """Describes one tensor: the parts that lie side by side in it, its dtype and its row shape."""

    parts: list[TensorPart]
    dtype: torch.dtype
    shape: arrays.Shape

    @property
    def width(self) -> int:
        """How many values a row has."""
        return math.prod(self.shape)

    @property
    def storage(self) -> np.dtype:
        """The dtype in which rows are stored. Narrow values, such as pixels, widen per batch."""
        final = numpy_dtype(self.dtype)
        source = np.result_type(*(part.dtype for part in self.parts))
        complete = all(part.invalid in ("error", "skip") for part in self.parts)
        narrow = complete and source.itemsize < final.itemsize and np.can_cast(source, final)
        return source if narrow and source.name not in ("uint16", "uint32") else final


class HeldTensor:
    """Stores the converted rows of one tensor, from which batches are taken by index."""

    def __init__(self, plan: TensorPlan, rows: int, total_rows: int) -> None:
        self.plan = plan
        self._storage = plan.storage
        self._compressed = [
            part.facts.stored is not None
            and plan.dtype.is_floating_point
            and part.facts.stored * 4 < part.width * total_rows
            for part in plan.parts
        ]
        self._pieces: dict[int, list[vectors.SparseRows]] = {}
        pairs = zip(plan.parts, self._compressed, strict=True)
        self.dense = np.empty((rows, sum(p.width for p, c in pairs if not c)), self._storage)
        self._filled = 0
        self._resident: torch.Tensor | None = None

    def append(self, batch: pa.RecordBatch) -> None:
        """Convert the next rows."""
        rows = self.dense[self._filled : self._filled + batch.num_rows]
        self._filled += batch.num_rows
        at = 0
        for index, part in enumerate(self.plan.parts):
            with part.narrowing(self.plan.dtype):
                if self._compressed[index]:
                    piece = part.read_sparse(batch, self._storage)
                    self._pieces.setdefault(index, []).append(piece)
                else:
                    rows[:, at : at + part.width] = part.read(batch, self.plan.dtype)
                    at += part.width

    @property
    def is_dense(self) -> bool:
        """Whether ``dense`` holds all the values, with none stored in sparse form."""
        return not self._pieces

    def on(self, device: torch.device) -> "HeldTensor":
        """Return a copy with the rows on a device. Its ``take`` needs indices on that device."""
        twin = copy.copy(self)
        # torch warns about the read-only rows that a search maps.
        with warnings.catch_warnings(action="ignore"):
            twin._resident = torch.from_numpy(self.dense).to(device)  # noqa: SLF001
        return twin

    def take(self, rows: Any) -> torch.Tensor:
        """Return a copy of some rows, which a model may therefore edit in place."""
        if self._resident is not None:
            taken = self._resident.index_select(0, rows)
            return taken.reshape(len(rows), *self.plan.shape).to(self.plan.dtype)
        values = self.dense.take(rows, axis=0)
        if self._pieces:
            values = self._with_sparse(values, rows)
        return torch.from_numpy(values.reshape(len(rows), *self.plan.shape)).to(self.plan.dtype)

    def _with_sparse(self, dense: np.ndarray, rows: np.ndarray) -> np.ndarray:
        blocks = []
        at = 0
        for index, part in enumerate(self.plan.parts):
            if pieces := self._pieces.get(index):
                if len(pieces) > 1:
                    pieces[:] = [vectors.SparseRows.concatenate(pieces)]
                blocks.append(pieces[0].take(rows).reshape(len(rows), -1))
            else:
                blocks.append(dense[:, at : at + part.width])
                at += part.width
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)
