"""Prediction on a rank, with its callbacks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from orca._arrow import nested, predictions
from orca._arrow.selection import Selection
from orca._batches import calling
from orca._batches.feeds.feed import Feed
from orca._model.replica import Replica
from orca._runtime import randomness
from orca._serving.predictor import Predictor
from orca._training.hooks import Hooks
from orca._training.protocol import Emit, RunPlan


class Prediction:
    """Runs one ``predict`` call on one rank."""

    def __init__(
        self, replica: Replica, selection: Selection, size: int, plan: RunPlan, emit: Emit
    ) -> None:
        self._replica = replica
        self._hooks = Hooks(replica, plan.callbacks, emit)
        self._before = self._hooks.each_batch("before_pred_iter")
        self._after = self._hooks.each_batch("after_pred_iter")
        watched = self._before or self._after or plan.profile
        step = self._step if watched else None
        processes = replica.settings.preprocess_workers
        self._predictor = Predictor(replica, selection, size, step, processes)

    def begin(self) -> Predictor:
        """Call the hooks that come before the batches, and return the predictor."""
        self._hooks.fire("before_run")
        self._hooks.fire("before_pred_epoch")
        return self._predictor

    @contextlib.contextmanager
    def running(self) -> Iterator[Predictor]:
        """Yield the predictor in evaluation mode, between the hooks that begin and end a run."""
        replica = self._replica
        hooks = self._hooks
        replica.share_buffers()
        replica.set_training(False)
        replica.timers.drain()
        seed = randomness.derive(replica.seed, randomness.EVALUATION, replica.rank)
        with randomness.seeded(seed), replica.timers.record("predict"):
            yield self.begin()
            replica.finish_forwards()
            hooks.fire("after_pred_epoch")
            hooks.fire("after_run")

    def _step(self, batch: Any) -> Any:
        runner = self._hooks.runner
        runner.batch = batch
        if self._before:
            self._before()
        with self._replica.timers.record("pred_fwd"):
            runner.output = self._replica.operator.predict_batch(runner.batch)
        if self._after:
            self._after()
        runner.batch_idx += 1
        return runner.output

    def shards_of(self, feed: Feed) -> list[dict[str, Any]]:
        """Predict a data creator's batches, and return one shard for each, with its inputs."""
        shards = []
        seen = self._replica.schema.features
        trained_with = len(seen.tree) if seen and isinstance(seen.tree, tuple) else None
        self._replica.follow(None)
        for batch, _, rows in feed.batches():
            features = calling.features_of(batch, self._replica.traits.signature, trained_with)
            given = nested.apply(_to_numpy, features)
            shard = {"x": given[0] if len(given) == 1 else list(given)}
            labelled = nested.is_sequence(batch) and len(batch) > 1 and batch[-1] is not None
            if labelled and batch[-1] is not features[-1]:
                shard["y"] = nested.apply(_to_numpy, batch[-1])
            shards.append({**shard, predictions.KEY: self._predictor.run(features, rows)})
        return shards


def _to_numpy(leaf: Any) -> Any:
    if not torch.is_tensor(leaf) or leaf.is_sparse:
        return leaf
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True).copy()
