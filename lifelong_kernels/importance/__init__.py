"""Exact importances. docs/importance.md defines them, and shows how."""

from .forwards import causal_lm
from .generated import generated_batches
from .kronecker import kronecker
from .per_sample import ewc, mas
from .sliced import scp

__all__ = ["causal_lm", "ewc", "generated_batches", "kronecker", "mas", "scp"]
