"""Measure orca beside its peers. Run nothing else meanwhile.

Each contender runs in a fresh process, in turn. The peers open ports on every interface, so use
a trusted network or a network namespace.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import report

HERE = Path(__file__).resolve().parent
# The runs of each group: a workload and a contender.
GROUPS = {
    "tabular": [
        ("tabular", each)
        for each in ("orca", "orca-local", "stock", "tuned", "limit", "ray", "orca-4")
    ],
    "compiled": [("tabular", "compiled")],
    "tenfold": [("tenfold", "orca"), ("tenfold", "stock")],
    "ensemble": [("columns", "ensemble_step"), ("raw", "ensemble_step")],
    "recommender": [("recommender", each) for each in ("orca", "stock", "limit")],
    "images": [("images", each) for each in ("orca", "orca-local", "stock", "tuned", "orca-bf16")],
    "large": [("large", each) for each in ("orca", "orca-local", "tuned")],
    "steps": [("tabular", each) for each in ("sparse", "partitions", "preprocess")],
    "gpu": [("tabular", "gpu")],
    "move": [("tabular", "move"), ("columns", "move")],
    "delta": [("tabular", "from_delta"), ("columns", "from_delta")],
    "infer": [("tabular", "infer"), ("columns", "infer")],
    "resources": [("tabular", "resources")],
    "encoder": [("raw", each) for each in ("encode", "encoded_epoch", "distinct")],
    "serving": [("raw", "one_row"), ("tabular", "files")],
    "recipes": [("large", each) for each in ("lengths", "ranking", "frozen")],
    "cluster": [("tabular", "on_spark"), ("tabular", "on_ray")],
    "backtest": [("tabular", "backtest")],
    "search": [
        ("tabular", f"search_{each}")
        for each in ("orca", "tune", "stock", "pruned", "memory", "flights")
    ],
}


def run_here(workload, contender):
    from benchmarks import (
        cluster,
        delta,
        encoder,
        ensemble,
        folds,
        peers,
        recipes,
        search,
        serving,
        steps,
        subject,
    )
    from benchmarks.workloads import WORKLOADS

    WORKLOADS[workload].folder()
    if contender in ("stock", "tuned", "limit", "ray"):
        measure = peers.ray_train if contender == "ray" else peers.distributor
    elif contender.startswith("orca"):
        measure = subject.train
    else:
        homes = subject, encoder, serving, cluster, search, recipes, steps, folds, delta, ensemble
        measure = next(getattr(home, contender) for home in homes if hasattr(home, contender))
    print("RESULT", json.dumps(measure(workload, contender)), flush=True)


def run_apart(workload, contender):
    command = [sys.executable, __file__, "--one", workload, contender]
    done = subprocess.run(command, capture_output=True, text=True)
    for line in done.stdout.splitlines():
        if line.startswith("RESULT "):
            return json.loads(line.removeprefix("RESULT "))
    sys.exit(f"{workload} {contender} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")


def has_bf16():
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "bf16" in cpu.read_text()


def check_losses(results):
    """Times compare only if the contenders learn the same. The limit exchanges nothing."""
    for workload, searching in {(key[0], key[1].startswith("search")) for key in results}:
        losses = {
            contender: statistics.median(values)
            for (name, contender, what), values in results.items()
            if (name, what) == (workload, "loss") and contender not in ("limit", "orca-4")
            if contender.startswith("search") == searching
        }
        if losses and max(losses.values()) > 1.05 * min(losses.values()):
            sys.exit(f"The final losses of {workload} differ by over 5%: {losses}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each contender")
    parser.add_argument("--only", nargs="+", help="of the groups' contenders, run only these")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the rows, to try it")
    parser.add_argument("--data", help="a folder in which to keep the generated files")
    parser.add_argument("--chart", help="write a chart of the epoch times to this file")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return run_here(*arguments.one)
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    runs = dict.fromkeys(each for group in arguments.groups or GROUPS for each in GROUPS[group])
    runs = [each for each in runs if each[1] != "orca-bf16" or has_bf16()]
    if arguments.only:
        runs = [each for each in runs if each[1] in arguments.only]
    if "gpu" not in arguments.groups and not shutil.which("nvidia-smi"):
        runs = [each for each in runs if each[1] != "gpu"]
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BENCHMARK_DATA"] = os.path.abspath(arguments.data or scratch)
        os.environ["BENCHMARK_SCALE"] = str(arguments.scale)
        os.environ["PYTHONPATH"] = str(HERE)
        for _ in range(arguments.runs):
            for workload, contender in runs:
                measured = run_apart(workload, contender)
                print(workload, contender, measured, file=sys.stderr, flush=True)
                for what, value in measured.items():
                    results[workload, contender, what].append(value)
    print(report.tables(results))
    if arguments.chart:
        report.chart(results, arguments.chart)
    return check_losses(results)


if __name__ == "__main__":
    main()
