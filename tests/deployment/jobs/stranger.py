"""Runs a task on the Ray at an address. The task makes a file."""

import sys
from pathlib import Path

import ray

address, file = sys.argv[1:]
ray.init(address=address)
ray.get(ray.remote(num_cpus=0)(lambda: Path(file).touch()).remote(), timeout=60)
