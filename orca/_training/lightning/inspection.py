"""Inspects a LightningModule's code: which hooks it overrides, and what they read and write."""

import dis
import importlib
import inspect
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from orca._serving.freezing import names_used

_LIBRARIES = ("torch.", "torchmetrics.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
# The stages of setup after "fit", with their names in Lightning's TrainerFn.
_STAGES = {"validate": "VALIDATING", "test": "TESTING", "predict": "PREDICTING"}
_AS_DATA = "Pass what it returns to fit, evaluate or predict, as lambda config, batch_size: ..."
_OF_MODES = "orca sets the modes itself. Change them in on_validation_start."
# The hooks that would not run, each with what to do.
_NOT_RUN = {
    "optimizer_step": "For a warm-up use a scheduler with the interval 'step'.",
    "optimizer_zero_grad": "orca clears the gradients itself.",
    "backward": "Use on_before_backward and on_after_backward.",
    "configure_gradient_clipping": "Pass max_grad_norm, or clip in on_before_optimizer_step.",
    "clip_gradients": "Pass max_grad_norm.",
    "configure_callbacks": "Pass orca's callbacks to fit.",
    "configure_sharded_model": "Each worker holds the whole model. Use configure_model.",
    "prepare_data": "Run it yourself before fit, or move it into setup.",
    "teardown": "Move it into on_fit_end.",
    "on_before_batch_transfer": "Use on_after_batch_transfer, or preprocess.",
    "transfer_batch_to_device": "Give the batch's class a method to(device).",
    **{f"{each}_dataloader": _AS_DATA for each in ("train", "val", "test", "predict")},
    **{f"on_{s}_model_{m}": _OF_MODES for s in ("validation", "test") for m in ("eval", "train")},
    "on_predict_model_eval": "Change the modes in on_predict_start.",
    "on_validation_model_zero_grad": "orca clears the gradients itself.",
    # Lightning 2 has dropped these.
    **{
        f"{old}_epoch_end": f"Use on_{new}_epoch_end."
        for old, new in (("training", "train"), ("validation", "validation"), ("test", "test"))
    },
    **{
        f"{old}_step_end": f"Move it into {old}_step." for old in ("training", "validation", "test")
    },
}


def base_of(kind: type) -> type | None:
    """Return the LightningModule that a class comes from, of either of Lightning's packages."""
    bases = (each for each in reversed(kind.__mro__) if each.__name__ == "LightningModule")
    return next((each for each in bases if "lightning" in each.__module__), None)


def library_of(module: nn.Module, path: str) -> ModuleType:
    """Import a path, such as "core.optimizer", from the Lightning that a module comes from."""
    base = base_of(type(module))
    assert base is not None
    package = base.__module__.removesuffix(".core.module")
    return importlib.import_module(f"{package}.{path}")


def overrides(module: Any, name: str) -> bool:
    """Whether a module, or its class, has its own version of a hook."""
    kind = module if isinstance(module, type) else type(module)
    own = getattr(module, name, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(
        base_of(kind), name, None
    )


def check(module: Any) -> None:
    """Raise for a module, or a class, that orca would not train as Lightning does."""
    kind = module if isinstance(module, type) else type(module)
    if base_of(kind) is None:
        raise TypeError(
            f"from_lightning takes a LightningModule, or a function that gives one, and got a "
            f"{kind.__name__}. For other modules use from_torch."
        )
    if module.automatic_optimization is False:
        raise ValueError(
            f"{kind.__name__} has automatic_optimization = False, and orca does not run manual "
            "optimization. Use from_torch with a TrainingOperator that overrides train_batch."
        )
    if found := [name for name in _NOT_RUN if overrides(module, name)]:
        lines = "".join(f"\n  {name}: {_NOT_RUN[name]}" for name in found)
        raise ValueError(f"{kind.__name__} has hooks that orca would not run. Remove them:{lines}")
    for name in {"optimizer_idx", "dataloader_iter"} & set(
        inspect.signature(module.training_step).parameters
    ):
        raise ValueError(f"training_step takes {name}, and orca gives it (batch, batch_idx).")


def _own_members(module: nn.Module) -> list[tuple[str, FunctionType]]:
    """Return the methods and properties of a module and its layers, except those of libraries."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    own = (each for each in kinds if not each.__module__.startswith(_LIBRARIES))
    members = ((n, getattr(m, "fget", m)) for kind in own for n, m in vars(kind).items())
    unwrapped = ((name, inspect.unwrap(each)) for name, each in members if callable(each))
    return [(name, each) for name, each in unwrapped if inspect.isfunction(each)]


def names_reached(module: nn.Module, hook: str) -> set[str]:
    """Return every name that a hook uses, itself or through the methods that it names."""
    members = _own_members(module)
    names = {hook}
    while new := {each for n, f in members if n in names for each in names_used(f)} - names:
        names |= new
    return names


def stages_named(module: nn.Module) -> set[str]:
    """Return the stages, besides "fit", that a module's ``setup`` has code for."""
    words = names_reached(module, "setup")
    for name, function in _own_members(module):
        if name == "setup":  # Such as: stage in ("validate", "test")
            for constant in function.__code__.co_consts:
                if isinstance(constant, tuple | frozenset):
                    words.update(constant)
    return {stage for stage, member in _STAGES.items() if {stage, member} & words}


def attributes_read(code: CodeType) -> set[str]:
    """Return the names of the attributes that some code reads, of any object."""
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_ATTR"}


def only_added_to(module: nn.Module, hooks: list[str]) -> set[str]:
    """Return the attributes that some hooks set, and only ever with ``+=``."""
    reached = set().union(*(names_reached(module, hook) for hook in hooks))
    added: set[str] = set()
    assigned: set[str] = set()
    for name, function in _own_members(module):
        if name not in reached:
            continue
        operation = ""
        for step in dis.get_instructions(function):
            if step.opname == "STORE_ATTR" and operation == "+=":
                added.add(step.argval)
            elif step.opname == "STORE_ATTR":
                assigned.add(step.argval)
            if step.opname not in ("SWAP", "EXTENDED_ARG"):
                operation = step.argrepr
    return added - assigned


def _is_subscript(step: dis.Instruction) -> bool:
    """Whether an instruction is ``a[b]``, which has no opcode of its own in Python 3.14."""
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def items_expected(kind: type, method: str, place: int = 1, depth: int = 3) -> int | None:
    """Return how many names a step unpacks its batch into, judging by its bytecode.

    The result is 0 if the step indexes the batch or unpacks it with a star, and None if it does
    neither.
    """
    if (code := getattr(inspect.unwrap(getattr(kind, method)), "__code__", None)) is None:
        return None
    batch = code.co_varnames[place : place + 1]
    called = None
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        named = first.argval[-1:] if isinstance(first.argval, tuple) else (first.argval,)
        if named == batch and first.opname.startswith("STORE_") and "LOAD" not in first.opname:
            break
        if named == batch and ("LOAD_FAST" in first.opname or first.opname == "LOAD_DEREF"):
            indexes = type(second.argval) is int and _is_subscript(third)
            if second.opname == "UNPACK_SEQUENCE":
                return int(second.argval)
            if indexes or second.opname == "UNPACK_EX":
                return 0
            if called and depth:  # It hands the batch on, as to a shared step.
                static = isinstance(inspect.getattr_static(kind, called), staticmethod)
                if (found := items_expected(kind, called, int(not static), depth - 1)) is not None:
                    return found
        attribute = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval != "forward"
        is_method = attribute and inspect.isfunction(getattr(kind, first.argval, None))
        called = first.argval if is_method else None
    return None
