import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from orca.errors import WorkerError
from orca.learn.metrics import MAE
from orca.learn.pytorch import AverageMeter, AverageMeterCollection, TrainingOperator
from tests.support import (
    assert_same_weights,
    estimator,
    in_batches,
    mlp,
    on_workers,
    predictions,
    regression,
    sgd,
    train_plainly,
)

DATA = regression(21)


def test_meters():
    meter, meters = AverageMeter(), AverageMeterCollection()
    for value, rows in (1.0, 3), (torch.tensor(5.0), 1):
        meter.update(value, rows)
        meters.update({"k": value}, rows)
    assert (meter.val, meter.avg, meter.sum, meter.count) == (5, 2, 8, 4)
    assert meters.summary() == {"batch_count": 2, "num_samples": 4, "k": 2.0, "last_k": 5.0}
    meter.reset()
    assert (meter.avg, meter.count) == (0, 0)


def test_every_override_is_called(workers):
    names = ["setup", "train_epoch", "train_batch", "validate", "validate_batch", "forward_batch"]
    names += ["predict_batch", "state_dict"]

    def noting(name):
        def method(self, *arguments):
            vars(self).setdefault("called", set()).add(name)
            with self.timers.record("mine"):
                return getattr(TrainingOperator, name)(self, *arguments)

        return method

    operator = type("Noting", (TrainingOperator,), {name: noting(name) for name in names})
    est = estimator(workers, training_operator_cls=operator, metrics=MAE())
    (stats,) = est.fit(DATA, validation_data=DATA, profile=True)
    est.predict(DATA, batch_size=4)
    assert on_workers(est, lambda op: op.called) == [set(names)] * workers
    assert "mean_mine_s" in stats["profile"] and "val_mae" in stats
    places = on_workers(est, lambda op: (op.world_rank, op.local_rank, op.world_size, op.use_gpu))
    assert places == [(rank, rank, workers, False) for rank in range(workers)]


class Registers(TrainingOperator):
    def setup(self, config):
        model = mlp()
        self.net, (self.stepper,), self.loss = self.register(
            models=model, optimizers=[sgd(model)], criterion=nn.MSELoss()
        )
        assert isinstance(self.net, DistributedDataParallel) == (self.world_size > 1)
        assert (self.net, self.stepper, self.loss) == (self.model, self.optimizer, self.criterion)
        dataset = TensorDataset(*map(torch.as_tensor, DATA.values()))
        self.register_data(train_loader=dataset, validation_loader=dataset)


def test_an_operator_may_build_everything_itself(workers):
    est = estimator(workers, model=None, optimizer=None, loss=None, training_operator_cls=Registers)
    expected, _ = train_plainly(est.get_model(), in_batches(DATA, 21) * 2)
    est.fit(None)
    est.fit(None)
    assert_same_weights(est.get_model(), expected)
    assert est.evaluate(None)["num_samples"] == 21


def test_components_assigned_in_setup_train_like_any_other(workers):
    class Replaces(TrainingOperator):
        def setup(self, config):
            self.model = nn.Sequential(self.model, nn.Linear(1, 1))
            self.optimizer, self.criterion = sgd(self.model), nn.L1Loss()

    est = estimator(workers, training_operator_cls=Replaces)
    loss = lambda output, target: (output[:, 0] - target).abs().mean()  # noqa: E731
    expected, _ = train_plainly(est.get_model(), in_batches(DATA, 21) * 2, loss)
    est.fit(DATA, epochs=2)
    assert_same_weights(est.get_model(), expected)


def adversarial_step(models, optimizers, real):
    (maker, judge), (make_better, judge_better) = models, optimizers
    judge_better.zero_grad()
    (judge(real) - 1).square().mean().backward()
    judge(maker(real).detach()).square().mean().backward()
    judge_better.step()
    make_better.zero_grad()
    (judge(maker(real)) - 1).square().mean().backward()
    make_better.step()


