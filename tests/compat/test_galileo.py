import copy
import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from orca.compat.galileo import BaseHook, BaseInputs, Module, Trainer
from orca.errors import CheckpointError, ClusterError, WorkerError
from tests.support import ROOT, assert_same_weights, run, train_plainly

EXAMPLE = [sys.executable, ROOT / "examples" / "graph_embeddings.py"]
ZOOKEEPER = "/usr/share/java/zookeeper.jar"
BATCHES = list(torch.linspace(-1, 1, 24).reshape(6, 4, 1))


class Line(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        output = super().forward(x)
        return {"loss": (output - 3 * x).square().mean(), "ids": x[:, 0], "embeddings": output}


class Inputs(BaseInputs):
    def train_data(self):
        return BATCHES

    evaluate_data = predict_data = train_data


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.long
@pytest.mark.parametrize(
    "way",
    [
        "one process",
        pytest.param("spawned", marks=pytest.mark.cluster),
        pytest.param("machines", marks=[pytest.mark.cluster, pytest.mark.long]),
    ],
)
def test_saved_embeddings_separate_the_two_communities(tmp_path, way):
    if way == "machines":
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        with ThreadPoolExecutor() as threads:
            outputs = threads.map(lambda rank: run([*EXAMPLE, tmp_path], RANK=rank, **shared), "01")
            assert len({each.stdout for each in outputs}) == 1
    else:
        run([*EXAMPLE, tmp_path, 1 + (way == "spawned")])
    ids, vectors = (
        np.concatenate(
            [np.load(path) for path in sorted(tmp_path.glob(f"predict_results/{name}_*"))]
        )
        for name in ("ids", "embedding")
    )
    assert len(os.listdir("predict_results")) == (2 if way == "one process" else 4)
    assert sorted(ids) == list(range(60))
    assert torch.load("checkpoint.pth", weights_only=True)["loss"] < 1.2
    direction = vectors[ids < 30].mean(0) - vectors[ids >= 30].mean(0)
    assert (vectors[ids < 30] @ direction).min() > (vectors[ids >= 30] @ direction).max()


LINGERS = ROOT / "tests/compat/programs/lingering_master.py"


@pytest.mark.long
@pytest.mark.cluster
def test_a_machine_that_is_ahead_does_not_join_the_last_calls_meeting():
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-c", LINGERS.read_text()]
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda rank: run(command, None, 90, RANK=rank, **shared), "01")
    assert first.stdout == second.stdout != ""


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({}, lambda m: torch.optim.Adam(m.parameters(), 0.001)),
        (
            {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0.2},
            lambda m: torch.optim.SGD(m.parameters(), 0.1, weight_decay=0.2),
        ),
        (
            {"optimizer": "momentum", "momentum": 0.5},
            lambda m: torch.optim.SGD(m.parameters(), 0.001, 0.5, nesterov=True),
        ),
    ],
)
def test_training_and_resuming_equal_plain_pytorch(options, optimizer):
    model = Line()
    expected, losses = train_plainly(
        model, [(x,) for x in BATCHES] * 3, lambda o: o["loss"], optimizer
    )
    Trainer(model, Inputs()).train(num_epochs=2, model_dir="first", **options)
    resumed = Trainer(Line(), Inputs())
    stats = resumed.train(resume="first/checkpoint.pth", **options)
    assert_same_weights(resumed.model, expected)
    assert (stats["epoch"], stats["loss"]) == (3, pytest.approx(np.mean(losses[12:]), 1e-5))
    saved = torch.load("checkpoint.pth", weights_only=True)
    assert set(saved) == {"epoch", "loss", "state_dict", "optimizer", "format_version"}
    final = np.mean([expected(x)["loss"].item() for x in BATCHES])
    assert Trainer(Line(), Inputs()).evaluate()["loss"] == pytest.approx(final, 1e-5)
    assert Trainer(Line(), Inputs()).evaluate(resume="first/checkpoint.pth")["loss"] > final


def test_a_checkpoint_of_format_version_1_opens():
    path, trainer = ROOT / "tests" / "formats" / "galileo-v1.pth", Trainer(Line(), Inputs())
    trainer.evaluate(resume=path)
    torch.testing.assert_close(trainer.model.state_dict(), torch.load(path)["state_dict"])
    assert trainer.train(resume=path)["epoch"] == 2


