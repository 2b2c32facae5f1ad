"""The imports of BigDL's programs work once bigdl.orca is changed to orca."""

import importlib

import pytest

from orca.automl.pytorch_utils import BATCH_SIZE_NAME, LR_NAME


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("orca.common", "init_orca_context"),
        ("orca.data.shard", "SparkXShards"),
        ("orca.data.pandas.preprocessing", "read_csv"),
        ("orca.learn.pytorch.callbacks.base", "Callback"),
        ("orca.learn.pytorch.callbacks.model_checkpoint", "ModelCheckpoint"),
        ("orca.learn.pytorch.callbacks.tensorboard", "TensorBoardCallback"),
        ("orca.learn.pytorch.pytorch_ray_estimator", "PyTorchRayEstimator"),
        ("orca.learn.pytorch.training_operator", "TrainingOperator"),
        ("orca.learn.pytorch.utils", "AverageMeterCollection"),
    ],
)
def test_a_name_is_the_one_that_its_package_has(path, name):
    package = importlib.import_module(path.rpartition(".")[0])
    assert getattr(importlib.import_module(path), name) is getattr(package, name)


def test_the_keys_of_a_search_space():
    assert (LR_NAME, BATCH_SIZE_NAME) == ("lr", "batch_size")
