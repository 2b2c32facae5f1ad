"""A model that is split over the workers trains, predicts and is stored as a whole one is."""

import functools
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn, optim

import orca
from orca._arrow import nested
from orca._model import hollow, stored_tensors
from orca._model.sparse_adamw import SparseAdamW
from orca._parallel.collective import Collective
from orca._parallel.strategies import Rows
from orca._runtime.placement import Placement
from orca.errors import CheckpointError, ClusterError, WorkerError
from orca.events import Events, Recommender
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from orca.table import TableEncoder, TableNet
from tests.engine.sharded_models import COLUMNS, IDS, Clicks, rows
from tests.released.models import clicks, wide_table
from tests.support import on_workers

WARNING_OF_OLD_TORCH = "TypedStorage is deprecated"
SHARDS_FULLY = torch.__version__ >= "2.9"
shards_fully = pytest.mark.skipif(not SHARDS_FULLY, reason="this gloo averages wrongly")
both = pytest.mark.parametrize("sharding", ["embeddings", pytest.param("full", marks=shards_fully)])
FEATURES = COLUMNS["feature_cols"]


def adam(model, config=None):
    """Adam with a large epsilon, which does not magnify rounding errors."""
    kind = SparseAdamW if model.users.sparse else optim.AdamW
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
    optimizer.param_groups[0]["eps"] = 1e-3
    return optimizer


def sharded(sharding, folder, workers=2, **keywords):
    defaults = {"model": Clicks, "optimizer": adam, "loss": nn.MSELoss(), "backend": "local"}
    defaults |= {"seed": 0, "model_dir": folder, "sharding": sharding, "num_workers": workers}
    return Estimator.from_torch(**(defaults | keywords))


def tensors(frame):
    return [torch.tensor(frame[name].to_numpy()) for name in (*FEATURES, "y")]


def plainly(sharding, batches, clip=None):
    """Build the model under the estimator's seed, and train it in one process."""
    torch.manual_seed(0)
    model = Clicks(sparse=sharding == "embeddings")
    optimizer = adam(model)
    for *features, labels in map(tensors, batches):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(*features), labels).backward()
        gradients = [each.grad for each in model.parameters()]
        norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
        for each in gradients if clip and norm > clip else ():
            each.mul_(clip / norm)
        optimizer.step()
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


def predicted(shards):
    return shards.concat_to_pdf().prediction.to_numpy()


@both
@pytest.mark.parametrize("workers", [3, pytest.param(1, marks=pytest.mark.long)])
def test_uneven_ranks_compute_what_one_process_does(sharding, workers, tmp_path, recwarn):
    first = rows(10)
    few = rows(2, seed=1)  # The third rank has none.
    later = rows(11, seed=2)
    with sharded(sharding, tmp_path, workers, max_grad_norm=0.5, metrics=[MAE()]) as estimator:
        estimator.fit(first, 2, 16, validation_data=few, **COLUMNS)
        estimator.fit(few, 2, 16, **COLUMNS)
        scores = estimator.evaluate(later, batch_size=3)
        predictions = predicted(estimator.predict(later[:5], batch_size=3))
        held = on_workers(estimator, lambda operator: held_values(operator.model.users.weight))
    expected = plainly(sharding, [first, first, few, few], clip=0.5)
    assert_same(estimator.get_model(), expected)
    *features, labels = tensors(later)
    outputs = expected(*features).detach()
    assert scores["MAE"] == pytest.approx(float((outputs - labels).abs().mean()), abs=1e-5)
    assert np.allclose(predictions, outputs[:5], atol=1e-5)
    assert sum(held) == 4 * IDS
    assert max(held) - min(held) <= 4 * workers
    messages = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert [each for each in messages if not each.startswith(WARNING_OF_OLD_TORCH)] == []


def held_values(parameter):
    return getattr(parameter, "to_local", parameter.detach)().numel()


@both
@pytest.mark.variants
def test_accumulated_steps_leave_out_a_borrowed_batch(sharding, tmp_path):
    data = rows(5)
    with sharded(sharding, tmp_path, accumulate_steps=3) as estimator:
        estimator.fit(data, 2, 1, **COLUMNS)
        estimator.fit(data[:1], 2, 1, **COLUMNS)
    assert_same(estimator.get_model(), plainly(sharding, [data, data, data[:1], data[:1]]))


