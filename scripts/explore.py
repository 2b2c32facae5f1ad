"""Run the generated tests with new seeds for as long as you like, and count how the cases ended.

A failure prints its case and its seed. To see the smallest case that fails, run
EXPLORE_SEED=<seed> EXPLORE_SCALE=<scale> EXPLORE_SHRINK=1 pytest <the test>.
"""

import argparse
import collections
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def report(lines):
    counts = collections.defaultdict(collections.Counter)
    for line in map(json.loads, lines):
        counts[Path(line["test"].partition("::")[0]).stem].update(line["outcomes"])
    for suite, outcomes in counts.items():
        print(f"{suite}: {outcomes.total():,} cases")
        for outcome, count in outcomes.most_common():
            print(f"  {count:7,} {outcome}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--minutes", type=float, default=10, help="no round begins after this")
    parser.add_argument("--scale", type=int, default=5, help="a round has so many times CI's cases")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="the first one")
    arguments, others = parser.parse_known_args()
    deadline = time.monotonic() + arguments.minutes * 60
    with tempfile.NamedTemporaryFile("r") as counts:
        for seed in itertools.count(arguments.seed):
            print(f"EXPLORE_SEED={seed} EXPLORE_SCALE={arguments.scale}", flush=True)
            settings = {"SEED": seed, "SCALE": arguments.scale, "COUNTS": counts.name}
            environment = os.environ | {f"EXPLORE_{k}": str(v) for k, v in settings.items()}
            command = [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--all",
                "--timeout=0",
                "tests/generated",
            ]
            status = subprocess.run([*command, *others], cwd=ROOT, env=environment).returncode
            if status or time.monotonic() > deadline:
                report(counts)
                return status


if __name__ == "__main__":
    sys.exit(main())
