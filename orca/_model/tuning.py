"""Speed-ups that keep a model's structure: fused optimizers, memory layout, mixed precision."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import nn, optim

from orca._arrow import nested
from orca._runtime.tensors import has_values

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_CHOICES = ("fused", "foreach", "differentiable", "capturable")
_SKIPPED_GUARDS = ("skip_nnmodule_hook_guards", "skip_no_tensor_aliasing_guards_on_parameters")
# The settings by which torch's optimizers can be told apart.
_TELLING_SETTINGS = {"betas", "amsgrad", "momentum_decay", "dampening", "alpha", "lr_decay", "rho"}
# Layers that give the same values in either memory layout.
_ANY_LAYOUT = {
    *(nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.BatchNorm2d, nn.Linear),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.Dropout, nn.Dropout2d, nn.Flatten, nn.Unflatten, nn.Identity, nn.Softmax, nn.LogSoftmax),
}


def fuse(optimizer: optim.Optimizer) -> None:
    """Switch to torch's fused kernel, if there is one and the user made no choice of their own."""
    if type(optimizer) not in _FUSABLE:
        return
    groups = optimizer.param_groups
    parameters = [each for group in groups for each in group["params"]]
    chosen = any(g.get(key) is not None for g in groups for key in _CHOICES[:2])
    special = any(g.get(key) for g in groups for key in _CHOICES[2:])
    devices = ("cpu",) if isinstance(optimizer, optim.Adagrad) else ("cpu", "cuda")
    suited = all(
        has_values(p)
        and p.dtype in (torch.float32, torch.float64)
        and p.device.type in devices
        and p.is_contiguous()
        for p in parameters
    )
    if chosen or special or not suited or not all("fused" in group for group in groups):
        return
    for group in groups:
        group["fused"] = True
    checked = False

    def check_gradients(optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
        # Only gradients show these: no kernel takes sparse ones, and SGD's needs all its
        # momentum buffers to begin at the same step.
        nonlocal checked
        if checked:
            return
        checked = True
        sparse = any(p.grad is not None and p.grad.is_sparse for p in parameters)
        new = [p for p in parameters if not optimizer.state.get(p)]
        late = any(p.grad is None for p in new) or 0 < len(new) < len(parameters)
        if sparse or (late and isinstance(optimizer, optim.SGD)):
            for group in optimizer.param_groups:
                group["fused"] = None

    optimizer.register_step_pre_hook(check_gradients)


def check_optimizer(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    """Raise ValueError if a saved state does not fit this optimizer.

    torch loads another optimizer's state without complaint, and fails only at the next step.
    """
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if _TELLING_SETTINGS & (set(own) ^ set(group)):
            raise ValueError(f"its optimizer is not a {type(optimizer).__name__}")
        for parameter, index in zip(own["params"], group["params"], strict=True):
            for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                value = saved["state"].get(index, {}).get(key)
                if torch.is_tensor(value) and value.shape != parameter.shape:
                    raise ValueError(f"its optimizer's {key} has shape {tuple(value.shape)}")


def load_optimizer(optimizer: optim.Optimizer, state: dict[str, Any]) -> None:
    """Load a saved state, but keep this optimizer's choice of kernel, which suits its device."""
    groups = optimizer.param_groups
    pairs = zip(state["param_groups"], groups, strict=True)
    saved = [{**each, **{key: own[key] for key in _CHOICES if key in own}} for each, own in pairs]
    optimizer.load_state_dict({**state, "param_groups": saved})
    if type(optimizer).load_state_dict is optim.Optimizer.load_state_dict:
        for own, loaded in zip(groups, optimizer.param_groups, strict=True):
            own.update(loaded)
        optimizer.param_groups = groups  # A callback may hold on to these.
    for parameter, values in optimizer.state.items():  # Fused kernels assume one layout.
        for key, value in values.items():
            if torch.is_tensor(value) and parameter.is_contiguous():
                values[key] = value if value.is_sparse else value.contiguous()


@contextlib.contextmanager
def channels_last(models: list[nn.Module]) -> Iterator[None]:
    """Run stacks of convolutions and pooling in the layout that is faster on a CPU.

    A user's ``view`` would fail on that layout, so it stays within a Sequential of torch's layers.
    """
    stacks = {each for model in models for each in model.modules() if _is_image_stack(each)}
    with contextlib.ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack.register_forward_hook(_in_layout_of_input))
            for layer in stack:
                if type(layer) is nn.Conv2d:
                    hooks.enter_context(layer.register_forward_pre_hook(_with_channels_last))
        yield


def _is_image_stack(module: nn.Module) -> TypeGuard[nn.Sequential]:
    if type(module) is not nn.Sequential:
        return False
    return {nn.Conv2d, nn.MaxPool2d} <= set(map(type, module)) <= _ANY_LAYOUT and not any(
        "forward" in vars(each) or (each is not module and _has_hooks(each))
        for each in module.modules()
    )


def _has_hooks(layer: nn.Module) -> bool:
    kinds = ("ward_hooks", "ward_pre_hooks")  # Forward and backward. No public call lists them.
    return any(hooks for name, hooks in vars(layer).items() if name.endswith(kinds))


def _with_channels_last(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    if len(inputs) != 1 or inputs[0].ndim != 4:
        return None
    return inputs[0].to(memory_format=torch.channels_last)


def _in_layout_of_input(stack: nn.Module, inputs: tuple[torch.Tensor, ...], output: Any) -> Any:
    """Return the output as contiguous, unless the user's input had its channels last too."""
    if inputs and not inputs[0].is_contiguous():
        if inputs[0].ndim == 4 and inputs[0].is_contiguous(memory_format=torch.channels_last):
            return output
    return output.contiguous()


def noticing_changes(call: Callable[..., Any], **settings: bool) -> Callable[..., Any]:
    """Return a call of compiled code that is compiled anew if hooks are added or weights tied.

    A callback may do either, and by default torch would go on with the old code. ``settings``
    are further ones of the compiler.
    """
    from torch._dynamo import config  # Importing the compiler takes seconds.

    checked = {name: False for name in _SKIPPED_GUARDS if hasattr(config, name)}
    return config.patch(checked | settings)(call)


class MixedPrecision:
    """Runs a model in a narrow dtype, and gives its output as float32."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self._device = device.type
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.half
        self._active: list[torch.autocast] = []

    def around(self, forward: Callable[[], Any]) -> Callable[[], Any]:
        """Return a call of a model that runs in mixed precision."""

        def call() -> Any:  # torch cannot compile autocast as the decorator of a partial.
            with torch.autocast(self._device, self._dtype):
                return forward()

        return call

    def widened(self, output: Any) -> Any:
        """Return an output with its narrow tensors as float32."""
        narrow = self._dtype
        return nested.apply(lambda t: t.float() if getattr(t, "dtype", 0) == narrow else t, output)

    def hook_into(self, model: nn.Module) -> None:
        """Add hooks that do ``around`` and ``widened``, for an operator that calls the model."""
        model.register_forward_pre_hook(self._enter, prepend=True)
        model.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: object) -> None:
        self._active.append(torch.autocast(self._device, self._dtype))
        self._active[-1].__enter__()

    def _leave(self, module: nn.Module, args: object, output: Any) -> Any:
        self._active.pop().__exit__(None, None, None)
        return self.widened(output)


def on_huge_pages(optimizer: optim.Optimizer) -> None:
    """Ask Linux to move large tables with sparse gradients, and their state, to huge pages.

    This helps because a step reads rows that lie far apart.
    """
    tables = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    for table in (each for each in tables if each.grad.is_sparse and each.is_cpu):
        for each in filter(has_values, [table, *optimizer.state.get(table, {}).values()]):
            if each.nbytes > 32 * _HUGE_PAGE and each.is_contiguous() and sys.platform == "linux":
                start = each.data_ptr() + -each.data_ptr() % _HUGE_PAGE
                size = each.nbytes
                span = ctypes.c_void_p(start), ctypes.c_size_t(size - _HUGE_PAGE)
                ctypes.CDLL(None).madvise(*span, _MADV_COLLAPSE)  # Before 6.1 it is refused.
