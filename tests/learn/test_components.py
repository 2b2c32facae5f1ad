"""A scheduler that steps nothing, and a component swapped for another kind, stop the fit."""

import pytest
from torch import nn
from torch.optim import lr_scheduler

from orca.errors import WorkerError
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback
from tests.support import adam, estimator, mlp, regression, sgd

DATA = regression(16)


def halving(optimizer, config=None):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def on_twin(optimizer, config):
    return halving(type(optimizer)(optimizer.param_groups[0]["params"], lr=0.05))


def swapping(hook, name, make):
    def swap(self, runner):
        setattr(runner, name, make(runner))

    return type("Swaps", (Callback,), {hook: swap})()


class OwnStep(TrainingOperator):
    def taken(self):
        return self.optimizer

    def train_batch(self, batch, batch_info):
        loss = self.forward_batch(batch, batch_info)[2]
        self.taken().zero_grad()
        loss.backward()
        self.taken().step()
        return {"train_loss": loss.item()}


@pytest.mark.parametrize("operator", [TrainingOperator, OwnStep])
@pytest.mark.parametrize("scheduler", [on_twin, lambda optimizer, config: halving(sgd(mlp()))])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scheduler_of_another_optimizer_is_refused(scheduler, operator):
    est = estimator(scheduler_creator=scheduler, training_operator_cls=operator)
    with pytest.raises(WorkerError, match="ExponentialLR belongs to another optimizer"):
        est.fit(DATA)


def test_a_scheduler_that_a_new_optimizer_leaves_behind_is_refused():
    renews = swapping("before_train_epoch", "optimizer", lambda runner: sgd(runner.model))
    estimator().fit(DATA, callbacks=[renews])
    with pytest.raises(WorkerError, match="belongs to another optimizer"):
        estimator(scheduler_creator=halving).fit(DATA, callbacks=[renews])


def test_a_custom_step_may_take_the_schedulers_optimizer():
    class TakesTwin(OwnStep):
        def taken(self):
            return self.scheduler.optimizer

    est = estimator(scheduler_creator=on_twin, training_operator_cls=TakesTwin)
    history = est.fit(DATA, 2)
    assert history[1]["train_loss"] < history[0]["train_loss"]


def test_a_scheduler_may_be_on_the_optimizer_within_a_wrapper():
    class Wrapper:
        def __init__(self, model):
            self.inner = sgd(model)

        def __getattr__(self, name):
            return getattr(vars(self)["inner"], name)

        def step(self):
            self.inner.step()

        def zero_grad(self):
            self.inner.zero_grad()

    est = estimator(
        optimizer=lambda model, config: Wrapper(model),
        scheduler_creator=lambda own, config: halving(own.inner),
    )
    assert [each["lr"] for each in est.fit(DATA, 2)] == [0.05, 0.025]


@pytest.mark.parametrize(
    "hook", ["before_run", "before_train_epoch", "after_train_iter", "after_train_epoch"]
)
def test_an_optimizer_of_another_kind_is_refused_before_a_snapshot_holds_it(hook):
    est = estimator()
    with pytest.raises(WorkerError, match="optimizer was replaced by one of another kind"):
        est.fit(DATA, callbacks=[swapping(hook, "optimizer", lambda runner: adam(runner.model))])
    assert est.fit(DATA)[0]["lr"] == 0.05


def test_a_scheduler_of_another_kind_is_refused():
    swap = swapping("after_train_epoch", "scheduler", lambda r: lr_scheduler.StepLR(r.optimizer, 1))
    with pytest.raises(WorkerError, match="scheduler was replaced by one of another kind"):
        estimator(scheduler_creator=halving).fit(DATA, callbacks=[swap])


def test_a_loss_of_another_kind_is_warned_of():
    swap = swapping("before_train_epoch", "criterion", lambda runner: nn.L1Loss())
    with pytest.warns(UserWarning, match="loss was replaced by one of another kind"):
        estimator().fit(DATA, callbacks=[swap])
