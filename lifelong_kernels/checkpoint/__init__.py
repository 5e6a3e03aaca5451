"""The saved formats of a penalty, as docs/checkpoints.md specifies them.

`SavedPenalty` is the one form that the rest of the package sees. This folder converts it to and
from a state dict, a safetensors file, and part of an optimizer's state dict. It knows no model.
"""
