"""What ordinary LightningModules ask of their Trainer, beyond their steps."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import orca
from orca.errors import CheckpointError, WorkerError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import EarlyStopping
from tests.recipes.modules import HELD_OUT, TRAIN, by_lightning, pl, seeded
from tests.recipes.test_lightning import assert_logged, estimator, fit
from tests.support import COLUMNS, as_pandas, assert_same_weights, classes, predictions, sgd

rank_zero_only = pl.utilities.rank_zero_only
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "error:.*(different values|own rows alone)"
)
INPUTS = torch.as_tensor(HELD_OUT["x"])


class Plain(pl.LightningModule):
    def __init__(self, outputs=3):
        super().__init__()
        self.base = nn.Linear(4, 8).requires_grad_(False)
        self.head = nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.base(x))

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.125, momentum=0.9)


class Adapter(Plain):
    def __init__(self):
        super().__init__()
        self.strict_loading = False

    def state_dict(self):
        return {name: each for name, each in super().state_dict().items() if "head" in name}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_module_that_saves_only_its_head_trains_resumes_and_exports(workers, tmp_path):
    module = seeded(Adapter)
    train = classes(60)
    wanted, *_ = by_lightning(module, 3, train)
    with estimator(module, workers) as first:
        fit(first, 2, train, callbacks=EarlyStopping("epoch", 5, "max"))
        first.save(tmp_path / "head.ckpt")
    with estimator(module, workers) as second:
        second.load(tmp_path / "head.ckpt")
        fit(second, 1, train)
    torch.testing.assert_close(second.get_model()(INPUTS), wanted(INPUTS))
    rows = as_pandas(HELD_OUT)[["x"]]
    served = orca.load_model(second.export(tmp_path / "model", example=rows)).predict(rows)
    np.testing.assert_allclose(np.stack(served["prediction"]), wanted(INPUTS).detach(), atol=1e-5)


def test_early_stopping_restores_a_partial_state():
    module = seeded(Adapter)
    est = estimator(module)
    fit(est, 5, callbacks=EarlyStopping("epoch", 1, "min"))
    assert_same_weights(est.get_model(), by_lightning(module, 1)[0])


def test_strict_loading_decides_whether_a_file_may_lack_weights(tmp_path):
    bias = torch.arange(3.0)
    torch.save({"head.bias": bias, "other": bias}, tmp_path / "some.pt")
    torch.save({"other": bias}, tmp_path / "none.pt")
    module = seeded(Plain)
    with pytest.raises(CheckpointError, match="Missing key"):
        estimator(module).load(tmp_path / "some.pt")
    module.strict_loading = False
    est = estimator(module)
    est.load(tmp_path / "some.pt")
    assert torch.equal(est.get_model().head.bias, bias)
    assert torch.equal(est.get_model().head.weight, module.head.weight)
    with pytest.raises(CheckpointError, match="None of the saved weights"):
        est.load(tmp_path / "none.pt")


def test_a_plain_module_takes_back_its_own_partial_state():
    class Biased(nn.Linear):
        def state_dict(self, **options):
            return {"weight": super().state_dict(**options)["weight"]}

    model = Biased(4, 3)
    est = Estimator.from_torch(
        model=model, optimizer=sgd, loss=nn.CrossEntropyLoss(), backend="local", device="cpu"
    )
    est.fit(TRAIN)
    found = predictions(est.predict({"x": HELD_OUT["x"]}))
    np.testing.assert_allclose(est.get_model()(INPUTS).detach(), found, atol=1e-6)
    assert not torch.equal(est.get_model().bias, model.bias)


class Asks(Plain):
    def on_train_epoch_start(self):
        wrapped = self.optimizers()
        assert isinstance(wrapped, pl.core.optimizer.LightningOptimizer)
        assert wrapped.optimizer is self.optimizers(use_pl_optimizer=False)
        wrapped.param_groups[0]["lr"] /= 2

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        assert (trainer.state.fn, trainer.state.stage) == ("fit", "train")
        assert trainer.precision == "32-true" and not trainer.evaluating
        assert self.logger is None and not self.loggers and trainer.datamodule is None
        self.log("rate", self.optimizers().optimizer.param_groups[0]["lr"])
        self.log("pace", float(trainer.log_every_n_steps))
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        strategy = self.trainer.strategy
        assert self.trainer.evaluating and self.trainer.state.stage == "validate"
        strategy.barrier()
        self.log("first", float(strategy.broadcast(self.global_rank)))
        share = torch.tensor(1 / self.trainer.world_size, device=strategy.root_device)
        self.log("whole", strategy.reduce(share, reduce_op="sum"))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_optimizers_and_the_trainers_values_are_as_under_lightning(workers):
    module = seeded(Asks)
    wanted, logged, _ = by_lightning(module, 2, classes(60))
    with estimator(module, workers) as est:
        assert_logged(fit(est, 2, classes(60)), logged)
    assert_same_weights(est.get_model(), wanted)


def write_through(logger):
    logger.log_metrics({"a": 1})


@pytest.mark.parametrize(
    ("hook", "use", "message"),
    [
        ("on_train_start", lambda self: self.logger.log_hyperparams({}), "no logger"),
        ("on_after_backward", lambda self: self.trainer.logger.experiment, "no logger"),
        ("on_train_epoch_end", lambda self: write_through(self.logger), "no logger"),
        ("on_validation_end", lambda self: self.loggers[0], "no logger"),
        ("configure_optimizers", lambda self: self.trainer.datamodule.size, "no data module"),
        ("on_fit_start", lambda self: self.example_input_array.shape, "attribute 'shape'\n"),
    ],
)
def test_the_use_of_what_orca_lacks_is_explained(hook, use, message):
    with pytest.raises(WorkerError, match=message):
        fit(estimator(type("Uses", (Plain,), {hook: use})()), 1)


class OnlyFirst(Plain):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.note = None
        self.margins = []
        self.rows = 0

    def validation_step(self, batch, batch_idx):
        self.margins.append(self(batch[0])[:, 0])
        self.rows += len(batch[0])

    @rank_zero_only
    def on_validation_epoch_end(self):
        (self.folder / str(self.global_rank)).touch()
        self.log_dict({"median": torch.cat(self.margins).median(), "rows": float(self.rows)})
        self.margins.clear()
        self.rows = 0

    @rank_zero_only
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "kept"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def test_hooks_for_rank_zero_run_there_alone_and_see_all_rows_once(tmp_path):
    module = seeded(OnlyFirst, tmp_path)
    _, logged, _ = by_lightning(module, 3, classes(60))
    with estimator(module, 2) as est:
        fit(est, 2, classes(60), callbacks=EarlyStopping("epoch", 5, "max"))
        est.shutdown()
        fit(est, 1, classes(60))
    assert os.listdir(tmp_path) == ["0"]
    assert_logged(est.history, logged)


class Counts(Plain):
    def __init__(self):
        super().__init__()
        self.zeros = self.right = self.rows = 0

    def training_step(self, batch, batch_idx):
        self.zeros += (batch[1] == 0).sum() + len(batch[1])
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("zeros", self.zeros.float())

    def validation_step(self, batch, batch_idx):
        self.right += (self(batch[0]).argmax(1) == batch[1]).sum().item()
        self.rows += len(batch[1])

    def on_validation_epoch_end(self):
        self.log_dict({"accuracy": self.right / self.rows, "rows": float(self.rows)})
        self.right = self.rows = 0


@pytest.mark.parametrize("rows", [60, 3], ids=["", "with a borrowed batch"])
def test_sums_that_the_steps_keep_cover_all_workers_rows(rows):
    module = seeded(Counts)
    _, logged, _ = by_lightning(module, 2, classes(rows))
    with estimator(module, 2) as est:
        assert_logged(fit(est, 2, classes(rows)), logged)


class Peaks(Plain):
    peak = -100.0

    def validation_step(self, batch, batch_idx):
        self.peak = max(self.peak, batch[0].max().item())

    def on_validation_epoch_end(self):
        self.log("peak", self.peak)


def test_a_logged_value_that_cannot_cover_all_rows_is_refused():
    with estimator(Peaks(), 2) as est, pytest.raises(WorkerError, match="each has peak from its"):
        est.evaluate(HELD_OUT, 4)


class Staged(Plain):
    def setup(self, stage):
        self.head = nn.Linear(8, 3)
        self.scale = {"fit": 1, "test": 2, "predict": 3}[stage]

    def forward(self, x):
        return super().forward(x) * self.scale

    def on_train_epoch_end(self):
        self.log("scale", float(self.scale))

    def test_step(self, batch, batch_idx):
        self.log("output", self(batch[0]).mean())


def test_setup_runs_for_the_stages_that_it_names_and_leaves_the_trained_layers(tmp_path):
    est = estimator(seeded(Staged))
    est.fit(as_pandas(TRAIN), **COLUMNS)
    wanted = est.get_model()(INPUTS).detach()
    found = est.evaluate(HELD_OUT, info={"stage": "test"})
    assert found["output"] == pytest.approx(2 * wanted.mean().item(), abs=1e-6)
    served = orca.load_model(est.export(tmp_path / "model")).predict(as_pandas(HELD_OUT))
    for found in predictions(est.predict({"x": HELD_OUT["x"]})), np.stack(served["prediction"]):
        np.testing.assert_allclose(found, 3 * wanted, atol=1e-5)
    assert est.fit(as_pandas(TRAIN), **COLUMNS)[0]["scale"] == 1


class Predicts(Plain):
    def __init__(self, outputs, finish):
        super().__init__(outputs)
        self.finish = finish

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def predict_step(self, batch):
        return self.finish(self(batch))


@pytest.mark.parametrize(
    ("outputs", "finish"),
    [
        (1, lambda logits: logits),
        (1, lambda logits: torch.sigmoid(logits).squeeze(1).detach().cpu()),
        (2, lambda logits: logits.log_softmax(1)),
        (2, lambda logits: functional.softmax(logits, 1)),
        (2, lambda logits: logits.softmax(1)[:, 1].numpy()),
        (2, lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True)),
    ],
)
def test_a_classifier_may_predict_logits_or_probabilities(outputs, finish, tmp_path):
    rows = as_pandas({"x": TRAIN["x"], "y": TRAIN["y"] % 2})
    est = estimator(seeded(Predicts, outputs, finish), task="classification")
    est.fit(rows, **COLUMNS)
    logits = est.get_model()(torch.as_tensor(TRAIN["x"])).detach()
    wanted = logits.sigmoid()[:, 0] if outputs == 1 else logits.softmax(1)[:, 1]
    served = orca.load_model(est.export(tmp_path / "model"))
    for found in est.predict(rows).collect()[0], served.predict(rows):
        np.testing.assert_allclose(np.stack(found["probability"])[:, 1], wanted, atol=1e-5)


def test_a_classifier_that_predicts_classes_is_refused():
    rows = as_pandas({"x": TRAIN["x"], "y": TRAIN["y"] % 2})
    est = estimator(Predicts(2, lambda logits: logits.argmax(1)), task="classification")
    est.fit(rows, **COLUMNS)
    with pytest.raises(WorkerError, match="needs a score for each class"):
        est.predict(rows)
