"""Two models and two optimizers: a small GAN that learns a Gaussian cloud."""

import numpy as np
import torch
from torch import nn

from orca.learn.pytorch import Estimator, TrainingOperator


def make_models(config):
    return nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))


def make_optimizers(models, config):
    return [torch.optim.Adam(each.parameters(), lr=0.005, betas=(0.5, 0.99)) for each in models]


class Adversarial(TrainingOperator):
    def train_batch(self, real, batch_info):
        generator, critic = self.models
        generator_optimizer, critic_optimizer = self.optimizers
        fake = generator(torch.randn_like(real))
        ones = torch.ones(len(real), 1, device=self.device)

        critic_optimizer.zero_grad()
        critic_loss = self.criterion(critic(real), ones)
        critic_loss += self.criterion(critic(fake.detach()), 1 - ones)
        critic_loss.backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        generator_loss = self.criterion(critic(fake), ones)
        generator_loss.backward()
        generator_optimizer.step()
        return {"critic": critic_loss, "generator": generator_loss, "num_samples": len(real)}

    def predict_batch(self, batch):
        return self.models[0](*batch)


random = np.random.default_rng(0)
with Estimator.from_torch(
    model=make_models,
    optimizer=make_optimizers,
    loss=nn.BCEWithLogitsLoss(),
    training_operator_cls=Adversarial,
    workers_per_node=2,
    seed=0,
) as estimator:
    estimator.fit({"x": random.normal([2, -1], 0.5, (10_000, 2))}, epochs=10, batch_size=64)
    samples = estimator.predict({"x": random.normal(size=(1000, 2))}).first()["prediction"]
print("The real mean is [2, -1], and the generated one", samples.mean(0))
