"""What a user sees of a fit: the history, and the bar."""

import logging

import nbclient
import nbformat
import pytest
import torch

from orca.errors import WorkerError
from orca.learn.metrics import MAE
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping
from tests.support import ROOT, estimator, regression

DATA = regression(20)


class Scripted(Callback):
    def __init__(self, key, values, failure=None):
        self.key, self.values, self.failure = key, values, failure

    def after_train_epoch(self, runner):
        if runner.epochs > len(self.values):
            raise self.failure
        runner.epoch_stats[self.key] = float(self.values[runner.epochs - 1])


@pytest.mark.parametrize(("failure", "raised"), [(KeyboardInterrupt,) * 2, (OSError, WorkerError)])
def test_the_history_has_all_fits_also_after_ctrl_c_or_an_error(failure, raised, tmp_path):
    halving = {"scheduler_creator": lambda o, c: torch.optim.lr_scheduler.StepLR(o, 1, 0.5)}
    est = estimator(scheduler_step_freq="epoch", **halving)
    script = Scripted("val_loss", [5, 3, 4, 6], failure)
    assert est.history == [] and est.history.best_epoch is None
    assert est.fit(DATA, 2, callbacks=script) == est.history
    with pytest.raises(raised):
        est.fit(DATA, 9, callbacks=script)
    (other := estimator(**halving)).load(est.save(tmp_path / "m.ckpt"))
    for history in est.history, other.history:
        assert history.to_pandas()[["epoch", "lr"]].values.tolist() == [
            [epoch + 1, 0.05 / 2**epoch] for epoch in range(4)
        ]
        assert history.best_epoch == 2


@pytest.mark.parametrize("reduce_results", [True, False])
def test_the_best_epoch_is_the_one_that_early_stopping_restores(reduce_results):
    callbacks = [Scripted("score", [1, 3, 3.4, 2]), EarlyStopping("score", 2, "max", 0.5)]
    assert estimator().fit(DATA, 9, 32, False, reduce_results, callbacks=callbacks).best_epoch == 2
    assert estimator().fit(DATA, 2).best_epoch is None


def test_an_operators_own_rate_is_left_as_it_is():
    class Reports(TrainingOperator):
        def train_epoch(self, iterator, info):
            return super().train_epoch(iterator, info) | {"lr": 7.0}

    assert estimator(training_operator_cls=Reports).fit(DATA)[0]["lr"] == 7


def test_the_bar_says_what_it_waits_for_and_then_shows_the_metrics(capsys):
    estimator(metrics=MAE(), use_tqdm=True).fit(DATA, 2, validation_data=0.5)
    shown = capsys.readouterr().err
    stages = "starting the workers", "building the model", "moving data", "the first batch", "epoch"
    places = [shown.index(each) for each in stages]
    assert places == sorted(places) and "val_mae" in shown.split("\r")[-1]


def test_a_log_record_does_not_share_the_line_of_the_bar(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    log = logging.getLogger("orca")
    estimator(use_tqdm=True, initialization_hook=lambda: log.info("Ready.")).fit(DATA)
    assert "orca: Ready." in capsys.readouterr().err.splitlines() and not log.filters


CELL = ROOT / "tests/recipes/programs/curves_cell.py"


@pytest.mark.long
def test_a_notebook_shows_one_picture_of_the_curves_that_grows(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL.read_text())])
    pictures = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            pictures.append(message["content"].get("data", {}).get("image/png"))
            return super().process_message(message, *arguments)

    Watching(notebook).execute()
    shown = [each.get("data", {}).get("image/png") for each in notebook.cells[0].outputs]
    drawn = list(filter(None, pictures))
    assert len(set(drawn)) == 3 and list(filter(None, shown)) == drawn[-1:]
