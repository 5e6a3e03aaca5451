"""Experiments that measure how much a model forgets."""
