import os
import signal

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from orca.compat import raysgd, zoo
from orca.compat.raysgd import BATCH_SIZE, LinearDataset, PyTorchTrainer, TorchTrainer
from orca.errors import ClusterError, WorkerError
from tests.support import ROOT, assert_same_weights, classes, classifier, predictions, run_program

pytestmark = pytest.mark.usefixtures("ray_cluster")


def line(config):
    return nn.Linear(1, 1)


def stepper(model, config):
    if isinstance(model, list):
        return [stepper(each, config) for each in model]
    return torch.optim.SGD(model.parameters(), lr=config.get("lr", 0.01), momentum=0.8)


def points(config):
    return LinearDataset(2, 5, 400), LinearDataset(2, 5, 101)


def class_data(config):
    return TensorDataset(*map(torch.as_tensor, classes(200).values()))


def halving(optimizer, config):
    return ExponentialLR(optimizer, 0.5)


LINE = {"model_creator": line, "optimizer_creator": stepper, "loss_creator": nn.MSELoss}
CREATORS = {**LINE, "data_creator": points}
CLASSES = {"model_creator": classifier, "optimizer_creator": stepper, "config": {"lr": 0.2}}
CLASSES["loss_creator"] = nn.CrossEntropyLoss


class Registers(raysgd.TrainingOperator):
    def setup(self, config):
        model = line(config)
        self.register(models=model, optimizers=stepper(model, config), criterion=nn.MSELoss())
        train, validation = (DataLoader(each, 8, shuffle=True) for each in points(config))
        self.register_data(train_loader=train, validation_loader=validation)


STYLES = {
    "creators": lambda n: TorchTrainer(**CREATORS, num_workers=n),
    "register": lambda n: TorchTrainer(training_operator_cls=Registers, num_workers=n),
    "from_creators": lambda n: TorchTrainer(
        training_operator_cls=raysgd.TrainingOperator.from_creators(**CREATORS), num_workers=n
    ),
    "0.8.2": lambda n: PyTorchTrainer(line, points, stepper, nn.MSELoss, num_replicas=n),
    "zoo": lambda n: zoo.PyTorchTrainer(line, points, stepper, nn.MSELoss, num_workers=n),
}


@pytest.mark.variants
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("style", STYLES)
def test_each_trainer_finds_the_line(style, count):
    trainer = STYLES[style](count)
    epochs = 10 * count  # The same number of steps.
    history = trainer.train(epochs) if style == "zoo" else [trainer.train() for _ in range(epochs)]
    assert (history[-1]["epoch"], history[-1]["num_samples"]) == (epochs, 400)
    result = trainer.validate()
    assert result["num_samples"] == 101 and "val_accuracy" not in result
    assert result["validation_loss" if style == "0.8.2" else "val_loss"] < 1e-3
    model = trainer.get_model()
    assert (model.weight.item(), model.bias.item()) == pytest.approx((2, 5), abs=0.05)
    trainer.shutdown()


@pytest.mark.parametrize(
    ("config", "batches"),
    [({}, 13), ({"batch_size": 50}, 4), ({BATCH_SIZE: 50, "batch_size": 1}, 8)],
)
def test_the_batch_size_of_a_dataset(config, batches):
    trainer = TorchTrainer(**CREATORS, config=config, num_workers=2)
    assert trainer.train()["batch_count"] == batches
    seen = trainer.apply_all_operators(lambda operator: operator.config)
    assert seen[0] == {**config, **({BATCH_SIZE: 25} if BATCH_SIZE in config else {})}


class Notes(raysgd.TrainingOperator):
    def train_batch(self, batch, batch_info):
        vars(self).setdefault("seen", []).append(round(batch[0][0].item()))
        return {**super().train_batch(batch, batch_info), "tag": batch_info.get("tag")}


def test_num_steps_goes_on_where_it_stopped_and_wraps_round():
    loader = lambda config: DataLoader(LinearDataset(0, 0, 10), 2)  # noqa: E731
    trainer = TorchTrainer(**LINE, data_creator=loader, training_operator_cls=Notes)
    stats = [trainer.train(num_steps=3, info={"tag": "t"}, profile=True) for _ in range(2)]
    assert trainer.apply_all_operators(lambda operator: operator.seen) == [[0, 2, 4, 6, 8, 0]]
    assert (stats[1]["batch_count"], stats[1]["tag"]) == (3, "t") and stats[1]["profile"]
    trainer.shutdown()
    trainer.train(num_steps=1)
    assert trainer.apply_all_operators(lambda operator: operator.seen) == [[2]]
    with pytest.raises(ValueError, match="no validation data"):
        trainer.validate()


