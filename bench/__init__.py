"""Benchmarks and experiments, run as `python -m bench NAME [options]`.

Every module in speed/, memory/ and forgetting/ is a benchmark, and its file name is its NAME. To
add a benchmark, write a module with a `main(argv)` function in one of those folders. The first line
of the module's docstring appears in the list that `python -m bench` prints, and the whole docstring
in the benchmark's `--help`. Code that several benchmarks use belongs in common/.
"""
