"""The one rule for what a secret is, and the ways to keep it out of what orca writes.

A secret is text under a name such as ``db_password``, or the credential inside a URL or a
connection string. Once it is known from the config, it is hidden wherever it was copied to.
"""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import cloudpickle

from orca._runtime import pickling

HIDDEN = "(hidden)"
# A larger mapping is data, such as a vocabulary, in which "password" is only a word.
_MOST_SETTINGS = 50
_SMALLEST_PIN = 1000
# An object in a config may lead to much of the process. It is followed for this many steps.
_DEEPEST = 20

_PASSWORD = r"pass(?:word|wd|phrase)|pwd|(?<![a-z])pw$|(?:^|(?:db|user|admin|sql|smtp)_)pass$"
_KEY = r"(?:api|access|private|account|secret|encryption|signing|license|subscription)[ _.-]?key"
_SECRET_NAME = re.compile(
    rf"(?:{_PASSWORD}|{_KEY}|secret|credential|creds|authorization|cookie$|token$|(?<![a-z])auth$)"
    r"s?(?![a-z])"
)
# Under these names a value is a secret only if it looks like one: sort_key="age" is not.
_DOUBTFUL_NAME = re.compile(r"(?<![a-z])(?:tokens?|key|pass)(?![a-z])|(?:token|key)$")
# Names that only say where a secret is, and the names of a tokenizer's special tokens.
_HARMLESS_NAME = re.compile(
    r"[ _.-](?:col|column|field|feature|name|path|file|dir|env|var|scope|len|length|size|dim|"
    r"count|type)s?$|"
    r"(?<![a-z])(?:[bes]os|eo[tw]|pad|padding|unk|unknown|oov|sep|separator|cls|mask|start|end|"
    r"stop|blank|special|prefix|suffix|delimiter|image|n|num|max|min|pool|pooling|class|split|"
    r"first|last|empty|missing|null|label|query)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_UNBROKEN = re.compile(r"[\w+/=.~-]{8,}")
# A name such as embedding_layer_12 is made of words and of numbers after them.
_IDENTIFIER = re.compile(
    r"(?:[A-Z]?[a-z]{2,20}){1,5}+\d{0,3}(?:[_./-](?:[A-Za-z]+\d{0,3}|\d{1,4}))*"
)
# Each has one group, which is the secret.
_IN_TEXT = [
    re.compile(r"://[^/:@\s]*:(?!\d+[/;?])([^\s?]+)@(?=[\w\[])"),
    re.compile(r"(?i)\bhttps?://([^/:@\s]+)@"),
    re.compile(r"(?i)\bjdbc:oracle:\w+:[^/@\s]+/([^@\s]+)@"),
    re.compile(
        rf"(?i)(?:password|passwd|pwd|secret|credential|{_KEY}|[?&;](?:\w*token|key)|\bsig|signature)"
        r"""["']?(?: ?= ?|(?<=["']): ?)(\{[^}]*\}|"[^"]*"|'[^']*'|[^&;\s]+)"""
    ),
    re.compile(r"\b(?:Bearer|Authorization: \w+) ([\w.~+/=-]{10,})"),
    re.compile(r"\b((?:hf_|gh[pousr]_|sk-|dapi|xox[abp]-)(?=[\w-]*[\dA-Z])[\w-]{30,})"),
    re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.+?)-----END"),
]


class HiddenSecretError(ValueError):
    """Code has used a secret that was left out when it was stored."""


class Hidden(str):
    """Replaces a secret in a pickle. It can be printed, but code that computes with it fails."""

    name: str

    def __new__(cls, text: str, name: str = "") -> "Hidden":
        hidden = super().__new__(cls, text)
        hidden.name = name
        return hidden

    def __reduce__(self) -> tuple[Any, ...]:
        return Hidden, (str.__str__(self), self.name)

    def __str__(self) -> str:
        return self

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise HiddenSecretError(
            f"The code uses {self.name or 'a value'!r}, which looks like a secret, and orca stores "
            "no secrets. Have the code read it from the environment, or rename it if it is none."
        )

    def __eq__(self, other: object) -> bool:
        """Raise when compared with ordinary text, as the answer could be silently wrong."""
        if isinstance(other, str) and HIDDEN not in str.__str__(other):
            self._refuse()
        return str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__
    __format__ = __add__ = __radd__ = __len__ = __iter__ = __getitem__ = __int__ = _refuse
    encode = split = startswith = endswith = lower = upper = strip = __contains__ = _refuse


