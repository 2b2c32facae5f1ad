"""Seeded runs through the public API. Add new ones freely, but leave the recorded as they are."""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from orca import OrcaContext
from orca.compat.raysgd import BATCH_SIZE, TorchTrainer
from orca.learn import metrics
from orca.learn.pytorch import TrainingOperator
from tests import support
from tests.released import parts


def estimator(workers, model=parts.regressor, **options):
    """Make every estimator of these tests. ``tests.support`` chooses the back end."""

    def create(config):
        # Not in an initialization_hook, which makes each estimator start new processes.
        torch.set_num_threads(1)
        return model(config)

    fixed = {"model": create, "optimizer": parts.sgd, "loss": nn.MSELoss(), "seed": 7}
    return support.estimator(workers, **(fixed | options))


@dataclasses.dataclass(frozen=True)
class Run:
    function: Callable
    workers: int
    on_cluster: bool
    precision: str


RUNS = {}


def run_on(*counts, cluster=False, precision="32"):
    def register(function):
        for workers in counts:
            RUNS[f"{function.__name__}-{workers}"] = Run(function, workers, cluster, precision)
        return function

    return register


def weights_of(trainer):
    return dict(trainer.get_model().state_dict())


def fitted(est, *arguments, **keywords):
    with est:
        history = est.fit(*arguments, **keywords)
        return {"history": list(history), "weights": weights_of(est)}


@run_on(1, 2, 3)
def dropout_batch_norm_adam_scheduler(workers):
    options = {"model": parts.normalised, "optimizer": parts.adam, "scheduler_creator": parts.decay}
    data, unseen = parts.regression(70), parts.regression(11, 1)
    with estimator(workers, **options, metrics=metrics.MAE()) as est:
        history = [*est.fit(data, 2, 8), *est.fit(data, 1, 8, reduce_results=False)]
        return {
            "history": history,
            "weights": weights_of(est),
            "evaluation": est.evaluate(unseen, 4),
            "predictions": torch.as_tensor(support.predictions(est.predict(unseen, 4))),
        }


@run_on(1, 3)
def class_weights_accumulation_clipping(workers):
    est = estimator(
        workers,
        model=parts.classifier,
        loss=nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 3.0])),
        accumulate_steps=3,
        max_grad_norm=0.5,
        metrics=[metrics.Accuracy(), metrics.F1Score()],
    )
    return fitted(est, parts.classes(83), 2, 4, validation_data=parts.classes(17, 1))


@run_on(1, 2)
def embeddings_with_skipped_rows(workers):
    row = np.arange(61)
    price = np.where(row % 9 == 4, np.nan, parts.numbers(61))
    user = pd.array([None if each % 13 == 6 else each % 7 for each in row], "Int64")
    frame = pd.DataFrame({"user": user, "item": row % 5, "price": price, "stars": row % 4 / 2})
    est = estimator(workers, model=parts.recommender, optimizer=parts.adam, handle_invalid="skip")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        return fitted(est, frame, 2, 8, feature_cols=["user", "item", "price"], label_cols="stars")


@run_on(1, 2)
def weighted_rows(workers):
    data = parts.regression(53)
    frame = pd.DataFrame({"x": list(data["x"]), "y": data["y"], "w": np.arange(53) % 4 / 2})
    columns = {"feature_cols": "x", "label_cols": "y", "weight_col": "w"}
    return fitted(estimator(workers), frame, 2, 6, **columns, validation_data=frame[:14])


@run_on(1, 2)
def spilled_rows_with_validation(workers):
    est = estimator(workers, worker_memory=900, metrics=metrics.MSE())
    return fitted(est, parts.regression(203), 2, 8, validation_data=parts.regression(131, 1))


@run_on(1, 3)
def creator_of_a_loader(workers):
    def loader(config, batch_size):
        return DataLoader(parts.dataset(config["rows"]), batch_size, shuffle=True)

    return fitted(estimator(workers, config={"rows": 47}), loader, 2, 5)


@run_on(2)
def creator_of_a_dataset(workers):
    return fitted(estimator(workers), lambda config: parts.dataset(47), 3, 5, max_steps=12)


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        x, y = batch
        output = self.model(x + torch.rand_like(x) / 8)
        loss = self.criterion(output, y.reshape(output.shape))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"train_loss": loss.item(), "num_samples": len(x), "step": batch_info["global_step"]}


@run_on(1, 2, 3)
def custom_train_batch(workers):
    est = estimator(workers, training_operator_cls=OwnStep, scheduler_creator=parts.decay)
    return fitted(est, parts.regression(37), 2, 6)


@run_on(1, 2, precision="bf16")
def bf16(workers):
    return fitted(estimator(workers, precision="bf16"), parts.regression(45), 2, 8)


@run_on(1, 2)
def convolution(workers):
    est = estimator(workers, model=parts.convolution, loss=nn.CrossEntropyLoss())
    return fitted(est, {"x": parts.numbers(29, 2, 6, 6), "y": np.arange(29) % 3}, 2, 4)


@run_on(3)
def fewer_rows_than_workers(workers):
    data = parts.regression(2)
    return fitted(estimator(workers), data, 3, 4, validation_data=parts.regression(1, 1))


@run_on(1, 2, cluster=True)
def spark_scalar_columns(workers):
    # The types alternate in runs, so that packing by type must restore the columns' order.
    kinds = ["float"] * 3 + ["double"] * 4 + ["int"] + ["float"] * 4
    columns = [
        f"cast(((id * {3 + 2 * index} + {index}) % 17 - 8) / 4 as {kind}) as c{index}"
        for index, kind in enumerate(kinds)
    ]
    rows = OrcaContext.get_spark_session().range(0, 59, 1, 3)
    frame = rows.selectExpr(*columns, "cast(id % 5 / 4 as float) as y")
    est = estimator(workers, model=parts.wide)
    return fitted(est, frame, 2, 8, feature_cols=frame.columns[:-1], label_cols="y")


def raysgd_trainer(workers):
    """RaySGD has no ``seed``: the creator's own fixes the run."""

    def model(config):
        torch.set_num_threads(1)
        torch.manual_seed(7)
        return parts.normalised()

    return TorchTrainer(
        model_creator=model,
        data_creator=lambda config: (parts.dataset(60), parts.dataset(13, 1)),
        optimizer_creator=parts.adam,
        loss_creator=nn.MSELoss,
        scheduler_creator=parts.decay,
        config={BATCH_SIZE: 6 * workers},
        num_workers=workers,
        use_gpu=False,
    )


@run_on(2, cluster=True)
def raysgd_num_steps(workers):
    trainer = raysgd_trainer(workers)
    try:
        # An epoch has five steps, so the second call wraps around.
        history = [trainer.train(num_steps=steps) for steps in (3, 4, None, 2)]
        evaluation = trainer.validate(num_steps=1)
        return {"history": history, "weights": weights_of(trainer), "evaluation": evaluation}
    finally:
        trainer.shutdown()
