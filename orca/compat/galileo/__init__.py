"""The PyTorch ``Trainer`` of JD's Galileo. Galileo's graph engine is not included.

The inputs get the run's keywords: ``inputs_fn`` as arguments, and ``BaseInputs`` in its ``config``.
There ``world_size`` counts processes, and ``services`` maps each registered server's name to bytes.
``batch_num`` is this process's share, rounded up, and also ends each epoch of training on an
iterable that has no length.

``checkpoint.pth`` also holds ``format_version``, which is 1, and its ``epoch`` counts finished
epochs. Only the master's machine needs the file. The last epoch is always saved, unless
``save_best_model`` is on.
"""

from orca.compat.galileo._parts import BaseHook, BaseInputs, Module
from orca.compat.galileo._trainer import Trainer

__all__ = ["BaseHook", "BaseInputs", "Module", "Trainer"]
