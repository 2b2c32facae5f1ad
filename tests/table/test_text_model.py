"""Free text as a frozen Hugging Face model's embedding."""

import collections
import json
import pickle
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import orca
from orca._model import checkpoint_file
from orca.errors import CheckpointError, DataError
from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, Text
from orca.table._text_model import _PROBES
from orca.table._text_network import Network
from tests.table.tables import SMALL, as_frame, reviews, stacked, table_estimator

transformers = pytest.importorskip("transformers")

RAW = reviews(120)
REVIEW = "Review Text"
LABEL = {"label_cols": "liked"}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "the", "red", "dress", "is", "so"]
WORDS += ["very", "not", "good", "bad"]
LIMIT = 16
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
# With so many ids the files are too large for a checkpoint's header, as those of real models are.
SIZES |= {"vocab_size": 25_000, "hidden_size": 12, "max_position_embeddings": LIMIT}
CONFIGS = {
    "bert": SIZES,
    "roberta": SIZES | {"pad_token_id": 0, "max_position_embeddings": LIMIT + 1},
    "gpt2": {"vocab_size": 20, "n_embd": 12, "n_layer": 1, "n_head": 2, "n_positions": LIMIT},
    "t5": {"vocab_size": 20, "d_model": 12, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
}


def saved_model(folder, kind="bert", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    vocabulary = {word: place for place, word in enumerate(WORDS)}
    limit = {"model_max_length": LIMIT} if kind == "t5" else {}
    transformers.BertTokenizer(vocabulary, padding_side="left", **limit).save_pretrained(folder)
    return folder


def mean_states(folder, texts, limit=LIMIT):
    """The reference: each text by itself, and so without padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder)
    network = network.encoder if network.config.is_encoder_decoder else network
    means = []
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")["input_ids"]
        means.append(network(input_ids=ids).last_hidden_state[0].mean(0).detach().numpy())
    return np.array(means)


def fitted(model):
    return TableEncoder({"text": Text(model)}).fit(pd.DataFrame({"text": ["good"]}))


def embedded(encoder, texts):
    return stacked(encoder.transform(pd.DataFrame({"text": texts}))["text"])


def assert_equal_but_for_centre_and_scale(found, expected):
    found = found - found.mean(0)
    expected = expected - expected.mean(0)
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=2e-4)


def with_model(folder, workers=1, **options):
    return table_estimator(workers, encoder=TableEncoder({REVIEW: Text(folder)}), **options)


def scores(est, rows):
    return stacked(as_frame(est.predict(rows)).prediction)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An estimator whose model's folder is gone."""
    folder = saved_model(tmp_path_factory.mktemp("gone"))
    est = with_model(folder)
    est.fit(RAW, epochs=2, **LABEL)
    shutil.rmtree(folder)
    return est


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_text_gets_the_mean_of_its_own_tokens_in_any_batch(kind, tmp_path):
    texts = ["good", "very bad " * 50, "the red dress", "good", "so so, not bad"]
    encoder = fitted(saved_model(tmp_path, kind))
    found = embedded(encoder, texts)
    assert_equal_but_for_centre_and_scale(found, mean_states(tmp_path, texts))
    assert 0.3 < np.sqrt(np.mean(found**2)) < 3
    many = embedded(encoder, [*reviews(1500)[REVIEW], *texts, None, "", " "])
    np.testing.assert_allclose(many[1500:-3], found, atol=1e-4)
    assert not many[-3:].any()


def test_a_fit_embeds_each_row_once(bert, monkeypatch):
    calls = collections.Counter()
    embed = Network.embed
    monkeypatch.setattr(
        Network, "embed", lambda self, texts: calls.update(texts) or embed(self, texts)
    )
    rows = RAW.drop_duplicates(REVIEW)
    est = with_model(bert)
    est.fit(pd.concat([rows, rows[:9]]), epochs=3, validation_data=0.2, **LABEL)
    assert calls == collections.Counter([*rows[REVIEW], *_PROBES])
    calls.clear()
    est.fit(rows, epochs=2, validation_data=0.2, **LABEL)
    assert calls == collections.Counter(rows[REVIEW])


def test_an_export_a_checkpoint_and_a_pickle_hold_the_model(trained, tmp_path):
    expected = scores(trained, RAW[:5])
    random_state = torch.get_rng_state()
    model = orca.load_model(trained.export(tmp_path / "model"))
    served = [model.predict(row)["prediction"] for row in RAW[:5].to_dict("records")]
    np.testing.assert_allclose(served, expected, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), random_state)
    path = trained.save(tmp_path / "file")
    assert len(repr(checkpoint_file.read_header(path))) < 50_000
    loaded = with_model("no/such-model")
    loaded.load(path)
    np.testing.assert_array_equal(scores(loaded, RAW[:5]), expected)
    copy = pickle.loads(pickle.dumps(trained.encoder))
    np.testing.assert_array_equal(
        stacked(copy.transform(RAW[:5])[REVIEW]), model.encode(RAW[:5])[REVIEW]
    )
    later = Estimator.from_trained(model, backend="local")
    later.fit(RAW.assign(shop="Oslo"), **LABEL)
    assert "Oslo" in later.encoder.vocabulary("shop")


def test_a_resumed_run_keeps_its_model_though_the_named_one_has_changed(tmp_path):
    folder = saved_model(tmp_path / "bert")
    whole = with_model(folder, config=SMALL, model_dir=tmp_path / "run")
    whole.fit(RAW, epochs=2, **LABEL)
    saved_model(folder, seed=1)
    resumed = with_model(folder, config=SMALL, model_dir=tmp_path / "run")
    resumed.fit(RAW, epochs=2, resume=True, **LABEL)
    np.testing.assert_array_equal(scores(resumed, RAW), scores(whole, RAW))


def test_columns_that_name_one_model_store_it_once(bert):
    both = TableEncoder({"a": Text(bert), "b": Text(bert)})
    both.fit(pd.DataFrame({"a": ["good"], "b": ["bad"]}))
    assert len(pickle.dumps(both)) < 1.1 * len(pickle.dumps(fitted(bert)))
    assert both.describe()[["model", "length"]].values.tolist() == [[str(bert), 12]] * 2


def test_onnx_takes_the_embedding_that_encode_gives(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = orca.load_model(trained.export(tmp_path / "model"))
    trained.export(tmp_path / "net.onnx", format="onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "net.onnx"))
    found = session.run(None, model.encode(RAW))[0]
    np.testing.assert_allclose(found, scores(trained, RAW), atol=1e-5)


def test_mlflow_serves_it_and_asks_for_transformers(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a model puts its code first.
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("orca.mlflow").save_model(trained, str(tmp_path / "logged"))
    served = mlflow.pyfunc.load_model(str(tmp_path / "logged")).predict(RAW[[REVIEW, "shop"]])
    np.testing.assert_allclose(stacked(served.prediction), scores(trained, RAW), atol=1e-5)
    assert "transformers==" in (tmp_path / "logged/requirements.txt").read_text()


def test_describe_and_report_know_the_column(trained):
    given = trained.describe().set_index("name").loc[REVIEW]
    assert (given["dtype"], given["shape"], given["columns"]) == ("float32", (12,), [REVIEW])
    report = trained.report(RAW.assign(**{REVIEW: RAW[REVIEW].where(RAW.index % 4 > 0)}))
    assert report.drift.loc[REVIEW, "null_share"] == 0.25
    assert report.importance.loc[REVIEW].item() != 0


def test_without_transformers_the_extra_is_named(trained, bert, tmp_path, monkeypatch):
    trained.export(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="needs the extra text"):
        fitted(bert)
    with pytest.raises(CheckpointError, match="needs the extra text"):
        orca.load_model(tmp_path)


def test_models_that_cannot_be_used_are_refused(bert, tmp_path):
    with pytest.raises(TypeError, match="name or folder"):
        Text(torch.nn.Identity())
    with pytest.raises(ValueError, match=r"Cannot load Text\(model="):
        fitted(tmp_path)
    with pytest.raises(DataError, match="forward's own arguments"):
        TableEncoder({"numbers": Text(bert)}).fit(pd.DataFrame({"numbers": ["good"]}))
    for name in ("config.json", "model.safetensors"):
        shutil.copy(bert / name, tmp_path)
    with pytest.raises(ValueError, match="lack a tokenizer"):
        fitted(tmp_path)
    config = json.loads((bert / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match="lack the weights"):
        fitted(tmp_path)


def test_a_models_own_code_is_not_run(tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="has no code of its own"):
        fitted(tmp_path)


@pytest.mark.long
def test_workers_get_the_model_from_the_driver(trained, tmp_path):
    with table_estimator(2, encoder=trained.encoder) as est:
        est.fit(RAW, **LABEL)
        found = scores(est, RAW)
        served = orca.load_model(est.export(tmp_path)).predict(RAW)
    np.testing.assert_allclose(found, stacked(served.prediction), atol=1e-5)


def test_on_spark_as_on_pandas(spark, trained, bert):
    df = spark.createDataFrame(RAW).coalesce(1)
    est = with_model(bert)
    est.fit(df, **LABEL)
    for each, scored in (trained, trained.transform(df)), (est, est.predict(df).to_spark_df()):
        found = scored.toPandas()
        expected = scores(each, found[[REVIEW, "shop"]])
        np.testing.assert_allclose(stacked(found.prediction), expected, atol=1e-5)
    alone = TableEncoder({REVIEW: Text(bert)}).fit(df, **LABEL)
    vectors = stacked(alone.transform(df).toPandas()[REVIEW])
    np.testing.assert_allclose(vectors, stacked(alone.transform(RAW)[REVIEW]), atol=1e-4)


@pytest.mark.long
def test_a_real_model_knows_words_that_training_never_saw():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} is not in the cache, and cannot be downloaded.")

    def rows(liked, disliked):
        things = ["dress", "shirt", "coat", "lamp", "sofa", "phone", "book", "hotel"]
        forms = ["This {} is {}.", "The {} was {}", "My new {}? Really {}!"]
        cases = [(word, word in liked) for word in liked + disliked]
        made = [(form.format(t, word), y) for form in forms for t in things for word, y in cases]
        return pd.DataFrame(made, columns=[REVIEW, "liked"])

    known = rows(["great", "lovely", "perfect", "superb"], ["bad", "awful", "poor", "useless"])
    new = rows(["wonderful", "excellent"], ["terrible", "disappointing"])
    est = with_model(name)
    est.fit(known, epochs=5, **LABEL)
    assert (as_frame(est.predict(new)).predicted_label == new.liked).mean() > 0.9
    some = new[::12]
    found = stacked(est.encoder.transform(some)[REVIEW])
    assert_equal_but_for_centre_and_scale(found, mean_states(name, some[REVIEW], 512))
    assert 0.5 < np.sqrt(np.mean(found**2)) < 2
