"""PyTorch models as stages of Spark ML pipelines.

Examples:
    >>> from torch import nn
    >>> from orca import OrcaContext
    >>> from orca.ml import TorchEstimator
    >>> spark = OrcaContext.get_spark_session()
    >>> df = spark.range(8).selectExpr("array(sin(id), cos(id)) features", "id / 8 label")
    >>> model = TorchEstimator(model=nn.Linear(2, 1)).fit(df)
    >>> model.transform(df).columns
    ['features', 'label', 'prediction']
"""

from orca.ml._stages import TorchEstimator, TorchModel

__all__ = ["TorchEstimator", "TorchModel"]

for _stage in (TorchEstimator, TorchModel):  # Saved pipelines must record the public path.
    _stage.__module__ = __name__
