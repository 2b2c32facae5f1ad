"""Training without orca, written as a capable user would."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads import EPOCHS, SCALARS, SEED, WORKERS, WORKLOADS


def summary(ends, loss, start):
    """The first epoch is left out of the epoch time, for every contender."""
    return {"epoch_s": float(np.mean(np.diff(ends))), "total_s": time.time() - start, "loss": loss}


def read_tensors(workload, rank):
    table = pq.read_table(sorted(workload.folder().iterdir())[rank::WORKERS]).combine_chunks()
    if workload.features == ["x"]:
        features = [table["x"].chunk(0).flatten().to_numpy().reshape(len(table), -1)]
    else:
        features = [table[name].to_numpy() for name in workload.features]
        features = [np.column_stack(features)] if workload.features == SCALARS else features
    return [torch.tensor(each) for each in (*features, table["y"].to_numpy())]


def sliced(tensors, size):
    order = torch.randperm(len(tensors[0]), device=tensors[0].device)
    return zip(*(tensor[order].split(size) for tensor in tensors), strict=True)


def run_epochs(model, optimizer, batches):
    ends = []
    for _ in range(EPOCHS):
        total, rows = 0.0, 0
        for *features, target in batches():
            optimizer.zero_grad()
            loss = mse_loss(model(*features).reshape(-1), target)
            loss.backward()
            optimizer.step()
            total, rows = total + loss.item() * len(target), rows + len(target)
        ends.append(time.time())
    sums = torch.tensor([total, rows])
    dist.all_reduce(sums)
    return ends, float(sums[0] / sums[1])


def train(name, contender):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[name]
    tensors, model = read_tensors(workload, dist.get_rank()), workload.new_model()
    if contender != "limit":
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(
        model.parameters(), workload.rate, fused=contender != "stock" or None
    )
    loader = DataLoader(TensorDataset(*tensors), workload.batch_size, shuffle=True)
    batches = (
        (lambda: loader) if contender == "stock" else lambda: sliced(tensors, workload.batch_size)
    )
    result = run_epochs(model, optimizer, batches)
    dist.destroy_process_group()
    return result


def distributor(name, contender):
    """stock, tuned and limit: TorchDistributor, with Spark already up."""
    from pyspark.ml.torch.distributor import TorchDistributor

    from benchmarks.subject import spark_session

    spark_session()
    start = time.time()
    launcher = TorchDistributor(num_processes=WORKERS, local_mode=True, use_gpu=False)
    return summary(*launcher.run(train, name, contender), start)


def ray_train(name, contender):
    """Ray Train with Ray Data."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without this file, stock Ray asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0")
        import ray.data
        import ray.train.torch

        workload = WORKLOADS[name]

        def loop():
            torch.set_num_threads(1)
            model = ray.train.torch.prepare_model(workload.new_model())
            shard = ray.train.get_dataset_shard("train")

            def batches():
                size = workload.batch_size
                options = {"local_shuffle_buffer_size": 100 * size, "local_shuffle_seed": SEED}
                for batch in shard.iter_torch_batches(batch_size=size, **options):
                    yield *(batch[each] for each in workload.features), batch["y"]

            result = run_epochs(model, torch.optim.Adam(model.parameters(), workload.rate), batches)
            if dist.get_rank() == 0:
                torch.save(result, Path(home, "result"))

        def as_tensors(table):
            rows = table["x"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
            return {"x": rows, "y": table["y"].to_numpy()}

        start = time.time()
        # Two more logical CPUs than workers, or Ray Data's own tasks could not run.
        ray.init(address="local", num_cpus=WORKERS + 2, include_dashboard=False, _temp_dir=home)
        files = ray.data.read_parquet(str(workload.folder()))
        ray.train.torch.TorchTrainer(
            loop,
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
            run_config=ray.train.RunConfig(storage_path=home),
            datasets={"train": files.map_batches(as_tensors, batch_format="pyarrow").materialize()},
        ).fit()
        result = summary(*torch.load(Path(home, "result")), start)
        ray.shutdown()
        return result
