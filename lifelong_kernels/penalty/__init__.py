"""`Penalty`, and a module for each kind of term that it holds."""

from .core import Penalty
