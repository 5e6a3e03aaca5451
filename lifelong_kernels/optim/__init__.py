"""Optimizers whose step is one pass over memory, and what joins a penalty to any optimizer."""

from .adam import Adam, AdamW
from .penalty import Penalty
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Penalty"]
