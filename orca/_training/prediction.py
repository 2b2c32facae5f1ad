"""Prediction on a rank, with its callbacks."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch

from orca._columnar import nested, predictions
from orca._distributed.replica import TrainingReplica
from orca._feeds.feed import Feed
from orca._inputs import calling
from orca._model import randomness
from orca._protocol import Emit, Intake, RunPlan
from orca._serving.predictor import Predictor
from orca._training.hooks import Runner
from orca._transport.routes import Inbox


class Prediction:
    """One ``predict`` on one rank."""

    def __init__(self, replica: TrainingReplica, intake: Intake, plan: RunPlan, emit: Emit) -> None:
        self._replica = replica
        self._runner = Runner(replica, plan.callbacks, emit)
        self._before = self._runner._hook("before_pred_iter")
        self._after = self._runner._hook("after_pred_iter")
        watched = self._before or self._after or plan.profile
        self.predictor = Predictor(
            replica, intake.selection, intake.batch_size, self._step if watched else None
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround the batches with the hooks of a run."""
        replica, runner = self._replica, self._runner
        replica.share_buffers()
        replica.set_training(False)
        replica.timers._drain()
        seed = randomness.derive(replica.seed, randomness.EVALUATION, replica.rank)
        with randomness.seeded(seed), replica.timers.record("predict"):
            runner._fire("before_run")
            runner._fire("before_pred_epoch")
            yield
            runner._fire("after_pred_epoch")
            runner._fire("after_run")

    def _step(self, batch: Any) -> Any:
        runner = self._runner
        runner.batch = batch
        if self._before:
            self._before()
        with self._replica.timers.record("pred_fwd"):
            runner.output = self._replica.operator.predict_batch(runner.batch)
        if self._after:
            self._after()
        runner.batch_idx += 1
        return runner.output

    def serve(self, inbox: Inbox, finished: threading.Event) -> None:
        """Answer Spark's tasks until the driver says that their job is over."""
        while not finished.is_set():
            if (request := inbox.next_request(0.02)) is not None:
                column = self.predictor.predict(request.batch)
                request.reply(pa.RecordBatch.from_arrays([column], [predictions.KEY]))

    def shards_of(self, feed: Feed) -> list[dict[str, Any]]:
        """Return a shard for each of a creator's batches."""
        shards = []
        for batch, _, rows in feed.batches():
            features = calling.features_of(batch, self._replica.traits.signature)
            given = nested.apply(_to_numpy, features)
            shard = {"x": given[0] if len(given) == 1 else list(given)}
            if isinstance(batch, list | tuple) and len(batch) > 1 and batch[-1] is not features[-1]:
                shard["y"] = nested.apply(_to_numpy, batch[-1])
            shards.append({**shard, predictions.KEY: self.predictor.run(features, rows)})
        return shards


def _to_numpy(leaf: Any) -> Any:
    if not torch.is_tensor(leaf) or leaf.is_sparse:
        return leaf
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True).copy()