@functools.lru_cache(maxsize=1024)
def _in_lower_case(name: str) -> str:
    """Return ``dbPassword`` as ``db_password``."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _names_secret(name: object, value: object) -> bool:
    """Whether a key or an attribute's name says that its value is a secret."""
    if not isinstance(name, str):
        return False
    name = _in_lower_case(name)
    if isinstance(value, str):
        if name.endswith("token") and _SPECIAL_TOKEN.fullmatch(value):
            return False
        if _DOUBTFUL_NAME.search(name) and _looks_random(value):
            return not _HARMLESS_NAME.search(name)
    elif isinstance(value, list | tuple) and _DOUBTFUL_NAME.search(name) and value:
        if all(isinstance(each, str) and _looks_random(each) for each in value):
            return True
    elif isinstance(value, int):
        is_pin = value >= _SMALLEST_PIN and re.search(_PASSWORD, name)
        if not is_pin:
            return False
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _looks_random(value: str) -> bool:
    return bool(_UNBROKEN.fullmatch(value)) and not _IDENTIFIER.fullmatch(value)


def _is_distinctive(secret: object) -> bool:
    """Whether a secret is unusual enough not to occur elsewhere as an ordinary word or number."""
    if isinstance(secret, bytes):
        return len(secret) >= 6
    if not isinstance(secret, str) or len(secret) < 6:
        return False
    is_word = secret.isalpha() and (secret.islower() or secret.istitle() or secret.isupper())
    return len(secret) >= 16 or not (is_word or secret.isdigit())


def _is_exempt(value: object) -> bool:
    """Whether a value needs no redaction: a Hidden, or an object from ``orca.table``.

    An encoder and its layers hold the names and values of columns, and never the config.
    """
    return isinstance(value, Hidden) or type(value).__module__.startswith("orca.table.")


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _names_of_items(items: list[object] | tuple[object, ...]) -> list[str | None]:
    """Return a name or None for each item of a sequence.

    An item has a name in a pair such as ``("password", x)``, and after an option such as
    ``"--password"``.
    """
    names: list[str | None] = [None] * len(items)
    for place, item in enumerate(items[:-1]):
        if type(item) is str and (
            item.startswith("--") or (item == "password" and len(items) == 2)
        ):
            names[place + 1] = item
    return names


def _entries(value: Any) -> list[tuple[object, object]]:
    """Return what a container or an object holds, with the names where there are any."""
    if isinstance(value, Mapping):
        return list(value.items())
    if _is_named_tuple(value):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return list(zip(_names_of_items(value), value, strict=True))
    if isinstance(value, set | frozenset):
        return [(None, each) for each in value]
    if callable(value) or inspect.ismodule(value):
        return []
    entries: list[tuple[object, object]] = []
    state = object.__getstate__(value)  # The attributes, or those and the slots.
    for attributes in state if isinstance(state, tuple) else [state]:
        if isinstance(attributes, dict):
            entries += attributes.items()
    return entries


def _find(
    value: object, is_secret: bool, seen: dict[int, object], depth: int = 0
) -> Iterator[str | bytes | int]:
    """Yield the secrets in a config. ``is_secret`` says whether it lies under a secret's name."""
    if isinstance(value, Hidden):
        return
    if isinstance(value, str | bytes | int):
        if is_secret and value and not isinstance(value, bool):
            yield value
        if isinstance(value, str):
            for pattern in _IN_TEXT:
                yield from pattern.findall(value)
        return
    if value is None or isinstance(value, float) or id(value) in seen or depth > _DEEPEST:
        return
    seen[id(value)] = value
    entries = _entries(value)
    is_data = len(entries) > _MOST_SETTINGS and depth > 0
    for name, each in entries:
        inherits = is_secret and not isinstance(each, int)
        for secret in _find(each, inherits or _names_secret(name, each), seen, depth + 1):
            if not is_data or _is_distinctive(secret):
                yield secret


