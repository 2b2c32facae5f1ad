"""Saves shards, and is killed while the second one is still a draft."""

import os
import signal
import sys
from unittest import mock

from orca.data._local import LocalXShards


class Fatal:
    def __reduce__(self):
        mock.patch("os.replace", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
        return int, ()


if __name__ == "__main__":
    LocalXShards([1, Fatal()]).save_pickle(sys.argv[1])
