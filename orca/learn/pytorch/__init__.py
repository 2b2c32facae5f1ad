"""The PyTorch estimator, and what users extend.

The sections below give the details that several arguments and methods of the estimator share.
``orca.data`` says how columns become tensors.

## Tasks and held-out rows

A classifier's creators find the classes in ``config["classes"]``, and its losses and metrics get
their indices. A new label in a later call is a ``DataError``. Scores are logits, unless the model
ends in a sigmoid or a softmax, or the loss compares them with the labels directly, as
``nn.BCELoss`` does. ``transform(output_col="x")`` adds ``x``, ``x_probability`` and
``x_predicted_label``.

A task's default optimizer has a weight decay of 0.05. Its rate rises over the first 5% of each
``fit``, and then falls evenly towards 0. For data of unknown length it stays level after 100 steps,
unless you give ``max_steps``. A ``scheduler_creator`` replaces this schedule, and ``config["lr"]``
replaces the rate for pretrained weights too. Any network with at least eight trained normalisation
layers counts as pretrained.

A share is held out by a hash of each row's raw features and labels, in which float32 rounding does
not count. Times count only if they tell rows apart, and then by the clock of their zone. Equal rows
stay on one side, and orca warns if that moves the share far. But where equal features often have
several labels, as with clicks on a few advertisements, each row is drawn by itself.
Without a ``seed``, the hash's seed is drawn once and kept in checkpoints. ``fit`` refuses to
hold out rows that an earlier one trained on. It judges that from a sample, so it can miss a small
table inside a very large one.

## Steps

- All ranks evaluate and predict with rank 0's buffers. An embedding with ``max_norm`` can train
  only on one worker.
- A last batch of one row takes a second row from the batch before it, as BatchNorm refuses one.
- Each epoch puts the model in training mode. A frozen normalisation layer in evaluation mode stays
  so, unless the whole model is in evaluation mode, as after ``from_pretrained``.
- ``max_grad_norm`` clips the gradients of all optimizers by their joint norm.
- ``group_by_length`` sorts shuffled rows within runs of 8 to 50 batches, whose order is shuffled
  too. Evaluation and prediction sort as well, and each prediction stays with its row.
- On a CPU, an ``nn.Sequential`` of torch's own layers with convolutions and max-pooling trains in
  the channels-last layout. Its weights and its output keep the usual one.
- Rows that take at most an eighth of a GPU's free memory stay on it, and other batches are uploaded
  ahead of the step. ``precision="16"`` waits for the GPU in each step, unless you made the
  optimizer with ``fused=True``. Outputs are float32 under mixed precision, and checkpoints hold CPU
  tensors.

## Losses

Several workers and ``accumulate_steps`` give the exact gradient of one large batch for each loss of
``torch.nn``, also if it is summed, class-weighted or has an ``ignore_index``. The loss may be an
instance, a class, its function from ``torch.nn.functional``, or a ``functools.partial`` of those.

Any other loss is tried on the first batch, in a fork of the worker. That shows which shape its
labels need, and whether it divides by the rows, by the labels other than -100, -1 or 0, or by
nothing. A model's own cross-entropy over tokens is recognised too. A loss that draws random numbers
or needs a GPU is taken as a mean over rows.

- ``weight_col`` gives the weighted mean of the rows' losses. It needs one of torch's losses, or a
  loss that returns a value for each row. ``evaluate`` does not inherit it from ``fit``.
- With a dict of losses, ``label_cols`` defaults to its keys, and shards and data creators give the
  labels as a dict. Under ``accumulate_steps``, heads whose denominators differ fall back on a mean
  within each batch, with a warning.
- A loss may return a dict. Its ``"loss"`` is trained, and an entry such as ``"kl"`` is reported as
  ``train_kl`` and ``val_kl``.
- A loss's own parameters train once they are in the optimizer. Give the model, the loss and an
  optimizer over both as instances, or call ``self.optimizer.add_param_group`` in an operator's
  ``setup``.

## Schedules

``ReduceLROnPlateau`` steps on ``val_loss``. With ``scheduler_step_freq="epoch"``, ``total_steps``
is the number of epochs. For data of unknown length it needs ``max_steps``. ``resume=True``
continues such a schedule from the same share of the run, and so stretches it if you ask for more
epochs.

After ``load``, an estimator with another learning rate or scheduler starts its own schedule. One
with another weight decay or momentum takes that value, and goes on with the saved schedule. A file
of orca 0.2 or of another trainer does not record its settings, so a rate that a callback changed
may give way to the estimator's.

## Recovery

A snapshot is taken every 60 seconds, or after 100 times as long as the last one took if that is
more. It also holds what training has changed outside the state dicts, such as ``requires_grad`` and
the layers' plain attributes. Frozen weights go to the driver only once, but every checkpoint file
has them. Creators draw the same random numbers at each rebuild if they use the global generators of
torch, NumPy or Python.

- Slow Python code does not count towards ``timeout``, but one C call that holds the GIL does. So do
  workers that all wait for each other.
- An epoch cannot be entered halfway with an iterable, a DataLoader with processes or its own batch
  sampler, or a custom ``train_epoch``. After a lost worker it goes back to the last epoch's end,
  and stays exact. After a killed driver it may start from weights saved within the epoch.
- ``resume=True`` with a greater ``epochs`` or ``max_steps`` gives what a longer run would have
  given. It goes on from the weights before ``EarlyStopping`` restored the best.
- The same job also has the same earlier training. The number of workers and the order of the rows
  may change, and so may the batch size and the precision while a run is unfinished. A run on a data
  creator, or from orca 0.2, is resumed while it has epochs left, and otherwise trained anew.
- After a killed driver, its processes, shared memory and spilled rows go within seconds. The next
  job removes staged rows and half-written files: at once on the same machine, and after a day on
  another.
- ``load`` replaces the estimator's classes and encoder with the file's. Bare weights suit only the
  encoder that they were trained with, so orca warns if yours is not fitted.

## Predictions

A dict shard gains the key ``"prediction"``, and a pandas shard that column, which replaces one of
that name with a warning. A DataFrame gives dicts of arrays by column name. A tuple of outputs is a
struct with the fields ``_1`` and ``_2``, or a list in shards. ``loss`` and parts without one entry
a row are left out. To find those, orca calls a model with several outputs once more, on a few rows.

If Spark loses a cached partition, or a task loses its worker, the task computes it again from the
weights of that call, and runs the callbacks' hooks up to ``after_pred_iter``.

With ``output_dir``, the files' names keep the rows' order, and a call that fails removes what it
wrote. A pandas index becomes a column only if it has a name, and a large one is kept in the
subfolder ``_index``. Categories and periods are written as their values.

``transform`` uses a GPU only where Spark has assigned one to its task. It needs ``output_type`` for
a stream if there was no ``fit``, or if the operator has its own ``forward_batch`` or
``predict_batch``. An encoder looks at a few rows even with ``output_type``.
"""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._driver.estimator import Estimator, PyTorchRayEstimator
    from orca.learn.pytorch._meters import NUM_SAMPLES, AverageMeter, AverageMeterCollection
    from orca.learn.pytorch._operator import TrainingOperator

__all__ = [
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "Estimator",
    "PyTorchRayEstimator",
    "TrainingOperator",
]
_HOMES = {
    "NUM_SAMPLES": "._meters",
    "AverageMeter": "._meters",
    "AverageMeterCollection": "._meters",
    "Estimator": "orca._driver.estimator",
    "PyTorchRayEstimator": "orca._driver.estimator",
    "TrainingOperator": "._operator",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
