"""`protect`, for Hugging Face's Trainer. Only this package imports transformers."""

from .callback import DEFAULT_BUDGET
from .trainer import protect

__all__ = ["DEFAULT_BUDGET", "protect"]
