"""Rank all items for each user's last one, which is hidden.

The file, which may be gzipped, has a line for each user: the user, and then the items in order.
S3-Rec's authors publish Amazon's Beauty reviews in that form.
"""

import argparse
import time

import fsspec
import pandas as pd
import torch

from orca.events import Events, Recommender


def read(path):
    with fsspec.open(path, "rt", compression="infer") as file:
        lines = [line.split() for line in file]
    rows = [(user, step, item) for user, *items in lines for step, item in enumerate(items)]
    return Events(pd.DataFrame(rows, columns=["user", "step", "item"]), "user", "step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="score the item before the last")
    arguments = parser.parse_args()
    earlier, later = read(arguments.path).split()
    if arguments.validate:
        earlier, later = earlier.split()

    torch.set_num_threads(1)
    start = time.process_time()
    with Recommender("item", backend="local", seed=arguments.seed) as recommender:
        epochs = len(recommender.fit(earlier))
    scores = recommender.evaluate(earlier, later)
    print(f"{epochs} epochs, {time.process_time() - start:.0f} CPU seconds")
    print(", ".join(f"{name} {score:.4f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
