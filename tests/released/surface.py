"""The public names, each described in a line, and what it takes for a later line to honour it."""

import ast
import importlib
import inspect
import pkgutil
from inspect import Parameter

from torch import nn

import orca
from orca import errors, ml
from orca.compat import galileo, raysgd, zoo
from orca.learn import metrics, pytorch
from orca.learn.pytorch import callbacks
from tests.released import parts, runs

PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
# What dir() does not list, as it comes from __getattr__ or a metaclass.
UNLISTED = {
    "orca.OrcaContext": ["pandas_read_backend"],
    "the runner": [
        *("model", "models", "optimizer", "optimizers", "scheduler", "schedulers", "criterion"),
    ],
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Text(str):
    """A default as it is written."""

    def __repr__(self):
        return str(self)


def _is_public(dotted):
    return not any(part.startswith("_") for part in dotted.split("."))


def is_orcas(kind):
    return kind.__module__.partition(".")[0] == "orca"


def _passed_on(function):
    """Return the keywords that a function's ``**`` stands for, if they are a closed set."""
    estimator, wrapper = pytorch.PyTorchRayEstimator, zoo.PyTorchRayEstimatorWrapper
    creators = {"model_creator", "optimizer_creator", "loss_creator"}
    for source, target, withheld in (
        (pytorch.Estimator.from_torch, estimator, creators),
        (wrapper, estimator, set()),
        (wrapper.predict, estimator.predict, {"self"}),
    ):
        if function is source:
            return [
                p for p in inspect.signature(target).parameters.values() if p.name not in withheld
            ]
    return None


def _signature(function, drop_self=False):
    parameters = list(inspect.signature(function).parameters.values())[drop_self:]
    passed_on = _passed_on(getattr(function, "__func__", function))
    if passed_on and parameters[-1].kind is Parameter.VAR_KEYWORD:
        taken = {each.name for each in parameters}
        parameters[-1:] = [p.replace(kind=p.KEYWORD_ONLY) for p in passed_on if p.name not in taken]

    def bare(parameter):
        default = parameter.default
        if passed_on and parameter.name == "batch_size":
            default = Parameter.empty  # The wrapper takes it from its config.
        if default is not Parameter.empty:
            default = Text(default.__name__ if isinstance(default, type) else repr(default))
        return Parameter(parameter.name, parameter.kind, default=default)

    return str(inspect.Signature(list(map(bare, parameters))))


def _describe(owner, name):
    value = getattr(owner, name)
    if inspect.ismodule(owner):
        if isinstance(value, type):
            return "class"
        if inspect.ismodule(value):
            return "module"
        return f"function {_signature(value)}" if callable(value) else f"constant {value!r}"
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return "attribute"
    if isinstance(owner, type) and inspect.isfunction(inspect.getattr_static(owner, name)):
        return f"method {_signature(value, drop_self=True)}"
    return f"function {_signature(value)}"


def _listed(owner):
    """Return the public names, without those that other libraries' base classes bring."""
    if inspect.ismodule(owner):
        return getattr(owner, "__all__", ())
    kind = owner if isinstance(owner, type) else type(owner)
    own = {name for each in kind.__mro__ if is_orcas(each) for name in vars(each)}
    if owner is not kind:
        own |= set(getattr(owner, "__dict__", ()))
    elif issubclass(kind, pytorch.TrainingOperator):
        # Its attributes are recorded on an instance, so they are free to leave the class.
        own = {name for name in own if callable(getattr(kind, name, None))}
    return {name for name in own if _is_public(name) or name in PROTOCOLS}


def public_modules():
    """Return every module without an underscore in its path, by name."""
    found, pending = {}, ["orca"]
    for name in pending:
        found[name] = module = importlib.import_module(name)
        inner = pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}.")
        pending += [each.name for each in inner if _is_public(each.name)]
    return found


def _public_classes():
    return {
        f"{home}.{name}": value
        for home, module in public_modules().items()
        for name in getattr(module, "__all__", ())
        if isinstance(value := getattr(module, name), type)
    }


def _class_lines(kind, public):
    foreign = {base for each in kind.__mro__ if is_orcas(each) for base in each.__bases__}
    bases = [b for b in kind.__mro__[1:-1] if b in public or (b in foreign and not is_orcas(b))]
    lines = {f"<is a {b.__module__.partition('.')[0]} {b.__name__}>": "base" for b in bases}
    builder = next(each for each in kind.__mro__ if "__init__" in vars(each))
    # Only orca builds these, from arguments that are its own.
    if is_orcas(builder) and not issubclass(kind, pytorch.TrainingOperator | orca.TrainedModel):
        lines["<constructor>"] = f"function {_signature(kind)}"
    return lines