class Adversarial(TrainingOperator):
    def train_batch(self, batch, batch_info):
        adversarial_step(self.models, self.optimizers, batch)
        return {"num_samples": len(batch)}

    def predict_batch(self, batch):
        return self.models[0](*batch)


PAIR = {
    "model": lambda config: (mlp(outputs=4), mlp()),
    "optimizer": lambda models, config: [sgd(each) for each in models],
    "loss": None,
}


def test_several_models_and_optimizers_equal_one_process(workers):
    est = estimator(workers, **PAIR, training_operator_cls=Adversarial)
    expected, x = est.get_model(), torch.as_tensor(DATA["x"])
    optimizers = [sgd(each) for each in expected]
    for _ in range(3):
        adversarial_step(expected, optimizers, x)
    est.fit({"x": DATA["x"]}, epochs=3)
    assert isinstance(est.get_model(), tuple)
    for pair in zip(est.get_model(), expected, strict=True):
        assert_same_weights(*pair)
    np.testing.assert_allclose(predictions(est.predict(DATA)), expected[0](x).detach(), atol=1e-5)


def test_what_a_step_cannot_honour_raises():
    with pytest.raises(WorkerError, match="Subclass it"):
        estimator(**PAIR).fit(DATA)
    with pytest.raises(WorkerError, match="accumulate_steps needs"):
        estimator(**PAIR, training_operator_cls=Adversarial, accumulate_steps=2).fit(
            {"x": DATA["x"]}
        )
    with pytest.raises(WorkerError, match="weight_col had no effect"):
        weighted = {"x": DATA["x"], "w": np.ones(21)}
        estimator(**PAIR, training_operator_cls=Adversarial).fit(weighted, weight_col="w")
    with pytest.raises(WorkerError, match="needs an optimizer"):
        estimator(optimizer=None).fit(DATA)


class TwoParameters(TrainingOperator):
    def validate(self, val_iterator, info):
        return {"batches": sum(1 for _ in val_iterator)}


class ThreeParameters(TrainingOperator):
    def validate(self, val_iterator, info, metrics):
        x, y = map(torch.cat, zip(*val_iterator, strict=True))
        metrics["MAE"](self.model(x), y)
        return {}


class OwnBatch(TrainingOperator):
    def validate_batch(self, batch, batch_info):
        return {"val_loss": 1.0, "num_samples": len(batch[1])}


@pytest.mark.parametrize("operator", [TwoParameters, ThreeParameters, OwnBatch])
def test_metrics_stay_exact_under_custom_validation(workers, operator):
    est = estimator(workers, training_operator_cls=operator, metrics=MAE())
    output = est.get_model()(torch.as_tensor(DATA["x"])).detach().numpy()[:, 0]
    result = est.evaluate(DATA, batch_size=4)
    assert result["MAE"] == pytest.approx(np.abs(output - DATA["y"]).mean(), 1e-6)
    assert result["num_samples"] == 21


def test_custom_numbers_are_averaged_and_other_values_come_from_rank_0():
    class Reports(TrainingOperator):
        def train_epoch(self, iterator, info):
            rank = self.world_rank
            counted = {"num_samples": 1 + 2 * rank} if info["counted"] else {}
            super().train_epoch(iterator, info)
            return {"value": np.float32(rank), "nested": {"a": rank}, "name": str(rank), **counted}

    est = estimator(2, training_operator_cls=Reports)
    for counted, mean in (True, 0.75), (False, 0.5):
        (stats,) = est.fit(DATA, info={"counted": counted})
        assert (stats["value"], stats["nested"], stats["name"]) == (mean, {"a": 0}, "0")


def test_a_model_that_bypasses_ddp_is_reported():
    class Bypasses(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.criterion(self.model.module(batch[0]), batch[1]).backward()
            self.optimizer.step()
            return {}

    with pytest.warns(UserWarning, match="weights differ"):
        estimator(2, training_operator_cls=Bypasses).fit(DATA)
