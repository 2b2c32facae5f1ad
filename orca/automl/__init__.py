"""Hyperparameter search, with BigDL's names, on Optuna.

## Trials

Each trial is an ordinary fit. Its config and the search's seed give the same score in a plain
estimator with as many workers and threads. A pruned trial still counts by its best epoch. A lost
worker costs only its own trials, which run again. With Optuna's ``GridSampler`` or
``BruteForceSampler``, the search ends once each config has run.

With an ``MLflowCallback``, each trial is a nested run. Secrets in the config are hidden in
``get_trials``, in the log and in the search's file, while ``get_best_config`` has the real values.

## Keys that nothing reads

Dicts, lists and tuples may nest in a search space. A searched key that nothing reads is refused,
because its best value would mean nothing. To find out, the creators run before the first trial, if
need be with several values for the keys that they do read. So ``momentum`` may be read only when
``optimizer`` is ``"sgd"``.

A callback, an operator, a data creator or a model that keeps the config may read a key later. The
key then passes if their code spells it out, or if the first whole trial reads it. ``**config`` and
``dict(config)`` read every key.

## Resuming

``resume=True`` goes on with the newest search that has the same:

- rows to train and to validate on;
- columns, config, space, metric, epochs, batch size and ``workers_per_trial``, and the seed if you
  give one;
- model, optimizer, scheduler and loss, which are built again for each finished trial;
- score for the best trial's weights, which reveals a change in ``forward`` or in the metric. This
  is not checked if you have an operator or a callback of your own.

The sampler, the pruner, the callbacks, the limits, the secrets and the number of workers may
change. Searches may share a folder, also at the same time.

A data creator's rows cannot be compared. An unfinished search on them goes on if its best trial
still gets its score, and a finished one runs again. The same holds for a search that orca 0.2
wrote, except that a finished one which held out a share of its rows is kept.
"""

from typing import TYPE_CHECKING

from orca._runtime import lazy
from orca.automl import hp

if TYPE_CHECKING:
    from orca.automl.auto_estimator import AutoEstimator

__all__ = ["AutoEstimator", "hp"]
__getattr__, __dir__ = lazy.exports(__name__, {"AutoEstimator": ".auto_estimator"})
