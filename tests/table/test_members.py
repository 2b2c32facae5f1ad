"""The members' batched layers and their optimizer. The reference is plain PyTorch."""

import numpy as np
import pandas as pd
import pytest
import torch

from orca._model.member_optimizer import member_optimizer
from orca.table import TableEncoder, TableEnsemble

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RANDOM.normal(size=200), "c": RANDOM.choice(list("abc"), 200)})
ENCODER = TableEncoder().fit(ROWS)
INPUTS = [torch.tensor(np.stack(ENCODER.transform(ROWS)[n])) for n in ("numbers", "categories")]


def built():
    torch.manual_seed(0)
    model = TableEnsemble({"encoder": ENCODER, "classes": [0, 1], "width": 32, "dropout": 0})
    torch.nn.init.normal_(model.members.head)
    return model


def test_a_members_output_depends_on_its_own_weights_alone():
    model = built()
    model(*INPUTS)[2].square().sum().backward()
    for name, parameter in model.members.named_parameters():
        reached = parameter.grad.transpose(0, 1).flatten(1).any(1)
        assert reached.nonzero().flatten().tolist() == [2], name


def test_a_member_without_muon_is_trained_as_by_adamw():
    model = built()
    settings = model.members.settings
    assert settings.muon_rate[0] == 0
    weight = model.members.layers[0].weight
    first = weight[0, 0].detach().clone()
    own = torch.nn.Parameter(first.clone())
    reference = torch.optim.AdamW([own], betas=(0.9, 0.99), weight_decay=float(settings.decay[0]))
    optimizer = member_optimizer(model, {})
    for step in range(1, 15):
        weight.grad = torch.randn_like(weight)
        own.grad = weight.grad[0, 0].clone()
        reference.param_groups[0]["lr"] = float(settings.rate[0]) * min(step / 10, 1)
        optimizer.step()
        reference.step()
    assert (weight[0, 0] - own).norm() < 0.005 * (own - first).norm()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9")
def test_a_member_with_muon_is_trained_as_by_torchs():
    model = built()
    settings = model.members.settings
    assert settings.muon_rate[1] > 0
    weight = model.members.layers[0].weight
    first = weight[0, 1].detach().clone()
    own = torch.nn.Parameter(first.clone())
    reference = torch.optim.Muon([own], weight_decay=float(settings.decay[1]), momentum=0.9)
    reference.param_groups[0]["ns_steps"] = 4
    optimizer = member_optimizer(model, {})
    for step in range(1, 6):
        weight.grad = torch.randn_like(weight)
        own.grad = weight.grad[0, 1].clone()
        reference.param_groups[0]["lr"] = float(settings.muon_rate[1]) * step / 10
        optimizer.step()
        reference.step()
    # torch iterates in bfloat16.
    assert (weight[0, 1] - own).norm() < 0.05 * (own - first).norm()
