"""Measures the memory and the step of a sharded model on local workers. It needs Linux.

    python scripts/measure_sharding.py embeddings --rows 40000000
    python scripts/measure_sharding.py full --model distilbert/distilgpt2

Pass --whole for the same model without sharding.
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import orca
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

MB = 1 << 20


def memory(name):
    """Return an entry of this process's status in bytes. VmRSS is now, and VmHWM the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))


def note_start(folder):
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    Path(folder, f"start-{Path('/proc/self').resolve().name}").write_text(str(memory("VmRSS")))


def growth(folder):
    start = int(Path(folder, f"start-{Path('/proc/self').resolve().name}").read_text())
    return (memory("VmHWM") - start) // MB


class Measure(Callback):
    def __init__(self, folder):
        self.folder = folder
        self.seconds = []

    def before_train_iter(self, runner):
        self.began = time.perf_counter()

    def after_train_iter(self, runner):
        self.seconds.append(time.perf_counter() - self.began)

    def after_run(self, runner):
        states = [each for state in runner.optimizer.state.values() for each in state.values()]
        tensors = [*runner.model.parameters(), *filter(torch.is_tensor, states)]
        held = sum(getattr(each, "to_local", each.detach)().nbytes for each in tensors)
        found = {
            "weights and optimizer state, MB": held // MB,
            "growth, MB": growth(self.folder),
            "step, ms": round(1000 * statistics.median(self.seconds), 1),
        }
        Path(self.folder, f"rank-{runner.rank}").write_text(json.dumps(found))


def table_model(rows, config):
    table = nn.Embedding(rows, 32, sparse=True)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(8 * 32, 64), nn.ReLU(), nn.Linear(64, 1))


def of_table(arguments):
    ids = np.random.default_rng(0).integers(arguments.rows, size=(200_000, 8))
    data = pd.DataFrame({"ids": list(ids), "y": (ids[:, 0] % 2).astype("float32")})
    keywords = {"model": functools.partial(table_model, arguments.rows), "task": "regression"}
    return keywords, data, {"batch_size": 256, "feature_cols": "ids", "label_cols": "y"}


def language_model(name, config):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name)


def of_language_model(arguments):
    tokens = list(np.random.default_rng(0).integers(1000, 1010, size=(24, 16)))
    data = pd.DataFrame({"tokens": tokens, "targets": tokens})
    keywords = {
        "model": functools.partial(language_model, arguments.model),
        "optimizer": lambda model, config: torch.optim.AdamW(model.parameters(), 5e-5),
    }
    columns = {"feature_cols": {"input_ids": "tokens"}, "label_cols": {"labels": "targets"}}
    return keywords, data, {"batch_size": 2, **columns}


def prepare(sharding, folder):
    """Import what the job needs, which is not the model's memory."""
    from torch.distributed import checkpoint, fsdp  # noqa: F401

    if sharding == "full":
        from transformers import AutoModelForCausalLM, GPT2LMHeadModel  # noqa: F401
    note_start(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sharding", choices=["embeddings", "full"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    job = of_table if arguments.sharding == "embeddings" else of_language_model
    keywords, data, fit_keywords = job(arguments)
    with tempfile.TemporaryDirectory() as folder:
        prepare(arguments.sharding, folder)
        start = time.perf_counter()
        with Estimator.from_torch(
            sharding=None if arguments.whole else arguments.sharding,
            model_dir=f"{folder}/run",
            initialization_hook=functools.partial(prepare, arguments.sharding, folder),
            backend="local",
            num_workers=arguments.workers,
            seed=0,
            **keywords,
        ) as estimator:
            history = estimator.fit(data, callbacks=[Measure(folder)], **fit_keywords)
        print(f"fit: {time.perf_counter() - start:.0f} s, loss {history[-1]['train_loss']:.5f}")
        for file in sorted(Path(folder).glob("rank-*")):
            print(file.name, file.read_text())
        print(f"the driver's growth: {growth(folder):,} MB")
        estimator.export(f"{folder}/model")
        print(f"with the export: {growth(folder):,} MB")
        if arguments.sharding == "embeddings":
            note_start(folder)
            orca.load_model(f"{folder}/model").predict(data[:1])
            print(f"the growth to load it and serve a row: {growth(folder):,} MB")


if __name__ == "__main__":
    main()