def _instances():
    creators = {"model_creator": parts.regressor, "optimizer_creator": parts.sgd}
    return {
        "an AverageMeter": pytorch.AverageMeter(),
        "an Accuracy": metrics.Accuracy(),
        "an EarlyStopping": callbacks.EarlyStopping(),
        "a ModelCheckpoint": callbacks.ModelCheckpoint("model"),
        "a TensorBoardCallback": callbacks.TensorBoardCallback("logs"),
        "a WorkerError": errors.WorkerError("failed", 0),
        "a TorchModel": ml.TorchModel(),
        "a LinearDataset": raysgd.LinearDataset(1, 0, 2),
        "a zoo PyTorchTrainer": zoo.PyTorchTrainer(**creators),
        "a zoo PyTorchRayEstimatorWrapper": zoo.PyTorchRayEstimatorWrapper(**creators),
        "a galileo Trainer": galileo.Trainer(nn.Linear(1, 1)),
        "a galileo BaseInputs": galileo.BaseInputs(),
    }


def _galileo_keywords():
    class Reports(galileo.Trainer):
        def run_worker(self, local_rank):
            return self.run_config

    defaults = Reports(nn.Linear(1, 1), galileo.BaseInputs()).train()
    return {name: f"constant {value!r}" for name, value in defaults.items()}


def describe(recorded=None):
    """Return ``{owner: {name: line}}``. Names in ``recorded`` are looked up even if unlisted."""
    found = {"the keywords of galileo's train": _galileo_keywords()}

    def note(title, owner):
        names = {*_listed(owner), *UNLISTED.get(title, ()), *(recorded or {}).get(title, ())}
        found[title] = {name: _describe(owner, name) for name in names if hasattr(owner, name)}

    class Notes(callbacks.Callback):
        def after_train_iter(self, runner):
            note("the runner", runner)

    class Operator(pytorch.TrainingOperator):
        def forward_batch(self, batch, batch_info):
            note("the operator", self)
            note("the operator's timers", self.timers)
            return super().forward_batch(batch, batch_info)

    est = runs.estimator(1, training_operator_cls=Operator, scheduler_creator=parts.decay)
    with est:
        note("what fit returns", est.fit(parts.regression(2), callbacks=[Notes()]))
        note("what predict returns", est.predict(parts.regression(2)))
    classes = _public_classes()
    for title, owner in (public_modules() | classes | _instances()).items():
        note(title, owner)
    for title, kind in classes.items():
        found[title] |= _class_lines(kind, set(classes.values()))
    return found


def _parameters(text):
    """Return ``{name: (kind, default)}`` for a signature as it is written."""
    given = ast.parse(f"def f{text}: pass").body[0].args
    groups = {
        Parameter.POSITIONAL_ONLY: given.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: given.args,
        Parameter.VAR_POSITIONAL: [given.vararg] * bool(given.vararg),
        Parameter.KEYWORD_ONLY: given.kwonlyargs,
        Parameter.VAR_KEYWORD: [given.kwarg] * bool(given.kwarg),
    }
    from_the_end = zip((given.posonlyargs + given.args)[::-1], given.defaults[::-1], strict=False)
    pairs = [*from_the_end, *zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    defaults = {each.arg: ast.unparse(value) for each, value in pairs if value is not None}
    return {
        each.arg: (kind, defaults.get(each.arg)) for kind, group in groups.items() for each in group
    }


def breaks(recorded, now):
    """Yield each way in which a use that suits the recorded line could fail on today's."""
    (old_kind, _, old_text), (new_kind, _, new_text) = recorded.partition(" "), now.partition(" ")
    calls = ("function", "method")
    if old_kind not in calls or new_kind not in calls:
        if recorded != now:
            yield f"was {recorded} and is {now}"
        return
    if (old_kind, new_kind) == calls:
        yield "needs an instance"
    old, new = _parameters(old_text), _parameters(new_text)
    places = [name for name, (kind, _) in new.items() if kind in _POSITIONAL]
    for place, (name, (kind, default)) in enumerate(old.items()):
        if kind in _VARIADIC:
            if kind not in [each for each, _ in new.values()]:
                yield f"no longer takes any {name}"
            elif kind is Parameter.VAR_POSITIONAL and len(places) != place:
                yield f"has moved {name}"
        elif name not in new or new[name][0] in _VARIADIC:
            yield f"no longer takes {name}"
        elif kind in _POSITIONAL and places[place : place + 1] != [name]:
            yield f"has moved {name}"
        elif new[name][0] not in (kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"takes {name} by position only"
        elif default is not None and new[name][1] != default:
            yield f"has changed the default of {name} from {default} to {new[name][1]}"
    for name, (kind, default) in new.items():
        if name not in old and kind not in _VARIADIC and default is None:
            yield f"requires {name}, which is new"
