"""Whatever trains is stepped, exchanged and kept. The generated tests try it at any step."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from orca.errors import WorkerError
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping
from tests.support import (
    adam,
    assert_replicas_equal,
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    mlp,
    mse,
    on_workers,
    predictions,
    regression,
    sgd,
    train_plainly,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = regression(24)


class Subclassed(TrainingOperator):
    pass


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        return mse(output, target.flatten()) / self.log_scale.exp() + self.log_scale


def hook(name, action):
    return type("Hook", (Callback,), {name: lambda self, runner: action(runner)})()


def test_an_optimizer_for_another_copy_of_the_model_is_refused():
    net = mlp()
    with pytest.raises(WorkerError, match="optimizer holds none of the parameters"):
        estimator(model=net, optimizer=lambda model, config: sgd(net)).fit(DATA)


def test_what_is_not_tied_to_the_trained_model_is_warned_of():
    net = mlp()
    cases = {
        "in no optimizer.*model.0.weight": {"optimizer": lambda model, config: sgd(model[2])},
        "in no optimizer.*loss.log_scale": {"loss": Learned()},
        r"parameter of shape \(1,\)": {"loss": lambda o, t: (o - t).abs().mean() + net[2].bias[0]},
    }
    for message, options in cases.items():
        with pytest.warns(UserWarning, match=message):
            estimator(model=net, **options).fit(DATA)


def test_a_loss_that_holds_the_model_holds_the_trained_one():
    class Decayed(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, output, target):
            return mse(output, target.flatten()) + self.model[0].weight.square().sum()

    net = mlp()
    est, optimizer = estimator(model=net, loss=Decayed(net)), sgd(net)
    est.fit(DATA, shuffle=False)
    Decayed(net)(net(torch.as_tensor(DATA["x"])), torch.as_tensor(DATA["y"])).backward()
    optimizer.step()
    assert_same_weights(est.get_model(), net)


def test_a_losss_parameters_train_on_several_workers_and_are_saved(tmp_path):
    net, loss = mlp(), Learned()
    optimizer = sgd(nn.ModuleList([net, loss]))
    est, loaded = (estimator(n, model=net, loss=loss, optimizer=optimizer) for n in (2, 1))
    est.fit(DATA, batch_size=4, shuffle=False)
    for x, y in in_batches(DATA, 8):
        optimizer.zero_grad()
        loss(net(torch.as_tensor(x)), torch.as_tensor(y)).backward()
        optimizer.step()
    loaded.load(est.save(tmp_path / "m"))
    assert_same_weights(loaded.get_model(), net)
    for each in (
        *on_workers(est, lambda op: op.criterion),
        *on_workers(loaded, lambda op: op.criterion),
    ):
        assert_same_weights(each, loss)


def test_a_file_does_not_override_what_training_left_alone(tmp_path):
    def made(weight, trains):
        def model(config):
            net = classifier()
            net[0].requires_grad_(trains)
            return net

        return estimator(model=model, loss=nn.CrossEntropyLoss(torch.tensor([weight, 1, 1])))

    first, second = made(1.0, True), made(5.0, False)
    first.fit(classes(24))
    second.load(first.save(tmp_path / "m"))
    seen = on_workers(second, lambda op: (op.criterion.weight[0], op.model[0].weight.requires_grad))
    assert seen == [(5, False)]


class RandomFeatures(nn.Linear):
    def __init__(self, draw=torch.randn):
        super().__init__(4, 1)
        self.mixing = torch.as_tensor(draw((4, 4))).float()

    def forward(self, x):
        return super().forward(x @ self.mixing)


def test_what_creators_draw_is_the_same_at_each_rebuild(workers, tmp_path):
    est = estimator(workers, model=lambda config: RandomFeatures(), seed=None)
    est.fit(DATA)
    expected, other = (
        predictions(est.predict(DATA)),
        estimator(model=lambda c: RandomFeatures(), seed=5),
    )
    other.load(est.save(tmp_path / "m"))
    est.shutdown()
    direct = est.get_model()(torch.as_tensor(DATA["x"])).detach()[:, 0]
    for found in (direct, predictions(est.predict(DATA)), predictions(other.predict(DATA))):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_draw_that_no_seed_can_repeat_is_warned_of():
    est = estimator(model=lambda config: RandomFeatures(np.random.default_rng().standard_normal))
    est.fit(DATA)
    with pytest.warns(UserWarning, match=r"model.mixing is not what the model was trained with"):
        est.get_model()


def test_a_number_that_describes_a_cache_does_not_come_back_without_it():
    class Caches(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.rows, self.cache = 0, None

        def forward(self, x):
            if self.rows < len(x):
                self.rows, self.cache = len(x), torch.ones(len(x), 1)
            return super().forward(x) * self.cache[: len(x)]

    est = estimator(model=Caches)
    est.fit(DATA)
    assert est.get_model()(torch.ones(2, 4)).shape == (2, 1)


@pytest.mark.parametrize("operator", [TrainingOperator, Subclassed], ids=["direct", "DDP"])
def test_a_thawed_layer_trains_alike_on_all_workers_and_stays_thawed(operator):
    def frozen(config):
        return nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 1))

    est = estimator(2, model=frozen, training_operator_cls=operator)
    expected, _ = train_plainly(est.get_model().requires_grad_(), in_batches(DATA, 8) * 2)
    thaw = hook("before_train_epoch", lambda runner: runner.model.requires_grad_())
    est.fit(DATA, batch_size=4, shuffle=False, callbacks=[thaw])
    est.shutdown()
    est.fit(DATA, batch_size=4, shuffle=False)
    assert_replicas_equal(est)
    assert_same_weights(est.get_model(), expected)


def test_a_layer_frozen_before_the_run_and_thawed_in_it_resumes_thawed(tmp_path):
    def fit(epochs, folder):
        callbacks = [
            hook("before_run", lambda runner: runner.model[0].requires_grad_(False)),
            hook("after_train_epoch", lambda r: r.epochs == 1 and r.model.requires_grad_()),
        ]
        est = estimator(optimizer=adam, model_dir=tmp_path / folder)
        est.fit(DATA, epochs, callbacks=callbacks, resume=True)
        return est.get_model()

    fit(2, "cut")
    assert_same_weights(fit(3, "cut"), fit(3, "whole"), tolerance=0)


def test_frozen_normalisation_stays_in_eval_mode_only_under_a_root_that_trains():
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 1))
    model[0].eval()
    for given, updates in ((model, 0), (copy.deepcopy(model).eval(), 2)):
        est = estimator(model=given)
        est.fit(DATA, 2, validation_data=DATA)
        assert est.get_model()[0].num_batches_tracked == updates


def test_an_embedding_that_changes_in_forward_is_refused_on_several_workers():
    model = nn.Sequential(nn.Embedding(9, 2, max_norm=1.0), nn.Linear(2, 1))
    data = {"x": np.arange(9), "y": np.ones(9)}
    estimator(model=model).fit(data)
    with pytest.raises(WorkerError, match=r"model.0 has max_norm"):
        estimator(2, model=model).fit(data)


def test_a_change_to_the_criterion_takes_effect_and_outlasts_the_workers():
    smooth = hook("before_train_epoch", lambda r: setattr(r.criterion, "label_smoothing", 0.5))
    changed = estimator(model=classifier, loss=nn.CrossEntropyLoss())
    given = estimator(model=classifier, loss=nn.CrossEntropyLoss(label_smoothing=0.5))
    assert changed.fit(classes(24), callbacks=[smooth]) == given.fit(classes(24))
    changed.shutdown()
    assert changed.fit(classes(24)) == given.fit(classes(24))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_buffer_that_stops_being_finite_is_an_error(value):
    def model(config):
        net = mlp()
        net.register_buffer("mask", torch.tensor(-math.inf))
        net.register_buffer("level", torch.zeros(()), persistent=False)
        return net

    est, spoil = (
        estimator(model=model),
        hook("after_train_iter", lambda r: r.model.level.fill_(value)),
    )
    est.fit(DATA)
    with pytest.raises(WorkerError, match=r"NaN or infinite.*model.level"):
        est.fit(DATA, callbacks=[spoil])
    assert est.get_model().level == 0


def test_early_stopping_restores_the_losss_own_parameters_too():
    net, loss = mlp(), Learned()
    est = estimator(model=net, loss=loss, optimizer=sgd(nn.ModuleList([net, loss])))
    worsening = {"x": DATA["x"], "y": -DATA["y"]}
    history = est.fit(
        DATA, 9, validation_data=worsening, callbacks=[EarlyStopping("train_loss", mode="max")]
    )
    assert len(history) == 4 and est.evaluate(worsening)["val_loss"] == history[0]["val_loss"]
