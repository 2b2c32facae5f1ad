"""Starts Ray while stdout and stderr are objects without a file descriptor."""

import contextlib

from tests.support import estimator, on_ray, regression


class Console:
    def write(self, text):
        return len(text)

    def flush(self):
        pass


with contextlib.redirect_stdout(Console()), contextlib.redirect_stderr(Console()):
    losses = [make().evaluate(regression(9))["val_loss"] for make in (on_ray, estimator)]
print(losses[0] == losses[1])
