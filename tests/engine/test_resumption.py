"""Any snapshot resumes to the same bits, and rows beyond memory train the same way."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.support import (
    adam,
    assert_same_weights,
    classifier,
    estimator,
    in_batches,
    noisy_mlp,
    on_workers,
    regression,
    train_plainly,
)


class Jitters(TrainingOperator):
    """Uses every random stream, and has state of its own on each rank."""

    def setup(self, config):
        self.drift = 0.0

    def forward_batch(self, batch, batch_info):
        if self.model.training:
            self.drift += (random.random() + np.random.rand() - 1) / 100
        return super().forward_batch((batch[0] + self.drift, batch[1]), batch_info)

    def state_dict(self):
        return {"drift": self.drift}

    def load_state_dict(self, state):
        self.drift = state["drift"]


class Tally(Callback):
    def __init__(self):
        self.steps = 0

    def after_train_iter(self, runner):
        self.steps += 1

    def after_train_epoch(self, runner):
        runner.epoch_stats["tally"] = self.steps


def noisy(workers, **options):
    return estimator(
        workers,
        model=noisy_mlp,
        optimizer=adam,
        scheduler_creator=lambda o, c: torch.optim.lr_scheduler.StepLR(o, 3, 0.9),
        training_operator_cls=Jitters,
        **options,
    )


def resume_from(file, folder):
    folder.mkdir()
    shutil.copy(file, folder / "checkpoint-000001.ckpt")
    return folder


@pytest.mark.variants
@pytest.mark.parametrize("seed", range(6))
def test_a_snapshot_taken_mid_epoch_resumes_to_the_same_bits(workers, tmp_path, seed):
    draw = random.Random(seed)
    workers += workers > 1 and seed % 2
    data = regression(draw.randint(60, 120), seed)
    dataset = TensorDataset(*map(torch.as_tensor, data.values()))
    source = (lambda config: dataset) if seed % 3 == 1 else data
    options = {
        "accumulate_steps": draw.choice([1, 2]),
        "worker_memory": [None, None, 900][seed % 3],
    }
    options["precision"] = "16" if seed == 0 else "32"
    arguments = {"epochs": 3, "batch_size": draw.randint(4, 9), "validation_data": data}
    whole = noisy(workers, **options)
    every_step = ModelCheckpoint(tmp_path / "{iter}", by_epoch=False)
    history = whole.fit(source, **arguments, callbacks=[Tally(), EarlyStopping(), every_step])
    for step in draw.sample(range(1, whole.get_state_dict()["global_step"]), 2):
        folder = resume_from(tmp_path / f"iter={step}.ckpt", tmp_path / str(step))
        resumed = noisy(workers, **options, model_dir=folder, seed=None)
        found = resumed.fit(source, **arguments, callbacks=[Tally(), EarlyStopping()], resume=True)
        assert found == history
        assert_same_weights(resumed.get_model(), whole.get_model(), tolerance=0)


def test_reordered_rows_or_an_iterable_restarts_the_epoch_with_a_warning(tmp_path):
    def batches(config):
        return iter(in_batches({k: torch.as_tensor(v) for k, v in regression(40).items()}, 8))

    cases = [
        (regression(40), {k: v[::-1].copy() for k, v in regression(40).items()}, "data.*changed"),
        (batches, batches, "cannot seek"),
    ]
    for index, (first, second, message) in enumerate(cases):
        noisy(1).fit(first, 1, 8, callbacks=[ModelCheckpoint(tmp_path / "{iter}", by_epoch=False)])
        est = noisy(1, model_dir=resume_from(tmp_path / "iter=2.ckpt", tmp_path / str(index)))
        with pytest.warns(UserWarning, match=f"{message}, so epoch 1 starts from its beginning"):
            assert est.fit(second, 1, 8, resume=True)[0]["num_samples"] == 40
        assert est.get_state_dict()["global_step"] == 7


def test_resume_starts_afresh_without_a_checkpoint_and_does_nothing_when_done(tmp_path):
    history = noisy(1, model_dir=tmp_path).fit(regression(9), 2, resume=True)
    again = noisy(1, model_dir=tmp_path)
    assert len(history) == 2 and again.fit(regression(9), 2, resume=True) == history
    assert again.get_state_dict()["global_step"] == 2


def test_spilled_rows_equal_plain_pytorch_and_each_counts_once(workers):
    class Notes(TrainingOperator):
        seen = ()

        def train_batch(self, batch, batch_info):
            self.seen += tuple(batch[1].tolist())
            return super().train_batch(batch, batch_info)

    data = regression(2000)
    est = estimator(workers, worker_memory="8k", training_operator_cls=Notes)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 60))
    est.fit(data, batch_size=60 // workers, shuffle=False)
    assert_same_weights(est.get_model(), expected)
    est.fit(data, batch_size=7, max_steps=10_000)
    seen = [label for each in on_workers(est, lambda operator: operator.seen) for label in each]
    assert sorted(seen) == sorted(data["y"].tolist() * 2)
    assert est.evaluate(data)["num_samples"] == 2000


@pytest.mark.long
def test_spilled_rows_that_are_sorted_by_label_still_train_well():
    x = regression(30_000)["x"]
    x = x[np.argsort(x[:, :3].argmax(1))]
    data, losses = {"x": x, "y": x[:, :3].argmax(1)}, {}
    for name, memory, shuffle in (
        ("memory", None, True),
        ("disk", "90k", True),
        ("sorted", None, False),
    ):
        est = estimator(model=classifier, loss=nn.CrossEntropyLoss(), worker_memory=memory)
        est.fit(data, batch_size=128, shuffle=shuffle)
        losses[name] = est.evaluate(data, 4096)["val_loss"]
    assert losses["disk"] < 1.3 * losses["memory"] < losses["sorted"] / 3