class Records(BaseHook):
    def __init__(self):
        self.calls = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *arguments: self.calls.append((name[3:], *arguments))
        return super().__getattribute__(name)


def test_hooks_and_overrides_run_in_order():
    hook, steps = Records(), []

    def noting(base, names):
        def method(name):
            return lambda *a, **k: steps.append(name) or getattr(base, name)(*a, **k)

        return type("Noting", (base,), {name: method(name) for name in names.split()})

    methods = (
        "run run_worker create_client do_train do_evaluate do_predict get_optimizer get_dataset"
    )
    module = noting(Module, "train_step evaluate_step predict_step")()
    trainer = noting(Trainer, methods)(Line(), module=module)
    for mode in (trainer.train, trainer.evaluate, trainer.predict):
        mode(hooks=[hook], start_epoch=4, inputs_fn=lambda **keywords: BATCHES[:1])
    opening, batch = "run run_worker create_client", "batch_begin batch_end"
    assert " ".join(steps) == (
        f"{opening} do_train get_optimizer get_dataset train_step "
        f"{opening} do_evaluate get_dataset evaluate_step "
        f"{opening} do_predict get_dataset predict_step"
    )
    assert " ".join(call[0] for call in hook.calls) == (
        f"train_begin epoch_begin {batch} epoch_end train_end "
        f"evaluate_begin {batch} evaluate_end predict_begin {batch} predict_end"
    )
    assert hook.calls[1:3] == [("epoch_begin", 4, 1), ("batch_begin", 1)]
    assert hook.calls[3][1]["loss"].item() == hook.calls[4][1]["loss"]
    assert trainer.config["is_master"] and trainer.run_config["mode"] == "predict"


def test_when_checkpoints_are_written():
    class Watches(BaseHook):
        saved, losses = [], []

        def on_epoch_end(self, outputs):
            self.losses.append(outputs["loss"])

        def on_epoch_begin(self, epoch, steps):
            self.saved.append(
                os.path.exists("checkpoint.pth") and torch.load("checkpoint.pth")["epoch"]
            )

    diverging = {"optimizer": "sgd", "learning_rate": 0.9, "num_epochs": 5, "hooks": Watches()}
    Trainer(Line(), Inputs()).train(save_checkpoint_epochs=2, **diverging)
    assert [*Watches.saved, torch.load("checkpoint.pth")["epoch"]] == [False, False, 2, 2, 4, 5]
    Watches.losses.clear()
    Trainer(Line(), Inputs()).train(save_best_model=True, **diverging | {"learning_rate": 1.5})
    best = torch.load("checkpoint.pth")
    assert (
        best["loss"] == min(Watches.losses) and best["epoch"] == np.argmin(Watches.losses) + 1 < 5
    )


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"log_steps": 2}, [2, 4, 6]), ({"log_steps": 1, "log_max_times_per_epoch": 2}, [3, 6])],
)
def test_logging(caplog, options, steps):
    Trainer(Line(), Inputs()).train(gpu_status=True, **options)
    assert [line.split(":")[0] for line in caplog.messages] == [
        *(f"Step {n}" for n in steps),
        "Epoch 1",
    ]
    assert "GPU memory" in caplog.messages[0]


def test_what_the_inputs_and_save_predict_fn_are_given():
    given, saved = [], []

    def endless(**keywords):
        given.append(keywords)
        return itertools.repeat(BATCHES[0])

    trainer = Trainer(Line(), Inputs(), zk_path="/p")
    assert trainer.train(inputs_fn=endless, max_id=100, batch_size=32, mine=1)["batch_count"] == 4
    expected = {"mode": "train", "world_size": 1, "global_rank": 0, "batch_num": 4, "mine": 1}
    expected |= {
        "multiprocessing_distributed": False,
        "zk_server": None,
        "zk_path": "/p",
        "services": {},
    }
    assert expected.items() <= given[0].items()
    assert trainer.train(inputs_fn=endless, batch_num=7)["batch_count"] == 7
    trainer.predict(model_dir="d", save_predict_fn=lambda *arguments: saved.append(arguments))
    ((ids, embeddings, folder, rank),) = saved
    assert (ids.shape, embeddings.shape, folder, rank) == ((24,), (24, 1), "d/predict_results", 0)


