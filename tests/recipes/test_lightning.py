"""A LightningModule gives on orca's loop what it gives on Lightning's."""

import argparse
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import orca
from orca.errors import WorkerError
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.engine.test_resumption import resume_from
from tests.recipes.modules import (
    FORMS,
    HELD_OUT,
    STEP_ROWS,
    TRAIN,
    Classifier,
    by_lightning,
    one_cycle,
    pl,
    seeded,
)
from tests.support import (
    COLUMNS,
    as_pandas,
    as_spark,
    assert_same_weights,
    classes,
    predictions,
    sgd,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "error:.*(different values|own rows alone)"
)


def estimator(module, workers=1, **options):
    where = {"backend": "local", "workers_per_node": workers, "device": "cpu", "seed": 0}
    return Estimator.from_lightning(module, **where | options)


def fit(est, epochs, train=TRAIN, **options):
    rows = STEP_ROWS // est.num_workers
    return est.fit(train, epochs, rows, validation_data=HELD_OUT, shuffle=False, **options)


def assert_logged(history, wanted):
    assert len(history) == len(wanted)
    for found, logged in zip(history, wanted, strict=True):
        assert {key: found.get(key) for key in logged} == pytest.approx(logged, abs=2e-5)


@pytest.mark.parametrize(
    ("form", "workers"),
    [(None, 1), *((each, 1) for each in FORMS), ("a monitor by steps", 2), ("one cycle", 3)],
)
def test_the_weights_and_the_logged_values_are_lightnings(form, workers):
    module, train = seeded(Classifier, FORMS.get(form)), classes(60)
    wanted, logged, _ = by_lightning(module, 3, train)
    with estimator(module, workers) as est:
        assert_logged(fit(est, 3, train), logged)
        assert_same_weights(est.get_model(), wanted)


@pytest.mark.parametrize("options", [{}, {"ddp_options": {"bucket_cap_mb": 1}}], ids=["", "DDP"])
def test_a_borrowed_batch_leaves_no_trace_in_logs_metrics_or_lists(options):
    module, train = seeded(), classes(3)
    wanted, logged, _ = by_lightning(module, 2, train)
    with estimator(module, 3, **options) as est:
        assert_logged(fit(est, 2, train), logged)
        assert_same_weights(est.get_model(), wanted)


def test_accumulation_clipping_and_max_steps_count_as_in_lightning():
    module, train = seeded(Classifier, one_cycle), classes(72)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "max_steps": 6}
    wanted, logged, _ = by_lightning(module, 5, train, **options)
    est = estimator(module, accumulate_steps=2, max_grad_norm=0.2)
    assert_logged(fit(est, 5, train, max_steps=6), logged)
    assert_same_weights(est.get_model(), wanted)


class Traced(Classifier):
    calls = []


HOOKS = [
    name
    for name in dir(pl.LightningModule)
    if name.startswith(("on_fit", "on_train", "on_validation", "on_before", "on_after"))
    if "model" not in name and name != "on_before_batch_transfer"
]


def traced(name):
    def hook(self, *arguments, **keywords):
        Traced.calls.append((name, self.current_epoch, self.global_step, self.training))
        return getattr(Classifier, name)(self, *arguments, **keywords)

    return hook


for each in HOOKS:
    setattr(Traced, each, traced(each))


def test_the_hooks_run_in_lightnings_order_and_see_its_counts():
    module = seeded(Traced)
    by_lightning(module, 2)
    wanted, Traced.calls = Traced.calls, []
    fit(estimator(module), 2)
    assert Traced.calls == wanted and {call[0] for call in wanted} == set(HOOKS)


def test_two_fits_go_on_but_a_schedule_by_the_fits_length_begins_anew():
    module = seeded(Classifier, lambda _, o: ([o], [torch.optim.lr_scheduler.StepLR(o, 1, 0.5)]))
    once, twice = estimator(module), estimator(module)
    fit(once, 3), fit(twice, 1), twice.shutdown(), fit(twice, 2)
    assert_same_weights(once.get_model(), twice.get_model(), tolerance=0)
    assert twice.history == once.history

    class Rates(Callback):
        def before_train_epoch(self, runner):
            rates.append(runner.optimizer.param_groups[0]["lr"])

    est, rates = estimator(seeded(Classifier, one_cycle)), []
    fit(est, 2, callbacks=Rates()), fit(est, 2, callbacks=Rates())
    assert rates[:2] == rates[2:] and rates[0] == pytest.approx(0.3 / 25)


@pytest.mark.filterwarnings("ignore:.*starts from its beginning")
def test_a_schedule_that_resumes_with_other_steps_ends_with_the_fit(tmp_path):
    module = seeded(Classifier, one_cycle)
    estimator(module).fit(TRAIN, 4, 12, callbacks=ModelCheckpoint(tmp_path / "all" / "{epoch}"))
    folder = resume_from(tmp_path / "all" / "epoch=2.ckpt", tmp_path / "resumed")
    found = estimator(module, model_dir=folder).fit(TRAIN, 4, 20, resume=True)
    wanted = estimator(module).fit(TRAIN, 4, 20)
    assert [each["lr"] for each in found[2:]] == pytest.approx([e["lr"] for e in wanted[2:]])


