"""What belongs on a GPU gets there, what leaves a worker is on the CPU, and no step waits."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from orca._batches import mistakes
from orca._batches.device import Uploads
from orca._parallel.collective import Collective
from orca._runtime.placement import Placement
from orca._workers.backends.choice import backend_for
from orca._workers.backends.local.backend import LocalProcesses
from orca.errors import WorkerError
from orca.learn.metrics import AUC, Accuracy, F1Score
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping
from tests.learn import far
from tests.support import (
    assert_same_weights,
    classes,
    classifier,
    estimator,
    mlp,
    predictions,
    regression,
)

DATA = classes(100) | {"w": np.arange(100) % 3 + 1.0}
PARTS = {"model": classifier, "metrics": [Accuracy(), AUC(), F1Score()], "max_grad_norm": 1}


class Waits(Callback):
    def before_iter(self, runner):
        self.before = len(far.waits)

    def after_iter(self, runner):
        seen.extend(far.waits[self.before :])


seen = []


@pytest.mark.parametrize(("room", "accumulated"), [(0, 1), (1 << 20, 2)])
def test_a_device_gives_the_cpus_results_and_no_batch_waits_for_it(room, accumulated):
    def run(*callbacks):
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
        est = estimator(loss=loss, accumulate_steps=accumulated, fuse_optimizer=False, **PARTS)
        given = {"validation_data": DATA, "weight_col": "w"}
        history = est.fit(DATA, 2, 8, callbacks=[*callbacks, EarlyStopping()], **given)
        return est, history, predictions(est.predict(DATA))

    seen.clear()
    with far.as_the_gpu(room):
        there, history, scores = run(Waits())
    uploads = [each is threading.current_thread() for each in far.uploaders]
    here, wanted, wanted_scores = run()
    assert seen == [] and far.waits
    # Rows that fit go there once. Others are uploaded batch by batch, by another thread.
    assert uploads.count(False) == (0 if room else 2 * 2 * 13 * 3) and uploads.count(True) < 40
    assert history[-1] == pytest.approx(wanted[-1], abs=1e-6)
    assert_same_weights(there.get_model(), here.get_model())
    np.testing.assert_allclose(scores, wanted_scores, atol=1e-6)


def test_a_tensor_that_is_left_behind_fails_here_as_it_would_on_a_gpu():
    class Forgets(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(4))

    with far.as_the_gpu(0), pytest.raises(Exception, match="on the same device"):
        estimator(model=Forgets(4, 1)).fit(regression(8))


@pytest.mark.parametrize("wrong", [-1, 50])
def test_an_id_out_of_range_is_named_before_the_device_looks_it_up(wrong):
    ids = {"x": np.array([3, wrong, 49]), "y": np.ones(3, "float32")}
    with far.as_the_gpu(0), pytest.raises(WorkerError, match=f"holds the id {wrong}, but") as found:
        estimator(model=lambda config: nn.Embedding(50, 1)).fit(ids)
    assert "torch.embedding(" not in found.value.details


def test_the_check_of_ids_lets_vmap_and_empty_batches_pass():
    layer, ids = nn.Embedding(5, 2), torch.tensor([[0, 4], [1, 2]])
    mistakes.guard_embeddings(layer)
    assert torch.equal(torch.func.vmap(layer)(ids), layer.weight[ids])
    assert layer(ids[:0]).shape == (0, 2, 2)


def test_a_full_gpu_names_the_remedy():
    class TooLarge(nn.Linear):
        def forward(self, x):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    with pytest.raises(WorkerError, match="Lower batch_size"):
        estimator(model=lambda config: TooLarge(4, 1)).fit(regression(16))


def test_fewer_gpus_than_workers_all_get_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(LocalProcesses, "_start", lambda self, count: None)
    state = estimator(3, device="auto")._driver.state
    with pytest.warns(UserWarning, match="Going on with 2. Each step keeps the rows of all 3"):
        places = backend_for(state.recipe, state.settings).launch(None, print)
    assert [each.gpu for each in places] == [0, 1]


def test_an_optimizer_instances_state_moves_with_the_model():
    def trained():
        torch.manual_seed(0)
        est = estimator(
            model=(model := mlp()), optimizer=torch.optim.Adagrad(model.parameters(), fused=False)
        )
        est.fit(regression(20), 2, 8)
        return est

    with far.as_the_gpu(0):
        there = trained()
    assert_same_weights(there.get_model(), trained().get_model())


def test_a_custom_steps_statistics_reach_the_driver_on_the_cpu():
    class Reports(TrainingOperator):
        def train_batch(self, batch, batch_info):
            stats = super().train_batch(batch, batch_info)
            return stats | {"train_loss": stats["train_loss"].reshape(1), "means": batch[0].mean(0)}

    with far.as_the_gpu(0):
        (stats,) = estimator(training_operator_cls=Reports).fit(regression(20), 1, 8)
    assert stats["means"].is_cpu
    assert stats["train_loss"] == pytest.approx(
        estimator().fit(regression(20), 1, 8)[0]["train_loss"]
    )


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    name: str


class Graph:
    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        return Graph(self.edges.to(device))


def test_all_that_a_batch_holds_arrives():
    ones = torch.ones(2, 3)
    packed = nn.utils.rnn.pack_sequence([ones, ones[:1]])
    batch = {
        "packed": packed,
        "wide": ones[:1].expand(5, 3),
        "rest": [Graph(ones), Pair(ones, "a")],
    }
    with far.as_the_gpu(0):
        moved = Uploads(far.DEVICE)(batch)
    graph, pair = moved["rest"]
    arrived = moved["packed"].data, moved["wide"], graph.edges, pair.left
    assert [type(each) for each in arrived] == [far.Far] * 4 and pair.name == "a"
    assert moved["packed"].batch_sizes.is_cpu and moved["wide"].shape == (5, 3)


def test_a_sum_that_is_only_enqueued_counts_as_a_wait(monkeypatch):
    finished, works = set(), []

    def enqueue(tensor, async_op):
        (future := torch.futures.Future()).set_result([tensor])
        number = len(works)
        works.append(
            SimpleNamespace(is_completed=lambda: number in finished, get_future=lambda: future)
        )
        return works[-1]

    monkeypatch.setattr("torch.distributed.all_reduce", enqueue)
    collective, waits = Collective(Placement(hosts=("a", "b"))), []
    for _ in range(2):
        collective.start_sum(torch.ones(3), 0.5).wait()
    for number in range(3):
        waits.append(collective.waiting_on)
        finished.add(number)
    assert len(set(waits)) == 3 and waits[2] is None


@pytest.mark.parametrize(
    ("gpus", "device", "workers"), [(0, "auto", 1), (3, "auto", 3), (3, "cpu", 1)]
)
def test_auto_is_a_worker_for_each_gpu(monkeypatch, gpus, device, workers):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert estimator("auto", device=device).num_workers == workers


def test_the_default_warns_of_the_gpus_that_it_leaves_idle(monkeypatch, recwarn):
    def launch(**options):
        state = Estimator.from_torch(model=mlp, backend="local", **options)._driver.state
        backend_for(state.recipe, state.settings).launch(None, print)

    for name, value in {"device_count": 4, "is_available": True, "current_device": 0}.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda value=value: value)
    launch(workers_per_node=1), launch(device="cpu")
    assert not recwarn
    with pytest.warns(UserWarning, match="4 GPUs, and 3 of them stay idle"):
        launch()


def test_transform_says_when_it_leaves_the_gpus_behind(spark):
    est = estimator(device="cuda", precision="16")
    with pytest.warns(UserWarning, match=r'executors\' CPUs, in precision="16".*call predict'):
        est.transform(
            spark.range(1).selectExpr("array(1f, 2f, 3f, 4f) x"), "x", output_type="float"
        )
