"""A recommender on user and item ids, with validation, early stopping and MLflow."""

import mlflow
import torch
from torch import nn

from orca import OrcaContext
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import EarlyStopping, MLflowCallback


class Factorization(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.users = nn.Embedding(config["users"], config["factors"])
        self.items = nn.Embedding(config["items"], config["factors"])
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, user, item):
        return 3 + (self.users(user) * self.items(item)).sum(1)


# Made-up ratings. Put your own table here.
spark = OrcaContext.get_spark_session()
pairs = spark.range(20_000).selectExpr(
    "id", "pmod(hash(id), 200) user", "pmod(hash(-id), 100) item"
)
ratings = pairs.selectExpr("*", "3 + 2 * sin(user) * cos(item) + randn(0) / 4 rating")
train, validation = ratings.where("id % 10 != 0"), ratings.where("id % 10 = 0")

config = {"users": 200, "items": 100, "factors": 8}
estimator = Estimator.from_torch(
    model=Factorization,
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.02),
    loss=nn.MSELoss(),
    metrics=[MAE()],
    config=config,
    workers_per_node=2,
    seed=0,
)
with mlflow.start_run(), estimator:
    mlflow.log_params(config)
    history = estimator.fit(
        train,
        epochs=50,
        batch_size=256,
        feature_cols=["user", "item"],
        label_cols="rating",
        validation_data=validation,
        callbacks=[EarlyStopping(patience=2), MLflowCallback()],
    )
print(history.to_pandas()[["epoch", "train_loss", "val_loss", "val_mae"]])
estimator.transform(validation).show(5)
