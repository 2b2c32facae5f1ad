"""Drawn models, losses, layouts, optimizers and numbers of workers, against plain PyTorch."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from orca._batches.feeds import sharding
from orca.errors import DataError
from orca.learn.pytorch import TrainingOperator
from tests import support
from tests.generated import harness, losses
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.02),
    "momentum": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, eps=1e-4),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4, amsgrad=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.05, eps=1e-4),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=0.003, eps=1e-4),
    "LBFGS": functools.partial(torch.optim.LBFGS, lr=0.05, max_iter=2),
}
TRAITS = ["frozen", "frozen norm", "buffer", "embedding", "optional input", "rare branch"]


class Net(nn.Module):
    def __init__(self, shape, finish, traits, sparse):
        super().__init__()
        self.shape, self.finish, self.traits = shape, finish, traits
        self.body = nn.Linear(3, 4).requires_grad_("frozen" not in traits)
        self.norm = nn.BatchNorm1d(4) if "frozen norm" in traits else nn.Identity()
        self.norm.eval().requires_grad_(False)
        self.register_buffer("scale", torch.rand(4) + 0.5, persistent="buffer" in traits)
        self.table = nn.Embedding(5, 4, sparse=sparse) if "embedding" in traits else None
        self.rare = nn.Linear(4, 4) if "rare branch" in traits else None
        self.head = nn.Linear(4, math.prod(shape))
        self.double()

    def forward(self, x, ids, shift=None):
        hidden = self.norm(self.body(x)).tanh() * self.scale
        hidden = hidden if self.table is None else hidden + self.table(ids)
        hidden = hidden if shift is None else hidden + shift[:, None]
        if self.rare is not None and (ids == 0).any():
            hidden = hidden + self.rare(hidden) * (ids == 0)[:, None]
        return self.finish(self.head(hidden).reshape(len(x), *self.shape))


class Presented(nn.Module):
    """Gives a net's output in another form."""

    def __init__(self, net, form):
        super().__init__()
        self.net, self.form = net, form

    def forward(self, x, ids, shift=None):
        output = self.net(x, ids, shift)
        if self.form == "dict":
            return {"logits": output, "hidden": x}
        return output.squeeze() if self.form == "squeezed" else output


class WithTheLoss(TrainingOperator):
    def setup(self, config):
        if parameters := list(getattr(self.criterion, "parameters", list)()):
            self.optimizer.param_groups[0]["params"] += parameters