def test_validation_of_class_scores():
    data = lambda config: (class_data(config), class_data(config))  # noqa: E731
    new = TorchTrainer(**CLASSES, data_creator=data, num_workers=2)
    old = PyTorchTrainer(**CLASSES, data_creator=data, num_replicas=2)
    for trainer, key in (new, "val_accuracy"), (old, "mean_accuracy"):
        stats = [trainer.train() for _ in range(5)][-1]
        x, y = class_data({}).tensors
        accuracy = (trainer.get_model()(x).argmax(1) == y).double().mean().item()
        assert trainer.validate()[key] == pytest.approx(accuracy) and accuracy > 0.9
    assert stats["batch_processed"] == 200 and {"train_loss", "batch_time", "data_time"} < set(
        stats
    )
    assert {"validation_loss", "mean_loss", "batch_processed", "batch_time"} < set(old.validate())
    parts = new.validate(num_steps=2, profile=True, reduce_results=False, info={})
    assert [each["num_samples"] for each in parts] == [32, 32] and parts[0]["profile"]
    assert len(new.train(reduce_results=False)) == 2


def test_batches_of_two_inputs_and_an_operators_own_loss():
    class OwnLoss(raysgd.TrainingOperator):
        def forward_batch(self, batch, batch_info):
            output = self.model(*batch[:2])
            return output, batch[2], (output - batch[2]).square().mean()

    trainer = TorchTrainer(
        model_creator=lambda config: nn.Bilinear(1, 1, 1),
        optimizer_creator=stepper,
        data_creator=lambda config: [(torch.ones(3, 1),) * 3] * 50,
        training_operator_cls=OwnLoss,
    )
    assert trainer.train()["last_train_loss"] < 1e-3


@pytest.mark.parametrize("kind", [TorchTrainer, PyTorchTrainer, zoo.PyTorchTrainer])
@pytest.mark.parametrize(("frequency", "steps"), [("batch", 25), ("epoch", 1), ("manual", 0)])
def test_schedulers(kind, frequency, steps):
    trainer = kind(**CREATORS, scheduler_creator=halving, scheduler_step_freq=frequency)
    trainer.train()
    inner = getattr(trainer, "_trainer", trainer)
    assert inner._driver.state.contents()["schedulers"][0]["last_epoch"] == steps


@pytest.mark.parametrize("kind", [TorchTrainer, PyTorchTrainer])
def test_update_scheduler(kind, tmp_path):
    plateau = lambda optimizer, config: ReduceLROnPlateau(optimizer, patience=0)  # noqa: E731
    trainer = kind(**CREATORS, scheduler_creator=plateau, scheduler_step_freq="manual")
    trainer.train()
    trainer.update_scheduler(1.0)
    trainer.update_scheduler(2.0)
    saved = torch.load(trainer.save(tmp_path / "m"), weights_only=True)
    assert saved["optimizers"][0]["param_groups"][0]["lr"] == pytest.approx(0.001)
    with pytest.raises(ValueError, match="no scheduler"):
        kind(**CREATORS).update_scheduler(1.0)


def each_pair(config, models, iterator, criterion, optimizers, scheduler=None):
    pairs = enumerate(zip(models, optimizers, strict=True))
    return {f"model {i}": raysgd.train(config, m, iterator, criterion, o) for i, (m, o) in pairs}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("several", [False, True])
