"""LightningModules as users write them, and Lightning's own Trainer as the reference."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from tests.support import classes

pl = pytest.importorskip("lightning.pytorch")
torchmetrics = pytest.importorskip("torchmetrics")

# With 3 workers the last step has 3 rows, so two ranks or one borrow a batch; 12 rows a step.
TRAIN, HELD_OUT, STEP_ROWS = classes(62), classes(25, seed=1), 12


class Classifier(pl.LightningModule):
    def __init__(self, optimizers=None, rate=0.1):
        super().__init__()
        self.save_hyperparameters("rate")
        self.make_optimizers = optimizers
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 3))
        self.net[2].eval()  # Lightning leaves it so.
        self.train_f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.scores = torchmetrics.MetricCollection(
            {
                "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
                "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
                "precision": torchmetrics.Precision("multiclass", num_classes=3, average="macro"),
            },
            prefix="val/",
        )
        self.by_hand, self.best = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.margins, self.seen = [], []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(logits := self.net(x), y) * (1 + self.current_epoch / 10)
        self.train_f1(logits, y)
        self.seen.append(len(y))
        self.log("train_loss", loss, on_epoch=True)
        self.log("latest", logits.mean())
        self.log("f1", self.train_f1, on_step=False, on_epoch=True)
        self.log("zeros", (y == 0).sum().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": loss, "logits": logits}

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("peak", outputs["logits"].max(), on_step=False, on_epoch=True, reduce_fx="max")

    def on_train_epoch_end(self):
        self.log("rows", float(sum(self.seen)))
        self.seen.clear()

    def validation_step(self, batch):
        x, y = batch
        self.log("val_loss", functional.cross_entropy(logits := self(x), y))
        self.scores.update(logits.softmax(1), y)
        self.log_dict(self.scores)
        self.by_hand.update(logits[:, 0])
        self.margins.append(logits[:, 0] - logits[:, 1])

    def on_validation_epoch_end(self):
        self.best.update(mean := self.by_hand.compute())
        self.log_dict({"mean": mean, "all_means": self.best.compute()})
        self.log("median", torch.cat(self.margins).median())
        self.by_hand.reset()
        self.margins.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_rows", float(len(batch[1])), reduce_fx="sum")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        return self.make_optimizers(self, optimizer) if self.make_optimizers else optimizer


def one_cycle(module, optimizer):
    steps = module.trainer.estimated_stepping_batches
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)


FORMS = {
    "a list": lambda module, optimizer: [optimizer],
    "two lists": lambda module, optimizer: (
        [optimizer],
        [
            lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.max_epochs),
            {
                "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9),
                "interval": "step",
                "frequency": 4,
            },
        ],
    ),
    "one cycle": one_cycle,
    "a monitor": lambda module, optimizer: {
        "optimizer": optimizer,
        "lr_scheduler": plateau(optimizer),
        "monitor": "val_loss",
    },
    "a monitor by steps": lambda module, optimizer: [
        {
            "optimizer": optimizer,
            "lr_scheduler": {
                "scheduler": plateau(optimizer),
                "monitor": "train_loss",
                "interval": "step",
                "frequency": 3,
            },
        }
    ],
}


def seeded(kind=Classifier, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


def loader(data, rows=STEP_ROWS):
    tensors = map(torch.as_tensor, data.values())
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), rows)


class Records(pl.Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        self.epochs.append({key: float(each) for key, each in trainer.callback_metrics.items()})


def by_lightning(module, epochs, train=TRAIN, **options):
    """Return a trained copy, each epoch's logged values, and the trainer."""
    module, records = copy.deepcopy(module), Records()
    quiet = {f"enable_{each}": False for each in ("progress_bar", "model_summary", "checkpointing")}
    quiet |= {"logger": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[records], **quiet, **options)
    trainer.fit(module, loader(train), loader(HELD_OUT))
    return module, records.epochs, trainer
