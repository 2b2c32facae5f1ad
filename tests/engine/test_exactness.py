"""W workers compute what one process would."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from orca.errors import WorkerError
from orca.learn.pytorch import AverageMeterCollection, TrainingOperator
from tests.support import (
    adam,
    assert_replicas_equal,
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    mse,
    noisy_mlp,
    on_workers,
    regression,
    train_plainly,
)

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
LOSSES = {
    "mean": nn.CrossEntropyLoss(),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "class weights": nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1),
    "ignore_index": nn.CrossEntropyLoss(ignore_index=1),
}


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        x, y = batch
        self.optimizer.zero_grad()
        loss = self.criterion(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return {"train_loss": loss.item(), "num_samples": len(y)}


def test_minibatches_equal_plain_pytorch(workers):
    data, est = regression(70), estimator(workers)
    expected, losses = train_plainly(est.get_model(), in_batches(data, 16) * 2)
    history = est.fit(data, epochs=2, batch_size=16 // workers, shuffle=False)
    assert_same_weights(est.get_model(), expected)
    assert history[0] == {
        "epoch": 1,
        "num_samples": 70,
        "batch_count": 5,
        "train_loss": pytest.approx(np.average(losses[:5], weights=[16, 16, 16, 16, 6]), 1e-5),
        "last_train_loss": pytest.approx(losses[4], 1e-5),
        "lr": 0.05,
    }
    assert {type(value) for value in history[1].values()} == {int, float}


@pytest.mark.parametrize("operator", [TrainingOperator, OwnStep])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_combined_by_its_own_denominator(workers, name, operator):
    data, loss = classes(37), LOSSES[name]
    est = estimator(workers, model=classifier, loss=loss, training_operator_cls=operator)
    expected, losses = train_plainly(est.get_model(), in_batches(data, 37) * 3, loss)
    history = est.fit(data, epochs=3, batch_size=64)
    assert_same_weights(est.get_model(), expected)
    by_row = 37 if name == "sum" else 1
    assert [each["train_loss"] * by_row for each in history] == pytest.approx(losses, 1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_accumulation_and_clipping_equal_one_large_batch(workers, name):
    data, loss = classes(59), LOSSES[name]
    est = estimator(workers, model=classifier, loss=loss, accumulate_steps=3, max_grad_norm=0.4)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 24) * 2, loss, clip=0.4)
    est.fit(data, epochs=2, batch_size=8 // workers, shuffle=False)
    assert_same_weights(est.get_model(), expected)
    assert est.get_state_dict()["global_step"] == 6


def test_a_rank_whose_labels_are_all_ignored_adds_nothing(workers):
    data, loss = classes(20), nn.CrossEntropyLoss()
    data["y"][1::2] = -100
    est = estimator(workers, model=classifier, loss=loss)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 20), loss)
    est.fit(data, batch_size=20)
    assert_same_weights(est.get_model(), expected)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda output, target: (output - target) ** 2])
def test_row_weights_equal_a_weighted_mean(workers, loss, accumulate):
    def weighted(output, target, weights):
        return (weights * (output.squeeze(1) - target) ** 2).sum() / weights.sum()

    data = {**regression(45), "w": np.arange(45, dtype=np.float32) % 7}
    est = estimator(workers, loss=loss, accumulate_steps=accumulate)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 16), weighted)
    est.fit(data, batch_size=16 // workers // accumulate, weight_col="w", shuffle=False)
    assert_same_weights(est.get_model(), expected)
    x, y, w = map(torch.as_tensor, data.values())
    result = est.evaluate(data, batch_size=7, weight_col="w")
    assert result["val_loss"] == pytest.approx(weighted(expected(x), y, w).item(), 1e-5)


def test_row_weights_refuse_a_loss_that_is_already_a_mean():
    data = {**regression(8), "w": np.ones(8)}
    with pytest.raises(WorkerError, match="one value a row"):
        estimator(loss=lambda output, target: functional.mse_loss(output, target)).fit(
            data, weight_col="w"
        )


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
def test_fewer_rows_than_workers(rows):
    data, est = regression(rows), estimator(3)
    expected, _ = train_plainly(est.get_model(), in_batches(data, rows) * 2)
    assert [each["num_samples"] for each in est.fit(data, epochs=2)] == [rows, rows]
    assert_same_weights(est.get_model(), expected)
    assert_replicas_equal(est)
    assert est.evaluate(data)["num_samples"] == rows


class OwnEpoch(OwnStep):
    def train_epoch(self, iterator, info):
        meters = AverageMeterCollection()
        for batch in iterator:
            stats = self.train_batch(batch, {})
            meters.update(stats, stats["num_samples"])
        return meters.summary()


@pytest.mark.parametrize("operator", [TrainingOperator, OwnStep, OwnEpoch])
@pytest.mark.parametrize("counts", [(5, 2), (0, 5), (5, 2, 0)])
def test_iterables_of_unequal_length(counts, operator):
    def batches(rank):
        size = 3 + rank
        return in_batches(regression(size * counts[rank], rank), size)

    def creator(config):
        for x, y in batches(torch.distributed.get_rank()):
            yield torch.as_tensor(x), torch.as_tensor(y)

    by_rank = [batches(rank) for rank in range(len(counts))]
    steps = [[each[step] for each in by_rank if step < len(each)] for step in range(5)]
    unions = [tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps]
    sizes = [len(x) for x, _ in unions]
    est = estimator(len(counts), optimizer=adam, training_operator_cls=operator)
    expected, losses = train_plainly(est.get_model(), unions * 2, optimizer=adam)
    history = est.fit(creator, epochs=2)
    assert_same_weights(est.get_model(), expected)
    assert_replicas_equal(est)
    assert history[1]["num_samples"] == sum(sizes)
    assert history[1]["train_loss"] == pytest.approx(np.average(losses[5:], weights=sizes), 1e-5)


def test_a_borrowed_batch_leaves_no_trace_in_the_buffers():
    def creator(config):
        count = 2 if torch.distributed.get_rank() == 0 else 6
        return [(torch.randn(4, 4), torch.randn(4)) for _ in range(count)]

    est = estimator(2, model=noisy_mlp)
    est.fit(creator)
    assert est.get_model()[1].num_batches_tracked == 2
    assert_replicas_equal(est)


@pytest.mark.parametrize("rows", [9, 17, 33])
def test_batchnorm_never_gets_a_single_row(workers, rows):
    history = estimator(workers, model=noisy_mlp).fit(regression(rows), batch_size=8)
    assert history[0]["num_samples"] == rows


def test_a_map_style_dataset_is_split_without_padding(workers):
    data = regression(45)
    dataset = TensorDataset(*map(torch.as_tensor, data.values()))
    est = estimator(workers)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 12), mse)
    history = est.fit(lambda config, size: DataLoader(dataset, size), batch_size=12 // workers)
    assert history[0]["num_samples"] == 45
    assert_same_weights(est.get_model(), expected)


def test_a_seed_fixes_the_result_and_two_fits_equal_one(workers):
    def trained(seed, *epochs):
        est = estimator(workers, model=noisy_mlp, optimizer=adam, seed=seed)
        for count in epochs:
            history = est.fit(regression(50), epochs=count, batch_size=8)
            est.shutdown()
        assert history[-1]["epoch"] == 3
        return est.get_model()

    assert_same_weights(trained(0, 3), trained(0, 1, 2), tolerance=0)
    assert not torch.equal(trained(0, 3)[0].weight, trained(1, 3)[0].weight)


def test_without_a_seed_training_starts_from_what_get_model_showed(workers):
    data, est = regression(10), estimator(workers, seed=None)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 10))
    est.fit(data)
    assert_same_weights(est.get_model(), expected)


def test_ranks_draw_different_random_numbers():
    class Draws(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.drawn = (torch.rand(()).item(), np.random.rand())
            return super().train_batch(batch, batch_info)

    est = estimator(2, training_operator_cls=Draws)
    est.fit(regression(8))
    first, second = on_workers(est, lambda operator: operator.drawn)
    assert first[0] != second[0] and first[1] != second[1]


def test_without_shared_memory_gloo_gives_the_same():
    def refuse_shared_memory():
        import os

        def refuse(*arguments):
            raise OSError(28, "No space left on device")

        setattr(os, "posix_fallocate" if hasattr(os, "memfd_create") else "write", refuse)

    data, loss = classes(37), LOSSES["class weights"]
    est = estimator(2, model=classifier, loss=loss, initialization_hook=refuse_shared_memory)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 37) * 3, loss)
    est.fit(data, epochs=3)
    assert_same_weights(est.get_model(), expected)
    assert on_workers(est, lambda op: op._services.collective._hosts.shared) == [False, False]
