"""Uses one extra as a new user would. check_package.sh runs it without the extra, and with it."""

import contextlib
import socket
import sys

import pandas as pd

from orca.errors import ClusterError
from orca.learn.pytorch import Estimator, callbacks
from orca.table import TableEncoder, TableNet, Text

TABLE = pd.DataFrame({"a": range(100), "y": [0.0, 1.0] * 50})
RECIPE = {"model": TableNet, "encoder": TableEncoder(), "task": "regression", "backend": "local"}


def fitted(*given):
    estimator = Estimator.from_torch(**RECIPE)
    estimator.fit(TABLE, label_cols="y", callbacks=list(given))
    return estimator


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def automl():
    from orca.automl import AutoEstimator, hp

    search = AutoEstimator.from_torch(**RECIPE)
    space = {"lr": hp.uniform(0.001, 0.01)}
    search.fit(TABLE, label_cols="y", validation_data=0.3, search_space=space, n_sampling=2)
    assert len(search.get_trials()) == 2


def connect():
    from orca._runtime.cluster.spark_session import require_connect

    require_connect()
    import pyspark.sql.connect.session  # noqa: F401


def delta():
    from orca.data._delta import latest

    with contextlib.suppress(ImportError):  # Then orca is to name the extra.
        import deltalake

        deltalake.write_deltalake("a-table", TABLE, mode="overwrite")
    latest("a-table")


def lightning():
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, batch_idx):
            return self.layer(batch[0].reshape(-1, 1)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    estimator = Estimator.from_lightning(Module(), backend="local")
    estimator.fit(TABLE, feature_cols="a", label_cols="y")


def mlflow():
    import orca.mlflow

    orca.mlflow.save_model(fitted(), "for-mlflow")
    loaded = sys.modules["mlflow"].pyfunc.load_model("for-mlflow")
    assert len(loaded.predict(TABLE[["a"]])) == len(TABLE)


def onnx():
    fitted().export("model.onnx", format="onnx")


def plot():
    fitted().history.plot().savefig("curves.png")


def s3():
    from orca._runtime.files import locate

    assert "s3" in locate("s3://bucket/key")[0].protocol  # This contacts nothing.


def tensorboard():
    fitted(callbacks.TensorBoardCallback("board"))


def text():
    with contextlib.suppress(ImportError):  # Then orca is to name the extra.
        import transformers

        config = transformers.BertConfig(vocab_size=6, hidden_size=12, num_hidden_layers=1)
        transformers.BertModel(config).save_pretrained("bert")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"]
        transformers.BertTokenizer(dict(zip(words, range(6), strict=True))).save_pretrained("bert")
    TableEncoder({"note": Text("bert")}).fit(pd.DataFrame({"note": ["good"]}))


def zookeeper():
    from orca.compat.galileo._discovery import find_services

    with contextlib.suppress(ClusterError):
        find_services(closed_port(), "/galileo")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
