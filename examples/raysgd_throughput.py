"""A RaySGD-style benchmark: the operator makes up its own batch and reports images a second."""

import timeit

import torch
from torch import nn

from orca.compat.raysgd import TorchTrainer, TrainingOperator


class Synthetic(TrainingOperator):
    def setup(self, config):
        model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(3600, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        self.model, self.optimizer = self.register(models=model, optimizers=optimizer)
        self.images = torch.randn(config["batch_size"], 3, 32, 32, device=self.device)
        self.labels = torch.randint(10, (config["batch_size"],), device=self.device)

    def step(self):
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(self.images), self.labels).backward()
        self.optimizer.step()

    def train_epoch(self, iterator, info):
        return {"img_sec": 20 * len(self.images) / timeit.timeit(self.step, number=20)}


trainer = TorchTrainer(training_operator_cls=Synthetic, config={"batch_size": 32}, num_workers=2)
rates = [trainer.train()["img_sec"] for _ in range(3)]
print("Images a second and worker:", [round(rate) for rate in rates])
trainer.shutdown()
