"""Keeps torch's optimizers from importing its compiler, which takes as long as torch itself.

The optimizers import ``torch._dynamo`` only to exclude their methods from compilation. So until
something else imports it, those methods can run without their wrappers.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

NAME = "torch._dynamo"


def put_off() -> None:
    """Patch the optimizer classes. Call this only in a process that is dedicated to a worker."""
    import torch

    base = torch.optim.Optimizer
    kinds = [k for k in vars(torch.optim).values() if isinstance(k, type) and issubclass(k, base)]
    for kind in kinds:
        for name, method in list(vars(kind).items()):
            # If torch changes its wrappers, nothing matches, and startup is merely slower.
            wrapper = getattr(getattr(method, "__code__", None), "co_qualname", "")
            if wrapper == "_disable_dynamo.<locals>.inner":
                setattr(kind, name, _until_imported(method, method.__wrapped__))
            elif wrapper == "_use_grad_for_differentiable.<locals>._use_grad":
                setattr(kind, name, _until_imported(method, _in_grad_mode(method.__wrapped__)))


def _in_grad_mode(step: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    def run(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            return step(optimizer, *arguments, **keywords)

    return run


def _until_imported(original: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls ``plain`` until the compiler is imported, then ``original``."""

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return (original if NAME in sys.modules else plain)(*arguments, **keywords)

    return method
