"""A sitecustomize module that aborts the first fork of the Ray client proxy."""

import os
import sys


def abort_once():
    if not os.path.exists("/tmp/aborted"):
        os.mkdir("/tmp/aborted")
        os.abort()


if "--mode=proxy" in sys.orig_argv:
    os.register_at_fork(after_in_child=abort_once)
