"""Galileo's Trainer. Each of its processes runs one of the engine's workers, without Ray."""

import io
import math
import os
from typing import Any

import numpy as np
import torch

from orca._batches.feeds.feed import BatchOptions
from orca._driver.display import Display
from orca._model import checkpoint_file
from orca._model.settings import Recipe, Settings
from orca._runtime import files, randomness
from orca._runtime.arguments import DefaultInt, check_choice, check_count
from orca._runtime.cluster.environment import usable_cpus
from orca._training.protocol import Ends, Event, FitPlan, RunPlan, Saved
from orca._workers.jobs.base import Build
from orca._workers.jobs.calls import Evaluate, Fit
from orca._workers.jobs.rows import Created
from orca._workers.worker import Worker
from orca.compat.galileo import _bridge, _discovery, _options, _processes
from orca.compat.galileo._parts import Module
from orca.errors import CheckpointError

_FORMAT_VERSION = 1


class Trainer:
    """Trains, evaluates and predicts in this process, in spawned ones, or on several machines.

    The environment variables ``RANK``, ``WORLD_SIZE``, ``MASTER_ADDR`` and ``MASTER_PORT`` override
    the arguments.

    Args:
        model: The model, whose ``forward`` returns a dict. It has the trained weights afterwards.
        inputs: A ``BaseInputs`` that provides the batches. Otherwise pass ``inputs_fn`` to a run.
        module: A ``Module`` with custom steps.
        multiprocessing_distributed: Whether to spawn processes. Several machines always do.
        num_procs_per_shard: The number of processes to spawn on each machine. By default, one for
            each GPU, or else for each CPU.
        rank: This machine's number, counted from 0.
        world_size: The number of machines.
        dist_url: The rendezvous: ``tcp://host:port``, ``file://path`` or ``env://``.
        dist_backend: ``"gloo"`` or ``"nccl"``. By default it follows from the device.
        seed: The random seed.
        zk_server: The ZooKeeper server in which the graph's data servers are registered.
        zk_path: The ZooKeeper path under which they are registered.

    Examples:
        >>> import torch
        >>> from orca.compat.galileo import Trainer
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, batch):
        ...         return {"loss": super().forward(batch).square().mean()}
        >>> stats = Trainer(Model(1, 1)).train(inputs_fn=lambda **_: [torch.ones(4, 1)])
        >>> "loss" in stats
        True
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: Any = None,
        module: Module | None = None,
        multiprocessing_distributed: bool = False,
        num_procs_per_shard: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        dist_url: str | None = None,
        dist_backend: str | None = None,
        seed: int | None = None,
        zk_server: str | None = None,
        zk_path: str = "/galileo",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
        rank = int(os.environ.get("RANK", rank))
        world_size = int(os.environ.get("WORLD_SIZE", world_size))
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
        check_count("num_procs_per_shard", num_procs_per_shard, optional=True)
        check_choice("dist_backend", dist_backend, (None, "gloo", "nccl"))
        device = "cuda" if dist_backend == "nccl" else "auto"
        self._settings = Settings(seed=seed, device=device, nccl=dist_backend != "gloo")
        self.model = model
        self.inputs = inputs
        self.module = module or Module()
        self.run_config: dict[str, Any] = {}
        processes = num_procs_per_shard or torch.cuda.device_count() or usable_cpus()
        self.config: dict[str, Any] = {
            "multiprocessing_distributed": multiprocessing_distributed or world_size > 1,
            "num_procs_per_shard": processes,
            "rank": rank,
            "world_size": world_size,
            "dist_url": dist_url,
            "zk_server": zk_server,
            "zk_path": zk_path,
            "use_cuda": torch.cuda.is_available(),
            "global_rank": rank,
            "local_rank": 0,
            "is_master": rank == 0,
        }
        self._services: dict[str, bytes] = {}

    def train(self, **kwargs: Any) -> Any:
        """Train the model, and return a dict with the last epoch's statistics.

        Args:
            **kwargs: The keywords of ``run``.
        """
        return self.run(mode="train", **kwargs)

    def evaluate(self, **kwargs: Any) -> Any:
        """Evaluate the model, and return a dict with the mean of each of its scalars.

        Args:
            **kwargs: The keywords of ``run``.
        """
        return self.run(mode="evaluate", **kwargs)

    def predict(self, **kwargs: Any) -> Any:
        """Save each process's ids and embeddings in ``<model_dir>/predict_results``.

        Args:
            **kwargs: The keywords of ``run``.
        """
        return self.run(mode="predict", **kwargs)

    def run(self, mode: str = "train", **kwargs: Any) -> Any:
        """Call ``run_worker`` in each of this machine's processes.

        Args:
            mode: ``"train"``, ``"evaluate"`` or ``"predict"``.
            **kwargs: Galileo's keywords, such as ``inputs_fn``, ``model_dir``, ``num_epochs``,
                ``optimizer``, ``learning_rate``, ``resume`` and ``hooks``. The inputs receive all
                of them, including any that the Trainer does not know.

        Returns:
            The result of this machine's first process.
        """
        own_data = type(self).get_dataset is not Trainer.get_dataset
        self.run_config = _options.checked(mode, kwargs, own_data or self.inputs is not None)
        config = self.config
        spawns = config["multiprocessing_distributed"]
        meeting = _processes.find_meeting(config["dist_url"], config["world_size"])
        count = config["num_procs_per_shard"] if spawns else 1
        self._machines = _processes.Machines(config["rank"], config["world_size"], count, meeting)
        if spawns:
            return _processes.spawn(self, self._machines)
        return self.run_worker(0)

    def run_worker(self, local_rank: int) -> Any:
        """Join the process group, call ``create_client``, and return the result of ``do_<mode>``.

        Args:
            local_rank: This process's number on its machine.
        """
        place, listener = self._machines.place(local_rank)
        self.config.update(global_rank=place.rank, local_rank=local_rank, is_master=not place.rank)
        self.create_client()
        self._worker = Worker(self._on_event)
        self._worker.listener = listener
        recipe = Recipe(_bridge.Steps, lambda _: self.model, config={"module": self.module})
        try:
            self._worker.join(place, recipe, self._settings)
            Build(recipe, self._settings, None).run(self._worker, None)
            result = getattr(self, f"do_{self.run_config['mode']}")()
        except BaseException:
            _processes.close_after_failure(self._detach_worker())
            raise
        self._detach_worker().close()
        return result

    def _detach_worker(self) -> Worker:
        """Remove the worker and return it, so that a later run can pickle the Trainer."""
        worker = self._worker
        del self._worker
        return worker

    def create_client(self) -> None:
        """With ``zk_server``, find the data servers that the inputs get as ``services``."""
        if self.config["zk_server"]:
            self._services = _discovery.find_services(
                self.config["zk_server"], self.config["zk_path"]
            )

    def _input_keywords(self, mode: str) -> dict[str, Any]:
        keywords = dict(self.run_config)
        for key in ("batch_size", "max_id"):
            keywords[key] = keywords[key] or getattr(self.inputs, "config", {}).get(key)
        processes = self._machines.count * self._machines.processes
        total = keywords["batch_num"]
        if total is None and keywords["max_id"] and keywords["batch_size"]:
            total = math.ceil(keywords["max_id"] / keywords["batch_size"])
        shared = ("global_rank", "multiprocessing_distributed", "zk_server", "zk_path")
        return {
            **keywords,
            **{key: self.config[key] for key in shared},
            "mode": mode,
            "world_size": processes,
            "batch_num": total and math.ceil(total / processes),
            "services": self._services,
        }

    def get_dataset(self, mode: str) -> Any:
        """Return this process's batches, from ``inputs_fn`` or else from ``inputs``.

        Args:
            mode: ``"train"``, ``"evaluate"`` or ``"predict"``.
        """
        keywords = self._input_keywords(mode)
        if keywords["inputs_fn"] is not None:
            return keywords["inputs_fn"](**keywords)
        self.inputs.config.update({k: v for k, v in keywords.items() if v is not None})
        return getattr(self.inputs, f"{mode}_data")()

    def get_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer that the run's keywords ask for. Override it to use another."""
        return _options.make_optimizer(self.model, self.run_config)

    def _prepare(self, mode: str) -> tuple[Created, _bridge.Hooks]:
        """Return the worker's data, and the hooks."""
        replica = self._worker.replica
        limit = self._input_keywords(mode)["batch_num"] if mode == "train" else None
        with randomness.seeded(randomness.derive(replica.seed, randomness.CREATOR, replica.rank)):
            batches = _bridge.Batches(lambda: self.get_dataset(mode), limit)
        assert isinstance(replica.operator, _bridge.Steps)
        hooks = _bridge.Hooks(self.run_config, replica.operator, batches.steps)
        return Created(lambda _: batches), hooks

    def _checkpoint_path(self) -> str:
        return files.join(self.run_config["model_dir"], "checkpoint.pth")

    def _restore(self, location: Any) -> dict[str, Any]:
        """Load a checkpoint, which only the master's machine need have."""
        replica = self._worker.replica
        saved = None
        if location and replica.rank == 0:
            saved = checkpoint_file.read_as_saved(location)
        saved = replica.collective.broadcast(saved)
        if saved is None:
            return {}
        try:
            state = {
                "models": [saved["state_dict"]],
                "optimizers": [saved["optimizer"]],
                "epoch": saved["epoch"],
            }
            replica.load_state(checkpoint_file.normalise(state, location))
        except Exception as error:
            raise CheckpointError(f"{location} does not suit this Trainer: {error!r}") from error
        return dict(saved)

    def do_train(self) -> dict[str, Any]:
        """Train for ``num_epochs`` further epochs in this process, and return the statistics."""
        options = self.run_config
        replica = self._worker.replica
        replica.adopt("optimizers", self.get_optimizer())
        replica.set_progress(options["start_epoch"], replica.global_step)
        resumed = self._restore(options["resume"])
        self._best = math.inf
        # With save_best_model, only a lower loss may replace the checkpoint that was resumed.
        if resumed and files.normalise(options["resume"]) == files.normalise(
            self._checkpoint_path()
        ):
            self._best = resumed["loss"]
        self._last_epoch = replica.epoch + options["num_epochs"]
        data, hooks = self._prepare("train")
        hooks.fire("on_train_begin")
        plan = FitPlan([hooks], ends=Ends(self._last_epoch), snapshot_seconds=math.inf)
        fit = Fit(plan, data, BatchOptions("train", 1)).start(self._worker, None)
        fit()
        hooks.fire("on_train_end")
        return hooks.stats

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, Saved) or event.stats is None:
            Display()(event)
            return
        options = self.run_config
        epoch = event.snapshot.epoch
        loss = event.stats.get("loss")
        if options["save_best_model"]:
            if loss is None:
                raise ValueError("save_best_model needs a 'loss' from train_step.")
            due = loss < self._best
            self._best = min(loss, self._best)
        else:
            due = epoch % options["save_checkpoint_epochs"] == 0 or epoch == self._last_epoch
        if due:
            state = event.snapshot.open()
            parts = {
                "state_dict": state["models"][0],
                "optimizer": state["optimizers"][0],
                "epoch": epoch,
                "loss": loss,
                "format_version": _FORMAT_VERSION,
            }
            checkpoint_file.write(self._checkpoint_path(), parts)

    def _run_through(self, mode: str) -> _bridge.Hooks:
        """Load the checkpoint if there is one, and evaluate or predict all batches."""
        filesystem, path = files.locate(self._checkpoint_path())
        location = self.run_config["resume"]
        if not location and filesystem.exists(path):
            location = self._checkpoint_path()
        self._restore(location)
        data, hooks = self._prepare(mode)
        hooks.fire(f"on_{mode}_begin")
        plan = RunPlan([hooks], {"predicting": mode == "predict"})
        Evaluate(plan, data, DefaultInt(1)).run(self._worker, None)
        return hooks

    def do_evaluate(self) -> dict[str, Any]:
        """Evaluate the checkpoint, or the model as it is if there is none."""
        hooks = self._run_through("evaluate")
        hooks.fire("on_evaluate_end")
        return hooks.stats

    def do_predict(self) -> None:
        """Predict with the checkpoint, or the model as it is, and call ``save_predict_fn``."""
        hooks = self._run_through("predict")
        outputs = hooks.operator.predictions
        hooks.fire("on_predict_end", outputs)
        ids = _concatenated(outputs, "ids")
        embeddings = _concatenated(outputs, "embeddings")
        folder = files.join(self.run_config["model_dir"], "predict_results")
        filesystem, path = files.locate(folder)
        filesystem.makedirs(path, exist_ok=True)
        save = self.run_config["save_predict_fn"] or _save_arrays
        save(ids, embeddings, folder, self.config["global_rank"])


def _concatenated(outputs: list[dict[str, torch.Tensor]], key: str) -> np.ndarray:
    if not outputs:
        return np.empty(0)
    return torch.cat([each[key] for each in outputs]).numpy()


def _save_arrays(ids: np.ndarray, embeddings: np.ndarray, folder: str, rank: int) -> None:
    for name, values in (("ids", ids), ("embedding", embeddings)):
        content = io.BytesIO()
        np.save(content, values)
        files.write_whole(files.join(folder, f"{name}_{rank}.npy"), content.getvalue())