def test_a_seed_fixes_the_sampling():
    def trained(seed):
        trainer = Trainer(copy.deepcopy(model), seed=seed)
        return trainer.train(inputs_fn=lambda **keywords: [torch.randn(4, 1)])["loss"]

    model = Line()
    assert trained(1) == trained(1) != trained(2)


@pytest.mark.cluster
@pytest.mark.long
def test_spawned_processes_share_the_batches_and_report_a_failure():
    def own_share(global_rank, world_size, batch_num, fail=False, **keywords):
        if fail and global_rank == 1:
            raise KeyError("on rank 1")
        return BATCHES[global_rank::world_size][:batch_num]

    model, url = Line(), f"tcp://127.0.0.1:{free_port()}"
    pairs = [(torch.cat(BATCHES[start : start + 2]),) for start in (0, 2)]
    expected, _ = train_plainly(
        model, pairs, lambda o: o["loss"], lambda m: torch.optim.Adam(m.parameters())
    )
    trainer = Trainer(model, None, None, True, 2, dist_url=url, dist_backend="gloo")
    trainer.train(inputs_fn=own_share, batch_num=4)
    assert_same_weights(model, expected)
    with pytest.raises(WorkerError, match="on rank 1") as caught:
        trainer.train(inputs_fn=own_share, fail=True)
    assert caught.value.rank == 1


class SlowToExit(Trainer):
    def do_train(self):
        leave = os._exit  # The group keeps the meeting's port open, as it does under DDP.
        os._exit = lambda code, group=torch.distributed.group.WORLD: (time.sleep(1), leave(code))
        return super().do_train()


def test_the_next_call_finds_a_fixed_port_free():
    url = f"tcp://127.0.0.1:{free_port()}"
    trainer = SlowToExit(Line(), Inputs({}), None, True, 2, dist_url=url, dist_backend="gloo")
    assert trainer.train()["loss"] > trainer.train()["loss"]


def test_wrong_arguments():
    for call, message in [
        (lambda: Trainer(Line(), Inputs()).train(optimizer="adamw"), "'adam', 'sgd', 'momentum'"),
        (lambda: Trainer(Line()).train(), "no inputs"),
        (lambda: Trainer(Line(), BaseInputs()).evaluate(), "no evaluate_data"),
        (lambda: Trainer(Line(), Inputs(), rank=2, world_size=2), "rank must be"),
        (lambda: Trainer(Line(), Inputs(), world_size=2).train(), "MASTER_ADDR"),
        (lambda: Trainer(Line(), dist_backend="mpi"), "dist_backend"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(CheckpointError, match="missing"):
        Trainer(Line(), Inputs()).train(resume="missing")


@pytest.mark.cluster
@pytest.mark.skipif(not os.path.exists(ZOOKEEPER), reason="needs Debian's zookeeper package")
def test_discovery_in_a_real_zookeeper(tmp_path):
    pytest.importorskip("kazoo")
    from kazoo.client import KazooClient

    port, found = free_port(), []
    settings = {"dataDir": tmp_path, "clientPort": port, "clientPortAddress": "127.0.0.1"}
    settings["admin.enableServer"] = "false"
    (tmp_path / "zoo.cfg").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    main = "org.apache.zookeeper.server.ZooKeeperServerMain"
    server = subprocess.Popen([shutil.which("java"), "-cp", ZOOKEEPER, main, "zoo.cfg"])

    def train(path):
        trainer = Trainer(Line(), zk_server=f"127.0.0.1:{port}", zk_path=path)
        trainer.train(inputs_fn=lambda services, **others: found.append(services) or BATCHES)

    try:
        client = KazooClient(f"127.0.0.1:{port}")
        client.start(60)
        for name in "ab":
            client.create(f"/graph/{name}", name.encode() * 2, ephemeral=True, makepath=True)
        train("/graph")
        assert found == [{"a": b"aa", "b": b"bb"}]
        with pytest.raises(ClusterError, match="has no /other"):
            train("/other")
        client.stop()
    finally:
        server.kill()
        server.wait()
    with pytest.raises(ClusterError, match="Cannot reach ZooKeeper"):
        train("/graph")
