"""Galileo's Trainer learns vertex embeddings of a graph with two communities.

Usage: graph_embeddings.py MODEL_DIR [PROCESSES]. For several machines, start it on each with
RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import logsigmoid

from orca.compat.galileo import BaseInputs, Trainer

VERTICES = 60


class Graph(BaseInputs):
    """Edges are common within each half of the vertices, and rare between the halves."""

    def __init__(self):
        super().__init__()
        half = torch.arange(VERTICES) < VERTICES // 2
        chance = torch.where(half[:, None] == half, 0.4, 0.01)
        self.edges = torch.bernoulli(chance, generator=torch.Generator().manual_seed(0)).nonzero()

    def train_data(self):
        size = self.config["batch_size"]
        for _ in range(self.config["batch_num"]):
            source, target = self.edges[torch.randint(len(self.edges), (size,))].T
            yield {"source": source, "target": target, "other": torch.randint(VERTICES, (size,))}

    evaluate_data = train_data

    def predict_data(self):
        own = torch.arange(self.config["global_rank"], VERTICES, self.config["world_size"])
        return [{"source": ids} for ids in own.split(self.config["batch_size"])]


class Vertices(nn.Embedding):
    def forward(self, batch):
        found = {key: nn.Embedding.forward(self, ids) for key, ids in batch.items()}
        if "target" not in found:
            return {"ids": batch["source"], "embeddings": found["source"]}
        linked, other = ((found["source"] * found[key]).sum(1) for key in ("target", "other"))
        loss = -(logsigmoid(linked) + logsigmoid(-other)).mean()
        return {"loss": loss, "ranked": (linked > other).float().mean()}


if __name__ == "__main__":
    processes = int(sys.argv[2]) if len(sys.argv) > 2 else 1
    torch.manual_seed(0)
    trainer = Trainer(
        Vertices(VERTICES, 4),
        Graph(),
        multiprocessing_distributed=processes > 1,
        num_procs_per_shard=processes,
        seed=0,
    )
    options = {"model_dir": sys.argv[1], "batch_size": 64, "batch_num": 40}
    print(trainer.train(num_epochs=10, learning_rate=0.05, log_steps=100, **options))
    trainer.predict(**options)
