"""Exact importances. docs/importance.md defines them, and shows how."""

from .forwards import causal_lm
from .per_sample import ewc, mas
from .sliced import scp

__all__ = ["causal_lm", "ewc", "mas", "scp"]