def steps_of(rows, workers, size, accumulate):
    """Return the rows of each optimizer step, without shuffling."""
    holders = sum(map(bool, sharding.shares(rows, workers, size)))
    hands = [np.arange(rank, rows, holders) for rank in range(holders)]
    count = -(-len(hands[0]) // size)
    cut = [np.split(h, np.cumsum(sharding.batch_sizes(len(h), [size] * count))) for h in hands]
    steps = [np.concatenate([each[step] for each in cut]) for step in range(count)]
    return [np.concatenate(steps[at : at + accumulate]) for at in range(0, count, accumulate)]


def plain_loss(net, task, loss, features, rows):
    output = net(*(torch.as_tensor(each[rows]) for each in features))
    value = task.call(loss, output, [torch.as_tensor(each[rows]) for each in task.plain]).mean()
    return losses.as_tuple(output)[0].sum() * 0 if value.isnan() else value  # All are ignored.


def train_plainly(net, task, features, steps, make_optimizer, clip):
    net, loss = copy.deepcopy((net, task.loss))
    parameters = [*net.parameters(), *loss.parameters()]
    optimizer = make_optimizer(parameters)

    def closure():
        optimizer.zero_grad()
        value = plain_loss(net, task, loss, features, rows)
        value.backward()
        for each in parameters:
            each.grad = None if each.grad is None else each.grad.to_dense()
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        return value

    for rows in steps * 2:  # noqa: B007
        optimizer.step(closure)
    return net, loss


def as_data(features, given, creator):
    if not creator:
        return {"x": features, "y": given}
    labels = [] if given is None else given if isinstance(given, list) else [given]
    count, several = len(features), isinstance(given, list)

    def collate(rows):
        batch = torch.utils.data.default_collate(rows)
        return batch[:count], batch[count:] if several else batch[count] if labels else None

    dataset = TensorDataset(*map(torch.as_tensor, [*features, *labels]))
    return lambda config, size: torch.utils.data.DataLoader(dataset, size, collate_fn=collate)


def compare(draw, make_task, give_loss=lambda draw, task: task.loss):
    """Train both ways. Return orca's warnings and what checks the result, or raise DataError."""
    seed, workers = draw(harness.seeds, "seed"), draw(harness.workers, "workers")
    rows, size = one_of(draw, "rows", 7, 1, 2, 3, 4, 5, 9, 13), draw(st.integers(1, 5), "batch")
    random, name = np.random.default_rng(seed), one_of(draw, "optimizer", *OPTIMIZERS)
    torch.manual_seed(seed)
    task = make_task(draw, rows=rows, random=random)
    traits = {each for each in TRAITS if flag(draw, each)}
    sparse = name == "SGD" and "rare branch" not in traits and flag(draw, "sparse")
    net = Net(task.shape, task.finish, traits, sparse)
    single = torch.is_tensor(task.finish(torch.zeros(2, *task.shape)))
    forms = (
        ["plain", "dict", "squeezed"]
        if single and task.loss.__class__ is not nn.CTCLoss
        else ["plain"]
    )
    features = [random.normal(size=(rows, 3)), random.integers(0, 5, rows)]
    features += [random.normal(size=rows)] * ("optional input" in traits)
    accumulate = 1 if name == "LBFGS" else one_of(draw, "accumulate", 1, 2, 1, 3)
    clip, loss = one_of(draw, "clip", None, 0.3), give_loss(draw, task)
    form = one_of(draw, "form", *forms) if loss is task.loss else "plain"
    subclassed = bool(list(task.loss.parameters())) or flag(draw, "operator")
    est = support.estimator(
        workers,
        model=Presented(net, form),
        optimizer=lambda model, config: OPTIMIZERS[name](model.parameters()),
        loss=loss,
        accumulate_steps=accumulate,
        max_grad_norm=clip,
        training_operator_cls=WithTheLoss if subclassed else TrainingOperator,
        ddp_options={"find_unused_parameters": True} if "rare branch" in traits else None,
    )
    data = as_data(features, task.given, flag(draw, "creator"))
    with est, orcas_warnings() as said:
        try:
            est.fit(data, 2, size, shuffle=False)
        except DataError:
            assert task.unfit
            return None, None
        found = est.evaluate(data, size)
    assert not task.unfit

    def check():
        steps = steps_of(rows, workers, size, accumulate)
        expected, trained_loss = train_plainly(net, task, features, steps, OPTIMIZERS[name], clip)
        support.assert_same_weights(est.get_model().net, expected, 1e-7)
        value = plain_loss(expected, task, trained_loss, features, slice(None)).item()
        if task.loss.reduction == "sum":
            value /= rows
        assert found == {"num_samples": rows, "val_loss": pytest.approx(value, 1e-7, 1e-7)}

    return said, check


@pytest.mark.parametrize("name", losses.NAMES)
def test_each_of_torchs_losses_trains_as_in_one_process(name):
    def case(draw):
        said, check = compare(draw, functools.partial(losses.task_for, name=name))
        if check is None:
            return "refused: the labels do not suit the loss"
        check()
        assert not said
        return RIGHT

    explore(case, 4, right=0.25)


def test_a_custom_loss_is_exact_or_warned_of():
    custom = {
        "mean": lambda o, t: (o - t).square().mean(),
        "by row": lambda o, t: (o - t).square(),
        "sum": lambda o, t: (o - t).square().sum(),
        "spread": lambda o, t: (o - t[:, 0]).square().mean(),
    }

    def case(draw):
        kind = one_of(draw, "loss", *custom, "mean")

        def make_task(draw, rows, random):
            labels = random.normal(size=rows)
            loss = nn.MSELoss(reduction="sum" if kind == "sum" else "mean")
            given = losses.with_unit_axis(draw, labels)
            return losses.Task(loss, (1,), losses.same, given, [labels[:, None]])

        said, check = compare(draw, make_task, lambda draw, task: custom[kind])
        if said:
            assert kind == "spread" and "broadcasts" in " ".join(said)
            return "warned: the loss broadcasts with labels of any shape"
        check()
        return RIGHT

    explore(case, 12, right=0.3)
