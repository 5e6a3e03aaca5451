"""One line that protects a Hugging Face Trainer. Only this package imports transformers."""

from .trainer import DEFAULT_BUDGET, protect

__all__ = ["DEFAULT_BUDGET", "protect"]
