"""XShards: data as a collection of Python objects, in Spark or on the driver.

The rules below say how an estimator turns any of its data into tensors.

## Sources

Every source gives the values that were written. Spark's Parquet files are read as Spark reads them,
with their zone. The rows of a filtered pyarrow Dataset go through the driver, and so do those of
any Dataset or ``DeltaTable`` in ``predict`` without ``output_dir``. A pyarrow or Ray Dataset over
the folder of a Delta, Iceberg or Hudi table is refused, as it would hold deleted rows.

A ``DeltaTable``'s deletion vectors, renamed columns and partition values are applied. Column
mapping by id and unknown reader features need Spark's DataFrame instead. The table's
``storage_options`` are sent to the workers, and never stored or logged. For a remote table, the
workers need ``deltalake`` and any credentials that come from the environment. ``data_versions``
lists neither validation data nor a table that came as a Spark DataFrame.

A worker keeps its rows in memory up to 60% of ``worker_memory``, and validation data gets a quarter
of it. Beyond that all rows go to a nameless file in ``TMPDIR``, and ``/dev/shm`` does not matter.
Each epoch then takes the file's blocks in a new order and shuffles 512 of them together, so data
that is sorted by its label still trains well.

## Features

- Names resolve as in Spark, with backticks too, but a column that has exactly the given name wins.
  A pandas column that is named by a number goes by its text.
- Later calls are matched with the last ``fit`` by name. So are the values of a
  ``VectorAssembler``'s vector, and the columns of a frame in ``{"x": frame}``. A new column may
  take the place of an old one, but may not move a known one.
- Later calls keep the dtypes of that ``fit``. Data with other columns, shapes or values is
  converted afresh for that call. Only ``fit`` and ``load`` replace the schema.
- A cast that you did not ask for never changes an integer's value or makes a number infinite. It is
  a ``DataError`` instead.
- A single scalar column has the shape ``(rows, 1)`` for a model that begins with
  ``nn.Linear(1, ...)`` or ``nn.LazyLinear``.
- A sparse pandas column gives its values, a period its start, and an interval its text. Sparse
  vectors stay sparse until a batch is cut.
- In ``{"x", "y"}`` shards an array is one argument, and a list or tuple several. A dict is keywords
  if its keys name ``forward``'s parameters, and else one argument. Dtypes are kept, but float64
  follows the model.

## What preprocess gets

- Columns keep their dtypes, but decimals come as float64. In later calls a column of numbers comes
  in the dtype that it had in training, or with a warning if its values do not fit that.
- With ``handle_invalid="keep"``, an integer column that has a null comes as an array of objects in
  every batch, so that no id is rounded. Later calls do the same if ``fit`` saw a null.
- Timestamps come in the zone that ``fit`` saw: the session's for a DataFrame, and UTC for Parquet
  files that Spark wrote. Those without a zone are passed as they are, and a column of several zones
  comes in UTC.
- The processes of ``preprocess_workers`` are forks, made anew for each pass. A thread pool that the
  function has already started does not run in them. For each batch, orca seeds the global random
  generators and those that the function holds.

## Labels

- A label may not be a feature, unless the model reconstructs its input, as an autoencoder does. To
  show a model its label for another reason, copy it under another name.
- For torch's losses, labels are int64 where the loss wants classes, and floats otherwise. For other
  losses, integers are int64 and floats follow the model. Labels that a 16-bit model would round are
  float32. ``fit`` refuses labels that float32 rounds by over a hundredth of their spread. Metrics
  see float64 labels unrounded.
- For a tuple of outputs the call is ``loss(*outputs, *targets)``, except that ``GaussianNLLLoss``
  and ``CTCLoss`` get their arguments in their own order. Without labels it is
  ``loss(output, None)``.
- If the model returns a mapping, torch's losses and the metrics get its ``logits``, and other
  losses get all of it. With ``loss=None`` the model returns a scalar, or a mapping with ``loss``.

## Data creators

- A creator returns a DataLoader, a Dataset or any iterable of batches. A batch is
  ``(*features, target)``, ``([features], target)`` or ``(dict, target)``. A bare tensor or mapping
  has no label, and a ``PackedSequence`` is one input.
- A creator ``f(config)`` finds the call's ``batch_size`` in its config, and its DataLoader must use
  it. A second parameter with a default gets the batch size only if it is named like that.
- A map-style dataset is split without padding, and keeps its loader's sampler, collate function and
  processes. Creators run under one seed on all ranks, so a ``random_split`` in them agrees.
- Other iterables may differ in length between ranks. Their rows are counted along the target's
  first axis. A creator that returns a generator is called again for each epoch.
- ``predict`` returns a shard for each batch, in the loader's unshuffled order. It passes a batch's
  last item only if ``forward`` requires it, as that may be the label. ``([inputs], None)`` says
  that there is no label.

For training on shards, the ``config`` keys ``shuffle``, ``drop_last``, ``collate_fn``, ``sampler``,
``batch_sampler``, ``num_workers`` and ``pin_memory`` act as in a DataLoader, on each worker's own
rows. All but the first two take a slower, row-by-row path.
"""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._batches.feeds.latest import Latest
    from orca.data._cache import WorkerCache
    from orca.data._spark import SharedValue, SparkXShards
    from orca.data._xshards import XShards

__all__ = ["Latest", "SharedValue", "SparkXShards", "WorkerCache", "XShards"]
_HOMES = {
    "Latest": "orca._batches.feeds.latest",
    "SharedValue": "._spark",
    "SparkXShards": "._spark",
    "WorkerCache": "._cache",
    "XShards": "._xshards",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
