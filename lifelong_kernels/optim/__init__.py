"""Optimizers whose step is one pass over memory, and the hooks that add a penalty to any other."""

from .adam import Adam, AdamW
from .sgd import SGD