class Dies(Callback):
    def __init__(self, mark):
        self.mark = str(mark)

    def after_train_iter(self, runner):
        if runner.rank == 1 and runner.global_step == 2 and not os.path.exists(self.mark):
            open(self.mark, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)


@both
def test_a_run_survives_a_killed_worker_and_resumes_on_more(sharding, tmp_path):
    data = rows(12)
    folder = tmp_path / "run"
    with sharded(sharding, folder) as estimator:
        estimator.fit(data, 3, 16, callbacks=[Dies(tmp_path / "died")], **COLUMNS)
    assert (tmp_path / "died").exists()
    with sharded(sharding, folder, 3) as estimator:
        history = estimator.fit(data, 5, 16, resume=True, **COLUMNS)
    assert [each["epoch"] for each in history][-2:] == [4, 5]
    assert_same(estimator.get_model(), plainly(sharding, [data] * 5))
    names = sorted(each.name for each in folder.glob("checkpoint-*"))
    assert [f"{name}.shards" for name in names[::2]] == names[1::2]
    assert len(names) == 6
    assert all((each / ".metadata").exists() for each in folder.glob("*.shards/*"))
    assert len(list(folder.glob(".weights/*/*"))) <= 4


@pytest.fixture(
    scope="module",
    params=["embeddings", pytest.param("full", marks=[pytest.mark.long, shards_fully])],
)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    with sharded(request.param, folder / "run") as estimator:
        saving = ModelCheckpoint(folder / "kept/m-{epoch}", keep=1)
        estimator.fit(rows(10), 2, 16, callbacks=[saving], **COLUMNS)
    return estimator, request.param, folder


def test_checkpoints_move_between_sharded_and_whole_estimators(trained, tmp_path):
    estimator, sharding, folder = trained
    kept = ["last.ckpt", "last.ckpt.shards", "m-epoch=2.ckpt", "m-epoch=2.ckpt.shards"]
    assert sorted(os.listdir(folder / "kept")) == kept
    estimator.save(tmp_path / "first/model.pt")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    model = functools.partial(Clicks, sparse=sharding == "embeddings")
    with sharded(None, None, 1, model=model) as whole:
        whole.load(tmp_path / "moved/model.pt")
        whole.fit(rows(10), 1, 16)
        whole.save(tmp_path / "moved/model.pt")
    assert os.listdir(tmp_path / "moved") == ["model.pt"]
    with sharded(sharding, tmp_path / "run") as again:
        again.load(tmp_path / "moved/model.pt")
        again.fit(rows(10), 1, 16)
    assert_same(again.get_model(), plainly(sharding, [rows(10)] * 4))


def test_the_default_optimizer_goes_on_with_or_without_sharding(tmp_path):
    def new(**keywords):
        return Estimator.from_torch(
            model=wide_table, task="regression", backend="local", seed=0, **keywords
        )

    steps = []
    for number, sharding in enumerate(["embeddings", None, "embeddings"]):
        with new(sharding=sharding, model_dir=tmp_path / f"run-{number}") as estimator:
            if number:
                estimator.load(tmp_path / f"{number - 1}.ckpt")
            estimator.fit(clicks(), 1, 8, feature_cols="user", label_cols="y")
            estimator.save(tmp_path / f"{number}.ckpt")
            steps.append(int(estimator.get_state_dict()["optimizers"][0]["state"][0]["step"]))
    assert steps == [5, 10, 15]


def test_torch_reads_the_shards_and_damage_is_noticed(trained, tmp_path):
    from torch.distributed import checkpoint

    estimator, *_ = trained
    estimator.save(tmp_path / "a.ckpt")
    (shards,) = (tmp_path / "a.ckpt.shards").iterdir()
    found = {"model.users.weight": torch.empty(IDS, 4)}
    checkpoint.load(found, checkpoint_id=shards)
    assert found["model.users.weight"].equal(estimator.get_model().users.weight)

    file = shards / "__1_0.distcp"
    content = bytearray(file.read_bytes())
    content[100_000:-100_000] = bytes(len(content) - 200_000)
    file.unlink()  # It is a link to the estimator's own.
    file.write_bytes(content)
    with pytest.raises(CheckpointError, match="damaged"):
        sharded(None, None, 1).load(tmp_path / "a.ckpt")
    shutil.rmtree(shards)
    with pytest.raises(CheckpointError, match=r"\.shards folder"):
        sharded("full", tmp_path / "run").load(tmp_path / "a.ckpt")


