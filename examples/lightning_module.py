"""A LightningModule, with its own steps, metric and schedule, on a raw Spark table."""

from pathlib import Path

import lightning
import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

from orca import OrcaContext
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import EarlyStopping
from orca.table import Calendar, TableEncoder, TableInput


class LateFlights(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.inputs = TableInput(config["encoder"])
        width = self.inputs.out_features
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))
        self.auc = BinaryAUROC()

    def forward(self, numbers, categories):
        return self.layers(self.inputs(numbers, categories))[:, 0]

    def training_step(self, batch, batch_idx):
        *features, late = batch
        return nn.functional.binary_cross_entropy_with_logits(self(*features), late.float())

    def validation_step(self, batch, batch_idx):
        *features, late = batch
        self.auc.update(self(*features).sigmoid(), late)
        self.log("val_auc", self.auc)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


path = Path(__file__).resolve().parent.parent / "data" / "flights.parquet"
flights = OrcaContext.get_spark_session().read.parquet(str(path))

encoder = TableEncoder({"departure": Calendar("America/New_York")})
with Estimator.from_lightning(LateFlights, encoder=encoder, task="classification") as estimator:
    history = estimator.fit(
        flights,
        epochs=3,
        batch_size=256,
        label_cols="late",
        validation_data=0.2,
        callbacks=EarlyStopping("val_auc", mode="max"),
    )
print(history.to_pandas()[["epoch", "lr", "train_loss", "val_auc"]])
estimator.transform(flights).select("late", "predicted_label", "probability").show(5)