def test_save_and_restore_give_equal_tensors(tmp_path, several, count):
    models = (lambda config: [line(config), line(config)]) if several else line
    function = each_pair if several else None

    def make():
        return PyTorchTrainer(
            models, points, stepper, nn.MSELoss, None, function, num_replicas=count
        )

    first, second = make(), make()
    stats = first.train()
    if several:
        assert [stats[f"model {i}"]["batch_processed"] for i in (0, 1)] == [400 // count] * 2
    first.save(tmp_path / "m")
    first.shutdown()
    second.restore(tmp_path / "m")
    third, fourth = (TorchTrainer(**CREATORS | {"model_creator": models}) for _ in range(2))
    third.load(tmp_path / "m")
    os.remove(tmp_path / "m")
    fourth.load_state_dict(third.state_dict())
    expected = nn.ModuleList(first.get_model()) if several else first.get_model()
    for other in (second, third, fourth):
        found = other.get_model()
        assert_same_weights(nn.ModuleList(found) if several else found, expected, tolerance=0)


def test_several_models_need_their_own_functions():
    models = lambda config: [line(config), line(config)]  # noqa: E731
    trainer = PyTorchTrainer(models, points, stepper, nn.MSELoss)
    with pytest.raises(ValueError, match="need a train_function"):
        trainer.train()
    with pytest.raises(ValueError, match="need a validation_function"):
        trainer.validate()

    def count(config, models, iterator, criterion, scheduler=None):
        return {"sizes": {len(batch[1]) for batch in iterator}, "models": len(models)}

    options = {"validation_function": count, "dataloader_config": {"drop_last": True}}
    result = PyTorchTrainer(
        models, points, stepper, nn.MSELoss, batch_size=20, num_replicas=2, **options
    ).validate()
    assert (result["sizes"], result["models"]) == ({10}, 2)


def test_wrap_ddp_and_add_dist_sampler():
    apart = TorchTrainer(**CREATORS, num_workers=2, wrap_ddp=False, add_dist_sampler=False)
    assert apart.train()["num_samples"] == 800
    first, second = apart.apply_all_operators(lambda operator: operator.model.weight.item())
    assert first != second

    def wrapped(config):
        return DistributedDataParallel(line(config))

    own = TorchTrainer(**CREATORS | {"model_creator": wrapped}, num_workers=2, wrap_ddp=False)
    own.train()
    weights = own.apply_all_operators(lambda operator: operator.model.module.weight.item())
    assert weights == [own.get_model().weight.item()] * 2


@pytest.mark.variants
@pytest.mark.parametrize("kind", [TorchTrainer, PyTorchTrainer, zoo.PyTorchTrainer])
def test_hooks_and_mixed_precision(kind, tmp_path):
    class Checks(nn.Linear):
        def forward(self, x):
            assert (tmp_path / "hook").exists() and torch.is_autocast_enabled(x.device.type)
            return super().forward(x)

    def hook(*worker):
        (tmp_path / "hook").write_text(str([each.rank for each in worker]))

    parts = CREATORS | {"model_creator": lambda config: Checks(1, 1)}
    kind(**parts, initialization_hook=hook, use_fp16=True).train()
    assert (tmp_path / "hook").read_text() == ("[0]" if kind is PyTorchTrainer else "[]")


def test_resources_backends_bars_and_timeouts(capsys):
    with pytest.raises(ClusterError, match="need 6 CPUs"):
        TorchTrainer(**CREATORS, num_workers=2, num_cpus_per_worker=3).train()
    for kind in (TorchTrainer, PyTorchTrainer):
        with pytest.raises(ValueError, match="needs use_gpu"):
            kind(**CREATORS, backend="nccl", use_gpu=False)
        if not torch.cuda.is_available():
            with pytest.raises(ClusterError, match="GPUs"):
                kind(**CREATORS, use_gpu=True).train()
    trainer = TorchTrainer(**CREATORS, backend="gloo", use_tqdm=True, timeout_s=2)
    assert trainer.apply_all_workers(torch.distributed.get_backend) == ["gloo"]
    for each in (trainer, zoo.PyTorchTrainer(**CREATORS, use_tqdm=True)):
        each.train()
        assert "100%" in capsys.readouterr().err
    os.kill(trainer.apply_all_workers(os.getpid)[0], signal.SIGSTOP)
    with pytest.raises(WorkerError, match="silent for 2 s"):
        trainer.train(max_retries=0)


def test_max_retries(tmp_path):
    def dies_once(*arguments, **keywords):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return raysgd.train(*arguments, **keywords)

    assert PyTorchTrainer(**CREATORS, train_function=dies_once).train(max_retries=1)["epoch"] == 1
    assert (tmp_path / "died").exists()


def test_zoos_trainer_has_one_worker_a_node():
    trainer = zoo.PyTorchTrainer(**CREATORS, training_operator_cls=Notes, config={BATCH_SIZE: 100})
    assert [(each["batch_count"], each["tag"]) for each in trainer.train(nb_epoch=2)] == [
        (4, None)
    ] * 2


@pytest.mark.parametrize("count", [1, 2])
def test_the_estimator_wrapper(tmp_path, count):
    options = CLASSES | {"config": {"lr": 0.2, "batch_size": 10}, "workers_per_node": count}
    wrapper = zoo.PyTorchRayEstimatorWrapper(**options)
    history = wrapper.fit(class_data, epochs=5, profile=True, reduce_results=False, info={})
    assert history[-1][0]["batch_count"] == 20 // count and history[-1][0]["profile"]
    assert wrapper.evaluate(class_data, num_steps=2, profile=True)["num_samples"] == 20 * count
    accuracy = wrapper.evaluate(class_data)["val_accuracy"]
    chosen = predictions(wrapper.predict(class_data, batch_size=7)).argmax(1)
    assert (chosen == classes(200)["y"]).mean() == accuracy > 0.9
    other = zoo.PyTorchRayEstimatorWrapper(**options)
    other.load(wrapper.save(tmp_path / "m"))
    wrapper.shutdown()
    assert_same_weights(other.get_model(), wrapper.get_model(), tolerance=0)


@pytest.mark.long
def test_none_of_them_starts_a_jvm(tmp_path):
    program = ROOT / "tests/compat/programs/without_spark.py"
    assert run_program(tmp_path, program).stdout == f"{[True] * 5}\n200\n"