def test_an_export_maps_its_large_weights(trained, tmp_path):
    estimator, sharding, _ = trained
    data = rows(6, seed=3)
    estimator.export(tmp_path / "model")
    model = orca.load_model(estimator.export(tmp_path / "model"))
    expected = plainly(sharding, [rows(10)] * 2)(*tensors(data)[:3]).detach()
    assert np.allclose(model.predict(data).prediction, expected, atol=1e-5)
    sizes = sorted(each.stat().st_size for each in (tmp_path / "model").glob("*.bin"))
    assert sizes == [4 * 600 * 450] * (sharding == "full") + [16 * IDS] * 2
    assert max(each.stat().st_size for each in (tmp_path / "model").glob("*.pt")) < 16 * IDS
    with Estimator.from_trained(
        model, optimizer=adam, backend="local", sharding=sharding, model_dir=tmp_path / "later"
    ) as later:
        assert np.allclose(predicted(later.predict(data)), expected, atol=1e-5)


def test_spark_predicts_on_the_workers_and_transforms_from_files(trained, spark, tmp_path):
    estimator, sharding, _ = trained
    data = rows(40, seed=3).assign(place=range(40))
    df = spark.createDataFrame(data).repartition(3)
    expected = plainly(sharding, [rows(10)] * 2)(*tensors(data)[:3]).detach()
    with estimator:
        results = [estimator.predict(df, batch_size=4).to_spark_df(), estimator.transform(df)]
    results.append(orca.load_model(estimator.export(tmp_path / "model")).transform(df))
    for result in results:
        assert np.allclose(result.toPandas().sort_values("place").prediction, expected, atol=1e-5)


@both
@pytest.mark.variants
def test_early_stopping_restores_the_best_shards(sharding, tmp_path):
    stopping = EarlyStopping(patience=2, min_delta=100)
    with sharded(sharding, tmp_path) as estimator:
        estimator.fit(rows(10), 9, 16, validation_data=rows(3), callbacks=[stopping], **COLUMNS)
    assert_same(estimator.get_model(), plainly(sharding, [rows(10)]))


