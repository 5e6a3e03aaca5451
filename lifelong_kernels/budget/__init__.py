"""Measures forgetting, and sets a penalty's strength."""

from .core import Budget

__all__ = ["Budget"]
