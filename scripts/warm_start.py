"""Compares a week's warm start with training from scratch, on a made-up shop with new products.

python scripts/warm_start.py [--seeds 3]
"""

import argparse
import logging
import tempfile
import warnings

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score

from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet

STORES = 20
OLD_PRODUCTS = 200
NEW_PRODUCTS = 20
# No fit sees these.
UNSEEN_PRODUCTS = 20
WEEKS = 8
ROWS_A_WEEK = 5000
EPOCHS = 5
BATCH_SIZE = 256
FIRST_SEED = 10


class Shop:
    """Sales depend on the product, the store, and the product's own response to a discount."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        products = OLD_PRODUCTS + NEW_PRODUCTS + UNSEEN_PRODUCTS
        self.appeal = self.random.normal(0, 1, products)
        self.appeal[OLD_PRODUCTS : OLD_PRODUCTS + NEW_PRODUCTS] += 1  # New products sell better.
        self.response = self.random.normal(1, 0.5, products)
        self.traffic = self.random.normal(0, 0.5, STORES)

    def sales(self, rows, first_product, last_product):
        """Return rows whose products are drawn evenly from a range."""
        product = self.random.integers(first_product, last_product, rows)
        store = self.random.integers(STORES, size=rows)
        discount = self.random.random(rows)
        sold = self.appeal[product] + self.traffic[store] + self.response[product] * discount
        return pd.DataFrame(
            {
                "product": [f"product {each}" for each in product],
                "store": [f"store {each}" for each in store],
                "discount": discount,
                "sold": sold + self.random.normal(0, 0.5, rows),
            }
        )


def trained(rows, seed):
    """Return a new TableNet with its defaults, fitted on the rows."""
    estimator = Estimator.from_torch(
        model=TableNet, encoder=TableEncoder(), task="regression", backend="local", seed=seed
    )
    estimator.fit(rows, EPOCHS, BATCH_SIZE, label_cols="sold")
    return estimator


def predicted(estimator, rows):
    """Return the predictions as an array."""
    return estimator.predict(rows, 1024).concat_to_pdf()["prediction"].to_numpy()


def compare(seed):
    """Yield each model's scores on rows that it has not trained on."""
    shop = Shop(seed)
    on_sale = OLD_PRODUCTS + NEW_PRODUCTS
    earlier = shop.sales(WEEKS * ROWS_A_WEEK, 0, OLD_PRODUCTS)
    week = shop.sales(ROWS_A_WEEK, 0, on_sale)
    old = shop.sales(4000, 0, OLD_PRODUCTS)
    new = shop.sales(4000, OLD_PRODUCTS, on_sale)
    unseen = shop.sales(4000, on_sale, on_sale + UNSEEN_PRODUCTS)

    before = trained(earlier, seed)
    with tempfile.TemporaryDirectory() as folder:
        warm = Estimator.from_trained(before.export(folder), backend="local", seed=seed)
    warm.fit(week, EPOCHS, BATCH_SIZE)
    scratch = trained(pd.concat([earlier, week]), seed)
    for name, estimator in {"before": before, "warm start": warm, "from scratch": scratch}.items():
        yield {
            "model": name,
            "seed": seed,
            "r2_new": r2_score(new["sold"], predicted(estimator, new)),
            "r2_old": r2_score(old["sold"], predicted(estimator, old)),
            "mean_unseen": predicted(estimator, unseen).mean(),
        }


def main():
    """Print the scores for each seed, and their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    # The defaults were chosen on earlier seeds.
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    warnings.filterwarnings("ignore", "Most values of column .* are unseen")  # That is meant.
    logging.getLogger("orca").setLevel(logging.WARNING)
    scores = pd.DataFrame([row for seed in seeds for row in compare(seed)])
    print(scores.round(3).to_string(index=False))
    print(scores.drop(columns="seed").groupby("model", sort=False).mean().round(3))


if __name__ == "__main__":
    main()
