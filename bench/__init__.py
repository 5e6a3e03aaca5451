"""Benchmarks and experiments. docs/benchmarks.md gives each command and its results."""
