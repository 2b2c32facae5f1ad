"""Calls a LightningModule's methods, and explains errors that come from having no real Trainer."""

import traceback
from typing import Any

from torch import nn

from orca._training.lightning import inspection

NO_LOGGER = (
    "There is no logger under orca, as under Trainer(logger=False). Give numbers to self.log, and "
    "pass a TensorBoardCallback or an MLflowCallback to fit. Put any other use of it under "
    '"if self.logger:".'
)
# The attributes of the trainer that are None, each with what to do.
_ABSENT = {
    "logger": NO_LOGGER,
    "datamodule": "There is no data module under orca. Give the module what it needs of it.",
}


def call(module: Any, name: str, *arguments: Any) -> Any:
    """Call one of a module's methods, and return its result."""
    try:
        return getattr(module, name)(*arguments)
    except AttributeError as error:
        if not str(error).startswith("'NoneType'"):
            raise
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for absent in _ABSENT.keys() & inspection.attributes_read(frame.f_code):
                raise AttributeError(
                    f"{frame.f_code.co_name} uses the {absent}, and failed: {error}. "
                    f"{_ABSENT[absent]}"
                ) from error
        raise


def set_up_again(module: nn.Module, stage: str) -> None:
    """Call ``setup`` on a module that is built already. Its layers and weights stay."""
    held = []
    for layer in module.modules():
        parts: dict[str, object] = dict(layer.named_children())
        parts |= layer.named_parameters(recurse=False)
        parts |= layer.named_buffers(recurse=False)
        held.append((layer, parts))
    weights = set(module.state_dict())
    call(module, "setup", stage)
    for layer, parts in held:
        for name, part in parts.items():
            setattr(layer, name, part)
    added = sorted(module.state_dict().keys() - weights)
    if added:
        raise ValueError(
            f'setup("{stage}") adds the weight {added[0]}, which setup("fit") does not, so no '
            "checkpoint could hold it. Make it for every stage."
        )
