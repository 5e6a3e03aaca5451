"""Benchmarks and experiments. docs/benchmarks.md gives each command and its results."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would log into the tables
