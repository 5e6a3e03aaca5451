"""Measures forgetting as a KL on old data, and sets a penalty's strength from it."""

from .core import Budget
