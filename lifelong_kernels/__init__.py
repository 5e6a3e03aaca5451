"""Fused optimizer steps with an EWC, MAS or SCP penalty, for PyTorch."""

from . import ops
from ._native.flat import FlatParameters, flatten
from .budget import Budget
from .execution import causal_lm, generated_batches
from .importance import ewc, kronecker, mas, scp
from .optim import SGD, Adam, AdamW
from .penalty import Penalty

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Budget",
    "FlatParameters",
    "Penalty",
    "causal_lm",
    "ewc",
    "flatten",
    "generated_batches",
    "kronecker",
    "mas",
    "ops",
    "scp",
]
