"""What is protected, and how much. It knows nothing of optimizers."""

from .core import BasePenalty

__all__ = ["BasePenalty"]
