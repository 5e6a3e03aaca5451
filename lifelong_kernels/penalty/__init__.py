"""The penalty that protects earlier tasks."""

from .core import Penalty

__all__ = ["Penalty"]
