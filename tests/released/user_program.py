"""A user's classes. The recorder runs this text as a main program, so they are pickled whole."""

import random

import numpy as np
import torch

from orca.learn.pytorch import AverageMeter, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping


class Drifts(TrainingOperator):
    """Uses every random stream, and has state that differs between ranks."""

    def setup(self, config):
        self.drift, self.rows = 0.0, AverageMeter()

    def forward_batch(self, batch, batch_info):
        if self.model.training:
            self.drift += (random.random() + np.random.rand() + torch.rand(()).item() - 1.5) / 16
            self.rows.update(len(batch[0]))
        return super().forward_batch((batch[0] + self.drift, batch[1]), batch_info)

    def state_dict(self):
        return {"drift": np.array([self.drift])}

    def load_state_dict(self, state):
        self.drift = state["drift"].item()


class Scores(Callback):
    """Counts this rank's rows, and reports a score that is fixed for each epoch."""

    def __init__(self, scores):
        self.scores, self.rows = list(scores), 0

    def after_train_iter(self, runner):
        self.rows += len(runner.batch[0])

    def after_train_epoch(self, runner):
        runner.epoch_stats.update(score=self.scores.pop(0), rows=self.rows)


class Impatient(EarlyStopping):
    def __init__(self):
        super().__init__("score", patience=1, mode="min")
        self.epochs_seen = 0

    def after_train_epoch(self, runner):
        super().after_train_epoch(runner)
        self.epochs_seen += 1
        runner.epoch_stats["epochs_seen"] = self.epochs_seen
