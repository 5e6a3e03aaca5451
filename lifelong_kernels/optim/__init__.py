"""Drop-in optimizers whose whole step, penalty included, is one pass over memory."""

from .adam import Adam, AdamW
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]
