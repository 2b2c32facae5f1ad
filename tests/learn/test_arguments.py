"""Every argument takes effect, or says that it does not."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from orca.errors import DataError, WorkerError
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, ModelCheckpoint
from tests.support import (
    COLUMNS,
    adam,
    as_pandas,
    assert_same_weights,
    estimator,
    noisy_mlp,
    predictions,
    regression,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = regression(64)
ROWS = TensorDataset(*map(torch.as_tensor, DATA.values()))


def batches(est, data, **keywords):
    return est.fit(data, **keywords)[0]["batch_count"]


def test_a_creator_finds_the_batch_size_in_its_config_only_if_it_was_passed(workers):
    est = estimator(workers)

    def creator(config):
        return DataLoader(ROWS, config.get("batch_size", 8))

    counts = [batches(est, creator, **given) * workers for given in ({"batch_size": 32}, {})]
    assert counts == [2, 8]
    with pytest.warns(UserWarning, match="takes 8 rows at a time, so batch_size=16 has no effect"):
        est.evaluate(lambda config: DataLoader(ROWS, 8), 16)
    with pytest.raises(DataError, match="takes 8 rows at a time, so batch_size=16 has no effect"):
        est.fit(lambda config: DataLoader(ROWS, 8), batch_size=16)


def test_a_creators_default_is_not_silently_taken_for_the_batch_size():
    assert batches(estimator(), lambda config, rows=ROWS: rows, batch_size=16) == 4
    assert batches(estimator(), lambda config, batch=2: DataLoader(ROWS, batch)) == 2
    assert batches(estimator(), lambda config, fold=0: [ROWS][fold], batch_size=16) == 4
    assert batches(estimator(), lambda config, n=16: DataLoader(ROWS, n)) == 4
    with pytest.raises(WorkerError, match="'n' may or may not be the batch size"):
        estimator().fit(lambda config, n=16: iter(DataLoader(ROWS, n)), batch_size=8)


def test_registered_data_follows_each_calls_batch_size():
    class Registers(TrainingOperator):
        def setup(self, config):
            self.register_data(train_loader=ROWS, validation_loader=DataLoader(ROWS, 8))

    est = estimator(training_operator_cls=Registers)
    assert [batches(est, None, batch_size=size) for size in (4, 32)] == [16, 2]
    with pytest.warns(UserWarning, match="registered DataLoader takes 8 rows"):
        est.evaluate(None, 4)


def test_resume_goes_on_within_an_epoch_that_max_steps_cut(tmp_path):
    for steps in (3, 6, 6, 11):
        est = estimator(model=noisy_mlp, model_dir=tmp_path)
        history = est.fit(DATA, 2, 8, max_steps=steps, resume=True)
        calm = estimator(model=noisy_mlp)
        assert history == calm.fit(DATA, 2, 8, max_steps=steps)
        assert_same_weights(est.get_model(), calm.get_model(), tolerance=0)


def test_a_stopped_run_goes_on_only_with_more_epochs_and_else_says_so(tmp_path):
    class Stops(Callback):
        def after_train_epoch(self, runner):
            runner.stop = runner.epochs == 2

    def fit(epochs):
        return estimator(model_dir=tmp_path).fit(DATA, epochs, callbacks=[Stops()], resume=True)

    assert len(fit(4)) == 2
    with pytest.warns(UserWarning, match="stopped this run in epoch 2"):
        assert len(fit(4)) == 2
    assert fit(5) == estimator().fit(DATA, 5)


def test_a_files_null_policy_is_only_a_default_and_refuses_no_creator(tmp_path):
    table, first = as_pandas(DATA), estimator(handle_invalid="skip", dtypes={"y": torch.float32})
    first.fit(table, **COLUMNS)
    strict, unsaid, holed = (
        estimator(handle_invalid="error"),
        estimator(),
        table.assign(y=table.y.shift()),
    )
    for est in (strict, unsaid):
        est.load(first.save(tmp_path / "m"))
        assert est.evaluate(lambda config: ROWS)["num_samples"] == 64
    with pytest.raises(DataError, match="has a null"):
        strict.evaluate(holed)
    with pytest.warns(UserWarning, match="Skipped 1 of 64"):
        unsaid.evaluate(holed)


def test_a_misspelt_key_is_warned_of_in_scoring_but_not_that_of_a_label():
    table = as_pandas(DATA)
    estimator(dtypes={"y": torch.float32}).predict(table, feature_cols="x")
    est = estimator(dtypes={"xx": torch.float32})
    with pytest.warns(UserWarning, match="dtypes names 'xx'.*Did you mean 'x'"):
        est.evaluate(table, **COLUMNS)
    with pytest.warns(UserWarning, match="dtypes names 'xx'"):
        est.predict(table, feature_cols="x")


def test_last_ckpt_lies_above_the_folders_that_are_named_by_epoch(tmp_path):
    estimator().fit(DATA, 2, callbacks=[ModelCheckpoint(tmp_path / "{epoch}" / "m")])
    assert sorted(os.listdir(tmp_path)) == ["epoch=1", "epoch=2", "last.ckpt"]


def test_latest_checkpoint_and_resume_agree_when_an_old_file_is_touched(tmp_path):
    estimator(model_dir=tmp_path).fit(DATA, 3)
    os.utime(tmp_path / "checkpoint-000001.ckpt", (2**32, 2**32))
    assert Estimator.latest_checkpoint(tmp_path).endswith("000003.ckpt")
    est = estimator(model_dir=tmp_path)
    est.fit(DATA, 1, resume=True)
    assert est.get_state_dict()["epoch"] == 3


def test_a_schedule_that_has_run_out_is_warned_of():
    with pytest.warns(UserWarning, match='rate to about 0.*scheduler_step_freq="epoch"'):
        estimator(scheduler_creator=lambda o, c: lr_scheduler.StepLR(o, 3)).fit(DATA, 3, 8)
    est = estimator(scheduler_creator=lambda o, c: lr_scheduler.LinearLR(o, 1, 0, 16))
    est.fit(DATA, 2, 8)
    with pytest.warns(UserWarning, match="rate to about 0"):
        est.fit(DATA, 1, 8)
    warming = {"scheduler_creator": lambda o, c: lr_scheduler.LambdaLR(o, lambda epoch: epoch / 2)}
    estimator(**warming, scheduler_step_freq="epoch").fit(DATA, 2, 8)


@pytest.mark.parametrize("form", [dict, as_pandas])
def test_replacing_a_prediction_is_warned_of(workers, form):
    with pytest.warns(UserWarning, match="has a 'prediction' already"):
        shards = estimator(workers).predict(
            form({**DATA, "prediction": np.zeros(64)}), feature_cols="x"
        )
    assert predictions(shards).any()


def test_pandas_columns_may_be_named_by_numbers():
    table = pd.DataFrame(np.column_stack([*DATA.values(), np.ones(64)]))
    est = estimator(dtypes={0: torch.float32}, handle_invalid={1: 0})
    found = est.fit(table, feature_cols=table.columns[:4], label_cols=4, weight_col=5)
    assert found[0]["train_loss"] == pytest.approx(estimator().fit(DATA)[0]["train_loss"])


def test_overlapping_calls_of_one_estimator_both_train():
    est = estimator()
    with ThreadPoolExecutor(2) as pool:
        histories = list(pool.map(lambda _: est.fit(DATA, 2), range(2)))
    assert sorted(entry["epoch"] for each in histories for entry in each) == [1, 2, 3, 4]


def test_seeded_estimators_on_two_threads_each_give_the_seeds_weights():
    def fit(_=None):
        est = estimator(model=noisy_mlp, optimizer=adam)
        est.fit(DATA, 10, 8)
        return est.get_model()

    with ThreadPoolExecutor(2) as pool:
        for model in list(pool.map(fit, range(2))):
            assert_same_weights(model, fit(), tolerance=0)


def test_another_thread_gets_its_turn_while_a_fit_goes_on():
    began, est = threading.Event(), estimator()

    class Waits(Callback):
        def after_train_epoch(self, runner):
            began.set()
            runner.stop = looked.done()

    with ThreadPoolExecutor(1) as pool:
        looked = pool.submit(lambda: began.wait() and est.get_model())
        assert len(est.fit(DATA, 100_000, callbacks=[Waits()])) < 100_000
    assert isinstance(looked.result(), torch.nn.Sequential)
