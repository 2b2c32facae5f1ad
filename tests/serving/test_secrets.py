"""Nothing that orca writes holds a secret, and nothing else is taken for one."""

import argparse
import collections
import dataclasses
import hashlib
import json
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca._runtime import redaction
from orca.errors import CheckpointError
from orca.learn.pytorch import TrainingOperator
from orca.table import Categorical, TableEncoder, TableNet
from tests.serving import models
from tests.support import estimator, predictions, regression

SECRET = "made-up-" + "s3cr3t"
DATA = regression(16)
Login = collections.namedtuple("Login", "user password")


@dataclasses.dataclass(slots=True)
class Database:
    host: str
    password: str


def configs_with(secret):
    names = ["db_password", "dbPassword", "PGPASSWORD", "hf_token", "API-KEY", "client_secret"]
    names += ["aws_secret_access_key", "password_2", "db_pass", "Authorization"]
    texts = [
        f"postgresql://me:{secret}@host:5432/db",
        f"redis://:{secret}@host",
        f"https://{secret}@host/repository.git",
        f"jdbc:sqlserver://host;user=me;password={secret};encrypt=true",
        f"jdbc:oracle:thin:me/{secret}@host",
        f"https://host/file?sv=1&sig={secret}",
        f"host=db password = {secret}",
        f"https://host/api?key={secret}",
        f"host=db password='{secret}' user=me",
        json.dumps({"user": "me", "password": secret}),
    ]
    holders = [
        {"inner": [{"password": secret}]},
        {"credentials": {"first": secret}},
        {"auth": ("me", secret)},
        ["--password", secret],
        [("password", secret)],
        {"password": secret.encode()},
        collections.OrderedDict(password=secret),
        argparse.Namespace(password=secret),
        Database("host", secret),
        Login("me", secret),
    ]
    yield from ({name: secret} for name in names)
    yield from ({"source": each} for each in texts + holders)
    yield {"sources": texts}


@pytest.mark.parametrize("secret", [SECRET, "zebra"])
def test_logs_and_pickles_hold_no_secret(secret):
    for config in configs_with(secret):
        before = repr(config)
        assert secret not in repr(redaction.hide(config)), config
        content = redaction.dumps(config, config)
        assert secret.encode() not in content, config
        loaded = pickle.loads(content)
        assert "(hidden)" in repr(loaded)
        assert pickle.loads(redaction.dumps(loaded, loaded)) == loaded
        assert repr(config) == before


def test_only_the_secret_of_a_url_is_hidden():
    config = {"url": "mysql://me:p@ss/w0rd@host/db", "password": 123456, "lr": 0.1}
    wanted = {"url": "mysql://me:(hidden)@host/db", "password": "(hidden)", "lr": 0.1}
    assert redaction.hide(config) == wanted
    assert pickle.loads(redaction.dumps(config, config)) == wanted


def test_what_only_sounds_like_a_secret_is_kept():
    config = {
        "pad_token": "PAD_0001",
        "user_token": "<|user|>",
        "max_tokens": 5000,
        "use_auth_token": True,
        "secret_dim": 2048,
        "password_col": "typed_text",
        "secretary": "someone else",
        "tokenizer": "bert-base-uncased",
        "label_key": "is_fraud",
        "input_key": "embedding_layer_12_output",
        "pool_token": "cls",
        "filter_pass": "low",
        "path": "abfss://container@account.dfs.core.windows.net/rows",
        "page": "https://host:8080/users/@someone",
        "vocabulary": {"password": 2000, "secret": 7} | {f"word{n}": n for n in range(99)},
        "lemmas": {"passwords": "password"} | {f"word{n}": "word" for n in range(99)},
    }
    assert redaction.hide(config) == config
    assert pickle.loads(redaction.dumps(config, config)) == config


