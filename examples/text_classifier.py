"""Fine-tune a Hugging Face classifier from a string column, and embed a text column."""

import itertools

from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from orca import OrcaContext
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokenize(columns):
    return tokenizer(columns["text"], padding=True, truncation=True, return_tensors="pt")


def reviews(things, bad, good):
    """Made-up reviews. Put your own table here."""
    words = [(word, "bad") for word in bad.split()] + [(word, "good") for word in good.split()]
    rows = [(f"The {t} was {w}.", label) for t, (w, label) in itertools.product(things, words)]
    return OrcaContext.get_spark_session().createDataFrame(rows, "text string, label string")


things = ["film", "meal", "hotel room", "delivery", "concert", "book"]
train = reviews(things, "awful terrible poor dreadful bad", "great superb lovely excellent good")
test = reviews(["trip", "service"], "horrible lousy", "wonderful fantastic")

with Estimator.from_torch(
    model=lambda config: AutoModelForSequenceClassification.from_pretrained(
        NAME, num_labels=len(config["classes"])
    ),
    task="classification",
    config={"lr": 2e-4},  # Above the default of 5e-5, as there are so few steps.
    metrics=[Accuracy()],
    preprocess=tokenize,
    group_by_length="text",  # Less padding, where texts differ in length.
    workers_per_node="auto",
    seed=0,
) as estimator:
    estimator.fit(train, epochs=3, batch_size=8, feature_cols="text", label_cols="label")
    result = estimator.evaluate(test)
print(result)
estimator.transform(test).select("text", "predicted_label", "probability").show(truncate=False)


class Embedder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, attention_mask, **tokens):
        states = self.encoder(attention_mask=attention_mask, **tokens).last_hidden_state
        return nn.functional.normalize((states * attention_mask[..., None]).sum(1))


embedder = Estimator.from_torch(model=Embedder, preprocess=tokenize)
embedded = embedder.transform(test, "text", batch_size=64, output_col="embedding")
embedded.show(3)
