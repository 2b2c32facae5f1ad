"""Only the parts of an output that have one entry a row are predictions."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca.errors import WorkerError
from orca.learn.metrics import Accuracy
from tests.support import estimator, regression
from tests.table.tables import as_frame

DATA = regression(7)
ROWS = [{"x": row} for row in DATA["x"]]


class Chatty(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        steps, (state, _) = self.lstm(x[..., None])
        return {
            "value": steps[:, -1, 0].squeeze(),
            "last": steps[:, -1],
            "state": state,
            "by_step": steps.transpose(0, 1),
            "routed": steps.flatten(0, 1),
            "centres": torch.eye(3),
            "extras": {"penalty": steps.mean(), "layers": 2, "cache": object()},
            "past_key_values": ((steps, steps),),
        }


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 7])
def test_the_same_parts_are_kept_at_every_batch_size(batch_size, tmp_path):
    est = estimator(model=Chatty, loss=lambda output, y: output["last"].mean())
    est.fit(DATA)
    wanted = est.get_model()(torch.tensor(DATA["x"]))
    served = orca.load_model(est.export(tmp_path)).predict(ROWS, batch_size=batch_size)
    exported = pd.DataFrame(list(served["prediction"]))
    for found in est.predict(DATA, batch_size).first()["prediction"], exported:
        assert list(found) == ["value", "last"]
        for name in found:
            np.testing.assert_allclose(np.stack(found[name]), wanted[name].detach(), atol=1e-6)


@pytest.mark.parametrize(
    "output",
    [
        lambda scores: {"logits": scores.T, "other": scores},
        lambda scores: {"boxes": [torch.ones(row + 1) for row in range(len(scores))], "n": scores},
        lambda scores: {"loss": scores.mean()},
    ],
)
def test_predictions_of_another_shape_are_an_error_and_are_not_left_out(output):
    class Odd(nn.Linear):
        def forward(self, x):
            return output(super().forward(x))

    with pytest.raises(WorkerError, match="verride predict_batch"):
        estimator(model=Odd(4, 5)).predict(DATA)


def decoder(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    settings = transformers.AutoConfig.for_model(kind, intermediate_size=8, **sizes, **tokens)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(settings)
    ids = np.random.default_rng(0).integers(2, 20, (8, 5))
    rows = pd.DataFrame({"ids": list(ids), "label": ["good", "bad"] * 4})
    est = estimator(model=model, loss=None, task="classification", metrics=[Accuracy()])
    est.fit(rows, feature_cols={"input_ids": "ids"}, label_cols="label")
    return est, rows, est.get_model()(torch.tensor(ids)).logits.detach().numpy()


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.long)])
def test_a_decoder_predicts_without_its_cache(kind, tmp_path):
    est, rows, logits = decoder(kind)
    labels = np.array(est.classes)[logits.argmax(1)]
    assert est.evaluate(rows)["Accuracy"] == (labels == rows["label"]).mean()
    for found in as_frame(est.predict(rows)), orca.load_model(est.export(tmp_path)).predict(rows):
        assert all(list(each) == ["logits"] for each in found["prediction"])
        scores = [each["logits"] for each in found["prediction"]]
        np.testing.assert_allclose(scores, logits, atol=1e-6)
        assert list(found["predicted_label"]) == list(labels)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_in_spark_and_as_onnx(kind, spark, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    est, rows, logits = decoder(kind)
    df = spark.createDataFrame([(each.tolist(),) for each in rows["ids"]], "ids array<long>")
    scored = est.transform(df).select("prediction.logits").collect()
    np.testing.assert_allclose([row.logits for row in scored], logits, atol=1e-6)
    session = onnxruntime.InferenceSession(est.export(tmp_path / "model.onnx", "onnx"))
    (scores,) = session.run(None, {"input_ids": np.stack(rows["ids"])})
    np.testing.assert_allclose(scores, logits, atol=1e-5)
