"""Measures forgetting as a KL on old data, and keeps that KL within a budget."""

from .core import Budget
