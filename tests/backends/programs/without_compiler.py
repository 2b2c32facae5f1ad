"""Trains with and without torch._dynamo, and prints which workers have imported it."""

import sys

from tests.support import adam, assert_same_weights, estimator, mlp, on_workers, regression


def has_it(operator):
    return "torch._dynamo" in sys.modules


def importing(config):
    import torch._dynamo  # noqa: F401

    return mlp()


plain, other = (estimator(2, model=each, optimizer=adam) for each in (mlp, importing))
for est in plain, other:
    est.fit(regression(20), 2, 4)
    print(on_workers(est, has_it))
assert_same_weights(plain.get_model(), other.get_model(), tolerance=0)
