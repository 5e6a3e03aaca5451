"""Every private name of torch, transformers, TRL and PEFT that this package uses.

An upgrade of those libraries can break only this folder, and tests/compat shows where.
"""
