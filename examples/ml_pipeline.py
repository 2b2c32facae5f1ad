"""A Spark ML pipeline with cross-validation."""

from pathlib import Path

import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from torch import nn

from orca import OrcaContext
from orca.ml import TorchEstimator

path = Path(__file__).resolve().parent.parent / "data" / "digits.csv"
digits = OrcaContext.get_spark_session().read.csv(str(path), header=True, inferSchema=True)
train, test = digits.where("id % 5 != 0"), digits.where("id % 5 = 0")


def make_model(config):
    return nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))


network = TorchEstimator(
    model=make_model,
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.003),
    task="classification",
    epochs=10,
    numWorkers=2,
    seed=0,
)
pipeline = Pipeline(
    stages=[
        VectorAssembler(inputCols=[f"p{index}" for index in range(64)], outputCol="features"),
        StringIndexer(inputCol="digit", outputCol="label"),
        network,
    ]
)
grid = ParamGridBuilder().addGrid(network.config, [{"width": 2}, {"width": 64}]).build()
evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
search = CrossValidator(
    estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2
)
best = search.fit(train)
accuracy = evaluator.evaluate(best.transform(test))
print("Accuracy by width:", best.avgMetrics, "and on the test rows:", accuracy)
