"""Prints whether each worker had torch's compiler before it made an optimizer."""

import sys

from tests.support import adam, estimator, mlp, on_workers, regression


def model(config):
    made = mlp()
    made.had_compiler = "torch._dynamo" in sys.modules
    return made


def had_compiler(operator):
    return operator.model.had_compiler


est = estimator(2, model=model, optimizer=adam)
est.fit(regression(20), 1, 4)
print(on_workers(est, had_compiler))
