"""Runs a model's creator without holding the model's large parameters in memory.

``on_disk`` gives them their true first values, in temporary files. ``hollow`` skips their values,
for a model whose weights will be loaded. Either way they are ordinary tensors on the CPU, so the
creator needs to know nothing of this, as it would of the meta device.
"""

import contextlib
import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from orca._runtime.tensors import has_values
from orca.errors import ClusterError

# Smaller tensors are built and held as usual.
LARGE_BYTES = 1 << 20
# With this flag, Linux maps more than the machine could hold.
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_TRIM_SECONDS = 0.01
_aten = torch.ops.aten
_COPIES = (_aten.clone, _aten._to_copy)  # noqa: SLF001
_LOOKALIKES = (_aten.empty_like, _aten.zeros_like, _aten.full_like)


def is_large(value: object) -> bool:
    """Whether a value is a dense tensor on the CPU that is worth keeping out of memory."""
    return has_values(value) and value.is_cpu and value.nbytes >= LARGE_BYTES


def untouched(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return zeros that take no memory until they are written to."""
    size = math.prod(shape) * dtype.itemsize
    return _over(_anonymous(size), shape, dtype) if size else torch.zeros(shape, dtype=dtype)


def _anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | NO_RESERVE)


def _in_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="orca-weights-") as file:
        try:  # A full disk would otherwise end the process when a page is written.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
        except OSError as error:
            raise ClusterError(
                f"The model's first weights need room in {tempfile.gettempdir()}, and another "
                f"{size / 2**30:,.1f} GiB do not fit there ({error}). Set TMPDIR to a larger disk."
            ) from None
        return mmap.mmap(file.fileno(), size)


def _over(memory: mmap.mmap, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape))


@contextlib.contextmanager
def watching_parameters(on_parameter: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Call a function with each large parameter that this thread gives to a module."""
    thread = threading.get_ident()

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and is_large(parameter):
            on_parameter(parameter)

    with register_module_parameter_registration_hook(hook):
        yield


class _MappedParameters(TorchDispatchMode):
    """Puts large parameters, and what may become one, into mapped memory."""

    def __init__(self, allocate: Callable[[int], mmap.mmap], keeps_values: bool) -> None:
        super().__init__()
        self._allocate = allocate
        self._keeps_values = keeps_values
        # All mappings by their addresses, and those of them that hold a parameter or its copy.
        self.mappings = weakref.WeakValueDictionary[int, mmap.mmap]()
        self._parameters = weakref.WeakValueDictionary[int, mmap.mmap]()

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        memory = self._allocate(math.prod(shape) * dtype.itemsize)
        tensor = _over(memory, shape, dtype)
        self.mappings[tensor.data_ptr()] = memory
        return tensor

    def _copy(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        copy = self._new(source.shape, dtype)
        if self._keeps_values:
            copy.copy_(source.detach())
        self._parameters[copy.data_ptr()] = self.mappings[copy.data_ptr()]
        return copy

    def take(self, parameter: nn.Parameter) -> None:
        """Move a parameter into mapped memory, unless it is there."""
        address = parameter.untyped_storage().data_ptr()
        if self._keeps_values and address in self.mappings:
            self._parameters[address] = self.mappings[address]
        elif address not in self._parameters:
            parameter.data = self._copy(parameter, parameter.dtype)

    def _is_parameter(self, value: object) -> bool:
        return has_values(value) and value.untyped_storage().data_ptr() in self._parameters

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = operator.overloadpacket
        is_on_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        if kind is _aten.empty and is_on_cpu and "out" not in kwargs:
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            if math.prod(args[0]) * dtype.itemsize >= LARGE_BYTES:
                return self._new(args[0], dtype)
        elif args and self._is_parameter(args[0]):
            is_copy = kind in _COPIES or (kind in _LOOKALIKES and not self._keeps_values)
            if is_copy and is_on_cpu and is_large(args[0]):
                return self._copy(args[0], kwargs.get("dtype") or args[0].dtype)
            writes = kind.__name__.endswith("_") and torch.Tag.inplace_view not in operator.tags
            if writes and not self._keeps_values:
                return args[0]
        return operator(*args, **kwargs)


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Make the large parameters that the block creates zeros, which it cannot write to."""
    mode = _MappedParameters(_anonymous, keeps_values=False)
    with watching_parameters(mode.take), mode:
        yield


@contextlib.contextmanager
def on_disk() -> Iterator[None]:
    """Keep the large parameters that the block creates in temporary files."""
    mode = _MappedParameters(_in_file, keeps_values=True)
    is_done = threading.Event()

    def trim() -> None:
        """Hand the written pages to the system's cache, where they no longer count as ours."""
        while not is_done.wait(_TRIM_SECONDS):
            for memory in filter(None, (each() for each in mode.mappings.valuerefs())):
                memory.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=trim, name="orca-trim", daemon=True)
    thread.start()
    try:
        with watching_parameters(mode.take), mode:
            yield
    finally:
        is_done.set()
        thread.join()