@pytest.mark.variants
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps),
        lambda optimizer, steps: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps // 2),
    ],
    ids=["one cycle", "warm-up"],
)
@pytest.mark.parametrize("order", [1, -1], ids=["plateau last", "plateau first"])
def test_a_schedule_beside_a_plateau_is_stretched_when_a_run_is_extended(schedule, order, tmp_path):
    def configure(module, optimizer):
        by_steps = schedule(optimizer, module.trainer.estimated_stepping_batches)
        # No epoch counts as better than the first, so every second one halves the rate.
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.99)
        configs = [
            {"scheduler": by_steps, "interval": "step"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]
        return [optimizer], configs[::order]

    class Rates(Callback):
        def before_train_iter(self, runner):
            found.append(runner.optimizer.param_groups[0]["lr"])

    class TheirRates(Classifier):
        def on_train_batch_start(self, batch, index):
            wanted.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    found, wanted = [], []
    by_lightning(seeded(TheirRates, configure), 7)
    module = seeded(Classifier, configure)
    fit(estimator(module, model_dir=tmp_path), 4, resume=True)
    fit(estimator(module, model_dir=tmp_path), 7, resume=True, callbacks=Rates())
    assert found == pytest.approx(wanted[len(wanted) * 4 // 7 :])


class Anneals(Classifier):
    def __init__(self):
        super().__init__()
        self.knobs = {"heat": 0}

    def on_train_epoch_start(self):
        self.knobs["heat"] = self.current_epoch + 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["knobs"] = self.knobs

    def on_load_checkpoint(self, checkpoint):
        self.knobs = checkpoint["knobs"]


def test_early_stopping_restores_what_the_module_adds_to_a_checkpoint():
    est = estimator(seeded(Anneals))
    assert len(fit(est, 9, callbacks=EarlyStopping("epoch", 2, "min"))) == 3
    assert est.get_model().knobs == {"heat": 1}


class Dies(Callback):
    def __init__(self, mark):
        self.mark = str(mark)

    def after_train_iter(self, runner):
        if (runner.global_step, runner.rank) == (9, 1) and not os.path.exists(self.mark):
            open(self.mark, "w").close()
            os._exit(1)


def test_a_lost_worker_changes_no_bit_and_no_logged_value(tmp_path, monkeypatch):
    monkeypatch.setattr("orca._driver.driver.SNAPSHOT_SECONDS", 0)
    module, results = seeded(Classifier, one_cycle), []
    for callbacks in ([], [Dies(tmp_path / "died")]):
        with estimator(module, 2) as est:
            results.append((fit(est, 3, callbacks=callbacks), est.get_model()))
    assert (tmp_path / "died").exists() and results[0][0] == results[1][0]
    assert_same_weights(results[0][1], results[1][1], tolerance=0)


class Keeps(Classifier):
    note = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = self.note or "kept"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def test_one_of_lightnings_checkpoints_loads_and_trains_on(tmp_path):
    module = seeded(Keeps, FORMS["a monitor"])
    module.hparams.update(given=argparse.Namespace(a=1), layer=nn.ReLU())
    wanted, *_ = by_lightning(module, 4)
    by_lightning(module, 2)[2].save_checkpoint(tmp_path / "theirs.ckpt")
    est = estimator(module)
    est.load(Estimator.latest_checkpoint(tmp_path))
    est.save(tmp_path / "ours.ckpt")
    (est := estimator(module)).load(tmp_path / "ours.ckpt")
    assert [each["epoch"] for each in fit(est, 2)] == [3, 4]
    assert_same_weights(est.get_model(), wanted)
    assert est.get_model().note == "kept"


def test_evaluate_runs_either_step_beside_orcas_metrics(workers):
    with estimator(module := seeded(), workers, metrics=Accuracy()) as est:
        logits = module.eval()(torch.as_tensor(HELD_OUT["x"]))
        found = est.evaluate(HELD_OUT, 4)
        loss = nn.functional.cross_entropy(logits, torch.as_tensor(HELD_OUT["y"]))
        assert found["val_loss"] == pytest.approx(loss.item())
        assert found["Accuracy"] == (logits.argmax(1).numpy() == HELD_OUT["y"]).mean()
        assert est.evaluate(HELD_OUT, info={"stage": "test"})["test_rows"] == 25


class Bare(Classifier):
    def on_predict_start(self):
        self.scale = 2

    def predict_step(self, batch, batch_idx):
        return self(batch).softmax(1) * self.scale


class Unpacks(Bare):
    def predict_step(self, batch):
        x, _ = batch
        return self(x).softmax(1) * self.scale


class Indexes(Bare):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0]).softmax(1) * self.scale


@pytest.mark.parametrize("kind", [Classifier, Bare, Unpacks, Indexes])
def test_predict_and_an_export_run_predict_step(kind, tmp_path):
    est, rows = estimator(seeded(kind)), as_pandas(HELD_OUT)
    est.fit(as_pandas(TRAIN), callbacks=EarlyStopping("f1", mode="max"), **COLUMNS)
    model = est.get_model().eval()
    assert type(model) is kind and "log" not in vars(model) and model._trainer is None
    wanted = model(torch.as_tensor(HELD_OUT["x"])).detach()
    wanted = wanted if kind is Classifier else wanted.softmax(1) * 2
    served = orca.load_model(est.export(tmp_path / "model")).predict(rows)["prediction"]
    for found in (predictions(est.predict({"x": HELD_OUT["x"]}, 2)), np.stack(served)):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.variants
@pytest.mark.parametrize("kind", [Classifier, Bare])
def test_onnx_warns_only_of_a_module_that_predicts_in_its_own_way(kind, tmp_path, recwarn):
    pytest.importorskip("onnxruntime")
    (est := estimator(seeded(kind))).fit(as_pandas(TRAIN), **COLUMNS)
    est.export(tmp_path / "m.onnx", format="onnx")
    assert any("the network alone" in str(each.message) for each in recwarn) == (kind is Bare)


def test_it_trains_on_ray_and_transforms_in_spark(spark):
    module, train = seeded(Unpacks), classes(60)
    wanted, *_ = by_lightning(module, 1, train)
    with estimator(module, 2, backend="pytorch") as est:
        est.fit(df := as_spark(spark, train, [60]), 1, 6, shuffle=False, **COLUMNS)
    found = [row.prediction for row in est.transform(df).collect()]
    scores = wanted(torch.as_tensor(train["x"])).softmax(1).detach() * 2
    np.testing.assert_allclose(found, scores, atol=1e-5)


@pytest.mark.parametrize(
    "hook", ["optimizer_step", "configure_callbacks", "train_dataloader", "training_epoch_end"]
)
def test_a_hook_that_would_not_run_is_refused_by_name(hook):
    kind = type("Odd", (Classifier,), {hook: lambda self: None})
    with pytest.raises(ValueError, match=f"would not run.*\n  {hook}: "):
        estimator(kind())
    with pytest.raises(WorkerError, match=hook):
        estimator(lambda config: kind()).fit(TRAIN)


def test_other_mistakes_are_named():
    (manual := Classifier()).automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        estimator(manual)
    with pytest.raises(TypeError, match=r"takes a LightningModule.*Linear"):
        estimator(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="takes no optimizer"):
        estimator(Classifier(), optimizer=sgd)
    with pytest.warns(UserWarning, match=r"ignores Classifier.training_step"):
        Estimator.from_torch(model=Classifier(), optimizer=sgd)
    est = estimator(Classifier(one_cycle))
    with pytest.raises(WorkerError, match=r"estimated_stepping_batches needs.*max_steps"):
        est.fit(lambda config, batch_size: iter([tuple(map(torch.as_tensor, TRAIN.values()))]))
    with pytest.raises(WorkerError, match="watches 'val_loss', which was not logged"):
        estimator(Classifier(FORMS["a monitor"])).fit(TRAIN)


@pytest.mark.filterwarnings("error:.*training_step")
def test_from_torch_takes_a_module_without_a_training_step_in_silence():
    class Plain(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

    assert isinstance(Estimator.from_torch(model=Plain(), optimizer=sgd).get_model(), Plain)


class Gathers(Classifier):
    """Lists by batch and by row, a list that is no output, and an optimizer that gains a group."""

    def __init__(self):
        super().__init__()
        self.kept, self.losses, self.net.labels = {"val": []}, [], []

    def forward(self, x):
        return self.net(x) * (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        self.losses.append(loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
        return loss * min(len(self.losses) / 12, 1)

    def on_train_batch_end(self, *arguments):
        self.losses[-1] = self.losses[-1].item()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.net[0].parameters(), "lr": 0.01})

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, 0.1, "value")

    def on_train_epoch_end(self):
        self.log("lowest_step", float(len(self.losses) > 0))

    def shared(self, batch):
        return self(batch[0])

    def validation_step(self, batch):
        self.kept["val"].append(self.shared(batch))
        self.net.labels.extend(batch[1].tolist())

    def on_validation_epoch_end(self):
        right = torch.cat(self.kept["val"]).argmax(1) == torch.tensor(self.net.labels)
        self.log_dict({"right": right.float().mean(), "seen": float(len(right))})

    def predict_step(self, batch):
        assert self.trainer.predicting
        return self.shared(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.net[3].parameters(), 0.1, momentum=0.9)


def test_lists_groups_and_counts_last_over_workers_fits_and_exports(tmp_path):
    module, train = seeded(Gathers), classes(60)
    wanted, logged, _ = by_lightning(module, 3, train)
    with estimator(module, 2) as est:
        fit(est, 2, train), est.shutdown(), fit(est, 1, train)
    assert_logged(est.history, logged)
    assert_same_weights(est.get_model(), wanted)
    rows = as_pandas(HELD_OUT)[["x"]]
    served = orca.load_model(est.export(tmp_path / "model", example=rows)).predict(rows)
    for found in predictions(est.predict(HELD_OUT, 3)), np.stack(served["prediction"]):
        np.testing.assert_allclose(found, wanted(torch.tensor(HELD_OUT["x"])).detach(), atol=1e-4)
    est.shutdown()
