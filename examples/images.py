"""Images from Spark's binaryFile source, decoded in preprocess."""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from orca import OrcaContext
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator

# The digits as PNG files, with a folder a class. Put your own folder here.
folder = tempfile.TemporaryDirectory()
table = Path(__file__).resolve().parent.parent / "data" / "digits.csv"
for row in np.loadtxt(table, np.int64, delimiter=",", skiprows=1, max_rows=600):
    path = Path(folder.name, f"digit={row[-1]}", f"{row[0]}.png")
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.uint8(row[1:-1].reshape(8, 8) * 15)).save(path)


def decode(columns):
    pictures = [Image.open(io.BytesIO(content)).convert("L") for content in columns["content"]]
    return np.stack([picture.resize((8, 8)) for picture in pictures])[:, None] / 255


images = OrcaContext.get_spark_session().read.format("binaryFile").load(folder.name)
train, test = images.where("path not like '%0.png'"), images.where("path like '%0.png'")

with Estimator.from_torch(
    model=nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 10)),
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.01),
    loss=nn.CrossEntropyLoss(),
    metrics=[Accuracy()],
    preprocess=decode,
    workers_per_node="auto",
) as estimator:
    estimator.fit(train, epochs=8, batch_size=16, feature_cols="content", label_cols="digit")
    result = estimator.evaluate(test)
print(result)
folder.cleanup()
