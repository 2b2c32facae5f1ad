"""After load, an estimator trains with its own optimizer settings, against plain PyTorch."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from orca.errors import CheckpointError
from orca.learn.pytorch.callbacks import Callback
from tests.support import assert_same_weights, estimator, in_batches, mlp, mse, regression

DATA = regression(16)
SCHEDULERS = {
    "none": None,
    "exponential": lambda optimizer, config: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "cyclic": lambda optimizer, config: lr_scheduler.CyclicLR(optimizer, config["lr"], 0.2, 50),
    "one cycle": lambda optimizer, config: lr_scheduler.OneCycleLR(optimizer, config["lr"], 20),
}


def built(scheduler=None, kind=optim.Adam, workers=1, **config):
    return estimator(
        workers,
        optimizer=lambda model, config: kind(model.parameters(), **config),
        scheduler_creator=scheduler,
        config=config,
    )


def saved(est, folder, recorded=True, **arguments):
    """Fit and save. Files of 0.1 and 0.2 do not record what their run was built with."""
    est.fit(DATA, 1, 4, shuffle=False, **arguments)
    path = est.save(folder / "base.ckpt")
    if not recorded:
        content = torch.load(path)
        del content["built_with"], content["pretrained"]
        torch.save(content, path)
    return path


def go_on(est, path):
    est.load(path)
    est.fit(DATA, 1, 4, shuffle=False)
    return est.get_model()


def plainly(path, scheduler=None, kind=optim.Adam, moments=True, **config):
    """Train the saved weights and moments for an epoch with a new optimizer and scheduler."""
    content = torch.load(path)
    model = mlp()
    model.load_state_dict(content["models"][0])
    optimizer = kind(model.parameters(), **config)
    if moments:
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": content["optimizers"][0]["state"]}
        )
    schedule = scheduler and scheduler(optimizer, config)
    for x, y in in_batches(DATA, 4):
        optimizer.zero_grad()
        mse(model(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
        if schedule:
            schedule.step()
    return model


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_another_rate_starts_the_schedule_anew_and_keeps_the_moments(name, recorded, tmp_path):
    scheduler = SCHEDULERS[name]
    path = saved(built(scheduler, lr=0.1), tmp_path, recorded)
    found = go_on(built(scheduler, lr=0.003), path)
    assert_same_weights(found, plainly(path, scheduler, lr=0.003))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_same_settings_go_on_exactly(name, recorded, tmp_path):
    class Halves(Callback):
        def after_train_epoch(self, runner):
            runner.optimizer.param_groups[0]["lr"] /= 2

    first = built(SCHEDULERS[name], lr=0.1)
    path = saved(first, tmp_path, recorded, callbacks=[Halves()])
    first.fit(DATA, 1, 4, shuffle=False)
    assert_same_weights(go_on(built(SCHEDULERS[name], lr=0.1), path), first.get_model(), 0)


@pytest.mark.parametrize("recorded", [True, False])
def test_another_weight_decay_leaves_the_schedule_in_its_place(recorded, tmp_path):
    halving = SCHEDULERS["exponential"]
    path = saved(built(halving, lr=0.1), tmp_path, recorded)
    found = go_on(built(halving, lr=0.1, weight_decay=0.5), path)
    assert_same_weights(found, plainly(path, halving, lr=0.1 / 16, weight_decay=0.5))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "scheduler",
    [
        None,
        lambda optimizer, config: lr_scheduler.ExponentialLR(optimizer, 0.9),
        lambda optimizer, config: lr_scheduler.StepLR(optimizer, 2, 0.5),
    ],
)
def test_another_scheduler_or_none_starts_from_the_built_rate(scheduler, recorded, tmp_path):
    path = saved(built(SCHEDULERS["exponential"], lr=0.1), tmp_path, recorded)
    assert_same_weights(go_on(built(scheduler, lr=0.1), path), plainly(path, scheduler, lr=0.1))


@pytest.mark.parametrize("recorded", [True, False])
def test_other_milestones_make_another_schedule(recorded, tmp_path):
    def falling_at(step):
        return lambda optimizer, config: lr_scheduler.MultiStepLR(optimizer, [step])

    path = saved(built(falling_at(1), lr=0.1), tmp_path, recorded)
    assert_same_weights(
        go_on(built(falling_at(2), lr=0.1), path), plainly(path, falling_at(2), lr=0.1)
    )


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.1 / 16), (0.003, 0.003), (0.3, 0.3)])
def test_a_rate_reduced_on_plateaus_is_not_taken_for_a_setting(rate, expected, recorded, tmp_path):
    def plateau(optimizer, config):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1)

    first = built(plateau, lr=0.1)
    first.fit(DATA, 3, validation_data=DATA)
    second = built(plateau, lr=rate)
    second.load(saved(first, tmp_path, recorded, validation_data=DATA))
    assert second.fit(DATA, validation_data=DATA)[0]["lr"] == expected


def test_a_setting_that_needs_other_moments_starts_them_anew(tmp_path):
    path = saved(built(lr=0.1), tmp_path)
    found = go_on(built(lr=0.1, amsgrad=True), path)
    assert_same_weights(found, plainly(path, moments=False, lr=0.1, amsgrad=True))


def test_the_new_settings_outlast_the_workers_and_another_save(tmp_path):
    second = built(lr=0.003)
    second.load(saved(built(lr=0.1), tmp_path))
    third = built(lr=0.003)
    third.load(second.save(tmp_path / "again.ckpt"))
    for est in second, third:
        assert est.fit(DATA)[0]["lr"] == 0.003
        est.shutdown()
        assert est.fit(DATA)[0]["lr"] == 0.003


def test_a_group_that_training_added_follows_the_first(tmp_path):
    class Adds(Callback):
        def before_run(self, runner):
            runner.model[0].requires_grad_()
            runner.optimizer.add_param_group({"params": runner.model[0].parameters(), "lr": 0.01})

    def partly_frozen(config):
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def head_only(rate):
        return estimator(
            model=partly_frozen,
            optimizer=lambda model, config: optim.Adam(model[2].parameters(), rate),
        )

    second = head_only(0.001)
    go_on(second, saved(head_only(0.1), tmp_path, callbacks=[Adds()]))
    groups = second.get_state_dict()["optimizers"][0]["param_groups"]
    assert [group["lr"] for group in groups] == pytest.approx([0.001, 0.0001])


@pytest.mark.long
def test_a_rate_that_goes_by_the_number_of_workers_goes_on_exactly(tmp_path):
    def scaled(parameters, lr):
        return optim.Adam(parameters, lr * torch.distributed.get_world_size())

    with built(SCHEDULERS["exponential"], scaled, workers=2, lr=0.1) as est:
        path = saved(est, tmp_path)
        est.fit(DATA, 1, 4, shuffle=False)
        expected = est.get_model()
        assert_same_weights(go_on(est, path), expected, 0)


@pytest.mark.parametrize(
    ("kind", "recorded"),
    [(optim.AdamW, True), (optim.SGD, True), (optim.SGD, False), (optim.Adamax, False)],
)
def test_an_optimizer_of_another_kind_is_refused(kind, recorded, tmp_path):
    path = saved(built(lr=0.1), tmp_path, recorded)
    with pytest.raises(CheckpointError, match=f"optimizer is not a {kind.__name__}"):
        built(kind=kind, lr=0.1).load(path)


@pytest.mark.long
def test_a_lightning_modules_own_rate_takes_effect(tmp_path):
    lightning = pytest.importorskip("lightning")
    from orca.learn.pytorch import Estimator

    class Regressor(lightning.LightningModule):
        def __init__(self, rate, kind=optim.Adam):
            super().__init__()
            self.net = mlp()
            self.rate = rate
            self.kind = kind

        def training_step(self, batch, batch_idx):
            return mse(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = self.kind(self.parameters(), self.rate)
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def rates(module):
        est = Estimator.from_lightning(module, backend="local")
        est.load(path)
        return [est.fit(DATA)[0]["lr"] for _ in range(2)]

    path = saved(Estimator.from_lightning(Regressor(0.1), backend="local"), tmp_path)
    assert rates(Regressor(0.1)) == [0.05, 0.025]
    assert rates(Regressor(0.004)) == [0.004, 0.002]
    with pytest.raises(CheckpointError, match="optimizer is not a AdamW"):
        rates(Regressor(0.1, optim.AdamW))
