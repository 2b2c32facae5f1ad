"""For each of torch's losses: what a model gives it, labels in many layouts, and the plain call."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from tests.generated.harness import flag, one_of

NAMES = sorted(
    name
    for name, kind in vars(nn.modules.loss).items()
    if name in nn.modules.loss.__all__ and kind is not nn.NLLLoss2d  # NLLLoss under an older name.
)
CLASSES = 3


@dataclasses.dataclass
class Task:
    loss: nn.Module
    # The shape of one row's scores, and what makes the model's output of them.
    shape: tuple
    finish: Callable
    # The labels as the user has them, and as the loss takes them.
    given: object
    plain: list
    call: Callable = lambda loss, output, labels: loss(*as_tuple(output), *labels)
    # Whether orca is to refuse it, because plain PyTorch would broadcast or fail.
    unfit: bool = False


def as_tuple(output):
    return output if isinstance(output, tuple) else (output,)


def same(scores):
    return scores


def with_unit_axis(draw, labels):
    """Return labels with or without a last axis of size 1, whichever they had."""
    if not flag(draw, "other unit axis"):
        return labels
    return labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels[..., None]


def elementwise(draw, name, rows, random, options):
    by_class = name in ("KLDivLoss", "MultiLabelSoftMarginLoss")
    shapes = [(CLASSES,), (max(rows, 2),)] if by_class else [(1,), (), (CLASSES,), (rows,), (2, 2)]
    shape = one_of(draw, "shape", *shapes)
    size, finish = (rows, *shape), same
    if name in ("BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss"):
        soft = flag(draw, "soft")
        labels = (
            random.random(size)
            if soft
            else random.integers(0, 2, size).astype(one_of(draw, "dtype", "f8", "i1", "?"))
        )
        finish = torch.sigmoid if name == "BCELoss" else same
        if name == "BCEWithLogitsLoss" and flag(draw, "pos_weight"):
            options["pos_weight"] = torch.tensor(3.0, dtype=torch.float64)
    elif name in ("SoftMarginLoss", "HingeEmbeddingLoss"):
        labels = random.choice([-1, 1], size)
    elif name == "KLDivLoss":
        labels, finish = random.dirichlet(np.ones(shape[0]), rows), lambda s: s.log_softmax(1)
        options["reduction"] = one_of(draw, "reduction", "batchmean", "sum")
    else:
        labels = random.poisson(2, size) if name == "PoissonNLLLoss" else random.normal(size=size)
    task = Task(getattr(nn, name)(**options), shape, finish, labels, [labels.astype("f8")])
    if rows > 1 and np.prod(shape) > 1 and draw(st.integers(0, 5), "one label a row") == 5:
        return dataclasses.replace(task, given=labels.reshape(rows, -1)[:, 0], unfit=True)
    return dataclasses.replace(task, given=with_unit_axis(draw, labels))


def by_class(draw, name, rows, random, options):
    layouts = ["index", "one-hot", "soft"]
    layouts += ["tokens", "tokens last"] * (name in ("CrossEntropyLoss", "NLLLoss"))
    layout = one_of(draw, "layout", *layouts, "index")
    length = (one_of(draw, "length", 2, CLASSES),) * layout.startswith("tokens")
    labels = random.integers(0, CLASSES, (rows, *length))
    if flag(draw, "class weights"):
        options["weight"] = torch.tensor([0.5, 1.0, 4.0], dtype=torch.float64)
    if "CrossEntropy" in name and flag(draw, "smoothing"):
        options["label_smoothing"] = 0.1
    if layout in ("one-hot", "soft"):
        hot = np.eye(CLASSES, dtype=int)[labels]
        labels = hot if layout == "one-hot" else random.dirichlet(np.ones(CLASSES), rows)
        given, plain, unfit = labels, labels.astype("f8"), "CrossEntropy" not in name
    else:
        if name != "MultiMarginLoss" and flag(draw, "ignored"):
            labels[1:][random.random(labels[1:].shape) < 0.4] = -100
        given = with_unit_axis(draw, labels).astype(one_of(draw, "dtype", "i8", "i2", "f8"))
        plain, unfit = labels, layout == "tokens last" and length != (CLASSES,)
    shape = (*length, CLASSES) if layout == "tokens last" else (CLASSES, *length)
    if name == "LinearCrossEntropyLoss":
        loss = nn.LinearCrossEntropyLoss(5, CLASSES, dtype=torch.float64, **options)
        return Task(loss, (5,), same, given, [plain])
    finish = (lambda scores: scores.log_softmax(1)) if name == "NLLLoss" else same
    return Task(getattr(nn, name)(**options), shape, finish, given, [plain], unfit=unfit)


def class_lists(draw, name, rows, random, options):
    labels = np.array(
        [[*random.permutation(4)[: random.integers(1, 4)], -1, -1, -1][:4] for _ in range(rows)]
    )
    loss = nn.MultiLabelMarginLoss(**options)
    if draw(st.integers(0, 3), "multi-hot") == 3:
        return Task(loss, (4,), same, random.integers(0, 2, (rows, 4)), [], unfit=True)
    return Task(loss, (4,), same, labels.astype(one_of(draw, "dtype", "i8", "i1", "f8")), [labels])


def gaussian(draw, name, rows, random, options):
    shape = one_of(draw, "shape", (1,), (), (2,))
    labels, loss = random.normal(size=(rows, *shape)), nn.GaussianNLLLoss(**options)
    given = with_unit_axis(draw, labels)
    if flag(draw, "the variance is a label"):
        variance = random.random(labels.shape) + 0.5
        return Task(loss, shape, same, [given, variance], [labels, variance])

    def call(loss, output, labels):
        return loss(output[0], labels[0], output[1])

    return Task(loss, (2, *shape), lambda s: (s[:, 0], s[:, 1].exp()), given, [labels], call)


def pairs(draw, name, rows, random, options):
    loss, signs = getattr(nn, name)(margin=0.3, **options), random.choice([-1.0, 1.0], rows)
    if name.startswith("Triplet"):
        unfit = draw(st.integers(0, 3), "labels beside triplets") == 3
        return Task(loss, (3, 2), lambda s: s.unbind(1), signs if unfit else None, [], unfit=unfit)
    shape = (3,) if name == "CosineEmbeddingLoss" else one_of(draw, "shape", (), (1,))
    plain = signs[:, None] if shape == (1,) else signs
    return Task(loss, (2, *shape), lambda s: s.unbind(1), with_unit_axis(draw, signs), [plain])


def connectionist(draw, name, rows, random, options):
    letters, lengths = random.integers(1, CLASSES, (rows, 2)), random.integers(1, 3, rows)
    loss, steps = nn.CTCLoss(**options), np.full(rows, 5)

    def time_first(scores):
        return scores.log_softmax(2).transpose(0, 1)

    if flag(draw, "the lengths are labels"):
        labels = [letters, steps, lengths]
        return Task(
            loss, (5, CLASSES), time_first, [letters, steps, with_unit_axis(draw, lengths)], labels
        )

    def call(loss, output, labels):
        return loss(output[0], labels[0], output[1], labels[1])

    def finish(scores):
        return time_first(scores), torch.full((len(scores),), 5)

    return Task(loss, (5, CLASSES), finish, [letters, lengths], [letters, lengths], call)


MAKERS = {
    **dict.fromkeys(
        ["CrossEntropyLoss", "NLLLoss", "MultiMarginLoss", "LinearCrossEntropyLoss"], by_class
    ),
    **dict.fromkeys(["CosineEmbeddingLoss", "MarginRankingLoss"], pairs),
    **dict.fromkeys(["TripletMarginLoss", "TripletMarginWithDistanceLoss"], pairs),
    "MultiLabelMarginLoss": class_lists,
    "GaussianNLLLoss": gaussian,
    "CTCLoss": connectionist,
}


def task_for(draw, name, rows, random):
    options = {"reduction": one_of(draw, "reduction", "mean", "sum", "mean", "none")}
    return MAKERS.get(name, elementwise)(draw, name, rows, random, options)
