"""A run that is stopped at a drawn step and resumed ends with the bits of an undisturbed one."""

import contextlib
import copy
import shutil
import tempfile
from pathlib import Path

import torch
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests import support
from tests.generated import harness
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings

EPOCHS = 3
SCHEDULES = {
    "none": None,
    "batch": lambda optimizer, config: lr_scheduler.StepLR(optimizer, 2, 0.9),
    "epoch": lambda optimizer, config: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "plateau": lambda optimizer, config: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


class Net(nn.Module):
    """It has all kinds of state that no state dict holds."""

    def __init__(self, lazy):
        super().__init__()
        self.body = nn.Linear(4, 6).requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(6), nn.Dropout(0.2)
        self.head = nn.LazyLinear(1) if lazy else nn.Linear(6, 1)
        self.mixing = torch.randn(6, 6) / 2
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.level.lerp_(x.mean(), 0.3)
        hidden = self.norm(self.body(x - self.level) @ self.mixing)
        return self.head(self.dropout(hidden)) * (1 + 1 / (1 + self.calls))


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        return (output - target).square().mean() / self.log_scale.exp() + self.log_scale


class WithTheLoss(TrainingOperator):
    def setup(self, config):
        self.optimizer.param_groups[0]["params"] += list(self.criterion.parameters())


class Accumulates(WithTheLoss):
    """Steps at every other batch, and exchanges nothing in between."""

    def train_batch(self, batch, batch_info):
        steps = batch_info["global_step"] % 2
        with (
            contextlib.nullcontext()
            if steps
            else getattr(self.model, "no_sync", contextlib.nullcontext)()
        ):
            loss = self.criterion(self.model(batch[0])[:, 0], batch[1])
            loss.backward()
        if steps:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"train_loss": loss.item(), "num_samples": len(batch[1])}


class Thaws(Callback):
    def __init__(self, adds_group):
        self.adds_group = adds_group

    def before_train_epoch(self, runner):
        if runner.epochs == 1:
            body = runner.model.body.requires_grad_(True)
            runner.model.dropout.p /= 2
            if self.adds_group:
                runner.optimizer.add_param_group({"params": list(body.parameters()), "lr": 0.003})


class Averages(Callback):
    """Holds the model's own parameters, and a module of its own."""

    def before_run(self, runner):
        self.own = dict(runner.model.norm.named_parameters())
        self.average = copy.deepcopy(runner.model.norm)
        self.group = runner.optimizer.param_groups[0]
        self.first_rate = self.group["lr"]

    def after_train_iter(self, runner):
        self.group["lr"] = min(self.group["lr"], self.first_rate * 0.95**runner.global_step)
        for name, mean in self.average.named_parameters():
            mean.data.lerp_(self.own[name].data, 0.5)
            self.own[name].data.lerp_(mean.data, 0.1)


class Stops(Callback):
    def __init__(self, step):
        self.step = step

    def after_train_iter(self, runner):
        runner.stop = runner.global_step == self.step


def test_a_stopped_run_resumes_to_the_same_bits():
    def case(draw):
        workers, lazy = draw(harness.workers, "workers"), flag(draw, "lazy")
        data = support.regression(draw(st.integers(25, 45), "rows"), draw(harness.seeds, "seed"))
        dataset = TensorDataset(*map(torch.as_tensor, data.values()))
        source = (lambda config: dataset) if flag(draw, "creator") else data
        schedule, learned = one_of(draw, "schedule", *SCHEDULES), flag(draw, "learned loss")
        operator = one_of(
            draw, "operator", *[TrainingOperator] * (not learned), WithTheLoss, Accumulates
        )
        thaws, averages, stops_early = (flag(draw, n) for n in ("thaws", "averages", "best"))
        adds_group = schedule == "none" and flag(draw, "adds a group")
        kind = one_of(draw, "optimizer", torch.optim.Adam, torch.optim.SGD)
        extra = {"momentum": 0.9} if kind is torch.optim.SGD else {}

        def optimizer(model, config):
            chosen = [p for p in model.parameters() if p.requires_grad or not adds_group]
            return kind(chosen, lr=0.01, **extra)

        options = {
            "model": lambda config: Net(lazy),
            "optimizer": optimizer,
            "loss": Learned() if learned else nn.MSELoss(),
            "training_operator_cls": operator,
            "scheduler_creator": SCHEDULES[schedule],
            "scheduler_step_freq": "epoch" if schedule == "epoch" else "batch",
            "accumulate_steps": 1 if operator is Accumulates else one_of(draw, "accumulate", 1, 2),
            "worker_memory": one_of(draw, "memory", None, 600),
        }
        arguments = {"batch_size": draw(st.integers(4, 7), "batch"), "validation_data": data}

        def fit(epochs=EPOCHS, more=(), seed=0, model_dir=None, **keywords):
            callbacks = [Thaws(adds_group)] * thaws + [Averages()] * averages
            callbacks += [EarlyStopping(patience=9)] * stops_early + list(more)
            with support.estimator(workers, **options, seed=seed, model_dir=model_dir) as est:
                history = est.fit(source, epochs, **arguments, callbacks=callbacks, **keywords)
                return est, history, est.evaluate(data)

        with tempfile.TemporaryDirectory() as name, orcas_warnings() as said:
            folder = Path(name)
            how = one_of(draw, "how", "max_steps", "crash", "callback", "epochs")
            each_step = [ModelCheckpoint(folder / "{iter}", by_epoch=False)] * (how == "crash")
            whole, history, result = fit(more=each_step)
            steps = whole.get_state_dict()["global_step"]
            step = draw(st.integers(1, steps - steps // EPOCHS), "step")
            if how == "crash":
                (folder / "run").mkdir()
                shutil.copy(folder / f"iter={step}.ckpt", folder / "run" / "checkpoint-000001.ckpt")
            elif how == "max_steps":
                fit(model_dir=folder / "run", max_steps=step)
            else:
                fit(EPOCHS - 1, [Stops(step)] * (how == "callback"), model_dir=folder / "run")
            resumed, *found = fit(seed=None, model_dir=folder / "run", resume=True)
        support.assert_same_weights(resumed.get_model(), whole.get_model(), tolerance=0)
        assert found == [history, result] and not said
        return RIGHT

    explore(case, 12, right=1)