class Secrets:
    """Hides the secrets found in a config, and any other values whose names mark them as secret."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._known = set(_find(config, False, {}))
        texts = [each for each in self._known if isinstance(each, str) and _is_distinctive(each)]
        self._distinctive = sorted(texts, key=len, reverse=True)
        # The containers already processed for a pickle, so that shared ones stay shared.
        self._copies: dict[int, tuple[object, object]] = {}

    def in_text(self, text: str) -> str:
        """Return text, such as an error's message, without the secrets in it."""
        return self._in_text(text, guess=True)

    def _in_text(self, text: str, guess: bool) -> str:
        def replace(match: re.Match[str]) -> str:
            if not guess and match[1] not in self._known:
                return match[0]
            return text[match.start() : match.start(1)] + HIDDEN + text[match.end(1) : match.end()]

        if guess or self._known:
            for pattern in _IN_TEXT:
                text = pattern.sub(replace, text)
        for secret in self._distinctive:
            text = text.replace(secret, HIDDEN)
        return text

    def _leaf(self, value: str | bytes | int, is_secret: bool, guess: bool) -> str | None:
        """Return what replaces a value, or None if it holds no secret."""
        if is_secret and (value in self._known or _is_distinctive(value)):
            return HIDDEN
        if isinstance(value, bytes) and _is_distinctive(value) and value in self._known:
            return HIDDEN
        if isinstance(value, str) and (shown := self._in_text(value, guess)) != value:
            return shown
        return None

    def shown(self, value: Any) -> Any:
        """Return a value redacted for a log. An object with a secret becomes a dict or a list."""
        return self._shown(value, False, {}, 0)

    def _shown(
        self, value: Any, is_secret: bool, done: dict[int, tuple[object, object]], depth: int
    ) -> Any:
        if isinstance(value, Hidden):
            return str.__str__(value)
        if isinstance(value, str | bytes | int):
            return self._leaf(value, is_secret, guess=True) or value
        if is_secret and _entries(value):
            return HIDDEN
        if depth > _DEEPEST:
            return value
        if id(value) not in done:
            done[id(value)] = value, value  # It may hold itself.
            done[id(value)] = value, self._shown_entries(value, done, depth + 1)
        return done[id(value)][1]

    def _shown_entries(self, value: Any, done: dict[int, tuple[object, object]], depth: int) -> Any:
        entries = _entries(value)
        shown = [self._shown(each, _names_secret(key, each), done, depth) for key, each in entries]
        if all(new is old for new, (_, old) in zip(shown, entries, strict=True)):
            return value
        if entries[0][0] is None and not isinstance(value, Mapping):
            return shown
        return {name: new for new, (name, _) in zip(shown, entries, strict=True)}

    def exempt(self, container: object) -> None:
        """Make ``stored`` skip a container of orca's own data, where "token" may name a column."""
        self._copies[id(container)] = container, container

    def stored(self, value: Any, name: object = None, is_secret: bool = False) -> Any:
        """Return a value with the secrets in its plain containers replaced by ``Hidden``.

        Other objects are left as they are. ``reduced`` handles those while they are pickled.
        """
        kind = type(value)
        if kind in (str, bytes, int):
            text = self._leaf(value, is_secret, guess=name is not None)
            return value if text is None else Hidden(text, str(name or ""))
        if kind not in (dict, list, tuple, set, frozenset):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # It may hold itself.
            self._copies[id(value)] = value, self._stored_container(value, is_secret)
        return self._copies[id(value)][1]

    def _stored_container(self, container: Any, is_secret: bool) -> Any:
        entries = _entries(container)
        values = []
        for name, each in entries:
            named = is_secret or _names_secret(name, each)
            if len(entries) > _MOST_SETTINGS and not named:
                values.append(self.stored(each))
            else:
                values.append(self.stored(each, name, named))
        if all(new is old for new, (_, old) in zip(values, entries, strict=True)):
            return container
        if isinstance(container, dict):
            return dict(zip(container, values, strict=True))
        return type(container)(values)

    def reduced(self, value: Any, reduction: Any) -> Any:
        """Redact an object for a pickler's ``reducer_override``.

        ``reduction`` is what the pickler's base class returned for the object.
        """
        if reduction is NotImplemented:
            if isinstance(value, type) or inspect.isfunction(value) or _is_exempt(value):
                return NotImplemented
            if reducer := cloudpickle.Pickler.dispatch_table.get(type(value)):
                reduction = reducer(value)
            else:
                reduction = value.__reduce_ex__(5)
        if isinstance(reduction, str):
            return reduction
        rebuild, arguments, *rest = reduction
        state, items, pairs, setter = (*rest, None, None, None, None)[:4]
        if _is_named_tuple(value) and len(arguments) == 1 + len(value):  # Its class comes first.
            fields = self.stored(dict(zip(value._fields, arguments[1:], strict=True)))
            arguments = (arguments[0], *fields.values())
        if items is not None:
            items = iter(self.stored(list(items)))
        if pairs is not None:
            pairs = iter(self.stored(dict(pairs)).items())
        return rebuild, self.stored(arguments), self.stored(state), items, pairs, setter


def hide(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config for a log, with ``"(hidden)"`` in the place of each secret."""
    return dict(Secrets(config).shown(config))


def dumps(value: object, config: Mapping[str, Any] | None = None) -> bytes:
    """Return what ``cloudpickle.dumps`` would, with a ``Hidden`` in the place of each secret."""
    secrets = Secrets(config)

    def redact(each: Any, usual: pickling.Reducer) -> Any:
        return secrets.reduced(each, usual(each))

    return pickling.dumps(secrets.stored(value), redact)
