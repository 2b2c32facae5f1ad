"""Several optimizers for one model, and schedulers that go by the length of a fit."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback, DriverCallback, ModelCheckpoint
from tests.engine.test_resumption import resume_from
from tests.support import assert_same_weights, estimator, in_batches, mse, regression, sgd

DATA = regression(40)


def embedded(config):
    return nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 1))


def two_optimizers(model, config=None):
    sparse = torch.optim.SparseAdam(model[0].parameters(), 0.1)
    return sparse, torch.optim.Adam(model[1].parameters(), 0.1)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_default_step_takes_sparse_adam_beside_adam(workers, accumulated):
    data = {"x": np.arange(40) * 7 % 20, "y": DATA["y"]}
    parts = {"model": embedded, "optimizer": two_optimizers, "accumulate_steps": accumulated}
    with estimator(workers, **parts) as est:
        optimizers = two_optimizers(wanted := est.get_model())
        est.fit(data, 1, 8 // workers // accumulated, shuffle=False)
    for x, y in in_batches(data, 8):
        wanted.zero_grad()
        mse(wanted(torch.as_tensor(x)), torch.as_tensor(y)).backward()
        for each in optimizers:
            each.step()
    assert_same_weights(est.get_model(), wanted)


def test_they_are_clipped_by_their_common_norm_and_share_no_parameter():
    one = estimator(max_grad_norm=0.1)
    two = estimator(max_grad_norm=0.1, optimizer=lambda m, c: [sgd(m[0]), sgd(m[2])])
    one.fit(DATA, 2, 8), two.fit(DATA, 2, 8)
    assert_same_weights(one.get_model(), two.get_model())
    with pytest.raises(WorkerError, match=r"model.2.weight is in several optimizers"):
        estimator(optimizer=lambda m, c: [sgd(m), sgd(m[2])]).fit(DATA)


def one_cycle(optimizer, config, total_steps):
    return lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=total_steps)


def cosine(optimizer, config, *, total_steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, total_steps)


def plain_rates(creator, total):
    scheduler = creator(optimizer := sgd(nn.Linear(1, 1)), {}, total_steps=total)
    rates = []
    for _ in range(total):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    return rates


class Rates(Callback):
    seen = []

    def before_train_iter(self, runner):
        Rates.seen.append(runner.optimizer.param_groups[0]["lr"])


def rates_of(est, *arguments, data=DATA, **options):
    Rates.seen = []
    est.fit(data, *arguments, callbacks=Rates(), **options)
    return Rates.seen


@pytest.mark.parametrize("creator", [one_cycle, cosine])
def test_each_fit_builds_the_scheduler_anew_for_its_own_steps(creator):
    est = estimator(scheduler_creator=creator)
    assert rates_of(est, 2, 6) == pytest.approx(plain_rates(creator, 14))
    est.shutdown()
    assert rates_of(est, 9, 8, max_steps=11) == pytest.approx(plain_rates(creator, 11))
    assert est.history[1]["lr"] == pytest.approx(plain_rates(creator, 14)[-1])


def test_the_steps_are_in_the_schedulers_own_unit():
    est = estimator(scheduler_creator=cosine, scheduler_step_freq="epoch")
    assert rates_of(est, 4, 20)[::2] == pytest.approx(plain_rates(cosine, 4))
    est = estimator(scheduler_creator=cosine, accumulate_steps=3)
    assert rates_of(est, 1, 5)[::3] == pytest.approx(plain_rates(cosine, 3))


def test_an_optional_third_parameter_keeps_its_default():
    def creator(optimizer, config, total_steps=50):
        return cosine(optimizer, config, total_steps=total_steps)

    assert rates_of(estimator(scheduler_creator=creator), 1, 8) == plain_rates(cosine, 50)[:5]


@pytest.mark.parametrize("creator", [one_cycle, cosine])
@pytest.mark.parametrize("epochs", [4, 6])
def test_resume_continues_it_also_to_a_later_end(creator, epochs, tmp_path):
    def fails(stats):
        if stats["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        estimator(scheduler_creator=creator, model_dir=tmp_path).fit(
            DATA, 4, 8, callbacks=DriverCallback(fails)
        )
    est = estimator(scheduler_creator=creator, model_dir=tmp_path)
    assert rates_of(est, epochs, 8, resume=True) == pytest.approx(
        plain_rates(creator, 5 * epochs)[10:]
    )


def resumed_rates(make, folder, step, batch_size, accumulated, **ends):
    """Return the rate of each step, when a fit of 8 rows a step goes on from that step."""
    saving = ModelCheckpoint(folder / "all" / "{iter}", by_epoch=False)
    make().fit(DATA, batch_size=8, callbacks=saving, **ends)
    resumed = resume_from(folder / "all" / f"iter={step}.ckpt", folder / "resumed")
    est = make(model_dir=resumed, accumulate_steps=accumulated)
    return rates_of(est, batch_size=batch_size, resume=True, **ends)[::accumulated]


@pytest.mark.variants
@pytest.mark.filterwarnings("ignore:.*starts from its beginning")
@pytest.mark.parametrize("creator", [one_cycle, cosine, None])
@pytest.mark.parametrize(
    ("step", "batch_size", "accumulated", "left"),
    [(10, 20, 1, 6), (11, 2, 1, 40), (12, 9, 1, 10), (12, 4, 1, 20), (12, 4, 2, 10)],
)
def test_a_resumed_fit_with_other_steps_goes_on_from_the_same_share(
    creator, step, batch_size, accumulated, left, tmp_path
):
    own = {"scheduler_creator": creator} if creator else {"task": "regression", "optimizer": None}
    make = functools.partial(estimator, **own)
    wanted = rates_of(make(accumulate_steps=accumulated), 4, batch_size)[::accumulated]
    found = resumed_rates(make, tmp_path, step, batch_size, accumulated, epochs=4)
    assert len(found) == left and found == pytest.approx(wanted[-left:])


@pytest.mark.filterwarnings("ignore:.*starts from its beginning")
def test_schedules_in_epochs_or_up_to_max_steps_count_on_as_they_did(tmp_path):
    make = functools.partial(estimator, scheduler_creator=cosine)
    found = resumed_rates(make, tmp_path / "steps", 10, 4, 1, epochs=9, max_steps=17)
    assert found == pytest.approx(plain_rates(cosine, 17)[10:])
    by_epoch = functools.partial(make, scheduler_step_freq="epoch")
    found = resumed_rates(by_epoch, tmp_path / "epochs", 12, 20, 1, epochs=4)
    assert found[::2] == pytest.approx(plain_rates(cosine, 4)[2:])


def test_another_accumulation_within_an_epoch_still_ends_with_the_fit(tmp_path):
    make = functools.partial(estimator, scheduler_creator=one_cycle)
    resumed_rates(make, tmp_path, 12, 8, 2, epochs=4)
    assert list(dict.fromkeys(Rates.seen)) == pytest.approx(plain_rates(one_cycle, 12)[7:])


def test_data_of_unknown_length_needs_max_steps():
    def data(config, batch_size):
        return (tuple(map(torch.as_tensor, each)) for each in copy.copy(in_batches(DATA, 8)))

    est = estimator(scheduler_creator=cosine)
    with pytest.raises(WorkerError, match=r"not known in advance. Pass max_steps"):
        est.fit(data)
    assert rates_of(est, 3, data=data, max_steps=7) == pytest.approx(plain_rates(cosine, 7))
