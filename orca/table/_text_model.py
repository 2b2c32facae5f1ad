"""The frozen Hugging Face model behind ``Text(model=...)``.

The driver fetches it once, when the encoder is fitted, and the encoder holds its files from then
on. So no worker, checkpoint or export needs the hub, and nothing changes if the hub's model does.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds.base import codec_of

if TYPE_CHECKING:
    from orca.table._text_network import Network

PACKAGES = ("transformers", "tokenizers")
# The embeddings of these texts give the centre and the scale, which so cost no pass over the rows.
_PROBES = (
    "Great value",
    "Not what I expected.",
    "Love it!",
    "Senior data engineer, remote",
    "How do I reset my password?",
    "Stainless steel water bottle, 750 ml",
    "The parcel arrived late and the box was damaged, so I asked for a refund.",
    "Bright two-bedroom flat with a balcony, close to the station and to good schools.",
    "The patient reports a mild headache and no fever. She will come back in two weeks.",
    "Shares fell on Monday after the company cut its forecast for the rest of the year.",
    "The server stopped responding after the update, and the logs show a timeout in the database.",
    "We stayed for three nights. The staff were friendly and the breakfast was excellent, but the "
    "room was small and we could hear the traffic all night. I am not sure that we would return.",
    "I bought this as a present for my sister, and she uses it every day. It looks just like the "
    "picture and feels well made, although it is a little smaller than I thought it would be.",
    "The home side won the match in the last minute, in front of a record crowd.",
    "Muy buen servicio, volveré pronto.",
    "Das Gerät funktioniert leider nicht mehr.",
)
# The scale is at least this share of the embeddings' size, as a model for another language
# hardly tells the probes apart.
_LEAST_SCALE = 0.5


@dataclass(frozen=True, eq=False)
class TextModel:
    """A model's files, and the centre and the scale of its embeddings."""

    # A zip file of what ``save_pretrained`` wrote for the model and for its tokenizer.
    archive: bytes = dataclasses.field(repr=False)
    centre: list[float] = dataclasses.field(repr=False)
    scale: float

    @classmethod
    def fetch(cls, name: str) -> "TextModel":
        """Read a model from a folder, or from the hub or its cache."""
        from orca.table import _text_network  # An encoder without a model needs no torch.

        archive = _text_network.archive_of(name)
        probes = _text_network.Network(archive).embed(list(_PROBES)).astype(np.float64)
        centre = probes.mean(0)
        spread = np.sqrt(np.mean((probes - centre) ** 2))
        size = np.sqrt(np.mean(probes**2))
        return cls(archive, centre.tolist(), float(max(spread, _LEAST_SCALE * size)))

    @property
    def width(self) -> int:
        """The size of an embedding."""
        return len(self.centre)

    @functools.cached_property
    def _network(self) -> "Network":
        from orca.table._text_network import Network

        return Network(self.archive)

    def embed(self, texts: list[str]) -> np.ndarray:
        """Return a centred and scaled embedding for each text."""
        return (self._network.embed(texts) - np.array(self.centre, np.float32)) / self.scale

    def to_state(self) -> dict[str, Any]:
        """Return the model as plain data, which are the constructor's arguments."""
        return {"archive": self.archive, "centre": self.centre, "scale": self.scale}

    def __reduce__(self) -> tuple[Any, ...]:
        return TextModel, (self.archive, self.centre, self.scale)  # Without the loaded network.


def fetch_all(encoding: Encoding) -> dict[str, TextModel]:
    """Return, by name, the models that an encoding needs in order to be fitted."""
    if encoding.codes is not None:
        return {}
    names = {codec_of(kind).model for kind in encoding.given.values()}
    return {name: TextModel.fetch(name) for name in names if name is not None}
