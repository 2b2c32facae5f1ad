"""Prints a prediction of a saved pipeline, in a process that cannot import Ray."""

# ruff: noqa: E402
import sys

sys.modules["ray"] = None
from pyspark.ml import PipelineModel

from orca import OrcaContext

row = OrcaContext.get_spark_session().sql("select 0d a, 1d b")
print(PipelineModel.load("pipeline").transform(row).first().prediction)
