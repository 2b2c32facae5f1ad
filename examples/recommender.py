"""A recommender on what each user saw before, with validation, early stopping and MLflow."""

import mlflow
from pyspark.sql import Window, functions
from torch import nn

from orca import OrcaContext
from orca.learn.metrics import MAE, NDCG
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import EarlyStopping, MLflowCallback
from orca.table import Categorical, CategoryList, TableEncoder


class Factorization(nn.Module):
    def __init__(self, config):
        super().__init__()
        users, items = config["encoder"].cardinalities
        self.users = nn.Embedding(users, config["factors"])
        self.items = nn.Embedding(items, config["factors"])
        self.seen = nn.EmbeddingBag(items, config["factors"], padding_idx=0)
        for table in (self.users, self.items, self.seen):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, numbers, categories, seen):
        taste = self.users(categories[:, 0]) + self.seen(seen)
        return 3 + (taste * self.items(categories[:, 1])).sum(1)


# Made-up ratings. Put your own table here.
spark = OrcaContext.get_spark_session()
pairs = spark.range(20_000).selectExpr(
    "id", "pmod(hash(id), 200) user", "pmod(hash(-id), 100) item"
)
ratings = pairs.selectExpr("*", "3 + 2 * sin(user) * cos(item) + randn(0) / 4 rating")
ratings = ratings.withColumn("rating", functions.greatest("rating", functions.lit(0)))
earlier = Window.partitionBy("user").orderBy("id").rowsBetween(-20, -1)
ratings = ratings.withColumn("seen", functions.collect_list("item").over(earlier))
# Each user's latest ratings are held out, and NDCG judges their order user by user.
train, latest = ratings.where("id < 18000"), ratings.where("id >= 18000")

# The ids are numbers, so the encoder must be told that they are no quantities.
kinds = {"user": Categorical(), "item": Categorical(), "seen": CategoryList(10, share="item")}
config = {"factors": 8, "lr": 0.02}
estimator = Estimator.from_torch(
    model=Factorization,
    encoder=TableEncoder(kinds),
    task="regression",
    metrics=[MAE(), NDCG(5)],
    config=config,
    workers_per_node="auto",
    seed=0,
)
with mlflow.start_run(), estimator:
    history = estimator.fit(
        train,
        epochs=50,
        batch_size=256,
        feature_cols=["user", "item", "seen"],
        label_cols="rating",
        validation_data=latest,
        group_col="user",
        callbacks=[EarlyStopping(patience=2), MLflowCallback()],
    )
print(history.to_pandas()[["epoch", "train_loss", "val_loss", "val_mae", "val_ndcg"]])
print("The weights are those of epoch", history.best_epoch)
estimator.transform(ratings).show(5)
