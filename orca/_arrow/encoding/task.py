"""Converts class labels to indices for training, and a model's scores back to classes."""

import functools
import numbers
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.calibration import Calibration
from orca._arrow.encoding.counts import Limits, ValueStats, Vocabulary
from orca._arrow.encoding.encoding import NotFittedError
from orca._runtime.log import warn
from orca._runtime.migrations.models import upgrade_task
from orca.errors import DataError

TASKS = CLASSIFICATION, REGRESSION = "classification", "regression"
CLASS_LIMITS = Limits(1, 1 << 20)
# These keep a logit finite: that of a probability of 0, and one that the model made infinite.
SMALLEST_PROBABILITY = 1e-38
LARGEST_LOGIT = 1e30


def require_scalar(name: str, kind: pa.DataType) -> None:
    """Raise unless a column of this type can hold classes."""
    if values.family(kind) not in (*values.SCALARS, "null"):
        raise DataError(
            f'The label {name!r} is of type {kind}, but task="classification" needs one value a '
            "row. For several labels a row, leave task out and pass a loss."
        )


def _has_fractions(classes: pa.Array) -> bool:
    if values.family(classes.type) != "numbers":
        return False
    numbers = arrays.to_dense(classes, ())
    return bool((numbers != numbers // 1).any())


def logits_of(scores: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Return a model's scores as finite float64 logits, with a column for each class."""
    by_class = _by_class(scores, are_probabilities)
    if are_probabilities:
        return np.log(by_class.clip(SMALLEST_PROBABILITY, 1))
    return by_class.clip(-LARGEST_LOGIT, LARGEST_LOGIT)


def _by_class(scores: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Return scores as float64, with one for the first class if there is only the second's."""
    scores = (scores[:, None] if scores.ndim == 1 else scores).astype(np.float64)
    if scores.shape[1] > 1:
        return scores
    first = 1 - scores if are_probabilities else np.zeros_like(scores)
    return np.hstack([first, scores])


def _unknown(*given: object) -> NoReturn:
    raise NotFittedError("The classes are not known yet. Call fit, or load a checkpoint with them.")


class UnknownClasses:
    """A placeholder for the classes before ``fit``. It raises only if a creator reads it."""

    __len__ = __iter__ = __getitem__ = __contains__ = index = count = _unknown


@dataclass(frozen=True, eq=False)
class Task:
    """Says whether a model does classification or regression, and holds the classes once known."""

    kind: str
    found: pa.Array | None = None
    # Whether scores that are probabilities already give a warning, and not an error.
    allows_softmax: bool = False
    calibration: Calibration | None = None
    # The probability from which a row gets the second of two classes. None picks the likeliest.
    threshold: float | None = None
    # Whether the threshold was chosen for calibrated probabilities, and means nothing without them.
    threshold_is_calibrated: bool = False

    @classmethod
    def counted(cls, name: str, value_stats: ValueStats) -> "Task":
        """Return a classification task whose classes are the values counted in the label column."""
        classes = value_stats.common.column(0).sort()
        if len(classes) < 2:
            raise DataError(
                f"The label {name!r} has one class only, {classes[0].as_py()!r}. Classification "
                "needs rows of at least two. Check the column, and the data's filters."
            )
        if value_stats.distinct > max(value_stats.total / 2, 20) or value_stats.distinct > len(
            classes
        ):
            text = (
                f"The label {name!r} has {value_stats.distinct:,} distinct values in "
                f'{value_stats.total:,} rows. If it is a quantity, pass task="regression".'
            )
            if value_stats.distinct > len(classes):
                raise DataError(f"{text} There can be at most {len(classes):,} classes.")
            if _has_fractions(classes):
                raise DataError(f"{text} If they are classes, cast them to text.")
            warn(text)
        if pa.types.is_string(classes.type) and (pair := values.twins(classes.to_pylist())):
            warn(
                f"The label {name!r} has the classes {pair[0]!r} and {pair[1]!r}, which differ "
                "only in how they are typed. If they are one, spell them alike."
            )
        return cls(CLASSIFICATION, classes)

    @property
    def classifies(self) -> bool:
        """Whether the labels are classes."""
        return self.kind == CLASSIFICATION

    @property
    def lacks_classes(self) -> bool:
        """Whether it is a classification whose classes are not known yet."""
        return self.classifies and self.found is None

    @property
    def classes(self) -> pa.Array:
        """The classes, sorted."""
        if self.found is None:
            _unknown()
        return self.found

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes, np.ones(len(self.classes), np.int64), 0, 0)

    def are_new(self, name: str, labels: pa.Array) -> np.ndarray:
        """Return which labels are of the classes' type, and neither null nor a known class."""
        if values.family(self.classes.type) != values.family(labels.type):
            return np.zeros(len(labels), bool)
        is_present: np.ndarray = values.plain(labels).is_valid().to_numpy(zero_copy_only=False)
        return is_present & (self._vocabulary.ids(name, labels) < counts.FIRST)

    def indices(self, name: str, labels: pa.Array) -> pa.Array:
        """Return each row's class index, or raise for a label that is not a known class."""
        families = values.family(self.classes.type), values.family(labels.type)
        if families[0] != families[1]:
            raise DataError(
                f"The label {name!r} held {families[0]} at the first fit, and now holds "
                f"{families[1]}. Cast it back."
            )
        ids = self._vocabulary.ids(name, labels)
        if (new := ids < counts.FIRST).any():
            known = ", ".join(map(repr, self.classes[:10].to_pylist()))
            raise DataError(
                f"The label {name!r} holds {labels[new.argmax()].as_py()!r}, which is not among "
                f"the classes of the first fit: {known}{', ...' * (len(self.classes) > 10)}. "
                "Leave such rows out, or fit a new estimator on all classes."
            )
        return arrays.from_numpy(ids - counts.FIRST)

    def require_scores(self, shape: tuple[int, ...] | None) -> None:
        """Raise unless ``shape`` suits one row of class scores. None means there was no tensor."""
        count = len(self.classes)
        if shape != (count,) and not (count == 2 and shape in ((), (1,))):
            found = "no tensor of scores" if shape is None else f"scores of shape {shape} a row"
            raise DataError(
                f"There are {count} classes, but the model gives {found}. It must return one "
                f"score for each{', or one for both' * (count == 2)}, or a mapping with those as "
                '"logits". Size its last layer by len(config["classes"]).'
            )

    def with_threshold(self, threshold: float | None) -> "Task":
        """Return the classification task with another threshold, or raise if it cannot have it."""
        if threshold is None:
            return replace(self, threshold=None, threshold_is_calibrated=False)
        if isinstance(threshold, bool) or not isinstance(threshold, numbers.Real):
            raise TypeError(f"threshold must be a number from 0 to 1, or None, not {threshold!r}.")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is a probability from 0 to 1, not {threshold}.")
        if len(self.classes) != 2:
            raise ValueError(
                f"A threshold decides between two classes, and there are {len(self.classes)}. "
                "Apply a rule of your own to 'probability'."
            )
        is_calibrated = self.calibration is not None
        return replace(self, threshold=float(threshold), threshold_is_calibrated=is_calibrated)

    def without_calibration(self) -> "Task":
        """Return the task without its calibration, and without a threshold that was set on that."""
        task = replace(self, calibration=None)
        return task.with_threshold(None) if self.threshold_is_calibrated else task

    def decide(self, scores: Any, are_probabilities: bool) -> tuple[pa.Array, pa.Array]:
        """Return each row's probabilities in class order, and the class that they decide on."""
        self.require_scores(scores.shape[1:] if isinstance(scores, np.ndarray) else None)
        dtype = np.promote_types(scores.dtype, np.float32)
        if not are_probabilities:
            self._check_logits(scores)
        if self.calibration is None:
            scores = _by_class(scores, are_probabilities)
        else:
            scores = self.calibration.apply(logits_of(scores, are_probabilities))
            are_probabilities = False
        if are_probabilities:
            shares = scores.clip(0, 1)
        else:
            finite = scores.clip(-1e300, 1e300)
            shares = np.exp(finite - finite.max(1, keepdims=True))
            shares /= shares.sum(1, keepdims=True)
        shares = shares.astype(dtype)
        if self.threshold is None:
            chosen = scores.argmax(1)
        else:  # In the dtype that the user sees, so that their own comparison agrees.
            chosen = (shares[:, 1] >= dtype.type(self.threshold)).astype(np.int64)
        indices = pa.array(chosen, mask=np.isnan(scores).any(1))
        return arrays.from_numpy(shares), self.classes.take(indices)

    def _check_logits(self, scores: np.ndarray) -> None:
        """Raise, or warn for an older model, if what is read as logits are probabilities."""
        if scores.ndim == 1 or scores.shape[1] == 1 or len(scores) <= 1:
            return
        if scores.min() >= 0 and np.abs(scores.sum(1, dtype=np.float64) - 1).max() < 1e-5:
            text = (
                "The model's scores are probabilities already, but the task reads them as "
                "logits, so 'probability' is wrong. Leave the softmax out."
            )
            if not self.allows_softmax:
                raise DataError(text)
            warn(text)

    def to_state(self) -> dict[str, Any]:
        """Return the task as plain data."""
        return {
            "kind": self.kind,
            "classes": None if self.found is None else values.to_state(self.found),
            "allows_softmax": self.allows_softmax,
            "calibration": self.calibration and asdict(self.calibration),
            "threshold": self.threshold,
            "threshold_is_calibrated": self.threshold_is_calibrated,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Task":
        """Rebuild a task from the result of ``to_state``."""
        state = upgrade_task(state)
        return cls(
            state["kind"],
            state["classes"] and values.from_state(state["classes"]),
            state["allows_softmax"],
            state["calibration"] and Calibration(**state["calibration"]),
            state["threshold"],
            state["threshold_is_calibrated"],
        )
