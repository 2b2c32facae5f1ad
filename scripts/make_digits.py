"""Write data/digits.csv from the copy of the UCI digits that scikit-learn ships."""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_digits

digits = load_digits()
table = pd.DataFrame(digits.data.astype(int), columns=[f"p{index}" for index in range(64)])
table.insert(0, "id", range(len(table)))
table["digit"] = digits.target
table.to_csv(Path(__file__).parent.parent / "data" / "digits.csv", index=False, lineterminator="\n")
