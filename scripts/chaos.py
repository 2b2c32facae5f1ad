"""Kill workers and the driver at seeded random moments, and check that nothing changes.

A job trains the same model again and again. Its first run is left alone, and every later one
must end with the same weights and history.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

PATIENCE = 120


def job(folder, workers, backend):
    import torch
    from torch import nn

    from orca import OrcaContext, init_orca_context
    from orca._driver import driver
    from orca.learn.pytorch import Estimator

    driver.SNAPSHOT_SECONDS = 0  # As often as may be, so that most fall within an epoch.
    init_orca_context(cores=workers)
    rows = OrcaContext.get_spark_session().range(0, 6_000, 1, 3)
    df = rows.selectExpr("array(sin(id), cos(id)) x", "sin(2 * id) y")
    for run in itertools.count(len(list(folder.glob("result-*")))):
        with Estimator.from_torch(
            model=lambda config: nn.Sequential(nn.Linear(2, 32), nn.Dropout(), nn.Linear(32, 1)),
            optimizer=lambda model, config: torch.optim.Adam(model.parameters()),
            loss=nn.MSELoss(),
            workers_per_node=workers,
            backend="local" if backend == "local" else "torch_distributed",
            seed=0,
            model_dir=folder / str(run),
            worker_memory="20k",
            max_retries=1000,
        ) as estimator:
            columns = {"feature_cols": "x", "label_cols": "y"}
            history = estimator.fit(
                df, 3, validation_data=df.where("y > 0.9"), resume=True, **columns
            )
        weights = b"".join(p.detach().numpy().tobytes() for p in estimator.get_model().parameters())
        (folder / "draft").write_text(json.dumps([hashlib.sha256(weights).hexdigest(), history]))
        (folder / "draft").rename(folder / f"result-{run}")
        if (folder / "enough").exists():
            return


def wait_for(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.2)
    return value


class Driver:
    """The job's process, and every process that it has been seen to start."""

    def __init__(self, folder, arguments):
        command = [sys.executable, __file__, "--job", str(folder)]
        command += ["--workers", str(arguments.workers), "--backend", arguments.backend]
        with open(folder / "log", "a") as log:
            self.process = psutil.Popen(
                command, stderr=log, env={**os.environ, "TMPDIR": str(folder)}
            )
        self.folder, self.seen, self.ray_folders = folder, set(), set()

    def is_running(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen |= set(self.process.children(recursive=True))
            for child in self.process.children():
                self.ray_folders |= set(re.findall(r"/tmp/orca-\w+", " ".join(child.cmdline())))
        return self.process.poll() is None

    def workers(self):
        if not self.is_running():
            sys.exit(f"The job ended early:\n{(self.folder / 'log').read_text()[-3000:]}")
        return sorted(filter(self.is_worker, self.alive()), key=lambda each: each.pid)

    def is_worker(self, process):
        """Ray names its actors. A local rank is a fork of the nursery, which is the job's child."""
        with contextlib.suppress(psutil.Error):
            forked = "local.fork_server" in " ".join(process.cmdline())
            return process.ppid() != self.process.pid if forked else named(process, "ray::OrcaW")
        return False

    def alive(self):
        return [each for each in self.seen if named(each, "")]

    def check_nothing_is_left(self):
        self.process.wait(PATIENCE)
        wait_for(lambda: not self.alive(), "the job's processes to end", PATIENCE / 4)
        wait_for(lambda: not any(map(os.path.exists, self.ray_folders)), "Ray's folder to go")


def named(process, prefix):
    with contextlib.suppress(psutil.Error):
        live = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return live and process.name().startswith(prefix)
    return False


def checkpoints(folder):
    return set(folder.glob("*/*.ckpt"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--driver-every", type=int, default=10, help="which kills hit the driver")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--backend", choices=["ray", "local"], default="ray")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return job(arguments.job, arguments.workers, arguments.backend)
    draw, folder = random.Random(arguments.seed), Path(tempfile.mkdtemp(prefix="chaos-"))
    shared_memory = set(os.listdir("/dev/shm"))
    driver = Driver(folder, arguments)
    try:
        wait_for(lambda: driver.workers() and (folder / "result-0").exists(), "the first run")
        for kill in range(1, arguments.kills + 1):
            if draw.random() < 0.7:  # Otherwise the blow falls while the workers start.
                old = checkpoints(folder)
                wait_for(lambda: driver.workers() and checkpoints(folder) - old, "progress")  # noqa: B023
            time.sleep(draw.uniform(0, 2))
            victim = draw.choice(wait_for(driver.workers, "workers"))
            victim = driver.process if kill % arguments.driver_every == 0 else victim
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
            if victim is driver.process:
                driver.check_nothing_is_left()
                driver = Driver(folder, arguments)
        (folder / "enough").touch()
        wait_for(lambda: not driver.is_running(), "the last run")
        driver.check_nothing_is_left()
        results = [path.read_text() for path in sorted(folder.glob("result-*"))]
        new = set(os.listdir("/dev/shm")) - shared_memory
        # LLVM's OpenMP, which conda's torch uses, leaves such a file for any killed process.
        left = [*folder.glob("orca-*"), *(n for n in new if not n.startswith("__KMP_REGISTERED"))]
        if driver.process.returncode or len(results) < 2 or len(set(results)) > 1 or left:
            sys.exit(
                f"Left: {left}\nResults: {set(results)}\n{(folder / 'log').read_text()[-3000:]}"
            )
        print(
            f"{arguments.kills} kills in {len(results) - 1} runs: all equal, and nothing is left."
        )
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver.process.kill()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
