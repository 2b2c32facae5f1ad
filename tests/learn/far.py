"""A device that is not the CPU: its tensors say that they are on ``meta``, and hold real values.

As with a GPU, they do not mix with the CPU's, and reading one is a wait, which is counted.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from orca._batches.device import Uploads

DEVICE, aten = torch.device("meta"), torch.ops.aten
# Their results depend on the values, so a GPU has to be waited for.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.equal, aten._unique2}
CROSSES = {aten.copy_, aten.index, aten._to_copy}
waits, uploaders = [], []


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        made = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, dict(kwargs or {}))

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        assert force, "A tensor on a device has no NumPy array."
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        raise AssertionError("A tensor would have left its worker without coming to the CPU.")

    def __repr__(self):
        return f"Far({self.held})"


def run(func, args, kwargs):
    tensors = [each for each in _pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    far, kind = [each for each in tensors if isinstance(each, Far)], func.overloadpacket
    if far and kind not in CROSSES and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"{func} expected all tensors to be on the same device.")
    stays = bool(far) if kwargs.get("device") is None else kwargs["device"] == DEVICE
    masked = kind is aten.index and any(each.dtype == torch.bool for each in tensors[1:])
    if far and (kind in WAITS or masked or not stays):
        waits.append(str(func))
    if kind is aten._to_copy and stays and not far:
        uploaders.append(threading.current_thread())
    kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") == DEVICE else {}
    inner, inner_kwargs = _pytree.tree_map_only(Far, lambda each: each.held, (args, kwargs))
    result, same = func(*inner, **inner_kwargs), {id(each.held): each for each in far}
    if not stays or (kind is aten.copy_ and args[0].is_cpu):
        return result
    return _pytree.tree_map_only(
        torch.Tensor, lambda t: same[id(t)] if id(t) in same else Far(t), result
    )


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, dict(kwargs or {}))


@contextlib.contextmanager
def as_the_gpu(room):
    """Give a worker in this process that device, with so many bytes free for rows."""
    sent = Uploads._sent

    def sent_in_any_thread(*arguments):
        with Mode():
            return sent(*arguments)

    waits.clear(), uploaders.clear()
    torch.__future__.set_swap_module_params_on_conversion(True)  # As a GPU keeps its parameters.
    try:
        with (
            mock.patch("orca._workers.worker.Worker._choose_device", lambda *_: DEVICE),
            mock.patch("orca._batches.feeds.stored.room_on", lambda device: room),
            mock.patch.object(Uploads, "_sent", sent_in_any_thread),
            Mode(),
        ):
            yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
