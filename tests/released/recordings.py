"""Where the recordings are, and how closely this machine must match them.

Kernels round differently on another CPU or another torch. A canary in plain PyTorch is recorded
with each release: where it reproduces its bits, orca must too, and elsewhere a tolerance applies.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.released import parts

HERE = Path(__file__).resolve().parent
RELEASES = sorted(each.parent.name for each in HERE.glob("*/canary.pt"))
RECORDING_TORCH = "2.13"
TOLERANCES = {"32": 2e-5, "bf16": 2e-2}


def formats_of(release):
    return HERE.parent / "formats" / f"release-{release}"


@functools.cache
def read(release, name):
    return torch.load(HERE / release / f"{name}.pt", weights_only=True)


def releases_with(file):
    return sorted(each.parent.name for each in HERE.glob(f"*/{file}"))


def read_entry(file, release, name):
    return json.loads((HERE / release / file).read_text())[name]


@contextlib.contextmanager
def single_threaded():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _train_plainly(creator, inputs, loss, precision="32"):
    """Return the weights after steps on each batch size that the runs use."""
    torch.manual_seed(0)
    model = creator()
    optimizers = [
        torch.optim.Adam(model.parameters(), 0.01, fused=True),
        torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True),
    ]
    for rows in range(1 + (creator is parts.normalised), 9):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            output = model(*(each[:rows] for each in inputs))
        model.zero_grad()
        loss(output.float()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizers[rows % 2].step()
    return torch.cat([each.flatten().float() for each in model.state_dict().values()])


@functools.cache
def canary():
    """Return what this machine's torch gives for the runs' models, without orca."""

    def squares(output):
        return nn.functional.mse_loss(output, torch.ones_like(output))

    def entropy(output):
        return nn.functional.cross_entropy(output, torch.arange(len(output)) % 3)

    x, ids = torch.as_tensor(parts.numbers(8, 4)), torch.arange(8) % 5
    images = torch.as_tensor(parts.numbers(8, 2, 6, 6)).to(memory_format=torch.channels_last)
    cases = [
        (parts.regressor, [x], squares),
        (parts.normalised, [x], squares),
        (parts.classifier, [x], entropy),
        (parts.wide, [torch.as_tensor(parts.numbers(8, parts.WIDTH))], squares),
        (parts.recommender, [ids, ids, x[:, :1]], squares),
        (parts.convolution, [images], entropy),
    ]
    with single_threaded(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        draws = [torch.rand(64), torch.randperm(64), nn.functional.dropout(torch.ones(64), 0.5)]
        return {
            "draws": torch.cat(draws),
            "32": torch.cat([_train_plainly(*case) for case in cases]),
            "bf16": _train_plainly(parts.regressor, [x], squares, "bf16"),
        }


def tolerance_for(release, precision="32"):
    """Return 0 where this machine computes as the recording one did."""
    recorded = read(release, "canary")
    same = {key: torch.equal(value, recorded[key]) for key, value in canary().items()}
    if not same["draws"]:
        pytest.skip(f"this torch draws other random numbers than the one that recorded {release}")
    return 0 if same["32"] and same[precision] else TOLERANCES[precision]


def assert_matches(found, recorded, tolerance, where="result"):
    """Compare nested results. A dict may have gained keys since the recording."""
    if isinstance(recorded, Mapping):
        for key, value in recorded.items():
            assert key in found, f"{where} has lost {key!r}"
            assert_matches(found[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(recorded, list | tuple):
        assert len(found) == len(recorded), f"{where} has another length"
        for index, pair in enumerate(zip(found, recorded, strict=True)):
            assert_matches(*pair, tolerance, f"{where}[{index}]")
    elif torch.is_tensor(recorded):
        limits = {"atol": tolerance, "rtol": tolerance}
        torch.testing.assert_close(found, recorded, **limits, msg=lambda text: f"{where}: {text}")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, abs=tolerance, rel=tolerance), where
    else:
        assert found == recorded, where
