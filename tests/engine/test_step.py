"""The default step: its loss asks no other rank, it compiles, and it weights any loss exactly."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from orca._training.checks import Checks
from orca._training.step import Step
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    regression,
    train_plainly,
)


class CompilesTheStep(Callback):
    def after_train_iter(self, runner):
        replica = vars(vars(runner)["_link"])["_replica"]
        step = Step(replica, Checks(replica, []), profile=False)
        context = replica.current.losses.context
        torch.compiler.reset()
        compiled = torch.compile(step.forward_and_loss, fullgraph=True, backend="eager")
        found = compiled(runner.batch, context)[2]
        torch.testing.assert_close(found, step.forward_and_loss(runner.batch, context)[2])


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"),
    reason="on this torch only the model is compiled",
)
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (regression(8), {}),
        (regression(8), {"loss": lambda output, target: (output - target).abs().mean()}),
        (classes(8), {"model": classifier, "loss": nn.CrossEntropyLoss(torch.rand(3))}),
        (classes(8), {"model": classifier, "loss": None, "task": "classification"}),
    ],
    ids=["mse", "custom", "class weights", "task"],
)
def test_forward_and_loss_compile_into_one_graph(data, options):
    assert estimator(**options).fit(data, callbacks=CompilesTheStep())[0]["batch_count"] == 1


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: functional.cross_entropy(output, target, reduction="sum") / 8,
        lambda output, target: functional.cross_entropy(output, target, ignore_index=0),
    ],
    ids=["sum", "ignored label"],
)
def test_a_custom_loss_trains_as_in_one_process(workers, loss, accumulate):
    data = classes(24)
    data["y"] = np.tile([0, 1, 2, 1, 2, 1, 0, 2], 3)
    est = estimator(workers, model=classifier, loss=loss, accumulate_steps=accumulate)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 12), loss)
    est.fit(data, batch_size=12 // workers // accumulate, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def test_a_summed_loss_is_reported_by_row_at_any_batch_size():
    data = regression(64)
    est = estimator(loss=lambda output, target: (output - target).square().sum())
    errors = est.get_model()(torch.tensor(data["x"])).detach().numpy().ravel() - data["y"]
    for batch_size in 1, 5, 64:
        found = est.evaluate(data, batch_size)["val_loss"]
        assert found == pytest.approx(np.mean(errors**2), 1e-5)


def test_a_loss_for_flat_labels_gets_them_flat(workers):
    def loss(output, target):
        return (output.squeeze(1) - target).square().mean()

    data = regression(24)
    est = estimator(workers, loss=loss)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8), loss)
    est.fit(data, batch_size=8 // workers, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def by_token(output, target):
    return functional.cross_entropy(output.flatten(0, 1), target.flatten())


def padded_after_one_batch(ignored=-100, in_first_batch=False):
    ids = torch.randint(1, 6, (16, 7), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([7, 7, 7, 7, 2, 7, 3, 7, 2, 6, 2, 7, 1, 7, 1, 7])
    lengths = lengths.flip(0) if in_first_batch else lengths
    labels = torch.where(torch.arange(7) < lengths[:, None], ids, ignored)
    return {"x": ids.numpy(), "y": labels.numpy()}


def test_padding_that_the_first_batch_lacks_is_weighted_too():
    data = padded_after_one_batch()
    est = estimator(model=nn.Embedding(6, 6), loss=by_token, accumulate_steps=4)
    expected = est.get_model()
    by_token(expected(torch.tensor(data["x"])), torch.tensor(data["y"])).backward()
    torch.optim.SGD(expected.parameters(), lr=0.05).step()
    est.fit(data, batch_size=4, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def over_tokens(ignored, reduction="mean"):
    def loss(output, target):
        scores = output.reshape(-1, 6)
        losses = functional.cross_entropy(
            scores, target.flatten(), ignore_index=ignored, reduction=reduction
        )
        return losses.mean()

    return loss


def assert_accumulates_exactly(model, loss, data):
    expected, _ = train_plainly(model, in_batches(data, 16), loss)
    est = estimator(model=model, loss=loss, accumulate_steps=4)
    est.fit(data, batch_size=4, shuffle=False)
    assert_same_weights(est.get_model(), expected)


@pytest.mark.parametrize("ignored", [-1, 0])
def test_other_padding_that_the_first_batch_lacks_is_weighted_too(ignored):
    data = padded_after_one_batch(ignored)
    assert_accumulates_exactly(nn.Embedding(6, 6), over_tokens(ignored), data)


def test_a_mean_over_tokens_shows_although_a_new_model_gives_each_the_same_loss():
    model = nn.Embedding(6, 6)
    nn.init.zeros_(model.weight)
    data = padded_after_one_batch(0, in_first_batch=True)
    assert_accumulates_exactly(model, over_tokens(0), data)


def test_unlabelled_rows_that_the_first_batch_lacks_do_not_count():
    data = {"x": np.arange(16) % 6, "y": np.arange(16) % 5}
    data["y"][[5, 6, 7, 12]] = -100
    assert_accumulates_exactly(nn.Embedding(6, 6), over_tokens(-100), data)


def test_a_mean_that_counts_its_padding_stays_a_mean_over_rows():
    data = padded_after_one_batch()
    data["y"][:4, -1] = -100
    assert_accumulates_exactly(nn.Embedding(6, 6), over_tokens(-100, "none"), data)


@pytest.mark.parametrize("loss", [over_tokens(0), over_tokens(0, "sum")], ids=["mean", "sum"])
@pytest.mark.parametrize("flat_labels", [False, True])
def test_an_output_with_one_entry_a_token_is_weighted_exactly(loss, flat_labels):
    model = nn.Sequential(nn.Embedding(6, 6), nn.Flatten(0, 1))
    data = padded_after_one_batch(0)
    expected, _ = train_plainly(model, in_batches(data, 16), loss)
    batches = [tuple(map(torch.tensor, batch)) for batch in in_batches(data, 4)]
    if flat_labels:
        batches = [(x, y.flatten()) for x, y in batches]
    est = estimator(model=model, loss=loss, accumulate_steps=4)
    est.fit(lambda config: batches)
    assert_same_weights(est.get_model(), expected)


def test_a_sum_that_only_the_second_rank_can_see_counts():
    def loss(output, target):
        return (output.squeeze(1) - target).relu().sum()

    data = regression(8)
    data["y"] = np.tile(np.float32([9, -9]), 4)  # Each loss of rank 0 is zero.
    est = estimator(2, loss=loss)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8), loss)
    est.fit(data, batch_size=4, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def test_new_workers_keep_the_denominator_that_the_first_batch_showed():
    def loss(output, target):
        return functional.cross_entropy(output.flatten(0, 1), target.flatten(), ignore_index=0)

    est = estimator(model=nn.Embedding(6, 6), loss=loss)
    est.fit(padded_after_one_batch(0, in_first_batch=True), batch_size=4, shuffle=False)
    est.shutdown()
    data = padded_after_one_batch(0)
    expected = loss(est.get_model()(torch.tensor(data["x"])), torch.tensor(data["y"]))
    assert est.evaluate(data, 4)["val_loss"] == pytest.approx(expected.item(), 1e-5)


def test_a_checkpoint_says_nothing_of_another_estimators_loss(tmp_path):
    data = regression(8)
    first = estimator(loss=lambda output, target: (output - target).square().sum())
    first.fit(data)
    second = estimator(loss=lambda output, target: (output - target).square().mean())
    second.load(first.save(tmp_path / "summed.ckpt"))
    assert second.evaluate(data, 4)["val_loss"] == pytest.approx(first.evaluate(data)["val_loss"])


class Tagger(nn.Module):
    """Returns its own mean over labelled tokens, as Hugging Face's models do."""

    def __init__(self, skipped):
        super().__init__()
        self.scores = nn.Embedding(6, 6)
        self.skipped = skipped

    def forward(self, ids, labels):
        logits = self.scores(ids)
        scored = logits[:, : ids.shape[1] - self.skipped].flatten(0, 1)
        loss = functional.cross_entropy(scored, labels[:, self.skipped :].flatten())
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize("skipped", [0, 1], ids=["tokens", "next tokens"])
def test_a_models_own_mean_over_tokens_is_weighted_by_them(skipped):
    ids = torch.randint(6, (8, 7), generator=torch.Generator().manual_seed(0))
    labels = torch.where(
        torch.arange(7) < torch.tensor([2, 7, 3, 7, 2, 6, 2, 7])[:, None], ids, -100
    )
    est = estimator(2, model=Tagger(skipped), loss=None)
    expected = est.get_model()
    loss = expected(ids, labels)["loss"]
    loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.05).step()

    def batches(config, batch_size):
        return [{"ids": row, "labels": wanted} for row, wanted in zip(ids, labels, strict=True)]

    def creator(config, batch_size):
        return torch.utils.data.DataLoader(batches(config, batch_size), batch_size)

    history = est.fit(creator, batch_size=4)
    assert history[0]["train_loss"] == pytest.approx(loss.item(), 1e-5)
    assert_same_weights(est.get_model(), expected)
