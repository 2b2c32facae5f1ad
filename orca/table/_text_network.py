"""Reads and runs a Hugging Face text model. Code that comes with a model is never run."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from orca._runtime import randomness

_TOKENS_A_BATCH = 4096
_TEXTS_A_TOKENIZATION = 1024
# The limit of a model that states none. A tokenizer without one states a huge number.
_USUAL_TOKENS = 512
_NO_LIMIT = 1 << 30


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "Text(model=...) needs the extra text, also on workers and where the model is served: "
            "pip install transformers",
            name="transformers",
        ) from error
    return transformers


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    logging = _transformers().utils.logging
    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


def _load(name: str) -> tuple[Any, Any]:
    """Return a model's tokenizer and network."""
    transformers = _transformers()
    network, report = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    missing = sorted(key for key in report["missing_keys"] if not _is_unused(key))
    if missing:
        raise ValueError(f"Its files lack the weights {missing[0]!r}.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers has made an empty one.
        raise ValueError("Its files lack a tokenizer.")
    return tokenizer, network


def _is_unused(weight: str) -> bool:
    return weight.startswith(("pooler.", "decoder."))


def archive_of(name: str) -> bytes:
    """Return a zip file of a model and its tokenizer, from a folder, the hub or its cache."""
    try:
        with randomness.RNG_LOCK.take(), randomness.seeded(0):  # Unused weights may be drawn.
            parts = _load(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load Text(model={name!r}): {error}\nName a Hugging Face model that has no "
            "code of its own, or a folder with the model and its tokenizer on the driver."
        ) from error
    content = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="orca-") as folder, _without_progress_bars():
        for part in parts:
            part.save_pretrained(folder)
        with zipfile.ZipFile(content, "w") as archive:
            for file in sorted(filter(Path.is_file, Path(folder).iterdir())):
                archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())  # It has no date.
    return content.getvalue()


class Network:
    """A loaded model, which embeds a text as the mean of its tokens' last hidden states."""

    def __init__(self, archive: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="orca-") as folder, _without_progress_bars():
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            self._tokenizer, network = _load(folder)
        self._limit = _most_tokens(self._tokenizer, network)
        self._network = network.get_encoder() if network.config.is_encoder_decoder else network

    def embed(self, texts: list[str]) -> np.ndarray:
        """Return the embeddings of one or more texts. Those of like length share a batch."""
        order = np.argsort(list(map(len, texts)), kind="stable")
        places = []
        means = []
        for start in range(0, len(texts), _TEXTS_A_TOKENIZATION):
            own = order[start : start + _TEXTS_A_TOKENIZATION]
            tokens = self._tokens([texts[place] for place in own])
            for batch in _batches(list(map(len, tokens))):
                places.append(own[batch])
                means.append(self._means([tokens[place] for place in batch]))
        return np.concatenate(means)[np.argsort(np.concatenate(places))]

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        found = self._tokenizer(texts, truncation=True, max_length=self._limit)["input_ids"]
        return [each or [0] for each in found]  # A tokenizer may drop every character.

    def _means(self, tokens: list[list[int]]) -> np.ndarray:
        # Padding goes at the end whatever the tokenizer says, so that no token's position moves.
        padding = self._tokenizer.pad_token_id or 0
        ids = pad_sequence(list(map(torch.tensor, tokens)), True, padding)
        lengths = torch.tensor(list(map(len, tokens)))[:, None]
        is_real = torch.arange(ids.shape[1]) < lengths
        with torch.no_grad():
            states = self._network(input_ids=ids, attention_mask=is_real.long()).last_hidden_state
        return ((states * is_real[..., None]).sum(1) / lengths).numpy()


def _most_tokens(tokenizer: Any, network: Any) -> int:
    positions = getattr(network.config, "max_position_embeddings", _NO_LIMIT)
    # RoBERTa and its kin number their positions from after the padding's id.
    padding = getattr(getattr(network, "embeddings", None), "padding_idx", None)
    if padding is not None:
        positions -= padding + 1
    limits = [each for each in (tokenizer.model_max_length, positions) if 0 < each < _NO_LIMIT]
    return int(min(limits, default=_USUAL_TOKENS))


def _batches(lengths: list[int]) -> Iterator[np.ndarray]:
    """Yield the places of the texts in each batch, the longest first."""
    order = np.argsort(lengths, kind="stable")[::-1]
    while len(order):
        size = max(_TOKENS_A_BATCH // lengths[order[0]], 1)
        yield order[:size]
        order = order[size:]