class RandomLoss(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.shift = nn.Parameter(torch.rand(1 << 18), requires_grad=False)

    def forward(self, output, target):
        return (output + self.shift[0] - target).square().mean()


def test_a_random_loss_is_that_of_one_process_also_after_loading(tmp_path):
    torch.manual_seed(0)
    *features, labels = tensors(rows(4))
    output = Clicks()(*features).detach()
    expected = pytest.approx(float(RandomLoss()(output, labels)), abs=1e-5)
    with sharded("embeddings", tmp_path, 1, loss=RandomLoss) as estimator:
        assert estimator.evaluate(rows(4), **COLUMNS)["val_loss"] == expected
        estimator.load(estimator.save(tmp_path / "a.ckpt"))
        assert estimator.evaluate(rows(4), **COLUMNS)["val_loss"] == expected


@pytest.mark.parametrize("sharding", [None, "embeddings"])
def test_training_on_from_an_export_may_replace_it(sharding, tmp_path):
    data = rows(6)
    with sharded("embeddings", tmp_path, 1) as estimator:
        estimator.fit(data, **COLUMNS)
    folder = estimator.export(tmp_path / "model")
    keywords = {"backend": "local", "sharding": sharding, "model_dir": tmp_path}
    with Estimator.from_trained(folder, optimizer=adam, **keywords) as later:
        for _ in range(2):
            later.fit(data, 3)
            served = orca.load_model(later.export(folder)).predict(data).prediction
            assert np.allclose(served, predicted(later.predict(data)), atol=1e-5)


def test_a_later_fit_spares_what_earlier_results_need_and_nothing_else(spark, tmp_path):
    data = rows(6)
    with sharded("embeddings", tmp_path, 1) as estimator:
        estimator.fit(data, **COLUMNS)
        estimator.export(tmp_path / "model")
        estimator.backtest(data.assign(day=range(6)), "day", 2)
        estimator.fit(data)
        assert len(list(tmp_path.glob(".weights/*/*"))) == 1
        lazy = estimator.transform(spark.createDataFrame(data), output_type="float")
        weights = estimator.get_state_dict()["models"][0]
        estimator.fit(data)
    expected = plainly("embeddings", [data] * 2)
    torch.testing.assert_close(weights, expected.state_dict(), atol=1e-5, rtol=0)
    assert np.allclose(lazy.toPandas().prediction, expected(*tensors(data)[:3]).detach(), atol=1e-5)


@pytest.mark.parametrize("sharding", [None, "embeddings"])
def test_saving_spares_a_folder_of_the_users_beside_the_file(sharding, tmp_path):
    own = tmp_path / "model.shards/day=1"
    own.mkdir(parents=True)
    sharded(sharding, tmp_path, 1).save(tmp_path / "model")
    assert own.exists()


class ShiftsIds(Clicks):
    def forward(self, user, item, x):
        user += IDS // 2
        return super().forward(user, item, x)


def test_an_idle_rank_helps_a_model_that_changes_its_inputs(tmp_path):
    data = rows(3).assign(user=IDS // 2)
    with sharded("embeddings", tmp_path, model=ShiftsIds) as estimator:
        scores = estimator.evaluate(data, batch_size=1, **COLUMNS)
    *features, labels = tensors(data)
    expected = nn.functional.mse_loss(estimator.get_model()(*features), labels)
    assert scores["val_loss"] == pytest.approx(expected.item(), abs=1e-5)


class Generates(TrainingOperator):
    def predict_batch(self, batch):
        (ids,) = nested.leaves(batch)
        return self.model.generate(ids, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)


@pytest.mark.long
@shards_fully
def test_a_language_model_generates_while_a_rank_has_no_rows(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    keywords = {"optimizer": None, "loss": None, "training_operator_cls": Generates}
    ids = np.array([[1, 2, 3]])
    with sharded(
        "full", tmp_path, model=lambda _: transformers.GPT2LMHeadModel(config), **keywords
    ) as estimator:
        (result,) = estimator.predict({"x": ids}).collect()
    expected = estimator.get_model().generate(torch.tensor(ids), max_new_tokens=3, pad_token_id=0)
    assert np.array_equal(result["prediction"], expected)


class CallsLayer(TrainingOperator):
    def forward_batch(self, batch, batch_info):
        self.model.layers[2](torch.zeros(600))
        self.model.users(torch.tensor([0]))
        return super().forward_batch(batch, batch_info)


@both
def test_a_split_layer_that_is_called_by_itself_is_named(sharding, tmp_path):
    with (
        sharded(sharding, tmp_path, training_operator_cls=CallsLayer) as estimator,
        pytest.raises(WorkerError, match=r"model\.(users|layers\.2) was called outside"),
    ):
        estimator.evaluate(rows(1), **COLUMNS)


def test_raw_ids_train_a_table_net_that_reports_and_serves(tmp_path):
    frame = pd.DataFrame({"user": [f"u{each}" for each in range(IDS)], "x": np.arange(IDS) % 2})
    frame["bought"] = np.where(frame.x, "yes", "no")
    encoder = TableEncoder(min_count=1, max_categories=IDS)
    keywords = {"model": TableNet, "encoder": encoder, "task": "classification"}
    with sharded("embeddings", tmp_path, optimizer=None, loss=None, **keywords) as estimator:
        estimator.fit(frame, 1, 512, label_cols="bought", max_steps=30)
        estimator.calibrate(frame[:300])
        assert estimator.report(frame[:5]).metrics.auc["all"] == 1
        expected = estimator.predict(frame[:5]).concat_to_pdf().probability
    served = orca.load_model(estimator.export(tmp_path / "model")).predict(frame[:5])
    assert np.allclose(np.stack(served.probability), np.stack(expected), atol=1e-6)
    assert list(tmp_path.glob("model/*.bin"))


@pytest.mark.long
def test_a_recommender_with_split_items_learns_and_serves(tmp_path):
    once = pd.DataFrame({"user": np.arange(IDS) // 50, "time": 0, "item": np.arange(IDS)})
    places = np.arange(20_000)
    pairs = pd.DataFrame({"user": -1 - places // 2, "time": places % 2, "item": places % 20})
    keywords = {"backend": "local", "num_workers": 2, "sharding": "embeddings", "seed": 0}
    with Recommender("item", config={"width": 8}, model_dir=tmp_path, **keywords) as recommender:
        recommender.fit(Events(pd.concat([once, pairs]), "user", "time"), 4)
    request = [{"user": 1, "time": 0, "item": 6}]
    model = orca.load_model(recommender.export(tmp_path / "model"))
    assert list(model.recommend(request, 1).item) == [7]
    pd.testing.assert_frame_equal(model.recommend(request), recommender.recommend(request))


def test_pieces_are_read_in_any_rows_and_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensors, "_PIECE_BYTES", 24)
    whole = torch.arange(33.0).view(11, 3).bfloat16()
    writer = stored_tensors.TensorWriter(str(tmp_path), Collective(Placement()))
    shards = {"a": stored_tensors.Shard(whole, Rows(0, (11, 3)))}
    stored = writer.write(shards)["a"]
    assert len(stored.pieces) == 3
    for start, stop in [(0, 11), (3, 5), (4, 8), (10, 11), (11, 11)]:
        assert stored.read_into(torch.empty_like(whole[start:stop]), start).equal(whole[start:stop])
    assert writer.write(shards)["a"] == stored
    whole[5] = 0
    assert writer.write(shards)["a"].read().equal(whole)
    assert len(os.listdir(tmp_path)) == 2


def test_a_hollow_build_takes_no_memory_for_a_model_larger_than_the_machine():
    with hollow.hollow():
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(1 << 15, 2, batch_first=True), 8)
        layers.half()
    assert sum(each.nbytes for each in layers.parameters()) > 60 << 30
    assert layers.layers[7].linear1.weight[:2].count_nonzero() == 0


@pytest.mark.parametrize("sharding", [None, "embeddings"])
def test_a_model_that_cannot_fit_is_refused_with_its_size(sharding, tmp_path):
    def huge(config):
        return nn.Embedding(1 << 34, 64)

    remedy = "more machines" if sharding else "pass sharding="
    with pytest.raises(ClusterError, match=f"at least 4,096.0 GiB.*{remedy}"):
        sharded(sharding, tmp_path, 1, model=huge).fit(rows(2), feature_cols="user", label_cols="y")


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        return super().train_batch(batch, batch_info)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model_dir": None}, "needs a model_dir"),
        ({"model": nn.Linear(1, 1)}, "needs a creator"),
        ({"compile": True}, "compile=True cannot go"),
        ({"precision": "16"}, 'precision="16" cannot go'),
        ({"ddp_options": {"static_graph": True}}, "ddp_options cannot go"),
        ({"training_operator_cls": OwnStep}, "train_batch or train_epoch cannot go"),
    ],
)
def test_an_option_that_cannot_go_with_sharding_is_named(keywords, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sharded("full", tmp_path, **keywords)


@pytest.mark.skipif(SHARDS_FULLY, reason="this torch can")
def test_a_torch_that_cannot_shard_fully_is_named(tmp_path):
    estimator = sharded("full", tmp_path)
    with estimator, pytest.raises(WorkerError, match="wrong gradients"):
        estimator.fit(rows(4), **COLUMNS)


class Tied(Clicks):
    def forward(self, user, item, x):
        return (self.users(user).to(self.users.weight.dtype) @ self.users.weight.T).mean(1)


class Shared(Clicks):
    def __init__(self, config):
        super().__init__()
        self.items.weight = self.users.weight


@pytest.mark.parametrize(
    ("sharding", "keywords", "message"),
    [
        ("embeddings", {"model": Tied}, r"reads model\.users\.weight"),
        ("embeddings", {"model": Shared}, "shares its weight"),
        ("embeddings", {"optimizer": lambda m, c: optim.Adam(m.parameters())}, "Adam cannot"),
        ("full", {"model": functools.partial(Clicks, sparse=True)}, "users has sparse=True"),
        ("full", {"optimizer": lambda m, c: optim.LBFGS(m.parameters())}, "LBFGS needs whole"),
    ],
)
def test_a_model_that_cannot_be_split_is_named(sharding, keywords, message, tmp_path):
    with pytest.raises(WorkerError, match=message):
        sharded(sharding, tmp_path, 1, **keywords).fit(rows(2), **COLUMNS)