def test_a_value_that_looks_random_is_a_secret_under_a_doubtful_name():
    config = {"token_prod": "Tok3nx20", "openai_key": "shortK3yx21", "tokens": ["Tok3nx22"]}
    assert set(redaction.hide(config).values()) == {"(hidden)"}


def test_a_hidden_secret_cannot_be_compared_with_text():
    config = {"password": SECRET}
    with pytest.raises(ValueError, match="looks like a secret"):
        assert pickle.loads(redaction.dumps(config, config))["password"] == SECRET


def test_columns_may_have_the_names_of_secrets(tmp_path):
    rows = pd.DataFrame({"token": ["BTC", "ETH"] * 8, "has_password": "yes", "y": range(16)})
    encoder = TableEncoder({"token": Categorical()})
    est = estimator(model=TableNet, encoder=encoder, task="regression")
    est.fit(rows, label_cols="y")
    served = orca.load_model(est.export(tmp_path)).predict(rows)["prediction"]
    np.testing.assert_allclose(served, predictions(est.predict(rows)), atol=1e-5)


def test_objects_that_all_refer_to_each_other_are_left_as_they_are():
    nodes = [argparse.Namespace() for _ in range(200)]
    for node in nodes:
        node.others = list(nodes)
    assert redaction.hide({"graph": nodes})["graph"] is nodes


def test_a_password_that_is_a_plain_word_leaves_that_word_alone_elsewhere():
    config = {"password": "password", "db_password": "admin", "roles": ["admin", "user"]}
    wanted = {"password": "(hidden)", "db_password": "(hidden)", "roles": ["admin", "user"]}
    assert pickle.loads(redaction.dumps(config, config)) == wanted


class Keeps(nn.Linear):
    def __init__(self, config):
        super().__init__(4, 1)
        self.config = config
        self.arguments = argparse.Namespace(**config)
        self.header = "Basic " + config["db"]["password"]

    def forward(self, x):
        return super().forward(x) * self.config["scale"]


class Scales(TrainingOperator):
    def setup(self, config):
        self.login = config["db"]["password"]

    def predict_batch(self, batch):
        return self.model(*batch) + self.config["scale"]


def content_of(folder):
    return b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())


def test_no_copy_of_a_secret_gets_into_an_export_or_a_checkpoint(tmp_path):
    config = {"scale": 3, "db": {"password": SECRET}, "url": f"x://me:{SECRET}@host"}
    est = estimator(model=Keeps, training_operator_cls=Scales, config=config)
    est.fit(DATA)
    est.save(tmp_path / "model.ckpt")
    model = orca.load_model(est.export(tmp_path / "model"))
    assert SECRET.encode() not in content_of(tmp_path)
    assert model.config == {
        "scale": 3,
        "db": {"password": "(hidden)"},
        "url": "x://me:(hidden)@host",
    }
    found = model.predict([{"x": row} for row in DATA["x"]])["prediction"]
    np.testing.assert_allclose(found, predictions(est.predict(DATA)), 1e-5)
    assert est.get_model().config["db"]["password"] == config["db"]["password"] == SECRET


def test_nor_do_a_lightning_modules_hyperparameters(tmp_path):
    est, _ = models.of_lightning()
    est.save(tmp_path / "model.ckpt")
    model = orca.load_model(est.export(tmp_path / "model"))
    assert model.module.hparams.db_password == "(hidden)"
    assert models.PASSWORD.encode() not in content_of(tmp_path)


def test_a_model_that_predicts_with_a_secret_is_refused(tmp_path):
    class Salted(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.config = config

        def forward(self, x):
            digest = hashlib.sha256(f"{self.config['hash_secret']}".encode()).digest()
            return super().forward(x) + torch.tensor(digest[0])

    est = estimator(model=Salted, config={"hash_secret": SECRET})
    est.fit(DATA)
    with pytest.raises(CheckpointError, match=r"'hash_secret'.*environment"):
        est.export(tmp_path)
    assert not os.listdir(tmp_path)
