"""Trains twice as one of two machines. The master is slow to finish each call."""

import time

from tests.compat.test_galileo import Inputs, Line, Trainer


class Lingers(Trainer):
    def do_train(self):
        result = super().do_train()
        time.sleep(3 * self.config["is_master"])
        return result


trainer = Lingers(Line(), Inputs({}), num_procs_per_shard=1)
print([trainer.train()["loss"] for _ in range(2)])
