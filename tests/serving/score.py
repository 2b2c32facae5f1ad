"""A program that scores a pickled frame with an MLflow model, and writes the answers as JSON."""

import sys

import mlflow.pyfunc
import pandas as pd

if __name__ == "__main__":
    model, rows, answers = sys.argv[1:]
    mlflow.pyfunc.load_model(model).predict(pd.read_pickle(rows)).to_json(answers)
