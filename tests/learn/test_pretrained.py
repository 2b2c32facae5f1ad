"""A task's default rate suits pretrained weights where they train, and new ones elsewhere."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import estimator, regression

DATA = regression(8)
USUAL = 0.005
GENTLE = 0.00005


def deep(config=None):
    """A body of eight blocks, and a head."""
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(8)]
    return nn.Sequential(nn.Sequential(*blocks), nn.Linear(4, 1))


def trained(config=None):
    model = deep()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    features = torch.tensor(DATA["x"])
    sum((block(features) * features).mean() for block in model[0]).backward()
    optimizer.step()
    return model


def frozen(config=None):
    model = trained()
    model[0].requires_grad_(False)
    return model


def drawn_at_random(config=None):
    model = deep()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    return model


def level(optimizer, config, total_steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1)


def with_defaults(model, task="regression", **options):
    return estimator(model=model, task=task, optimizer=None, loss=None, **options)


def rates(est, data=DATA, epochs=1, **arguments):
    """Return each epoch's rate. A fit of one step takes it at the schedule's peak."""
    return pytest.approx([each["lr"] for each in est.fit(data, epochs, **arguments)])


class Thaws(Callback):
    def before_train_epoch(self, runner):
        runner.model.requires_grad_(runner.epochs > 0)
        runner.model[1].requires_grad_()


@pytest.mark.parametrize("scheduler", [None, level])
@pytest.mark.parametrize(
    ("model", "expected"),
    [(deep, USUAL), (drawn_at_random, USUAL), (frozen, USUAL), (trained, GENTLE)],
)
def test_the_rate_goes_by_the_weights_that_the_run_began_with(model, expected, scheduler, tmp_path):
    est = with_defaults(model(), scheduler_creator=scheduler)
    assert rates(est) == [expected]
    est.shutdown()
    assert rates(est) == [expected]
    other = with_defaults(model, scheduler_creator=scheduler)
    other.load(est.save(tmp_path / "model.ckpt"))
    assert rates(other) == [expected]


def test_a_given_rate_is_obeyed():
    assert rates(with_defaults(trained, config={"lr": 0.01})) == [0.01]


def test_loaded_weights_are_pretrained_and_stay_so(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "weights.pt")
    est = with_defaults(deep)
    est.load(tmp_path / "weights.pt")
    assert rates(est) == [GENTLE]
    other = with_defaults(deep)
    other.load(est.save(tmp_path / "model.ckpt"))
    assert rates(other) == [GENTLE]


def test_the_rate_falls_before_the_first_step_of_thawed_weights():
    assert rates(with_defaults(frozen), epochs=2, callbacks=[Thaws()]) == [USUAL, GENTLE / 2]


def test_a_thaw_under_the_users_scheduler_needs_a_rate():
    est = with_defaults(frozen, scheduler_creator=level)
    with pytest.raises(WorkerError, match=r'would destroy them.*config=\{"lr"'):
        est.fit(DATA, 2, callbacks=[Thaws()])


@pytest.mark.long
def test_a_model_of_transformers_is_known_alone_and_within_another(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    settings = transformers.BertConfig(vocab_size=4, num_hidden_layers=1, **sizes)
    transformers.BertModel(settings).save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification

    class Wrapper(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.head = nn.Linear(8, 2)
            self.encoder = transformers.AutoModel.from_pretrained(tmp_path)

        def forward(self, ids):
            return self.head(self.encoder(ids).pooler_output)

    def head_only(config):
        model = auto.from_pretrained(tmp_path)
        model.base_model.requires_grad_(False)
        return model

    def fresh(config):
        return auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path))

    data = {"x": torch.arange(4).reshape(4, 1), "y": torch.tensor([0, 1, 0, 1])}
    cases = [(auto.from_pretrained(tmp_path), GENTLE), (Wrapper, GENTLE)]
    for model, expected in [*cases, (head_only, USUAL), (fresh, USUAL)]:
        assert rates(with_defaults(model, "classification"), data) == [expected]
