"""RaySGD's ``TorchTrainer`` (Ray 0.8.4 to 1.x) and ``PyTorchTrainer`` (Ray 0.8.2).

They differ from Ray's in these ways:

- A remainder of the total batch size is dropped, with a warning. A Dataset is batched by that
  total, or else by ``config["batch_size"]``, or else by 16.
- ``data_creator`` runs when data is first needed, after the operator's ``setup``.
- ``max_retries`` restores the same number of workers, and never fewer.
- With one worker, the model is not inside DDP.
- Only the default step scales the loss under ``use_fp16``.
- ``ReduceLROnPlateau`` needs ``scheduler_step_freq="manual"`` and ``update_scheduler(metric)``.
- In ``PyTorchTrainer``, ``batch_processed`` counts all workers' rows, ``mean_accuracy`` is NaN
  unless the model gives class scores, and nested results are rank 0's. Several models need a
  ``validation_function``.
"""

from orca.compat.raysgd._functions import train, validate
from orca.compat.raysgd._operator import BATCH_SIZE, LinearDataset, TrainingOperator
from orca.compat.raysgd._trainers import PyTorchTrainer, TorchTrainer
from orca.learn.pytorch import NUM_SAMPLES, AverageMeter, AverageMeterCollection

__all__ = [
    "BATCH_SIZE",
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "LinearDataset",
    "PyTorchTrainer",
    "TorchTrainer",
    "TrainingOperator",
    "train",
    "validate",
]
