"""Ways to save and load state, and the folder of checkpoints that earlier releases wrote."""

import io

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.support.environment import ROOT

FIXTURES = ROOT / "tests/fixtures"


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def dcp_save(model, optimizer, folder):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def dcp_resume(model, optimizer, folder):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
